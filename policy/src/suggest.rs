//! Finds the fewest presets and rules that would allow what was denied. It never makes up a wildcard.

use std::collections::{BTreeMap, BTreeSet};

use crate::presets::{self, Context};
use crate::{
    Attempt, Egress, HostName, Policy, PortRange, Protocol, PullVerdict, Reason, Repository, Rule,
    Scope, Sender, Verdict, scope,
};

/// Names under these domains never leave a cluster or a VPC, whatever stands before them.
const LOCAL_DOMAINS: [&str; 6] = [
    ".cluster.local",
    ".google.internal",
    ".internal.cloudapp.net",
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
    pub images: Vec<Repository>,
    /// The denials that get no rule, each with the reason.
    pub remarks: Vec<String>,
}

/// The repositories to add to `egress.images`, so that these pulls pass.
pub fn suggest_images(policy: &Policy, pulls: &BTreeSet<(Repository, Sender)>) -> Vec<Repository> {
    let is_denied = |(repository, from): &&(Repository, Sender)| {
        matches!(
            policy.judge_pull(repository, from.as_source()),
            PullVerdict::Denied | PullVerdict::Observed
        )
    };
    let mut denied: Vec<_> = pulls
        .iter()
        .filter(is_denied)
        .map(|(repository, _)| repository.clone())
        .collect();
    denied.dedup();
    denied
}

/// The rules to add to `policy`, so that these connections and look-ups pass. What a pod did gets a rule for its
/// namespace alone.
pub fn suggest(
    policy: &Policy,
    context: Context<'_>,
    connections: &BTreeSet<Attempt>,
    look_ups: &BTreeSet<HostName>,
) -> Suggestion {
    let mut wanted = BTreeSet::new();
    for attempt in connections {
        let from = Sender {
            namespace: attempt.from.namespace.clone(),
            ..Sender::default()
        };
        let of_namespace = Attempt {
            from,
            ..attempt.clone()
        };
        match policy.replay(attempt) {
            Verdict::Allow(..) | Verdict::Deny(Reason::Forbidden) => {}
            _ if policy.is_in_cluster(attempt) => {}
            _ if attempt.host.is_none() => drop(wanted.insert(nameless(&of_namespace))),
            _ => drop(wanted.insert(of_namespace)),
        }
    }
    let by_address: BTreeSet<Attempt> = wanted.extract_if(.., |it| it.host.is_none()).collect();
    let by_name = wanted
        .into_iter()
        .filter(|it| !by_address.contains(&nameless(it)))
        .map(without_public_address);
    let mut wanted: BTreeSet<Attempt> = by_name.chain(by_address.iter().cloned()).collect();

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
                from: Sender::default(),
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
            .entry((rule.from, rule.target, rule.protocol, rule.within))
            .or_default()
            .extend(rule.ports);
    }
    let rules = ports
        .into_iter()
        .filter_map(|((from, target, protocol, within), ports)| {
            Some(Rule {
                from,
                within,
                ..Rule::new(target, ports, protocol).ok()?
            })
        });
    Suggestion {
        presets,
        rules: rules.collect(),
        images: Vec::new(),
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
        ..attempt.clone()
    }
}

/// A private address stays, since the name's rule needs it as `within`.
fn without_public_address(attempt: Attempt) -> Attempt {
    let address = attempt
        .address
        .filter(|address| scope(*address) != Scope::Public);
    Attempt { address, ..attempt }
}

/// Removes from `wanted` what presets cover, and names them. A preset is taken if its main host is wanted, or if it
/// covers two attempts. A preset is for every source, so it is not taken for what a pod did.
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
    let allows = |policy: &Policy, attempt: &Attempt| {
        attempt.from.namespace.is_none() && matches!(policy.replay(attempt), Verdict::Allow(..))
    };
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
