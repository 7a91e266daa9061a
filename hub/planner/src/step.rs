//! One thing to do to one node: what is stored before its call, and what is stored of the answer.
//!
//! The hub may die between any two of the three, and the next plan must still be right.

use postern_talos::marks::NodeMarks;
use std::collections::BTreeMap;
use std::sync::Arc;

use postern_cluster::Role;
use postern_model::{
    AppliedConfig, AuditAction, BootstrapChoice, ChangeKind, ClusterProgress, ClusterRecord,
    Departure, DepartureCause, Diagnostic, Drain, FirstStart, Formation, NodeChange, NodeEvent,
    NodeId, NodeProgress, NodeRecord, RolloutStop, Timestamp, Vacancy,
};

use crate::departure::SECONDS_A_VACANCY_LASTS;
use crate::world::{Node, World};

#[derive(Clone, Debug)]
pub struct Step {
    /// The node as the plan saw it.
    pub node: Arc<NodeRecord>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Picks the control plane that is to start etcd.
    Choose,
    Bootstrap {
        boot_id: String,
        is_first: bool,
    },
    NoteFormed,
    NoteStart(FirstStart),
    NoteHealthy,
    /// Gives the Node these labels and taints, in place of those that the hub gave it before.
    Mark {
        via: NodeId,
        name: String,
        uid: String,
        marks: NodeMarks,
    },
    Reboot {
        at: Timestamp,
    },
    /// Begins a change, which leads to this config.
    Begin(Box<(NodeChange, AppliedConfig)>),
    /// Repeats the call of a change that was begun, whose answer never came.
    Repeat,
    /// Evicts the pods of a node whose change will reboot it. It `cordons` the Node unless someone else has.
    DrainForChange {
        via: NodeId,
        name: String,
        cordons: bool,
    },
    /// Makes the first call of a change whose node has been drained.
    Proceed {
        at: Timestamp,
    },
    Uncordon {
        via: NodeId,
        name: String,
    },
    NoteRebooted,
    /// Since when the node has been well, and in which run of its services.
    NoteWell(Option<(Timestamp, String)>),
    Finish {
        /// What is wrong with a node that was unwell before its change, and still is.
        problem: Option<String>,
    },
    Stop {
        why: String,
        is_undone: bool,
    },
    /// Binds users' roles in Kubernetes.
    GrantAccess,
    /// Deletes the Node objects of the nodes that are gone.
    Sweep,
    Approve(Vacancy),
    /// Lets a control plane have its config.
    Admit,
    /// Begins a departure, or gives one a graver cause.
    Depart {
        departure: Departure,
        leaves_vacancy: bool,
    },
    /// Stores that the node's group is to have `size` instances once the node's own is gone.
    NoteRefill {
        size: usize,
        at: Timestamp,
    },
    /// `via` is the control plane to call, and `name` is that of the Node object.
    Drain {
        via: NodeId,
        name: String,
    },
    LeaveEtcd,
    /// Takes another node's member out of etcd, since that node cannot leave by itself.
    RemoveMember {
        id: u64,
        name: String,
    },
    Terminate {
        shrinks: bool,
    },
    Reset,
    DeleteNode {
        via: NodeId,
        name: String,
        uid: String,
    },
    NoteGone,
    ApplyManifests {
        at: Timestamp,
    },
    GiveUpManifests {
        why: Diagnostic,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Reboots,
    /// The change would reboot the node, so it was not made.
    NeedsDrain,
    /// The call was not carried out.
    Refused {
        why: Diagnostic,
        /// Whether to make the same call again cannot help.
        is_invalid: bool,
    },
    /// No answer came, so the call may or may not have been carried out.
    Lost(String),
    /// The hashes of the objects that are now applied, and what is wrong with the first that is not.
    Manifests(BTreeMap<String, String>, Option<Diagnostic>),
}

/// A line for the node's history.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub action: AuditAction,
    pub detail: String,
}

/// The cluster's records as a plan saw them.
pub struct Basis {
    pub cluster: Arc<ClusterRecord>,
    pub progress: ClusterProgress,
}

impl Basis {
    pub fn of(world: &World) -> Self {
        Self {
            cluster: world.cluster.clone(),
            progress: world.progress.clone(),
        }
    }
}

fn event(action: AuditAction, detail: impl Into<String>) -> Option<Event> {
    Some(Event {
        action,
        detail: detail.into(),
    })
}

