//! The gateway's connection to the hub: registering once, then updates down and reports up.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use postern_os::StateDir;
use postern_proto::v1::gateway_report::Kind;
use postern_proto::v1::gateway_service_client::GatewayServiceClient;
use postern_proto::v1::{
    FlowBatch, GatewayHello, GatewayReport, GatewayStatus, GatewayUpdate, PodUpdate,
    RegisterRequest, WatchPodsRequest,
};
use postern_proto::{Backoff, Bearer, connect_any, describe};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::{mpsc, watch};
use tokio::time::MissedTickBehavior;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::HubAccess;
use crate::log::Reader;

pub const ID: &str = "gateway.id";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FLOWS_PER_REPORT: usize = 2048;

pub enum HubEvent {
    Everything(GatewayUpdate),
    Changes(GatewayUpdate),
    Pods(PodUpdate),
    /// The hub is there, and does not know this gateway.
    UnknownGateway,
}

pub struct Link {
    pub hub: HubAccess,
    pub dir: Arc<StateDir>,
    pub credential: SecretString,
    pub hello: GatewayHello,
    pub status: watch::Receiver<GatewayStatus>,
    pub flows: Reader,
    pub events: mpsc::Sender<HubEvent>,
    pub is_connected: prometheus::IntGauge,
}

pub async fn register(
    channel: Channel,
    hub: &HubAccess,
    credential: &SecretString,
    dir: &StateDir,
) -> anyhow::Result<()> {
    let token = hub
        .token
        .as_ref()
        .context("restart it with a new --token; `postern serve` makes its own")?;
    let request = RegisterRequest {
        token: token.expose_secret().into(),
        credential: credential.expose_secret().into(),
    };
    let reply = GatewayServiceClient::new(channel).register(request).await;
    let id = reply
        .map_err(|status| anyhow!("cannot register: {}", describe(&status)))?
        .into_inner()
        .gateway_id;
    Ok(dir.write(ID, format!("{id}\n").as_bytes())?)
}

impl Link {
    pub async fn run(mut self) {
        let mut backoff = Backoff::default();
        let mut last_failure = String::new();
        loop {
            let failure = match connect_any(&self.hub.addresses, self.hub.pin).await {
                Err(cause) => cause.to_string(),
                Ok(channel) => match self.sync(channel.clone(), &mut backoff).await {
                    Ok(()) => "the hub closed the connection".into(),
                    Err(status) if status.code() == Code::Unauthenticated => {
                        // The gateway would never hear of a revocation again, so it must not go on serving.
                        let _ = self.events.send(HubEvent::UnknownGateway).await;
                        let Err(cause) =
                            register(channel, &self.hub, &self.credential, &self.dir).await
                        else {
                            continue;
                        };
                        format!("{}; {cause}", describe(&status))
                    }
                    Err(status) => describe(&status),
                },
            };
            self.is_connected.set(0);
            if failure != last_failure {
                tracing::warn!("waiting for the hub: {failure}");
                last_failure = failure;
            }
            backoff.wait().await;
        }
    }

    async fn sync(&mut self, channel: Channel, backoff: &mut Backoff) -> Result<(), Status> {
        let (reports, outgoing) = mpsc::channel(2);
        let report = async |kind: Kind| {
            reports
                .send(GatewayReport { kind: Some(kind) })
                .await
                .is_ok()
        };
        report(Kind::Hello(self.hello.clone())).await;
        // The first update is every cluster's policy, and nothing limits their sum. The pin vouches for the hub.
        let mut client =
            GatewayServiceClient::with_interceptor(channel, Bearer(self.credential.clone()))
                .max_decoding_message_size(usize::MAX);
        let mut updates = client
            .sync(ReceiverStream::new(outgoing))
            .await?
            .into_inner();
        let receive_pods = async {
            let mut updates = match client.watch_pods(WatchPodsRequest {}).await {
                // Gateways may be upgraded before their hub.
                Err(status) if status.code() == Code::Unimplemented => {
                    return std::future::pending().await;
                }
                stream => stream?.into_inner(),
            };
            while let Some(update) = updates.message().await? {
                let _ = self.events.send(HubEvent::Pods(update)).await;
            }
            Ok(())
        };

        // Updates are received apart from the reports, so that a hub that is slow to take flows delays no revocation.
        let receive = async {
            let mut event: fn(GatewayUpdate) -> HubEvent = HubEvent::Everything;
            while let Some(update) = updates.message().await? {
                *backoff = Backoff::default();
                let _ = self.events.send(event(update)).await;
                event = HubEvent::Changes;
            }
            Ok(())
        };
        let send = async {
            self.status.mark_changed();
            let mut heartbeats = tokio::time::interval(HEARTBEAT_INTERVAL);
            heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                let mut flows = Vec::new();
                let kind = tokio::select! {
                    Ok(()) = self.status.changed() => Kind::Status(self.status.borrow_and_update().clone()),
                    1.. = self.flows.records.recv_many(&mut flows, MAX_FLOWS_PER_REPORT) => {
                        Kind::Flows(FlowBatch { flows, dropped: self.flows.losses.total() })
                    }
                    _ = heartbeats.tick() => Kind::Heartbeat(true),
                };
                if !report(kind).await {
                    break;
                }
            }
            std::future::pending().await
        };
        self.is_connected.set(1);
        tracing::info!("connected to the hub");
        tokio::select! {
            ended = receive => ended,
            ended = receive_pods => ended,
            never = send => never,
        }
    }
}
