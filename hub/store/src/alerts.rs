//! Alerts. Each is stored with the change that causes it, and sent from here.
//!
//! The column `matter` holds an open alert's dedup key, and is null once the alert is resolved.

use postern_model::{Alert, ClusterName, RaisedAlert, Timestamp};
use postern_os::random::new_id;
use sqlx::{AssertSqlSafe, Row as _, query, query_as, query_scalar};

use crate::columns::{Columns, Row, one_of};
use crate::{Change, LeaderTx, ReadTx, Result, WriteTx};

/// After this, an alert that is still true is raised again.
const SECONDS_KEPT: i64 = 7 * 24 * 60 * 60;

impl ReadTx {
    /// The oldest alert that was raised after `time` and has not been sent.
    pub async fn unsent_alert(&mut self, time: Timestamp) -> Result<Option<RaisedAlert>> {
        let sql = "SELECT * FROM alerts WHERE sent_at IS NULL AND at > $1 ORDER BY at LIMIT 1";
        query(sql)
            .bind(time.0)
            .fetch_optional(&mut *self.db)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Ten at most: first those that last until they are resolved, and then others that were raised after `time`.
    ///
    /// With `only`, those about other clusters and about the hub itself are left out.
    pub async fn open_alerts(
        &mut self,
        time: Timestamp,
        only: Option<&[ClusterName]>,
    ) -> Result<Vec<RaisedAlert>> {
        let within = only
            .map(|all| one_of("cluster", all.len(), 2))
            .unwrap_or_default();
        let sql = format!("SELECT * FROM alerts WHERE matter IS NOT NULL AND kind <> 'node_pending'
                   AND (at > $1 OR kind IN ('backup_failed', 'gateway_lost', 'quorum_at_risk')){within}
                   ORDER BY kind NOT IN ('backup_failed', 'gateway_lost', 'quorum_at_risk'), at DESC LIMIT 10");
        let select = query(AssertSqlSafe(sql)).bind(time.0);
        only.unwrap_or_default()
            .iter()
            .fold(select, |select, name| select.bind(name.as_str()))
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// The message that `alert` was raised with, if it is open.
    pub async fn open_alert(&mut self, alert: &Alert) -> Result<Option<String>> {
        let select =
            query_scalar("SELECT message FROM alerts WHERE matter = $1").bind(alert.dedup_key());
        Ok(select.fetch_optional(&mut *self.db).await?)
    }

    /// By kind.
    pub async fn count_open_alerts(&mut self) -> Result<Vec<(String, i64)>> {
        let sql = "SELECT kind, COUNT(*) FROM alerts WHERE matter IS NOT NULL AND kind <> 'node_pending' GROUP BY kind";
        Ok(query_as(sql).fetch_all(&mut *self.db).await?)
    }
}

impl WriteTx {
    /// Does nothing if the alert is open already.
    pub async fn raise(&mut self, alert: &Alert, message: &str) -> Result<()> {
        let sql = "INSERT INTO alerts (id, matter, at, kind, cluster, message) VALUES ($1, $2, $3, $4, $5, $6)
                   ON CONFLICT (matter) DO NOTHING";
        let kind = alert.kind.to_string();
        let cluster = alert.cluster.as_deref();
        let insert = query(sql)
            .bind(new_id())
            .bind(alert.dedup_key())
            .bind(self.now().0)
            .bind(&kind)
            .bind(cluster);
        if insert
            .bind(message)
            .execute(&mut *self.db)
            .await?
            .rows_affected()
            > 0
        {
            tracing::warn!(alert = kind, cluster, "{message}");
            self.changes.push(Change::Alerts);
        }
        Ok(())
    }

    pub async fn resolve(&mut self, alert: &Alert) -> Result<()> {
        let update = query("UPDATE alerts SET matter = NULL WHERE matter = $1");
        update
            .bind(alert.dedup_key())
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

impl LeaderTx {
    pub async fn note_alert_sent(&mut self, id: &str) -> Result<()> {
        let update = query("UPDATE alerts SET sent_at = $2 WHERE id = $1");
        update
            .bind(id)
            .bind(self.now().0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn prune_alerts(&mut self) -> Result<()> {
        let oldest = self.steady_time().await? - SECONDS_KEPT;
        query("DELETE FROM alerts WHERE at < $1")
            .bind(oldest.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

fn read(row: &Row) -> Result<RaisedAlert> {
    Ok(RaisedAlert {
        id: row.try_get("id")?,
        at: row.time("at")?,
        kind: row.try_get("kind")?,
        cluster: row.try_get("cluster")?,
        message: row.try_get("message")?,
    })
}
