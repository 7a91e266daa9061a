//! Who is connected just now, to this hub or another, and what they last reported. None of it is stored.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use postern_model::{ClusterName, GatewayId, NodeId};

#[derive(Default)]
pub struct Presence {
    pub agents: Connected<AgentStatus>,
    pub gateways: Connected<GatewayStatus>,
}

#[derive(Clone, Default, PartialEq)]
pub struct AgentStatus {
    pub since: i64,
    pub cluster: ClusterName,
    /// New whenever the agent's folder is: on Talos, at each boot.
    pub boot_id: String,
    /// One line on what the agent is doing.
    pub activity: Option<String>,
    /// Whether the agent has a gateway, and none answers it.
    pub gateway_is_silent: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct GatewayStatus {
    pub since: i64,
    /// Whether the gateway forwards and resolves, by its own tests. It may have a problem all the same.
    pub is_ready: bool,
    pub problem: Option<String>,
    /// The nodes that it has heard through the tunnel lately, sorted.
    pub live_nodes: Vec<NodeId>,
    pub dropped_records: u64,
    pub open_flows: u64,
    pub addresses: Vec<Ipv4Addr>,
    /// The nodes that it keeps out although a restored hub admits them, sorted.
    pub withheld_nodes: Vec<NodeId>,
}

pub trait Status: Clone + PartialEq {
    type Id: Clone + Eq + Hash;

    /// When the connection began, in Unix milliseconds. Of two connections, the later one counts.
    fn since(&self) -> i64;
}

/// The agents, or the gateways.
pub struct Connected<T: Status>(Arc<Mutex<Lists<T>>>);

type StatusById<T> = HashMap<<T as Status>::Id, Arc<T>>;

struct Lists<T: Status> {
    /// With a count of connections, since an old one can linger after its successor has come.
    here: HashMap<T::Id, (usize, Arc<T>)>,
    /// Counts the changes to `here`.
    version: u64,
    elsewhere: HashMap<SocketAddr, StatusById<T>>,
}

/// What another hub has been sent of those that are connected here.
pub struct SentState<T: Status> {
    version: u64,
    statuses: StatusById<T>,
}

pub struct StatusChanges<T: Status> {
    pub new: Vec<(T::Id, T)>,
    pub gone: Vec<T::Id>,
}

/// One connection to this hub. It is listed until this is dropped.
pub struct PresenceGuard<T: Status> {
    lists: Arc<Mutex<Lists<T>>>,
    id: T::Id,
}

impl Status for AgentStatus {
    type Id = NodeId;

    fn since(&self) -> i64 {
        self.since
    }
}

impl Status for GatewayStatus {
    type Id = GatewayId;

    fn since(&self) -> i64 {
        self.since
    }
}

pub fn unix_millis() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis() as i64
}

impl Presence {
    pub fn is_connected(&self, node: &NodeId) -> bool {
        self.agents.get(node).is_some()
    }

    /// Whether a gateway hears the node, and the node has not said that it hears none.
    pub fn has_tunnel(&self, node: &NodeId) -> bool {
        if self
            .agents
            .get(node)
            .is_some_and(|agent| agent.gateway_is_silent)
        {
            return false;
        }
        let lists = self.gateways.0.lock();
        let here = lists.here.values().map(|(_, status)| status);
        let mut all = here.chain(lists.elsewhere.values().flat_map(HashMap::values));
        all.any(|gateway| gateway.live_nodes.binary_search(node).is_ok())
    }

    /// `None` if the node's agent is not connected.
    pub fn boot_id(&self, node: &NodeId) -> Option<String> {
        Some(self.agents.get(node)?.boot_id.clone())
    }
}

impl<T: Status> Connected<T> {
    pub fn arrive(&self, id: &T::Id, status: T) -> PresenceGuard<T> {
        let mut lists = self.0.lock();
        let connections = lists
            .here
            .get(id)
            .map_or(0, |(connections, _)| *connections);
        lists
            .here
            .insert(id.clone(), (connections + 1, status.into()));
        lists.version += 1;
        PresenceGuard {
            lists: self.0.clone(),
            id: id.clone(),
        }
    }

    /// How many are connected to another hub, or else to this one.
    pub fn count(&self, hub: Option<SocketAddr>) -> usize {
        let lists = self.0.lock();
        hub.map_or(lists.here.len(), |hub| {
            lists.elsewhere.get(&hub).map_or(0, HashMap::len)
        })
    }

