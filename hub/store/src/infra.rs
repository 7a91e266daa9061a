//! A cluster's infrastructure, and the runs of OpenTofu that made it.

use std::net::SocketAddr;

use postern_model::{
    Actor, AuditAction, AuditOutcome, ClusterName, InfraRecord, RunEnd, RunKind, RunRecord,
    RunState,
};
use sqlx::query;

use crate::columns::{Columns, from_json, to_json};
use crate::{ReadTx, Result, WriteTx};

impl ReadTx {
    pub async fn infra(&mut self, cluster: &ClusterName) -> Result<InfraRecord> {
        let select = query("SELECT record FROM infra WHERE cluster = $1").bind(cluster.as_str());
        match select.fetch_optional(&mut *self.db).await? {
            Some(row) => row.required("record", from_json),
            None => Ok(InfraRecord::default()),
        }
    }

    /// Newest first.
    pub async fn runs(&mut self, cluster: &ClusterName, limit: u32) -> Result<Vec<RunRecord>> {
        let sql = "SELECT record FROM infra_runs WHERE cluster = $1 ORDER BY number DESC LIMIT $2";
        let rows = query(sql)
            .bind(cluster.as_str())
            .bind(i64::from(limit))
            .fetch_all(&mut *self.db)
            .await?;
        rows.iter()
            .map(|row| row.required("record", from_json))
            .collect()
    }

    pub async fn last_run(&mut self, cluster: &ClusterName) -> Result<Option<RunRecord>> {
        Ok(self.runs(cluster, 1).await?.pop())
    }

    pub async fn run(&mut self, cluster: &ClusterName, number: u32) -> Result<Option<RunRecord>> {
        let sql = "SELECT record FROM infra_runs WHERE cluster = $1 AND number = $2";
        let row = query(sql)
            .bind(cluster.as_str())
            .bind(i64::from(number))
            .fetch_optional(&mut *self.db)
            .await?;
        row.map(|row| row.required("record", from_json)).transpose()
    }
}

impl WriteTx {
    pub async fn save_infra(&mut self, cluster: &ClusterName, infra: &InfraRecord) -> Result<()> {
        let sql = "INSERT INTO infra (cluster, record) VALUES ($1, $2)
                   ON CONFLICT (cluster) DO UPDATE SET record = excluded.record";
        query(sql)
            .bind(cluster.as_str())
            .bind(to_json(infra)?)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    pub async fn save_run(&mut self, cluster: &ClusterName, run: &RunRecord) -> Result<()> {
        let sql = "INSERT INTO infra_runs (cluster, number, record) VALUES ($1, $2, $3)
                   ON CONFLICT (cluster, number) DO UPDATE SET record = excluded.record";
        let insert = query(sql)
            .bind(cluster.as_str())
            .bind(i64::from(run.number))
            .bind(to_json(run)?);
        insert.execute(&mut *self.db).await?;
        Ok(())
    }

    /// Saves a run that has ended, and audits how.
    pub async fn end_run(&mut self, cluster: &ClusterName, run: &RunRecord) -> Result<()> {
        let action = if run.kind == RunKind::Apply {
            AuditAction::ApplyEnded
        } else {
            AuditAction::of_run(run.kind)
        };
        let is_well = matches!(run.state(), RunState::Succeeded | RunState::Planned);
        let outcome = if is_well {
            AuditOutcome::Succeeded
        } else {
            AuditOutcome::Failed
        };
        self.audit_as(
            outcome,
            &Actor::Hub,
            action,
            cluster,
            &format!("run {} {}", run.number, run.state()),
        );
        self.save_run(cluster, run).await
    }

    /// Ends the runs of hubs that are known to have stopped. A hub that is only overdue may still be at work.
    pub async fn interrupt_runs(
        &mut self,
        has_stopped: impl Fn(Option<SocketAddr>) -> bool,
    ) -> Result<()> {
        for name in self.cluster_names().await? {
            if let Some(mut run) = self
                .last_run(&name)
                .await?
                .filter(|run| run.end.is_none() && has_stopped(run.hub))
            {
                run.end = Some(RunEnd {
                    at: self.now(),
                    error: None,
                    was_interrupted: true,
                });
                self.end_run(&name, &run).await?;
            }
        }
        Ok(())
    }
}
