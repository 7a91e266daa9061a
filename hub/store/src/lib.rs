//! The hub's records, in SQLite or PostgreSQL, and the feed of their changes.
//!
//! All access is through a transaction, whose type says what it may do: [`ReadTx`], [`WriteTx`] or [`LeaderTx`]. Each
//! other file adds the queries of one table to those. The SQL keeps to what both databases share, except in `engine`
//! and `lease_connection`.

mod alerts;
mod audit;
mod backups;
mod changes;
mod clusters;
mod columns;
mod copy;
mod engine;
mod error;
mod flows;
mod gateways;
mod hubs;
mod infra;
mod lease_connection;
mod moving;
mod nodes;
mod refusals;
mod revisions;
mod role_bindings;
mod rotation;
mod sealer;
mod secrets;
mod sessions;
mod settings;
mod sign_ins;
mod temporary_rules;
#[cfg(test)]
mod tests;
mod tokens;
mod transaction;
mod tunnel_addresses;
mod users;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use changes::{Change, Changes, Journal, Topic};
pub use engine::{Database, Location};
use engine::{Engine, Schema};
pub use error::{Error, Result};
pub use flows::{Cursor, FlowFilter, FlowStore, GatewayRun, SECONDS_IN_A_BAR, SECONDS_TALLIED};
pub use lease_connection::{LeaseConnection, LeaseError, News};
use parking_lot::Mutex;
use postern_model::{ClusterName, ClusterRecord};
use postern_os::clock::Clock;
use postern_os::random::new_id;
pub use refusals::LONGEST_REFUSAL;
pub use sealer::Sealer;
pub use settings::Setting;
pub use sign_ins::ConsoleToken;
pub use transaction::{LeaderTx, ReadTx, WriteTx};

const STATE: Schema = Schema {
    migrations: &[
        include_str!("../migrations/state-0001.sql"),
        include_str!("../migrations/state-0002.sql"),
        include_str!("../migrations/state-0003.sql"),
        include_str!("../migrations/state-0004.sql"),
        include_str!("../migrations/state-0005.sql"),
        include_str!("../migrations/state-0006.sql"),
        include_str!("../migrations/state-0007.sql"),
    ],
    // `hubs` and `sign_ins` tell of the processes that use a database, and would be wrong in any other.
    // A copy of `sessions` would bring back those that have been ended since.
    copied_tables: &[
        "settings",
        "clusters",
        "temporary_rules",
        "nodes",
        "forgotten",
        "tokens",
        "gateways",
        "users",
        "audit",
        "refusals",
        "outages",
        "infra",
        "infra_runs",
        "alerts",
        "forgotten_nodes",
        "revisions",
        "latest_backups",
        "secrets",
        "former_users",
        "role_bindings",
    ],
    // What the hub has acknowledged must outlive a power cut.
    sqlite_setup: "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL",
    sqlite_readers_cache: engine::SMALL_CACHE,
    postgres_history: "_sqlx_migrations",
    postgres_write: "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(1)",
};
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    engine: Engine,
    sealer: Sealer,
    clock: Arc<dyn Clock>,
    changes: Changes,
    /// Parsed, since one may hold 50,000 rules. An entry is good while its revision is the stored one.
    clusters: Mutex<HashMap<ClusterName, Arc<ClusterRecord>>>,
}

impl Store {
    pub async fn open(
        location: Location,
        sealer: Sealer,
        clock: Arc<dyn Clock>,
    ) -> anyhow::Result<Self> {
        let engine = Engine::open(location, &STATE).await?;
        let shared = Shared {
            engine,
            sealer,
            clock,
            changes: Changes::default(),
            clusters: Mutex::default(),
        };
        Ok(Self(shared.into()))
    }

    /// Set if other hubs may be using the store too.
    pub fn database(&self) -> Option<&Database> {
        match &self.0.engine.location {
            Location::Postgres(database) => Some(database),
            Location::File(_) => None,
        }
    }

    pub fn sealer(&self) -> &Sealer {
        &self.0.sealer
    }

    pub fn changes(&self) -> &Changes {
        &self.0.changes
    }

    pub async fn read(&self) -> Result<ReadTx> {
        Ok(ReadTx::new(self.0.engine.read().await?, self.0.clone()))
    }

    /// Waits for every other writer, at any hub.
    pub async fn write(&self) -> Result<WriteTx> {
        Ok(WriteTx::new(ReadTx::new(
            self.0.engine.write().await?,
            self.0.clone(),
        )))
    }

    /// Fails unless the hub with this lease leads. The database has the last word, whatever that hub's clock says.
    pub async fn write_as_leader(&self, lease: &str) -> Result<LeaderTx> {
        let mut tx = self.write().await?;
        if self.database().is_some() && !tx.leads(lease).await? {
            return Err(Error::NotTheLeader);
        }
        Ok(LeaderTx::new(tx))
    }

    /// Waits until [`Self::changes`] has announced all that other hubs had committed when this was called.
    pub async fn catch_up(&self) -> Result<()> {
        if self.database().is_none() {
            return Ok(());
        }
        // PostgreSQL delivers notifications in the order of their commits.
        let id = new_id();
        let mut echo = self.changes().subscribe(Topic::Echo(id.clone()));
        let round_trip = async {
            let mut connection = self.0.engine.readers().acquire().await?;
            lease_connection::notify(&mut connection, &[News::Echo(id)]).await?;
            drop(connection);
            echo.changed().await.map_err(|_| Error::Unavailable)
        };
        tokio::time::timeout(CATCH_UP_TIMEOUT, round_trip)
            .await
            .unwrap_or(Err(Error::Unavailable))
    }

    pub fn reconnect(&self) {
        self.0.engine.reconnect();
    }

    pub async fn close(self) {
        self.0.engine.close().await;
    }
}
