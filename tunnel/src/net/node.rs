//! A node's side: everything but the cluster's own traffic goes into the tunnel, and nothing new comes out of it.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use netlink_packet_netfilter::nftables::InetHookNumber;
use nix::libc;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::rule::RuleAttribute;
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket};

use super::MSS;
use super::nft::{Chain, Nftables, Table};
use super::route::{MAIN_TABLE, Route, Routing, RoutingRule, Target};
use super::rule::{ESTABLISHED, ESTABLISHED_OR_RELATED, NEW, ORIGINAL, REPLY, rule};
use crate::error::{During, Error};

pub const DEVICE: &str = "postern0";
const NFT_TABLE: &str = "postern";
const ROUTE_TABLE: u32 = 7443;
/// Marks a connection that came in on another link, and its packets.
///
/// Cilium keeps its cluster's id in the same byte of a packet's mark, and leaves no bit free. So the firewall trusts
/// neither this bit nor the next as it finds them: it overwrites them on packets to or from the outside, and on no other.
const INBOUND: u32 = 0x10;
/// Marks a packet that netfilter has seen, and that belongs in the tunnel.
const OUTBOUND: u32 = 0x08;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

const LINK_LOCAL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16);
const IPV6_LINK_LOCAL: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);

/// Where a node's packets go.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The node's address in the tunnel. Without an address, what would go into the tunnel is refused.
    pub address: Option<Ipv4Addr>,
    /// The ranges that stay off the tunnel.
    pub direct: Vec<IpNet>,
    /// On a Kubernetes node, the ranges of its own and its neighbours' addresses, with no pod's among them.
    pub nodes: Vec<Ipv4Net>,
}

/// Watches for the deletion of a routing rule or a route. Until that is restored, packets may find another way out.
pub struct Deletions(TokioSocket);

impl Layout {
    /// Routes the machine's egress into [`DEVICE`], which must exist.
    pub fn set_up(&self) -> Result<(), Error> {
        // The firewall comes before the link, so that nothing new ever comes out of the tunnel.
        self.install_firewall()?;
        self.route().map(drop)
    }

    /// Puts back what another program has removed since [`Self::set_up`], and returns whether there was anything.
    pub fn mend(&self) -> Result<bool, Error> {
        let was_unrouted = self.route()?;
        let found = Nftables::open()
            .and_then(|nftables| nftables.count_rules(NFT_TABLE))
            .during("read the nftables rules")?;
        let was_flushed = found < self.firewall().iter().map(|chain| chain.rules.len()).sum();
        if was_flushed {
            self.install_firewall()?;
        }
        Ok(was_unrouted || was_flushed)
    }

    fn install_firewall(&self) -> Result<(), Error> {
        let table = Table {
            name: NFT_TABLE,
            is_owned: false,
            timeouts: vec![],
            chains: self.firewall(),
        };
        Nftables::open()
            .and_then(|nftables| nftables.replace(table))
            .during("install the nftables table")
    }

    fn route(&self) -> Result<bool, Error> {
        let routing = Routing::open().during("open a netlink socket")?;
        let link = if_nametoindex(DEVICE).during("find the tunnel's device")?;
        let mut changed = routing
            .bring_up(link, self.address.map(Into::into))
            .during("bring the tunnel's device up")?;
        for family in families() {
            // The routes come before the rules that lead to them.
            let routes = routes(family, link, &self.direct);
            changed |= routing
                .set_routes(family, ROUTE_TABLE, &routes)
                .during("install the tunnel's routes")?;
            for rule in rules() {
                changed |= routing
                    .add_rule(family, &rule)
                    .during("install the routing rules")?;
            }
        }
        changed |= routing
            .set_rule_sources(&balanced_replies(), &self.nodes)
            .during("install the routing rules")?;
        if !self.nodes.is_empty() {
            // On a network with no router, flannel finds no link and the range of services has no route.
            routing
                .link_in(&self.nodes)
                .and_then(|link| routing.set_last_resort(link))
                .during("add a default route for the cluster's own traffic")?;
        }
        Ok(changed)
    }

    fn firewall(&self) -> Vec<Chain> {
        firewall(&self.direct, self.address.is_none())
    }
}

impl Deletions {
    pub fn watch() -> Result<Self, Error> {
        let watch = || -> io::Result<Self> {
            let mut socket = TokioSocket::new(NETLINK_ROUTE)?;
            socket.socket_mut().bind_auto()?;
            let groups = [
                libc::RTNLGRP_IPV4_RULE,
                libc::RTNLGRP_IPV6_RULE,
                libc::RTNLGRP_IPV4_ROUTE,
                libc::RTNLGRP_IPV6_ROUTE,
            ];
            groups
                .into_iter()
                .try_for_each(|group| socket.socket_ref().add_membership(group))?;
            Ok(Self(socket))
        };
        watch().during("watch the routing rules")
    }

