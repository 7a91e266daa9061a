//! Calls the other hubs, and follows who is connected to each.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, Abortable};
use futures_util::stream::{BoxStream, FuturesUnordered, StreamExt};
use postern_model::{Actor, ClusterName, NodeId, RunEnd, RunRecord, RunState, Timestamp};
use postern_proto::v1::hub_service_client::HubServiceClient;
use postern_proto::{Bearer, MESSAGE_LIMIT, connect, describe, v1};
use postern_store::{Store, Topic};
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::messages::all_into;
use super::relay;
use crate::base::coordination::Coordination;
use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::{Keys, Purpose};
use crate::base::presence::{Presence, StatusChanges};
use crate::shared::peer_hubs::{PeerHubs, RelayTarget, RunId, RunOutput, RunRequest};
use crate::shared::relays::RELAY_BUFFER;

const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(500);
/// How long an agent may take to find that its hub is frozen, or cut off.
const SECONDS_TO_NOTICE: i64 = 30;

pub struct PeerHubClient {
    pub store: Store,
    pub keys: Arc<Keys>,
    pub coordination: Arc<Coordination>,
    pub hubs: Arc<HubDirectory>,
    pub presence: Arc<Presence>,
}

/// Takes back what was heard from a hub, when that hub is no longer followed.
struct Following<'a>(&'a PeerHubClient, SocketAddr);

#[tonic::async_trait]
impl PeerHubs for PeerHubClient {
    async fn open_relay(
        &self,
        hub: SocketAddr,
        node: &NodeId,
        target: RelayTarget,
    ) -> Result<DuplexStream> {
        let lease = self.coordination.lease();
        let (outbox, frames) = mpsc::channel(1);
        let request = v1::RelayRequest {
            node_id: node.to_string(),
            target: v1::RelayTarget::from(target).into(),
        };
        let _ = outbox
            .send(v1::RelayFrame {
                data: request.encode_to_vec(),
                error: String::new(),
            })
            .await;
        let elsewhere = |cause| Error::TryAgain(format!("its agent is at another hub: {cause}"));
        let mut client = self.connect(hub).await.map_err(elsewhere)?;
        let inbox = client
            .relay(ReceiverStream::new(frames))
            .await
            .map_err(passed_on)?
            .into_inner();
        let (near, far) = tokio::io::duplex(RELAY_BUFFER);
        tokio::spawn(
            lease.run(async move { relay::carry(far, inbox, |frame| outbox.send(frame)).await }),
        );
        Ok(near)
    }

    async fn start_run(
        &self,
        hub: SocketAddr,
        actor: &Actor,
        request: RunRequest,
    ) -> Result<RunRecord> {
        let RunRequest {
            cluster,
            kind,
            plan,
            allow_replace,
        } = request;
        let run = v1::ForwardedRun {
            user: actor.name().into(),
            credential: actor
                .principal()
                .map(|user| user.credential.clone())
                .unwrap_or_default(),
            address: actor.address().map(|address| address.to_string()),
            request: Some(v1::StartInfraRunRequest {
                cluster: cluster.into(),
                kind: kind.to_string(),
                plan,
                allow_replace,
            }),
        };
        read_run(
            hub,
            self.connect(hub)
                .await?
                .start_infra_run(run)
                .await
                .map_err(passed_on)?
                .into_inner(),
        )
    }

    async fn follow_run(
        &self,
        hub: SocketAddr,
        run: &RunId,
    ) -> Result<BoxStream<'static, Result<RunOutput>>> {
        let id = v1::InfraRunId {
            cluster: run.cluster.to_string(),
            number: run.number,
        };
        let pages = self
            .connect(hub)
            .await?
            .follow_infra_run(id)
            .await
            .map_err(passed_on)?
            .into_inner();
        let read = move |page: Result<v1::InfraOutput, Status>| {
            let v1::InfraOutput { lines, ended } = page.map_err(passed_on)?;
            Ok(RunOutput {
                lines,
                ended: ended.map(|run| read_run(hub, run)).transpose()?,
            })
        };
        Ok(pages.map(read).boxed())
    }
}

impl PeerHubClient {
    /// Follows each other hub that runs, from the start of its lease to the end.
    pub async fn follow_all(&self) -> Infallible {
        let mut changes = self.store.changes().subscribe(Topic::Hubs);
        let mut links = FuturesUnordered::new();
        let mut by_lease: HashMap<String, AbortHandle> = HashMap::new();
        loop {
            let Ok(hubs) = async { self.store.read().await?.hubs().await }.await else {
                sleep(BETWEEN_ATTEMPTS).await;
                continue;
            };
            self.hubs.set_hubs(hubs.clone());
            let others = hubs
                .into_iter()
                .filter(|hub| hub.address != self.hubs.own.address);
            let running: HashMap<_, _> = others
                .filter_map(|hub| Some((hub.lease?, hub.address)))
                .collect();
            for (_, link) in by_lease
                .extract_if(|lease, _| !running.contains_key(lease))
                .collect::<Vec<_>>()
            {
                link.abort();
                // The link must have let go of its hub before a link for that hub's next lease begins.
                links.next().await;
            }
            for (lease, address) in running {
                by_lease.entry(lease).or_insert_with(|| {
                    let (handle, registration) = AbortHandle::new_pair();
                    links.push(Abortable::new(self.follow(address), registration));
                    handle
                });
            }
            tokio::select! { _ = changes.changed() => {}, Some(_) = links.next() => {} }
        }
    }

