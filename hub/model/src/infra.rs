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
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString)]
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
    Failed,
    Interrupted,
}

impl RunRecord {
    pub fn state(&self) -> RunState {
        match &self.end {
            None => RunState::Running,
            Some(RunEnd { was_interrupted: true, .. }) => RunState::Interrupted,
            Some(RunEnd { error: Some(_), .. }) => RunState::Failed,
            Some(_) => RunState::Succeeded,
        }
    }
}
