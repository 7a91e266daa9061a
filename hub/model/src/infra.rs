//! A cluster's infrastructure, and the runs of OpenTofu that made it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Timestamp;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InfraRecord {
    /// Set before the first apply begins, since even an apply that fails makes things. Only a destroy unsets it.
    pub applied: Option<Recipe>,
    /// Set from the start of an apply until one succeeds. Meanwhile only a part of `applied` may be true.
    pub is_unfinished: bool,
    pub plan: Option<SavedPlan>,
    pub outputs: BTreeMap<String, Value>,
    pub drift: Vec<String>,
    /// When `drift` was last known to be right. Zero if it never was.
    pub checked_at: Timestamp,
}

/// All that OpenTofu is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub module: StoredModule,
    pub variables: Value,
}

/// The module that a cluster was made with, kept whole so that a later release runs it unchanged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredModule {
    pub version: u32,
    pub files: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedPlan {
    /// The number of the run that made the plan.
    pub run: u32,
    pub recipe: Recipe,
    pub destroys: bool,
    /// The resources that the plan would delete, and that the running cluster cannot do without.
    pub replaces: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub number: u32,
    pub kind: RunKind,
    pub user: String,
    pub started_at: Timestamp,
    pub end: Option<RunEnd>,
    pub changes: Vec<String>,
    pub replaces: Vec<String>,
    /// The hub that has the run's workspace and output. Unset if the store was not shared at the time.
    #[serde(default)]
    pub hub: Option<SocketAddr>,
    /// The user who has asked for the run to stop.
    #[serde(default)]
    pub cancelled_by: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RunKind {
    Plan,
    Upgrade,
    Destroy,
    Apply,
    Drift,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunEnd {
    pub at: Timestamp,
    pub error: Option<String>,
    /// Whether the hub stopped or died, or OpenTofu was killed.
    pub was_interrupted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum RunState {
    Running,
    Succeeded,
    /// The plan of an upgrade or a destroy was made. Only an apply carries it out.
    Planned,
    Failed,
    Cancelled,
    Interrupted,
}

impl InfraRecord {
    /// Whether these variables are what was last applied, in full.
    pub fn has_applied(&self, variables: &Value) -> bool {
        !self.is_unfinished
            && self
                .applied
                .as_ref()
                .is_some_and(|applied| applied.variables == *variables)
    }
}

impl RunKind {
    /// Whether the name is that of a change, of which the run makes only the plan.
    pub fn only_plans_it(self) -> bool {
        matches!(self, Self::Upgrade | Self::Destroy)
    }
}

impl RunRecord {
    pub fn state(&self) -> RunState {
        match &self.end {
            None => RunState::Running,
            Some(RunEnd { error: Some(_), .. }) if self.cancelled_by.is_some() => {
                RunState::Cancelled
            }
            Some(RunEnd {
                was_interrupted: true,
                ..
            }) => RunState::Interrupted,
            Some(RunEnd { error: Some(_), .. }) => RunState::Failed,
            Some(_) if self.kind.only_plans_it() => RunState::Planned,
            Some(_) => RunState::Succeeded,
        }
    }

    /// The changes that delete a resource, for good or to make it anew.
    pub fn deletions(&self) -> Vec<&str> {
        self.changes
            .iter()
            .filter(|change| change.starts_with('-'))
            .map(String::as_str)
            .collect()
    }
}