    /// Waits for a deletion. Also returns when the kernel had more to tell than the socket could hold.
    pub async fn next(&self) {
        // Routes of the main table come and go with every pod, and are none of ours.
        const TABLE_AT: usize = 20;
        loop {
            let mut head = [0; TABLE_AT + 1];
            let overflowed = self.0.recv(&mut &mut head[..]).await.is_err();
            let kind = u16::from_ne_bytes([head[4], head[5]]);
            let may_be_our_route =
                kind == libc::RTM_DELROUTE && u32::from(head[TABLE_AT]) != MAIN_TABLE;
            if overflowed || may_be_our_route || kind == libc::RTM_DELRULE {
                while self.0.socket_ref().recv(&mut &mut head[..], 0).is_ok() {}
                return;
            }
        }
    }
}

/// Undoes [`Layout::set_up`], or as much of it as was done.
pub fn tear_down() -> Result<(), Error> {
    let routing = Routing::open().during("open a netlink socket")?;
    routing
        .set_rule_sources(&balanced_replies(), &[])
        .during("remove the routing rules")?;
    routing
        .set_last_resort(None)
        .during("remove the default route")?;
    for family in families() {
        for rule in rules().iter().rev() {
            routing
                .delete_rule(family, rule)
                .during("remove the routing rules")?;
        }
        routing
            .set_routes(family, ROUTE_TABLE, &[])
            .during("remove the tunnel's routes")?;
    }
    routing
        .delete_link(DEVICE)
        .during("remove the tunnel's device")?;
    Nftables::open()
        .and_then(|nftables| nftables.delete(NFT_TABLE))
        .during("remove the nftables table")
}

/// Whether this process or an earlier one has set up any part of the tunnel.
pub fn is_set_up() -> bool {
    if_nametoindex(DEVICE).is_ok()
}

/// The links whose strict reverse-path filter would drop inbound connections, because `src_valid_mark` is off.
pub fn links_that_ignore_marks() -> Vec<String> {
    let setting = |link: &str, name: &str| sysctl(&format!("ipv4/conf/{link}/{name}")).unwrap_or(0);
    let effective = |link: &str, name: &str| setting(link, name).max(setting("all", name));
    let links = fs::read_dir("/proc/sys/net/ipv4/conf")
        .into_iter()
        .flatten()
        .flatten();
    links
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|link| !["all", "default", "lo", DEVICE].contains(&link.as_str()))
        .filter(|link| effective(link, "rp_filter") == 1 && effective(link, "src_valid_mark") == 0)
        .collect()
}

/// Makes the reverse-path filter of each of `links` use packet marks, or ignore them again.
pub fn set_src_valid_mark(links: &[String], is_on: bool) -> Result<(), Error> {
    let routing = Routing::open().during("open a netlink socket")?;
    for link in links {
        routing
            .set_src_valid_mark(link, is_on)
            .during(&format!("set src_valid_mark on {link}"))?;
    }
    Ok(())
}

