//! What a cluster allows, and the verdicts that follow.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::index::{CidrIndex, HostIndex};
use crate::{Hello, HostName, OffLimits, Protocol, Rule, Scope, Target, Timestamp, scope};

/// A cluster's policy as the hub sends it and a gateway stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub mode: Mode,
    pub rules: Vec<Rule>,
    /// Where the cluster's nodes live. No tunnel leads there.
    pub nodes: Vec<Ipv4Net>,
    /// Other ranges that nodes reach without the tunnel.
    pub direct: Vec<Ipv4Net>,
    pub endpoint: Option<Endpoint>,
    /// The ranges of the cluster's pods and services.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<Ipv4Net>,
    /// The ranges that gateways keep from every cluster. Only a policy that is evaluated outside a gateway needs them,
    /// since a gateway knows its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub off_limits: Vec<Ipv4Net>,
}

/// The name of the cluster's own API, which always resolves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: HostName,
    /// The addresses that the name resolves to. If there are none, the upstream resolver is asked.
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Lets through what only lacks a rule.
    Observe,
    /// Nodes get no tunnel.
    Bypass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub address: Ipv4Addr,
    /// The port, which is zero for ICMP.
    pub port: u16,
    pub transport: Transport,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Allowed by this rule and, if it is a host rule, under this name.
    Allow(Arc<Rule>, Option<HostName>),
    /// A `tls` rule may allow the flow. The ClientHello decides.
    NeedHello,
    Deny(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    NoRule,
    NoGrant,
    NameNotGranted,
    NoServerName,
    NotTls,
    HelloTooLong,
    HelloTooSlow,
    Private,
    Forbidden,
    TooManyFlows,
    TooManyHellos,
}

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub nodes: Vec<Ipv4Net>,
    pub endpoint: Option<Endpoint>,
    /// When the first temporary rule ends, and the policy must be made again.
    pub good_until: Option<Timestamp>,
    pub(crate) subnets: Vec<Ipv4Net>,
    pub(crate) off_limits: OffLimits,
    direct: Vec<Ipv4Net>,
    rules: Vec<Arc<Rule>>,
    hosts: HostIndex,
    cidrs: CidrIndex,
}

impl Policy {
    /// The policy at `now`, with none of the rules that have ended by then.
    pub fn new(egress: Egress, now: Timestamp) -> Self {
        let Egress {
            mode,
            mut rules,
            nodes,
            direct,
            endpoint,
            subnets,
            off_limits,
        } = egress;
        rules.retain(|rule| rule.until.is_none_or(|until| now < until));
        let good_until = rules.iter().filter_map(|rule| rule.until).min();
        let mut hosts = HostIndex::default();
        let mut cidrs = CidrIndex::default();
        for (id, rule) in rules.iter().enumerate() {
            match &rule.target {
                Target::Host(pattern) => hosts.insert(pattern, id),
                Target::Cidr(range) => cidrs.insert(*range, id),
            }
        }
        Self {
            mode,
            nodes,
            endpoint,
            good_until,
            subnets,
            off_limits: OffLimits::new(&off_limits),
            direct,
            rules: rules.into_iter().map(Arc::new).collect(),
            hosts,
            cidrs,
        }
    }

    /// Whether a name may be looked up: some rule names it, for whatever port.
    pub fn knows(&self, name: &HostName) -> bool {
        let mut known = self
            .endpoint
            .as_ref()
            .is_some_and(|endpoint| endpoint.name == *name);
        self.hosts.find(name, &mut |_| known = true);
        known
    }

    /// Whether `address` may stand in the answer to a look-up. Whoever runs a name can point it anywhere.
    pub fn may_answer_with(&self, address: Ipv4Addr) -> bool {
        match self.shortest_opening_prefix(address) {
            Ok(_) => true,
            Err(reason) => reason == Reason::Private && self.is_in_direct_range(address),
        }
    }

    /// The verdict on a flow, by all that is known of it. The firewall and `explain` both ask here.
    ///
    /// `granted` are names that were resolved to its address, and `is_granted` knows of any other.
    pub fn decide(
        &self,
        to: Destination,
        off_limits: &OffLimits,
        hello: Option<&Hello>,
        granted: &[&HostName],
        is_granted: impl FnOnce(&HostName) -> bool,
    ) -> Verdict {
        if off_limits.contains(to.address) {
            return Verdict::Deny(Reason::Forbidden);
        }
        match (self.judge(to, granted.iter().copied()), hello) {
            (Verdict::NeedHello, Some(hello))
            | (Verdict::Deny(Reason::NoRule), Some(hello @ Hello::Name(_))) => {
                self.judge_hello(to, hello, is_granted)
            }
            (verdict, _) => verdict,
        }
    }

