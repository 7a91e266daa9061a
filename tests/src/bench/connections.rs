//! Two nodes make short connections for minutes, while a quiet node makes a few.

use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use super::report::{Report, Target};
use crate::{Lab, short_calls};

const SECONDS: usize = 300;
const BUSY_RATE: usize = 2500;
const QUIET_RATE: usize = 10;
/// A server keeps each connection's port for a minute, so one alone could not take this rate through any NAT.
pub const BUSY_PORTS: RangeInclusive<u16> = QUIET_PORT + 1..=QUIET_PORT + 63;
pub const QUIET_PORT: u16 = short_calls::PORT;
/// A lost SYN is sent again after a second, so a connection that has lost one counts as failed.
const TIMEOUT: Duration = Duration::from_millis(950);

pub fn measure(lab: &mut Lab, report: &mut Report) {
    for port in BUSY_PORTS.chain([QUIET_PORT]) {
        short_calls::serve(&lab.internet.host, port, TIMEOUT);
    }
    let load = |ports: Vec<u16>, a_second: usize| short_calls::Load {
        ports,
        count: SECONDS * a_second,
        a_second,
        timeout: TIMEOUT,
        longest: Duration::from_secs(SECONDS as u64 + 1),
    };
    let busy = || load(BUSY_PORTS.collect(), BUSY_RATE);
    let nodes = [busy(), busy(), load(vec![QUIET_PORT], QUIET_RATE)]
        .map(|load| (lab.join_host("bench", "hosts"), load));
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
        let callers = nodes
            .each_ref()
            .map(|((host, _), load)| scope.spawn(|| short_calls::make(host, load)));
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
