//! Changes to a running cluster of three control planes and five workers.

use super::*;

pub const PATCH: (&str, &str) = ("patches: []", "patches: [{machine: {sysctls: {a: b}}}]");
pub const TALOS: (&str, &str) = ("v1.12.6", "v1.13.1");
const KUBERNETES: (&str, &str) = ("v1.33.2", "v1.34.3");

impl Simulation {
    pub fn running(seed: u64) -> Self {
        let mut simulation = Self::new(seed);
        simulation.progress.formation = Formation::Formed;
        simulation.frailty = 0.05;
        (0..3).for_each(|_| simulation.add("control").etcd = Some(1));
        (0..5).for_each(|_| _ = simulation.add("workers"));
        simulation
            .machines
            .iter_mut()
            .for_each(|machine| machine.record.progress.was_healthy = true);
        simulation
    }

    pub fn apply(&mut self, changes: &[(&str, &str)]) {
        self.cluster = record(
            &changes
                .iter()
                .fold(FILE.to_owned(), |file, (from, to)| file.replace(from, to)),
        );
        (self.progress.stop, self.progress.resumed_at) = (None, self.now);
    }

    /// Runs until the rollout has ended or stopped, and checks at every moment what must always hold.
    fn roll(&mut self) {
        for round in 0..3000 {
            self.frailty = if round < 300 { self.frailty } else { 0.0 };
            self.pass(|simulation| {
                let (control_planes, workers) = simulation.machines.split_at(3);
                let down = |machines: &[Machine]| {
                    machines
                        .iter()
                        .filter(|machine| !simulation.is_well(machine))
                        .count()
                };
                assert!(down(control_planes) <= 1 && down(workers) <= 2);
                let oldest = control_planes
                    .iter()
                    .map(|machine| machine.runs.kubernetes.minor)
                    .min()
                    .unwrap();
                assert!(
                    simulation
                        .machines
                        .iter()
                        .all(|machine| machine.runs.kubelet.minor <= oldest)
                );
            });
            if self.progress.stop.is_some()
                || crate::rollout::plan(&self.observe(&mut |_| {})).unfinished == 0
            {
                return;
            }
        }
        panic!("the rollout never ends");
    }

    pub fn changed(&self) -> Vec<usize> {
        let mut order: Vec<usize> = self.journal.iter().map(|(index, ..)| *index).collect();
        order.dedup();
        order
    }
}

