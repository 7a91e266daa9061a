//! `HubService`, which the other hubs on the same database call.

use std::net::IpAddr;
use std::time::Duration;

use postern_model::Actor;
use postern_proto::v1;
use postern_proto::v1::hub_service_server::HubService;
use prost::Message;
use tonic::{Request, Streaming};

use super::messages::{all_into, run, run_request};
use super::{Api, Replies, Reply, invalid, relay, replies, reply};
use crate::base::error::Error;
use crate::base::presence::{AgentStatus, GatewayStatus, SentState};
use crate::shared::outbox;

const BETWEEN_UPDATES: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl HubService for Api {
    type FollowPresenceStream = Replies<v1::PresenceUpdate>;
    type RelayStream = Replies<v1::RelayFrame>;
    type FollowInfraRunStream = Replies<v1::InfraOutput>;

    async fn follow_presence(
        &self,
        _: Request<v1::FollowPresenceRequest>,
    ) -> Reply<Self::FollowPresenceStream> {
        let presence = self.presence.clone();
        replies(outbox::stream(|updates| async move {
            let mut sent_agents = SentState::default();
            let mut sent_gateways = SentState::default();
            let mut is_first = true;
            loop {
                let agents = presence.agents.changes_since(&mut sent_agents);
                let gateways = presence.gateways.changes_since(&mut sent_gateways);
                let update = v1::PresenceUpdate {
                    agents: agents
                        .new
                        .into_iter()
                        .map(|(id, status)| (id.into(), status.into()))
                        .collect(),
                    agents_gone: all_into(agents.gone),
                    gateways: gateways
                        .new
                        .into_iter()
                        .map(|(id, status)| (id.into(), status.into()))
                        .collect(),
                    gateways_gone: all_into(gateways.gone),
                };
                if std::mem::take(&mut is_first) || update != v1::PresenceUpdate::default() {
                    updates.send(update).await;
                }
                tokio::time::sleep(BETWEEN_UPDATES).await;
            }
        }))
    }

    async fn relay(&self, request: Request<Streaming<v1::RelayFrame>>) -> Reply<Self::RelayStream> {
        let mut frames = request.into_inner();
        let wanted =
            v1::RelayRequest::decode(&frames.message().await?.unwrap_or_default().data[..])
                .unwrap_or_default();
        let target = relay::target_of(wanted.target())
            .ok_or_else(|| invalid("the first frame must hold a request"))?;
        let opened = self.relays.open_here(&wanted.node_id.into(), target).await;
        let stream = opened.map_err(|why| Error::TryAgain(why.to_string()))?;
        replies(outbox::stream(|outbox| async move {
            relay::carry(stream, frames, |frame| outbox.send(frame)).await;
            Ok(())
        }))
    }

    async fn start_infra_run(&self, request: Request<v1::ForwardedRun>) -> Reply<v1::InfraRun> {
        let v1::ForwardedRun {
            user,
            address,
            request,
            credential,
        } = request.into_inner();
        let actor = if user == Actor::Hub.name() {
            Actor::Hub
        } else {
            let address = address.and_then(|address| address.parse::<IpAddr>().ok());
            Actor::user(self.auth.with_credential(&credential).await?, address)
        };
        let request = run_request(request.unwrap_or_default())?;
        reply(run(self.services.infra.start_here(actor, request).await?))
    }

    async fn follow_infra_run(
        &self,
        request: Request<v1::InfraRunId>,
    ) -> Reply<Self::FollowInfraRunStream> {
        replies(
            self.services
                .infra
                .follow(&Actor::Hub, request.into_inner().into())?,
        )
    }
}

impl From<AgentStatus> for v1::AgentPresence {
    fn from(
        AgentStatus {
            since,
            cluster,
            boot_id,
            activity,
            gateway_is_silent,
        }: AgentStatus,
    ) -> Self {
        Self {
            since,
            cluster: cluster.into(),
            boot_id: Some(boot_id),
            status: activity,
            gateway_is_silent,
        }
    }
}

impl From<v1::AgentPresence> for AgentStatus {
    fn from(
        v1::AgentPresence {
            since,
            cluster,
            boot_id,
            status,
            gateway_is_silent,
        }: v1::AgentPresence,
    ) -> Self {
        Self {
            since,
            cluster: cluster.into(),
            boot_id: boot_id.unwrap_or_default(),
            activity: status,
            gateway_is_silent,
        }
    }
}

impl From<GatewayStatus> for v1::GatewayPresence {
    fn from(status: GatewayStatus) -> Self {
        Self {
            since: status.since,
            is_ready: Some(status.is_ready),
            problem: status.problem,
            live_nodes: all_into(status.live_nodes),
            withheld_nodes: all_into(status.withheld_nodes),
            dropped_records: status.dropped_records,
            open_flows: status.open_flows,
            addresses: status.addresses.iter().map(ToString::to_string).collect(),
        }
    }
}

impl From<v1::GatewayPresence> for GatewayStatus {
    fn from(status: v1::GatewayPresence) -> Self {
        Self {
            since: status.since,
            is_ready: status.is_ready(),
            problem: status.problem,
            live_nodes: all_into(status.live_nodes),
            withheld_nodes: all_into(status.withheld_nodes),
            dropped_records: status.dropped_records,
            open_flows: status.open_flows,
            addresses: status
                .addresses
                .iter()
                .filter_map(|address| address.parse().ok())
                .collect(),
        }
    }
}
