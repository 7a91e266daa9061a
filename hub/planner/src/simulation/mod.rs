//! The real plans and steps, run against model machines on a virtual clock, by a hub that may die at any point.

mod bootstrap;
mod flapping;
mod lifecycle;
mod rollout;

use std::sync::Arc;

use fastrand::Rng;
use postern_cluster::Role;
use postern_model::{
    AppliedConfig, ChangeKind, ClusterProgress, ClusterRecord, Formation, NodeRecord, NodeState,
    Timestamp,
};

use crate::{
    Action, Answer, Basis, Goal, KubeNode, Member, Node, NodeError, Observation, ServiceTrouble,
    Step, World, plan,
};

const FILE: &str = "{name: c, talos: v1.12.6, kubernetes: v1.33.2, installImage: 'r.example/i:v1.12.6',
    endpoint: 'https://10.0.0.1', network: {nodes: [10.0.0.0/16]}, rollout: {workers: 2, settle: 5s, timeout: 10m},
    patches: [], pools: [{name: control, role: controlplane}, {name: workers, role: worker}]}";

struct Simulation {
    random: Rng,
    now: Timestamp,
    hub_started_at: Timestamp,
    /// The chance that the hub dies at each point of a step.
    frailty: f32,
    cluster: Arc<ClusterRecord>,
    progress: ClusterProgress,
    machines: Vec<Machine>,
    clusters_started: u64,
    /// Each change that a machine has made, with its index.
    journal: Vec<(usize, ChangeKind, AppliedConfig)>,
    /// A machine whose config passes this is broken for as long as it has it.
    breaks: Box<dyn Fn(&Machine) -> bool>,
}

struct Machine {
    record: NodeRecord,
    is_forgotten: bool,
    is_destroyed: bool,
    is_connected: bool,
    boots: u32,
    down_until: Timestamp,
    runs: AppliedConfig,
    /// It has said yes to a bootstrap, and has no data yet.
    is_starting_etcd: bool,
    /// Which cluster the data on its disk is of.
    etcd: Option<u64>,
    is_cordoned: bool,
    /// Pods come back as soon as it is uncordoned.
    is_drained: bool,
    has_a_pod_that_stays: bool,
    flap: Option<Flap>,
}

