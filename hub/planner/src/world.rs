//! A cluster as the store has it and as its nodes have described it: all that a decision may rest on.

use std::fmt;
use std::sync::Arc;

use postern_cloud::Group;
use postern_cluster::Role;
use postern_model::{
    ClusterProgress, ClusterRecord, Condition, Diagnostic, GatewayId, NodeId, NodeRecord,
    NodeState, Timestamp,
};
use postern_talos::Version;

use crate::{CloudState, Goal};

const SECONDS_TO_GO_DOWN: i64 = 120;

pub struct World {
    pub now: Timestamp,
    /// Since when the hub has been watching. Nobody saw what a node did before that.
    pub watched_since: Timestamp,
    pub cluster: Arc<ClusterRecord>,
    pub progress: ClusterProgress,
    pub nodes: Vec<Node>,
    pub etcd: Result<Vec<Member>, NodeError>,
    /// The cloud was asked before any node was.
    pub cloud: Arc<CloudState>,
    /// The nodes that have left in the last week.
    pub gone: Vec<Arc<NodeRecord>>,
    /// The control plane that has just listed Kubernetes's Nodes, if one has.
    pub kubernetes: Option<NodeId>,
    /// A gateway from before the mirror, if there is one.
    pub gateway_without_mirror: Option<GatewayId>,
}

pub struct Node {
    pub record: Arc<NodeRecord>,
    /// Whether the call of an earlier step for this node is still under way.
    pub is_busy: bool,
    pub is_connected: bool,
    /// Until it has been healthy, the id of the boot that its agent is connected from.
    pub boot_id: Option<String>,
    /// What its agent says that it is doing. Set only while the node waits for its config.
    pub agent_status: Option<Diagnostic>,
    pub seen: Result<Observation, NodeError>,
    /// Whether `seen` is from an earlier pass. That is so only for some workers of a large cluster.
    pub is_remembered: bool,
    pub in_kubernetes: Option<KubeNode>,
    pub has_way_out: bool,
    /// The hosts that the node was denied lately, and would be denied again.
    pub denied: Vec<String>,
    /// While it installs, the host from which it has lately fetched the most, and how many bytes.
    pub fetched: Option<(String, u64)>,
}

/// Why a node, or an API on it, gave no answer.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NodeError {
    #[error("it has not been asked yet")]
    NotAsked,
    #[error("it is {0}")]
    NotConfigured(NodeState),
    #[error("its instance is terminated")]
    Terminated,
    #[error("its agent is not connected")]
    NotConnected,
    #[error("it has just restarted")]
    Restarted,
    #[error("no answer in {seconds} s")]
    Timeout { seconds: u64 },
    #[error("{0}")]
    Failed(String),
}

/// What a node answered when the hub last asked it.
#[derive(Clone, Debug)]
pub struct Observation {
    pub boot_id: String,
    pub talos: String,
    /// The first of the node's own services that is not healthy.
    pub trouble: Option<ServiceTrouble>,
    /// When the health of each of those services last changed, by the node's clock.
    pub health_changes: String,
    /// This field and the rest are about control planes alone.
    pub etcd_runs: bool,
    /// Asked only until the cluster has formed, and unset if the node cannot tell yet.
    pub has_etcd_data: Option<bool>,
    pub member_id: Option<u64>,
    /// The image of the node's API server if that is ready. The image is empty if Kubernetes does not show it.
    pub api_server: Result<String, NodeError>,
    /// The node's controller manager or its scheduler, if Kubernetes shows that one as not ready.
    pub failing_controller: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct ServiceTrouble {
    pub service: String,
    /// The service's state and its last event, in Talos's words.
    pub state: String,
    pub event: String,
    /// What people are shown in place of `event`, if that may quote a secret.
    pub masked_event: Option<String>,
}

/// A member of etcd.
#[derive(Clone, Debug)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub address: String,
    pub is_learner: bool,
    pub is_healthy: bool,
}

/// What a Node object in Kubernetes says.
#[derive(Clone, Debug)]
pub struct KubeNode {
    pub name: String,
    pub uid: String,
    pub ready: bool,
    /// Why the node is not ready, in the kubelet's words.
    pub message: String,
    pub kubelet: String,
    pub is_cordoned: bool,
}

/// A plan says what it waits for in words.
impl From<&NodeError> for String {
    fn from(error: &NodeError) -> Self {
        error.to_string()
    }
}

impl Observation {
    /// Whether Talos has yet to start the node's services, as while it installs itself.
    pub fn is_early(&self) -> bool {
        self.trouble
            .as_ref()
            .is_some_and(|it| it.state == ServiceTrouble::NOT_STARTED)
    }

    /// Names this run of the node's services. Two answers have the same only if no service went down between them.
    pub fn run(&self) -> String {
        format!("{} {}", self.boot_id, self.health_changes)
    }
}

