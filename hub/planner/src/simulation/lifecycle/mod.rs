//! Groups that launch, scale and lose instances, under a hub that restarts and a cloud that is late or throttles.

mod account;
mod hub;

use std::sync::Arc;

use postern_cloud::{Provider, Stage};
use postern_model::{
    ClusterRecord, DepartureCause, Formation, NodeRecord, NodeState, Refill, Timestamp, Vacancy,
};

use self::hub::{Hub, Outcome};
use crate::World;
use crate::departure::SECONDS_A_VACANCY_LASTS;

const FILE: &str = "{name: c, talos: v1.12.6, kubernetes: v1.33.2, endpoint: 'https://10.0.0.1',
    network: {nodes: [10.0.0.0/16]}, CLOUD,
    pools: [{name: control, role: controlplane, GROUP: control, approval: replacements},
            {name: workers, role: worker, GROUP: workers, approval: auto}]}";

impl Hub {
    fn mishap(&mut self) {
        let alive = self
            .account
            .machines
            .iter()
            .enumerate()
            .filter(|(_, machine)| machine.stage.is_some());
        let Some(&index) = self
            .random
            .choice(&alive.map(|(index, _)| index).collect::<Vec<_>>())
        else {
            return;
        };
        let account = &mut self.account;
        let is_spared = |other: usize| {
            other != index
                && account.machines[other]
                    .stage
                    .is_some_and(|stage| stage != Stage::Terminating)
        };
        // Deaths that leave no majority are rare, since little can be checked after them.
        let may_die = account.membership(index).is_none()
            || account.has_majority(is_spared)
            || self.random.u8(..8) == 0;
        let machine = &mut account.machines[index];
        match self.random.u8(..16) {
            0..2 => machine.is_cut_off = true,
            2..4 => account
                .machines
                .iter_mut()
                .for_each(|machine| machine.is_cut_off = false),
            4..6 => {
                (
                    machine.is_rebooting,
                    machine.is_starting_etcd,
                    machine.boots,
                ) = (true, false, machine.boots + 1);
                account.upsets += 1;
            }
            6..8 if may_die => {
                account.terminate(index);
                account.upsets += 1;
            }
            // Where no hook waits for the hub, this is as good as a death.
            8 if may_die || account.provider == Provider::Aws => account.condemn(index),
            9 => account.desired[1] = self.random.usize(1..4),
            cause @ 10..13 => {
                let cause = if cause == 10 && machine.pool != 0 {
                    DepartureCause::Remove
                } else {
                    DepartureCause::Replace
                };
                let is_fit = |record: &&mut NodeRecord| {
                    record.state == NodeState::Configured && record.progress.departure.is_none()
                };
                if let Some(record) = self.records.get_mut(&index).filter(is_fit) {
                    (record.progress.removal, machine.is_condemned) =
                        (Some((cause, String::new())), true);
                }
            }
            _ => {}
        }
    }

    /// Every group is full and in service, and the hub, etcd and Kubernetes know of those machines and no others.
    fn is_settled(&self) -> bool {
        let account = &self.account;
        let is_right = |(index, machine): (usize, &account::Machine)| {
            let (is_alive, state) = (
                machine.stage.is_some(),
                self.records.get(&index).map(|record| record.state),
            );
            let is_member = account.membership(index).map(|member| !member.is_learner);
            machine
                .stage
                .is_none_or(|stage| stage == Stage::InService && !machine.is_condemned)
                && state.unwrap_or(NodeState::Gone)
                    == if is_alive {
                        NodeState::Configured
                    } else {
                        NodeState::Gone
                    }
                && is_member == (is_alive && machine.pool == 0).then_some(true)
                && machine.has_node == is_alive
        };
        account.machines.iter().enumerate().all(is_right)
            && [0, 1].map(|pool| account.in_group(pool).count()) == account.desired
    }

    /// Deaths have taken etcd's majority, so that only a backup helps.
    fn needs_restore(&self) -> bool {
        let account = &self.account;
        let has_cluster = self.progress.formation.is_done()
            || account
                .machines
                .iter()
                .any(|machine| machine.stage.is_some() && machine.has_etcd_data);
        has_cluster && !account.has_majority(|index| account.machines[index].stage.is_some())
    }

