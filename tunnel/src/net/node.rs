//! A node's side: everything but the cluster's own traffic goes into the tunnel, and nothing new comes out of it.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use netlink_packet_netfilter::nftables::InetHookNumber;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::rule::RuleAttribute;

use super::MSS;
use super::nft::{self, Chain};
use super::route::{MAIN_TABLE, Netlink, Route, RoutingRule, Target};
use super::rule::{ESTABLISHED, ESTABLISHED_OR_RELATED, NEW, ORIGINAL, REPLY, rule};
use crate::error::{During, Error};

pub const DEVICE: &str = "postern0";
const NFT_TABLE: &str = "postern";
const ROUTE_TABLE: u32 = 7443;
/// Marks a connection that came in on another link. KubeSpan, kube-proxy, Calico and Cilium use other bits.
const INBOUND: u32 = 0x10;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

const LINK_LOCAL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16);
const IPV6_LINK_LOCAL: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);

/// Routes the machine's egress into [`DEVICE`], which must exist. `direct` stays off it.
pub async fn set_up(address: Ipv4Addr, direct: &[IpNet]) -> Result<(), Error> {
    let netlink = Netlink::connect().during("open a netlink socket")?;
    // The firewall comes before the link, and the routes before the rules that lead to them.
    nft::replace(NFT_TABLE, firewall(direct)).during("install the nftables table")?;
    let link = netlink.bring_up(DEVICE, address.into()).await.during("bring the tunnel's device up")?;
    for family in families() {
        let routes = routes(family, link, direct);
        netlink.set_routes(family, ROUTE_TABLE, &routes).await.during("install the tunnel's routes")?;
        for rule in rules() {
            netlink.add_rule(family, &rule).await.during("install the routing rules")?;
        }
    }
    Ok(())
}

/// Undoes [`set_up`], or as much of it as was done.
pub async fn tear_down() -> Result<(), Error> {
    let netlink = Netlink::connect().during("open a netlink socket")?;
    for family in families() {
        for rule in rules().iter().rev() {
            netlink.delete_rule(family, rule).await.during("remove the routing rules")?;
        }
        netlink.set_routes(family, ROUTE_TABLE, &[]).await.during("remove the tunnel's routes")?;
    }
    netlink.delete_link(DEVICE).await.during("remove the tunnel's device")?;
    nft::delete(NFT_TABLE).during("remove the nftables table")
}

/// The links whose strict reverse-path filter would drop inbound connections, for want of `src_valid_mark`.
pub fn links_that_ignore_marks() -> Vec<String> {
    let setting = |link: &str, name: &str| sysctl(&format!("ipv4/conf/{link}/{name}")).unwrap_or(0);
    let effective = |link: &str, name: &str| setting(link, name).max(setting("all", name));
    let links = fs::read_dir("/proc/sys/net/ipv4/conf").into_iter().flatten().flatten();
    links
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|link| !["all", "default", "lo", DEVICE].contains(&link.as_str()))
        .filter(|link| effective(link, "rp_filter") == 1 && effective(link, "src_valid_mark") == 0)
        .collect()
}

/// Makes the reverse-path filter of each of `links` heed marks, or ignore them again.
pub async fn heed_marks(links: &[String], heed: bool) -> Result<(), Error> {
    let netlink = Netlink::connect().during("open a netlink socket")?;
    for link in links {
        netlink.set_src_valid_mark(link, heed).await.during(&format!("set src_valid_mark on {link}"))?;
    }
    Ok(())
}

fn sysctl(name: &str) -> Option<u8> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}

fn families() -> impl Iterator<Item = AddressFamily> {
    let lacks_ipv6 =
        UdpSocket::bind("[::]:0").is_err_and(|cause| cause.raw_os_error() == Some(nix::libc::EAFNOSUPPORT));
    [AddressFamily::Inet].into_iter().chain((!lacks_ipv6).then_some(AddressFamily::Inet6))
}

/// After KubeSpan's rule, and before the main table's own.
fn rules() -> [RoutingRule; 3] {
    let marked = vec![RuleAttribute::FwMark(INBOUND), RuleAttribute::FwMask(INBOUND)];
    [
        RoutingRule { priority: 32600, table: MAIN_TABLE, conditions: vec![RuleAttribute::SuppressPrefixLen(0)] },
        RoutingRule { priority: 32605, table: MAIN_TABLE, conditions: marked },
        RoutingRule { priority: 32610, table: ROUTE_TABLE, conditions: vec![] },
    ]
}