/// Its kubelet crashes once in each `period` of seconds.
#[derive(Clone, Copy)]
struct Flap {
    period: i64,
    is_ever_seen_down: bool,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            now: Timestamp(0),
            hub_started_at: Timestamp(0),
            frailty: 0.2,
            cluster: record(FILE),
            progress: ClusterProgress::default(),
            machines: Vec::new(),
            clusters_started: 0,
            journal: Vec::new(),
            breaks: Box::new(|_| false),
        }
    }

    fn add(&mut self, pool: &str) -> &mut Machine {
        let mut record = NodeRecord::new(
            &self.cluster.name,
            self.cluster.spec.pool(pool).unwrap(),
            self.now,
        );
        record.name = format!("{pool}{}", self.machines.len());
        let runs = Goal::new(&self.cluster, []).unwrap().config_for(&record);
        (record.id, record.state, record.progress.config) = (
            record.name.clone().into(),
            NodeState::Configured,
            Some(runs.clone()),
        );
        self.machines.push_mut(Machine {
            record,
            is_forgotten: false,
            is_destroyed: false,
            is_connected: true,
            boots: 0,
            down_until: Timestamp(0),
            runs,
            is_starting_etcd: false,
            etcd: None,
            is_cordoned: false,
            is_drained: false,
            has_a_pod_that_stays: false,
            flap: None,
        })
    }

    /// One pass of the hub. `meanwhile` runs wherever the world could move on: between any two questions or calls.
    fn pass(&mut self, mut meanwhile: impl FnMut(&mut Self)) {
        self.now += 1;
        let world = self.observe(&mut meanwhile);
        let basis = Basis::of(&world);
        for step in plan::next_steps(&world) {
            let index = self
                .machines
                .iter()
                .position(|machine| machine.record.id == step.node.id)
                .unwrap();
            meanwhile(self);
            if self.hub_dies() {
                return;
            }
            let machine = &mut self.machines[index];
            if machine.is_forgotten
                || step.is_stale(
                    &basis,
                    &self.cluster.revision,
                    &self.progress,
                    &machine.record,
                )
            {
                continue;
            }
            step.before(&mut self.progress, &mut machine.record);
            if !step.has_call() {
                continue;
            }
            meanwhile(self);
            if self.hub_dies() {
                return;
            }
            let mut answer = self.call(index, &step);
            if self.random.f32() < self.frailty {
                answer = Answer::Lost("the relay broke".into());
            }
            meanwhile(self);
            if self.hub_dies() {
                return;
            }
            step.after(
                &basis,
                &self.cluster.revision,
                answer,
                &mut self.progress,
                &mut self.machines[index].record.progress,
            );
        }
    }

    fn hub_dies(&mut self) -> bool {
        let dies = self.random.f32() < self.frailty;
        self.hub_started_at = if dies { self.now } else { self.hub_started_at };
        dies
    }

    fn observe(&mut self, meanwhile: &mut impl FnMut(&mut Self)) -> World {
        let known: Vec<usize> = (0..self.machines.len())
            .filter(|index| !self.machines[*index].is_forgotten)
            .collect();
        let mut nodes = Vec::new();
        for index in known {
            meanwhile(self);
            nodes.push(self.view(index));
        }
        let members = self
            .machines
            .iter()
            .enumerate()
            .filter(|(_, machine)| machine.etcd.is_some());
        let member = |(id, machine): (usize, &Machine)| Member {
            id: id as u64,
            name: machine.record.name.clone(),
            address: String::new(),
            is_learner: false,
            is_healthy: self.is_well(machine),
        };
        let serves = |node: &&Node| node.seen.as_ref().is_ok_and(|seen| seen.api_server.is_ok());
        let kubernetes = nodes.iter().find(serves).map(|node| node.record.id.clone());
        World {
            gateway_without_mirror: None,
            now: self.now,
            watched_since: self.hub_started_at,
            cluster: self.cluster.clone(),
            progress: self.progress.clone(),
            nodes,
            etcd: if self.has_quorum() {
                Ok(members.map(member).collect())
            } else {
                Err(NodeError::Failed("no leader".into()))
            },
            cloud: Arc::default(),
            gone: Vec::new(),
            kubernetes,
        }
    }

    fn view(&self, index: usize) -> Node {
        let machine = &self.machines[index];
        let (is_well, is_member) = (self.is_well(machine), machine.etcd.is_some());
        let trouble = |state: &str| ServiceTrouble {
            service: "etcd".into(),
            state: state.into(),
            event: String::new(),
            masked_event: None,
        };
        let waits =
            (machine.record.role == Role::ControlPlane && !is_member).then(|| trouble("Preparing"));
        let is_between_runs = machine
            .flap
            .is_some_and(|flap| flap.is_ever_seen_down && self.now.0 % flap.period == 0);
        let serves = is_well && is_member && self.has_quorum();
        let seen = Observation {
            boot_id: machine.boots.to_string(),
            talos: machine.runs.talos.to_string(),
            health_changes: machine
                .flap
                .map_or(0, |flap| self.now.0 / flap.period)
                .to_string(),
            trouble: if is_well && !is_between_runs {
                waits
            } else {
                Some(trouble("Waiting"))
            },
            etcd_runs: is_well && is_member,
            has_etcd_data: Some(is_member),
            member_id: serves.then_some(index as u64),
            api_server: serves
                .then(|| format!("kube-apiserver:{}", machine.runs.kubernetes))
                .ok_or(NodeError::Failed("it is down".into())),
            failing_controller: None,
        };
        let (name, kubelet) = (
            machine.record.name.clone(),
            machine.runs.kubelet.to_string(),
        );
        Node {
            record: machine.record.clone().into(),
            agent_status: None,
            is_busy: false,
            is_remembered: false,
            is_connected: machine.is_connected,
            seen: if self.answers(machine) {
                Ok(seen)
            } else {
                Err(NodeError::Failed("it does not answer".into()))
            },
            in_kubernetes: Some(KubeNode {
                name,
                uid: String::new(),
                ready: is_well,
                message: String::new(),
                kubelet,
                is_cordoned: machine.is_cordoned,
            }),
            has_way_out: true,
            denied: Vec::new(),
            fetched: None,
            boot_id: None,
        }
    }

    fn call(&mut self, index: usize, step: &Step) -> Answer {
        if !self.answers(&self.machines[index]) {
            return Answer::Lost("it does not answer".into());
        }
        let is_broken = (self.breaks)(&self.machines[index]);
        let machine = &mut self.machines[index];
        match step.action {
            Action::Bootstrap { .. } if self.random.f32() < self.frailty => Answer::Refused {
                why: "too early".into(),
                is_invalid: true,
            },
            Action::Bootstrap { .. } => {
                machine.is_starting_etcd = machine.etcd.is_none();
                Answer::Done
            }
            Action::Begin(_) | Action::Repeat | Action::Proceed { .. } => self.change(index),
            Action::DrainForChange { .. } => {
                machine.is_cordoned = true;
                machine.is_drained |=
                    self.random.bool() && !machine.has_a_pod_that_stays && !is_broken;
                if machine.is_drained {
                    Answer::Done
                } else {
                    Answer::Lost("a pod is still there".into())
                }
            }
            Action::Uncordon { .. } => {
                (machine.is_cordoned, machine.is_drained) = (false, false);
                Answer::Done
            }
            Action::ApplyManifests { .. } => Answer::Manifests(Default::default(), None),
            _ => Answer::Done,
        }
    }

    fn change(&mut self, index: usize) -> Answer {
        let is_broken = (self.breaks)(&self.machines[index]);
        let drains = self.cluster.spec.rollout.drain > 0;
        let machine = &mut self.machines[index];
        let progress = machine.record.progress.clone();
        let (change, config) = (progress.change.unwrap(), progress.config.unwrap());
        if change.kind == ChangeKind::Config && config == machine.runs {
            return Answer::Done;
        }
        let reboots = change.kind == ChangeKind::Upgrade || self.random.bool();
        if reboots && drains && change.awaits_a_drain() {
            return Answer::NeedsDrain;
        }
        machine.runs = config.clone();
        self.journal.push((index, change.kind, config));
        if !reboots {
            return Answer::Done;
        }
        assert!(
            machine.is_drained || is_broken || !drains,
            "{} reboots with its pods",
            machine.record.name
        );
        (machine.boots, machine.down_until) =
            (machine.boots + 1, self.now + self.random.i64(1..20));
        Answer::Reboots
    }

    fn answers(&self, machine: &Machine) -> bool {
        machine.is_connected && !machine.is_destroyed && self.now >= machine.down_until
    }

    fn is_well(&self, machine: &Machine) -> bool {
        !machine.is_destroyed && self.now >= machine.down_until && !(self.breaks)(machine)
    }

    fn has_quorum(&self) -> bool {
        let members = self
            .machines
            .iter()
            .filter(|machine| machine.etcd.is_some());
        2 * members
            .clone()
            .filter(|machine| self.is_well(machine))
            .count()
            > members.count()
    }
}

fn record(file: &str) -> Arc<ClusterRecord> {
    ClusterRecord::new(
        postern_cluster::read(file).unwrap(),
        file.into(),
        Timestamp(0),
    )
    .into()
}
