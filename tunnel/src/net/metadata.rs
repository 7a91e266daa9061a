//! Keeps a node's pods from its cloud's metadata service. A pod on the host's own network passes, as the agent does.

use std::net::IpAddr;

use netlink_packet_netfilter::nftables::InetHookNumber;
use nix::libc::{IPPROTO_TCP, IPPROTO_UDP};

use super::nft::{Chain, Nftables, Table};
use super::rule::{REPLY, rule};
use crate::error::{During, Error};

const TABLE: &str = "postern-metadata";
const DNS_PORT: u16 = 53;

/// Refuses forwarded connections to `servers`. It puts back what another program has removed, and is cheap to repeat.
pub fn guard(servers: &[IpAddr], allows_dns: bool) -> Result<(), Error> {
    let mut rules = Vec::new();
    for server in servers {
        let to_it = || rule().daddr((*server).into());
        if allows_dns {
            rules.extend(
                [IPPROTO_TCP, IPPROTO_UDP]
                    .map(|protocol| to_it().dport(protocol, DNS_PORT).accept()),
            );
        }
        // Azure's load balancer probes pods from one of these addresses, and needs their replies.
        rules.push(to_it().ct_direction(REPLY).accept());
        rules.push(to_it().reject());
    }
    let install = || {
        let nftables = Nftables::open()?;
        if nftables.count_rules(TABLE)? == rules.len() {
            return Ok(());
        }
        let chain = Chain {
            name: "forward",
            kind: "filter",
            hook: InetHookNumber::Forward,
            priority: -150,
            rules,
        };
        nftables.replace(Table {
            name: TABLE,
            is_owned: false,
            timeouts: vec![],
            chains: vec![chain],
        })
    };
    install().during("keep pods from the metadata service")
}

pub fn unguard() -> Result<(), Error> {
    Nftables::open()
        .and_then(|nftables| nftables.delete(TABLE))
        .during("remove the nftables table")
}
