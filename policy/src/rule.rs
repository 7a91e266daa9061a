//! One rule: a host or a range, its ports and its protocol.

use std::fmt;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{HostPattern, Scope, Sources, Timestamp, Transport, scope};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    #[serde(flatten)]
    pub target: Target,
    /// The port ranges, sorted and not overlapping. ICMP has none.
    pub ports: Vec<PortRange>,
    /// If unset, the protocol is TLS for a host on port 443 and TCP otherwise.
    pub protocol: Option<Protocol>,
    #[serde(default, skip_serializing_if = "Sources::are_all")]
    pub from: Sources,
    /// For a host rule, the private range that its names must lead into. The range is open to no other rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Ipv4Net>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The preset that the rule came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preset: Option<String>,
    /// When a temporary rule ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Host(HostPattern),
    Cidr(Ipv4Net),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tls,
    Tcp,
    Udp,
    Icmp,
}

/// A range of ports that includes both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange(pub u16, pub u16);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("a port is a number from 1 to 65535, and a range is like 8000-8100")]
    Port,
    #[error("a protocol is tls, tcp, udp or icmp")]
    Protocol,
    #[error("icmp has no ports")]
    PortsOnIcmp,
    #[error("`tls` checks a name, and a cidr rule has none; use `tcp`, or a host rule")]
    TlsOnCidr,
    #[error("{0} is loopback, link-local, multicast or a cloud's metadata, which no rule can open")]
    Forbidden(Ipv4Net),
}

impl Rule {
    /// With no ports, the rule is for port 443.
    pub fn new(
        target: Target,
        mut ports: Vec<PortRange>,
        protocol: Option<Protocol>,
    ) -> Result<Self, RuleError> {
        match (&target, protocol) {
            (Target::Cidr(range), _) if scope(*range) == Scope::Forbidden => {
                return Err(RuleError::Forbidden(*range));
            }
            (Target::Cidr(_), Some(Protocol::Tls)) => return Err(RuleError::TlsOnCidr),
            (_, Some(Protocol::Icmp)) if !ports.is_empty() => return Err(RuleError::PortsOnIcmp),
            (_, Some(Protocol::Icmp)) => {}
            _ if ports.is_empty() => ports.push(HTTPS),
            _ => {}
        }
        ports.sort();
        ports.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1;
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        Ok(Self {
            target,
            ports,
            protocol,
            from: Sources::default(),
            within: None,
            description: None,
            preset: None,
            until: None,
        })
    }

    /// The protocol under which this rule lets a flow to `port` pass, if it does.
    pub fn admits(&self, transport: Transport, port: u16) -> Option<Protocol> {
        let protocol = self.protocol_on(port);
        let at_or_after = self.ports.partition_point(|range| range.1 < port);
        let on_port = protocol == Protocol::Icmp
            || self
                .ports
                .get(at_or_after)
                .is_some_and(|range| range.0 <= port);
        (on_port && protocol.transport() == transport).then_some(protocol)
    }

    /// The range that the rule names, as its `cidr` or its `within`.
    pub fn range(&self) -> Option<Ipv4Net> {
        match self.target {
            Target::Cidr(range) => Some(range),
            Target::Host(_) => self.within,
        }
    }

    /// Whether the rule has a key that makes it allow less.
    pub fn is_scoped(&self) -> bool {
        !self.from.are_all() || self.within.is_some()
    }

    pub(crate) fn protocol_on(&self, port: u16) -> Protocol {
        self.protocol.unwrap_or(match self.target {
            Target::Host(_) if port == HTTPS.0 => Protocol::Tls,
            _ => Protocol::Tcp,
        })
    }

    /// The rule as it is written in a cluster file.
    pub fn to_yaml(&self) -> String {
        let mut yaml = match &self.target {
            Target::Host(host) if host.as_str().contains('*') => format!("{{host: \"{host}\""),
            Target::Host(host) => format!("{{host: {host}"),
            Target::Cidr(range) => format!("{{cidr: {range}"),
        };
        if !self.ports.is_empty() && self.ports != [HTTPS] {
            let ports: Vec<String> = self.ports.iter().map(PortRange::to_string).collect();
            yaml += &format!(", ports: [{}]", ports.join(", "));
        }
        if let Some(protocol) = self.protocol {
            yaml += &format!(", protocol: {protocol}");
        }
        if let Some(range) = self.within {
            yaml += &format!(", within: {range}");
        }
        if !self.from.are_all() {
            yaml += &format!(", from: {}", self.from);
        }
        yaml + "}"
    }
}

const HTTPS: PortRange = PortRange(443, 443);

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_yaml())?;
        self.preset
            .iter()
            .try_for_each(|preset| write!(f, " of preset {preset}"))?;
        self.description
            .iter()
            .try_for_each(|text| write!(f, " ({text})"))?;
        self.until
            .iter()
            .try_for_each(|_| f.write_str(", temporary"))
    }
}

impl Protocol {
    pub const NAMES: [(&str, Self); 4] = [
        ("tls", Self::Tls),
        ("tcp", Self::Tcp),
        ("udp", Self::Udp),
        ("icmp", Self::Icmp),
    ];

    pub fn transport(self) -> Transport {
        match self {
            Self::Tls | Self::Tcp => Transport::Tcp,
            Self::Udp => Transport::Udp,
            Self::Icmp => Transport::Icmp,
        }
    }
}

impl FromStr for Protocol {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let known = Self::NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text));
        known
            .map(|(_, protocol)| *protocol)
            .ok_or(RuleError::Protocol)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

impl FromStr for PortRange {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        match [first, last].map(|port| port.trim().parse()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Self(first, last)),
            _ => Err(RuleError::Port),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == self.1 {
            write!(f, "{}", self.0)
        } else {
            write!(f, "{}-{}", self.0, self.1)
        }
    }
}
