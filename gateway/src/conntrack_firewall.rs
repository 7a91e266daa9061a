//! Keeps the kernel's table of connections in step with the firewall's: a flow that ends loses its entry.

use std::net::Ipv4Addr;
use std::time::Instant;

use postern_tunnel::net::conntrack::{self, Conntrack};
use postern_tunnel::{Filter, Injected, Label};

use crate::firewall::{Firewall, FlowLimits};

/// How many entries are deleted between two packets, and at a tick. Each takes some microseconds.
const DELETIONS_BETWEEN_PACKETS: usize = 32;
const DELETIONS_PER_TICK: usize = 2048;

/// One thread's firewall. The same thread deletes conntrack entries, so that no deletion can overtake a new flow on the
/// same ports.
pub struct ConntrackFirewall {
    pub firewall: Firewall,
    pub conntrack: Conntrack,
}

impl ConntrackFirewall {
    fn delete_ended(&mut self, most: usize, injected: &Injected) {
        // The resets that are still to be sent need their entries.
        if injected.to_host.is_empty()
            && let Err(cause) = self.conntrack.delete(&self.firewall.take_ended(most))
        {
            tracing::warn!("{cause}");
        }
    }
}

impl Filter for ConntrackFirewall {
    fn admit_from_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        if self.firewall.ended() >= DELETIONS_BETWEEN_PACKETS {
            self.delete_ended(DELETIONS_BETWEEN_PACKETS, injected);
        }
        self.firewall.admit_from_peer(packet, now, injected)
    }

    fn admit_to_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool {
        self.firewall.admit_to_peer(packet, now, injected)
    }

    fn take_label(&mut self, node: Ipv4Addr, label: Label, now: Instant, injected: &mut Injected) {
        self.firewall.take_label(node, label, now, injected);
    }

    fn tick(&mut self, now: Instant, injected: &mut Injected) {
        self.delete_ended(DELETIONS_PER_TICK, injected);
        self.firewall.tick(now, injected);
    }
}

pub fn flow_limits(wanted_per_node: usize) -> FlowLimits {
    let limits = limits_below(conntrack::limit(), wanted_per_node);
    if limits.per_node < wanted_per_node {
        tracing::warn!(
            "a node may have {} open flows; raise net.netfilter.nf_conntrack_max for more",
            limits.per_node
        );
    }
    limits
}

/// When conntrack is full the kernel drops packets in silence, so our own limits stay below it.
fn limits_below(conntrack: Option<usize>, wanted_per_node: usize) -> FlowLimits {
    let in_all = conntrack.map_or(usize::MAX, |kernel| kernel / 4 * 3);
    FlowLimits {
        per_node: wanted_per_node.min(in_all / 2),
        in_all,
    }
}

#[cfg(test)]
#[test]
fn our_limits_on_flows_stay_below_the_kernels_and_one_node_cannot_take_them_all() {
    let limits = [Some(262_144), Some(65_536), None].map(|kernel| limits_below(kernel, 65_536));
    let expected = [(65_536, 196_608), (24_576, 49_152), (65_536, usize::MAX)];
    assert_eq!(
        limits.map(|limits| (limits.per_node, limits.in_all)),
        expected
    );
}
