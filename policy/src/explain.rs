//! A verdict in words, with the rule that would change it.

use serde::Serialize;

use crate::{Attempt, Mode, Policy, Reason, Timestamp, Verdict};

#[derive(Serialize)]
pub struct Explanation {
    pub verdict: &'static str,
    pub reason: String,
    /// The rule that allows it.
    pub rule: Option<String>,
    /// The rule that would.
    pub suggestion: Option<String>,
    /// Denied, and let through all the same by `mode: observe`.
    pub observed: bool,
}

/// `time` writes when a temporary rule ends.
pub fn explain(policy: &Policy, attempt: &Attempt, time: fn(Timestamp) -> String) -> Explanation {
    let allowed =
        |reason: String, rule| Explanation { verdict: "allowed", reason, rule, suggestion: None, observed: false };
    match policy.replay(attempt) {
        _ if policy.mode == Mode::Bypass => {
            allowed("the cluster has `mode: bypass`, so no gateway sees it".into(), None)
        }
        _ if policy.is_direct(attempt) => allowed("nodes reach it without the tunnel".into(), None),
        Verdict::Allow(rule, _) => {
            let until = rule.until.map(|until| format!(", until {}", time(until))).unwrap_or_default();
            allowed(format!("by the rule {rule}{until}"), Some(rule.to_string()))
        }
        Verdict::NeedHello => allowed("if its ClientHello names an allowed host".into(), None),
        Verdict::Deny(reason) => Explanation {
            verdict: "denied",
            reason: match &attempt.host {
                Some(host) if reason == Reason::NoRule && policy.knows(host) => {
                    format!("a rule names {host}, but not for this port and protocol")
                }
                None if reason == Reason::NoGrant => {
                    "no cidr rule allows it, so it is reached only through an allowed name".into()
                }
                _ => reason.to_string(),
            },
            rule: None,
            suggestion: attempt.rule().map(|rule| rule.to_yaml()),
            observed: policy.overlooks(reason),
        },
    }
}
