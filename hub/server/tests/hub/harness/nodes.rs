//! Talos, etcd and Kubernetes, as far as the hub sees them.
//!
//! Like the real ones, they let a machine take over a Node object of its name, and keep a dead machine's etcd member.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::{Mutex, MutexGuard};
use postern_cloud::InstanceId;
use postern_cluster::Role;
use postern_hub::{ControlPlanePods, NodeApi, NodeCall, NodeRef, PodEvent};
use postern_model::{ClusterRecord, NodeRecord};
use postern_planner::{Answer, KubeNode, Member, NodeError, Observation, ServiceTrouble};

use super::FakeCloud;

pub struct FakeNodes {
    cloud: Arc<FakeCloud>,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    /// All that has changed in the cluster, in order.
    pub history: Vec<String>,
    /// How often a worker has been asked how it is.
    pub questions_to_workers: usize,
    /// The names of the nodes whose kubelets are failing.
    pub failing: HashSet<String>,
    pub is_kubernetes_down: bool,
    pub configs_tried: usize,
    members: Vec<(InstanceId, Member)>,
    /// Each control plane that has ever joined etcd. One that has left does not join again.
    joined: Vec<InstanceId>,
    /// By name. A Node's uid is the id of the instance that registered it first.
    objects: BTreeMap<String, InstanceId>,
    registered: HashSet<InstanceId>,
}

impl FakeNodes {
    pub fn new(cloud: Arc<FakeCloud>) -> Self {
        Self {
            cloud,
            state: Mutex::default(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn reach<'a>(&self, node: NodeRef<'a>) -> Result<&'a InstanceId, NodeError> {
        node.node
            .instance_id()
            .filter(|id| self.cloud.is_running(id))
            .ok_or(NodeError::Timeout { seconds: 5 })
    }

    fn members(&self) -> Result<Vec<Member>, NodeError> {
        let with_health = |(id, member): &(_, Member)| Member {
            is_healthy: self.cloud.is_running(id),
            ..member.clone()
        };
        let members: Vec<Member> = self.state().members.iter().map(with_health).collect();
        let has_quorum =
            members.iter().filter(|member| member.is_healthy).count() * 2 > members.len();
        if has_quorum {
            Ok(members)
        } else {
            Err(NodeError::Failed("etcd has no quorum".into()))
        }
    }
}

impl State {
    fn join_etcd(&mut self, NodeRef { node, .. }: NodeRef<'_>) {
        let instance = node.instance.as_ref().unwrap();
        self.joined.push(instance.id.clone());
        self.history.push(format!("{} joins etcd", node.name));
        let member = Member {
            id: self.joined.len() as u64,
            name: node.name.clone(),
            address: instance.private_address.to_string(),
            is_learner: false,
            is_healthy: true,
        };
        self.members.push((instance.id.clone(), member));
    }

    fn remove_member(&mut self, is_it: impl Fn(&InstanceId, &Member) -> bool, how: &str) {
        for (_, member) in self
            .members
            .extract_if(.., |(id, member)| is_it(id, member))
        {
            self.history.push(format!("{} {how} etcd", member.name));
        }
    }
}

#[async_trait]
impl NodeApi for FakeNodes {
    /// A machine does what it would have done by itself when it is first asked.
    async fn observe(&self, node: NodeRef<'_>, _: bool) -> Result<Observation, NodeError> {
        let id = self.reach(node)?;
        let name = &node.node.name;
        let is_worker = node.node.role == Role::Worker;
        let has_quorum = self.members().is_ok();
        let mut state = self.state();
        state.questions_to_workers += usize::from(is_worker);
        if has_quorum && !is_worker && !state.joined.contains(id) {
            state.join_etcd(node);
        }
        if has_quorum && state.registered.insert(id.clone()) {
            state
                .objects
                .entry(name.clone())
                .or_insert_with(|| id.clone());
            state.history.push(format!("{name} registers"));
        }

        let member_id = state
            .members
            .iter()
            .find(|(owner, _)| owner == id)
            .map(|(_, member)| member.id);
        let trouble = |service: &str| ServiceTrouble {
            service: service.into(),
            state: "Waiting".into(),
            event: "".into(),
            masked_event: None,
        };
        let lacks_etcd = !is_worker && member_id.is_none();
        let serves_api = member_id.is_some() && has_quorum;
        Ok(Observation {
            boot_id: String::new(),
            talos: "v1.12.6".into(),
            trouble: lacks_etcd
                .then(|| trouble("etcd"))
                .or(state.failing.contains(name).then(|| trouble("kubelet"))),
            health_changes: String::new(),
            etcd_runs: member_id.is_some(),
            has_etcd_data: (!is_worker).then_some(member_id.is_some()),
            member_id,
            api_server: serves_api
                .then(String::new)
                .ok_or(NodeError::Failed("it has no API server".into())),
            failing_controller: None,
        })
    }

