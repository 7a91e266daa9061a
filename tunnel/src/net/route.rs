//! Links, addresses, routes and routing rules.
//!
//! What is already right is left alone, so that a set-up can be repeated often. Each change says whether it was needed.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use nix::libc;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE,
};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{AfSpecInet, AfSpecUnspec, LinkAttribute, LinkFlags};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::{AddressMessageBuilder, LinkUnspec, RouteMessageBuilder};

use super::netlink::{Netlink, encode};

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

const EVERY_LINK: u32 = 0;
/// A metric above any that another program would choose.
const LAST_RESORT: u32 = 0x7443_0000;

pub struct Routing(Netlink);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub destination: IpNet,
    pub target: Target,
    pub metric: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Link(u32),
    /// The lookup goes on with the next routing rule.
    Throw,
    Unreachable,
}

#[derive(Clone)]
pub struct RoutingRule(RuleMessage);

impl Routing {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        // Strict checking makes the kernel filter a dump, so that a host with a million routes costs nothing.
        netlink.0.set_netlink_get_strict_chk(true)?;
        Ok(Self(netlink))
    }

    /// Brings a TUN device up, with `address` and no other.
    pub fn bring_up(&self, link: u32, address: Option<Ipv4Net>) -> io::Result<bool> {
        let mtu = u32::from(crate::MTU);
        let found = self.ask(
            Message::GetLink(LinkUnspec::new_with_index(link).build()),
            NLM_F_ACK,
        )?;
        let is_up = matches!(&found[..], [Message::NewLink(found)]
            if found.header.flags.contains(LinkFlags::Up) && found.attributes.contains(&LinkAttribute::Mtu(mtu)));
        if !is_up {
            self.change(
                Message::SetLink(LinkUnspec::new_with_index(link).mtu(mtu).up().build()),
                0,
            )?;
        }
        let mut changed = !is_up;
        // Adding comes first, since a link that loses its last address loses its routes.
        if let Some(address) = address {
            let new = AddressMessageBuilder::<Ipv4Addr>::new()
                .index(link)
                .address(address.addr(), address.prefix_len());
            changed |= self.add(Message::NewAddress(new.build()))?;
        }
        for found in self.ipv4_addresses(link)? {
            if local_address(&found) != address.map(|address| address.addr()) {
                changed |= self.delete(Message::DelAddress(found))?;
            }
        }
        Ok(changed)
    }

    pub fn delete_link(&self, name: &str) -> io::Result<()> {
        let Ok(link) = if_nametoindex(name) else {
            return Ok(());
        };
        self.change(
            Message::DelLink(LinkUnspec::new_with_index(link).build()),
            0,
        )
    }

    pub fn local_addresses(&self) -> io::Result<Vec<Ipv4Addr>> {
        Ok(self
            .ipv4_addresses(EVERY_LINK)?
            .iter()
            .filter_map(local_address)
            .collect())
    }

    /// Sets `net.ipv4.conf.NAME.src_valid_mark`, which Talos does not let an extension write under `/proc`.
    pub fn set_src_valid_mark(&self, name: &str, on: bool) -> io::Result<()> {
        const INET_CONF: u16 = 1;
        const SRC_VMARK: u16 = 24;
        let Ok(link) = if_nametoindex(name) else {
            return Ok(());
        };
        let setting = [
            &8u16.to_ne_bytes()[..],
            &SRC_VMARK.to_ne_bytes(),
            &u32::from(on).to_ne_bytes(),
        ]
        .concat();
        let settings =
            AfSpecUnspec::Inet(vec![AfSpecInet::Other(DefaultNla::new(INET_CONF, setting))]);
        let link = LinkUnspec::new_with_index(link)
            .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![settings]));
        self.change(Message::SetLink(link.build()), 0)
    }

    /// Adds a route, unless `table` has one with the same destination and metric.
    pub fn add_route(&self, table: u32, route: Route) -> io::Result<bool> {
        self.add(Message::NewRoute(route.message(table)?))
    }

    /// Makes `table` hold exactly `routes` for one family. New routes are added before stale ones are deleted.
    pub fn set_routes(
        &self,
        family: AddressFamily,
        table: u32,
        routes: &[Route],
    ) -> io::Result<bool> {
        let mut changed = false;
        let before = self.routes(family, table)?;
        for route in routes
            .iter()
            .filter(|route| !before.iter().any(|found| route.is(found)))
        {
            self.change(
                Message::NewRoute(route.message(table)?),
                NLM_F_CREATE | NLM_F_REPLACE,
            )?;
            changed = true;
        }
        let after = if changed {
            self.routes(family, table)?
        } else {
            before
        };
        for mut stale in after
            .into_iter()
            .filter(|found| !routes.iter().any(|route| route.is(found)))
        {
            stale.header.flags = Default::default();
            changed |= self.delete(Message::DelRoute(stale))?;
        }
        Ok(changed)
    }

    pub fn add_rule(&self, family: AddressFamily, rule: &RoutingRule) -> io::Result<bool> {
        let mut message = rule.message(family);
        // systemd-networkd deletes the rules that it did not make, except the kernel's.
        message
            .attributes
            .push(RuleAttribute::Protocol(RouteProtocol::Kernel));
        self.add(Message::NewRule(message))
    }

    /// Deletes every copy of a rule.
    pub fn delete_rule(&self, family: AddressFamily, rule: &RoutingRule) -> io::Result<()> {
        while self.delete(Message::DelRule(rule.message(family)))? {}
        Ok(())
    }

    /// Whether some IPv4 rule has the priority and the action of `rule`.
    pub fn has_rule_like(&self, RoutingRule(rule): &RoutingRule) -> io::Result<bool> {
        Ok(!self.rules_like(rule)?.is_empty())
    }

    /// Makes the IPv4 rules with the priority of `rule` be exactly one copy of it for each of `sources`.
    pub fn set_rule_sources(&self, rule: &RoutingRule, sources: &[Ipv4Net]) -> io::Result<bool> {
        let mut changed = false;
        for found in self.rules_like(&rule.0)? {
            let is_from = |range: &Ipv4Net| {
                found.header.src_len == range.prefix_len()
                    && found
                        .attributes
                        .contains(&RuleAttribute::Source(range.network().into()))
            };
            if !sources.iter().any(is_from) {
                changed |= self.delete(Message::DelRule(found))?;
            }
        }
        for range in sources {
            changed |= self.add_rule(AddressFamily::Inet, &rule.clone().from(*range))?;
        }
        Ok(changed)
    }

    fn rules_like(&self, rule: &RuleMessage) -> io::Result<Vec<RuleMessage>> {
        let mut query = RuleMessage::default();
        query.header.family = AddressFamily::Inet;
        let if_like = |found| match found {
            Message::NewRule(found)
                if found.header.action == rule.header.action
                    && found.attributes.contains(&rule.attributes[0]) =>
            {
                Some(found)
            }
            _ => None,
        };
        Ok(self
            .ask(Message::GetRule(query), NLM_F_DUMP)?
            .into_iter()
            .filter_map(if_like)
            .collect())
    }

    /// Gives the main table an IPv4 default route out of `link` if it has no other, and takes that away if it has.
    pub fn set_last_resort(&self, link: Option<u32>) -> io::Result<()> {
        let route = |link| Route {
            destination: Ipv4Net::default().into(),
            target: Target::Link(link),
            metric: LAST_RESORT,
        };
        let (ours, others): (Vec<_>, Vec<_>) = self
            .routes(AddressFamily::Inet, MAIN_TABLE)?
            .into_iter()
            .filter(|found| found.header.destination_prefix_length == 0)
            .partition(|found| {
                found
                    .attributes
                    .contains(&RouteAttribute::Priority(LAST_RESORT))
            });
        let wanted = link.filter(|_| others.is_empty()).map(route);
        for mut stale in ours
            .into_iter()
            .filter(|found| wanted.is_none_or(|it| !it.is(found)))
        {
            stale.header.flags = Default::default();
            self.delete(Message::DelRoute(stale))?;
        }
        wanted.map_or(Ok(()), |route| self.add_route(MAIN_TABLE, route).map(drop))
    }

    /// The first link that has an address in one of `ranges`.
    pub fn link_in(&self, ranges: &[Ipv4Net]) -> io::Result<Option<u32>> {
        let is_inside = |found: &&AddressMessage| {
            local_address(found)
                .is_some_and(|address| ranges.iter().any(|range| range.contains(&address)))
        };
        Ok(self
            .ipv4_addresses(EVERY_LINK)?
            .iter()
            .find(is_inside)
            .map(|found| found.header.index))
    }

    fn routes(&self, family: AddressFamily, table: u32) -> io::Result<Vec<RouteMessage>> {
        let mut query = RouteMessage::default();
        query.header.address_family = family;
        query.attributes.push(RouteAttribute::Table(table));
        let is_wanted = |route: &RouteMessage| {
            route.header.address_family == family
                && route.attributes.contains(&RouteAttribute::Table(table))
        };
        let found = self.ask(Message::GetRoute(query), NLM_F_DUMP)?.into_iter();
        let routes = found.filter_map(|found| {
            if let Message::NewRoute(route) = found {
                Some(route)
            } else {
                None
            }
        });
        Ok(routes.filter(is_wanted).collect())
    }

    fn ipv4_addresses(&self, link: u32) -> io::Result<Vec<AddressMessage>> {
        let query = AddressMessageBuilder::<Ipv4Addr>::new().index(link).build();
        let found = self
            .ask(Message::GetAddress(query), NLM_F_DUMP)?
            .into_iter();
        Ok(found
            .filter_map(|found| {
                if let Message::NewAddress(address) = found {
                    Some(address)
                } else {
                    None
                }
            })
            .collect())
    }

    fn add(&self, request: Message) -> io::Result<bool> {
        was_needed(
            self.change(request, NLM_F_CREATE | NLM_F_EXCL),
            &[libc::EEXIST],
        )
    }

    fn delete(&self, request: Message) -> io::Result<bool> {
        was_needed(
            self.change(request, 0),
            &[libc::ENOENT, libc::ESRCH, libc::EADDRNOTAVAIL],
        )
    }

    fn change(&self, request: Message, flags: u16) -> io::Result<()> {
        self.ask(request, NLM_F_ACK | flags).map(drop)
    }

    fn ask(&self, request: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut answers = Vec::new();
        self.0
            .exchange(&encode(request, flags), |answer| answers.push(answer))?;
        Ok(answers)
    }
}

