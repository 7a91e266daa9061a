//! The hub's records. The SQL keeps to what SQLite and PostgreSQL share, but in `engine` and `tether`.

mod alerts;
mod audit;
mod changes;
mod clusters;
mod copy;
mod engine;
mod flows;
mod gateways;
mod hubs;
mod infra;
mod moving;
mod nodes;
mod progress;
mod rotation;
mod settings;
mod sign_ins;
mod tallies;
#[cfg(test)]
mod tests;
mod tether;
mod tokens;
mod users;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use alerts::Alert;
use anyhow::Context;
pub use audit::{Actor, LONGEST_REFUSAL};
use changes::Changes;
pub use changes::Topic;
pub use clusters::{ClusterRecord, Derived, place};
pub use engine::{Database, Location};
use engine::{Engine, Schema};
pub use flows::{FlowFilter, FlowStore, GatewayRun};
pub use gateways::GatewayRecord;
pub use hubs::HubRecord;
pub use infra::{InfraRecord, Recipe, RunEnd, RunKind, RunRecord, SavedPlan};
pub use moving::{MOVED_AT, move_store};
pub use nodes::{InstanceRecord, NodeRecord, State};
pub use progress::{
    Cause, Change, ChangeKind, Choice, ClusterProgress, Condition, Departure, Formation, NodeProgress, Setup, Stop,
    Vacancy,
};
pub use rotation::{rotate_key, rotate_key_in};
pub use sign_ins::Pass;
use sqlx::any::AnyRow as Row;
use sqlx::{Any, Row as _, Transaction};
pub use tallies::{SECONDS_IN_A_BAR, SECONDS_TALLIED};
pub use tether::{News, Tether, TetherError, new_client_name};
pub use tokens::TokenRecord;
pub use users::UserRecord;

use crate::error::Result;
use crate::keys::Sealer;

const STATE: Schema = Schema {
    migrations: &[
        include_str!("../../migrations/state-0001.sql"),
        include_str!("../../migrations/state-0002.sql"),
        include_str!("../../migrations/state-0003.sql"),
    ],
    // What the hub has acknowledged must outlive a power cut.
    sqlite_setup: "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL",
    sqlite_readers_cache: engine::SMALL_CACHE,
    postgres_history: "_sqlx_migrations",
    postgres_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(1)",
};

pub struct Store(Arc<Shared>);

/// One consistent view. Changes are lost unless it is committed.
pub struct Tx {
    db: Transaction<'static, Any>,
    shared: Arc<Shared>,
    touched: Vec<Topic>,
}

struct Shared {
    engine: Engine,
    sealer: Sealer,
    changes: Changes,
    /// Parsed, since one may hold 50,000 rules. An entry is good while its revision is the stored one.
    clusters: Mutex<HashMap<String, Arc<ClusterRecord>>>,
}

impl Store {
    pub async fn open(location: Location, sealer: Sealer) -> anyhow::Result<Self> {
        let engine = Engine::open(location, &STATE).await?;
        Ok(Self(Shared { engine, sealer, changes: Changes::default(), clusters: Mutex::default() }.into()))
    }

    /// Set if other hubs may be using it too.
    pub fn database(&self) -> Option<&Database> {
        match &self.0.engine.location {
            Location::Postgres(database) => Some(database),
            Location::File(_) => None,
        }
    }

    pub async fn read(&self) -> Result<Tx> {
        Ok(Tx { db: self.0.engine.read().await?, shared: self.0.clone(), touched: Vec::new() })
    }

    /// One at a time, among all hubs.
    pub async fn write(&self) -> Result<Tx> {
        Ok(Tx { db: self.0.engine.write().await?, shared: self.0.clone(), touched: Vec::new() })
    }

    /// Changes whenever a commit has touched `topic`. Subscribe first, and then read.
    pub fn subscribe(&self, topic: Topic) -> tokio::sync::watch::Receiver<()> {
        self.0.changes.subscribe(topic)
    }

    /// To this hub alone.
    pub fn announce(&self, topic: &Topic) {
        self.0.changes.announce(topic);
    }

    pub fn reconnect(&self) {
        self.0.engine.reconnect();
    }

    pub async fn close(self) {
        self.0.engine.close().await;
    }
}

impl Tx {
    pub async fn commit(mut self) -> Result<()> {
        self.touched.push(Topic::Anything);
        if self.shared.engine.is_shared() {
            // The database tells every hub, this one too, if and when the commit is made.
            tether::tell(&mut self.db, self.touched.into_iter().map(News::Touched)).await?;
            return Ok(self.db.commit().await?);
        }
        // On a task of its own: a caller that hangs up just now must not leave a revocation stored and unannounced.
        let commit = tokio::spawn(async move {
            self.db.commit().await?;
            self.touched.iter().for_each(|topic| self.shared.changes.announce(topic));
            Ok(())
        });
        commit.await.map_err(anyhow::Error::from)?
    }
}

/// A text column, read by `parse`.
fn decoded<T>(row: &Row, column: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let text: Option<&str> = row.try_get(column)?;
    Ok(text.map(|text| parse(text).with_context(|| format!("the store holds a damaged `{column}`"))).transpose()?)
}

fn required<T>(row: &Row, column: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    Ok(decoded(row, column, parse)?.with_context(|| format!("the store lacks a `{column}`"))?)
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(text).ok()
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(anyhow::Error::from)?)
}

fn from_hex(text: &str) -> Option<[u8; 32]> {
    hex::FromHex::from_hex(text).ok()
}
