//! Wakes the streams that a commit concerns, and no others.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::watch;

use crate::lock;

/// Hubs tell each other these, as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Topic {
    Node(String),
    /// A cluster or a gateway, which every node's assignment rests on.
    Assignments,
    /// Anything that gateways are told.
    Gateways,
    /// A cluster or one of its nodes, for the reconciler.
    Cluster(String),
    Hubs,
    Users,
    Alerts,
    /// For the console.
    Anything,
}

#[derive(Default)]
pub struct Changes(Mutex<HashMap<Topic, watch::Sender<()>>>);

impl Changes {
    pub fn subscribe(&self, topic: Topic) -> watch::Receiver<()> {
        let mut topics = lock(&self.0);
        if topics.len() == topics.capacity() {
            topics.retain(|_, sender| !sender.is_closed());
        }
        topics.entry(topic).or_default().subscribe()
    }

    pub fn announce(&self, topic: &Topic) {
        if let Some(sender) = lock(&self.0).get(topic) {
            sender.send_replace(());
        }
    }
}
