//! `NodeService`, which agents call.

use postern_cloud::{AwsProof, Proof, Provider};
use postern_os::text::sanitize;
use postern_proto::v1::node_service_server::NodeService;
use postern_proto::v1::{self, agent_message, enrol_request, hub_message, identity};
use secrecy::ExposeSecret;
use tonic::{Request, Streaming};

use super::gate::{Deadline, found};
use super::{Api, Replies, Reply, inbox, invalid, relay, replies, reply};
use crate::base::error::Result;
use crate::services::agents::{
    Assignment, FromAgent, Hello, NodeIdentity, Notice, ToAgent, TunnelSettings,
};
use crate::services::enrolment::{Challenge, Evidence};
use crate::shared::connection::ConnectionGuard;
use crate::shared::node_auth::KeyProof;
use crate::shared::outbox;
use crate::shared::relays::{OpenedRelay, RelayRequest};

impl Api {
    /// Runs a stranger's call. A refusal is kept for the operator to read, since no person is at the other end.
    pub(super) async fn noting_refusal<T>(
        &self,
        connection: &ConnectionGuard,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        connection
            .during(call)
            .await
            .map_err(|error| self.refusals.note(connection.address, error))
    }
}

#[tonic::async_trait]
impl NodeService for Api {
    type AttendStream = Replies<v1::HubMessage>;
    type RelayStream = Replies<v1::RelayFrame>;

    async fn challenge(&self, request: Request<v1::ChallengeRequest>) -> Reply<v1::ChallengeReply> {
        let connection: ConnectionGuard = found(&request)?;
        let region = &request.get_ref().aws_region;
        let region = (!region.is_empty()).then_some((Provider::Aws, region.as_str()));
        let challenge = self
            .services
            .enrolment
            .challenge(connection.address, region);
        let Challenge {
            nonce,
            now,
            proof_host,
        } = self.noting_refusal(&connection, challenge).await?;
        reply(v1::ChallengeReply {
            nonce,
            unix_time: now.0,
            sts_host: proof_host,
        })
    }

    async fn enrol(&self, request: Request<v1::EnrolRequest>) -> Reply<v1::EnrolReply> {
        let connection: ConnectionGuard = found(&request)?;
        found::<Deadline, _>(&request)?.lift();
        let v1::EnrolRequest {
            key,
            proof,
            hostname,
        } = request.into_inner();
        let key = key.map(Into::into).unwrap_or_default();
        let enrol = self.services.enrolment.enrol(
            connection.address,
            key,
            proof.map(Into::into),
            &hostname,
        );
        let id = self.noting_refusal(&connection, enrol).await?;
        connection.admit();
        reply(v1::EnrolReply { node_id: id.into() })
    }

    async fn get_config(&self, request: Request<v1::GetConfigRequest>) -> Reply<v1::MachineConfig> {
        let connection: ConnectionGuard = found(&request)?;
        found::<Deadline, _>(&request)?.lift();
        let config = self
            .services
            .agents
            .machine_config(connection.address, identity(request.into_inner().identity));
        reply(v1::MachineConfig {
            yaml: self
                .noting_refusal(&connection, config)
                .await?
                .expose_secret()
                .into(),
        })
    }

    async fn attend(
        &self,
        request: Request<Streaming<v1::AgentMessage>>,
    ) -> Reply<Self::AttendStream> {
        let connection: ConnectionGuard = found(&request)?;
        let deadline: Deadline = found(&request)?;
        let mut messages = request.into_inner();
        let Some(agent_message::Kind::Hello(hello)) =
            messages.message().await?.and_then(|message| message.kind)
        else {
            return Err(invalid("the first message must be a hello").into());
        };
        deadline.lift();
        let session = self
            .noting_refusal(
                &connection,
                self.services.agents.greet(connection.address, hello.into()),
            )
            .await?;
        connection.admit();
        let services = self.services.clone();
        let messages = Box::new(inbox(messages, from_agent));
        replies(outbox::stream(|outbox| async move {
            services.agents.serve(session, messages, outbox).await
        }))
    }

    async fn relay(&self, request: Request<Streaming<v1::RelayFrame>>) -> Reply<Self::RelayStream> {
        let connection: ConnectionGuard = found(&request)?;
        let mut frames = request.into_inner();
        let first = frames.message().await?.unwrap_or_default();
        let OpenedRelay {
            node,
            target,
            stream,
        } = self.relays.accept(&first.data, sanitize(&first.error))?;
        connection.admit();
        let services = self.services.clone();
        replies(outbox::stream(move |outbox| async move {
            tokio::select! {
                () = relay::carry(stream, frames, |frame| outbox.send(frame)) => Ok(()),
                ended = services.agents.until_cut_off(&node, target) => ended,
            }
        }))
    }
}

