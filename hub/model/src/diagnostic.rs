//! A line that says what is wrong, part of which may hold a secret.

use serde::{Deserialize, Serialize};

use crate::{Actor, ClusterName, ClusterRecord, Permission};

/// It has no `Display`, so it cannot be shown without saying to whom.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub struct Diagnostic {
    summary: String,
    /// Another program's words, which may quote a machine config or a manifest.
    sensitive: Option<String>,
}

/// Release 0.2.0 stored a diagnostic as one line.
#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Line(String),
    Parts {
        summary: String,
        sensitive: Option<String>,
    },
}

impl Diagnostic {
    pub fn quoting(summary: impl Into<String>, sensitive: impl Into<String>) -> Self {
        Self {
            summary: summary.into(),
            sensitive: Some(sensitive.into()),
        }
    }

    /// Takes apart a line that arrives as plain text, as an agent's status and log do.
    pub fn parse(line: &str) -> Self {
        const QUOTE_FOLLOWS: [&str; 2] = ["refused the config", "refused the object"];
        let quote_start = QUOTE_FOLLOWS
            .iter()
            .filter_map(|words| Some(line.find(words)? + words.len()))
            .min();
        match quote_start.map(|start| line.split_at(start)) {
            Some((summary, quote)) if !quote.is_empty() => {
                Self::quoting(summary, quote.trim_start_matches(": "))
            }
            _ => line.into(),
        }
    }

    /// A line of plain text about `cluster`, without what `actor` may not see.
    pub fn redact(line: &str, actor: &Actor, cluster: Option<&ClusterName>) -> String {
        if actor.may_in(Permission::ReadSecrets, cluster) {
            line.into()
        } else {
            Self::parse(line).for_anyone()
        }
    }

    /// A line from an agent, which quotes Talos without knowing which parts of a config are stored secrets.
    pub fn without_stored_secrets(line: &str, cluster: &ClusterRecord) -> String {
        match Self::parse(line) {
            Self {
                summary,
                sensitive: Some(_),
            } if !cluster.secret_values.is_empty() => {
                format!(
                    "{summary}: its words may quote a secret, so only the machine's console has them"
                )
            }
            _ => line.into(),
        }
    }

    /// A line of plain text, for where anyone may read it.
    pub fn without_secrets(line: &str) -> String {
        Self::parse(line).summary
    }

    /// The same, with `subject` and a colon in front.
    pub fn about(&self, subject: &str) -> Self {
        Self {
            summary: format!("{subject}: {}", self.summary),
            sensitive: self.sensitive.clone(),
        }
    }

    pub fn shown_to(&self, actor: &Actor, cluster: &ClusterName) -> String {
        if actor.may_in(Permission::ReadSecrets, cluster) {
            self.in_full()
        } else {
            self.for_anyone()
        }
    }

    /// Only for an admin's eyes.
    pub fn in_full(&self) -> String {
        match &self.sensitive {
            None => self.summary.clone(),
            Some(sensitive) => format!("{}: {sensitive}", self.summary),
        }
    }

    fn for_anyone(&self) -> String {
        match &self.sensitive {
            None => self.summary.clone(),
            Some(_) => format!("{}; an admin can see why", self.summary),
        }
    }
}

impl From<String> for Diagnostic {
    fn from(summary: String) -> Self {
        Self {
            summary,
            sensitive: None,
        }
    }
}

impl From<&str> for Diagnostic {
    fn from(summary: &str) -> Self {
        summary.to_owned().into()
    }
}

impl From<Stored> for Diagnostic {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Line(line) => Self::parse(&line),
            Stored::Parts { summary, sensitive } => Self { summary, sensitive },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Principal, UserRole};

    #[test]
    fn only_an_admin_sees_the_quote_however_it_was_made_or_stored() {
        let line = "Talos refused the config: unknown key: password: hunter2";
        let made =
            Diagnostic::quoting("Talos refused the config", "unknown key: password: hunter2");
        let stored_now = serde_json::from_str(&serde_json::to_string(&made).unwrap()).unwrap();
        let stored_by_the_last_release = serde_json::from_value(line.into()).unwrap();
        for diagnostic in [
            made,
            Diagnostic::parse(line),
            stored_now,
            stored_by_the_last_release,
        ] {
            let shown_to = |role| {
                let roles = [
                    (role, Some("c".into())),
                    (UserRole::Admin, Some("other".into())),
                ];
                let user = Principal {
                    roles: roles.into_iter().collect(),
                    ..Principal::default()
                };
                diagnostic.shown_to(&Actor::User(user), &"c".into())
            };
            assert_eq!(shown_to(UserRole::Admin), line);
            assert_eq!(
                shown_to(UserRole::Operator),
                "Talos refused the config; an admin can see why"
            );
        }
    }
}
