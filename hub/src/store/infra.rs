//! A cluster's infrastructure, and the runs that made it. It is stored as JSON, so a new field needs a default.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use postern_infra::Module;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::query;

use super::{Tx, from_json, required, to_json};
use crate::error::Result;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InfraRecord {
    /// Set before the first apply begins, since even one that fails makes things. Only a destroy unsets it.
    pub applied: Option<Recipe>,
    pub plan: Option<SavedPlan>,
    pub outputs: BTreeMap<String, Value>,
    pub drift: Vec<String>,
    pub checked_at: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub module: Module,
    pub variables: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedPlan {
    pub run: u32,
    pub recipe: Recipe,
    pub destroys: bool,
    pub replaces: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub number: u32,
    pub kind: RunKind,
    pub user: String,
    pub started_at: i64,
    pub end: Option<RunEnd>,
    pub changes: Vec<String>,
    pub replaces: Vec<String>,
    /// The one that has its workspace and its output. Unset in a store that was not shared at the time.
    #[serde(default)]
    pub hub: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunKind {
    Plan,
    Upgrade,
    Destroy,
    Apply,
    Drift,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunEnd {
    pub at: i64,
    pub error: Option<String>,
    /// The hub stopped or died, or OpenTofu was killed.
    pub was_interrupted: bool,
}

impl RunKind {
    pub const NAMES: [(&str, Self); 5] = [
        ("plan", Self::Plan),
        ("upgrade", Self::Upgrade),
        ("destroy", Self::Destroy),
        ("apply", Self::Apply),
        ("drift", Self::Drift),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

impl Tx {
    pub async fn infra(&mut self, cluster: &str) -> Result<InfraRecord> {
        let row =
            query("SELECT record FROM infra WHERE cluster = $1").bind(cluster).fetch_optional(&mut *self.db).await?;
        row.map_or_else(|| Ok(InfraRecord::default()), |row| required(&row, "record", from_json))
    }

    pub async fn save_infra(&mut self, cluster: &str, infra: &InfraRecord) -> Result<()> {
        let sql = "INSERT INTO infra VALUES ($1, $2) ON CONFLICT (cluster) DO UPDATE SET record = $2";
        query(sql).bind(cluster).bind(to_json(infra)?).execute(&mut *self.db).await?;
        Ok(())
    }

    /// The `latest`, newest first.
    pub async fn runs(&mut self, cluster: &str, latest: u32) -> Result<Vec<RunRecord>> {
        let sql = "SELECT record FROM infra_runs WHERE cluster = $1 ORDER BY number DESC LIMIT $2";
        let rows = query(sql).bind(cluster).bind(i64::from(latest)).fetch_all(&mut *self.db).await?;
        rows.iter().map(|row| required(row, "record", from_json)).collect()
    }

    pub async fn run(&mut self, cluster: &str, number: u32) -> Result<Option<RunRecord>> {
        let sql = "SELECT record FROM infra_runs WHERE cluster = $1 AND number = $2";
        let row = query(sql).bind(cluster).bind(i64::from(number)).fetch_optional(&mut *self.db).await?;
        row.map(|row| required(&row, "record", from_json)).transpose()
    }

    pub async fn save_run(&mut self, cluster: &str, run: &RunRecord) -> Result<()> {
        let sql = "INSERT INTO infra_runs VALUES ($1, $2, $3) ON CONFLICT (cluster, number) DO UPDATE SET record = $3";
        query(sql).bind(cluster).bind(i64::from(run.number)).bind(to_json(run)?).execute(&mut *self.db).await?;
        Ok(())
    }
}
