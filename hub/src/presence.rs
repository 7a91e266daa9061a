//! Who is connected just now, and what they last said. None of it is stored.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use crate::lock;

#[derive(Default)]
pub struct Presence {
    /// Each agent's status line, by node id.
    pub agents: Connected<Option<String>>,
    pub gateways: Connected<GatewayPresence>,
}

#[derive(Clone, Default)]
pub struct GatewayPresence {
    pub problem: Option<String>,
    pub live_nodes: Arc<HashSet<String>>,
    pub dropped_records: u64,
    pub open_flows: u64,
}

/// By id, with a count of visits: an old connection can linger after its successor has come.
#[derive(Clone, Default)]
pub struct Connected<T>(Arc<Mutex<HashMap<String, (usize, T)>>>);

/// One connection. Dropping it ends it.
pub struct Visit<T> {
    list: Connected<T>,
    id: String,
}

impl Presence {
    pub fn has_tunnel(&self, node_id: &str) -> bool {
        lock(&self.gateways.0).values().any(|(_, gateway)| gateway.live_nodes.contains(node_id))
    }
}

impl<T: Clone + Default> Connected<T> {
    pub fn arrive(&self, id: &str) -> Visit<T> {
        lock(&self.0).entry(id.into()).or_default().0 += 1;
        Visit { list: self.clone(), id: id.into() }
    }

    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    pub fn get(&self, id: &str) -> Option<T> {
        lock(&self.0).get(id).map(|(_, said)| said.clone())
    }
}

impl<T> Visit<T> {
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        if let Some((_, said)) = lock(&self.list.0).get_mut(&self.id) {
            change(said);
        }
    }
}

impl<T> Drop for Visit<T> {
    fn drop(&mut self) {
        let mut list = lock(&self.list.0);
        match list.get_mut(&self.id) {
            Some((visits @ 2.., _)) => *visits -= 1,
            _ => drop(list.remove(&self.id)),
        }
    }
}
