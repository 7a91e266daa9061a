//! A crowd of instances in this process. Each speaks the agent's protocol from an address of its own, with no tunnel.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::join_all;
use postern_os::random::random;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::*;
use postern_proto::{Backoff, Pin, connect_over};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tonic::Streaming;
use tonic::transport::Channel;

use crate::aws::{self, Launch};
use crate::host::sh;
use crate::serve::RUNTIME;
use crate::talos::Config;
use crate::{HUB, Lab, sandbox};

pub const GROUP: &str = "prod-workers";
const CROWDS_FROM: Ipv4Addr = Ipv4Addr::new(10, 20, 128, 1);
/// The same as an agent's.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Client = NodeServiceClient<Channel>;

/// Instances that have their configs, and have not applied them yet.
pub struct Joined(Vec<(Instance, MachineConfig, Streaming<HubMessage>)>);

/// The agents of configured nodes. They are connected until this is dropped.
pub struct Connected {
    _sessions: JoinSet<()>,
}

struct Instance {
    id: String,
    address: Ipv4Addr,
    key: EnrolmentKey,
    pin: Pin,
}

/// Addresses in the nodes' network, which this process may bind from now on.
pub fn crowd_addresses(count: u32) -> impl Iterator<Item = Ipv4Addr> {
    sh(&format!(
        "ip route replace local {}/17 dev lo",
        Ipv4Addr::from(CROWDS_FROM.to_bits() - 1)
    ));
    (0..count).map(|number| Ipv4Addr::from(CROWDS_FROM.to_bits() + number))
}

/// Starts all the instances at the same moment. Also returns the seconds until the last had its config.
pub fn join_at_once(lab: &Lab, count: u32) -> (Joined, f64) {
    sandbox::allow_many_sockets();
    let pin: Pin = lab.pin().parse().unwrap();
    let launch = |address| {
        let id = lab.aws.launch(address, &Launch::group(GROUP));
        Instance {
            id,
            address,
            key: EnrolmentKey::from_seed(&random()),
            pin,
        }
    };
    let instances: Vec<Instance> = crowd_addresses(count).map(launch).collect();
    let began = Instant::now();
    let join = |instance: Instance| {
        RUNTIME.spawn(async move {
            let (config, session) = keep_trying(|| instance.join()).await;
            (instance, config, session)
        })
    };
    let joined = RUNTIME.block_on(join_all(instances.into_iter().map(join)));
    (
        Joined(joined.into_iter().map(Result::unwrap).collect()),
        began.elapsed().as_secs_f64(),
    )
}

impl Joined {
    /// Has each agent come back with the credential from its config, as it does once Talos has applied that.
    pub fn apply_configs(self) -> Connected {
        let come_back = |(instance, config, first_session): (Instance, MachineConfig, _)| {
            RUNTIME.spawn(async move {
                let config = Config::parse(str::from_utf8(&config.yaml).unwrap()).unwrap();
                let credential = config
                    .agent_variable("POSTERN_CREDENTIAL")
                    .unwrap()
                    .to_owned();
                drop((config, first_session));
                let attend = || async {
                    let mut hub = instance.connect().await?;
                    let session = instance
                        .attend(&mut hub, identity::Kind::Credential(credential.clone()))
                        .await?;
                    Ok((hub, session))
                };
                keep_trying(attend).await
            })
        };
        let mut sessions = JoinSet::new();
        for attended in RUNTIME.block_on(join_all(self.0.into_iter().map(come_back))) {
            let (hub, session) = attended.unwrap();
            sessions.spawn_on(refuse_relays(hub, session), RUNTIME.handle());
        }
        Connected {
            _sessions: sessions,
        }
    }
}

impl Instance {
    /// All that an agent does up to its config, but for the tunnel's handshake.
    async fn join(&self) -> anyhow::Result<(MachineConfig, Streaming<HubMessage>)> {
        let mut hub = self.connect().await?;
        let proof = self.prove_key(&mut hub, "").await?;
        let mut session = match self.attend(&mut hub, identity::Kind::Key(proof)).await {
            Err(status) if status.code() == tonic::Code::NotFound => {
                let key = self.prove_key(&mut hub, aws::REGION).await?;
                let proof =
                    aws::proof(&self.id, &binding(&self.pin, &key.nonce, self.key.public()));
                let proof = Some(enrol_request::Proof::Aws(proof));
                hub.enrol(EnrolRequest {
                    key: Some(key),
                    proof,
                    hostname: self.id.clone(),
                })
                .await?;
                let proof = self.prove_key(&mut hub, "").await?;
                self.attend(&mut hub, identity::Kind::Key(proof)).await?
            }
            other => other?,
        };
        match session
            .message()
            .await?
            .and_then(|message| message.kind)
            .context("the session has ended")?
        {
            hub_message::Kind::Assignment(assignment) if !assignment.config_revision.is_empty() => {
            }
            other => panic!("{} is not approved: {other:?}", self.id),
        }
        let identity = Some(Identity {
            kind: Some(identity::Kind::Key(self.prove_key(&mut hub, "").await?)),
        });
        let config = hub
            .get_config(GetConfigRequest { identity })
            .await?
            .into_inner();
        assert!(str::from_utf8(&config.yaml)?.contains(&self.id));
        Ok((config, session))
    }

    async fn connect(&self) -> anyhow::Result<Client> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((self.address, 0).into())?;
        let connect =
            async { connect_over(socket.connect((HUB, 7443).into()).await?, self.pin).await };
        Ok(NodeServiceClient::new(
            timeout(CONNECT_TIMEOUT, connect).await??,
        ))
    }

    async fn prove_key(&self, hub: &mut Client, region: &str) -> tonic::Result<KeyProof> {
        let challenge = hub
            .challenge(ChallengeRequest {
                aws_region: region.into(),
            })
            .await?
            .into_inner();
        Ok(self.key.prove(&self.pin, &challenge.nonce))
    }

    async fn attend(
        &self,
        hub: &mut Client,
        identity: identity::Kind,
    ) -> tonic::Result<Streaming<HubMessage>> {
        let hello = Hello {
            identity: Some(Identity {
                kind: Some(identity),
            }),
            wireguard_public_key: self.key.public().into(),
            boot_id: self.id.clone(),
            ..Hello::default()
        };
        let hello = tokio_stream::once(AgentMessage {
            kind: Some(agent_message::Kind::Hello(hello)),
        });
        Ok(hub
            .attend(hello.chain(tokio_stream::pending()))
            .await?
            .into_inner())
    }
}

/// Waits between attempts as an agent does.
async fn keep_trying<T, F: Future<Output = anyhow::Result<T>>>(attempt: impl Fn() -> F) -> T {
    let began = Instant::now();
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(cause) => assert!(began.elapsed() < Duration::from_secs(600), "{cause:#}"),
        }
        backoff.wait().await;
    }
}

/// No Talos runs behind these agents, so each answers as it would while its machine installs.
async fn refuse_relays(mut hub: Client, mut session: Streaming<HubMessage>) {
    while let Ok(Some(message)) = session.message().await {
        if let Some(hub_message::Kind::OpenRelay(OpenRelay { ticket, .. })) = message.kind {
            let refusal = RelayFrame {
                data: ticket,
                error: "connection refused".into(),
            };
            let _ = hub.relay(tokio_stream::once(refusal)).await;
        }
    }
}