    async fn etcd_members(&self, via: NodeRef<'_>, _: &[u64]) -> Result<Vec<Member>, NodeError> {
        self.reach(via)?;
        self.members()
    }

    async fn kubernetes_nodes(
        &self,
        via: NodeRef<'_>,
    ) -> Result<HashMap<String, KubeNode>, NodeError> {
        self.reach(via)?;
        self.members()?;
        if self.state().is_kubernetes_down {
            return Err(NodeError::Failed("the API server does not answer".into()));
        }
        let object = |(name, owner): (&String, &InstanceId)| {
            let ready = self.cloud.is_running(owner);
            let kubelet = "v1.34.3".into();
            (
                name.clone(),
                KubeNode {
                    name: name.clone(),
                    uid: owner.to_string(),
                    ready,
                    message: "".into(),
                    kubelet,
                    is_cordoned: false,
                },
            )
        };
        Ok(self.state().objects.iter().map(object).collect())
    }

    async fn control_plane_pods(&self, _: NodeRef<'_>, _: &str) -> ControlPlanePods {
        ControlPlanePods::default()
    }

    async fn follow_pods(
        &self,
        _: NodeRef<'_>,
        _: &mut Option<String>,
        _: &mut (dyn FnMut(PodEvent) + Send),
    ) -> Result<(), NodeError> {
        std::future::pending().await
    }

    async fn etcd_snapshot(
        &self,
        _: &ClusterRecord,
        _: &[NodeRecord],
        into: &mut (dyn Write + Send),
    ) -> anyhow::Result<()> {
        Ok(write!(
            into,
            "{} members",
            self.members().map_err(anyhow::Error::msg)?.len()
        )?)
    }

    async fn call(&self, node: NodeRef<'_>, call: NodeCall) -> Result<Answer, NodeError> {
        let id = self.reach(node)?;
        let mut state = self.state();
        match call {
            NodeCall::Bootstrap(_) => state.join_etcd(node),
            NodeCall::LeaveEtcd => state.remove_member(|owner, _| owner == id, "leaves"),
            NodeCall::RemoveMember(id) => {
                state.remove_member(|_, member| member.id == id, "is removed from")
            }
            NodeCall::ApplyConfig(_) => state
                .history
                .push(format!("{} takes a config", node.node.name)),
            NodeCall::Drain { name, .. } => state.history.push(format!("{name} is drained")),
            NodeCall::DeleteNode { name, uid } => {
                if state
                    .objects
                    .get(&name)
                    .is_some_and(|owner| owner.as_str() == uid)
                {
                    state.objects.remove(&name);
                    state.history.push(format!("{name} is deleted"));
                }
            }
            NodeCall::TryConfig(_) => state.configs_tried += 1,
            NodeCall::GrantAccess | NodeCall::Mark { .. } | NodeCall::Uncordon { .. } => {}
            NodeCall::ApplyManifests { .. } => return Ok(Answer::Manifests(BTreeMap::new(), None)),
            NodeCall::Upgrade { .. } | NodeCall::Reboot | NodeCall::Reset => {
                return Ok(Answer::Refused {
                    why: "these nodes cannot reboot".into(),
                    is_invalid: true,
                });
            }
        }
        Ok(Answer::Done)
    }
}
