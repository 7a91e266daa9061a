//! `NodeService`.

use postern_proto::v1::agent_message::Kind;
use postern_proto::v1::node_service_server::NodeService;
use postern_proto::v1::{
    AgentMessage, AgentPresence, ChallengeReply, ChallengeRequest, EnrolReply, EnrolRequest, GetConfigRequest,
    HubMessage, MachineConfig, RelayFrame, RelayTarget, hub_message,
};
use secrecy::ExposeSecret;
use tonic::{Request, Streaming};

use super::gate::found;
use super::peer::Peer;
use super::{Api, Reply, Stream, reply, stream};
use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::presence::unix_millis;
use crate::relay::carry;
use crate::store::{State, Topic};

impl Api {
    /// Keeps a refusal for the operator to read, since no person is at the other end of these calls.
    pub(super) fn noted<T>(&self, peer: &Peer, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.0.refusals.note(peer.address, error))
    }
}

#[tonic::async_trait]
impl NodeService for Api {
    type AttendStream = Stream<HubMessage>;
    type RelayStream = Stream<RelayFrame>;

    async fn challenge(&self, request: Request<ChallengeRequest>) -> Reply<ChallengeReply> {
        reply(self.noted(&found(&request)?, self.0.challenge(&request.get_ref().aws_region).await))
    }

    async fn enrol(&self, request: Request<EnrolRequest>) -> Reply<EnrolReply> {
        let peer: Peer = found(&request)?;
        reply(
            self.noted(&peer, self.0.enrol(request.into_inner(), peer.address).await)
                .map(|node_id| EnrolReply { node_id }),
        )
    }

    async fn get_config(&self, request: Request<GetConfigRequest>) -> Reply<MachineConfig> {
        let peer: Peer = found(&request)?;
        let config = self.noted(&peer, self.0.machine_config(request.into_inner().identity, peer.address).await);
        reply(config.map(|config| MachineConfig { yaml: config.expose_secret().into() }))
    }

    async fn attend(&self, request: Request<Streaming<AgentMessage>>) -> Reply<Self::AttendStream> {
        let (peer, core): (Peer, _) = (found(&request)?, self.0.clone());
        let mut messages = request.into_inner();
        let Some(Kind::Hello(hello)) = messages.message().await?.and_then(|message| message.kind) else {
            return Err(Error::Invalid("the first message must be a hello".into()).into());
        };
        let boot_id = claim(&hello.boot_id);
        let (node, shown) = self.noted(&peer, core.greet(hello, peer.address).await)?;
        peer.welcome(None);

        stream(|replies| async move {
            let mut relay_requests = core.relays.arrive(&node.id);
            let agent = AgentPresence { since: unix_millis(), cluster: node.cluster.clone(), boot_id, status: None };
            let visit = core.presence.agents.arrive(&node.id, agent);
            core.store.announce(&Topic::Cluster(node.cluster.clone()));
            let mut own = core.store.subscribe(Topic::Node(node.id.clone()));
            let mut shared = core.store.subscribe(Topic::Assignments);
            let send = async {
                let mut sent = None;
                loop {
                    let kind = Some(hub_message::Kind::Assignment(core.assignment(&node, shown).await?));
                    if kind != sent {
                        sent = kind.clone();
                        let _ = replies.send(Ok(HubMessage { kind })).await;
                    }
                    tokio::select! { _ = own.changed() => {}, _ = shared.changed() => {} }
                }
            };
            let receive = async {
                while let Some(message) = messages.message().await? {
                    match message.kind {
                        Some(Kind::Status(status)) => visit.update(|said| said.status = claim(&status)),
                        Some(Kind::SpotNotice(true)) => core.note_spot_notice(&node.id).await?,
                        _ => {}
                    }
                }
                Ok(())
            };
            let ask_for_relays = async {
                while let Some(request) = relay_requests.recv().await {
                    let _ = replies.send(Ok(HubMessage { kind: Some(hub_message::Kind::OpenRelay(request)) })).await;
                }
                // A later connection of the same node has taken over.
                std::future::pending().await
            };
            tokio::select! { ended = send => ended, ended = receive => ended, never = ask_for_relays => never }
        })
    }

    async fn relay(&self, request: Request<Streaming<RelayFrame>>) -> Reply<Self::RelayStream> {
        let (peer, core): (Peer, _) = (found(&request)?, self.0.clone());
        let mut frames = request.into_inner();
        let (purpose, near_end) = core.relays.accept(&frames.message().await?.unwrap_or_default())?;
        peer.welcome(None);

        stream(|replies| async move {
            let is_cut_off = async {
                let mut changes = core.store.subscribe(Topic::Node(purpose.node_id.clone()));
                loop {
                    let node = core.store.read().await?.node(&purpose.node_id).await?;
                    if purpose.target != RelayTarget::Log && node.is_none_or(|node| node.state != State::Configured) {
                        return Ok(());
                    }
                    let _ = changes.changed().await;
                }
            };
            tokio::select! {
                () = carry(near_end, frames, replies, Ok) => Ok(()),
                ended = is_cut_off => ended,
            }
        })
    }
}