fn identity(identity: Option<v1::Identity>) -> Option<NodeIdentity> {
    Some(match identity?.kind? {
        identity::Kind::Key(proof) => NodeIdentity::Key(proof.into()),
        identity::Kind::Credential(credential) => NodeIdentity::Credential(credential),
    })
}

fn from_agent(message: v1::AgentMessage) -> Option<FromAgent> {
    match message.kind? {
        agent_message::Kind::Status(line) => Some(FromAgent::Activity(line)),
        agent_message::Kind::SpotNotice(is_given) => {
            is_given.then_some(FromAgent::Notice(Notice::Spot))
        }
        agent_message::Kind::TerminateNotice(is_given) => {
            is_given.then_some(FromAgent::Notice(Notice::Terminate))
        }
        agent_message::Kind::GatewayIsSilent(is_silent) => {
            Some(FromAgent::GatewayIsSilent(is_silent))
        }
        agent_message::Kind::Hello(_) => None,
    }
}

impl From<v1::KeyProof> for KeyProof {
    fn from(
        v1::KeyProof {
            public_key,
            nonce,
            signature,
        }: v1::KeyProof,
    ) -> Self {
        Self {
            public_key,
            nonce,
            signature,
        }
    }
}

impl From<enrol_request::Proof> for Evidence {
    fn from(proof: enrol_request::Proof) -> Self {
        let signed = |provider, v1::SignedProof { region, document }| {
            Self::Cloud(Proof::Signed {
                provider,
                region,
                document,
            })
        };
        match proof {
            enrol_request::Proof::Token(token) => Self::Token(token),
            enrol_request::Proof::Gcp(proof) => signed(Provider::Gcp, proof),
            enrol_request::Proof::Azure(proof) => signed(Provider::Azure, proof),
            enrol_request::Proof::Aws(v1::AwsProof {
                region,
                date,
                access_key_id,
                session_token,
                signature,
            }) => {
                let session_token = session_token.into();
                Self::Cloud(Proof::Aws(AwsProof {
                    region,
                    date,
                    access_key_id,
                    session_token,
                    signature,
                }))
            }
        }
    }
}

impl From<v1::Hello> for Hello {
    fn from(hello: v1::Hello) -> Self {
        Self {
            identity: identity(hello.identity),
            voucher: hello.voucher,
            wireguard_key: hello.wireguard_public_key,
            agent_version: hello.agent_version,
            boot_id: hello.boot_id,
        }
    }
}

impl From<ToAgent> for v1::HubMessage {
    fn from(message: ToAgent) -> Self {
        let kind = match message {
            ToAgent::Assignment(assignment) => hub_message::Kind::Assignment((*assignment).into()),
            ToAgent::OpenRelay(RelayRequest { ticket, target }) => {
                hub_message::Kind::OpenRelay(v1::OpenRelay {
                    ticket,
                    target: v1::RelayTarget::from(target).into(),
                })
            }
        };
        Self { kind: Some(kind) }
    }
}

impl From<Assignment> for v1::Assignment {
    fn from(assignment: Assignment) -> Self {
        Self {
            node_id: assignment.id.into(),
            name: assignment.name,
            cluster: assignment.cluster.into(),
            state: assignment.state.to_string(),
            reason: assignment.reason,
            tunnel: assignment.tunnel.map(Into::into),
            config_revision: assignment.config_revision.unwrap_or_default(),
            voucher: assignment.voucher.unwrap_or_default(),
            direct: assignment.direct.unwrap_or_default(),
        }
    }
}

impl From<TunnelSettings> for v1::TunnelSettings {
    fn from(tunnel: TunnelSettings) -> Self {
        let gateways = tunnel.gateways.iter();
        Self {
            address: tunnel.address.to_string(),
            resolver: tunnel.resolver.to_string(),
            direct: tunnel.direct.iter().map(ToString::to_string).collect(),
            nodes: tunnel.nodes.iter().map(ToString::to_string).collect(),
            gateways: gateways
                .map(|it| v1::GatewayEndpoint {
                    public_key: it.public_key.into(),
                    endpoint: it.address.to_string(),
                })
                .collect(),
        }
    }
}