#[test]
fn any_mix_of_changes_reaches_every_node_in_order_through_the_hubs_deaths() {
    for seed in 0..140 {
        let mut simulation = Simulation::running(seed);
        let mix = [PATCH, TALOS, KUBERNETES]
            .into_iter()
            .enumerate()
            .filter(|(bit, _)| (seed % 7 + 1) >> bit & 1 == 1);
        simulation.apply(&mix.map(|(_, change)| change).collect::<Vec<_>>());
        simulation.roll();

        assert_eq!(simulation.progress.stop, None, "seed {seed}");
        let goal = Goal::new(&simulation.cluster, []).unwrap();
        assert!(
            simulation
                .machines
                .iter()
                .all(|machine| machine.runs == goal.config_for(&machine.record)),
            "seed {seed}"
        );
        assert!(
            simulation
                .journal
                .iter()
                .map(|(index, kind, _)| (*kind, *index >= 3))
                .is_sorted(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_change_that_breaks_a_node_stops_there_and_its_undoing_starts_there() {
    for seed in 0..48 {
        let (mut simulation, victim) = (Simulation::running(seed), seed as usize % 8);
        let (name, sound) = (
            simulation.machines[victim].record.name.clone(),
            simulation.machines[victim].runs.clone(),
        );
        let broken = name.clone();
        simulation.breaks =
            Box::new(move |machine| machine.record.name == broken && machine.runs != sound);
        simulation.apply(&[[PATCH, TALOS][seed as usize / 8 % 2]]);
        simulation.roll();
        (0..100).for_each(|_| simulation.pass(|_| {}));

        assert_eq!(
            simulation.progress.stop.as_ref().map(|stop| &stop.node),
            Some(&name),
            "seed {seed}"
        );
        // The first worker goes alone, and then two at a time. Who shares a batch depends on when the hub died.
        let companions = usize::from(victim > 3);
        let reached = simulation.changed().into_iter().max().unwrap();
        assert!(
            (victim..=victim + companions).contains(&reached),
            "seed {seed}"
        );
        assert!(simulation.has_quorum());

        simulation.journal.clear();
        simulation.apply(&[]);
        simulation.roll();
        assert_eq!(
            (simulation.changed()[0], &simulation.progress.stop),
            (victim, &None),
            "seed {seed}"
        );
        assert!(
            simulation
                .machines
                .iter()
                .all(|machine| simulation.is_well(machine)),
            "seed {seed}"
        );
    }
}

#[test]
fn no_control_plane_changes_while_another_is_down_and_a_worker_that_is_away_holds_up_nobody() {
    let mut simulation = Simulation::running(1);
    simulation.machines[2].down_until = Timestamp(200);
    simulation.machines[4].is_connected = false;
    simulation.apply(&[PATCH]);
    (0..199).for_each(|_| simulation.pass(|_| {}));
    assert!(simulation.changed().is_empty());

    simulation.frailty = 0.0;
    (0..300).for_each(|_| simulation.pass(|_| {}));
    let mut changed = simulation.changed();
    // These two are one batch.
    changed[4..6].sort();
    assert_eq!(changed, [0, 1, 2, 3, 5, 6, 7]);
    simulation.machines[4].is_connected = true;
    simulation.roll();
    assert_eq!(simulation.changed().last(), Some(&4));
}

#[test]
fn a_patch_can_cure_a_node_that_an_upgrade_broke() {
    let mut simulation = Simulation::running(1);
    simulation.apply(&[TALOS, PATCH]);
    let cure = simulation.cluster.inputs_of("control", "");
    simulation.breaks = Box::new(move |machine| {
        machine.record.name == "control0"
            && machine.runs.talos.minor == 13
            && machine.runs.inputs != cure
    });
    simulation.apply(&[TALOS]);
    simulation.roll();
    assert!(simulation.progress.stop.is_some());

    simulation.apply(&[TALOS, PATCH]);
    simulation.roll();
    assert_eq!(simulation.progress.stop, None);
    assert!(
        simulation
            .machines
            .iter()
            .all(|machine| machine.runs.talos.minor == 13)
    );
}

#[test]
fn new_control_planes_whose_kubelets_gave_up_are_not_rebooted_together() {
    let mut world = Simulation::running(1).observe(&mut |_| {});
    for node in &mut world.nodes[1..3] {
        Arc::make_mut(&mut node.record).progress.was_healthy = false;
        let trouble = ServiceTrouble {
            service: "kubelet".into(),
            state: "Failed".into(),
            event: String::new(),
            masked_event: None,
        };
        node.seen.as_mut().unwrap().trouble = Some(trouble);
    }
    let reboots = |world: &World| {
        let steps = plan::next_steps(world).into_iter();
        steps
            .filter(|step| matches!(step.action, Action::Reboot { .. }))
            .map(|step| step.node.name.clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(reboots(&world), ["control1"]);
    Arc::make_mut(&mut world.nodes[1].record)
        .progress
        .rebooted_at
        .push(world.now);
    assert!(reboots(&world).is_empty());
    world.now += 120;
    assert_eq!(reboots(&world), ["control2"]);
}

#[test]
fn a_failure_from_before_an_upgrades_reboot_does_not_stop_the_rollout() {
    let mut simulation = Simulation::running(1);
    simulation.frailty = 0.0;
    simulation.apply(&[TALOS]);
    let is_rebooting = |node: &Node| {
        node.record
            .progress
            .change
            .as_ref()
            .is_some_and(|it| it.reboots == Some(true))
    };
    let well = simulation.observe(&mut |_| {});
    let mut worlds = (0..100).map(|_| {
        simulation.pass(|_| {});
        simulation.observe(&mut |_| {})
    });
    let mut world = worlds
        .find(|world| world.nodes.iter().any(is_rebooting))
        .unwrap();
    let index = world.nodes.iter().position(is_rebooting).unwrap();
    world.now += world.cluster.spec.rollout.settle + 1;

    let mut seen = well.nodes[index].seen.clone().unwrap();
    seen.trouble = Some(ServiceTrouble {
        service: "kubelet".into(),
        state: "Failed".into(),
        event: String::new(),
        masked_event: None,
    });
    let progress = world.nodes[index].record.progress.clone();
    (seen.boot_id, seen.talos) = (
        progress.change.unwrap().boot_id,
        progress.config.unwrap().talos.to_string(),
    );
    for has_rebooted in [false, true] {
        seen.boot_id += if has_rebooted { "-next" } else { "" };
        world.nodes[index].seen = Ok(seen.clone());
        assert_eq!(
            plan::next_steps(&world)
                .iter()
                .any(|step| matches!(step.action, Action::Stop { .. })),
            has_rebooted
        );
    }
}

#[test]
fn a_pod_that_stays_stops_the_rollout_with_its_node_uncordoned_until_drains_are_turned_off() {
    let mut simulation = Simulation::running(1);
    simulation.machines[3].has_a_pod_that_stays = true;
    simulation.apply(&[TALOS]);
    simulation.roll();
    (0..10).for_each(|_| simulation.pass(|_| {}));
    assert_eq!(simulation.progress.stop.as_ref().unwrap().node, "workers3");
    assert_eq!(simulation.changed(), [0, 1, 2]);
    assert!(!simulation.machines[3].is_cordoned);

    simulation.apply(&[TALOS]);
    (0..10).for_each(|_| simulation.pass(|_| {}));
    assert!(simulation.machines[3].is_cordoned);
    simulation.apply(&[TALOS, ("timeout: 10m", "timeout: 10m, drain: 0s")]);
    simulation.roll();
    assert_eq!(
        (simulation.changed().last(), &simulation.progress.stop),
        (Some(&7), &None)
    );
}

#[test]
fn a_node_that_a_user_cordoned_stays_cordoned() {
    let mut simulation = Simulation::running(1);
    simulation.machines[4].is_cordoned = true;
    simulation.apply(&[TALOS]);
    simulation.roll();
    let cordoned = simulation
        .machines
        .iter()
        .filter(|machine| machine.is_cordoned);
    assert_eq!(
        Vec::from_iter(cordoned.map(|machine| machine.record.name.as_str())),
        ["workers4"]
    );
}

#[test]
fn no_change_begins_before_its_backup_or_while_pods_cannot_be_seen() {
    let begins = |world: &World| {
        plan::next_steps(world)
            .iter()
            .any(|step| matches!(step.action, Action::Begin(_)))
    };
    for file in [TALOS, ("role: worker", "role: worker, labels: {a: b}")] {
        let mut simulation = Simulation::running(1);
        simulation.progress.manifests = Some(Default::default());
        simulation.apply(&[file]);
        let mut world = simulation.observe(&mut |_| {});
        assert!(begins(&world));

        world.progress.backup_due = Some(world.cluster.revision.clone());
        assert!(!begins(&world));

        world.progress.backup_due = None;
        world.kubernetes = None;
        world
            .nodes
            .iter_mut()
            .for_each(|node| node.in_kubernetes = None);
        assert!(!begins(&world));
    }
}

#[test]
fn the_undoing_of_a_failed_upgrade_is_not_stopped_while_it_waits_for_its_backup() {
    let mut simulation = Simulation::running(1);
    simulation.breaks = Box::new(|machine| machine.runs.talos.minor == 13);
    simulation.apply(&[TALOS]);
    simulation.roll();
    simulation.apply(&[]);
    let mut world = simulation.observe(&mut |_| {});
    world.progress.backup_due = Some(world.cluster.revision.clone());
    world.now += world.cluster.spec.rollout.settle + 1;
    let trouble = &mut world.nodes[0].seen.as_mut().unwrap().trouble;
    trouble.as_mut().unwrap().state = "Failed".into();

    let plan = crate::rollout::plan(&world);

    assert!(plan.steps.is_empty());
    assert!(plan.waits[0].ends_with("etcd must be backed up first"));
}

#[test]
fn add_ons_and_registries_follow_the_oldest_control_plane_as_instances_are_replaced() {
    let mut simulation = Simulation::running(1);
    simulation.frailty = 0.0;
    let step = |simulation: &mut Simulation, is_it: fn(&Action) -> bool| {
        let steps = (0..20).find_map(|_| {
            let steps = plan::next_steps(&simulation.observe(&mut |_| {}));
            simulation.pass(|_| {});
            steps.into_iter().find(|step| is_it(&step.action))
        });
        steps.map(|step| step.node.name.clone())
    };
    let applies: fn(&Action) -> bool = |action| matches!(action, Action::ApplyManifests { .. });
    simulation.machines[1].runs.talos = "v1.11.6".parse().unwrap();
    assert_eq!(step(&mut simulation, applies).as_deref(), Some("control1"));
    assert_eq!(step(&mut simulation, applies), None);

    simulation.machines[1].is_forgotten = true;
    simulation.add("control").etcd = Some(1);
    assert_eq!(step(&mut simulation, applies).as_deref(), Some("control0"));
}

#[test]
fn no_node_is_pointed_at_the_mirror_while_a_gateway_lacks_one() {
    let mut simulation = Simulation::running(1);
    let configs = simulation
        .machines
        .iter_mut()
        .flat_map(|it| &mut it.record.progress.config);
    configs.for_each(|config| config.has_mirror = false);
    let mut world = simulation.observe(&mut |_| {});
    assert_eq!(crate::rollout::plan(&world).steps.len(), 1);

    world.gateway_without_mirror = Some("old".into());
    let plan = crate::rollout::plan(&world);
    assert!(
        plan.steps.is_empty() && plan.waits[0].contains("gateway old has no mirror yet"),
        "{:?}",
        plan.waits
    );
}
