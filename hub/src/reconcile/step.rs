//! One thing to do to one node: what is stored before its call, and what is stored of the answer.
//!
//! The hub may die between any two of the three, and the next plan must still be right.

use std::collections::BTreeMap;

use postern_cluster::Role;

use super::departure::SECONDS_A_VACANCY_LASTS;
use super::world::Node;
use crate::store::{
    Cause, Change, ChangeKind, Choice, ClusterProgress, Departure, Formation, NodeProgress, NodeRecord, Setup, State,
    Stop, Vacancy,
};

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
    /// Deletes the Nodes of those that are gone.
    Sweep,
    Approve {
        in_place_of: String,
    },
    /// Lets a control plane have its config.
    Admit,
    /// Begins a departure, or gives one a graver cause.
    Depart {
        departure: Departure,
        leaves_vacancy: bool,
    },
    /// `via` is the id of a control plane, and `name` that of the Node.
    Drain {
        via: String,
        name: String,
    },
    LeaveEtcd,
    /// Another's, which cannot leave by itself.
    RemoveMember {
        id: u64,
        name: String,
    },
    Terminate {
        shrinks: bool,
    },
    Reset,
    DeleteNode {
        via: String,
        name: String,
        uid: String,
    },
    NoteGone,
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
        self.is_of_departure()
            || matches!(self.action, Bootstrap { .. } | Reboot { .. } | Begin(_) | Repeat | RemoveMember { .. })
            || matches!(self.action, GrantAccess | ApplyManifests { .. } | Sweep)
    }

    /// The state that it puts the node in, if another.
    pub fn state(&self) -> Option<State> {
        match self.action {
            Action::Approve { .. } => Some(State::Approved),
            Action::NoteGone => Some(State::Gone),
            _ => None,
        }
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
                (cluster.restore, cluster.must_sweep) = (None, true);
                return Some(("cluster formed", "etcd has run on it".into()));
            }
            Action::NoteHealthy => {
                node.was_healthy = true;
                cluster.abandoned.remove(&self.node.pool);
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
                cluster.stop = Some(Stop { node: "the manifests".into(), why: why.clone() });
                return Some(("rollout stopped", "Kubernetes keeps refusing an object of the manifests".into()));
            }
            Action::Approve { in_place_of } => {
                cluster.vacancies.retain(|vacancy| vacancy.node != *in_place_of);
                return Some(("approved", format!("it takes the place of {in_place_of}")));
            }
            Action::Admit => {
                node.may_join = true;
                return Some(("may join", "etcd can take it".into()));
            }
            Action::Depart { departure, leaves_vacancy } => {
                return depart(&self.node, departure, *leaves_vacancy, cluster, node);
            }
            Action::LeaveEtcd => node.departure.as_mut()?.has_left = true,
            // These come only once its member is gone. A member that leaves may stop before it can say so.
            Action::Terminate { .. } | Action::Reset | Action::DeleteNode { .. } => {
                node.departure.as_mut().filter(|it| it.has_left && !it.is_out)?.is_out = true;
                return Some(("left etcd", String::new()));
            }
            Action::NoteGone => return Some(("gone", node.departure.as_ref()?.why.clone())),
            _ => {}
        }
        None
    }

    pub fn after(&self, answer: Answer, cluster: &mut ClusterProgress, node: &mut NodeProgress) -> Event {
        if self.is_of_departure() {
            return self.after_in_departure(&answer, node.departure.as_mut()?);
        }
        cluster.trouble = answer.trouble().map(|why| format!("{}: {why}", self.node.name));
        match (&self.action, answer) {
            (Action::Bootstrap { boot_id, .. }, Answer::Done) => {
                self.choice(cluster)?.agreed_in = Some(boot_id.clone());
                let from = cluster.restore.as_ref().map(|id| format!(", from backup {id}")).unwrap_or_default();
                return Some(("bootstrapped", format!("etcd starts on it{from}")));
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
            (Action::Sweep, Answer::Done) => cluster.must_sweep = false,
            (Action::RemoveMember { id, name }, Answer::Done) => {
                return Some(("removed a member", format!("{name} ({id:016x})")));
            }
            (Action::ApplyManifests { at }, Answer::Manifests(hashes, trouble)) => {
                cluster.refused_since = trouble.as_ref().and(cluster.refused_since.or(Some(*at)));
                (cluster.manifests, cluster.manifests_are_current) = (Some(hashes), trouble.is_none());
            }
            _ => {}
        }
        None
    }

    fn is_of_departure(&self) -> bool {
        use Action::*;
        matches!(self.action, Drain { .. } | LeaveEtcd | Terminate { .. } | Reset | DeleteNode { .. })
    }

    fn after_in_departure(&self, answer: &Answer, departure: &mut Departure) -> Event {
        departure.trouble = answer.trouble().map(Into::into);
        let (what, detail) = match &self.action {
            _ if *answer != Answer::Done => return None,
            Action::Drain { .. } => {
                departure.is_drained = true;
                ("drained", "its pods are gone")
            }
            Action::Terminate { shrinks } => {
                departure.cause = departure.cause.max(Cause::Terminating);
                ("terminating", if *shrinks { "its group shrinks" } else { "its group launches another" })
            }
            Action::Reset => {
                departure.cause = Cause::Dead;
                ("reset", "it wipes its disk and powers off")
            }
            Action::LeaveEtcd => {
                departure.is_out = true;
                ("left etcd", "")
            }
            _ => ("Node deleted", ""),
        };
        Some((what, detail.into()))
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

/// Also for a departure that no plan has made.
pub fn depart(
    record: &NodeRecord,
    new: &Departure,
    leaves_vacancy: bool,
    cluster: &mut ClusterProgress,
    node: &mut NodeProgress,
) -> Event {
    cluster.vacancies.retain(|vacancy| new.since - vacancy.since < SECONDS_A_VACANCY_LASTS);
    cluster.vacancies.extend(leaves_vacancy.then(|| Vacancy {
        pool: record.pool.clone(),
        node: record.name.clone(),
        since: new.since,
    }));
    // A change that may be about to reboot it must still count against the quorum.
    node.retried_at.extend(node.change.take().map(|_| new.since));
    node.removal = None;
    let departure = node.departure.get_or_insert_with(|| new.clone());
    (departure.cause, departure.deadline) = (departure.cause.max(new.cause), departure.deadline.min(new.deadline));
    Some(("leaving", new.why.clone()))
}

pub fn describe(Change { kind, from, .. }: &Change, to: &Setup) -> String {
    match kind {
        ChangeKind::Upgrade => format!("an upgrade to Talos {}", to.talos),
        ChangeKind::Config if from.kubelet != to.kubelet => format!("a config with kubelet {}", to.kubelet),
        ChangeKind::Config if from.kubernetes != to.kubernetes => format!("a config with Kubernetes {}", to.kubernetes),
        ChangeKind::Config => "a new config".into(),
    }
}
