//! Random loss between the nodes, the gateways and the hub.

use crate::{HUB, Host, on_router};

pub const PERCENT: u32 = 2;

/// Nodes reach the edge through the router. Its hosts reach each other directly, so each loses those packets itself.
pub fn start(edge: &[&Host]) {
    on_router(&table("forward", ""));
    edge.iter()
        .for_each(|host| _ = host.sh(&from_neighbours()).ok());
}

/// Runs `nft flush ruleset` on a host of the edge, and goes on losing its packets.
pub fn flush_the_rest(host: &Host) {
    host.sh(&format!("nft flush ruleset; {}", from_neighbours()))
        .ok();
}

fn from_neighbours() -> String {
    table(
        "prerouting",
        &format!("iifname eth0 ip saddr {HUB}-10.10.0.254"),
    )
}

fn table(hook: &str, which: &str) -> String {
    let rule = format!("{which} counter numgen random mod 100 < {PERCENT} counter drop");
    format!(
        "nft 'table ip loss {{ chain lose {{ type filter hook {hook} priority -400; {rule}; }}; }}'"
    )
}

/// The percentage of incoming packets that the router has lost.
pub fn measured() -> f64 {
    let listing = on_router("nft list table ip loss");
    let counts: Vec<f64> = listing
        .split("packets ")
        .skip(1)
        .map(|rest| rest.split(' ').next().unwrap().parse().unwrap())
        .collect();
    100.0 * counts[1] / counts[0]
}
