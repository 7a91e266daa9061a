//! A connected gateway: its hello, its reports on itself, and its flow records.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use postern_model::{Actor, AuditAction, ClusterName, GatewayId, GatewayRecord, NodeId};
use postern_os::text::sanitize;
use postern_proto::Flow;
use postern_store::GatewayRun;
use tokio::time::timeout;

use super::{GatewayUpdate, Gateways};
use crate::base::error::{Error, Result};
use crate::base::presence::{GatewayStatus, PresenceGuard, unix_millis};
use crate::shared::outbox::Outbox;
use crate::shared::policies::registry_denied;

const LONGEST_KEY: usize = 256;
/// A gateway sends a heartbeat each second.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

pub struct GatewayHello {
    pub wireguard_key: [u8; 32],
    pub endpoint: SocketAddr,
    pub zone: String,
    pub version: String,
    pub sibling_key: Vec<u8>,
    /// New at each start of the gateway. No flow of another run is still open.
    pub run_id: String,
    pub has_mirror: bool,
}

pub enum FromGateway {
    Status(SelfReport),
    /// With how many records the gateway has dropped since it started.
    Flows(Vec<Flow>, u64),
    Heartbeat,
}

pub struct SelfReport {
    pub is_ready: bool,
    pub problem: String,
    pub live_nodes: Vec<NodeId>,
    pub open_flows: u64,
    pub addresses: Vec<Ipv4Addr>,
    pub withheld_nodes: Vec<NodeId>,
}

impl Gateways {
    pub async fn greet(
        &self,
        id: GatewayId,
        address: IpAddr,
        hello: GatewayHello,
    ) -> Result<GatewayRun> {
        if self.clock.now() < self.served_from {
            return Err(Error::TryAgain(
                "the hub was just restored, and lets its nodes come back first".into(),
            ));
        }
        let endpoint = hello.endpoint;
        let mut tx = self.store.write().await?;
        for old in tx.gateways().await? {
            let new = if old.id == id {
                GatewayRecord {
                    wireguard_key: Some(hello.wireguard_key),
                    endpoint: Some(endpoint),
                    zone: sanitize(&hello.zone),
                    version: sanitize(&hello.version),
                    has_mirror: hello.has_mirror,
                    sibling_key: Some(hello.sibling_key.clone())
                        .filter(|key| (1..=LONGEST_KEY).contains(&key.len())),
                    ..old.clone()
                }
            } else if old.endpoint != Some(endpoint) {
                continue;
            } else if self.presence.gateways.get(&old.id).is_some() {
                return Err(Error::Conflict(format!(
                    "gateway {} is connected, and is at {endpoint}",
                    old.id
                )));
            } else {
                // The new gateway has taken this one's place, with a new key.
                GatewayRecord {
                    endpoint: None,
                    ..old.clone()
                }
            };
            if new != old {
                tx.save_gateway(&new).await?;
                let detail = format!("gateway {id} is at {endpoint}");
                tx.audit(
                    &Actor::Gateway(address),
                    AuditAction::GatewayChanged,
                    &new.id,
                    &detail,
                );
            }
        }
        tx.commit().await?;
        // A gateway that comes from another hub must not be told less than that hub told it.
        self.store.catch_up().await?;
        tracing::info!(gateway = %id, %address, "a gateway connected");
        Ok(GatewayRun {
            gateway: id,
            run: sanitize(&hello.run_id).unwrap_or_default(),
        })
    }

    /// Runs until the gateway leaves, or is removed.
    pub async fn serve(
        &self,
        run: GatewayRun,
        inbox: impl Stream<Item = FromGateway> + Unpin,
        outbox: Outbox<GatewayUpdate>,
    ) -> Result<()> {
        let dropped_records = self.count_lost_records(&run.gateway, 0);
        let status = GatewayStatus {
            since: unix_millis(),
            dropped_records,
            ..GatewayStatus::default()
        };
        let presence = self.presence.gateways.arrive(&run.gateway, status);
        tokio::select! {
            ended = self.send_updates(&run.gateway, &outbox) => ended,
            () = self.receive(&run, inbox, &presence) => Ok(()),
        }
    }

