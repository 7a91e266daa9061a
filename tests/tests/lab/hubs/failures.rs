//! One of two hubs, or their database, fails at the worst moment.

use std::collections::BTreeSet;
use std::time::Duration;

use postern_lab::aws::Launch;
use postern_lab::talos::{Hold, TalosNode};
use postern_lab::{Lab, lab_test, wait_until, within};

use super::team::Team;
use super::{FIRST, SECOND};
use crate::clusters::{assert_one_cluster, held_control_planes, unattended, wait_for_health};
use crate::{AWS, HOSTS};

const WORKERS_IN_A_BURST: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(usize),
    Freeze(usize),
    RestartDatabase,
}

impl Fault {
    fn strike(self, team: &mut Team) {
        match self {
            Self::Kill(hub) => team.hubs[hub] = None,
            Self::Freeze(hub) => team.signal(hub, "STOP"),
            Self::RestartDatabase => team.restart_database(),
        }
    }

    /// Once the other hub has noticed. Returns the leader.
    fn mend(self, lab: &Lab, team: &mut Team) -> usize {
        if let Self::Kill(hub) | Self::Freeze(hub) = self {
            team.wait_until_out(lab, hub);
            if matches!(self, Self::Kill(_)) {
                team.start_hub(hub)
            } else {
                team.signal(hub, "CONT")
            }
        }
        team.wait_until_whole(lab)
    }
}

/// How often the audit trail has `action` for each node that it has it for.
fn times(team: &Team, action: &str) -> Vec<usize> {
    let counts = team.sql(&format!(
        "SELECT COUNT(*) FROM audit WHERE action = '{action}' GROUP BY subject"
    ));
    counts.lines().map(|count| count.parse().unwrap()).collect()
}

/// Workers boot, and three machines that share a single-use token race for it. Each fault strikes in a burst of its
/// own, and lasts until that burst is through.
fn bursts_under(lab: &mut Lab, faults: &[fn(usize) -> Fault]) {
    let mut team = Team::start(lab, AWS);
    lab.apply(&HOSTS.replace("10.20.0.0/16", "10.21.0.0/16"))
        .ok();
    let (mut workers, mut racers, mut leader) = (Vec::new(), Vec::new(), 0);
    for (round, fault) in (1..).zip(faults) {
        let (fault, token) = (fault(leader), lab.token("--cluster site --pool hosts"));
        let commands = [FIRST, SECOND, super::BOTH].map(|hubs| {
            let host = lab.machine();
            let mut command = lab.agent_command(&host, "site", "hosts", &[]);
            command
                .env("POSTERN_HUB", hubs)
                .env("POSTERN_TOKEN", &token);
            (host, command)
        });
        let enrolled = times(&team, "enrolled").len();
        workers.extend(lab.scale_up(
            "prod",
            "workers",
            &Launch::group("prod-workers"),
            WORKERS_IN_A_BURST,
        ));
        // So that the burst is not over before the fault, however long that takes to bring about.
        let last = workers.last().unwrap();
        last.status().stalled = true;
        wait_until("the first is in", || {
            times(&team, "enrolled").len() > enrolled
        });
        racers.extend(commands.map(|(host, mut command)| host.start("agent", &mut command)));
        fault.strike(&mut team);
        assert!(
            times(&team, "configured").len() < workers.len(),
            "{fault:?} came too late to show anything"
        );
        last.status().stalled = false;

        within(
            Duration::from_secs(180),
            &format!("all are in, in spite of {fault:?}"),
            || (times(&team, "configured").len() == workers.len()).then_some(()),
        );
        leader = fault.mend(lab, &mut team);
        wait_until("each racer has won or lost", || {
            let count = |text: &str| {
                racers
                    .iter()
                    .filter(|racer| racer.log().contains(text))
                    .count()
            };
            (count(" is up at "), count("is used;")) == (round, round * 2)
        });
        assert_eq!(lab.list("nodes list --cluster site").len(), round);
    }

    let nodes = lab.list("nodes list");
    assert_eq!(nodes.len(), workers.len() + faults.len());
    let addresses: BTreeSet<_> = nodes
        .iter()
        .map(|node| node["tunnel_address"].as_str().unwrap())
        .collect();
    assert_eq!(addresses.len(), nodes.len());
    assert_eq!(times(&team, "enrolled"), vec![1; nodes.len()]);
    assert_eq!(times(&team, "configured"), vec![1; workers.len()]);
    workers.iter().for_each(TalosNode::wait_until_healthy);
    assert!(workers.iter().all(|worker| worker.status().boots == 1));
    assert!(
        !lab.journal()
            .iter()
            .any(|(_, it)| *it == postern_lab::talos::NodeEvent::Applied),
        "one config each"
    );
}

#[test]
fn each_node_joins_once_though_either_hub_is_killed_and_the_database_restarts() {
    lab_test(&["postgres"], |lab| {
        bursts_under(
            lab,
            &[
                Fault::Kill,
                |leader| Fault::Kill(1 - leader),
                |_| Fault::RestartDatabase,
            ],
        );
    });
}

#[test]
fn each_node_joins_once_though_either_hub_is_frozen() {
    lab_test(&["postgres"], |lab| {
        bursts_under(lab, &[Fault::Freeze, |leader| Fault::Freeze(1 - leader)])
    });
}

#[test]
fn three_control_planes_make_one_cluster_though_hubs_freeze_and_die_and_the_database_restarts() {
    lab_test(&["postgres", "etcd", "kube-apiserver"], |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        let mut team = Team::start(lab, &unattended());
        let nodes = held_control_planes(lab, 3);
        let hold = |at| {
            nodes
                .iter()
                .for_each(|node| node.status().holds_bootstrap = at)
        };
        let calls = || {
            nodes
                .iter()
                .map(|node| node.status().bootstrap_calls)
                .collect::<Vec<_>>()
        };

        // Each strikes while a call is on its way. The leader's fall and the database's are sure to end that call.
        let (mut leader, mut so_far) = (0, 0);
        let follower_killed: fn(usize) -> Fault = |leader| Fault::Kill(1 - leader);
        for faults in [
            [follower_killed, Fault::Freeze],
            [
                |leader| Fault::Freeze(1 - leader),
                |_| Fault::RestartDatabase,
            ],
        ] {
            wait_until("a call is on its way", || {
                calls().iter().sum::<usize>() > so_far
            });
            so_far = calls().iter().sum();
            for fault in faults {
                let fault = fault(leader);
                fault.strike(&mut team);
                leader = fault.mend(lab, &mut team);
            }
        }

        hold(Some(Hold::After));
        wait_until("it is carried out, and not answered", || {
            nodes.iter().any(|node| node.status().bootstraps == 1)
        });
        Fault::Kill(leader).strike(&mut team);
        hold(None);
        wait_for_health(lab, "prod", &["3 of 3 members healthy", "API up on 3 of 3"]);
        assert_one_cluster(&nodes);
        assert_eq!(
            calls().iter().filter(|count| **count > 0).count(),
            1,
            "only one was ever asked"
        );
        assert_eq!(
            [times(&team, "configured"), times(&team, "chosen")],
            [vec![1; 3], vec![1]]
        );
    });
}
