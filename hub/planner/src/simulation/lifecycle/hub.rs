//! The real plans and steps between a model store and a model account. Each rule is checked where a step takes effect.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use fastrand::Rng;
use postern_cloud::{HookVerdict, Provider, Stage};
use postern_model::{
    ClusterProgress, ClusterRecord, Formation, InstanceRecord, NodeRecord, NodeState, Timestamp,
};

use super::account::{Account, Membership, POOLS};
use crate::{
    Action, Answer, Basis, CloudState, Goal, HookReply, KubeNode, Member, Node, NodeError,
    Observation, ServiceTrouble, Step, World, due_refills, finished_refills, hook_replies, plan,
};

/// The rule that was broken.
pub type Outcome = Result<(), &'static str>;

pub struct Hub {
    pub random: Rng,
    /// The chance of each fault: a restart, a slow or lost reply, a listing that is stale, short or throttled.
    pub frailty: f32,
    /// Spoils what the plans are given, to break the reconciler.
    pub flaw: fn(&mut World),
    pub account: Account,
    pub progress: ClusterProgress,
    /// By machine.
    pub records: BTreeMap<usize, NodeRecord>,
    /// How many control planes have ever enrolled.
    enrolled: usize,
    cluster: Arc<ClusterRecord>,
    pub now: Timestamp,
    started_at: Timestamp,
    cloud: Arc<CloudState>,
    /// The calls under way, each with the account's count of upsets when it was planned.
    calls: Vec<(Step, usize)>,
}

impl Hub {
    pub fn new(seed: u64, cluster: Arc<ClusterRecord>, flaw: fn(&mut World)) -> Self {
        Self {
            random: Rng::with_seed(seed),
            frailty: 0.0,
            flaw,
            account: Account {
                provider: cluster.spec.provider(),
                limits: [(3, 3), (1, 9)],
                desired: [3, 1],
                ..Account::default()
            },
            progress: ClusterProgress::default(),
            records: BTreeMap::new(),
            enrolled: 0,
            cluster,
            now: Timestamp(0),
            started_at: Timestamp(0),
            cloud: Arc::default(),
            calls: Vec::new(),
        }
    }

    /// Returns whether it found anything to do.
    pub fn pass(&mut self) -> Result<bool, &'static str> {
        self.now += 10;
        self.serve_agents()?;
        self.look_at_cloud();
        let mut world = self.load_world();
        let has_work = plan::has_work(&world);
        if has_work || self.now.0 % 60 == 0 {
            self.observe(&mut world);
            let basis = Basis::of(&world);
            (self.flaw)(&mut world);
            for step in plan::next_steps(&world) {
                self.prepare(step, &basis)?;
            }
        }
        let replies = hook_replies(&world);
        for reply in &replies {
            self.answer_hook(reply)?;
        }

