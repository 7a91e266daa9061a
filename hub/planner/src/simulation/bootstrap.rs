//! Control planes that arrive together, reboot, drop out and die while the cluster forms.

use std::collections::HashSet;

use super::*;

impl Simulation {
    /// What the machines do by themselves: one that was asked starts etcd, and the others join what runs.
    fn form(&mut self) {
        let index = self.random.usize(..self.machines.len());
        let running = self
            .machines
            .iter()
            .filter(|machine| !machine.is_destroyed)
            .find_map(|machine| machine.etcd);
        let machine = &mut self.machines[index];
        if std::mem::take(&mut machine.is_starting_etcd) {
            self.clusters_started += 1;
            machine.etcd = Some(self.clusters_started);
        } else if !machine.is_destroyed {
            machine.etcd = machine.etcd.or(running);
        }
    }

    fn mishap(&mut self) {
        let index = self.random.usize(..self.machines.len());
        let machine = &mut self.machines[index];
        match self.random.u8(..20) {
            0..6 => machine.is_connected = false,
            6..10 => machine.is_connected = true,
            10..12 => (machine.boots, machine.is_starting_etcd) = (machine.boots + 1, false),
            12 if !machine.is_destroyed => {
                (machine.is_destroyed, machine.is_starting_etcd) = (true, false);
                self.add("control");
            }
            // Only a machine that is gone is ever forgotten, and not at once.
            13..17 => machine.is_forgotten = machine.is_destroyed,
            _ => {}
        }
    }

    fn living_clusters(&self) -> HashSet<u64> {
        self.machines
            .iter()
            .filter(|machine| !machine.is_destroyed)
            .filter_map(|machine| machine.etcd)
            .collect()
    }
}

fn three_control_planes(seed: u64) -> Simulation {
    let mut simulation = Simulation::new(seed);
    (0..3).for_each(|_| _ = simulation.add("control"));
    simulation
}

#[test]
fn three_control_planes_never_make_two_clusters_and_make_one_once_the_faults_end() {
    let mut chosen_again = 0;
    for seed in 0..2000 {
        let mut simulation = three_control_planes(seed);
        let (pace, mut choices) = (simulation.random.f32(), HashSet::new());
        for _ in 0..40 {
            simulation.pass(|simulation| {
                if simulation.random.f32() < pace {
                    simulation.form();
                }
                simulation.mishap();
                assert!(simulation.living_clusters().len() <= 1, "seed {seed}");
            });
            if let Formation::Chosen(choice) = &simulation.progress.formation {
                choices.insert(choice.node_id.clone());
            }
        }
        chosen_again += usize::from(choices.len() > 1);

        // A cluster that was seen to run, and then lost every member, needs its backup and not a bootstrap.
        let is_lost =
            simulation.progress.formation.is_done() && simulation.living_clusters().is_empty();
        simulation.frailty = 0.0;
        for machine in &mut simulation.machines {
            (machine.is_connected, machine.is_forgotten) = (true, machine.is_destroyed);
        }
        (0..30).for_each(|_| simulation.pass(Simulation::form));
        assert_eq!(
            simulation.living_clusters().len(),
            usize::from(!is_lost),
            "seed {seed}"
        );
        assert_eq!(
            simulation.progress.formation,
            Formation::Formed,
            "seed {seed}"
        );
    }
    assert!(
        chosen_again > 100,
        "the chosen node must often die: {chosen_again}"
    );
}

#[test]
fn a_chosen_node_that_is_only_away_is_waited_for() {
    let mut simulation = three_control_planes(1);
    simulation.frailty = 0.0;
    simulation.pass(|_| {});
    simulation.machines[0].is_connected = false;
    (0..100).for_each(|_| simulation.pass(Simulation::form));
    assert_eq!(simulation.clusters_started, 0);

    (
        simulation.machines[0].is_destroyed,
        simulation.machines[0].is_forgotten,
    ) = (true, true);
    (0..20).for_each(|_| simulation.pass(Simulation::form));
    assert_eq!(
        (simulation.clusters_started, simulation.machines[0].etcd),
        (1, None)
    );
}

#[test]
fn an_imported_cluster_is_never_bootstrapped() {
    let mut simulation = three_control_planes(1);
    simulation.progress.formation = Formation::Imported;
    (0..100).for_each(|_| simulation.pass(Simulation::form));
    assert_eq!(simulation.clusters_started, 0);
}
