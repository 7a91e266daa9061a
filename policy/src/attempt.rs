//! Asks the policy about a connection that is not happening: one from the log, or one that an operator wonders about.

use std::fmt;
use std::net::Ipv4Addr;

use crate::destination::ParsedDestination;
use crate::{
    Destination, Hello, HostName, InvalidDestination, Policy, PortRange, Protocol, Reason, Rule,
    RuleError, Scope, Sender, Target, Verdict, scope,
};

/// Stands for the address of a name that has not been resolved. It is public, and no server has it (RFC 7526).
const SOME_PUBLIC_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 88, 99, 0);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    /// The name that the cluster resolved, if it came by one.
    pub host: Option<HostName>,
    /// The destination address. If it is unknown, some public address is assumed.
    pub address: Option<Ipv4Addr>,
    /// The port, which is zero for ICMP.
    pub port: u16,
    /// TLS means a connection with a ClientHello that names `host`.
    pub protocol: Protocol,
    pub from: Sender,
}

impl Attempt {
    /// Parses a destination. Where neither `protocol` nor a scheme says, the protocol is TLS for a host on port 443 and
    /// TCP otherwise.
    pub fn parse(text: &str, protocol: Option<Protocol>) -> Result<Self, InvalidDestination> {
        let typed = ParsedDestination::parse(text)?;
        let (host, address) = match &typed.target {
            Target::Host(pattern) => (
                Some(
                    pattern
                        .as_str()
                        .parse()
                        .or(Err(InvalidDestination::NotOne))?,
                ),
                None,
            ),
            Target::Cidr(range) if range.prefix_len() == 32 => (None, Some(range.addr())),
            Target::Cidr(_) => return Err(InvalidDestination::NotOne),
        };
        let protocol = protocol.or(typed.protocol);
        let port = match (typed.ports, protocol) {
            (Some(_), Some(Protocol::Icmp)) => return Err(RuleError::PortsOnIcmp.into()),
            (None, Some(Protocol::Icmp)) => 0,
            (Some(PortRange(first, last)), _) if first != last => {
                return Err(InvalidDestination::NotOne);
            }
            (ports, _) => ports.map_or(443, |ports| ports.0),
        };
        let usual = if host.is_some() && port == 443 {
            Protocol::Tls
        } else {
            Protocol::Tcp
        };
        Ok(Self {
            host,
            address,
            port,
            protocol: protocol.unwrap_or(usual),
            from: Sender::default(),
        })
    }

    /// Like [`Self::parse`], but where nothing says which protocol is meant, it is TLS if `policy` passes only that.
    pub fn parse_for(
        policy: &Policy,
        text: &str,
        protocol: Option<Protocol>,
        from: Sender,
    ) -> Result<Self, InvalidDestination> {
        let attempt = Self {
            from,
            ..Self::parse(text, protocol)?
        };
        let is_unsaid = protocol
            .or(ParsedDestination::parse(text)?.protocol)
            .is_none();
        let needs_tls = is_unsaid && policy.replay(&attempt) == Verdict::Deny(Reason::NotTls);
        Ok(if needs_tls {
            Self {
                protocol: Protocol::Tls,
                ..attempt
            }
        } else {
            attempt
        })
    }

    /// Whether the attempt goes to a resolver other than the gateway's, by DNS or by DNS over TLS or QUIC.
    pub fn is_to_a_resolver(&self) -> bool {
        matches!(self.port, 53 | 853)
    }

    /// The narrowest rule that allows the attempt for its namespace, if any can.
    pub fn rule(&self) -> Option<Rule> {
        let (target, protocol) = match (&self.host, self.protocol) {
            (Some(host), protocol) => (Target::Host(host.into()), protocol),
            (None, Protocol::Tls) => (Target::Cidr(self.address?.into()), Protocol::Tcp),
            (None, protocol) => (Target::Cidr(self.address?.into()), protocol),
        };
        let ports = if protocol == Protocol::Icmp {
            vec![]
        } else {
            vec![PortRange(self.port, self.port)]
        };
        let usual = Rule::new(target.clone(), ports.clone(), None).ok()?;
        let mut rule = if usual.protocol_on(self.port) == protocol {
            usual
        } else {
            Rule::new(target, ports, Some(protocol)).ok()?
        };
        rule.from.namespaces.extend(self.from.namespace.clone());
        let private = self
            .address
            .filter(|address| matches!(scope(*address), Scope::Private(_)));
        rule.within = private.filter(|_| self.host.is_some()).map(Into::into);
        Some(rule)
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.address) {
            (Some(host), _) => write!(f, "{} to {host}", self.protocol)?,
            (None, address) => write!(
                f,
                "{} to {}",
                self.protocol,
                address.unwrap_or(SOME_PUBLIC_ADDRESS)
            )?,
        }
        if self.protocol != Protocol::Icmp {
            write!(f, ", port {}", self.port)?;
        }
        let Sender {
            pool,
            namespace,
            service_account,
        } = &self.from;
        let facts = [
            ("pool", pool),
            ("namespace", namespace),
            ("service account", service_account),
        ];
        facts
            .into_iter()
            .filter_map(|(kind, name)| Some((kind, name.as_ref()?)))
            .try_for_each(|(kind, name)| write!(f, ", from {kind} {name}"))
    }
}

impl Policy {
    /// The verdict that a gateway would give under `enforce`. It is never [`Verdict::NeedHello`].
    pub fn replay(&self, attempt: &Attempt) -> Verdict {
        let hello = match &attempt.host {
            // With no address to go by, the look-up comes first.
            Some(host) if attempt.address.is_none() && !self.knows(host) => {
                return Verdict::Deny(Reason::NoRule);
            }
            Some(host) if attempt.protocol == Protocol::Tls => Hello::Name(host.clone()),
            _ => Hello::NotTls,
        };
        let source = attempt.from.as_source();
        let (transport, port) = (attempt.protocol.transport(), attempt.port);
        let granted: Vec<&HostName> = attempt.host.iter().collect();
        // A name that has a rule with `within` is taken to lead there.
        let is_private = |rule: &Rule| {
            rule.within.is_some()
                && rule.admits(transport, port).is_some()
                && rule.from.admit(source)
        };
        let within = granted
            .first()
            .and_then(|host| self.first_naming(host, is_private)?.within);
        let address = attempt
            .address
            .or(within.map(|range| range.network()))
            .unwrap_or(SOME_PUBLIC_ADDRESS);
        let to = Destination {
            address,
            port,
            transport,
        };
        self.decide(
            (source, to),
            &self.off_limits,
            Some(&hello),
            &granted,
            |_| true,
        )
    }

    /// Whether the destination lies among the cluster's pods or services, where no tunnel leads and no rule applies.
    pub fn is_in_cluster(&self, attempt: &Attempt) -> bool {
        attempt
            .address
            .is_some_and(|address| self.is_in_subnet(address))
    }

    /// Whether nodes reach the destination without the tunnel, so that no rule applies.
    pub fn is_direct(&self, attempt: &Attempt) -> bool {
        let is_endpoint = self.endpoint.as_ref().is_some_and(|endpoint| {
            let named =
                attempt.host.as_ref() == Some(&endpoint.name) && !endpoint.addresses.is_empty();
            named
                || attempt
                    .address
                    .is_some_and(|address| endpoint.addresses.contains(&address))
        });
        is_endpoint
            || attempt
                .address
                .is_some_and(|address| self.is_in_direct_range(address))
    }
}
