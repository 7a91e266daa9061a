//! The hub's metrics, read afresh at each scrape. No label names a node or a host.

use std::sync::Arc;

use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, Opts, Registry};

use crate::Core;

const STATES: [&str; 5] = ["pending", "approved", "configured", "rejected", "revoked"];

#[derive(Clone)]
pub struct Monitor(pub(crate) Arc<Core>);

impl Monitor {
    pub async fn is_ready(&self) -> bool {
        self.0.hubs.term().lasts() && async { self.0.store.read().await?.users().await }.await.is_ok()
    }

    pub async fn metrics(&self) -> anyhow::Result<Vec<MetricFamily>> {
        let (core, registry) = (&self.0, Registry::new());
        let gauge = |name: &str, help: &str, labels: &[&str]| {
            let gauge = IntGaugeVec::new(Opts::new(name, help).namespace("postern_hub"), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let nodes = gauge("nodes", "Nodes in each state.", &["cluster", "state"])?;
        let stopped = gauge("rollout_stopped", "Whether a rollout waits for a person.", &["cluster"])?;
        let drift = gauge("drifted_resources", "Resources that were changed behind the hub's back.", &["cluster"])?;
        let alerts = gauge("open_alerts", "Alerts of the last week that are not known to be over.", &["kind"])?;
        let gateways = gauge("gateways", "Gateways in each state.", &["state"])?;
        let agents = gauge("connected_agents", "Agents that are talking to this hub.", &[])?;
        let leads = gauge("leader", "Whether this hub is the one that reconciles.", &[])?;

        leads.with_label_values::<&str>(&[]).set(core.hubs.leads().into());
        agents.with_label_values::<&str>(&[]).set(core.presence.agents.count(None) as i64);
        let all = core.list_gateways().await?;
        let connected = all.iter().filter(|gateway| gateway.connected).count() as i64;
        gateways.with_label_values(&["connected"]).set(connected);
        gateways.with_label_values(&["disconnected"]).set(all.len() as i64 - connected);

        let mut tx = core.store.read().await?;
        for cluster in tx.clusters().await? {
            let name = cluster.spec.name.as_str();
            let counts = tx.count_nodes(name).await?;
            for state in STATES {
                let in_it = counts.iter().filter(|(_, of, _)| of == state).map(|(_, _, count)| count);
                nodes.with_label_values(&[name, state]).set(in_it.sum());
            }
            stopped.with_label_values(&[name]).set(tx.progress(name).await?.stop.is_some().into());
            drift.with_label_values(&[name]).set(tx.infra(name).await?.drift.len() as i64);
        }
        for (kind, count) in tx.count_open_alerts().await? {
            alerts.with_label_values(&[kind]).set(count);
        }
        Ok(registry.gather())
    }
}
