//! What a person should hear of. An alert is stored with the change that causes it, and sent from here.

use postern_os::clock::now;
use sqlx::{query, query_as};

use super::{Topic, Tx};
use crate::error::Result;
use crate::keys::new_id;

/// After this a matter that is not over is raised again.
const SECONDS_KEPT: i64 = 7 * 24 * 60 * 60;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Alert {
    pub kind: &'static str,
    pub cluster: Option<String>,
    /// With the two above, it tells this matter from others.
    pub subject: String,
}

#[derive(serde::Serialize)]
pub struct Unsent {
    pub id: String,
    pub at: String,
    pub kind: String,
    pub cluster: Option<String>,
    pub message: String,
}

impl Alert {
    pub fn new(kind: &'static str, cluster: &str, subject: &str) -> Self {
        Self { kind, cluster: Some(cluster.to_owned()).filter(|name| !name.is_empty()), subject: subject.into() }
    }

    fn matter(&self) -> String {
        format!("{}/{}/{}", self.kind, self.cluster.as_deref().unwrap_or_default(), self.subject)
    }
}

impl Tx {
    /// Does nothing if it has been raised, and not resolved since.
    pub async fn raise(&mut self, alert: &Alert, message: &str) -> Result<()> {
        let sql = "INSERT INTO alerts VALUES ($1, $2, $3, $4, $5, $6, NULL) ON CONFLICT (matter) DO NOTHING";
        let insert = query(sql).bind(new_id()).bind(alert.matter()).bind(now()).bind(alert.kind).bind(&alert.cluster);
        if insert.bind(message).execute(&mut *self.db).await?.rows_affected() > 0 {
            tracing::warn!(alert = alert.kind, cluster = alert.cluster, "{message}");
            self.touched.push(Topic::Alerts);
        }
        Ok(())
    }

    pub async fn resolve(&mut self, alert: &Alert) -> Result<()> {
        query("UPDATE alerts SET matter = NULL WHERE matter = $1").bind(alert.matter()).execute(&mut *self.db).await?;
        Ok(())
    }

    /// The oldest that was raised after `time`.
    pub async fn unsent_alert(&mut self, time: i64) -> Result<Option<Unsent>> {
        let sql =
            "SELECT id, at, kind, cluster, message FROM alerts WHERE sent_at IS NULL AND at > $1 ORDER BY at LIMIT 1";
        let row = query_as(sql).bind(time).fetch_optional(&mut *self.db).await?;
        Ok(row.map(|(id, at, kind, cluster, message)| Unsent {
            id,
            at: postern_os::text::time(at),
            kind,
            cluster,
            message,
        }))
    }

    /// Times and messages: first of those that last until they are resolved, then of others that came after `time`.
    pub async fn open_alerts(&mut self, time: i64) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT at, message FROM alerts WHERE matter IS NOT NULL AND kind <> 'node_pending'
                   AND (at > $1 OR kind IN ('backup_failed', 'quorum_at_risk'))
                   ORDER BY kind NOT IN ('backup_failed', 'quorum_at_risk'), at DESC LIMIT 10";
        Ok(query_as(sql).bind(time).fetch_all(&mut *self.db).await?)
    }

    /// By kind.
    pub async fn count_open_alerts(&mut self) -> Result<Vec<(String, i64)>> {
        let sql = "SELECT kind, COUNT(*) FROM alerts WHERE matter IS NOT NULL AND kind <> 'node_pending' GROUP BY kind";
        Ok(query_as(sql).fetch_all(&mut *self.db).await?)
    }

    pub async fn note_sent(&mut self, id: &str) -> Result<()> {
        query("UPDATE alerts SET sent_at = $2 WHERE id = $1").bind(id).bind(now()).execute(&mut *self.db).await?;
        Ok(())
    }

    pub async fn prune_alerts(&mut self) -> Result<()> {
        query("DELETE FROM alerts WHERE at < $1").bind(now() - SECONDS_KEPT).execute(&mut *self.db).await?;
        Ok(())
    }
}