    /// Each call has a connection of its own.
    async fn connect(
        &self,
        hub: SocketAddr,
    ) -> Result<HubServiceClient<InterceptedService<Channel, Bearer>>> {
        let token = self
            .keys
            .sign(Purpose::Hub, self.coordination.lease().id.as_bytes());
        let channel = connect(&hub.to_string(), self.keys.pin)
            .await
            .map_err(|it| Error::TryAgain(it.to_string()))?;
        Ok(HubServiceClient::with_interceptor(channel, Bearer(token))
            .max_decoding_message_size(MESSAGE_LIMIT))
    }

    async fn follow(&self, hub: SocketAddr) -> Infallible {
        let _following = Following(self, hub);
        let mut last_complaint = String::new();
        loop {
            let Err(cause) = self.listen_to(hub).await;
            let complaint = cause.to_string();
            self.forget(hub);
            self.hubs.set_link(hub, Err(complaint.clone()));
            if complaint != last_complaint {
                tracing::warn!("the agents of the hub at {hub} are out of reach: {complaint}");
                last_complaint = complaint;
            }
            sleep(BETWEEN_ATTEMPTS).await;
        }
    }

    async fn listen_to(&self, hub: SocketAddr) -> Result<Infallible> {
        let updates = self
            .connect(hub)
            .await?
            .follow_presence(v1::FollowPresenceRequest {})
            .await;
        let mut updates = updates.map_err(passed_on)?.into_inner();
        while let Some(update) = updates.message().await.map_err(passed_on)? {
            let clusters: HashSet<ClusterName> = update
                .agents
                .values()
                .map(|agent| agent.cluster.as_str().into())
                .collect();
            let new = update
                .agents
                .into_iter()
                .map(|(id, status)| (id.into(), status.into()))
                .collect();
            self.presence.agents.apply(
                hub,
                StatusChanges {
                    new,
                    gone: all_into(update.agents_gone),
                },
            );
            let new = update
                .gateways
                .into_iter()
                .map(|(id, status)| (id.into(), status.into()))
                .collect();
            self.presence.gateways.apply(
                hub,
                StatusChanges {
                    new,
                    gone: all_into(update.gateways_gone),
                },
            );
            self.hubs.set_link(hub, Ok(()));
            clusters
                .into_iter()
                .for_each(|cluster| self.store.changes().wake(&Topic::Activity(cluster)));
        }
        Err(Error::TryAgain("it closed the connection".into()))
    }

    fn forget(&self, hub: SocketAddr) {
        self.hubs.restart_watch(SECONDS_TO_NOTICE);
        self.presence.agents.forget(hub);
        self.presence.gateways.forget(hub);
    }
}

impl Drop for Following<'_> {
    fn drop(&mut self) {
        let Self(client, hub) = *self;
        client.forget(hub);
        client.hubs.remove_link(hub);
    }
}

/// What another hub answered, for this hub's caller.
fn passed_on(status: Status) -> Error {
    let reason = describe(&status);
    match status.code() {
        Code::InvalidArgument => Error::Invalid(reason),
        Code::NotFound => Error::NotFound(reason),
        Code::FailedPrecondition => Error::Conflict(reason),
        _ => Error::TryAgain(reason),
    }
}

fn read_run(hub: SocketAddr, run: v1::InfraRun) -> Result<RunRecord> {
    let (Ok(kind), Ok::<RunState, _>(state)) = (run.kind.parse(), run.state.parse()) else {
        return Err(Error::TryAgain(format!(
            "the hub at {hub} is newer than this one; upgrade this one"
        )));
    };
    let end = RunEnd {
        at: Timestamp(run.ended_at),
        error: run.error,
        was_interrupted: state == RunState::Interrupted,
    };
    Ok(RunRecord {
        number: run.number,
        kind,
        user: run.user,
        started_at: Timestamp(run.started_at),
        end: (state != RunState::Running).then_some(end),
        changes: run.changes,
        replaces: run.replaces,
        hub: Some(hub),
        // The message does not say who it was.
        cancelled_by: (state == RunState::Cancelled).then(String::new),
    })
}
