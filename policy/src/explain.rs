//! A verdict in words, with the rule that would change it.

use std::net::Ipv4Addr;

use serde::Serialize;

use crate::suggest::RESOLVER_RISK;
use crate::{
    Attempt, HostName, InvalidDestination, Mode, Policy, Protocol, PullVerdict, Reason, Repository,
    Rule, Sender, Source, Timestamp, Verdict,
};

/// What a destination starts with if it is an image.
pub const IMAGE_SCHEME: &str = "image://";

#[derive(Serialize)]
pub struct Explanation {
    pub verdict: &'static str,
    pub reason: String,
    /// The rule that allows the attempt.
    pub rule: Option<String>,
    /// A rule that would allow the attempt.
    pub suggestion: Option<String>,
    /// A warning to read before adding that rule.
    pub remark: Option<&'static str>,
    /// Whether the attempt is denied, but let through all the same by `mode: observe`.
    pub observed: bool,
    /// This field and the next four say what was judged.
    pub host: Option<HostName>,
    pub address: Option<Ipv4Addr>,
    pub port: Option<u16>,
    pub protocol: Protocol,
    /// The repository, for a pull. Its rules go under `egress.images`.
    pub image: Option<String>,
}

/// Explains a destination or an image as people type it, and also returns in words what it was taken for.
pub fn explain_typed(
    policy: &Policy,
    text: &str,
    protocol: Option<Protocol>,
    from: &Sender,
    time: fn(Timestamp) -> String,
) -> Result<(String, Explanation), InvalidDestination> {
    if let Some(image) = text.trim().strip_prefix(IMAGE_SCHEME) {
        let repository = Repository::of_image(image)?;
        return Ok((
            format!("a pull from {repository}"),
            explain_pull(policy, &repository, from.as_source()),
        ));
    }
    let attempt = Attempt::parse_for(policy, text, protocol, from.clone())?;
    Ok((attempt.to_string(), explain(policy, &attempt, time)))
}

pub fn explain_pull(policy: &Policy, repository: &Repository, source: Source<'_>) -> Explanation {
    let (host, port) = repository.registry.server();
    let verdict = policy.judge_pull(repository, source);
    let (rule, reason) = match &verdict {
        _ if policy.mode == Mode::Bypass => (
            None,
            "the cluster has `mode: bypass`, so no gateway sees it".into(),
        ),
        PullVerdict::Mirrored(rule) => (
            Some(rule.to_string()),
            format!("through the mirror, by the rule {rule}"),
        ),
        PullVerdict::Direct(Some(rule)) => (
            Some(rule.to_string()),
            format!("from the registry itself, by the rule {rule}"),
        ),
        PullVerdict::Direct(None) => (None, "nodes reach its registry without the tunnel".into()),
        PullVerdict::Observed | PullVerdict::Denied => {
            (None, "no rule of `egress.images` covers it".into())
        }
    };
    let is_denied = policy.mode != Mode::Bypass
        && matches!(verdict, PullVerdict::Observed | PullVerdict::Denied);
    Explanation {
        verdict: if is_denied { "denied" } else { "allowed" },
        reason,
        rule,
        suggestion: is_denied.then(|| repository.to_string()),
        remark: None,
        observed: verdict == PullVerdict::Observed,
        host: host.parse().ok(),
        address: host.parse().ok(),
        port: Some(port),
        protocol: Protocol::Tls,
        image: Some(repository.to_string()),
    }
}

/// Explains the verdict on `attempt`. `time` formats when a temporary rule ends.
pub fn explain(policy: &Policy, attempt: &Attempt, time: fn(Timestamp) -> String) -> Explanation {
    let plainly = |verdict: &'static str, reason: &str| Explanation {
        verdict,
        reason: reason.into(),
        rule: None,
        suggestion: None,
        remark: None,
        observed: false,
        host: attempt.host.clone(),
        address: attempt.address,
        port: (attempt.protocol != Protocol::Icmp).then_some(attempt.port),
        protocol: attempt.protocol,
        image: None,
    };
    match policy.replay(attempt) {
        _ if policy.mode == Mode::Bypass => plainly(
            "allowed",
            "the cluster has `mode: bypass`, so no gateway sees it",
        ),
        _ if policy.is_direct(attempt) => plainly("allowed", "nodes reach it without the tunnel"),
        _ if policy.is_in_cluster(attempt) => plainly(
            "denied",
            "it is in the cluster's pod or service range, so it never leaves the cluster",
        ),
        Verdict::Allow(rule, _) => {
            let until = rule
                .until
                .map(|until| format!(", until {}", time(until)))
                .unwrap_or_default();
            Explanation {
                rule: Some(rule.to_string()),
                ..plainly("allowed", &format!("by the rule {rule}{until}"))
            }
        }
        Verdict::NeedHello => plainly("allowed", "if its ClientHello names an allowed host"),
        Verdict::Deny(reason) => {
            let suggestion = attempt
                .rule()
                .filter(|_| reason != Reason::Forbidden)
                .map(|rule| rule.to_yaml());
            Explanation {
                remark: (suggestion.is_some() && attempt.is_to_a_resolver())
                    .then_some(RESOLVER_RISK),
                suggestion,
                observed: policy.overlooks(reason),
                ..plainly("denied", &in_words(reason, policy, attempt))
            }
        }
    }
}

fn in_words(reason: Reason, policy: &Policy, attempt: &Attempt) -> String {
    let is_for_others = |rule: &Rule| {
        !rule.from.admit(attempt.from.as_source())
            && rule
                .admits(attempt.protocol.transport(), attempt.port)
                .is_some()
    };
    match &attempt.host {
        Some(host) if let Some(rule) = policy.first_naming(host, is_for_others) => {
            format!("the rule {rule} is for other sources")
        }
        Some(host) if reason == Reason::NoRule && policy.knows(host) => {
            let by_address = policy.cidr_rule_on(attempt.protocol.transport(), attempt.port);
            let unless = by_address
                .filter(|_| attempt.address.is_none())
                .map(|rule| {
                    format!("; it passes only if its address is in a cidr rule, such as {rule}")
                });
            format!(
                "a rule names {host}, but not for this port and protocol{}",
                unless.unwrap_or_default()
            )
        }
        None if reason == Reason::NoGrant => {
            "no cidr rule allows it, so it is reached only through an allowed name".into()
        }
        _ => reason.to_string(),
    }
}
