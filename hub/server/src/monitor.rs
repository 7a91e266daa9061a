//! The hub's metrics, read afresh at each scrape. No label names a node or a host.

use std::sync::Arc;

use postern_model::NodeState;
use postern_store::Store;
use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, Opts, Registry};

use crate::base::coordination::Coordination;
use crate::base::presence::Presence;
use crate::services::Services;
use crate::shared::fleet::Fleet;
use crate::shared::tasks::Tasks;

const STATES: [NodeState; 5] = [
    NodeState::Pending,
    NodeState::Approved,
    NodeState::Configured,
    NodeState::Rejected,
    NodeState::Revoked,
];

#[derive(Clone)]
pub struct Monitor {
    pub(crate) store: Store,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) presence: Arc<Presence>,
    pub(crate) coordination: Arc<Coordination>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) services: Arc<Services>,
}

impl Monitor {
    pub async fn is_ready(&self) -> bool {
        self.coordination.lease().lasts()
            && async { self.store.read().await?.users().await }
                .await
                .is_ok()
    }

    pub async fn metrics(&self) -> anyhow::Result<Vec<MetricFamily>> {
        let registry = Registry::new();
        let gauge = |name: &str, help: &str, labels: &[&str]| {
            let gauge = IntGaugeVec::new(Opts::new(name, help).namespace("postern_hub"), labels)?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let nodes = gauge("nodes", "Nodes in each state.", &["cluster", "state"])?;
        let stopped = gauge(
            "rollout_stopped",
            "Whether a rollout waits for a person.",
            &["cluster"],
        )?;
        let drift = gauge(
            "drifted_resources",
            "Resources that were changed behind the hub's back.",
            &["cluster"],
        )?;
        let alerts = gauge(
            "open_alerts",
            "Alerts of the last week that are not known to be over.",
            &["kind"],
        )?;
        let gateways = gauge("gateways", "Gateways in each state.", &["state"])?;
        let agents = gauge(
            "connected_agents",
            "Agents that are talking to this hub.",
            &[],
        )?;
        let leads = gauge(
            "leader",
            "Whether this hub is the one that reconciles.",
            &[],
        )?;
        let failing = gauge(
            "task_failing",
            "Whether a background task failed when it last ran.",
            &["task"],
        )?;
        let healthy = gauge(
            "cluster_healthy",
            "Whether every check of a cluster's health passes.",
            &["cluster"],
        )?;
        let passing = gauge(
            "check_ok",
            "Whether one check of a cluster's health passes.",
            &["cluster", "check"],
        )?;
        let backup_age = gauge(
            "backup_age_seconds",
            "The age of the last backup.",
            &["cluster"],
        )?;

        leads
            .with_label_values::<&str>(&[])
            .set(self.coordination.leads().into());
        agents
            .with_label_values::<&str>(&[])
            .set(self.presence.agents.count(None) as i64);
        for (task, has_failed) in self.tasks.last_results() {
            failing.with_label_values(&[task]).set(has_failed.into());
        }
        {
            let fleet = self.fleet.read().await?;
            let connected = fleet
                .gateways()
                .iter()
                .filter(|it| self.presence.gateways.get(&it.id).is_some())
                .count();
            gateways
                .with_label_values(&["connected"])
                .set(connected as i64);
            gateways
                .with_label_values(&["disconnected"])
                .set((fleet.gateways().len() - connected) as i64);
            for cluster in fleet.clusters() {
                let name = &cluster.record.name;
                for state in STATES {
                    let count = fleet
                        .nodes(Some(name))
                        .filter(|node| node.state == state)
                        .count();
                    nodes
                        .with_label_values(&[name.as_str(), state.into()])
                        .set(count as i64);
                }
                stopped
                    .with_label_values(&[name.as_str()])
                    .set(cluster.progress.stop.is_some().into());
            }
        }
        let mut tx = self.store.read().await?;
        let names = tx.cluster_names().await?;
        for name in names.iter().map(Some).chain([None]) {
            if let Some(at) = tx.latest_backup(name).await? {
                backup_age
                    .with_label_values(&[name.map_or("", |name| name.as_str())])
                    .set((tx.now() - at).max(0));
            }
        }
        for name in names {
            let verdicts = self.services.health.verdicts.lock().get(&name).cloned();
            for (check, is_ok) in verdicts.iter().flatten() {
                passing
                    .with_label_values(&[name.as_str(), &check.to_string()])
                    .set((*is_ok).into());
            }
            let is_healthy =
                verdicts.is_some_and(|verdicts| verdicts.iter().all(|(_, is_ok)| *is_ok));
            healthy
                .with_label_values(&[name.as_str()])
                .set(is_healthy.into());
            drift
                .with_label_values(&[name.as_str()])
                .set(tx.infra(&name).await?.drift.len() as i64);
        }
        for (kind, count) in tx.count_open_alerts().await? {
            alerts.with_label_values(&[kind]).set(count);
        }
        Ok(registry.gather())
    }
}
