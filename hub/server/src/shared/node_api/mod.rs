//! What the hub asks of a node's Talos API, and of Kubernetes on a control plane.

mod client;
mod kubernetes;
mod manifests;
mod pods;
mod relayed;
mod services;
mod snapshot;

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};

use async_trait::async_trait;
pub use client::{CERTIFICATE_LIFE, Identity, NodeClient, first_to_answer, in_time};
pub use kubernetes::API_SERVER_NAME;
pub use pods::{PlacedPod, PodEvent};
use postern_model::{ClusterRecord, NodeRecord, Timestamp};
use postern_planner::{Answer, KubeNode, Member, NodeError, Observation};
use postern_talos::marks::NodeMarks;
use secrecy::SecretString;

/// The questions that a plan rests on, and the calls that carry it out.
#[async_trait]
pub trait NodeApi: Send + Sync {
    /// How the node is. The caller fills in the boot's id, and what only Kubernetes knows.
    async fn observe(
        &self,
        node: NodeRef<'_>,
        asks_for_etcd_data: bool,
    ) -> Result<Observation, NodeError>;

    /// `healthy` are the members that have just answered for themselves. The others are asked through `via`.
    async fn etcd_members(
        &self,
        via: NodeRef<'_>,
        healthy: &[u64],
    ) -> Result<Vec<Member>, NodeError>;

    /// Each Node object, under its name, its instance's id and each of its addresses.
    async fn kubernetes_nodes(
        &self,
        via: NodeRef<'_>,
    ) -> Result<HashMap<String, KubeNode>, NodeError>;

    /// What Kubernetes shows of the static pods on the Node `name`.
    async fn control_plane_pods(&self, via: NodeRef<'_>, name: &str) -> ControlPlanePods;

    /// Tells `each` of the pods that come and go after `version`, for some seconds, and moves `version` on. If that is
    /// unset, the first event has all pods.
    async fn follow_pods(
        &self,
        via: NodeRef<'_>,
        version: &mut Option<String>,
        each: &mut (dyn FnMut(PodEvent) + Send),
    ) -> Result<(), NodeError>;

    /// Writes a snapshot of etcd, from whichever of the control planes has a current one.
    async fn etcd_snapshot(
        &self,
        cluster: &ClusterRecord,
        control_planes: &[NodeRecord],
        into: &mut (dyn Write + Send),
    ) -> anyhow::Result<()>;

    /// An error means that the call may or may not have been carried out.
    async fn call(&self, node: NodeRef<'_>, call: NodeCall) -> Result<Answer, NodeError>;
}

/// One node of one cluster.
#[derive(Clone, Copy)]
pub struct NodeRef<'a> {
    pub cluster: &'a ClusterRecord,
    pub node: &'a NodeRecord,
}

#[derive(Default)]
pub struct ControlPlanePods {
    /// Empty if Kubernetes does not show it.
    pub api_server_image: String,
    pub failing_controller: Option<&'static str>,
}

pub enum NodeCall {
    /// Starts etcd, from a snapshot if there is one.
    Bootstrap(Option<Box<dyn Read + Send>>),
    ApplyConfig(SecretString),
    /// Answers as `ApplyConfig` would, and changes nothing.
    TryConfig(SecretString),
    Upgrade {
        installer: String,
    },
    Reboot,
    Reset,
    LeaveEtcd,
    RemoveMember(u64),
    /// Binds users' roles in Kubernetes.
    GrantAccess,
    /// Applies each object whose hash is not the one in `applied`. With no `applied`, it only takes the hashes.
    ApplyManifests {
        applied: Option<BTreeMap<String, String>>,
    },
    /// Cordons a Node, and asks once for each pod's eviction.
    Drain {
        name: String,
        /// When the drain began.
        since: Timestamp,
    },
    Uncordon {
        name: String,
    },
    /// Takes the `old` labels and taints off a Node, and puts the `new` ones on it.
    Mark {
        name: String,
        old: NodeMarks,
        new: NodeMarks,
    },
    /// Deletes only the Node with this `uid`, since a new machine may have registered under the name.
    DeleteNode {
        name: String,
        uid: String,
    },
}

impl<'a> NodeRef<'a> {
    pub fn new(cluster: &'a ClusterRecord, node: &'a NodeRecord) -> Self {
        Self { cluster, node }
    }
}
