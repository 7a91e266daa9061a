//! Who is connected just now, to this hub or another, and what they last said. None of it is stored.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use postern_proto::v1::{AgentPresence, GatewayPresence};

use crate::lock;

#[derive(Default)]
pub struct Presence {
    pub agents: Connected<AgentPresence>,
    pub gateways: Connected<GatewayPresence>,
    /// By gateway, the flow records that this hub was sent and could not store.
    lost_records: Mutex<HashMap<String, u64>>,
}

pub trait Said: Clone + PartialEq {
    /// When its connection began.
    fn since(&self) -> i64;
}

#[derive(Clone, Default)]
pub struct Connected<T>(Arc<Mutex<Lists<T>>>);

/// By id.
pub type Roll<T> = HashMap<String, Arc<T>>;

#[derive(Default)]
struct Lists<T> {
    /// With a count of visits: an old connection can linger after its successor has come.
    here: HashMap<String, (usize, Arc<T>)>,
    /// Counts the changes to that.
    version: u64,
    elsewhere: HashMap<SocketAddr, Roll<T>>,
}

/// What another hub has been told of those that are here.
#[derive(Default)]
pub struct Told<T>(u64, Roll<T>);

/// One connection. Dropping it ends it.
pub struct Visit<T> {
    list: Connected<T>,
    id: String,
}

impl Said for AgentPresence {
    fn since(&self) -> i64 {
        self.since
    }
}

impl Said for GatewayPresence {
    fn since(&self) -> i64 {
        self.since
    }
}

pub fn unix_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

impl Presence {
    pub fn has_tunnel(&self, node_id: &str) -> bool {
        let lists = lock(&self.gateways.0);
        let mut all = lists.here.values().map(|(_, said)| said).chain(lists.elsewhere.values().flat_map(Roll::values));
        all.any(|gateway| gateway.live_nodes.binary_search_by(|id| id.as_str().cmp(node_id)).is_ok())
    }

    /// Adds to a gateway's count, and returns it.
    pub fn note_lost_records(&self, gateway: &str, more: u64) -> u64 {
        *lock(&self.lost_records).entry(gateway.into()).and_modify(|lost| *lost += more).or_insert(more)
    }

    /// Set while the node's agent can be asked for a relay.
    pub fn boot_id(&self, node_id: &str) -> Option<String> {
        self.agents.get(node_id)?.boot_id.clone()
    }
}

impl<T: Said> Connected<T> {
    pub fn arrive(&self, id: &str, said: T) -> Visit<T> {
        let mut lists = lock(&self.0);
        let visits = lists.here.get(id).map_or(0, |(visits, _)| *visits);
        lists.here.insert(id.into(), (visits + 1, said.into()));
        lists.version += 1;
        Visit { list: self.clone(), id: id.into() }
    }

    /// At another hub, or else here.
    pub fn count(&self, hub: Option<SocketAddr>) -> usize {
        let lists = lock(&self.0);
        hub.map_or(lists.here.len(), |hub| lists.elsewhere.get(&hub).map_or(0, Roll::len))
    }

    pub fn get(&self, id: &str) -> Option<Arc<T>> {
        self.find(id).map(|(_, said)| said)
    }

    /// Its latest connection, and the hub that has it if that is not this one.
    pub fn find(&self, id: &str) -> Option<(Option<SocketAddr>, Arc<T>)> {
        let lists = lock(&self.0);
        let elsewhere = lists.elsewhere.iter().filter_map(|(hub, roll)| Some((Some(*hub), roll.get(id)?)));
        let all = elsewhere.chain(lists.here.get(id).map(|(_, said)| (None, said)));
        all.max_by_key(|(_, said)| said.since()).map(|(hub, said)| (hub, said.clone()))
    }

    /// What is new here since `told`, and who has gone.
    pub fn changes(&self, Told(version, told): &mut Told<T>) -> (BTreeMap<String, T>, Vec<String>) {
        let lists = lock(&self.0);
        if std::mem::replace(version, lists.version) == lists.version {
            return Default::default();
        }
        let gone = told.extract_if(|id, _| !lists.here.contains_key(id)).map(|(id, _)| id).collect();
        let mut new = BTreeMap::new();
        for (id, (_, said)) in &lists.here {
            if !told.get(id).is_some_and(|old| Arc::ptr_eq(old, said)) {
                told.insert(id.clone(), said.clone());
                new.insert(id.clone(), T::clone(said));
            }
        }
        (new, gone)
    }

    /// Takes another hub's [`Self::changes`].
    pub fn hear(&self, hub: SocketAddr, new: BTreeMap<String, T>, gone: &[String]) {
        let mut lists = lock(&self.0);
        let roll = lists.elsewhere.entry(hub).or_default();
        gone.iter().for_each(|id| drop(roll.remove(id)));
        roll.extend(new.into_iter().map(|(id, said)| (id, said.into())));
    }

    pub fn forget(&self, hub: SocketAddr) {
        lock(&self.0).elsewhere.remove(&hub);
    }
}

impl<T: Said> Visit<T> {
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let lists = &mut *lock(&self.list.0);
        if let Some((_, said)) = lists.here.get_mut(&self.id) {
            let mut new = T::clone(said);
            change(&mut new);
            if new != **said {
                (*said, lists.version) = (new.into(), lists.version + 1);
            }
        }
    }
}

impl<T> Drop for Visit<T> {
    fn drop(&mut self) {
        let mut lists = lock(&self.list.0);
        match lists.here.get_mut(&self.id) {
            Some((visits @ 2.., _)) => *visits -= 1,
            _ => drop(lists.here.remove(&self.id)),
        }
        lists.version += 1;
    }
}

#[cfg(test)]
#[test]
fn another_hub_learns_who_comes_and_goes_and_the_later_connection_counts() {
    let (first, second) = (Connected::<AgentPresence>::default(), Connected::default());
    let (address, mut told) = (SocketAddr::from(([10, 0, 0, 1], 7443)), Told::default());
    let mut pass_on = || {
        let (new, gone) = first.changes(&mut told);
        let count = new.len() + gone.len();
        second.hear(address, new, &gone);
        count
    };
    let agent = |since| AgentPresence { since, ..AgentPresence::default() };
    let (_lingering, visit, _other) =
        (second.arrive("a", agent(1)), first.arrive("a", agent(2)), first.arrive("b", agent(2)));
    assert_eq!((pass_on(), pass_on()), (2, 0));
    assert_eq!(second.find("a").unwrap().0, Some(address));

    visit.update(|said| said.status = Some("well".into()));
    assert_eq!((pass_on(), second.get("a").unwrap().status.as_deref()), (1, Some("well")));
    drop(visit);
    assert_eq!((pass_on(), second.find("a").unwrap().0), (1, None));
    second.forget(address);
    assert!(second.get("b").is_none());
}
