//! The hub's own: its settings, and when it was down.

use postern_os::clock::now;
use sqlx::{query, query_scalar};

use super::Tx;
use crate::error::Result;

pub(super) const ALIVE_AT: &str = "alive_at";

impl Tx {
    pub async fn setting(&mut self, name: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT value FROM settings WHERE name = $1").bind(name).fetch_optional(&mut *self.db).await?)
    }

    pub async fn set_setting(&mut self, name: &str, value: &str) -> Result<()> {
        let sql = "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        query(sql).bind(name).bind(value).execute(&mut *self.db).await?;
        Ok(())
    }

    /// Returns whether it was there.
    pub async fn remove_setting(&mut self, name: &str) -> Result<bool> {
        Ok(query("DELETE FROM settings WHERE name = $1").bind(name).execute(&mut *self.db).await?.rows_affected() > 0)
    }

    pub async fn note_alive(&mut self) -> Result<()> {
        self.set_setting(ALIVE_AT, &now().to_string()).await
    }

    /// For when no other hub runs: records the time since one was last alive as an outage.
    pub async fn note_start(&mut self) -> Result<()> {
        if let Some(began) = self.setting(ALIVE_AT).await?.and_then(|text| text.parse::<i64>().ok()) {
            query("INSERT INTO outages VALUES ($1, $2)").bind(began).bind(now()).execute(&mut *self.db).await?;
        }
        self.note_alive().await
    }

    /// The start and end of each outage that ended after `time`.
    pub async fn outages_since(&mut self, time: i64) -> Result<Vec<(i64, i64)>> {
        let sql = "SELECT began_at, ended_at FROM outages WHERE ended_at > $1";
        Ok(sqlx::query_as(sql).bind(time).fetch_all(&mut *self.db).await?)
    }
}