fn routes(family: AddressFamily, link: u32, direct: &[IpNet]) -> Vec<Route> {
    let ipv4 = family == AddressFamily::Inet;
    let (default, link_local): (IpNet, IpNet) = match ipv4 {
        true => (Ipv4Net::default().into(), LINK_LOCAL.into()),
        false => (Ipv6Net::default().into(), IPV6_LINK_LOCAL.into()),
    };
    let mut routes: Vec<Route> = (direct.iter().chain([&link_local]))
        .filter(|range| range.addr().is_ipv4() == ipv4)
        .map(|range| Route { destination: range.trunc(), target: Target::Throw, metric: 1 })
        .collect();
    // Should the device go, its route goes too. This one then keeps traffic from finding another way.
    routes.push(Route { destination: default, target: Target::Unreachable, metric: 1000 });
    // IPv6 is routed here only so that a reply has a route until its mark is seen. The firewall refuses the rest.
    if ipv4 || sysctl(&format!("ipv6/conf/{DEVICE}/disable_ipv6")) == Some(0) {
        routes.push(Route { destination: default, target: Target::Link(link), metric: 100 });
    }
    routes
}

fn firewall(direct: &[IpNet]) -> Vec<Chain> {
    use InetHookNumber::{Forward, LocalOut, PostRouting, PreRouting};

    let mut inbound = vec![
        rule().iifname(DEVICE).ct_state_not(ESTABLISHED_OR_RELATED).drop(),
        rule().iifname(DEVICE).accept(),
        rule().iifname("lo").accept(),
        rule().ct_mark(INBOUND).add_mark(INBOUND).accept(),
    ];
    // Replies to these need no mark, so the cluster's own traffic carries none.
    inbound.extend(direct.iter().map(|range| rule().saddr(*range).accept()));
    // Only a connection whose destination stays off the tunnel anyway is marked, so the mark is no way around it.
    let stays_here = direct.iter().map(|range| rule().daddr(*range)).chain([rule().fib_daddr_is_local()]);
    inbound.extend(stays_here.map(|to| to.ct_direction(ORIGINAL).add_ct_mark(INBOUND).add_mark(INBOUND).accept()));

    let no_ipv6 = rule().oifname(DEVICE).ipv6().ct_direction(ORIGINAL).reject();
    let mut replies: Vec<_> = direct.iter().map(|range| rule().daddr(*range).accept()).collect();
    replies.extend([
        rule().oifname("lo").accept(),
        // Not what is related: an ICMP error to a pod would mark the pod's own connection, and take it off the tunnel.
        rule().ct_state(ESTABLISHED).ct_direction(REPLY).add_ct_mark(INBOUND),
        // Such as the SSH session that starts the agent. Conntrack did not see it open, so the port says who serves.
        rule().ct_state(NEW).tcp_syn(false).sport_below(FIRST_EPHEMERAL_PORT).add_ct_mark(INBOUND),
        rule().ct_mark(INBOUND).add_mark(INBOUND),
    ]);
    let output = vec![rule().ct_mark(INBOUND).accept(), no_ipv6.clone()];
    let forward = vec![no_ipv6, rule().oifname(DEVICE).clamp_mss(MSS), rule().iifname(DEVICE).clamp_mss(MSS)];
    let masquerade = vec![rule().oifname(DEVICE).masquerade()];
    vec![
        // After destination NAT, at -100, so that it sees where a packet really goes.
        Chain { name: "inbound", kind: "filter", hook: PreRouting, priority: -90, rules: inbound },
        Chain { name: "replies", kind: "route", hook: LocalOut, priority: -150, rules: replies },
        Chain { name: "output", kind: "filter", hook: LocalOut, priority: 0, rules: output },
        Chain { name: "forward", kind: "filter", hook: Forward, priority: -150, rules: forward },
        Chain { name: "postrouting", kind: "nat", hook: PostRouting, priority: 100, rules: masquerade },
    ]
}
