//! Talks to the hub: enrols if it must, and then hears what the hub wants for as long as it can.

use std::convert::Infallible;

use anyhow::{Context, bail};
use postern_os::StateDir;
use postern_os::hash::fingerprint;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::{
    AgentMessage, Assignment, ChallengeReply, ChallengeRequest, EnrolRequest, GetConfigRequest,
    Hello, HubMessage, Identity, agent_message, enrol_request, hub_message, identity,
};
use postern_proto::{Backoff, MESSAGE_LIMIT, connect_one_of, describe};
use secrecy::ExposeSecret;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::cloud::Notice;
use crate::config;
use crate::log::Log;
use crate::relay::Relays;
use crate::settings::{Proof, Settings};
use crate::state::{Shared, watch_status_line};

const ENROLMENT_KEY: &str = "enrolment.key";
const BOOT_ID: &str = "boot.id";
const VOUCHER: &str = "voucher";

/// One connection to a hub.
pub struct Session<'a> {
    client: NodeServiceClient<Channel>,
    settings: &'a Settings,
    dir: &'a StateDir,
    state: &'a Shared,
}

pub async fn stay_connected(
    settings: &Settings,
    dir: &StateDir,
    state: &Shared,
    log: &Log,
) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        let attempt = async {
            let (&hub, channel) = connect_one_of(&settings.hubs, settings.pin).await?;
            let client = NodeServiceClient::new(channel);
            let relays = Relays {
                hub,
                pin: settings.pin,
                is_talos_node: settings.credential.is_some(),
                log: log.clone(),
            };
            Session {
                client: client.max_decoding_message_size(MESSAGE_LIMIT),
                settings,
                dir,
                state,
            }
            .run(&relays, &mut backoff)
            .await
        };
        let Err::<Infallible, _>(cause) = attempt.await;
        let why = cause
            .downcast_ref::<Status>()
            .map_or_else(|| format!("{cause:#}"), describe);
        state.send_modify(|state| {
            state.hub = Err(why);
            state.config = None;
        });
        backoff.wait().await;
    }
}

