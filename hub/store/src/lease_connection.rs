//! A hub's own connection to a shared database. On it the hub renews its lease, and hears of every commit.
//!
//! Each statement here commits by itself, so a hub that freezes holds no lock that another needs to end its lease.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{AnyConnection, ConnectOptions, query, query_scalar};

use crate::engine::{CONNECT_TIMEOUT, NEWER};
use crate::flows::FLOWS;
use crate::{Change, Database, STATE};

const CHANNEL: &str = "postern";
/// A notification holds 8,000 bytes, and no piece of news has 150.
const NEWS_AT_ONCE: usize = 50;

macro_rules! now {
    () => {
        "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)"
    };
}

/// What hubs tell each other through the database.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    Changed(Change),
    /// The flow log has records up to this number.
    Flows(i64),
    /// See [`crate::Store::catch_up`].
    Echo(String),
}

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("{0}")]
    Broken(sqlx::Error),
    #[error("another hub found this one overdue")]
    Overdue,
    #[error("cannot use the store any longer: {NEWER}")]
    Newer,
}

pub struct LeaseConnection(PgListener);

impl From<sqlx::Error> for LeaseError {
    fn from(cause: sqlx::Error) -> Self {
        Self::Broken(cause)
    }
}

/// Sends `news` to every hub, when the transaction that `db` is in commits.
pub(crate) async fn notify(db: &mut AnyConnection, news: &[News]) -> sqlx::Result<()> {
    for news in news.chunks(NEWS_AT_ONCE) {
        query("SELECT pg_notify($1, $2)")
            .bind(CHANNEL)
            .bind(encode(news)?)
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

impl LeaseConnection {
    pub async fn open(database: &Database) -> Result<Self, LeaseError> {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(CONNECT_TIMEOUT);
        let options = database.options()?.disable_statement_logging();
        let mut listener = PgListener::connect_with(&pool.connect_with(options).await?).await?;
        // News from while it was away would be lost.
        listener.eager_reconnect(false);
        listener.listen(CHANNEL).await?;
        let mut connection = Self(listener);
        connection.check_schema().await.map(|()| connection)
    }

    /// Ends the lease of each hub that is overdue, and its connections, and with those any lock that it holds.
    pub async fn end_overdue_leases(&mut self) -> Result<Vec<String>, LeaseError> {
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
        Ok(query_scalar(sql)
            .bind(CHANNEL)
            .bind(hubs_changed()?)
            .fetch_all(&mut self.0)
            .await?)
    }

    /// Replaces the hub's lease `from` by `to`, good for `life`. Returns false if it has neither that one nor none.
    pub async fn replace_lease(
        &mut self,
        address: SocketAddr,
        from: &str,
        to: Option<&str>,
        life: Duration,
    ) -> Result<bool, LeaseError> {
        let sql = concat!(
            "UPDATE hubs SET term = $3, client = current_setting('application_name'), due_at = $4 + ",
            now!(),
            " WHERE address = $1 AND (term IS NULL OR term = $2) RETURNING pg_notify($5, $6)"
        );
        let update = query(sql)
            .bind(address.to_string())
            .bind(from)
            .bind(to)
            .bind(life.as_millis() as i64);
        Ok(update
            .bind(CHANNEL)
            .bind(hubs_changed()?)
            .execute(&mut self.0)
            .await?
            .rows_affected()
            > 0)
    }

    pub async fn renew(&mut self, lease: &str, life: Duration) -> Result<(), LeaseError> {
        self.check_schema().await?;
        let sql = concat!("UPDATE hubs SET due_at = $2 + ", now!(), " WHERE term = $1");
        match query(sql)
            .bind(lease)
            .bind(life.as_millis() as i64)
            .execute(&mut self.0)
            .await?
            .rows_affected()
        {
            0 => Err(LeaseError::Overdue),
            _ => Ok(()),
        }
    }

    /// Waits for a commit. It can be cancelled.
    pub async fn next_news(&mut self) -> Result<Vec<News>, LeaseError> {
        let closed = || sqlx::Error::Io(std::io::ErrorKind::ConnectionReset.into());
        let notification = self.0.try_recv().await?.ok_or_else(closed)?;
        // A later release may have news that this one has no use for.
        let pieces: Vec<serde_json::Value> =
            serde_json::from_str(notification.payload()).unwrap_or_default();
        Ok(pieces
            .into_iter()
            .filter_map(|piece| serde_json::from_value(piece).ok())
            .collect())
    }

    /// A newer hub may migrate the store while this one runs.
    async fn check_schema(&mut self) -> Result<(), LeaseError> {
        let sql = "SELECT (SELECT COUNT(*) FROM _sqlx_migrations) + (SELECT COUNT(*) FROM _sqlx_migrations_flows)";
        let applied: Vec<i64> = query_scalar(sql).fetch_all(&mut self.0).await?;
        let known = (STATE.migrations.len() + FLOWS.migrations.len()) as i64;
        if applied == [known] {
            Ok(())
        } else {
            Err(LeaseError::Newer)
        }
    }
}

fn hubs_changed() -> sqlx::Result<String> {
    encode(&[News::Changed(Change::Hubs)])
}

fn encode(news: &[News]) -> sqlx::Result<String> {
    serde_json::to_string(news).map_err(|cause| sqlx::Error::Encode(cause.into()))
}
