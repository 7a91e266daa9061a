//! How long new connections fail when a node's gateway is lost.

use std::thread;
use std::time::{Duration, Instant};

use super::report::{Report, Target::AtMost};
use crate::pair::{Fault, Pair};
use crate::{Host, Lab, wait_until};

const NAME: &str = "files.example.com";
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_millis(500);

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let mut pair = Pair::start(lab);
    let (node, _agent) = lab.join_host("bench", "hosts");
    node.sh(&format!("getent ahostsv4 {NAME}")).ok();
    let preferred = pair.preferred(lab);
    lab.kill_hub();

    let faults =
        [(Fault::Kill, "`kill -9`"), (Fault::Partition, "a silent partition"), (Fault::Uplink, "a lost uplink")];
    let gaps = report.in_turns(&faults, |(fault, _)| {
        wait_until("the node is back", || Pair::connect(&node, NAME, PATIENCE) == Some(preferred));
        let began = Instant::now();
        pair.0[preferred].suffer(*fault);
        let gap = first_success(&node) - began;
        pair.0[preferred].recover(*fault);
        gap.as_secs_f64()
    });
    for ((_, name), gaps) in faults.iter().zip(gaps) {
        report.figure(&format!("New connections fail, with the hub down, after {name}"), "s", &gaps, AtMost(2.0));
    }
}

/// Of a client that tries ten times a second.
fn first_success(node: &Host) -> Instant {
    let (sender, successes) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let try_once = |_| {
            scope.spawn(|| Pair::connect(node, NAME, PATIENCE).map(|_| sender.send(Instant::now())));
            successes.recv_timeout(BETWEEN_TRIES).ok()
        };
        (0..300).find_map(try_once).expect("it connects within half a minute")
    })
}
