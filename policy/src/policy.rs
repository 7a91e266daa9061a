//! What a cluster allows, and the verdicts that follow.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::index::{CidrIndex, HostIndex};
use crate::{
    Hello, HostName, ImageRule, OffLimits, Protocol, Rule, Scope, Source, Target, Timestamp, scope,
};

/// A cluster's policy as the hub sends it and a gateway stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Egress {
    pub mode: Mode,
    pub rules: Vec<Rule>,
    /// The rules with `from` or `within`. They are apart so that a gateway which does not know those keys drops the
    /// whole rule, and does not open it to all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scoped_rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageRule>,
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
    OtherSource,
    NotItsPod,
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
    pub(crate) images: Vec<Arc<ImageRule>>,
    has_pod_rules: bool,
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
            scoped_rules,
            images,
            nodes,
            direct,
            endpoint,
            subnets,
            off_limits,
        } = egress;
        rules.extend(scoped_rules);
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
            images: images.into_iter().map(Arc::new).collect(),
            has_pod_rules: rules.iter().any(|rule| rule.from.name_pods()),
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

    /// Whether `address` may stand in the answer to a look-up of `name`. Whoever runs a name can point it anywhere.
    ///
    /// Pods share their resolver, so a look-up is judged for the whole cluster.
    pub fn may_answer_with(&self, name: &HostName, address: Ipv4Addr) -> bool {
        match self.reach(address, Source::ANY) {
            Reach::Open => true,
            Reach::Forbidden => false,
            Reach::OnlyWithin => {
                let leads_there = |rule: &Rule| Reach::OnlyWithin.admits(rule, address);
                self.is_in_direct_range(address) || self.first_naming(name, leads_there).is_some()
            }
        }
    }

    /// The verdict on a flow, by all that is known of it. The firewall and `explain` both ask here.
    ///
    /// `granted` are names that were resolved to its address, and `is_granted` knows of any other.
    pub fn decide(
        &self,
        (source, to): (Source<'_>, Destination),
        off_limits: &OffLimits,
        hello: Option<&Hello>,
        granted: &[&HostName],
        is_granted: impl Fn(&HostName) -> bool,
    ) -> Verdict {
        if off_limits.contains(to.address) {
            return Verdict::Deny(Reason::Forbidden);
        }
        let verdict_for = |source| match (self.judge(source, to, granted.iter().copied()), hello) {
            (Verdict::NeedHello, Some(hello))
            | (Verdict::Deny(Reason::NoRule), Some(hello @ Hello::Name(_))) => {
                self.judge_hello(source, to, hello, &is_granted)
            }
            (verdict, _) => verdict,
        };
        match verdict_for(source) {
            Verdict::Deny(Reason::NoRule | Reason::NoGrant)
                if !matches!(verdict_for(Source::ANY), Verdict::Deny(_)) =>
            {
                Verdict::Deny(Reason::OtherSource)
            }
            verdict => verdict,
        }
    }

    /// The verdict on a flow's first packet. `granted` are the names that were resolved to its address.
    pub fn judge<'a>(
        &self,
        source: Source<'_>,
        to: Destination,
        granted: impl IntoIterator<Item = &'a HostName>,
    ) -> Verdict {
        let mut verdict = match self.reach(to.address, source) {
            Reach::Forbidden => return Verdict::Deny(Reason::Forbidden),
            Reach::OnlyWithin => Verdict::Deny(Reason::Private),
            Reach::Open => Verdict::Deny(Reason::NoGrant),
        };
        if let Some(rule) = self.cidr_rule(to, source) {
            return Verdict::Allow(rule.clone(), None);
        }
        for name in granted {
            match self.host_rule(name, source, to) {
                Some((_, Protocol::Tls)) => verdict = Verdict::NeedHello,
                Some((rule, _)) => return Verdict::Allow(rule.clone(), Some(name.clone())),
                None if verdict == Verdict::Deny(Reason::NoGrant) => {
                    verdict = Verdict::Deny(Reason::NoRule)
                }
                None => {}
            }
        }
        verdict
    }

    /// The verdict once the ClientHello is read. Its name must be allowed, and granted for this very address.
    pub fn judge_hello(
        &self,
        source: Source<'_>,
        to: Destination,
        hello: &Hello,
        is_granted: impl FnOnce(&HostName) -> bool,
    ) -> Verdict {
        let reason = match hello {
            Hello::Name(name) => match (self.host_rule(name, source, to), is_granted(name)) {
                (Some((rule, _)), true) => return Verdict::Allow(rule.clone(), Some(name.clone())),
                // Under `observe` every look-up leaves a grant, so a rule for a name that has none would not help.
                (None, granted) if granted || self.mode != Mode::Observe => Reason::NoRule,
                _ => Reason::NameNotGranted,
            },
            Hello::NoName => Reason::NoServerName,
            Hello::NotTls => Reason::NotTls,
            Hello::TooLong => Reason::HelloTooLong,
        };
        Verdict::Deny(match self.reach(to.address, source) {
            Reach::Open => reason,
            // `observe` overlooks the other reasons, and must not open a private address.
            Reach::OnlyWithin => Reason::Private,
            Reach::Forbidden => Reason::Forbidden,
        })
    }

    /// Whether a flow from a pod that is not known yet might pass once it is.
    pub fn depends_on_pod<'a>(
        &self,
        unknown: Source<'_>,
        to: Destination,
        granted: impl Iterator<Item = &'a HostName> + Clone,
    ) -> bool {
        let any = unknown.with_any_pod();
        let is_for_pods = |name| {
            self.host_rule(name, any, to).is_some() && self.host_rule(name, unknown, to).is_none()
        };
        !matches!(self.judge(unknown, to, granted.clone()), Verdict::Allow(..))
            && (self.cidr_rule(to, any).is_some() || granted.into_iter().any(is_for_pods))
    }

    /// Whether any rule names a namespace or a service account.
    pub fn has_pod_rules(&self) -> bool {
        self.has_pod_rules
    }

    /// Whether what is denied for `reason` passes all the same.
    pub fn overlooks(&self, reason: Reason) -> bool {
        use Reason::{Forbidden, Private, TooManyFlows, TooManyHellos};
        self.mode == Mode::Observe
            && !matches!(reason, Forbidden | Private | TooManyFlows | TooManyHellos)
    }

    /// The first rule that allows `name` at `to`. A rule that needs no ClientHello comes before one that does.
    pub fn host_rule(
        &self,
        name: &HostName,
        source: Source<'_>,
        to: Destination,
    ) -> Option<(&Arc<Rule>, Protocol)> {
        let reach = self.reach(to.address, source);
        let mut best = None;
        self.hosts.find(name, &mut |id| {
            let rule = &self.rules[id];
            let found = rule
                .admits(to.transport, to.port)
                .filter(|_| reach.admits(rule, to.address) && rule.from.admit(source))
                .map(|protocol| (protocol == Protocol::Tls, id, protocol));
            best = best.into_iter().chain(found).min();
        });
        best.map(|(_, id, protocol)| (&self.rules[id], protocol))
    }

    /// The first of the rules for `name` that `is_wanted`.
    pub(crate) fn first_naming(
        &self,
        name: &HostName,
        is_wanted: impl Fn(&Rule) -> bool,
    ) -> Option<&Arc<Rule>> {
        let mut first = None;
        self.hosts.find(name, &mut |id| {
            if first.is_none_or(|first| id < first) && is_wanted(&self.rules[id]) {
                first = Some(id);
            }
        });
        first.map(|id| &self.rules[id])
    }

    /// The narrowest cidr rule that allows `to`.
    pub(crate) fn cidr_rule(&self, to: Destination, source: Source<'_>) -> Option<&Arc<Rule>> {
        self.ranges_over(to.address, source)
            .find(|rule| rule.admits(to.transport, to.port).is_some())
    }

    /// The first cidr rule for a port, whatever its range.
    pub(crate) fn cidr_rule_on(&self, transport: Transport, port: u16) -> Option<&Arc<Rule>> {
        self.rules.iter().find(|rule| {
            matches!(rule.target, Target::Cidr(_)) && rule.admits(transport, port).is_some()
        })
    }

    /// Whether it is a pod's address or a service's.
    pub(crate) fn is_in_subnet(&self, address: Ipv4Addr) -> bool {
        self.subnets.iter().any(|range| range.contains(&address))
    }

    pub(crate) fn is_in_direct_range(&self, address: Ipv4Addr) -> bool {
        self.nodes
            .iter()
            .chain(&self.direct)
            .any(|range| range.contains(&address))
    }

    fn reach(&self, address: Ipv4Addr, source: Source<'_>) -> Reach {
        match scope(address) {
            Scope::Public => Reach::Open,
            Scope::Forbidden => Reach::Forbidden,
            Scope::Private(_) if self.ranges_over(address, source).next().is_some() => Reach::Open,
            Scope::Private(_) => Reach::OnlyWithin,
        }
    }

    /// The cidr rules that hold `address`, for whatever port. For a private address, they must lie inside its range.
    fn ranges_over(
        &self,
        address: Ipv4Addr,
        source: Source<'_>,
    ) -> impl Iterator<Item = &Arc<Rule>> {
        let shortest = match scope(address) {
            Scope::Public => 0,
            Scope::Private(range) => range.prefix_len(),
            Scope::Forbidden => u8::MAX,
        };
        let rules = self.cidrs.find(address, shortest).map(|id| &self.rules[id]);
        rules.filter(move |rule| rule.from.admit(source))
    }
}

/// Which host rules may lead to an address.
#[derive(Clone, Copy)]
enum Reach {
    /// It is public, or a cidr rule covers it.
    Open,
    OnlyWithin,
    Forbidden,
}

impl Reach {
    fn admits(self, rule: &Rule, address: Ipv4Addr) -> bool {
        match (self, rule.within) {
            (Self::Forbidden, _) | (Self::OnlyWithin, None) => false,
            (_, Some(range)) => range.contains(&address),
            (Self::Open, None) => true,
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
            Self::OtherSource => "other-source",
            Self::NotItsPod => "not-its-pod",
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
            Self::Private => {
                "a private address needs a host rule with `within`, or a cidr rule inside its range"
            }
            Self::OtherSource => {
                "the rules that allow it are for other pools, namespaces or service accounts"
            }
            Self::NotItsPod => "the node named a pod that Kubernetes has placed on another node",
            Self::Forbidden => {
                "no rule can allow a node, the gateway, loopback or a link-local address"
            }
            Self::TooManyFlows => "the limit on open flows is reached",
            Self::TooManyHellos => "the node's unfinished ClientHellos are over the limit of 4 MiB",
        })
    }
}