impl World {
    pub fn goal(&self) -> Option<Goal<'_>> {
        Goal::new(&self.cluster, self.nodes.iter().map(|node| &*node.record))
    }

    /// The control planes that are configured.
    pub fn control_planes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes
            .iter()
            .filter(|node| node.is_control_plane() && node.record.state == NodeState::Configured)
    }

    /// Every node that could run etcd, revoked or not.
    pub fn etcd_candidates(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes
            .iter()
            .filter(|node| node.is_control_plane() && node.record.progress.config.is_some())
    }

    /// How many instances a group is to have, with those that the hub owes it.
    pub fn size_of(&self, group: &Group) -> usize {
        group.desired.max(self.owed_to(group).unwrap_or(0))
    }

    /// The size that a group is to be refilled to. Its owner may have lowered its maximum since that was stored.
    pub(crate) fn owed_to(&self, group: &Group) -> Option<usize> {
        let size = self.progress.refills.get(&group.name)?.size;
        Some(group.max.map_or(size, |max| max.min(size)))
    }

    pub fn is_terminated(&self, node: &Node) -> bool {
        self.cloud.is_terminated(&node.record)
    }

    /// For a while after Talos has agreed to reboot, the node still looks well.
    pub fn is_rebooting(&self, node: &Node) -> bool {
        node.record
            .progress
            .rebooted_at
            .last()
            .is_some_and(|at| self.now - *at < SECONDS_TO_GO_DOWN)
    }

    /// Why etcd cannot do without `node` for a while, if it cannot. A lone member has no quorum to keep.
    pub fn why_etcd_needs(&self, node: &Node) -> Option<String> {
        let seen = match &node.seen {
            Ok(seen) if !seen.etcd_runs => return None,
            Ok(seen) => seen,
            Err(why) => return Some(why.into()),
        };
        let members = match &self.etcd {
            Ok(members) => members,
            Err(why) => return Some(format!("etcd does not answer: {why}")),
        };
        let crashes = |other: &&Node| {
            other.record.id != node.record.id
                && other
                    .trouble()
                    .is_some_and(|it| it.service == "etcd" && it.state == ServiceTrouble::CRASHING)
        };
        if let Some(other) = self.control_planes().find(crashes) {
            return Some(format!("etcd keeps crashing on {}", other.record.name));
        }
        let is_its_own = |member: &Member| {
            seen.member_id
                .map_or(member.name == node.record.name, |id| id == member.id)
        };
        match members
            .iter()
            .find(|member| !is_its_own(member) && (member.is_learner || !member.is_healthy))
        {
            Some(other) if other.is_learner => {
                Some(format!("etcd member {} is still joining", other.name))
            }
            Some(other) => Some(format!("etcd member {} is not healthy", other.name)),
            None => (members.len() == 2)
                .then(|| "etcd has two members and stops without either; add a third".into()),
        }
    }
}

impl Node {
    pub fn is_control_plane(&self) -> bool {
        self.record.role == Role::ControlPlane
    }

    /// Whether the node is admitted, and has not begun to leave.
    pub fn stays(&self) -> bool {
        self.record.state.is_admitted() && self.record.progress.departure.is_none()
    }

    pub fn condition(&self) -> Condition {
        Condition {
            healthy: self.seen.as_ref().is_ok_and(|seen| seen.trouble.is_none()),
            serves_api: self.seen.as_ref().is_ok_and(|seen| seen.api_server.is_ok()),
            controls: self
                .seen
                .as_ref()
                .is_ok_and(|seen| seen.api_server.is_ok() && seen.failing_controller.is_none()),
            ready: self.in_kubernetes.as_ref().is_some_and(|node| node.ready),
        }
    }

    /// The version that the node has just said that it runs.
    pub fn talos(&self) -> Option<Version> {
        self.seen.as_ref().ok()?.talos.parse().ok()
    }

    /// What the node has just said is wrong with a service. `None` too if it did not answer.
    pub fn trouble(&self) -> Option<&ServiceTrouble> {
        self.seen.as_ref().ok()?.trouble.as_ref()
    }

    pub fn given_up(&self) -> Option<&ServiceTrouble> {
        self.trouble().filter(|trouble| trouble.has_given_up())
    }

    /// Why the node is not healthy, if it is not.
    pub fn problem(&self) -> Option<String> {
        let obstacle = self
            .obstacle()
            .map(|it| format!("; {it}"))
            .unwrap_or_default();
        Some(match &self.seen {
            Ok(seen) => format!("{}{obstacle}", seen.trouble.as_ref()?),
            Err(why) => format!("{why}{obstacle}"),
        })
    }

    /// What keeps the node from its images, as far as the hub knows.
    pub fn obstacle(&self) -> Option<String> {
        match &self.denied[..] {
            _ if self.is_connected && !self.has_way_out => {
                Some("no gateway has a tunnel with it".into())
            }
            [] => None,
            hosts => Some(format!(
                "the egress policy denies it {}",
                hosts[..hosts.len().min(3)].join(", ")
            )),
        }
    }
}

impl ServiceTrouble {
    /// The state of a service that Talos keeps having to restart. It is the hub's word, and none of Talos's.
    pub const CRASHING: &str = "Crashing";

    /// The state of a service that Talos does not list. From 1.13 the API answers that early, also during an install.
    pub const NOT_STARTED: &str = "Not started";

    /// Whether Talos has stopped trying to start the service. It tries again only after a reboot.
    pub fn has_given_up(&self) -> bool {
        self.state == "Failed"
    }

    /// Whether something has gone wrong, and the service is not only on its way.
    pub fn is_failure(&self) -> bool {
        self.has_given_up() || self.state == Self::CRASHING
    }

    /// etcd is also preparing while it waits for a cluster to join, so its state alone does not tell.
    pub fn is_pulling(&self) -> bool {
        self.event.contains("pull") || (self.service == "kubelet" && self.state == "Preparing")
    }
}

impl fmt::Display for ServiceTrouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.state.as_str() {
            "Running" => write!(f, "{} is running and not healthy", self.service)?,
            state => write!(f, "{} is {}", self.service, state.to_lowercase())?,
        }
        if !self.event.is_empty() {
            write!(
                f,
                " ({})",
                self.masked_event.as_ref().unwrap_or(&self.event)
            )?;
        }
        Ok(())
    }
}
