//! The hub's records. The SQL keeps to what SQLite and PostgreSQL share; only [`open`] knows which it is.

mod alerts;
mod audit;
mod changes;
mod clusters;
mod flows;
mod gateways;
mod infra;
mod nodes;
mod progress;
mod rotation;
mod settings;
mod tallies;
mod tokens;
mod users;

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

pub use alerts::Alert;
use anyhow::{Context, anyhow};
pub use audit::Actor;
use changes::Changes;
pub use changes::Topic;
pub use clusters::{ClusterRecord, Derived, place};
pub use flows::{FlowFilter, FlowStore};
pub use gateways::GatewayRecord;
pub use infra::{InfraRecord, Recipe, RunEnd, RunKind, RunRecord, SavedPlan};
pub use nodes::{InstanceRecord, NodeRecord, State};
pub use progress::{
    Cause, Change, ChangeKind, Choice, ClusterProgress, Condition, Departure, Formation, NodeProgress, Setup, Stop,
    Vacancy,
};
pub use rotation::rotate_key;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous};
use sqlx::{Pool, Row as _, SqlStr, Sqlite, Transaction};
pub use tallies::{SECONDS_IN_A_BAR, SECONDS_TALLIED};
pub use tokens::TokenRecord;
pub use users::UserRecord;

use crate::error::Result;
use crate::keys::Sealer;

type Db = Sqlite;
type Row = SqliteRow;

/// A released migration is never edited: sqlx keeps its checksum.
const MIGRATIONS: &[&str] =
    &[include_str!("../../migrations/state-0001.sql"), include_str!("../../migrations/state-0002.sql")];

pub struct Store {
    pools: Pools,
    shared: Arc<Shared>,
}

/// One consistent view. Changes are lost unless it is committed.
pub struct Tx {
    db: Transaction<'static, Db>,
    shared: Arc<Shared>,
    touched: Vec<Topic>,
}

struct Shared {
    sealer: Sealer,
    changes: Changes,
    /// Parsed, since one may hold 50,000 rules. An entry is good while its revision is the stored one.
    clusters: Mutex<HashMap<String, Arc<ClusterRecord>>>,
}

struct Pools {
    /// One connection, so that a check and the write that rests on it cannot be parted.
    writer: Pool<Db>,
    readers: Pool<Db>,
}

impl Store {
    pub async fn open(path: &Path, sealer: Sealer) -> anyhow::Result<Self> {
        let shared = Shared { sealer, changes: Changes::default(), clusters: Mutex::default() }.into();
        // What the hub has acknowledged must outlive a power cut.
        Ok(Self { pools: open(path, SqliteSynchronous::Full, MIGRATIONS).await?, shared })
    }

    pub async fn read(&self) -> Result<Tx> {
        self.begin(&self.pools.readers).await
    }

    pub async fn write(&self) -> Result<Tx> {
        self.begin(&self.pools.writer).await
    }

    /// Changes whenever a commit has touched `topic`. Subscribe first, and then read.
    pub fn subscribe(&self, topic: Topic) -> tokio::sync::watch::Receiver<()> {
        self.shared.changes.subscribe(topic)
    }

    /// For news that is not stored.
    pub fn announce(&self, topic: &Topic) {
        self.shared.changes.announce(topic);
    }

    /// Writes a whole and consistent copy to a new file, while others go on writing.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        sqlx::query("VACUUM INTO $1").bind(path.to_string_lossy()).execute(&self.pools.readers).await?;
        Ok(())
    }

    /// Leaves all that was committed in the one file.
    pub async fn close(self) {
        self.pools.readers.close().await;
        self.pools.writer.close().await;
    }

    async fn begin(&self, pool: &Pool<Db>) -> Result<Tx> {
        Ok(Tx { db: pool.begin().await?, shared: self.shared.clone(), touched: Vec::new() })
    }
}

impl Tx {
    pub async fn commit(self) -> Result<()> {
        // On a task of its own: a caller that hangs up just now must not leave a revocation stored and unannounced.
        let commit = tokio::spawn(async move {
            self.db.commit().await?;
            self.touched.iter().chain([&Topic::Anything]).for_each(|topic| self.shared.changes.announce(topic));
            Ok(())
        });
        commit.await.map_err(anyhow::Error::from)?
    }
}

async fn open(path: &Path, synchronous: SqliteSynchronous, scripts: &[&'static str]) -> anyhow::Result<Pools> {
    let open = async {
        // SQLite gives its other files this one's mode.
        OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        let options =
            SqliteConnectOptions::new().filename(path).journal_mode(SqliteJournalMode::Wal).synchronous(synchronous);
        let writer = SqlitePoolOptions::new().max_connections(1).connect_with(options.clone()).await?;
        let migrations = (1..).zip(scripts).map(|(version, sql)| {
            Migration::new(version, "".into(), MigrationType::Simple, SqlStr::from_static(sql), false)
        });
        Migrator::with_migrations(migrations.collect()).run(&writer).await.map_err(|cause| match cause {
            MigrateError::VersionMissing(_) => anyhow!("a newer Postern wrote it; upgrade this one"),
            other => anyhow!("{other}"),
        })?;
        let readers = SqlitePoolOptions::new().max_connections(4).connect_with(options.read_only(true)).await?;
        anyhow::Ok(Pools { writer, readers })
    };
    open.await.with_context(|| format!("cannot open the store {}", path.display()))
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
