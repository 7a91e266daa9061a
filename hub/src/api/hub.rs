//! `HubService`.

use std::time::Duration;

use postern_proto::v1::hub_service_server::HubService;
use postern_proto::v1::{
    FollowPresenceRequest, ForwardedRun, InfraOutput, InfraRun, InfraRunId, PresenceUpdate, RelayFrame, RelayRequest,
};
use prost::Message;
use tonic::{Request, Streaming};

use super::operator::stream_output;
use super::{Api, Reply, Stream, reply, stream};
use crate::error::Error;
use crate::relay::carry;
use crate::store::Actor;

const BETWEEN_UPDATES: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl HubService for Api {
    type FollowPresenceStream = Stream<PresenceUpdate>;
    type RelayStream = Stream<RelayFrame>;
    type FollowInfraRunStream = Stream<InfraOutput>;

    async fn follow_presence(&self, _: Request<FollowPresenceRequest>) -> Reply<Self::FollowPresenceStream> {
        let core = self.0.clone();
        stream(|updates| async move {
            let (mut told_of_agents, mut told_of_gateways, mut is_first) =
                (Default::default(), Default::default(), true);
            loop {
                let (agents, agents_gone) = core.presence.agents.changes(&mut told_of_agents);
                let (gateways, gateways_gone) = core.presence.gateways.changes(&mut told_of_gateways);
                let update = PresenceUpdate { agents, agents_gone, gateways, gateways_gone };
                if std::mem::take(&mut is_first) || update != PresenceUpdate::default() {
                    let _ = updates.send(Ok(update)).await;
                }
                tokio::time::sleep(BETWEEN_UPDATES).await;
            }
        })
    }

    async fn relay(&self, request: Request<Streaming<RelayFrame>>) -> Reply<Self::RelayStream> {
        let mut frames = request.into_inner();
        let wanted = RelayRequest::decode(&frames.message().await?.unwrap_or_default().data[..]);
        let wanted = wanted.map_err(|_| Error::Invalid("the first frame must hold a request".into()))?;
        let relay = self.0.relays.open(&wanted.node_id, wanted.target()).await.map_err(Error::TryAgain)?;
        stream(|replies| async move {
            carry(relay, frames, replies, Ok).await;
            Ok(())
        })
    }

    async fn start_infra_run(&self, request: Request<ForwardedRun>) -> Reply<InfraRun> {
        let ForwardedRun { user, address, request } = request.into_inner();
        let actor = Actor::new(&user, address.and_then(|address| address.parse().ok()));
        reply(self.0.start_infra_run_here(actor, request.unwrap_or_default()).await)
    }

    async fn follow_infra_run(&self, request: Request<InfraRunId>) -> Reply<Self::FollowInfraRunStream> {
        stream_output(self.0.clone(), request.into_inner())
    }
}
