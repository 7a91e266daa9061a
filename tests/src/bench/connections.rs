//! Two nodes make short connections to one server for minutes, while a quiet node makes a few to the same server.

use std::thread;
use std::time::{Duration, Instant};

use super::report::{Report, Target};
use crate::{Lab, short_calls};

const SECONDS: usize = 300;
const BUSY_RATE: usize = 2500;
const QUIET_RATE: usize = 10;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    short_calls::serve(&lab.internet.host);
    let nodes =
        [BUSY_RATE, BUSY_RATE, QUIET_RATE].map(|rate| (lab.join_host("bench", "hosts"), rate));
    let entries = || {
        lab.gateway_host
            .sh("cat /proc/sys/net/netfilter/nf_conntrack_count")
            .ok()
            .trim()
            .parse()
            .unwrap()
    };
    let (began, mut most_entries) = (Instant::now(), 0_usize);
    let [first, second, quiet] = thread::scope(|scope| {
        let callers = nodes.each_ref().map(|((host, _), rate)| {
            scope.spawn(|| short_calls::make(host, SECONDS * *rate, *rate))
        });
        while !callers.iter().all(|caller| caller.is_finished()) {
            most_entries = most_entries.max(entries());
            thread::sleep(Duration::from_millis(500));
        }
        callers.map(|caller| caller.join().unwrap())
    });
    // The last look at the threads may come up to a second late.
    let rate = (first.completed + second.completed) as f64 / began.elapsed().as_secs() as f64;
    report.figure(
        "Short connections from two nodes, for five minutes",
        "a second",
        &[rate],
        Target::AtLeast(5000.0),
    );
    report.figure(
        "Of those, failed",
        "connections",
        &[(first.failed + second.failed) as f64],
        Target::None,
    );
    let measure = format!(
        "Of a quiet node's {} meanwhile, failed",
        quiet.completed + quiet.failed
    );
    report.figure(
        &measure,
        "connections",
        &[quiet.failed as f64],
        Target::AtMost(0.0),
    );
    report.figure(
        "The most in the gateway's conntrack meanwhile",
        "entries",
        &[most_entries as f64],
        Target::None,
    );
}
