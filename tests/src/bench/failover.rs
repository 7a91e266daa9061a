//! How long new connections fail when a node's gateway is lost.

use std::time::{Duration, Instant};

use super::report::{Report, Target::AtMost};
use crate::pair::{Fault, Pair};
use crate::{Lab, wait_until};

const NAME: &str = "files.example.com";
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let mut pair = Pair::start(lab);
    let (node, _agent) = lab.join_host("bench", "hosts");
    node.sh(&format!("getent ahostsv4 {NAME}")).ok();
    let preferred = pair.preferred(lab);
    lab.kill_hub();

    let faults = [
        (Fault::Kill, "`kill -9`"),
        (Fault::Partition, "a silent partition"),
        (Fault::Uplink, "a lost uplink"),
    ];
    let gaps = report.in_turns(&faults, |(fault, _)| {
        wait_until("the node is back", || {
            Pair::connect(&node, NAME, CONNECT_TIMEOUT) == Some(preferred)
        });
        let began = Instant::now();
        pair.0[preferred].inject(*fault);
        let gap = Pair::first_success(&node, NAME, CONNECT_TIMEOUT) - began;
        pair.0[preferred].recover(*fault);
        gap.as_secs_f64()
    });
    for ((_, name), gaps) in faults.iter().zip(gaps) {
        report.figure(
            &format!("New connections fail, with the hub down, after {name}"),
            "s",
            &gaps,
            AtMost(2.0),
        );
    }
}