    pub fn get(&self, id: &T::Id) -> Option<Arc<T>> {
        self.find(id).map(|(_, status)| status)
    }

    /// The latest connection's status, and the hub that has the connection if that is not this one.
    pub fn find(&self, id: &T::Id) -> Option<(Option<SocketAddr>, Arc<T>)> {
        let lists = self.0.lock();
        let elsewhere = lists
            .elsewhere
            .iter()
            .filter_map(|(hub, statuses)| Some((Some(*hub), statuses.get(id)?)));
        let all = elsewhere.chain(lists.here.get(id).map(|(_, status)| (None, status)));
        all.max_by_key(|(_, status)| status.since())
            .map(|(hub, status)| (hub, status.clone()))
    }

    /// What has changed here since `sent`, which is brought up to date.
    pub fn changes_since(&self, sent: &mut SentState<T>) -> StatusChanges<T> {
        let lists = self.0.lock();
        let mut changes = StatusChanges {
            new: Vec::new(),
            gone: Vec::new(),
        };
        if std::mem::replace(&mut sent.version, lists.version) == lists.version {
            return changes;
        }
        changes.gone.extend(
            sent.statuses
                .extract_if(|id, _| !lists.here.contains_key(id))
                .map(|(id, _)| id),
        );
        for (id, (_, status)) in &lists.here {
            if !sent
                .statuses
                .get(id)
                .is_some_and(|old| Arc::ptr_eq(old, status))
            {
                sent.statuses.insert(id.clone(), status.clone());
                changes.new.push((id.clone(), T::clone(status)));
            }
        }
        changes
    }

    /// Takes in another hub's [`Self::changes_since`].
    pub fn apply(&self, hub: SocketAddr, changes: StatusChanges<T>) {
        let mut lists = self.0.lock();
        let statuses = lists.elsewhere.entry(hub).or_default();
        for id in &changes.gone {
            statuses.remove(id);
        }
        statuses.extend(
            changes
                .new
                .into_iter()
                .map(|(id, status)| (id, status.into())),
        );
    }

    pub fn forget(&self, hub: SocketAddr) {
        self.0.lock().elsewhere.remove(&hub);
    }
}

impl<T: Status> Default for Connected<T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Lists {
            here: HashMap::new(),
            version: 0,
            elsewhere: HashMap::new(),
        })))
    }
}

impl<T: Status> Default for SentState<T> {
    fn default() -> Self {
        Self {
            version: 0,
            statuses: HashMap::new(),
        }
    }
}

impl<T: Status> PresenceGuard<T> {
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let lists = &mut *self.lists.lock();
        let Some((_, status)) = lists.here.get_mut(&self.id) else {
            return;
        };
        let mut new = T::clone(status);
        change(&mut new);
        if new != **status {
            *status = new.into();
            lists.version += 1;
        }
    }
}

impl<T: Status> Drop for PresenceGuard<T> {
    fn drop(&mut self) {
        let mut lists = self.lists.lock();
        match lists.here.get_mut(&self.id) {
            Some((connections @ 2.., _)) => *connections -= 1,
            _ => drop(lists.here.remove(&self.id)),
        }
        lists.version += 1;
    }
}

#[cfg(test)]
#[test]
fn another_hub_learns_who_comes_and_goes_and_the_later_connection_counts() {
    let [first, second] = [(); 2].map(|()| Connected::<AgentStatus>::default());
    let [a, b] = ["a", "b"].map(NodeId::from);
    let address = SocketAddr::from(([10, 0, 0, 1], 7443));
    let mut sent = SentState::default();
    let mut pass_on = || {
        let changes = first.changes_since(&mut sent);
        let count = changes.new.len() + changes.gone.len();
        second.apply(address, changes);
        count
    };
    let agent = |since| AgentStatus {
        since,
        ..AgentStatus::default()
    };
    let _lingering = second.arrive(&a, agent(1));
    let connection = first.arrive(&a, agent(2));
    let _other = first.arrive(&b, agent(2));
    assert_eq!((pass_on(), pass_on()), (2, 0));
    assert_eq!(second.find(&a).unwrap().0, Some(address));

    connection.update(|status| status.activity = Some("well".into()));
    assert_eq!(
        (pass_on(), second.get(&a).unwrap().activity.as_deref()),
        (1, Some("well"))
    );
    drop(connection);
    assert_eq!((pass_on(), second.find(&a).unwrap().0), (1, None));
    second.forget(address);
    assert!(second.get(&b).is_none());
}