impl Node {
    pub fn step(&self, action: Action) -> Step {
        Step {
            node: self.record.clone(),
            action,
        }
    }
}

impl Step {
    pub fn has_call(&self) -> bool {
        use Action::*;
        self.is_of_departure()
            || matches!(
                self.action,
                Bootstrap { .. } | Reboot { .. } | Begin(_) | Repeat | RemoveMember { .. }
            )
            || matches!(
                self.action,
                DrainForChange { .. } | Proceed { .. } | Uncordon { .. } | Mark { .. }
            )
            || matches!(self.action, GrantAccess | ApplyManifests { .. } | Sweep)
    }

    /// Whether the records have moved since the step was planned, so that it must not be taken.
    pub fn is_stale(
        &self,
        basis: &Basis,
        revision: &str,
        cluster: &ClusterProgress,
        node: &NodeRecord,
    ) -> bool {
        let fills_a_vacancy = matches!(self.action, Action::Approve(_));
        revision != basis.cluster.revision
            || cluster.formation != basis.progress.formation
            || cluster.stop != basis.progress.stop
            || (fills_a_vacancy && cluster.vacancies != basis.progress.vacancies)
            || node.generation != self.node.generation
            || node.state != self.node.state
            || node.progress != self.node.progress
    }

    /// Changes the records as they must be stored before the step's call, if it has one.
    pub fn before(&self, cluster: &mut ClusterProgress, record: &mut NodeRecord) -> Option<Event> {
        let node = &mut record.progress;
        let choice = |was_asked| {
            Formation::Chosen(BootstrapChoice {
                node_id: self.node.id.clone(),
                was_asked,
                agreed_in: None,
            })
        };
        match &self.action {
            Action::Choose => {
                cluster.formation = choice(false);
                return event(AuditAction::Chosen, "to start etcd");
            }
            Action::Bootstrap { .. } => cluster.formation = choice(true),
            Action::NoteFormed => {
                cluster.formation = Formation::Formed;
                cluster.trouble = None;
                cluster.restore = None;
                cluster.must_sweep = true;
                return event(AuditAction::ClusterFormed, "etcd has run on it");
            }
            Action::NoteStart(start) => node.first_start = Some(start.clone()),
            Action::NoteHealthy => {
                node.was_healthy = true;
                node.first_start = None;
                node.took_change_unwell = false;
                // It may have brought another Talos, and with that other add-ons.
                cluster.manifests_are_current &= self.node.role != Role::ControlPlane;
                cluster.abandoned.remove(&self.node.pool);
                return event(AuditAction::Healthy, "for the first time");
            }
            Action::Reboot { at } => {
                node.rebooted_at.push(*at);
                return event(
                    AuditAction::Rebooted,
                    "its services had given up, and nothing is known to be in their way",
                );
            }
            Action::Begin(begun) => {
                let (change, config) = begun.as_ref().clone();
                let what = describe(&change, &config);
                node.change = Some(change);
                node.config = Some(config);
                return event(AuditAction::ChangeBegun, what);
            }
            Action::DrainForChange { cordons, .. } => node.is_cordoned |= cordons,
            Action::Proceed { at } => {
                let change = node.change.as_mut()?;
                change.drain = Some(Drain::Over);
                change.began_at = *at;
            }
            Action::NoteRebooted => node.change.as_mut()?.reboots = Some(true),
            Action::NoteWell(well) => {
                let change = node.change.as_mut()?;
                (change.well_since, change.well_in) = well.clone().unzip();
            }
            Action::Finish { problem } => {
                node.took_change_unwell = problem.is_some();
                // Talos's own manifests follow from a control plane's config.
                cluster.manifests_are_current &= self.node.role != Role::ControlPlane;
                let mut what = describe(&node.change.take()?, node.config.as_ref()?);
                if let Some(problem) = problem {
                    what += &format!("; the node is still unwell: {problem}");
                }
                return event(AuditAction::ChangeDone, what);
            }
            Action::Stop { why, is_undone } => {
                return self.stop(why.as_str().into(), *is_undone, cluster, node);
            }
            Action::GiveUpManifests { why } => {
                cluster.stop = Some(RolloutStop {
                    node: "the manifests".into(),
                    why: why.clone(),
                });
                return event(
                    AuditAction::RolloutStopped,
                    "Kubernetes keeps refusing an object of the manifests",
                );
            }
            Action::Approve(vacancy) => {
                let filled = cluster.vacancies.iter().position(|it| it == vacancy)?;
                cluster.vacancies.remove(filled);
                let reason = format!("it takes the place of {}", vacancy.node);
                return event(
                    record.apply(NodeEvent::Approve, reason.clone()).ok()?,
                    reason,
                );
            }
            Action::Admit => {
                node.may_join = true;
                return event(AuditAction::MayJoin, "etcd can take it");
            }
            Action::Depart {
                departure,
                leaves_vacancy,
            } => {
                return begin_departure(&self.node, departure, *leaves_vacancy, cluster, node);
            }
            Action::NoteRefill { size, at } => {
                node.departure.as_mut()?.wants_refill = false;
                let instance = self.node.instance.as_ref()?;
                let refill = cluster.refills.entry(instance.group.clone()).or_default();
                refill.size = refill.size.max(*size);
                refill.after.insert(instance.id.clone());
                refill.since = *at;
            }
            Action::LeaveEtcd => node.departure.as_mut()?.was_asked_to_leave_etcd = true,
            // These come only once the node's member is gone. A member that leaves may stop before it can say so.
            Action::Terminate { .. } | Action::Reset | Action::DeleteNode { .. } => {
                node.departure
                    .as_mut()
                    .filter(|it| it.was_asked_to_leave_etcd && !it.has_left_etcd)?
                    .has_left_etcd = true;
                return event(AuditAction::LeftEtcd, String::new());
            }
            Action::NoteGone => {
                cluster.manifests_are_current &= self.node.role != Role::ControlPlane;
                let reason = node.departure.as_ref()?.why.clone();
                return event(record.apply(NodeEvent::Leave, reason.clone()).ok()?, reason);
            }
            _ => {}
        }
        None
    }

