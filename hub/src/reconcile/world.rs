//! A cluster as the store has it and as its nodes have just told of it: all that a decision may rest on.

use std::sync::Arc;

use postern_cluster::Role;

use super::Goal;
use crate::cloud::Cloud;
use crate::kube::KubeNode;
use crate::reach::Reached;
use crate::store::{ClusterProgress, ClusterRecord, Condition, NodeRecord, State};

const SECONDS_TO_GO_DOWN: i64 = 120;

pub struct World {
    pub now: i64,
    /// When the hub started. What a node did before that, nobody saw.
    pub watched_since: i64,
    pub cluster: Arc<ClusterRecord>,
    pub progress: ClusterProgress,
    pub nodes: Vec<Node>,
    pub etcd: Reached<Vec<Member>>,
    /// It was looked at before any node was asked.
    pub cloud: Arc<Cloud>,
    /// Those that have left in the last week.
    pub gone: Vec<NodeRecord>,
    /// The id of the control plane that has just listed Kubernetes's Nodes, if one has.
    pub kubernetes: Option<String>,
}

pub struct Node {
    pub record: NodeRecord,
    /// A step for it is still under way.
    pub is_busy: bool,
    pub is_connected: bool,
    pub seen: Reached<Seen>,
    pub in_kubernetes: Option<KubeNode>,
    pub has_way_out: bool,
    /// The hosts that it lately asked for in vain, and that are denied still.
    pub denied: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub boot_id: String,
    pub talos: String,
    /// The first of its own services that is not healthy.
    pub trouble: Option<Trouble>,
    /// The rest is of control planes alone.
    pub etcd_runs: bool,
    /// Asked only until the cluster has formed, and unset if the node cannot tell yet.
    pub has_etcd_data: Option<bool>,
    pub member_id: Option<u64>,
    /// Its API server's image if that is ready, or empty if Kubernetes does not show it.
    pub api_server: Reached<String>,
    /// Its controller manager or its scheduler, if Kubernetes shows that one as not ready.
    pub failing_controller: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Trouble {
    pub service: String,
    /// In Talos's words.
    pub state: String,
    pub event: String,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub address: String,
    pub is_learner: bool,
    pub is_healthy: bool,
}

impl World {
    pub fn goal(&self) -> Option<Goal<'_>> {
        Goal::new(&self.cluster, self.nodes.iter().map(|node| &node.record))
    }

    /// Those that are configured.
    pub fn control_planes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.iter().filter(|node| node.is_control_plane() && node.record.state == State::Configured)
    }

    /// Every node that could run etcd, revoked or not.
    pub fn with_keys(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.iter().filter(|node| node.is_control_plane() && node.record.progress.setup.is_some())
    }

    pub fn is_terminated(&self, node: &Node) -> bool {
        node.record.instance_id().is_some_and(|id| self.cloud.terminated.contains(id))
    }

    /// For a while after Talos has agreed to reboot, the node still looks well.
    pub fn is_rebooting(&self, node: &Node) -> bool {
        node.record.progress.retried_at.last().is_some_and(|at| self.now - at < SECONDS_TO_GO_DOWN)
    }

    /// Why etcd cannot do without `node` for a while, if it cannot. A lone member has no quorum to keep.
    pub fn why_etcd_needs(&self, node: &Node) -> Option<String> {
        let seen = match &node.seen {
            Ok(seen) if !seen.etcd_runs => return None,
            Ok(seen) => seen,
            Err(why) => return Some(why.clone()),
        };
        let members = match &self.etcd {
            Ok(members) => members,
            Err(why) => return Some(format!("etcd does not answer: {why}")),
        };
        let is_its_own = |member: &Member| seen.member_id.map_or(member.name == node.record.name, |id| id == member.id);
        match members.iter().find(|member| !is_its_own(member) && (member.is_learner || !member.is_healthy)) {
            Some(other) if other.is_learner => Some(format!("etcd member {} is still joining", other.name)),
            Some(other) => Some(format!("etcd member {} is not healthy", other.name)),
            None => (members.len() == 2).then(|| "etcd has two members and stops without either; add a third".into()),
        }
    }
}

impl Node {
    pub fn is_control_plane(&self) -> bool {
        self.record.role == Role::ControlPlane
    }

    /// It is admitted, and has not begun to leave.
    pub fn stays(&self) -> bool {
        self.record.state.is_admitted() && self.record.progress.departure.is_none()
    }

    pub fn condition(&self) -> Condition {
        Condition {
            healthy: self.seen.as_ref().is_ok_and(|seen| seen.trouble.is_none()),
            serves_api: self.seen.as_ref().is_ok_and(|seen| seen.api_server.is_ok()),
            controls: self.seen.as_ref().is_ok_and(|seen| seen.api_server.is_ok() && seen.failing_controller.is_none()),
            ready: self.in_kubernetes.as_ref().is_some_and(|node| node.ready),
        }
    }

    pub fn given_up(&self) -> Option<&Trouble> {
        self.seen.as_ref().ok()?.trouble.as_ref().filter(|trouble| trouble.has_given_up())
    }

    /// Why it is not healthy, if it is not.
    pub fn ailment(&self) -> Option<String> {
        let denial = match &self.denied[..] {
            [] => String::new(),
            hosts => format!("; the egress policy denies it {}", hosts[..hosts.len().min(3)].join(", ")),
        };
        let Trouble { service, state, event } = match &self.seen {
            Ok(seen) => seen.trouble.as_ref()?,
            Err(why) => return Some(format!("{why}{denial}")),
        };
        let state = if state == "Running" { "running and not healthy".into() } else { state.to_lowercase() };
        let event = if event.is_empty() { String::new() } else { format!(" ({event})") };
        let cause = if self.has_way_out { &denial } else { "; no gateway has a tunnel with it" };
        Some(format!("{service} is {state}{event}{cause}"))
    }
}

impl Trouble {
    /// Talos does not try again before a reboot.
    pub fn has_given_up(&self) -> bool {
        self.state == "Failed"
    }
}
