//! Reads a destination as people type it: a URL, or a host, pattern, address or range with an optional port.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::Protocol::{Tcp, Tls, Udp};
use crate::{NameError, PortRange, Protocol, Rule, RuleError, Target};

/// The known URL schemes, each with its usual port. The protocol is `Tls` only if the connection opens with a
/// ClientHello.
const SCHEMES: &[(&str, u16, Protocol)] = &[
    ("amqp", 5672, Tcp),
    ("amqps", 5671, Tls),
    ("docker", 443, Tls),
    ("ftp", 21, Tcp),
    ("ftps", 990, Tls),
    ("git", 9418, Tcp),
    ("git+https", 443, Tls),
    ("git+ssh", 22, Tcp),
    ("http", 80, Tcp),
    ("https", 443, Tls),
    ("imap", 143, Tcp),
    ("imaps", 993, Tls),
    ("ldap", 389, Tcp),
    ("ldaps", 636, Tls),
    ("mongodb", 27017, Tcp),
    ("mqtt", 1883, Tcp),
    ("mqtts", 8883, Tls),
    ("mysql", 3306, Tcp),
    ("nats", 4222, Tcp),
    ("ntp", 123, Udp),
    ("oci", 443, Tls),
    ("postgres", 5432, Tcp),
    ("postgresql", 5432, Tcp),
    ("redis", 6379, Tcp),
    ("rediss", 6379, Tls),
    ("rsync", 873, Tcp),
    ("sftp", 22, Tcp),
    ("smtp", 25, Tcp),
    ("smtps", 465, Tls),
    ("ssh", 22, Tcp),
    ("ws", 80, Tcp),
    ("wss", 443, Tls),
];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidDestination {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Rule(#[from] RuleError),
    #[error(transparent)]
    Repository(#[from] crate::RepositoryError),
    #[error("it must be one host or address and one port, with no wildcard or range")]
    NotOne,
    #[error("the port of {0}:// is not known; add it, as in {0}://HOST:PORT")]
    NoPort(String),
}

pub(crate) struct ParsedDestination {
    pub target: Target,
    pub ports: Option<PortRange>,
    /// The protocol that the URL's scheme implies, if any.
    pub protocol: Option<Protocol>,
}

impl ParsedDestination {
    pub fn parse(text: &str) -> Result<Self, InvalidDestination> {
        let text = text.trim().to_lowercase();
        let is_scheme = |scheme: &str| {
            scheme
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let (scheme, rest) = text
            .split_once("://")
            .filter(|(scheme, _)| is_scheme(scheme))
            .unwrap_or(("", &text));
        let is_range = scheme.is_empty()
            && rest
                .split(':')
                .next()
                .is_some_and(|range| range.parse::<Ipv4Net>().is_ok());
        let authority = if is_range {
            rest
        } else {
            rest.split(['/', '\\', '?', '#']).next().unwrap_or(rest)
        };
        let authority = authority.rsplit('@').next().unwrap_or(authority);

        let known = SCHEMES.iter().find(|(name, ..)| *name == scheme);
        let (host, ports) = match (authority.split_once(':'), known) {
            (Some((host, ports)), _) => (host, Some(ports.parse()?)),
            (None, Some(&(_, port, _))) => (authority, Some(PortRange(port, port))),
            (None, None) if scheme.is_empty() => (authority, None),
            (None, None) => return Err(InvalidDestination::NoPort(scheme.into())),
        };
        let target = match host
            .parse()
            .or_else(|_| host.parse::<Ipv4Addr>().map(Ipv4Net::from))
        {
            Ok(range) => Target::Cidr(Ipv4Net::trunc(&range)),
            Err(_) => Target::Host(host.parse()?),
        };
        // `tcp://`, `udp://` and `tls://` name a protocol and no port.
        let protocol = known
            .map(|(.., protocol)| *protocol)
            .or_else(|| scheme.parse().ok());
        // An address has no name to check.
        let protocol = if protocol == Some(Tls) && matches!(target, Target::Cidr(_)) {
            Some(Tcp)
        } else {
            protocol
        };
        Ok(Self {
            target,
            ports,
            protocol,
        })
    }
}

impl Rule {
    /// The rule for a destination as people type it. `protocol` outranks a URL's scheme.
    pub fn for_destination(
        text: &str,
        protocol: Option<Protocol>,
    ) -> Result<Self, InvalidDestination> {
        let typed = ParsedDestination::parse(text)?;
        let mut rule = Self::new(typed.target, typed.ports.into_iter().collect(), protocol)?;
        if let (None, Some(PortRange(port, _))) = (protocol, typed.ports) {
            rule.protocol = typed
                .protocol
                .filter(|implied| *implied != rule.protocol_on(port));
        }
        Ok(rule)
    }
}
