//! A gateway's side: the kernel forwards and masquerades what the filter let through, and only replies come back.

use std::fs;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use netlink_packet_netfilter::nftables::InetHookNumber;
use nix::libc::{IPPROTO_TCP, IPPROTO_UDP};

use super::MSS;
use super::nft::{self, Chain};
use super::route::Netlink;
use super::rule::{ESTABLISHED_OR_RELATED, NEW, rule};
use crate::error::{During, Error};

pub const DEVICE: &str = "postern-gw0";
const TABLE: &str = "postern-gateway";
const IP_FORWARD: &str = "/proc/sys/net/ipv4/ip_forward";
/// The chain whose presence also records that forwarding was off before the gateway came.
const SOLE_ROUTER: &str = "forward-nothing-else";

/// The gateway's nftables table, and forwarding. Dropping it leaves the host as it was.
pub struct Forwarding {
    resolver: Ipv4Net,
    /// Whether the host forwards only for us.
    sole_router: bool,
    /// The packets seen entering and leaving the forward hook, at the last look.
    counted: (u64, u64),
    dropping: bool,
}

impl Forwarding {
    /// `resolver` is the gateway's address on [`DEVICE`], which must exist, with the tunnel range's prefix.
    pub async fn set_up(resolver: Ipv4Net) -> Result<Self, Error> {
        let was_off = fs::read_to_string(IP_FORWARD).during("read net.ipv4.ip_forward")?.trim() == "0";
        // A gateway that was killed leaves forwarding on, and its table to say who turned it on.
        let left_behind = nft::forward_chains().during("read the nftables chains")?;
        let sole_router = was_off || left_behind.iter().any(|chain| chain.table == TABLE && chain.name == SOLE_ROUTER);

        let forwarding = Self { resolver, sole_router, counted: (0, 0), dropping: false };
        forwarding.install()?;
        let netlink = Netlink::connect().during("open a netlink socket")?;
        netlink.bring_up(DEVICE, resolver).await.during("bring the tunnel's device up")?;
        if was_off {
            fs::write(IP_FORWARD, "1").during("turn forwarding on (set net.ipv4.ip_forward=1 on the host)")?;
        }
        Ok(forwarding)
    }

    fn install(&self) -> Result<(), Error> {
        nft::replace(TABLE, firewall(self.resolver, self.sole_router)).during("install the nftables table")
    }

    /// Says so if another firewall drops what the gateway forwards, or looks set to. It mends our own table.
    pub fn obstacle(&mut self) -> Result<Option<String>, Error> {
        let ours = nft::rules(TABLE).during("read the nftables rules")?;
        let count = |chain: &str| ours.iter().filter(|rule| rule.chain == chain).find_map(|rule| rule.packets);
        let (Some(entered), Some(left)) = (count("forward"), count("forwarded")) else {
            self.install()?;
            tracing::warn!("another program removed the nftables table `inet {TABLE}`; it is back now");
            self.counted = (0, 0);
            return Ok(None);
        };
        if entered > self.counted.0 {
            self.dropping = left == self.counted.1;
        }
        self.counted = (entered, left);

        let mut others = nft::forward_chains().during("read the nftables chains")?;
        others.retain(|chain| chain.table != TABLE);
        others.sort_by_key(|chain| !chain.drops_by_default);
        let suspect = match others.first() {
            Some(chain) if self.dropping => chain,
            None if self.dropping => return Ok(Some(advice("legacy iptables, it seems"))),
            // With no traffic to judge by, a chain that drops by default and never names our device will.
            Some(chain) if chain.drops_by_default && left == 0 => {
                let rules = nft::rules(&chain.table).during("read the nftables rules")?;
                if rules.iter().any(|rule| rule.table == chain.table && rule.mentions(DEVICE)) {
                    return Ok(None);
                }
                chain
            }
            _ => return Ok(None),
        };
        Ok(Some(advice(&format!("chain {} of table {}", suspect.name, suspect.table))))
    }
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        if self.sole_router {
            let _ = fs::write(IP_FORWARD, "0");
        }
        if let Err(cause) = nft::delete(TABLE) {
            tracing::error!("cannot remove the nftables table `inet {TABLE}`: {cause}");
        }
    }
}

/// Every IPv4 address of this host.
pub async fn host_addresses() -> Result<Vec<Ipv4Addr>, Error> {
    let netlink = Netlink::connect().during("open a netlink socket")?;
    netlink.local_addresses().await.during("list the host's addresses")
}

/// How many connections the kernel will track.
pub fn conntrack_limit() -> Option<usize> {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max").ok()?.trim().parse().ok().filter(|limit| *limit > 0)
}

fn advice(culprit: &str) -> String {
    format!(
        "another firewall drops forwarded packets ({culprit}); make it accept them from and to {DEVICE}. With Docker: \
         iptables -I DOCKER-USER -i {DEVICE} -j ACCEPT && iptables -I DOCKER-USER -o {DEVICE} -j ACCEPT"
    )
}

fn firewall(resolver: Ipv4Net, sole_router: bool) -> Vec<Chain> {
    use InetHookNumber::{Forward, LocalIn, LocalOut, PostRouting, PreRouting};

    let from_node = || rule().iifname(DEVICE);
    let to_node = || rule().oifname(DEVICE);
    let dns = IpNet::from(Ipv4Net::from(resolver.addr()));
    let input = vec![
        from_node().daddr(dns).dport(IPPROTO_UDP, 53).accept(),
        from_node().daddr(dns).dport(IPPROTO_TCP, 53).accept(),
        from_node().drop(),
    ];
    let forward = vec![
        from_node().oifname(DEVICE).drop(),
        // Conntrack does not translate what it finds invalid, and that must not leave with a tunnel address.
        from_node().ct_state_not(NEW | ESTABLISHED_OR_RELATED).drop(),
        to_node().ct_state_not(ESTABLISHED_OR_RELATED).drop(),
        from_node().clamp_mss(MSS),
        to_node().clamp_mss(MSS),
        from_node().counter(),
    ];
    let masquerade = vec![to_node().accept(), rule().saddr(resolver.trunc().into()).masquerade_fully_random()];
    let queries = vec![from_node().daddr(dns).notrack()];
    let mut chains = vec![
        // Queries are no flows, so nothing else would keep a flood of them from filling conntrack.
        Chain { name: "queries", kind: "filter", hook: PreRouting, priority: -300, rules: queries },
        Chain { name: "answers", kind: "filter", hook: LocalOut, priority: -300, rules: vec![to_node().notrack()] },
        Chain { name: "input", kind: "filter", hook: LocalIn, priority: -150, rules: input },
        // Other firewalls run between these two, so the two counters show what they drop.
        Chain { name: "forward", kind: "filter", hook: Forward, priority: -150, rules: forward },
        Chain { name: "forwarded", kind: "filter", hook: Forward, priority: 1000, rules: vec![from_node().counter()] },
        Chain { name: "postrouting", kind: "nat", hook: PostRouting, priority: 100, rules: masquerade },
    ];
    if sole_router {
        // Otherwise a node on the gateway's own network could use it as a plain router, around the policy.
        let rules = vec![from_node().accept(), to_node().accept(), rule().saddr(Ipv4Net::default().into()).drop()];
        chains.push(Chain { name: SOLE_ROUTER, kind: "filter", hook: Forward, priority: 0, rules });
    }
    chains
}