    fn describe(&self) -> String {
        let mut lines = vec![
            format!("{:?}", self.progress),
            format!("{:?}", self.account.members),
        ];
        for (index, machine) in self.account.machines.iter().enumerate() {
            let record = self
                .records
                .get(&index)
                .map(|it| (it.state, it.progress.may_join, &it.progress.departure));
            lines.push(format!("{index}: {machine:?} {record:?}"));
        }
        lines.join("\n")
    }

    /// A calm start of any length, a storm, and then as long as it takes.
    fn live(&mut self) -> Outcome {
        let (calm, pace) = (self.random.usize(..12), 0.3 + self.random.f32());
        for pass in 0..calm + 12 {
            self.frailty = if pass < calm { 0.0 } else { 0.2 };
            self.account.advance(&mut self.random, pace)?;
            (0..if pass < calm {
                0
            } else {
                self.random.usize(..3)
            })
                .for_each(|_| self.mishap());
            self.pass()?;
        }
        self.frailty = 0.0;
        self.account
            .machines
            .iter_mut()
            .for_each(|machine| machine.is_cut_off = false);
        for _ in 0..200 {
            self.account.advance(&mut self.random, 1.0)?;
            if (!self.pass()? && self.is_settled()) || self.needs_restore() {
                return Ok(());
            }
        }
        Err("it did not settle")
    }
}

fn cluster() -> Arc<ClusterRecord> {
    cluster_on(Provider::Aws)
}

fn cluster_on(provider: Provider) -> Arc<ClusterRecord> {
    let section = match provider {
        Provider::Aws => "aws: {account: '111122223333', region: eu-west-1}",
        Provider::Gcp => "gcp: {project: acme-prod, region: europe-west1}",
        Provider::Azure => {
            "azure: {subscription: 11111111-2222-3333-4444-555555555555, resourceGroup: prod, region: westeurope}"
        }
    };
    super::record(
        &FILE
            .replace("CLOUD", section)
            .replace("GROUP", provider.facts().group_key),
    )
}

#[test]
fn ten_thousand_stormy_runs_break_no_rule_and_settle_on_aws() {
    storm(Provider::Aws, 10_000);
}

#[test]
fn stormy_runs_break_no_rule_and_settle_on_gcp() {
    storm(Provider::Gcp, 4000);
}

#[test]
fn stormy_runs_break_no_rule_and_settle_on_azure() {
    storm(Provider::Azure, 4000);
}

fn storm(provider: Provider, runs: u64) {
    let (cluster, mut lost, mut replaced) = (cluster_on(provider), 0, 0);
    for seed in 0..runs {
        let mut hub = Hub::new(seed, cluster.clone(), |_| {});
        assert_eq!(hub.live(), Ok(()), "seed {seed}\n{}", hub.describe());
        lost += usize::from(hub.needs_restore());
        replaced += usize::from(
            hub.account
                .machines
                .iter()
                .any(|machine| machine.has_etcd_data && !machine.runs()),
        );
    }
    assert!(
        lost < runs as usize / 10 && replaced > runs as usize * 4 / 10,
        "{lost} runs lost etcd, and {replaced} a member of it"
    );
}

#[test]
fn a_broken_reconciler_is_caught() {
    let forgets_its_choice: fn(&mut World) = |world| {
        world.nodes.reverse();
        world
            .nodes
            .iter_mut()
            .flat_map(|node| &mut node.seen)
            .for_each(|seen| seen.has_etcd_data = Some(false));
        if matches!(&world.progress.formation, Formation::Chosen(choice) if choice.was_asked) {
            world.progress.formation = Formation::Unformed;
        }
    };
    let trusts_every_member: fn(&mut World) = |world| {
        world
            .etcd
            .iter_mut()
            .flatten()
            .for_each(|member| member.is_healthy = true)
    };
    let takes_silence_for_death: fn(&mut World) = |world| {
        let silent = world
            .nodes
            .iter()
            .filter(|node| !node.is_connected)
            .map(|node| node.record.id.clone());
        Arc::make_mut(&mut world.cloud).terminated.extend(silent);
    };
    let never_hears_of_deaths: fn(&mut World) =
        |world| Arc::make_mut(&mut world.cloud).terminated.clear();

    let cluster = cluster();
    for (flaw, rule) in [
        (forgets_its_choice, "it bootstrapped twice"),
        (trusts_every_member, "it lost the quorum"),
        (takes_silence_for_death, "it removed a live node"),
        (never_hears_of_deaths, "it did not settle"),
    ] {
        assert!(
            (0..2000).any(|seed| Hub::new(seed, cluster.clone(), flaw).live() == Err(rule)),
            "{rule}"
        );
    }
}