fn sysctl(name: &str) -> Option<u8> {
    fs::read_to_string(format!("/proc/sys/net/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn families() -> Vec<AddressFamily> {
    let lacks_ipv6 = UdpSocket::bind("[::]:0")
        .is_err_and(|cause| cause.raw_os_error() == Some(libc::EAFNOSUPPORT));
    if lacks_ipv6 {
        vec![AddressFamily::Inet]
    } else {
        vec![AddressFamily::Inet, AddressFamily::Inet6]
    }
}

/// The routing rules. They come after KubeSpan's rule, and before the main table's own.
fn rules() -> [RoutingRule; 4] {
    [
        RoutingRule::lookup(32600, MAIN_TABLE).with(RuleAttribute::SuppressPrefixLen(0)),
        RoutingRule::lookup(32605, MAIN_TABLE)
            .with(RuleAttribute::FwMark(INBOUND))
            .with(RuleAttribute::FwMask(INBOUND)),
        // What the node itself sends never reaches the rule for balanced replies.
        RoutingRule::lookup(32606, ROUTE_TABLE).with(RuleAttribute::Iifname("lo".into())),
        RoutingRule::lookup(32610, ROUTE_TABLE),
    ]
}

/// Cilium answers a client of a node port or a load balancer from BPF, which asks for a route with the address that
/// the client called as the source. Netfilter never sees that packet, so it has neither mark.
fn balanced_replies() -> RoutingRule {
    RoutingRule::lookup(32607, MAIN_TABLE)
        .with(RuleAttribute::FwMark(0))
        .with(RuleAttribute::FwMask(OUTBOUND))
}

fn routes(family: AddressFamily, link: u32, direct: &[IpNet]) -> Vec<Route> {
    let ipv4 = family == AddressFamily::Inet;
    let (default, link_local): (IpNet, IpNet) = match ipv4 {
        true => (Ipv4Net::default().into(), LINK_LOCAL.into()),
        false => (Ipv6Net::default().into(), IPV6_LINK_LOCAL.into()),
    };
    let mut routes: Vec<Route> = (direct.iter().chain([&link_local]))
        .filter(|range| range.addr().is_ipv4() == ipv4)
        .map(|range| Route {
            destination: range.trunc(),
            target: Target::Throw,
            metric: 1,
        })
        .collect();
    // Should the device go, its route goes too. The unreachable route then keeps traffic from finding another way.
    routes.push(Route {
        destination: default,
        target: Target::Unreachable,
        metric: 1000,
    });
    // IPv6 is routed here only so that a reply has a route until its mark is seen. The firewall refuses the rest.
    if ipv4 || sysctl(&format!("ipv6/conf/{DEVICE}/disable_ipv6")) == Some(0) {
        routes.push(Route {
            destination: default,
            target: Target::Link(link),
            metric: 100,
        });
    }
    routes
}

fn firewall(direct: &[IpNet], is_closed: bool) -> Vec<Chain> {
    use InetHookNumber::{Forward, LocalOut, PostRouting, PreRouting};

    let mut inbound = vec![
        rule()
            .iifname(DEVICE)
            .ct_state_not(ESTABLISHED_OR_RELATED)
            .drop(),
        rule().iifname(DEVICE).accept(),
        rule().iifname("lo").accept(),
        rule().ct_mark(INBOUND).add_mark(INBOUND).accept(),
    ];
    // Replies to the direct ranges need no mark, so the cluster's own traffic carries none.
    inbound.extend(direct.iter().map(|range| rule().saddr(*range).accept()));
    // The answer to a connection that the node opened before the agent started must not pass for an inbound one.
    inbound.push(
        rule()
            .ct_state(NEW)
            .tcp_syn(false)
            .dport_from(FIRST_EPHEMERAL_PORT)
            .fib_daddr_is_local()
            .drop(),
    );
    // Only a connection whose destination stays off the tunnel anyway is marked, so the mark is no way around it.
    let stays_here = direct
        .iter()
        .map(|range| rule().daddr(*range))
        .chain([rule().fib_daddr_is_local()]);
    inbound.extend(stays_here.map(|to| {
        to.ct_direction(ORIGINAL)
            .add_ct_mark(INBOUND)
            .add_mark(INBOUND)
            .accept()
    }));

    let refused = if is_closed {
        rule().oifname(DEVICE)
    } else {
        rule().oifname(DEVICE).ipv6()
    };
    let refusal = refused.ct_direction(ORIGINAL).reject();
    let mut replies: Vec<_> = direct
        .iter()
        .map(|range| rule().daddr(*range).accept())
        .collect();
    replies.extend([
        rule().oifname("lo").accept(),
        // Related packets are left out: an ICMP error to a pod would mark the pod's own connection, and take it off the
        // tunnel.
        rule()
            .ct_state(ESTABLISHED)
            .ct_direction(REPLY)
            .add_ct_mark(INBOUND),
        // This covers a connection that is already open, such as the SSH session that starts the agent. Conntrack did
        // not see it open, so the port says which end is the server.
        rule()
            .ct_state(NEW)
            .tcp_syn(false)
            .sport_below(FIRST_EPHEMERAL_PORT)
            .add_ct_mark(INBOUND),
        rule().ct_mark(INBOUND).add_mark(INBOUND),
    ]);
    replies.extend([
        rule().ct_mark(INBOUND).accept(),
        rule().set_mark(0, INBOUND),
    ]);
    let mut forwarded: Vec<_> = direct
        .iter()
        .map(|range| rule().daddr(*range).accept())
        .collect();
    forwarded.extend([
        rule().ct_mark(INBOUND).accept(),
        rule().fib_daddr_is_local().accept(),
        rule().set_mark(OUTBOUND, INBOUND | OUTBOUND),
    ]);
    let output = vec![rule().ct_mark(INBOUND).accept(), refusal.clone()];
    let forward = vec![
        refusal,
        rule().oifname(DEVICE).clamp_mss(MSS),
        rule().iifname(DEVICE).clamp_mss(MSS),
    ];
    let masquerade = vec![rule().oifname(DEVICE).masquerade()];
    vec![
        // This chain runs after destination NAT, at -100, so that it sees where a packet really goes.
        Chain {
            name: "inbound",
            kind: "filter",
            hook: PreRouting,
            priority: -90,
            rules: inbound,
        },
        Chain {
            name: "forwarded",
            kind: "filter",
            hook: PreRouting,
            priority: -80,
            rules: forwarded,
        },
        // After iptables's mangle table, at -150, and destination NAT, so that the mark which counts is this chain's.
        Chain {
            name: "replies",
            kind: "route",
            hook: LocalOut,
            priority: -90,
            rules: replies,
        },
        Chain {
            name: "output",
            kind: "filter",
            hook: LocalOut,
            priority: 0,
            rules: output,
        },
        Chain {
            name: "forward",
            kind: "filter",
            hook: Forward,
            priority: -150,
            rules: forward,
        },
        Chain {
            name: "postrouting",
            kind: "nat",
            hook: PostRouting,
            priority: 100,
            rules: masquerade,
        },
    ]
}