impl Route {
    fn message(&self, table: u32) -> io::Result<RouteMessage> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(self.destination.network(), self.destination.prefix_len())
            .map_err(io::Error::other)?
            .table_id(table)
            .priority(self.metric);
        let route = match self.target {
            Target::Link(index) => route.output_interface(index),
            Target::Throw => route.kind(RouteType::Throw),
            Target::Unreachable => route.kind(RouteType::Unreachable),
        };
        Ok(route.build())
    }

    fn is(&self, found: &RouteMessage) -> bool {
        let network = RouteAttribute::Destination(RouteAddress::from(self.destination.network()));
        let has_target = match self.target {
            Target::Link(index) => found.attributes.contains(&RouteAttribute::Oif(index)),
            Target::Throw => found.header.kind == RouteType::Throw,
            Target::Unreachable => found.header.kind == RouteType::Unreachable,
        };
        has_target
            && found.header.destination_prefix_length == self.destination.prefix_len()
            && (self.destination.prefix_len() == 0 || found.attributes.contains(&network))
            && found
                .attributes
                .contains(&RouteAttribute::Priority(self.metric))
    }
}

/// The builder's methods use the words of `ip rule`.
impl RoutingRule {
    pub fn new(priority: u32, action: RuleAction) -> Self {
        let mut message = RuleMessage::default();
        message.header.action = action;
        Self(message).with(RuleAttribute::Priority(priority))
    }