        let refills = self.refill(&world);
        let restarts = self.random.f32() < self.frailty / 2.0;
        for (step, upsets) in std::mem::take(&mut self.calls) {
            if self.fails() {
                self.calls.push((step, upsets));
                continue;
            }
            let answer = self.call(&step, upsets == self.account.upsets)?;
            let answer = if self.fails() {
                Answer::Lost("the relay broke".into())
            } else {
                answer
            };
            if !restarts
                && let Some(NodeRecord { progress: node, .. }) =
                    self.records.get_mut(&index(&step.node))
            {
                step.after(
                    &Basis::of(&world),
                    &self.cluster.revision,
                    answer,
                    &mut self.progress,
                    node,
                );
            }
        }
        if restarts {
            (self.started_at, self.cloud, self.calls) = (self.now, Arc::default(), Vec::new());
        }
        Ok(has_work || refills || !replies.is_empty())
    }

    /// Returns whether any group is owed instances.
    fn refill(&mut self, world: &World) -> bool {
        let due = due_refills(world);
        for (group, size) in &due {
            let pool = POOLS
                .iter()
                .position(|name| *name == group.as_str())
                .unwrap();
            if !self.fails() {
                self.account.desired[pool] = self.account.desired[pool].max(*size);
                self.account.vacant *= pool;
            }
        }
        for group in finished_refills(world) {
            if self.progress.refills.get(group) == world.progress.refills.get(group) {
                self.progress.refills.remove(group);
            }
        }
        !due.is_empty() || !self.progress.refills.is_empty()
    }

    fn fails(&mut self) -> bool {
        self.random.f32() < self.frailty
    }

    /// An admin approves the first three control planes, and nobody any other.
    fn serve_agents(&mut self) -> Outcome {
        for (index, record) in &self.records {
            self.account.machines[*index].left_early |=
                record.progress.departure.is_some() && self.progress.formation != Formation::Formed;
        }
        for index in 0..self.account.machines.len() {
            let name = self.account.name_of(index);
            if !self.account.machines[index].answers() {
                continue;
            }
            let namesake = self
                .records
                .iter()
                .find(|(other, record)| **other != index && record.name == name);
            match namesake.map(|(other, record)| (*other, record.state)) {
                Some((other, NodeState::Gone)) => {
                    self.records.remove(&other);
                    // The namesake takes over a Node that the hub had no way to delete. Any other must be gone.
                    let earlier = &mut self.account.machines[other];
                    earlier.has_node &= !earlier.left_early;
                }
                Some(_) => continue,
                None => {}
            }
            let shares_a_member = self
                .account
                .members
                .iter()
                .any(|it| it.machine != index && self.account.name_of(it.machine) == name);
            let machine = &mut self.account.machines[index];
            let pool = POOLS[machine.pool];
            let record = self.records.entry(index).or_insert_with(|| {
                let mut record = NodeRecord::new(
                    &self.cluster.name,
                    self.cluster.spec.pool(pool).unwrap(),
                    self.now,
                );
                (record.id, record.name, record.progress.may_replace) =
                    (index.to_string().into(), name, true);
                self.enrolled += usize::from(machine.pool == 0);
                record.state = if machine.pool == 0 && self.enrolled > 3 {
                    NodeState::Pending
                } else {
                    NodeState::Approved
                };
                record.instance = Some(InstanceRecord {
                    provider: self.account.provider,
                    provider_id: None,
                    id: index.to_string().into(),
                    account: String::new(),
                    region: String::new(),
                    zone: String::new(),
                    group: pool.into(),
                    image: String::new(),
                    machine_type: None,
                    private_address: Ipv4Addr::new(10, 0, 0, machine.address),
                    launched_at: self.now,
                });
                record
            });
            let may_join = machine.pool != 0 || record.progress.may_join;
            if record.state == NodeState::Approved
                && may_join
                && record.progress.departure.is_none()
            {
                record.progress.config =
                    Some(Goal::new(&self.cluster, []).unwrap().config_for(record));
                (record.state, machine.has_config) = (NodeState::Configured, true);
                if shares_a_member && self.progress.formation.is_done() {
                    return Err("a namesake joined beside the old member");
                }
            }
        }
        Ok(())
    }

    fn look_at_cloud(&mut self) {
        if self.cloud.at != Timestamp(0) && self.fails() {
            return;
        }
        let mut cloud = CloudState {
            at: self.now,
            groups: Err(postern_cloud::Error::Unavailable("throttled".into())),
            ..(*self.cloud).clone()
        };
        if !self.fails() {
            let unseen = usize::from(self.fails());
            let groups = self.account.list(unseen);
            let instances = groups.iter().flat_map(|group| &group.instances);
            cloud.stages = instances
                .map(|(id, stage)| (id.clone(), (*stage, self.now)))
                .collect();
            cloud.groups = Ok(groups);
        }
        for index in 0..self.account.machines.len() {
            if self.account.machines[index].stage.is_none() && !self.fails() {
                cloud.terminated.insert(index.to_string().into());
            }
        }
        self.cloud = cloud.into();
    }

    fn load_world(&self) -> World {
        let (gone, present): (Vec<_>, Vec<_>) = self
            .records
            .values()
            .cloned()
            .map(Arc::new)
            .partition(|it| it.state == NodeState::Gone);
        let node = |record: Arc<NodeRecord>| Node {
            agent_status: None,
            is_remembered: false,
            is_busy: self.calls.iter().any(|(step, _)| step.node.id == record.id),
            is_connected: self.account.machines[index(&record)].answers(),
            seen: Err(NodeError::NotAsked),
            in_kubernetes: None,
            has_way_out: true,
            denied: Vec::new(),
            fetched: None,
            boot_id: None,
            record,
        };
        World {
            gateway_without_mirror: None,
            now: self.now,
            watched_since: self.started_at,
            cluster: self.cluster.clone(),
            progress: self.progress.clone(),
            nodes: present.into_iter().map(node).collect(),
            etcd: Err(NodeError::NotAsked),
            cloud: self.cloud.clone(),
            gone,
            kubernetes: None,
        }
    }

    fn observe(&self, world: &mut World) {
        let (account, has_quorum) = (&self.account, self.account.has_quorum());
        for node in world
            .nodes
            .iter_mut()
            .filter(|node| node.is_connected && node.record.state == NodeState::Configured)
        {
            let (index, member) = (index(&node.record), account.membership(index(&node.record)));
            let serves = has_quorum && member.is_some_and(|member| !member.is_learner);
            let is_well = if node.is_control_plane() {
                serves
            } else {
                account.machines[index].has_node
            };
            let trouble = || ServiceTrouble {
                service: String::new(),
                state: "Preparing".into(),
                event: String::new(),
                masked_event: None,
            };
            node.seen = Ok(Observation {
                boot_id: account.machines[index].boots.to_string(),
                talos: String::new(),
                trouble: (!is_well).then(trouble),
                health_changes: String::new(),
                etcd_runs: member.is_some(),
                has_etcd_data: node
                    .is_control_plane()
                    .then_some(account.machines[index].has_etcd_data),
                member_id: serves.then_some(index as u64),
                api_server: if serves {
                    Ok(String::new())
                } else {
                    Err(NodeError::NotAsked)
                },
                failing_controller: None,
            });
            if serves && (world.kubernetes.is_none() || node.stays()) {
                world.kubernetes = Some(node.record.id.clone());
            }
        }
        if world.kubernetes.is_none() {
            return;
        }
        let member = |&Membership {
                          machine,
                          is_learner,
                      }: &Membership| Member {
            id: machine as u64,
            name: if is_learner {
                String::new()
            } else {
                account.name_of(machine)
            },
            address: Ipv4Addr::new(10, 0, 0, account.machines[machine].address).to_string(),
            is_learner,
            is_healthy: account.machines[machine].runs(),
        };
        world.etcd = Ok(account.members.iter().map(member).collect());
        for node in &mut world.nodes {
            let machine = &account.machines[index(&node.record)];
            let (name, [uid, message, kubelet]) = (node.record.name.clone(), Default::default());
            node.in_kubernetes = machine.has_node.then(|| KubeNode {
                name,
                uid,
                ready: machine.runs(),
                message,
                kubelet,
                is_cordoned: false,
            });
        }
    }

    fn prepare(&mut self, step: Step, basis: &Basis) -> Outcome {
        let record = self.records.get_mut(&index(&step.node)).unwrap();
        if step.is_stale(basis, &self.cluster.revision, &self.progress, record) {
            return Ok(());
        }
        step.before(&mut self.progress, record);
        let is_going = record.progress.departure.is_some() || record.state == NodeState::Gone;
        if is_going && !self.account.machines[index(record)].is_condemned {
            return Err("it removed a live node");
        }
        let (machine, departure) = (
            &self.account.machines[index(record)],
            record.progress.departure.as_ref(),
        );
        let has_pods = machine.runs() && machine.has_node && basis.progress.formation.is_done();
        let could_drain = departure
            .is_some_and(|departure| !departure.is_drained && self.now < departure.deadline);
        if matches!(step.action, Action::Terminate { .. }) && has_pods && could_drain {
            return Err("it skipped a drain");
        }
        if step.has_call() {
            self.calls.push((step, self.account.upsets));
        }
        Ok(())
    }

    fn answer_hook(&mut self, reply: &HookReply) -> Outcome {
        let index: usize = reply.instance.parse().unwrap();
        if self.fails() || self.account.machines[index].stage != Some(reply.stage) {
            return Ok(());
        }
        let had_quorum = self.account.has_quorum() && self.progress.formation.is_done();
        match (reply.stage, reply.verdict) {
            (_, HookVerdict::Hold) => {}
            (Stage::AtLaunchHook, HookVerdict::Continue) => {
                self.account.machines[index].stage = Some(Stage::InService)
            }
            (Stage::AtLaunchHook, _) if !self.account.machines[index].is_condemned => {
                return Err("it abandoned a sound launch");
            }
            _ => self.account.terminate(index),
        }
        if had_quorum && !self.account.has_quorum() {
            Err("it lost the quorum")
        } else {
            Ok(())
        }
    }

    /// No plan can allow for a machine that stops between the look and the call: `is_as_seen` is false then.
    fn call(&mut self, step: &Step, is_as_seen: bool) -> Result<Answer, &'static str> {
        let (index, account) = (index(&step.node), &mut self.account);
        let (had_quorum, answers) = (account.has_quorum(), account.machines[index].answers());
        let machine = &mut account.machines[index];
        match step.action {
            Action::Terminate { shrinks } if machine.counts() => {
                let pool = machine.pool;
                let is_oversized = account.desired[pool] > account.limits[pool].1;
                let lowers = match account.provider {
                    Provider::Aws => shrinks,
                    Provider::Gcp => shrinks || is_oversized,
                    Provider::Azure => true,
                };
                account.desired[pool] = account.desired[pool].saturating_sub(lowers.into());
                account.begin_to_delete(index);
                if account.provider != Provider::Aws && self.random.bool() {
                    account.terminate(index);
                }
            }
            Action::Terminate { .. } => {}
            Action::Bootstrap { .. } if answers => {
                machine.is_starting_etcd = !machine.has_etcd_data
            }
            _ if !had_quorum => return Ok(Answer::Lost("no leader".into())),
            Action::Drain { .. } => {}
            Action::DeleteNode { .. } => machine.has_node = false,
            _ if !answers => return Ok(Answer::Lost("it does not answer".into())),
            Action::LeaveEtcd => {
                machine.has_left_etcd = true;
                account.members.retain(|member| member.machine != index);
            }
            Action::RemoveMember { id, .. } if !account.machines[id as usize].is_condemned => {
                return Err("it removed a live node");
            }
            Action::RemoveMember { id, .. } => account
                .members
                .retain(|member| member.machine != id as usize),
            Action::ApplyManifests { .. } => return Ok(Answer::Manifests(BTreeMap::new(), None)),
            Action::Sweep => {
                let gone = self
                    .records
                    .iter()
                    .filter(|(_, record)| record.state == NodeState::Gone);
                gone.for_each(|(index, _)| account.machines[*index].has_node = false);
            }
            Action::GrantAccess => {}
            _ => {
                return Ok(Answer::Refused {
                    why: "not now".into(),
                    is_invalid: false,
                });
            }
        }
        if had_quorum && is_as_seen && !account.has_quorum() {
            Err("it lost the quorum")
        } else {
            Ok(Answer::Done)
        }
    }
}

fn index(record: &NodeRecord) -> usize {
    record.id.parse().unwrap()
}