    /// The verdict on a flow's first packet. `granted` are the names that were resolved to its address.
    pub fn judge<'a>(
        &self,
        to: Destination,
        granted: impl IntoIterator<Item = &'a HostName>,
    ) -> Verdict {
        let shortest = match self.shortest_opening_prefix(to.address) {
            Ok(shortest) => shortest,
            Err(reason) => return Verdict::Deny(reason),
        };
        let mut ranges = self
            .cidrs
            .find(to.address, shortest)
            .map(|id| &self.rules[id]);
        if let Some(rule) = ranges.find(|rule| rule.admits(to.transport, to.port).is_some()) {
            return Verdict::Allow(rule.clone(), None);
        }
        let mut verdict = Verdict::Deny(Reason::NoGrant);
        for name in granted {
            match self.host_rule(name, to.transport, to.port) {
                Some((_, Protocol::Tls)) => verdict = Verdict::NeedHello,
                Some((rule, _)) => return Verdict::Allow(rule.clone(), Some(name.clone())),
                None if verdict != Verdict::NeedHello => verdict = Verdict::Deny(Reason::NoRule),
                None => {}
            }
        }
        verdict
    }

    /// The verdict once the ClientHello is read. Its name must be allowed, and granted for this very address.
    pub fn judge_hello(
        &self,
        to: Destination,
        hello: &Hello,
        is_granted: impl FnOnce(&HostName) -> bool,
    ) -> Verdict {
        let name = match (hello, self.shortest_opening_prefix(to.address)) {
            (_, Err(reason)) => return Verdict::Deny(reason),
            (Hello::Name(name), _) => name,
            (Hello::NoName, _) => return Verdict::Deny(Reason::NoServerName),
            (Hello::NotTls, _) => return Verdict::Deny(Reason::NotTls),
            (Hello::TooLong, _) => return Verdict::Deny(Reason::HelloTooLong),
        };
        match (
            self.host_rule(name, to.transport, to.port),
            is_granted(name),
        ) {
            (Some((rule, _)), true) => Verdict::Allow(rule.clone(), Some(name.clone())),
            // Under `observe` every look-up leaves a grant, so a rule for a name that has none would not help.
            (None, granted) if granted || self.mode != Mode::Observe => {
                Verdict::Deny(Reason::NoRule)
            }
            _ => Verdict::Deny(Reason::NameNotGranted),
        }
    }

    /// Whether what is denied for `reason` passes all the same.
    pub fn overlooks(&self, reason: Reason) -> bool {
        use Reason::{Forbidden, Private, TooManyFlows, TooManyHellos};
        self.mode == Mode::Observe
            && !matches!(reason, Forbidden | Private | TooManyFlows | TooManyHellos)
    }

    /// The first rule that allows `name` on a port. A rule that needs no ClientHello comes before one that does.
    pub fn host_rule(
        &self,
        name: &HostName,
        transport: Transport,
        port: u16,
    ) -> Option<(&Arc<Rule>, Protocol)> {
        let mut best = None;
        self.hosts.find(name, &mut |id| {
            let found = self.rules[id]
                .admits(transport, port)
                .map(|protocol| (protocol == Protocol::Tls, id, protocol));
            best = best.into_iter().chain(found).min();
        });
        best.map(|(_, id, protocol)| (&self.rules[id], protocol))
    }

    /// The first cidr rule for a port, whatever its range.
    pub(crate) fn cidr_rule_on(&self, transport: Transport, port: u16) -> Option<&Arc<Rule>> {
        self.rules.iter().find(|rule| {
            matches!(rule.target, Target::Cidr(_)) && rule.admits(transport, port).is_some()
        })
    }

    pub(crate) fn is_in_direct_range(&self, address: Ipv4Addr) -> bool {
        self.nodes
            .iter()
            .chain(&self.direct)
            .any(|range| range.contains(&address))
    }

    /// The shortest prefix that a CIDR rule may have to open `address`, or why nothing does.
    fn shortest_opening_prefix(&self, address: Ipv4Addr) -> Result<u8, Reason> {
        match scope(address) {
            Scope::Public => Ok(0),
            Scope::Forbidden => Err(Reason::Forbidden),
            Scope::Private(range) => {
                let shortest = range.prefix_len();
                self.cidrs
                    .find(address, shortest)
                    .next()
                    .map(|_| shortest)
                    .ok_or(Reason::Private)
            }
        }
    }
}

impl Mode {
    pub const NAMES: [(&str, Self); 3] = [
        ("enforce", Self::Enforce),
        ("observe", Self::Observe),
        ("bypass", Self::Bypass),
    ];
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

impl Reason {
    pub fn code(self) -> &'static str {
        match self {
            Self::NoRule => "no-rule",
            Self::NoGrant => "no-grant",
            Self::NameNotGranted => "name-not-granted",
            Self::NoServerName => "no-server-name",
            Self::NotTls => "not-tls",
            Self::HelloTooLong => "hello-too-long",
            Self::HelloTooSlow => "hello-too-slow",
            Self::Private => "private",
            Self::Forbidden => "forbidden",
            Self::TooManyFlows => "too-many-flows",
            Self::TooManyHellos => "too-many-hellos",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoRule => "no rule allows it",
            Self::NoGrant => "no allowed name resolved to this address, and no cidr rule allows it",
            Self::NameNotGranted => "the TLS server name did not resolve to this address",
            Self::NoServerName => "the ClientHello names no server",
            Self::NotTls => "the rule is for TLS, and this is not",
            Self::HelloTooLong => "the ClientHello is over the limit of 16 KiB",
            Self::HelloTooSlow => "no ClientHello came within the limit of 10 s",
            Self::Private => "a private address needs a cidr rule inside its range",
            Self::Forbidden => {
                "no rule can allow a node, the gateway, loopback or a link-local address"
            }
            Self::TooManyFlows => "the limit on open flows is reached",
            Self::TooManyHellos => "the node's unfinished ClientHellos are over the limit of 4 MiB",
        })
    }
}
