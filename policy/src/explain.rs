//! A verdict in words, with the rule that would change it.

use std::net::Ipv4Addr;

use serde::Serialize;

use crate::suggest::RESOLVER_RISK;
use crate::{Attempt, HostName, Mode, Policy, Protocol, Reason, Timestamp, Verdict};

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
    /// This field and the next three say what was judged.
    pub host: Option<HostName>,
    pub address: Option<Ipv4Addr>,
    pub port: Option<u16>,
    pub protocol: Protocol,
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
    match &attempt.host {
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
