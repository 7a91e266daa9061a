//! How far the hub has got with a node.

use postern_talos::Version;
use postern_talos::marks::NodeMarks;
use serde::{Deserialize, Serialize};

use crate::{FirstStart, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeProgress {
    /// Set once a config has been released to the node. During a change, this is what the change leads to.
    #[serde(rename = "setup")]
    pub config: Option<AppliedConfig>,
    pub change: Option<NodeChange>,
    /// Whether the node has ever been healthy.
    pub was_healthy: bool,
    /// The id of the boot in which the node got its first config.
    pub configured_in: Option<String>,
    /// Set until the node has been healthy.
    pub first_start: Option<FirstStart>,
    /// Whether the node was unwell when its last change ended, so that it says nothing for that change.
    pub took_change_unwell: bool,
    /// The labels and taints that the hub has put on the node's Node, and the uid of that Node.
    pub marked: Option<(String, NodeMarks)>,
    /// When the hub rebooted the node because its services had given up.
    #[serde(rename = "retried_at")]
    pub rebooted_at: Vec<Timestamp>,
    /// Whether the node is pending only because its pool has no vacancy.
    pub may_replace: bool,
    /// Whether etcd can take this control plane, which gets no config before that.
    pub may_join: bool,
    /// Set while the node waits for its turn to leave, with the cause and the words for its history.
    pub removal: Option<(DepartureCause, String)>,
    pub departure: Option<Departure>,
    /// Whether the hub has cordoned the node for a change, and so must uncordon it.
    pub is_cordoned: bool,
    /// Whether a restored hub admits the node on the word of its backup or of the node, and not of an admin.
    pub is_from_backup: bool,
}

/// A node's way out of its cluster, once that has begun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub cause: DepartureCause,
    pub why: String,
    pub since: Timestamp,
    /// When the hub stops waiting for the node's pods to go.
    pub deadline: Timestamp,
    pub is_drained: bool,
    #[serde(rename = "has_left")]
    pub was_asked_to_leave_etcd: bool,
    /// Whether the node's history says that it has left etcd.
    #[serde(default, rename = "is_out")]
    pub has_left_etcd: bool,
    /// Whether another instance is to take its place, and its group may need the hub for that.
    #[serde(default)]
    pub wants_refill: bool,
    /// Why the latest call of the departure failed.
    pub trouble: Option<String>,
}

/// A departure's cause only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DepartureCause {
    Remove,
    Replace,
    Spot,
    Terminating,
    Dead,
}

/// All that tells two configs, or two installs, of one node apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AppliedConfig {
    /// From [`crate::ClusterRecord::inputs_of`]. Empty if it is not known which config the node took.
    pub inputs: String,
    pub kubernetes: Version,
    pub kubelet: Version,
    pub talos: Version,
    pub installer: Option<String>,
    /// False for a config from 0.2.0, under which the node pulls from the registries themselves.
    #[serde(default)]
    pub has_mirror: bool,
}

/// An upgrade or a new config that a node is in the middle of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeChange {
    pub kind: ChangeKind,
    pub from: AppliedConfig,
    pub began_at: Timestamp,
    /// The node's boot when the change began.
    pub boot_id: String,
    /// The node must get back to at least this condition.
    pub before: Condition,
    /// Whether the node reboots for the change, once it has said so.
    pub reboots: Option<bool>,
    pub well_since: Option<Timestamp>,
    /// The run of the node's services that has lasted since then.
    #[serde(default)]
    pub well_in: Option<String>,
    /// Set if the change reboots a node that may have pods.
    #[serde(default)]
    pub drain: Option<Drain>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drain {
    Due {
        /// What held the last attempt up.
        obstacle: Option<String>,
    },
    /// The pods are gone, and the node has not been asked to make the change yet.
    Done,
    Over,
}

/// In the order in which a node gets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Upgrade,
    Config,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub healthy: bool,
    pub serves_api: bool,
    /// Whether the node's controller manager and scheduler run too.
    pub controls: bool,
    pub ready: bool,
}

impl NodeChange {
    /// Whether the node may have pods, and no drain has been asked for yet.
    pub fn awaits_a_drain(&self) -> bool {
        self.before.ready && self.drain.is_none()
    }
}

impl NodeProgress {
    /// Whether the node is in a change, or is still cordoned for one.
    pub fn is_changing(&self) -> bool {
        self.change.is_some() || self.is_cordoned
    }

    /// What the node runs, or may still run.
    pub fn configs(&self) -> impl Iterator<Item = &AppliedConfig> {
        self.change
            .iter()
            .map(|change| &change.from)
            .chain(&self.config)
    }

    /// Whether the node may still run a config from before the mirror.
    pub fn lacks_mirror(&self) -> bool {
        self.configs().any(|config| !config.has_mirror)
    }
}

impl Departure {
    pub fn new(
        cause: DepartureCause,
        why: String,
        since: Timestamp,
        seconds_to_drain: i64,
    ) -> Self {
        Self {
            cause,
            why,
            since,
            deadline: since + seconds_to_drain,
            is_drained: false,
            was_asked_to_leave_etcd: false,
            has_left_etcd: false,
            wants_refill: matches!(cause, DepartureCause::Replace | DepartureCause::Spot),
            trouble: None,
        }
    }
}

impl DepartureCause {
    /// Whether nothing happens to the machine unless the hub does it.
    pub fn is_voluntary(self) -> bool {
        self <= Self::Replace
    }
}
