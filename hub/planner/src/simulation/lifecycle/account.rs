//! Two Auto Scaling groups, their machines and their etcd. Unlike the real etcd, this one lets its quorum be thrown away.

use fastrand::Rng;
use postern_cloud::{Group, Stage};

pub const POOLS: [&str; 2] = ["control", "workers"];

#[derive(Default)]
pub struct Account {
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
    /// AWS or an admin wants it gone.
    pub is_condemned: bool,
    pub is_cut_off: bool,
    pub is_rebooting: bool,
    pub boots: u32,
    pub has_config: bool,
    pub is_starting_etcd: bool,
    pub has_etcd_data: bool,
    pub has_left_etcd: bool,
    pub has_node: bool,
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
        if count < self.desired[pool] {
            let is_free = |address: &u8| {
                self.machines
                    .iter()
                    .all(|it| it.stage.is_none() || it.address != *address)
            };
            let address = (1..).find(is_free).unwrap();
            self.machines.push(Machine {
                pool,
                address,
                stage: Some(Stage::AtLaunchHook),
                ..Machine::default()
            });
        } else if count > self.desired[pool] && pool != 0 {
            let index = self.in_group(pool).nth(random.usize(..count)).unwrap();
            self.condemn(index);
        }
    }

    fn run(&mut self, index: usize) -> Result<(), &'static str> {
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

    pub fn condemn(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        (machine.is_condemned, machine.stage) =
            (true, machine.stage.and(Some(Stage::AtTerminateHook)));
    }

    pub fn terminate(&mut self, index: usize) {
        (
            self.machines[index].is_condemned,
            self.machines[index].stage,
        ) = (true, None);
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
