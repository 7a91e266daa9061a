//! Makes a host that was no router forward for the tunnel, and for nothing else.
//!
//! Forwarding is turned on link by link, so `net.ipv4.ip_forward` stays the administrator's to set. It outlives a crash
//! and the gateway's nftables table does not, so routing rules fence it in. They stay until a clean stop.

use std::collections::BTreeSet;
use std::fs;
use std::io;

use ipnet::Ipv4Net;
use rtnetlink::packet_route::AddressFamily::Inet;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute};

use super::gateway::DEVICE;
use super::route::{LOCAL_TABLE, MAIN_TABLE, Routing, RoutingRule};
use crate::error::{During, Error};

const IP_FORWARD: &str = "/proc/sys/net/ipv4/ip_forward";
const LINKS: &str = "/proc/sys/net/ipv4/conf";
/// The first rule's. They come before the host's own, any of which could route a stranger's packet. What passes the fence
/// then goes through those as usual.
const PRIORITY: u32 = 1;

pub struct Fence {
    range: Ipv4Net,
    /// The links that forward only because of the gateway.
    turned_on: BTreeSet<String>,
}

/// Whether the administrator has made this host a router.
pub fn host_is_a_router() -> Result<bool, Error> {
    Ok(fs::read_to_string(IP_FORWARD)
        .during("read net.ipv4.ip_forward")?
        .trim()
        != "0")
}

pub fn stop_routing() -> Result<(), Error> {
    fs::write(IP_FORWARD, "0").during("set net.ipv4.ip_forward=0")
}

impl Fence {
    /// Takes over the fence of a gateway that was killed, if there is one. It changes nothing until [`Self::mend`].
    pub fn new(routing: &Routing, range: Ipv4Net) -> Result<Self, Error> {
        let is_left_over = routing
            .has_rule_like(&blackhole())
            .during("read the routing rules")?;
        Ok(Self {
            range,
            turned_on: if is_left_over {
                links()?
            } else {
                BTreeSet::new()
            },
        })
    }

    /// Returns whether a rule was missing. A link that appears later is turned on here too.
    pub fn mend(&mut self, routing: &Routing) -> Result<bool, Error> {
        let mut changed = false;
        for rule in self.rules() {
            changed |= routing
                .add_rule(Inet, &rule)
                .during("install the routing rules")?;
        }
        // A kernel with no VRFs refuses this rule, and has no need of it.
        let _ = routing.add_rule(Inet, &own_addresses_in_vrfs());
        let links = links()?;
        self.turned_on.retain(|link| links.contains(link));
        for link in links {
            if turn_on(&link)? {
                self.turned_on.insert(link);
            }
        }
        Ok(changed)
    }

    /// Forwarding goes off first. If that fails the rules stay.
    pub fn remove(self, routing: &Routing) -> Result<(), Error> {
        if !host_is_a_router()? {
            for link in &self.turned_on {
                set_forwarding(link, "0").during(&format!("turn forwarding off on {link}"))?;
            }
        }
        for rule in self.rules().iter().rev() {
            routing
                .delete_rule(Inet, rule)
                .during("remove the routing rules")?;
        }
        let _ = routing.delete_rule(Inet, &own_addresses_in_vrfs());
        Ok(())
    }

    /// The routing rules in the order in which they are added. The rule that stops packets comes last.
    fn rules(&self) -> [RoutingRule; 5] {
        let past_the_fence = PRIORITY + 5;
        [
            RoutingRule::new(past_the_fence, RuleAction::Nop),
            RoutingRule::new(PRIORITY, RuleAction::Goto)
                .with(RuleAttribute::Iifname(DEVICE.into()))
                .with(RuleAttribute::Goto(past_the_fence)),
            // The tunnel range is reached only by the device's own route, which goes when the gateway does.
            RoutingRule::lookup(PRIORITY + 1, MAIN_TABLE)
                .to(self.range)
                .with(RuleAttribute::SuppressPrefixLen(
                    u32::from(self.range.prefix_len()) - 1,
                )),
            // A host with VRFs looks its own addresses up only after the fence, and would be cut off.
            RoutingRule::lookup(PRIORITY + 2, LOCAL_TABLE),
            blackhole(),
        ]
    }
}

/// The link of the default route, if it does not forward. Replies that come in by it would be dropped.
pub fn uplink_that_does_not_forward() -> Result<Option<String>, Error> {
    let routes = fs::read_to_string("/proc/net/route").during("read the routes")?;
    let link_of_default = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [link, "00000000", _, _, _, _, _, "00000000", ..] => Some(link.to_owned()),
        _ => None,
    };
    Ok(routes
        .lines()
        .find_map(link_of_default)
        .filter(|link| is_off(link)))
}

fn is_off(link: &str) -> bool {
    fs::read_to_string(format!("{LINKS}/{link}/forwarding")).is_ok_and(|value| value.trim() == "0")
}

/// Returns whether the link did not forward before.
pub fn turn_on(link: &str) -> Result<bool, Error> {
    let is_off = is_off(link);
    if is_off {
        set_forwarding(link, "1").during("turn forwarding on (/proc/sys/net must be writable)")?;
    }
    Ok(is_off)
}

/// A VRF has its local routes in its own table. Each is a /32.
fn own_addresses_in_vrfs() -> RoutingRule {
    RoutingRule::new(PRIORITY + 3, RuleAction::ToTable)
        .with(RuleAttribute::L3MDev(true))
        .with(RuleAttribute::SuppressPrefixLen(31))
}

/// Drops all that the host did not send itself.
fn blackhole() -> RoutingRule {
    RoutingRule::new(PRIORITY + 4, RuleAction::Blackhole)
        .with(RuleAttribute::Iifname("lo".into()))
        .inverted()
}

fn links() -> Result<BTreeSet<String>, Error> {
    let names = fs::read_dir(LINKS).during("list the links")?.flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names
        .filter(|name| !["all", "default", "lo"].contains(&name.as_str()))
        .collect())
}

/// A link that has gone meanwhile needs nothing.
fn set_forwarding(link: &str, value: &str) -> io::Result<()> {
    match fs::write(format!("{LINKS}/{link}/forwarding"), value) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