    /// Changes the records for the answer to the step's call. `revision` is the cluster's by now.
    pub fn after(
        &self,
        basis: &Basis,
        revision: &str,
        answer: Answer,
        cluster: &mut ClusterProgress,
        node: &mut NodeProgress,
    ) -> Option<Event> {
        if self.is_of_departure() {
            return self.after_in_departure(&answer, node.departure.as_mut()?);
        }
        if let Action::DrainForChange { .. } = self.action {
            let obstacle = answer.trouble().map(|why| why.in_full());
            let drain = node.change.as_mut()?.drain.as_mut()?;
            *drain = if obstacle.is_some() {
                Drain::Due { obstacle }
            } else {
                Drain::Done
            };
            return event(AuditAction::Drained, "for its reboot").filter(|_| *drain == Drain::Done);
        }
        cluster.trouble = answer.trouble().map(|why| why.about(&self.node.name));
        match (&self.action, answer) {
            (Action::Bootstrap { boot_id, .. }, Answer::Done) => {
                self.choice(cluster)?.agreed_in = Some(boot_id.clone());
                let from = cluster
                    .restore
                    .as_ref()
                    .map(|id| format!(", from backup {id}"))
                    .unwrap_or_default();
                return event(
                    AuditAction::Bootstrapped,
                    format!("etcd starts on it{from}"),
                );
            }
            (Action::Bootstrap { is_first: true, .. }, Answer::Refused { .. }) => {
                self.choice(cluster)?.was_asked = false
            }
            (Action::Begin(_) | Action::Repeat, Answer::NeedsDrain) => {
                node.change.as_mut()?.drain = Some(Drain::Due { obstacle: None });
            }
            (Action::Uncordon { .. }, Answer::Done) => {
                node.is_cordoned = false;
                return event(AuditAction::Uncordoned, "");
            }
            (
                Action::Begin(_) | Action::Repeat | Action::Proceed { .. },
                answer @ (Answer::Done | Answer::Reboots),
            ) => {
                node.change.as_mut()?.reboots = Some(answer == Answer::Reboots);
            }
            // Talos may refuse a repeat only because it is still busy with the first call.
            (Action::Begin(_) | Action::Proceed { .. }, Answer::Refused { why, .. })
            | (
                Action::Repeat,
                Answer::Refused {
                    why,
                    is_invalid: true,
                },
            ) => {
                cluster.trouble = None;
                return self.stop(why, true, cluster, node);
            }
            (Action::Mark { uid, marks, .. }, Answer::Done) => {
                node.marked = Some((uid.clone(), marks.clone())).filter(|_| !marks.is_empty());
            }
            (Action::GrantAccess, Answer::Done) => cluster.access_is_granted = true,
            (Action::Sweep, Answer::Done) => cluster.must_sweep = false,
            (Action::RemoveMember { id, name }, Answer::Done) => {
                return event(AuditAction::RemovedAMember, format!("{name} ({id:016x})"));
            }
            (Action::ApplyManifests { at }, Answer::Manifests(hashes, trouble)) => {
                cluster.refused_since = trouble.as_ref().and(cluster.refused_since.or(Some(*at)));
                cluster.manifests = Some(hashes);
                cluster.manifests_are_current =
                    trouble.is_none() && revision == basis.cluster.revision;
            }
            _ => {}
        }
        None
    }

