//! A hub's own connection to a shared database. On it the hub shows that it is alive, and hears of every commit.
//!
//! Each statement here commits by itself, so that a hub which freezes holds no lock that another needs to throw it out.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{AnyConnection, ConnectOptions, query, query_scalar};

use super::engine::{CONNECT_PATIENCE, NEWER};
use super::flows::FLOWS;
use super::{Database, STATE, Topic};
use crate::keys::new_id;

const CHANNEL: &str = "postern";
/// A notification holds 8,000 bytes, and no piece of news has 100.
const NEWS_AT_ONCE: usize = 64;

macro_rules! now {
    () => {
        "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)"
    };
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum News {
    Touched(Topic),
    /// The flow log has records up to this number.
    Flows(i64),
}

#[derive(Debug, thiserror::Error)]
pub enum TetherError {
    #[error("{0}")]
    Broken(sqlx::Error),
    #[error("another hub found this one overdue")]
    ThrownOut,
    #[error("cannot use the store any longer: {NEWER}")]
    Newer,
}

pub struct Tether(PgListener);

impl From<sqlx::Error> for TetherError {
    fn from(cause: sqlx::Error) -> Self {
        Self::Broken(cause)
    }
}

/// For one process's connections, so that its successor at the same address is not thrown out with it.
pub fn new_client_name(address: SocketAddr) -> String {
    format!("postern {} {address}", new_id())
}

/// Part of the transaction that `db` is in.
pub(super) async fn tell(db: &mut AnyConnection, news: impl IntoIterator<Item = News>) -> sqlx::Result<()> {
    for news in Vec::from_iter(news.into_iter().collect::<HashSet<_>>()).chunks(NEWS_AT_ONCE) {
        query("SELECT pg_notify($1, $2)").bind(CHANNEL).bind(encode(news)?).execute(&mut *db).await?;
    }
    Ok(())
}

impl Tether {
    pub async fn open(database: &Database) -> Result<Self, TetherError> {
        let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(CONNECT_PATIENCE);
        let options = database.options()?.disable_statement_logging();
        let mut listener = PgListener::connect_with(&pool.connect_with(options).await?).await?;
        // What was said in between would be lost.
        listener.eager_reconnect(false);
        listener.listen(CHANNEL).await?;
        let mut tether = Self(listener);
        tether.check_schema().await.map(|()| tether)
    }

    /// Ends the term of each hub that is overdue, and its connections, and with those any lock that it holds.
    pub async fn throw_out_overdue(&mut self) -> Result<Vec<String>, TetherError> {
        let sql = concat!(
            "WITH overdue AS (UPDATE hubs SET term = NULL WHERE term IS NOT NULL AND due_at < ",
            now!(),
            " RETURNING address, client)
             SELECT address, pg_notify($1, $2),
                    (SELECT COUNT(pg_terminate_backend(pid)) FROM pg_stat_activity
                     WHERE datname = current_database() AND usename = current_user
                     AND application_name = client AND pid <> pg_backend_pid())
             FROM overdue"
        );
        Ok(query_scalar(sql).bind(CHANNEL).bind(of_hubs()?).fetch_all(&mut self.0).await?)
    }

    /// Replaces the hub's term `from` by `to`, good for `life`. Returns false if it has neither that one nor none.
    pub async fn change_term(
        &mut self,
        address: SocketAddr,
        (from, to): (&str, Option<&str>),
        life: Duration,
    ) -> Result<bool, TetherError> {
        let sql = concat!(
            "UPDATE hubs SET term = $3, client = current_setting('application_name'), due_at = $4 + ",
            now!(),
            " WHERE address = $1 AND (term IS NULL OR term = $2) RETURNING pg_notify($5, $6)"
        );
        let update = query(sql).bind(address.to_string()).bind(from).bind(to).bind(life.as_millis() as i64);
        Ok(update.bind(CHANNEL).bind(of_hubs()?).execute(&mut self.0).await?.rows_affected() > 0)
    }

    pub async fn renew(&mut self, term: &str, life: Duration) -> Result<(), TetherError> {
        self.check_schema().await?;
        let sql = concat!("UPDATE hubs SET due_at = $2 + ", now!(), " WHERE term = $1");
        match query(sql).bind(term).bind(life.as_millis() as i64).execute(&mut self.0).await?.rows_affected() {
            0 => Err(TetherError::ThrownOut),
            _ => Ok(()),
        }
    }

    /// Waits for a commit. It can be cancelled.
    pub async fn next_news(&mut self) -> Result<Vec<News>, TetherError> {
        let closed = || sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into());
        let notification = self.0.try_recv().await?.ok_or_else(closed)?;
        // A later release may have news that this one has no use for.
        let pieces: Vec<serde_json::Value> = serde_json::from_str(notification.payload()).unwrap_or_default();
        Ok(pieces.into_iter().filter_map(|piece| serde_json::from_value(piece).ok()).collect())
    }

    /// A newer hub may migrate the store while this one runs.
    async fn check_schema(&mut self) -> Result<(), TetherError> {
        let sql = "SELECT (SELECT COUNT(*) FROM _sqlx_migrations) + (SELECT COUNT(*) FROM _sqlx_migrations_flows)";
        let applied: Vec<i64> = query_scalar(sql).fetch_all(&mut self.0).await?;
        let known = (STATE.migrations.len() + FLOWS.migrations.len()) as i64;
        if applied == [known] { Ok(()) } else { Err(TetherError::Newer) }
    }
}

fn of_hubs() -> sqlx::Result<String> {
    encode(&[News::Touched(Topic::Hubs), News::Touched(Topic::Anything)])
}

fn encode(news: &[News]) -> sqlx::Result<String> {
    serde_json::to_string(news).map_err(|cause| sqlx::Error::Encode(cause.into()))
}
