//! How far the hub has got with a cluster.

use std::collections::{BTreeMap, BTreeSet};

use postern_cloud::{GroupName, InstanceId};
use serde::{Deserialize, Serialize};

use crate::{Diagnostic, NodeId, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterProgress {
    pub formation: Formation,
    /// While this is set, the rollout waits for the next `apply`.
    pub stop: Option<RolloutStop>,
    /// When an `apply` last resumed a stopped rollout.
    pub resumed_at: Timestamp,
    /// Whether users' roles are bound in Kubernetes. Each `apply` clears it.
    pub access_is_granted: bool,
    /// Whether every object of the manifests is applied. Each `apply` clears it.
    pub manifests_are_current: bool,
    /// The hash of each object of the manifests as it was last applied.
    pub manifests: Option<BTreeMap<String, String>>,
    /// Since when Kubernetes has been refusing an object of the manifests.
    pub refused_since: Option<Timestamp>,
    /// Why the latest call failed, if it is a call that the hub repeats.
    pub trouble: Option<Diagnostic>,
    /// The id of the backup that etcd is to start from.
    pub restore: Option<String>,
    /// Whether etcd may hold the Nodes of machines that are gone, as after a restore.
    pub must_sweep: bool,
    /// Set while an upgrade waits for a backup of etcd, to the revision of the file that asked for it.
    pub backup_due: Option<String>,
    /// When the backup was taken that the hub was restored from, until an admin applies the cluster's file.
    pub restored_from: Option<Timestamp>,
    pub vacancies: Vec<Vacancy>,
    /// By pool, the instances whose launch was abandoned since one of its nodes last turned healthy.
    pub abandoned: BTreeMap<String, BTreeSet<InstanceId>>,
    pub refills: BTreeMap<GroupName, Refill>,
}

/// What the hub owes a group that shrinks when it loses an instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Refill {
    /// How many instances the group had, and is to have again.
    pub size: usize,
    /// The instances that must be gone first, since the group counts them until then.
    pub after: BTreeSet<InstanceId>,
    pub since: Timestamp,
}

/// The place of an approved node that has left. A new node may take it with no approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vacancy {
    pub pool: String,
    /// The name of the node that left.
    pub node: String,
    pub since: Timestamp,
}

/// Whether the cluster's etcd has been started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Formation {
    #[default]
    Unformed,
    Chosen(BootstrapChoice),
    Formed,
    /// The cluster ran before the hub knew of it.
    Imported,
}

/// The one control plane that may be bootstrapped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BootstrapChoice {
    pub node_id: NodeId,
    /// Whether a call to bootstrap may have reached the node. This is stored before the call is made.
    pub was_asked: bool,
    /// The id of the boot in which the node agreed.
    pub agreed_in: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutStop {
    /// The name of the node that the rollout stopped at, or words such as "the manifests".
    pub node: String,
    pub why: Diagnostic,
}

impl Formation {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Formed | Self::Imported)
    }
}
