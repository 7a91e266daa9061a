//! The feed of changes. A commit wakes only the tasks that it concerns, and says what it changed.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use postern_model::{ClusterName, NodeId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// What a commit changed. Hubs tell each other these, as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Change {
    Node {
        id: NodeId,
        cluster: ClusterName,
    },
    /// A cluster's file or its temporary rules. The cluster may be new, or deleted.
    Cluster(ClusterName),
    /// How far the hub has got with a cluster.
    Progress(ClusterName),
    Gateways,
    Users,
    Hubs,
    Alerts,
    /// Something that no task follows, such as a join token.
    Other,
    /// Changes may have been missed, so all must be read again.
    Everything,
}

/// What a task can wait for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Node(NodeId),
    Cluster(ClusterName),
    /// A cluster, its progress, or any of its nodes.
    Activity(ClusterName),
    AnyCluster,
    Gateways,
    Users,
    Hubs,
    Alerts,
    Anything,
    /// A notification that this hub has sent to itself.
    Echo(String),
}

#[derive(Default)]
pub struct Changes(Mutex<Subscribers>);

#[derive(Default)]
struct Subscribers {
    topics: HashMap<Topic, watch::Sender<()>>,
    /// Oldest first.
    journals: Vec<Weak<Mutex<Entries>>>,
}

/// Collects changes for one reader. It holds each only once, so it stays small however seldom it is read.
pub struct Journal(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    changes: HashSet<Change>,
    position: u64,
}

impl Changes {
    /// Subscribe first, and then read.
    pub fn subscribe(&self, topic: Topic) -> watch::Receiver<()> {
        let topics = &mut self.0.lock().topics;
        if topics.len() == topics.capacity() {
            topics.retain(|_, sender| !sender.is_closed());
        }
        topics.entry(topic).or_default().subscribe()
    }

    /// A journal that starts with [`Change::Everything`]. A change that it holds has reached every older journal too.
    pub fn journal(&self) -> Journal {
        let entries = Arc::new(Mutex::new(Entries {
            changes: [Change::Everything].into(),
            position: 1,
        }));
        self.0.lock().journals.push(Arc::downgrade(&entries));
        Journal(entries)
    }

    /// Tells this hub's tasks. The journals have the changes before any task is woken.
    pub fn announce(&self, changes: &[Change]) {
        let Subscribers { topics, journals } = &mut *self.0.lock();
        journals.retain(|journal| journal.strong_count() > 0);
        for journal in journals.iter().filter_map(Weak::upgrade) {
            let mut entries = journal.lock();
            entries.changes.extend(changes.iter().cloned());
            entries.position += 1;
        }
        if changes.contains(&Change::Everything) {
            let woken = topics
                .iter()
                .filter(|(topic, _)| !matches!(topic, Topic::Echo(_)));
            return woken.for_each(|(_, sender)| sender.send_replace(()));
        }
        let woken: HashSet<Topic> = changes
            .iter()
            .flat_map(Change::topics)
            .chain([Topic::Anything])
            .collect();
        woken
            .iter()
            .filter_map(|topic| topics.get(topic))
            .for_each(|sender| sender.send_replace(()));
    }

    /// Wakes a topic's subscribers for something that is not stored.
    pub fn wake(&self, topic: &Topic) {
        if let Some(sender) = self.0.lock().topics.get(topic) {
            sender.send_replace(());
        }
    }
}

impl Change {
    fn topics(&self) -> Vec<Topic> {
        match self.clone() {
            Self::Node { id, cluster } => vec![Topic::Node(id), Topic::Activity(cluster)],
            Self::Cluster(name) => vec![
                Topic::Cluster(name.clone()),
                Topic::Activity(name),
                Topic::AnyCluster,
            ],
            Self::Progress(name) => vec![Topic::Activity(name)],
            Self::Gateways => vec![Topic::Gateways],
            Self::Users => vec![Topic::Users],
            Self::Hubs => vec![Topic::Hubs],
            Self::Alerts => vec![Topic::Alerts],
            Self::Other | Self::Everything => Vec::new(),
        }
    }
}

impl Journal {
    /// Goes up with each announcement.
    pub fn position(&self) -> u64 {
        self.0.lock().position
    }

    /// The changes since the last call, and the position that they lead to.
    pub fn take(&self) -> (HashSet<Change>, u64) {
        let mut entries = self.0.lock();
        (std::mem::take(&mut entries.changes), entries.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_wakes_only_those_that_it_concerns_and_is_in_a_journal_once() {
        let changes = Changes::default();
        let journal = changes.journal();
        assert_eq!(journal.take().0, [Change::Everything].into());
        let topics = [
            Topic::Node("a".into()),
            Topic::Activity("c".into()),
            Topic::Node("b".into()),
            Topic::Cluster("c".into()),
            Topic::Activity("d".into()),
        ];
        let subscribers = topics.map(|topic| changes.subscribe(topic));
        let woken = || subscribers.each_ref().map(|it| it.has_changed().unwrap());

        let change = Change::Node {
            id: "a".into(),
            cluster: "c".into(),
        };
        changes.announce(&[change.clone(), change.clone()]);
        assert_eq!(woken(), [true, true, false, false, false]);
        assert_eq!(journal.take().0, [change].into());
        changes.announce(&[Change::Everything]);
        assert_eq!(woken(), [true; 5]);
    }
}
