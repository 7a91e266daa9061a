//! Where a flow comes from, and which sources a rule is for.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A rule's `from`. A flow must match each list that is not empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sources {
    pub pools: BTreeSet<String>,
    pub namespaces: BTreeSet<String>,
    /// Each is `NAMESPACE/NAME`.
    pub service_accounts: BTreeSet<String>,
}

/// Where one flow comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source<'a> {
    pub pool: Fact<'a>,
    pub namespace: Fact<'a>,
    /// As `NAMESPACE/NAME`.
    pub service_account: Fact<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Fact<'a> {
    /// It is in no list.
    #[default]
    Unknown,
    Is(&'a str),
    /// It is in every list. This asks what some source could do.
    Any,
}

/// A [`Source`] that owns its names.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Sender {
    pub pool: Option<String>,
    pub namespace: Option<String>,
    pub service_account: Option<String>,
}

impl Sources {
    pub fn admit(&self, source: Source<'_>) -> bool {
        source.pool.is_in(&self.pools)
            && source.namespace.is_in(&self.namespaces)
            && source.service_account.is_in(&self.service_accounts)
    }

    pub fn are_all(&self) -> bool {
        self.pools.is_empty() && !self.name_pods()
    }

    pub fn name_pods(&self) -> bool {
        !self.namespaces.is_empty() || !self.service_accounts.is_empty()
    }
}

/// As it is written in a cluster file.
impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = [
            ("pools", &self.pools),
            ("namespaces", &self.namespaces),
            ("serviceAccounts", &self.service_accounts),
        ];
        let given = lists.into_iter().filter(|(_, names)| !names.is_empty());
        let entries = given.map(|(key, names)| {
            format!(
                "{key}: [{}]",
                Vec::from_iter(names.iter().cloned()).join(", ")
            )
        });
        write!(f, "{{{}}}", Vec::from_iter(entries).join(", "))
    }
}

impl Source<'_> {
    pub const ANY: Self = Self {
        pool: Fact::Any,
        namespace: Fact::Any,
        service_account: Fact::Any,
    };

    /// Whichever pod of the same pool gets furthest.
    pub fn with_any_pod(self) -> Self {
        Self {
            pool: self.pool,
            ..Self::ANY
        }
    }
}

impl Fact<'_> {
    fn is_in(self, names: &BTreeSet<String>) -> bool {
        names.is_empty()
            || match self {
                Self::Unknown => false,
                Self::Is(name) => names.contains(name),
                Self::Any => true,
            }
    }
}

impl<'a> From<Option<&'a String>> for Fact<'a> {
    fn from(name: Option<&'a String>) -> Self {
        name.map_or(Self::Unknown, |name| Self::Is(name))
    }
}

impl Sender {
    pub fn as_source(&self) -> Source<'_> {
        Source {
            pool: self.pool.as_ref().into(),
            namespace: self.namespace.as_ref().into(),
            service_account: self.service_account.as_ref().into(),
        }
    }
}
