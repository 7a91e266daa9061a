//! One thing to do to one node: what is stored before its call, and what is stored of the answer.
//!
//! The hub may die between any two of the three, and the next plan must still be right.

use std::collections::BTreeMap;

use postern_cluster::Role;

use super::world::Node;
use crate::store::{Change, ChangeKind, Choice, ClusterProgress, Formation, NodeProgress, NodeRecord, Setup, Stop};

#[derive(Clone, Debug)]
pub struct Step {
    /// As the plan saw it.
    pub node: NodeRecord,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Choose,
    Bootstrap {
        boot_id: String,
        is_first: bool,
    },
    NoteFormed,
    NoteHealthy,
    Reboot {
        at: i64,
    },
    Begin(Box<(Change, Setup)>),
    /// The call of a change that was begun, whose answer never came.
    Repeat,
    NoteRebooted,
    NoteWell {
        since: Option<i64>,
    },
    Finish,
    Stop {
        why: String,
        is_undone: bool,
    },
    GrantAccess,
    ApplyManifests {
        at: i64,
    },
    GiveUpManifests {
        why: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Reboots,
    /// It was not carried out.
    Refused {
        why: String,
        is_invalid: bool,
    },
    /// It may have been.
    Lost(String),
    /// The hashes of the objects that are now applied, and what is wrong with the first that is not.
    Manifests(BTreeMap<String, String>, Option<String>),
}

/// A line for the node's history: what happened, and more about it.
pub type Event = Option<(&'static str, String)>;

impl Node {
    pub fn step(&self, action: Action) -> Step {
        Step { node: self.record.clone(), action }
    }
}

impl Step {
    pub fn has_call(&self) -> bool {
        use Action::*;
        matches!(
            self.action,
            Bootstrap { .. } | Reboot { .. } | Begin(_) | Repeat | GrantAccess | ApplyManifests { .. }
        )
    }

    pub fn before(&self, cluster: &mut ClusterProgress, node: &mut NodeProgress) -> Event {
        let choice =
            |was_asked| Formation::Chosen(Choice { node_id: self.node.id.clone(), was_asked, agreed_in: None });
        match &self.action {
            Action::Choose => {
                cluster.formation = choice(false);
                return Some(("chosen", "to start etcd".into()));
            }
            Action::Bootstrap { .. } => cluster.formation = choice(true),
            Action::NoteFormed => {
                (cluster.formation, cluster.trouble) = (Formation::Formed, None);
                return Some(("cluster formed", "etcd has run on it".into()));
            }
            Action::NoteHealthy => {
                node.was_healthy = true;
                return Some(("healthy", "for the first time".into()));
            }
            Action::Reboot { at } => {
                node.retried_at.push(*at);
                return Some(("rebooted", "its services had given up, and nothing is known to be in their way".into()));
            }
            Action::Begin(begun) => {
                let (change, setup) = begun.as_ref().clone();
                let what = describe(&change, &setup);
                (node.change, node.setup) = (Some(change), Some(setup));
                return Some(("change begun", what));
            }
            Action::NoteRebooted => node.change.as_mut()?.reboots = Some(true),
            Action::NoteWell { since } => node.change.as_mut()?.well_since = *since,
            Action::Finish => {
                // Talos's own manifests follow from a control plane's config.
                cluster.manifests_are_current &= self.node.role != Role::ControlPlane;
                return Some(("change done", describe(&node.change.take()?, node.setup.as_ref()?)));
            }
            Action::Stop { why, is_undone } => return self.stop(why, *is_undone, cluster, node),
            Action::GiveUpManifests { why } => {
                cluster.stop = Some(Stop { node: "the manifests".into(), why: why.clone() })
            }
            Action::Repeat | Action::GrantAccess | Action::ApplyManifests { .. } => {}
        }
        None
    }

    pub fn after(&self, answer: Answer, cluster: &mut ClusterProgress, node: &mut NodeProgress) -> Event {
        cluster.trouble = answer.trouble().map(|why| format!("{}: {why}", self.node.name));
        match (&self.action, answer) {
            (Action::Bootstrap { boot_id, .. }, Answer::Done) => {
                self.choice(cluster)?.agreed_in = Some(boot_id.clone());
                return Some(("bootstrapped", "etcd starts on it".into()));
            }
            (Action::Bootstrap { is_first: true, .. }, Answer::Refused { .. }) => {
                self.choice(cluster)?.was_asked = false
            }
            (Action::Begin(_) | Action::Repeat, answer @ (Answer::Done | Answer::Reboots)) => {
                node.change.as_mut()?.reboots = Some(answer == Answer::Reboots);
            }
            // Talos may refuse a repeat only because it is still busy with the first call.
            (Action::Begin(_), Answer::Refused { why, .. })
            | (Action::Repeat, Answer::Refused { why, is_invalid: true }) => {
                let what = if node.change.as_ref()?.kind == ChangeKind::Config { "config" } else { "upgrade" };
                cluster.trouble = None;
                return self.stop(&format!("Talos refused the {what}: {why}"), true, cluster, node);
            }
            (Action::GrantAccess, Answer::Done) => cluster.access_is_granted = true,
            (Action::ApplyManifests { at }, Answer::Manifests(hashes, trouble)) => {
                cluster.refused_since = trouble.as_ref().and(cluster.refused_since.or(Some(*at)));
                (cluster.manifests, cluster.manifests_are_current) = (Some(hashes), trouble.is_none());
            }
            _ => {}
        }
        None
    }

    fn stop(&self, why: &str, is_undone: bool, cluster: &mut ClusterProgress, node: &mut NodeProgress) -> Event {
        let what = describe(node.change.as_ref()?, node.setup.as_ref()?);
        if is_undone {
            node.setup = node.change.take().map(|change| change.from);
        }
        cluster.stop.get_or_insert(Stop { node: self.node.name.clone(), why: why.into() });
        Some(("change failed", what))
    }

    fn choice<'a>(&self, cluster: &'a mut ClusterProgress) -> Option<&'a mut Choice> {
        match &mut cluster.formation {
            Formation::Chosen(choice) if choice.node_id == self.node.id => Some(choice),
            _ => None,
        }
    }
}

impl Answer {
    pub fn trouble(&self) -> Option<&str> {
        match self {
            Self::Refused { why, .. } | Self::Lost(why) | Self::Manifests(_, Some(why)) => Some(why),
            _ => None,
        }
    }
}

pub fn describe(Change { kind, from, .. }: &Change, to: &Setup) -> String {
    match kind {
        ChangeKind::Upgrade => format!("an upgrade to Talos {}", to.talos),
        ChangeKind::Config if from.kubelet != to.kubelet => format!("a config with kubelet {}", to.kubelet),
        ChangeKind::Config if from.kubernetes != to.kubernetes => format!("a config with Kubernetes {}", to.kubernetes),
        ChangeKind::Config => "a new config".into(),
    }
}
