//! Which images the gateway's mirror serves, and where it may fetch them.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::{
    Destination, Mode, OffLimits, Policy, Reason, Repository, RepositoryPattern, Rule, Scope,
    Source, Transport, presets, scope,
};

/// The mirror's port, at the resolver's address.
pub const MIRROR_PORT: u16 = 5000;
/// The most entries that `egress.images` may have.
pub const MAX_IMAGE_RULES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRule {
    pub repository: RepositoryPattern,
    /// The name of the secret that holds `USER:PASSWORD`.
    pub login: Option<String>,
    /// A private range in which the registry may be.
    pub within: Option<Ipv4Net>,
    pub description: Option<String>,
    /// The preset that the rule came from.
    pub preset: Option<String>,
    /// Whether it holds only if no host rule lets nodes reach the registry themselves, as they may need to for a login.
    pub gives_way: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PullVerdict {
    Mirrored(Arc<ImageRule>),
    /// The node may reach the registry itself: by this rule, or with none, outside the tunnel.
    Direct(Option<Arc<Rule>>),
    /// No rule allows it, and `mode: observe` lets the node reach the registry.
    Observed,
    Denied,
}

impl ImageRule {
    pub fn new(repository: impl Into<RepositoryPattern>) -> Self {
        Self {
            repository: repository.into(),
            login: None,
            within: None,
            description: None,
            preset: None,
            gives_way: false,
        }
    }
}

impl fmt::Display for ImageRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.repository.fmt(f)?;
        self.login
            .iter()
            .try_for_each(|login| write!(f, " with the login {login}"))?;
        self.within
            .iter()
            .try_for_each(|range| write!(f, " within {range}"))?;
        self.preset
            .iter()
            .try_for_each(|preset| write!(f, " of preset {preset}"))?;
        self.description
            .iter()
            .try_for_each(|text| write!(f, " ({text})"))
    }
}

impl Policy {
    /// The verdict on a pull. The first rule that covers the repository decides on its login.
    pub fn judge_pull(&self, repository: &Repository, source: Source<'_>) -> PullVerdict {
        let covering = self
            .images
            .iter()
            .find(|rule| rule.repository.matches(repository));
        match (covering, self.way_to_registry(repository, source)) {
            (Some(rule), direct) if !(rule.gives_way && direct.is_some()) => {
                PullVerdict::Mirrored(rule.clone())
            }
            (_, Some(rule)) => PullVerdict::Direct(rule),
            _ if self.mode == Mode::Observe => PullVerdict::Observed,
            _ => PullVerdict::Denied,
        }
    }

    /// Whether the mirror may connect to `to` for a pull under `rule`. Whoever runs a registry can redirect anywhere.
    pub fn check_mirror_target(
        &self,
        rule: &ImageRule,
        to: Destination,
        off_limits: &OffLimits,
    ) -> Result<(), Reason> {
        match scope(to.address) {
            _ if off_limits.contains(to.address) => Err(Reason::Forbidden),
            Scope::Forbidden => Err(Reason::Forbidden),
            Scope::Public => Ok(()),
            Scope::Private(_) if rule.within.is_some_and(|range| range.contains(&to.address)) => {
                Ok(())
            }
            // Nodes of every pool share a download, so only a rule with no `from` counts.
            Scope::Private(_) => self
                .cidr_rule(to, Source::default())
                .map(drop)
                .ok_or(Reason::Private),
        }
    }

    /// Whether a node may fetch from the repository's registry without the mirror.
    pub fn has_way_to_registry(&self, repository: &Repository, source: Source<'_>) -> bool {
        self.mode == Mode::Observe || self.way_to_registry(repository, source).is_some()
    }

    fn way_to_registry(
        &self,
        repository: &Repository,
        source: Source<'_>,
    ) -> Option<Option<Arc<Rule>>> {
        let (host, port) = repository.registry.server();
        match host.parse::<Ipv4Addr>() {
            _ if repository.registry.is_loopback() => Some(None),
            Ok(address) if self.is_in_direct_range(address) || self.is_in_subnet(address) => {
                Some(None)
            }
            Ok(address) => {
                let to = Destination {
                    address,
                    port,
                    transport: Transport::Tcp,
                };
                self.cidr_rule(to, source).cloned().map(Some)
            }
            // Whatever its port, since a name in `network.direct` needs a rule only to resolve. The `talos` preset
            // names registries only for nodes that do not ask the mirror yet.
            Err(_) => {
                let is_for_it = |rule: &Rule| {
                    rule.from.admit(source) && rule.preset.as_deref() != Some(presets::TALOS)
                };
                self.first_naming(&host.parse().ok()?, is_for_it)
                    .cloned()
                    .map(Some)
            }
        }
    }
}
