//! Two scaling groups, their machines and their etcd. Unlike the real etcd, this one lets its quorum be thrown away.

use fastrand::Rng;
use postern_cloud::{Group, Provider, Stage};

pub const POOLS: [&str; 2] = ["control", "workers"];

#[derive(Default)]
pub struct Account {
    pub provider: Provider,
    /// Off AWS, the fewest and the most instances that each pool's owner allows.
    pub limits: [(usize, usize); 2],
    /// On GCP, how many control planes have gone and will not be made anew unless the hub asks.
    pub vacant: usize,
    /// For each of the pools.
    pub desired: [usize; 2],
    /// An instance's id is its index.
    pub machines: Vec<Machine>,
    pub members: Vec<Membership>,
    /// How often a machine has stopped by itself.
    pub upsets: usize,
}

#[derive(Debug, Default)]
pub struct Machine {
    pub pool: usize,
    /// The last byte. It is free again once the machine is terminated.
    pub address: u8,
    /// Unset once it is terminated.
    pub stage: Option<Stage>,
    /// The cloud or an admin wants it gone.
    pub is_condemned: bool,
    pub is_cut_off: bool,
    pub is_rebooting: bool,
    pub boots: u32,
    pub has_config: bool,
    pub is_starting_etcd: bool,
    pub has_etcd_data: bool,
    pub has_left_etcd: bool,
    pub has_node: bool,
    /// It began to leave before the hub could ask Kubernetes anything.
    pub left_early: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Membership {
    pub machine: usize,
    pub is_learner: bool,
}

impl Machine {
    pub fn runs(&self) -> bool {
        self.stage.is_some() && !self.is_rebooting
    }

    pub fn answers(&self) -> bool {
        self.runs() && !self.is_cut_off
    }

    pub fn counts(&self) -> bool {
        self.stage.is_some_and(|stage| !stage.is_terminating())
    }
}

impl Account {
    /// Each group and each machine may take one step of its own.
    pub fn advance(&mut self, random: &mut Rng, pace: f32) -> Result<(), &'static str> {
        for pool in 0..POOLS.len() {
            if random.f32() < pace {
                self.scale(pool, random);
            }
        }
        (0..self.machines.len())
            .filter(|_| random.f32() < pace)
            .try_for_each(|index| self.run(index))
    }

    fn scale(&mut self, pool: usize, random: &mut Rng) {
        let count = self.in_group(pool).count();
        let vacant = if pool == 0 { self.vacant } else { 0 };
        if count + vacant < self.desired[pool] {
            let is_free = |address: &u8| {
                self.machines
                    .iter()
                    .all(|it| it.stage.is_none() || it.address != *address)
            };
            let address = (1..).find(is_free).unwrap();
            self.machines.push(Machine {
                pool,
                address,
                stage: Some(if self.provider == Provider::Aws {
                    Stage::AtLaunchHook
                } else {
                    Stage::InService
                }),
                ..Machine::default()
            });
        } else if count > self.desired[pool] && pool != 0 {
            let index = self.in_group(pool).nth(random.usize(..count)).unwrap();
            self.begin_to_delete(index);
        }
    }

