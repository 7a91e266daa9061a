//! The egress rules that users add for a while.

use postern_model::{ClusterName, TemporaryRule};
use postern_policy::Rule;
use sqlx::{Row as _, query};

use crate::columns::{Columns, Row, from_json, to_json};
use crate::{Change, ReadTx, Result, WriteTx};

impl ReadTx {
    /// Those that have not ended.
    pub async fn temporary_rules(&mut self, cluster: &ClusterName) -> Result<Vec<TemporaryRule>> {
        let sql =
            "SELECT * FROM temporary_rules WHERE cluster = $1 AND expires_at > $2 ORDER BY rule";
        let select = query(sql).bind(cluster.as_str()).bind(self.now().0);
        select
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl WriteTx {
    /// It takes the place of an equal rule. With an `until` that is not in the future, it ends that.
    pub async fn save_temporary_rule(
        &mut self,
        cluster: &ClusterName,
        temporary: &TemporaryRule,
    ) -> Result<()> {
        let sql = "INSERT INTO temporary_rules (cluster, rule, expires_at, created_by, reason) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (cluster, rule) DO UPDATE SET
                     expires_at = excluded.expires_at, created_by = excluded.created_by, reason = excluded.reason";
        let mut rule = temporary.rule.clone();
        let until = rule.until.take().unwrap_or_default();
        query(sql)
            .bind(cluster.as_str())
            .bind(to_json(&rule)?)
            .bind(until)
            .bind(&temporary.created_by)
            .bind(&temporary.reason)
            .execute(&mut *self.db)
            .await?;
        let delete = query("DELETE FROM temporary_rules WHERE expires_at <= $1");
        delete.bind(self.now().0).execute(&mut *self.db).await?;
        self.changes.push(Change::Cluster(cluster.clone()));
        Ok(())
    }

    /// Returns the rules that had not ended, each with its cluster.
    pub async fn delete_temporary_rules_of(
        &mut self,
        user: &str,
    ) -> Result<Vec<(ClusterName, TemporaryRule)>> {
        let sql =
            "DELETE FROM temporary_rules WHERE created_by = $1 AND expires_at > $2 RETURNING *";
        let delete = query(sql).bind(user).bind(self.now().0);
        let mut deleted = Vec::new();
        for row in delete.fetch_all(&mut *self.db).await? {
            let cluster: ClusterName = row.id("cluster")?;
            self.changes.push(Change::Cluster(cluster.clone()));
            deleted.push((cluster, read(&row)?));
        }
        Ok(deleted)
    }
}

fn read(row: &Row) -> Result<TemporaryRule> {
    Ok(TemporaryRule {
        rule: Rule {
            until: row.try_get("expires_at")?,
            ..row.required("rule", from_json)?
        },
        created_by: row.try_get("created_by")?,
        reason: row.try_get("reason")?,
    })
}
