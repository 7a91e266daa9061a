//! Links, addresses, routes and routing rules.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use futures_util::TryStreamExt;
use ipnet::{IpNet, Ipv4Net};
use nix::libc;
use rtnetlink::packet_core::DefaultNla;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{AfSpecInet, AfSpecUnspec, LinkAttribute};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

pub struct Netlink(Handle);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub destination: IpNet,
    pub target: Target,
    pub metric: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Link(u32),
    /// Go on with the next rule.
    Throw,
    Unreachable,
}

pub struct RoutingRule {
    pub priority: u32,
    pub table: u32,
    pub conditions: Vec<RuleAttribute>,
}

impl Netlink {
    pub fn connect() -> io::Result<Self> {
        // Strict checking makes the kernel filter a dump, so that a host with a million routes costs nothing.
        let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Brings a TUN device up with `address` and no other, and returns its index.
    pub async fn bring_up(&self, name: &str, address: Ipv4Net) -> io::Result<u32> {
        let index = nix::net::if_::if_nametoindex(name)?;
        let link = LinkUnspec::new_with_index(index).mtu(crate::MTU.into()).up().build();
        self.0.link().set(link).execute().await.map_err(system)?;
        // Adding comes first, since a link that loses its last address loses its routes.
        let add = self.0.address().add(index, address.addr().into(), address.prefix_len());
        add.replace().execute().await.map_err(system)?;
        for found in self.ipv4_addresses().await? {
            if found.header.index == index && local_address(&found) != Some(address.addr()) {
                self.0.address().del(found).execute().await.map_err(system)?;
            }
        }
        Ok(index)
    }

    pub async fn delete_link(&self, name: &str) -> io::Result<()> {
        let Ok(index) = nix::net::if_::if_nametoindex(name) else { return Ok(()) };
        self.0.link().del(index).execute().await.map_err(system)
    }

    pub async fn local_addresses(&self) -> io::Result<Vec<Ipv4Addr>> {
        Ok(self.ipv4_addresses().await?.iter().filter_map(local_address).collect())
    }

    /// Sets `net.ipv4.conf.NAME.src_valid_mark`, which Talos does not let an extension write under `/proc`.
    pub async fn set_src_valid_mark(&self, name: &str, on: bool) -> io::Result<()> {
        const INET_CONF: u16 = 1;
        const SRC_VMARK: u16 = 24;
        let Ok(index) = nix::net::if_::if_nametoindex(name) else { return Ok(()) };
        let setting = [&8u16.to_ne_bytes()[..], &SRC_VMARK.to_ne_bytes(), &u32::from(on).to_ne_bytes()].concat();
        let settings = AfSpecUnspec::Inet(vec![AfSpecInet::Other(DefaultNla::new(INET_CONF, setting))]);
        let link =
            LinkUnspec::new_with_index(index).append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![settings]));
        self.0.link().set(link.build()).execute().await.map_err(system)
    }

    /// Makes `table` hold exactly `routes` for one family. New ones come before stale ones go.
    pub async fn set_routes(&self, family: AddressFamily, table: u32, routes: &[Route]) -> io::Result<()> {
        for route in routes {
            self.0.route().add(route.message(table)?).replace().execute().await.map_err(system)?;
        }
        let mut query = RouteMessage::default();
        query.header.address_family = family;
        query.attributes.push(RouteAttribute::Table(table));
        let found: Vec<RouteMessage> = match self.0.route().get(query).execute().try_collect().await.map_err(system) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            found => found?,
        };
        for mut found in found {
            let ours =
                found.header.address_family == family && found.attributes.contains(&RouteAttribute::Table(table));
            if ours && !routes.iter().any(|route| route.is(&found)) {
                found.header.flags = Default::default();
                self.0.route().del(found).execute().await.map_err(system)?;
            }
        }
        Ok(())
    }

    pub async fn add_rule(&self, family: AddressFamily, rule: &RoutingRule) -> io::Result<()> {
        let mut request = self.0.rule().add();
        *request.message_mut() = rule.message(family);
        ignoring(libc::EEXIST, request.execute().await)
    }

    pub async fn delete_rule(&self, family: AddressFamily, rule: &RoutingRule) -> io::Result<()> {
        ignoring(libc::ENOENT, self.0.rule().del(rule.message(family)).execute().await)
    }

    async fn ipv4_addresses(&self) -> io::Result<Vec<AddressMessage>> {
        let mut request = self.0.address().get();
        request.message_mut().header.family = AddressFamily::Inet;
        request.execute().try_collect().await.map_err(system)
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
        found.header.destination_prefix_length == self.destination.prefix_len()
            && (self.destination.prefix_len() == 0 || found.attributes.contains(&network))
            && found.attributes.contains(&RouteAttribute::Priority(self.metric))
    }
}

impl RoutingRule {
    fn message(&self, family: AddressFamily) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.family = family;
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![RuleAttribute::Priority(self.priority), RuleAttribute::Table(self.table)];
        message.attributes.extend(self.conditions.iter().cloned());
        message
    }
}

fn local_address(message: &AddressMessage) -> Option<Ipv4Addr> {
    message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::Local(IpAddr::V4(address)) => Some(*address),
        _ => None,
    })
}

fn system(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        other => io::Error::other(other),
    }
}

fn ignoring(errno: i32, result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    result.map_err(system).or_else(|cause| if cause.raw_os_error() == Some(errno) { Ok(()) } else { Err(cause) })
}
