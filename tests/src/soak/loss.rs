//! Random loss between the nodes, the gateways and the hub.

use crate::{HUB, Host, on_router};

pub const PERCENT: u32 = 2;

/// Nodes reach the edge through the router. Its hosts reach each other directly, so each loses those packets itself.
pub fn start(edge: &[&Host]) {
    let table = |hook: &str, which: &str| {
        let rule = format!("{which} counter numgen random mod 100 < {PERCENT} counter drop");
        format!("nft 'table ip loss {{ chain lose {{ type filter hook {hook} priority -400; {rule}; }}; }}'")
    };
    on_router(&table("forward", ""));
    let neighbours = format!("iifname eth0 ip saddr {HUB}-10.10.0.254");
    edge.iter().for_each(|host| _ = host.sh(&table("prerouting", &neighbours)).ok());
}

/// Of the packets that have come to the router, the share that it lost, in per cent.
pub fn measured() -> f64 {
    let listing = on_router("nft list table ip loss");
    let counts: Vec<f64> =
        listing.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect();
    100.0 * counts[1] / counts[0]
}
