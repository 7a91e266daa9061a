//! Machines that speak the agent's protocol.

use std::net::Ipv4Addr;

use postern_cloud::Instance;
use postern_os::random::random;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::{self, agent_message, enrol_request, hub_message, identity};
use postern_proto::{Pin, connect_over};
use postern_talos::yaml;
use tokio::net::TcpSocket;
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

use super::{FakeCloud, TestHub, wait_for};

/// A machine with a key of its own, and a connection to the hub from its own address.
pub struct Caller {
    pub client: NodeServiceClient<Channel>,
    key: EnrolmentKey,
    pin: Pin,
}

/// The agent of a configured node. It is connected until it is dropped.
pub struct Agent {
    pub instance: Instance,
    _session: Streaming<v1::HubMessage>,
}

impl Caller {
    pub async fn at(hub: &TestHub, address: Ipv4Addr) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((address, 0).into()).unwrap();
        let channel = connect_over(socket.connect(hub.node_address).await.unwrap(), hub.pin)
            .await
            .unwrap();
        Self {
            client: NodeServiceClient::new(channel),
            key: EnrolmentKey::from_seed(&random()),
            pin: hub.pin,
        }
    }

    pub async fn enrol_by_token(&self, token: &str) -> Result<String, Status> {
        self.enrol(|_| enrol_request::Proof::Token(token.into()))
            .await
    }

    pub async fn enrol_as(&self, instance: &Instance) -> Result<String, Status> {
        self.enrol(|binding| FakeCloud::proof(&instance.id, binding))
            .await
    }

    /// Returns the node's id.
    async fn enrol(
        &self,
        prove: impl FnOnce(String) -> enrol_request::Proof,
    ) -> Result<String, Status> {
        let key = self.prove_key().await;
        let proof = prove(binding(&self.pin, &key.nonce, self.key.public()));
        let request = v1::EnrolRequest {
            key: Some(key),
            proof: Some(proof),
            hostname: String::new(),
        };
        Ok(self
            .client
            .clone()
            .enrol(request)
            .await?
            .into_inner()
            .node_id)
    }

    async fn prove_key(&self) -> v1::KeyProof {
        let challenge = self
            .client
            .clone()
            .challenge(v1::ChallengeRequest::default())
            .await
            .unwrap();
        self.key.prove(&self.pin, &challenge.into_inner().nonce)
    }

    async fn attend(&self, identity: identity::Kind) -> Streaming<v1::HubMessage> {
        let hello = v1::Hello {
            identity: Some(v1::Identity {
                kind: Some(identity),
            }),
            wireguard_public_key: self.key.public().into(),
            boot_id: "the-first".into(),
            ..Default::default()
        };
        let hello = tokio_stream::once(v1::AgentMessage {
            kind: Some(agent_message::Kind::Hello(hello)),
        });
        self.client
            .clone()
            .attend(hello.chain(tokio_stream::pending()))
            .await
            .unwrap()
            .into_inner()
    }

    /// Waits for the node's config, and returns the credential that is in it.
    async fn fetch_credential(&self) -> String {
        let mut messages = self
            .attend(identity::Kind::Key(self.prove_key().await))
            .await;
        wait_for(
            async || match messages.message().await.unwrap().unwrap().kind {
                Some(hub_message::Kind::Assignment(assignment))
                    if !assignment.config_revision.is_empty() =>
                {
                    Ok(())
                }
                other => Err(other),
            },
        )
        .await;
        let identity = Some(v1::Identity {
            kind: Some(identity::Kind::Key(self.prove_key().await)),
        });
        let config = self
            .client
            .clone()
            .get_config(v1::GetConfigRequest { identity })
            .await
            .unwrap()
            .into_inner();
        let documents = yaml::parse(str::from_utf8(&config.yaml).unwrap()).unwrap();
        let mut variables = documents
            .iter()
            .filter_map(|document| document.get("environment"))
            .flat_map(|it| it.items());
        variables
            .find_map(|it| it.text().ok()?.strip_prefix("POSTERN_CREDENTIAL="))
            .unwrap()
            .into()
    }
}

impl Agent {
    /// Like a real agent, it keeps trying while the hub refuses it.
    pub async fn join(hub: &TestHub, instance: Instance) -> Self {
        let caller = wait_for(async || {
            let caller = Caller::at(hub, instance.private_address.unwrap()).await;
            caller.enrol_as(&instance).await.map(|_| caller)
        })
        .await;
        let credential = caller.fetch_credential().await;
        Self {
            instance,
            _session: caller.attend(identity::Kind::Credential(credential)).await,
        }
    }
}
