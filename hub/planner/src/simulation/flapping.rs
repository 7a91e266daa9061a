//! Nodes whose kubelet crashes over and over, and passes its check between two crashes.

use super::rollout::PATCH;
use super::*;

/// Some are never seen to be down, since they are back before the hub asks again.
fn flapping(seed: u64) -> Option<Flap> {
    Some(Flap {
        period: 2 + seed as i64 % 3,
        is_ever_seen_down: seed.is_multiple_of(2),
    })
}

#[test]
fn a_new_node_is_healthy_only_once_it_has_stopped_flapping() {
    for seed in 0..60 {
        let mut simulation = Simulation::running(seed);
        simulation.add("workers").flap = flapping(seed);
        let was_healthy =
            |simulation: &Simulation| simulation.machines[8].record.progress.was_healthy;
        (0..100).for_each(|_| simulation.pass(|_| {}));
        assert!(!was_healthy(&simulation), "seed {seed}");

        simulation.machines[8].flap = None;
        (0..40).for_each(|_| simulation.pass(|_| {}));
        assert!(was_healthy(&simulation), "seed {seed}");
    }
}

#[test]
fn a_new_worker_is_not_healthy_until_kubernetes_knows_it() {
    let mut simulation = Simulation::running(1);
    simulation.frailty = 0.0;
    simulation.add("workers");
    simulation.pass(|_| {});
    simulation.now += 60;
    let mut world = simulation.observe(&mut |_| {});
    let marks_it = |world: &World| {
        plan::next_steps(world)
            .iter()
            .any(|it| it.action == Action::NoteHealthy)
    };
    assert!(marks_it(&world));
    world.nodes[8].in_kubernetes = None;
    assert!(!marks_it(&world));
}

#[test]
fn a_change_to_a_flapping_node_proves_nothing_for_its_pool() {
    let (mut stopped, mut ended_unwell) = (0, 0);
    for seed in 0..36 {
        let mut simulation = Simulation::running(seed);
        simulation.machines[3..]
            .iter_mut()
            .for_each(|machine| machine.flap = flapping(seed));
        simulation.apply(&[PATCH]);
        for round in 0..1000 {
            // A hub that keeps dying never waits out a time-out.
            if round == 200 {
                simulation.frailty = 0.0;
            }
            simulation.pass(|_| {});
            let workers = simulation.machines[3..]
                .iter()
                .map(|machine| &machine.record.progress);
            assert!(
                workers.filter(|it| it.change.is_some()).count() <= 1,
                "seed {seed}"
            );
            if simulation.progress.stop.is_some() {
                break;
            }
        }
        for index in simulation.changed().into_iter().filter(|index| *index >= 3) {
            let progress = &simulation.machines[index].record.progress;
            assert!(
                progress.change.is_some() || progress.took_change_unwell,
                "seed {seed}"
            );
            ended_unwell += usize::from(progress.took_change_unwell);
        }
        stopped += usize::from(simulation.progress.stop.is_some());
    }
    assert!(
        stopped > 5 && ended_unwell > 5,
        "{stopped} stopped, and {ended_unwell} ended unwell"
    );
}

#[test]
fn the_boot_in_which_a_staged_upgrade_installs_is_not_taken_for_its_failure() {
    let mut simulation = Simulation::running(1);
    simulation.frailty = 0.0;
    simulation.apply(&[super::rollout::TALOS]);
    let is_upgrading = |machine: &Machine| {
        machine
            .record
            .progress
            .change
            .as_ref()
            .is_some_and(|it| it.reboots.is_some())
    };
    let mut world = simulation.observe(&mut |_| {});
    let before = world.nodes[0].seen.clone().unwrap();
    while !simulation.machines.iter().any(is_upgrading) {
        simulation.pass(|_| {});
    }
    let index = simulation.machines.iter().position(is_upgrading).unwrap();
    let mut stops = |state: &str| {
        world = simulation.observe(&mut |_| {});
        let trouble = ServiceTrouble {
            service: "etcd".into(),
            state: state.into(),
            event: String::new(),
            masked_event: None,
        };
        world.nodes[index].seen = Ok(Observation {
            boot_id: "later".into(),
            trouble: Some(trouble),
            ..before.clone()
        });
        plan::next_steps(&world)
            .iter()
            .any(|it| matches!(it.action, Action::Stop { .. }))
    };
    assert!(!stops(ServiceTrouble::NOT_STARTED));
    assert!(stops("Preparing"));
}