    fn run(&mut self, index: usize) -> Result<(), &'static str> {
        // With no hook, it waits for nobody.
        if self.machines[index].stage == Some(Stage::Terminating) {
            self.terminate(index);
            self.upsets += 1;
        }
        let (has_quorum, has_learner) = (
            self.has_quorum(),
            self.members.iter().any(|member| member.is_learner),
        );
        let has_cluster = self
            .machines
            .iter()
            .any(|machine| machine.stage.is_some() && machine.has_etcd_data);
        let machine = &mut self.machines[index];
        if !machine.runs() || !machine.has_config {
            machine.is_rebooting = false;
        } else if std::mem::take(&mut machine.is_starting_etcd) {
            (!has_cluster)
                .then_some(())
                .ok_or("it bootstrapped twice")?;
            machine.has_etcd_data = true;
            self.members = vec![Membership {
                machine: index,
                is_learner: false,
            }];
            self.machines
                .iter_mut()
                .for_each(|machine| machine.has_node = false);
        } else if has_quorum {
            machine.has_node |= machine.counts() && !machine.has_left_etcd;
            if let Some(member) = self
                .members
                .iter_mut()
                .find(|member| member.machine == index)
            {
                member.is_learner = false;
            } else if machine.pool == 0
                && !machine.has_etcd_data
                && !machine.has_left_etcd
                && !has_learner
            {
                machine.has_etcd_data = true;
                self.members.push(Membership {
                    machine: index,
                    is_learner: true,
                });
            }
        }
        Ok(())
    }

    /// Has the group replace a machine, as far as its cloud does that.
    pub fn condemn(&mut self, index: usize) {
        if self.provider == Provider::Azure {
            self.note_loss(index);
        }
        self.begin_to_delete(index);
    }

    pub fn begin_to_delete(&mut self, index: usize) {
        let stage = if self.provider == Provider::Aws {
            Stage::AtTerminateHook
        } else {
            Stage::Terminating
        };
        let machine = &mut self.machines[index];
        (machine.is_condemned, machine.stage) = (true, machine.stage.and(Some(stage)));
    }

    pub fn terminate(&mut self, index: usize) {
        self.note_loss(index);
        (
            self.machines[index].is_condemned,
            self.machines[index].stage,
        ) = (true, None);
    }

    fn note_loss(&mut self, index: usize) {
        let machine = &self.machines[index];
        match self.provider {
            _ if !machine.counts() => {}
            Provider::Azure => {
                self.desired[machine.pool] = self.desired[machine.pool].saturating_sub(1)
            }
            Provider::Gcp if machine.pool == 0 => self.vacant += 1,
            _ => {}
        }
    }

    /// Off AWS, a machine takes the name of an earlier one.
    pub fn name_of(&self, index: usize) -> String {
        let Machine { pool, address, .. } = self.machines[index];
        match self.provider {
            Provider::Aws => index.to_string(),
            _ => format!("{pool}-{address}"),
        }
    }

    pub fn in_group(&self, pool: usize) -> impl Iterator<Item = usize> {
        (0..self.machines.len())
            .filter(move |it| self.machines[*it].pool == pool && self.machines[*it].counts())
    }

    pub fn membership(&self, index: usize) -> Option<Membership> {
        self.members
            .iter()
            .copied()
            .find(|member| member.machine == index)
    }

    pub fn has_quorum(&self) -> bool {
        self.has_majority(|index| self.machines[index].runs())
    }

    pub fn has_majority(&self, is_up: impl Fn(usize) -> bool) -> bool {
        let voters = || self.members.iter().filter(|member| !member.is_learner);
        2 * voters().filter(|member| is_up(member.machine)).count() > voters().count()
    }

    /// It leaves out the `unseen` newest instances.
    pub fn list(&self, unseen: usize) -> Vec<Group> {
        let seen = &self.machines[..self.machines.len().saturating_sub(unseen)];
        let group = |pool: usize| {
            let own = seen
                .iter()
                .enumerate()
                .filter(|(_, machine)| machine.pool == pool);
            let instances = own
                .filter_map(|(index, machine)| Some((index.to_string().into(), machine.stage?)))
                .collect();
            if self.provider != Provider::Aws {
                let (min, max) = self.limits[pool];
                let group = Group::within_limits(
                    POOLS[pool].into(),
                    self.desired[pool],
                    Some(min),
                    Some(max),
                );
                return Group {
                    instances,
                    is_stalled: group.is_stalled || (pool == 0 && self.vacant > 0),
                    shrinks_on_loss: self.provider == Provider::Azure,
                    ..group
                };
            }
            Group {
                name: POOLS[pool].into(),
                min: 1,
                desired: self.desired[pool],
                instances,
                // The hub alone shrinks the control planes.
                is_protected: pool == 0,
                ..Group::default()
            }
        };
        (0..POOLS.len()).map(group).collect()
    }
}
