//! Finds the fewest presets and rules that would allow what was denied. It never makes up a wildcard.

use std::collections::{BTreeMap, BTreeSet};

use crate::presets::{self, Context};
use crate::{Attempt, Egress, HostName, Policy, PortRange, Protocol, Reason, Rule, Verdict};

/// Names under these domains never leave a cluster or a VPC, whatever stands before them.
const LOCAL_DOMAINS: [&str; 4] = [
    ".cluster.local",
    ".compute.internal",
    ".ec2.internal",
    ".arpa",
];

pub(crate) const RESOLVER_RISK: &str = "Through an outside resolver a node can send data to anyone, and what it \
    resolves there is not allowed by any host rule. Point the client at the gateway's resolver instead.";

#[derive(Debug, Default, PartialEq)]
pub struct Suggestion {
    pub presets: Vec<String>,
    pub rules: Vec<Rule>,
    /// The denials that get no rule, each with the reason.
    pub remarks: Vec<String>,
}

/// The rules to add to `policy`, so that these connections and look-ups pass.
pub fn suggest(
    policy: &Policy,
    context: Context<'_>,
    connections: &BTreeSet<Attempt>,
    look_ups: &BTreeSet<HostName>,
) -> Suggestion {
    let mut by_address = BTreeSet::new();
    let mut by_name = Vec::new();
    for attempt in connections {
        match policy.replay(attempt) {
            Verdict::Allow(..) | Verdict::Deny(Reason::Forbidden) => {}
            _ if policy.is_in_cluster(attempt) => {}
            // A name does not open a private address.
            Verdict::Deny(reason) if reason != Reason::Private && attempt.host.is_some() => {
                by_name.push(attempt)
            }
            _ => drop(by_address.insert(nameless(attempt))),
        }
    }
    by_name.retain(|attempt| !by_address.contains(&nameless(attempt)));
    let mut wanted = by_address;
    wanted.extend(by_name.into_iter().map(|attempt| Attempt {
        address: None,
        ..attempt.clone()
    }));

    let mut remarks = Vec::new();
    for attempt in wanted.extract_if(.., Attempt::is_to_a_resolver) {
        remarks.push(format!("Left out: {attempt}. {RESOLVER_RISK}"));
    }

    // A name that was denied led to no connection, so its port is a guess.
    let connected: BTreeSet<HostName> = wanted
        .iter()
        .filter_map(|attempt| attempt.host.clone())
        .collect();
    let only_asked = look_ups
        .iter()
        .filter(|name| !policy.knows(name) && !connected.contains(name));
    for name in only_asked.filter(|name| !is_search_noise(name, policy, look_ups)) {
        if name.as_str().starts_with('_') {
            remarks.push(format!(
                "Left out: {name}, which names an SRV or TXT record and no server. \
                 {{host: {name}}} lets it resolve; any server that it points to needs a rule of its own."
            ));
        } else {
            wanted.insert(Attempt {
                host: Some(name.clone()),
                address: None,
                port: 443,
                protocol: Protocol::Tls,
            });
        }
    }

    let presets = take_presets(&mut wanted, context);
    let mut ports: BTreeMap<_, Vec<PortRange>> = BTreeMap::new();
    // A `tcp` rule allows TLS too.
    let is_covered = |a: &&Attempt| {
        a.protocol == Protocol::Tls
            && wanted.contains(&Attempt {
                protocol: Protocol::Tcp,
                ..(*a).clone()
            })
    };
    for rule in wanted
        .iter()
        .filter(|attempt| !is_covered(attempt))
        .filter_map(Attempt::rule)
    {
        ports
            .entry((rule.target, rule.protocol))
            .or_default()
            .extend(rule.ports);
    }
    let rules = ports
        .into_iter()
        .filter_map(|((target, protocol), ports)| Rule::new(target, ports, protocol).ok());
    Suggestion {
        presets,
        rules: rules.collect(),
        remarks,
    }
}

/// The attempt as a CIDR rule sees it.
fn nameless(attempt: &Attempt) -> Attempt {
    let protocol = if attempt.protocol == Protocol::Tls {
        Protocol::Tcp
    } else {
        attempt.protocol
    };
    Attempt {
        host: None,
        protocol,
        ..*attempt
    }
}

/// Removes from `wanted` what presets cover, and names them. A preset is taken if its main host is wanted, or if it
/// covers two attempts.
fn take_presets(wanted: &mut BTreeSet<Attempt>, context: Context<'_>) -> Vec<String> {
    let as_policy = |rules: &[Rule]| {
        Policy::new(
            Egress {
                rules: rules.into(),
                ..Egress::default()
            },
            0,
        )
    };
    let allows =
        |policy: &Policy, attempt: &Attempt| matches!(policy.replay(attempt), Verdict::Allow(..));
    let mut taken = Vec::new();
    for preset in presets::all()
        .iter()
        .filter(|preset| preset.name != presets::TALOS)
    {
        let Ok(rules) = preset.rules(context) else {
            continue;
        };
        let main = as_policy(&rules[..1]);
        let whole = as_policy(&rules);
        if wanted.iter().any(|a| allows(&main, a))
            || wanted.iter().filter(|a| allows(&whole, a)).count() >= 2
        {
            wanted.retain(|attempt| !allows(&whole, attempt));
            taken.push(preset.name.clone());
        }
    }
    taken
}

/// With `ndots:5` a client asks for `example.com.SEARCH.DOMAIN` before it asks for `example.com`.
pub fn is_search_noise(name: &HostName, policy: &Policy, look_ups: &BTreeSet<HostName>) -> bool {
    let text = name.as_str();
    let is_meant = |stem: &str| {
        stem.parse()
            .is_ok_and(|stem| look_ups.contains(&stem) || policy.knows(&stem))
    };
    // `example.com.au` is a name of its own.
    let is_search_domain =
        |rest: &str| psl::suffix(rest.as_bytes()).is_none_or(|s| !s.is_known() || s != rest);
    LOCAL_DOMAINS.iter().any(|domain| text.ends_with(domain))
        || text
            .match_indices('.')
            .skip(1)
            .any(|(at, _)| is_meant(&text[..at]) && is_search_domain(&text[at + 1..]))
}