    pub fn lookup(priority: u32, table: u32) -> Self {
        Self::new(priority, RuleAction::ToTable).with(RuleAttribute::Table(table))
    }

    pub fn with(mut self, attribute: RuleAttribute) -> Self {
        self.0.attributes.push(attribute);
        self
    }

    pub fn to(mut self, range: Ipv4Net) -> Self {
        self.0.header.dst_len = range.prefix_len();
        self.with(RuleAttribute::Destination(range.network().into()))
    }

    pub fn from(mut self, range: Ipv4Net) -> Self {
        self.0.header.src_len = range.prefix_len();
        self.with(RuleAttribute::Source(range.network().into()))
    }

    pub fn inverted(mut self) -> Self {
        self.0.header.flags |= RuleFlags::Invert;
        self
    }

    fn message(&self, family: AddressFamily) -> RuleMessage {
        let mut message = self.0.clone();
        message.header.family = family;
        message
    }
}

fn local_address(message: &AddressMessage) -> Option<Ipv4Addr> {
    message
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            AddressAttribute::Local(IpAddr::V4(address)) => Some(*address),
            _ => None,
        })
}

/// `already_so` are the errors by which the kernel says that there was nothing to do.
fn was_needed(change: io::Result<()>, already_so: &[i32]) -> io::Result<bool> {
    match change {
        Err(cause)
            if cause
                .raw_os_error()
                .is_some_and(|errno| already_so.contains(&errno)) =>
        {
            Ok(false)
        }
        other => other.map(|()| true),
    }
}