    fn is_of_departure(&self) -> bool {
        use Action::*;
        matches!(
            self.action,
            Drain { .. } | LeaveEtcd | Terminate { .. } | Reset | DeleteNode { .. }
        )
    }

    fn after_in_departure(&self, answer: &Answer, departure: &mut Departure) -> Option<Event> {
        departure.trouble = answer.trouble().map(|why| why.in_full());
        let (action, detail) = match &self.action {
            _ if *answer != Answer::Done => return None,
            Action::Drain { .. } => {
                departure.is_drained = true;
                (AuditAction::Drained, "its pods are gone")
            }
            Action::Terminate { shrinks } => {
                departure.cause = departure.cause.max(DepartureCause::Terminating);
                (
                    AuditAction::Terminating,
                    if *shrinks {
                        "its group shrinks"
                    } else {
                        "its group launches another"
                    },
                )
            }
            Action::Reset => {
                departure.cause = DepartureCause::Dead;
                (AuditAction::Reset, "it wipes its disk and powers off")
            }
            Action::LeaveEtcd => {
                departure.has_left_etcd = true;
                (AuditAction::LeftEtcd, "")
            }
            _ => (AuditAction::NodeDeleted, ""),
        };
        event(action, detail)
    }

    fn stop(
        &self,
        why: Diagnostic,
        is_undone: bool,
        cluster: &mut ClusterProgress,
        node: &mut NodeProgress,
    ) -> Option<Event> {
        let what = describe(node.change.as_ref()?, node.config.as_ref()?);
        if is_undone {
            node.config = node.change.take().map(|change| change.from);
        }
        cluster.stop.get_or_insert(RolloutStop {
            node: self.node.name.clone(),
            why,
        });
        event(AuditAction::ChangeFailed, what)
    }

    fn choice<'a>(&self, cluster: &'a mut ClusterProgress) -> Option<&'a mut BootstrapChoice> {
        match &mut cluster.formation {
            Formation::Chosen(choice) if choice.node_id == self.node.id => Some(choice),
            _ => None,
        }
    }
}

impl Answer {
    pub fn trouble(&self) -> Option<Diagnostic> {
        match self {
            Self::Refused { why, .. } | Self::Manifests(_, Some(why)) => Some(why.clone()),
            Self::Lost(why) => Some(why.as_str().into()),
            _ => None,
        }
    }
}

/// Records that a node is leaving. The hub also calls this for a departure that no plan has made.
pub fn begin_departure(
    record: &NodeRecord,
    new: &Departure,
    leaves_vacancy: bool,
    cluster: &mut ClusterProgress,
    node: &mut NodeProgress,
) -> Option<Event> {
    cluster
        .vacancies
        .retain(|vacancy| new.since - vacancy.since < SECONDS_A_VACANCY_LASTS);
    if leaves_vacancy {
        cluster.vacancies.push(Vacancy {
            pool: record.pool.clone(),
            node: record.name.clone(),
            since: new.since,
        });
    }
    // A change that may be about to reboot the node must still count against the quorum.
    if node.change.take().is_some() {
        node.rebooted_at.push(new.since);
    }
    node.removal = None;
    let departure = node.departure.get_or_insert_with(|| new.clone());
    departure.cause = departure.cause.max(new.cause);
    departure.deadline = departure.deadline.min(new.deadline);
    event(AuditAction::Leaving, new.why.clone())
}

pub fn describe(NodeChange { kind, from, .. }: &NodeChange, to: &AppliedConfig) -> String {
    match kind {
        ChangeKind::Upgrade => format!("an upgrade to Talos {}", to.talos),
        ChangeKind::Config if from.kubelet != to.kubelet => {
            format!("a config with kubelet {}", to.kubelet)
        }
        ChangeKind::Config if from.kubernetes != to.kubernetes => {
            format!("a config with Kubernetes {}", to.kubernetes)
        }
        ChangeKind::Config => "a new config".into(),
    }
}
