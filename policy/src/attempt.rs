//! Asks the policy about a connection that is not happening: one from the log, or one that an operator wonders about.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::{
    Destination, Hello, HostName, NameError, Policy, PortRange, Protocol, Reason, Rule, RuleError, Target, Verdict,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    /// The name that the cluster resolved, if it came by one.
    pub host: Option<HostName>,
    /// If unknown, some public address.
    pub address: Option<Ipv4Addr>,
    /// Zero for ICMP.
    pub port: u16,
    /// TLS means with a ClientHello that names `host`.
    pub protocol: Protocol,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidDestination {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Rule(#[from] RuleError),
    #[error("it must be one host or address and one port, with no wildcard or range")]
    NotOne,
}

impl Rule {
    /// The rule for a destination as people type it: a URL, or a host, pattern, address or range with an optional port.
    pub fn for_destination(text: &str, protocol: Option<Protocol>) -> Result<Self, InvalidDestination> {
        let text = text.trim().to_lowercase();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", &text));
        let is_range =
            scheme.is_empty() && rest.split(':').next().is_some_and(|range| range.parse::<Ipv4Net>().is_ok());
        let authority = if is_range { rest } else { rest.split(['/', '?', '#']).next().unwrap_or(rest) };
        let authority = authority.rsplit('@').next().unwrap_or(authority);
        let (host, port) = match (authority.split_once(':'), scheme) {
            (Some((host, port)), _) => (host, Some(port.parse()?)),
            (None, "http" | "ws") => (authority, Some(PortRange(80, 80))),
            (None, "ssh") => (authority, Some(PortRange(22, 22))),
            (None, _) => (authority, None),
        };
        let target = match host.parse().or_else(|_| host.parse::<Ipv4Addr>().map(Ipv4Net::from)) {
            Ok(range) => Target::Cidr(Ipv4Net::trunc(&range)),
            Err(_) => Target::Host(host.parse()?),
        };
        let is_tls = scheme == "https" && port.is_some_and(|port| port.0 != 443) && matches!(target, Target::Host(_));
        Ok(Self::new(target, port.into_iter().collect(), protocol.or(is_tls.then_some(Protocol::Tls)))?)
    }
}

impl Attempt {
    pub fn parse(text: &str, protocol: Option<Protocol>) -> Result<Self, InvalidDestination> {
        let asks_tls = protocol == Some(Protocol::Tls);
        let rule = match Rule::for_destination(text, protocol.filter(|_| !asks_tls)) {
            // No rule can be made for it, and it can still be asked about.
            Err(InvalidDestination::Rule(RuleError::Forbidden(range))) => {
                return Ok(Self { host: None, address: Some(range.addr()), port: 443, protocol: Protocol::Tcp });
            }
            rule => rule?,
        };
        let (host, address) = match &rule.target {
            Target::Host(pattern) => (Some(pattern.as_str().parse().or(Err(InvalidDestination::NotOne))?), None),
            Target::Cidr(range) if range.prefix_len() == 32 => (None, Some(range.addr())),
            Target::Cidr(_) => return Err(InvalidDestination::NotOne),
        };
        let port = match rule.ports.first() {
            Some(PortRange(first, last)) if first != last => return Err(InvalidDestination::NotOne),
            ports => ports.map_or(0, |range| range.0),
        };
        Ok(Self { host, address, port, protocol: if asks_tls { Protocol::Tls } else { rule.protocol_on(port) } })
    }

    /// The narrowest rule that allows it, if any can.
    pub fn rule(&self) -> Option<Rule> {
        let (target, protocol) = match (&self.host, self.protocol) {
            (Some(host), protocol) => (Target::Host(host.into()), protocol),
            (None, Protocol::Tls) => (Target::Cidr(self.address?.into()), Protocol::Tcp),
            (None, protocol) => (Target::Cidr(self.address?.into()), protocol),
        };
        let ports = if protocol == Protocol::Icmp { vec![] } else { vec![PortRange(self.port, self.port)] };
        let usual = Rule::new(target.clone(), ports.clone(), None).ok()?;
        if usual.protocol_on(self.port) == protocol {
            Some(usual)
        } else {
            Rule::new(target, ports, Some(protocol)).ok()
        }
    }
}

impl Policy {
    /// What `enforce` would say. It is never [`Verdict::NeedHello`].
    pub fn replay(&self, attempt: &Attempt) -> Verdict {
        let (transport, port) = (attempt.protocol.transport(), attempt.port);
        let hello = match &attempt.host {
            Some(host) if attempt.protocol == Protocol::Tls => Hello::Name(host.clone()),
            _ => Hello::NotTls,
        };
        let Some(address) = attempt.address else {
            return match attempt.host.as_ref().and_then(|host| self.host_rule(host, transport, port)) {
                Some((_, Protocol::Tls)) if hello == Hello::NotTls => Verdict::Deny(Reason::NotTls),
                Some((rule, _)) => Verdict::Allow(rule.clone(), attempt.host.clone()),
                None => Verdict::Deny(Reason::NoRule),
            };
        };
        let to = Destination { address, port, transport };
        match self.judge(to, &attempt.host) {
            Verdict::NeedHello => self.judge_hello(to, &hello, |_| true),
            verdict => verdict,
        }
    }

    /// Whether nodes reach it without the tunnel, so that no rule applies.
    pub fn is_direct(&self, attempt: &Attempt) -> bool {
        let is_endpoint = self.endpoint.as_ref().is_some_and(|endpoint| {
            let named = attempt.host.as_ref() == Some(&endpoint.name) && !endpoint.addresses.is_empty();
            named || attempt.address.is_some_and(|address| endpoint.addresses.contains(&address))
        });
        is_endpoint || attempt.address.is_some_and(|address| self.is_in_direct_range(address))
    }
}
