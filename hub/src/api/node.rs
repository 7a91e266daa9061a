//! `NodeService`.

use postern_proto::v1::agent_message::Kind;
use postern_proto::v1::node_service_server::NodeService;
use postern_proto::v1::{
    AgentMessage, ChallengeReply, ChallengeRequest, EnrolReply, EnrolRequest, GetConfigRequest, HubMessage,
    MachineConfig, hub_message,
};
use secrecy::ExposeSecret;
use tonic::{Request, Streaming};

use super::gate::{Peer, found};
use super::{Api, Reply, Stream, reply, stream};
use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::store::Topic;

impl Api {
    /// Keeps a refusal for the operator to read, since no person is at the other end of these calls.
    pub(super) fn noted<T>(&self, peer: &Peer, result: Result<T>) -> Result<T> {
        result.map_err(|error| self.0.refusals.note(peer.address, error))
    }
}

#[tonic::async_trait]
impl NodeService for Api {
    type AttendStream = Stream<HubMessage>;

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
        let (id, shown) = self.noted(&peer, core.greet(hello, peer.address).await)?;
        peer.welcome();

        stream(|replies| async move {
            let visit = core.presence.agents.arrive(&id);
            let mut own = core.store.subscribe(Topic::Node(id.clone()));
            let mut shared = core.store.subscribe(Topic::Assignments);
            let send = async {
                let mut sent = None;
                loop {
                    let kind = Some(hub_message::Kind::Assignment(core.assignment(&id, shown).await?));
                    if kind != sent {
                        sent = kind.clone();
                        let _ = replies.send(Ok(HubMessage { kind })).await;
                    }
                    tokio::select! { _ = own.changed() => {}, _ = shared.changed() => {} }
                }
            };
            let receive = async {
                while let Some(message) = messages.message().await? {
                    if let Some(Kind::Status(status)) = message.kind {
                        visit.update(|said| *said = claim(&status));
                    }
                }
                Ok(())
            };
            tokio::select! { ended = send => ended, ended = receive => ended }
        })
    }
}