impl Hub {
    /// Runs for long, with an admin who approves everyone. Returns the sizes of the groups, and that of etcd.
    fn settle(&mut self) -> ([usize; 2], usize) {
        for _ in 0..200 {
            self.account.advance(&mut self.random, 1.0).unwrap();
            for record in self
                .records
                .values_mut()
                .filter(|it| it.state == NodeState::Pending)
            {
                record.state = NodeState::Approved;
            }
            self.pass().unwrap();
            assert!(
                self.records
                    .values()
                    .filter(|it| it.shown_state() == "leaving")
                    .count()
                    <= 1
            );
        }
        let sizes = [0, 1].map(|pool| self.account.in_group(pool).count());
        (sizes, self.account.members.len())
    }
}

#[test]
fn control_planes_go_from_five_to_three_one_at_a_time() {
    for (provider, seed) in Provider::ALL
        .into_iter()
        .flat_map(|provider| (0..30).map(move |seed| (provider, seed)))
    {
        let mut hub = Hub::new(seed, cluster_on(provider), |_| {});
        for size in [5, 3] {
            hub.account.limits[0] = (size, size);
            if provider == Provider::Aws {
                hub.account.desired[0] = size;
            }
            hub.account
                .machines
                .iter_mut()
                .for_each(|machine| machine.is_condemned = machine.pool == 0);
            assert_eq!(hub.settle(), ([size, 1], size), "{provider} {seed}");
            assert_eq!(hub.account.desired[0], size);
        }
    }
}

#[test]
fn a_pool_that_is_replaced_under_a_frail_hub_keeps_its_size_and_one_over_its_maximum_is_drained_down_to_that()
 {
    for (provider, seed) in [Provider::Gcp, Provider::Azure]
        .into_iter()
        .flat_map(|provider| (0..40).map(move |seed| (provider, seed)))
    {
        let mut hub = Hub::new(seed, cluster_on(provider), |_| {});
        hub.account.desired[1] = 4;
        hub.settle();
        let old: Vec<usize> = hub.account.in_group(1).collect();
        for index in &old {
            hub.account.machines[*index].is_condemned = true;
            hub.records.get_mut(index).unwrap().progress.removal =
                Some((DepartureCause::Replace, String::new()));
        }
        hub.frailty = 0.2;
        hub.settle();
        hub.frailty = 0.0;
        assert_eq!(hub.settle(), ([3, 4], 3), "{provider} {seed}");
        assert!(
            hub.account.machines.len() == 11
                && hub.account.in_group(1).all(|index| !old.contains(&index)),
            "{provider} {seed}"
        );

        hub.account.limits[1] = (1, 2);
        hub.account
            .machines
            .iter_mut()
            .for_each(|machine| machine.is_condemned |= machine.pool == 1);
        assert_eq!(hub.settle(), ([3, 2], 3), "{provider} {seed}");
    }
}

#[test]
fn a_set_is_refilled_only_to_a_maximum_that_was_lowered_meanwhile() {
    let mut hub = Hub::new(0, cluster_on(Provider::Azure), |_| {});
    hub.settle();
    hub.account.limits[1] = (1, 2);
    let owed = Refill {
        size: 4,
        after: Default::default(),
        since: hub.now,
    };
    hub.progress.refills.insert(account::POOLS[1].into(), owed);
    assert_eq!(hub.settle(), ([3, 2], 3));
    assert!(hub.account.machines.len() == 5 && hub.progress.refills.is_empty());
}

#[test]
fn an_approval_uses_up_its_own_vacancy_and_not_an_expired_one_of_the_same_name() {
    let mut hub = Hub::new(0, cluster_on(Provider::Gcp), |_| {});
    hub.settle();
    let [expired, open] =
        [Timestamp(hub.now.0 - 2 * SECONDS_A_VACANCY_LASTS), hub.now].map(|since| Vacancy {
            pool: "control".into(),
            node: "n".into(),
            since,
        });
    hub.progress.vacancies = vec![expired.clone(), open];
    (hub.account.limits[0], hub.account.desired[0]) = ((5, 5), 5);
    for _ in 0..50 {
        hub.account.advance(&mut hub.random, 1.0).unwrap();
        hub.pass().unwrap();
    }
    let pending = hub
        .records
        .values()
        .filter(|it| it.state == NodeState::Pending);
    assert_eq!(
        (pending.count(), hub.progress.vacancies),
        (1, vec![expired])
    );
}
