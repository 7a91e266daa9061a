//! Users, and the sessions of those who sign in at an OpenID provider.

use std::fmt;

use crate::{ClusterName, Roles, Timestamp, UserRole};

#[derive(Clone, Debug)]
pub struct UserRecord {
    /// Only that of an [`UserKind::External`] user has a colon.
    pub name: String,
    pub kind: UserKind,
    /// An external user has no token, and this is then random.
    pub token_hash: String,
    /// Set if the name was someone else's before.
    pub name_suffix: Option<String>,
    pub created_by: Option<String>,
    pub created_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UserKind {
    /// An admin made the user, with a role for one cluster or for all.
    Token {
        role: UserRole,
        cluster: Option<ClusterName>,
    },
    /// A person or a CI job, as an issuer last described them. Role bindings give them their roles.
    External(Identity),
}

/// Whom an issuer vouches for.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    pub issuer: String,
    pub subject: String,
    /// Verified, and in lower case. A CI job has none.
    pub email: Option<String>,
    pub groups: Vec<String>,
}

/// One sign-in of an external user.
#[derive(Clone, Debug)]
pub struct SessionRecord {
    pub token_hash: String,
    pub user: String,
    pub renew_at: Timestamp,
    /// The session works only before this. Each renewal at the provider moves it.
    pub valid_until: Timestamp,
    /// No renewal reaches past this.
    pub ends_at: Timestamp,
}

/// Gives a role to a subject or a group of one issuer.
#[derive(Clone, Debug, PartialEq)]
pub struct RoleBinding {
    pub id: String,
    pub role: UserRole,
    pub cluster: Option<ClusterName>,
    pub issuer: String,
    pub holder: RoleHolder,
    pub created_by: String,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum RoleHolder {
    #[strum(to_string = "group {0}")]
    Group(String),
    /// A person's email address, or a token's `sub`.
    #[strum(to_string = "subject {0}")]
    Subject(String),
}

impl UserRecord {
    pub fn new(name: &str, kind: UserKind, token_hash: String, now: Timestamp) -> Self {
        Self {
            name: name.into(),
            kind,
            token_hash,
            name_suffix: None,
            created_by: None,
            created_at: Some(now),
            expires_at: None,
            last_used_at: None,
        }
    }

    /// Kubernetes binds roles to this name, so no two users ever have the same.
    pub fn name_in_clusters(&self) -> String {
        match &self.name_suffix {
            Some(suffix) => format!("postern:{}#{suffix}", self.name),
            None => format!("postern:{}", self.name),
        }
    }

    pub fn identity(&self) -> Option<&Identity> {
        match &self.kind {
            UserKind::External(identity) => Some(identity),
            UserKind::Token { .. } => None,
        }
    }

    pub fn roles(&self, bindings: &[RoleBinding]) -> Roles {
        match &self.kind {
            UserKind::Token { role, cluster } => [(*role, cluster.clone())].into_iter().collect(),
            UserKind::External(identity) => identity.roles(bindings),
        }
    }
}

impl Identity {
    pub fn user_name(&self) -> String {
        match &self.email {
            Some(email) => format!("sso:{email}"),
            None => format!("ci:{}", self.subject),
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.issuer == other.issuer && self.subject == other.subject
    }

    pub fn roles(&self, bindings: &[RoleBinding]) -> Roles {
        bindings
            .iter()
            .filter(|binding| binding.is_for(self))
            .map(|binding| (binding.role, binding.cluster.clone()))
            .collect()
    }
}

impl RoleBinding {
    pub fn is_for(&self, identity: &Identity) -> bool {
        let is_named = match (&self.holder, &identity.email) {
            (RoleHolder::Group(group), _) => identity.groups.contains(group),
            // Some providers let people choose their `sub`, so that never passes for an email address.
            (RoleHolder::Subject(subject), Some(email)) if subject.contains('@') => {
                subject.eq_ignore_ascii_case(email)
            }
            (RoleHolder::Subject(subject), _) => *subject == identity.subject,
        };
        is_named && self.issuer == identity.issuer
    }
}

impl fmt::Display for RoleBinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role: Roles = [(self.role, self.cluster.clone())].into_iter().collect();
        write!(f, "{role} to {} of {}", self.holder, self.issuer)
    }
}

#[cfg(test)]
#[test]
fn a_binding_holds_for_its_own_issuer_and_an_email_only_for_a_verified_one() {
    let person = Identity {
        issuer: "https://a".into(),
        subject: "root@example.com".into(),
        email: Some("dev@example.com".into()),
        groups: vec!["ops".into()],
    };
    let holds = |issuer: &str, holder| {
        let binding = RoleBinding {
            id: String::new(),
            role: UserRole::Admin,
            cluster: None,
            issuer: issuer.into(),
            holder,
            created_by: String::new(),
            created_at: Timestamp(0),
        };
        binding.is_for(&person)
    };
    assert!(holds("https://a", RoleHolder::Group("ops".into())));
    assert!(holds(
        "https://a",
        RoleHolder::Subject("Dev@Example.com".into())
    ));
    assert!(!holds("https://b", RoleHolder::Group("ops".into())));
    assert!(!holds("https://a", RoleHolder::Subject("ops".into())));
    assert!(!holds(
        "https://a",
        RoleHolder::Subject("root@example.com".into())
    ));
}