impl Session<'_> {
    async fn run(self, relays: &Relays, backoff: &mut Backoff) -> anyhow::Result<Infallible> {
        let key = self.state.borrow().wireguard_key.public();
        let (outbox, mut inbox) = match self.attend(key.0).await {
            Err(cause)
                if self.settings.credential.is_none()
                    && cause
                        .downcast_ref::<Status>()
                        .is_some_and(|status| status.code() == Code::NotFound) =>
            {
                self.state.send_modify(|state| state.wanted.cut_off());
                self.enrol().await?;
                self.attend(key.0).await?
            }
            other => other?,
        };
        if self.settings.credential.is_some() {
            self.dir.remove(ENROLMENT_KEY)?;
        }

        let listen = async {
            // The open relays end with the session. A relay that fails is the hub's to report.
            let mut open = JoinSet::new();
            while let Some(HubMessage { kind }) = inbox.message().await? {
                match kind {
                    Some(hub_message::Kind::Assignment(assignment)) => {
                        *backoff = Backoff::default();
                        self.accept(assignment);
                    }
                    Some(hub_message::Kind::OpenRelay(request)) => {
                        drop(open.spawn(relays.clone().open(request)))
                    }
                    None => {}
                }
                while open.try_join_next().is_some() {}
            }
            bail!("the hub closed the connection")
        };
        let report = watch_status_line(self.state, async |line| {
            let _ = outbox
                .send(AgentMessage {
                    kind: Some(agent_message::Kind::Status(line.into())),
                })
                .await;
        });
        let report_silence = async {
            let mut changes = self.state.subscribe();
            let mut is_silent = false;
            loop {
                let _ = changes
                    .wait_for(|state| state.gateway_is_silent() != is_silent)
                    .await;
                is_silent = !is_silent;
                let _ = outbox
                    .send(AgentMessage {
                        kind: Some(agent_message::Kind::GatewayIsSilent(is_silent)),
                    })
                    .await;
            }
        };
        let relay_notice = async {
            let _ = self
                .state
                .subscribe()
                .wait_for(|state| state.notice.is_some())
                .await;
            let kind = match self.state.borrow().notice {
                Some(Notice::Terminate) => agent_message::Kind::TerminateNotice(true),
                _ => agent_message::Kind::SpotNotice(true),
            };
            let _ = outbox.send(AgentMessage { kind: Some(kind) }).await;
            std::future::pending().await
        };
        let mut changes = self.state.subscribe();
        tokio::select! {
            ended = listen => ended,
            never = report => Ok(never),
            never = report_silence => Ok(never),
            never = relay_notice => Ok(never),
            failed = config::deliver(&self, self.state) => failed,
            _ = changes.wait_for(|state| state.wireguard_key.public() != key) => bail!("it must hear of a new key"),
        }
    }

    pub async fn download_config(&self) -> anyhow::Result<Vec<u8>> {
        let request = GetConfigRequest {
            identity: Some(self.identity().await?),
        };
        Ok(self
            .client
            .clone()
            .get_config(request)
            .await?
            .into_inner()
            .yaml)
    }

    fn accept(&self, assignment: Assignment) {
        if !assignment.voucher.is_empty()
            && assignment.voucher != self.voucher()
            && let Err(cause) = self.dir.write(VOUCHER, assignment.voucher.as_bytes())
        {
            tracing::warn!("{cause}");
        }
        self.state.send_modify(|state| {
            state.wanted.follow(&assignment);
            state.hub = Ok(assignment);
        });
    }

    async fn attend(
        &self,
        wireguard_key: [u8; 32],
    ) -> anyhow::Result<(mpsc::Sender<AgentMessage>, Streaming<HubMessage>)> {
        let hello = Hello {
            identity: Some(self.identity().await?),
            wireguard_public_key: wireguard_key.into(),
            agent_version: env!("CARGO_PKG_VERSION").into(),
            boot_id: fingerprint(&self.dir.key(BOOT_ID)?),
            voucher: self.voucher(),
        };
        let (outbox, messages) = mpsc::channel(1);
        outbox
            .send(AgentMessage {
                kind: Some(agent_message::Kind::Hello(hello)),
            })
            .await?;
        Ok((
            outbox,
            self.client
                .clone()
                .attend(ReceiverStream::new(messages))
                .await?
                .into_inner(),
        ))
    }

    fn voucher(&self) -> String {
        self.dir
            .read(VOUCHER)
            .ok()
            .flatten()
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .unwrap_or_default()
    }

    async fn enrol(&self) -> anyhow::Result<()> {
        let key = self.enrolment_key()?;
        let pin = &self.settings.pin;
        let unprovable =
            "this machine has not enrolled; set POSTERN_TOKEN, or in a cloud POSTERN_PLATFORM";
        let (challenge, proof) = match self.settings.proof.as_ref().context(unprovable)? {
            Proof::Token(token) => (
                self.challenge("").await?,
                enrol_request::Proof::Token(token.expose_secret().into()),
            ),
            Proof::Cloud(cloud) => {
                let bind =
                    |challenge: &ChallengeReply| binding(pin, &challenge.nonce, key.public());
                cloud
                    .prove(async |aws_region| self.challenge(aws_region).await, bind)
                    .await?
            }
        };
        let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname")
            .unwrap_or_default()
            .trim()
            .into();
        self.client
            .clone()
            .enrol(EnrolRequest {
                key: Some(key.prove(pin, &challenge.nonce)),
                proof: Some(proof),
                hostname,
            })
            .await?;
        Ok(())
    }

    async fn identity(&self) -> anyhow::Result<Identity> {
        let kind = match &self.settings.credential {
            Some(credential) => identity::Kind::Credential(credential.expose_secret().into()),
            None => identity::Kind::Key(
                self.enrolment_key()?
                    .prove(&self.settings.pin, &self.challenge("").await?.nonce),
            ),
        };
        Ok(Identity { kind: Some(kind) })
    }

    async fn challenge(&self, aws_region: &str) -> anyhow::Result<ChallengeReply> {
        Ok(self
            .client
            .clone()
            .challenge(ChallengeRequest {
                aws_region: aws_region.into(),
            })
            .await?
            .into_inner())
    }

    /// The key is on disk before the hub ever sees it, so a restarted agent is the same node.
    fn enrolment_key(&self) -> anyhow::Result<EnrolmentKey> {
        let key = EnrolmentKey::from_seed(&self.dir.key(ENROLMENT_KEY)?);
        self.state
            .send_modify(|state| state.fingerprint = Some(fingerprint(key.public())));
        Ok(key)
    }
}