    async fn receive(
        &self,
        run: &GatewayRun,
        mut inbox: impl Stream<Item = FromGateway> + Unpin,
        presence: &PresenceGuard<GatewayStatus>,
    ) {
        self.close_flows_outside(run).await;
        let mut has_a_heartbeat = false;
        loop {
            let report = match timeout(LONGEST_SILENCE, inbox.next()).await {
                Ok(report) => report,
                Err(_) if has_a_heartbeat => while_silent(presence, inbox.next()).await,
                Err(_) => continue,
            };
            let Some(report) = report else { return };
            match report {
                FromGateway::Heartbeat => has_a_heartbeat = true,
                FromGateway::Status(report) => presence.update(|status| report.write_into(status)),
                FromGateway::Flows(mut flows, dropped) => {
                    flows
                        .iter_mut()
                        .for_each(|flow| flow.gateway = Some(run.gateway.to_string()));
                    self.alert_on_denied_registries(&flows).await;
                    // The session must go on after a failure, since it also carries revocations.
                    let lost = self.flows.add(run, &flows).await.unwrap_or_else(|cause| {
                        tracing::error!("{} flow records are lost: {cause}", flows.len());
                        flows.len()
                    });
                    let lost_here = self.count_lost_records(&run.gateway, lost as u64);
                    presence.update(|status| {
                        status.dropped_records = dropped.saturating_add(lost_here)
                    });
                }
            }
        }
    }

    /// Adds to a gateway's count, and returns it.
    fn count_lost_records(&self, gateway: &GatewayId, more: u64) -> u64 {
        *self
            .lost_records
            .lock()
            .entry(gateway.clone())
            .and_modify(|lost| *lost += more)
            .or_insert(more)
    }

    /// Only for the registries that presets are named for, so that no pod can raise alerts without end.
    async fn alert_on_denied_registries(&self, flows: &[Flow]) {
        let is_registry = |host: &&str| {
            host.contains('.')
                && postern_policy::presets::named(host.trim_start_matches("registry-1.")).is_some()
        };
        for flow in flows.iter().filter(|flow| flow.verdict == "denied") {
            let Some(host) = flow.host.as_deref().filter(is_registry) else {
                continue;
            };
            let cluster = ClusterName::from(flow.cluster.as_str());
            let (alert, message) =
                registry_denied(&cluster, host, &flow.node, flow.image.as_deref());
            let raise = async {
                let mut tx = self.store.write().await?;
                tx.cluster(&cluster).await?;
                tx.raise(&alert, &message).await?;
                tx.commit().await
            };
            let is_raised = self.raised_alerts.lock().contains(&alert);
            if !is_raised && raise.await.is_ok() {
                self.raised_alerts.lock().insert(alert);
            }
        }
    }
}

impl SelfReport {
    fn write_into(self, status: &mut GatewayStatus) {
        let Self {
            is_ready,
            problem,
            mut live_nodes,
            open_flows,
            addresses,
            mut withheld_nodes,
        } = self;
        live_nodes.sort_unstable();
        withheld_nodes.sort_unstable();
        let problem = sanitize(&problem);
        *status = GatewayStatus {
            is_ready,
            problem,
            live_nodes,
            open_flows,
            addresses,
            withheld_nodes,
            ..*status
        };
    }
}

/// Shows the gateway as lost until `next_report` comes. Its connection stays, since it may only be slow.
async fn while_silent<T>(
    presence: &PresenceGuard<GatewayStatus>,
    next_report: impl Future<Output = T>,
) -> T {
    let mut before = GatewayStatus::default();
    presence.update(|status| {
        before = status.clone();
        status.is_ready = false;
        status.problem = Some("it has stopped answering".into());
        status.live_nodes.clear();
    });
    let report = next_report.await;
    presence.update(|status| *status = before);
    report
}
