//! The other hubs: which there are, calling one, and hearing who is connected to each.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::{AbortHandle, Abortable};
use futures_util::stream::{FuturesUnordered, StreamExt};
use postern_os::clock::now;
use postern_proto::v1::FollowPresenceRequest;
use postern_proto::v1::hub_service_client::HubServiceClient;
use postern_proto::{Bearer, MESSAGE_LIMIT, connect, describe};
use tokio::time::sleep;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use super::Hubs;
use crate::error::{Error, Result};
use crate::store::{HubRecord, Topic};
use crate::{Core, lock};

/// What a hub's term is signed for.
pub const PURPOSE: &str = "hub";
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(500);
/// How long an agent may take to find that its hub is frozen, or cut off.
const SECONDS_TO_NOTICE: i64 = 30;
const NOT_YET: &str = "it has not answered yet";

pub type Client = HubServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Default)]
pub struct Fellows {
    /// All that the store lists but this one, running or not.
    known: Mutex<Vec<HubRecord>>,
    /// For each that runs, whether this hub hears from it, or why not.
    links: Mutex<HashMap<SocketAddr, Result<(), String>>>,
}

/// Takes back what was heard from a hub, when it is no longer followed.
struct Following<'a>(&'a Core, SocketAddr);

impl Fellows {
    pub(super) fn note(&self, mut hubs: Vec<HubRecord>, own: SocketAddr) {
        hubs.retain(|hub| hub.address != own);
        *lock(&self.known) = hubs;
    }

    pub(super) fn are_all_heard(&self) -> bool {
        let (known, links) = (lock(&self.known), lock(&self.links));
        known.iter().all(|hub| hub.term.is_none() || links.get(&hub.address).is_some_and(Result::is_ok))
    }
}

impl Hubs {
    /// This one too, by address.
    pub fn all(&self) -> Vec<HubRecord> {
        let mut all = [&lock(&self.fellows.known)[..], std::slice::from_ref(&self.own)].concat();
        all.sort_by_key(|hub| hub.address);
        all
    }

    pub fn is_running(&self, hub: SocketAddr) -> bool {
        lock(&self.fellows.known).iter().any(|known| known.address == hub && known.term.is_some())
    }

    /// Why this hub does not hear from one that runs.
    pub fn trouble_with(&self, hub: SocketAddr) -> Option<String> {
        lock(&self.fellows.links).get(&hub).map_or(Some(NOT_YET.into()), |link| link.clone().err())
    }
}

impl Core {
    /// On a connection of its own.
    pub async fn call_hub(&self, address: SocketAddr) -> Result<Client> {
        let token = self.keys.sign(PURPOSE, self.hubs.term().id.as_bytes());
        let channel = connect(&address.to_string(), self.pin).await.map_err(|it| Error::TryAgain(it.to_string()))?;
        Ok(HubServiceClient::with_interceptor(channel, Bearer(token)).max_decoding_message_size(MESSAGE_LIMIT))
    }

    pub(super) async fn follow_fellows(&self) -> Infallible {
        let (mut changes, mut links) = (self.store.subscribe(Topic::Hubs), FuturesUnordered::new());
        let mut by_term: HashMap<String, AbortHandle> = HashMap::new();
        loop {
            let Ok(hubs) = async { self.store.read().await?.hubs().await }.await else {
                sleep(BETWEEN_ATTEMPTS).await;
                continue;
            };
            self.hubs.fellows.note(hubs.clone(), self.hubs.own.address);
            let others = hubs.into_iter().filter(|hub| hub.address != self.hubs.own.address);
            let running: HashMap<_, _> = others.filter_map(|hub| Some((hub.term?, hub.address))).collect();
            for (_, link) in by_term.extract_if(|term, _| !running.contains_key(term)).collect::<Vec<_>>() {
                link.abort();
                // It must have let go of its hub before one for that hub's next term begins.
                links.next().await;
            }
            for (term, address) in running {
                by_term.entry(term).or_insert_with(|| {
                    let (handle, registration) = AbortHandle::new_pair();
                    links.push(Abortable::new(self.follow(address), registration));
                    handle
                });
            }
            tokio::select! { _ = changes.changed() => {}, Some(_) = links.next() => {} }
        }
    }

    async fn follow(&self, hub: SocketAddr) -> Infallible {
        let (following, mut last_complaint) = (Following(self, hub), String::new());
        loop {
            let Err(complaint) = self.listen_to(hub).await;
            following.note(Some(Err(complaint.clone())));
            if complaint != last_complaint {
                tracing::warn!("the agents of the hub at {hub} are out of reach: {complaint}");
                last_complaint = complaint;
            }
            sleep(BETWEEN_ATTEMPTS).await;
        }
    }

    async fn listen_to(&self, hub: SocketAddr) -> Result<Infallible, String> {
        let mut client = self.call_hub(hub).await.map_err(|cause| cause.to_string())?;
        let updates = client.follow_presence(FollowPresenceRequest {}).await;
        let mut updates = updates.map_err(|status| describe(&status))?.into_inner();
        while let Some(update) = updates.message().await.map_err(|status| describe(&status))? {
            let clusters: HashSet<String> = update.agents.values().map(|agent| agent.cluster.clone()).collect();
            self.presence.agents.hear(hub, update.agents, &update.agents_gone);
            self.presence.gateways.hear(hub, update.gateways, &update.gateways_gone);
            lock(&self.hubs.fellows.links).insert(hub, Ok(()));
            clusters.into_iter().for_each(|cluster| self.store.announce(&Topic::Cluster(cluster)));
        }
        Err("it closed the connection".into())
    }
}

impl Following<'_> {
    fn note(&self, link: Option<Result<(), String>>) {
        let Self(core, hub) = *self;
        core.presence.agents.forget(hub);
        core.presence.gateways.forget(hub);
        core.hubs.watch_from(now() + SECONDS_TO_NOTICE);
        let mut links = lock(&core.hubs.fellows.links);
        match link {
            Some(link) => links.insert(hub, link),
            None => links.remove(&hub),
        };
    }
}

impl Drop for Following<'_> {
    fn drop(&mut self) {
        self.note(None);
    }
}
