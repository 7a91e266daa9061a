//! Who did what. Each record is written in the same transaction as the change that it tells of.

use postern_model::{Actor, AuditAction, AuditFilter, AuditOutcome, AuditRecord};
use sqlx::{AssertSqlSafe, Row as _, query, query_scalar};

use crate::columns::{Columns, Row, batches, one_of, placeholders};
use crate::{ReadTx, Result, WriteTx};

/// So that a page of records stays small, however much one call changes.
const LINES_IN_A_RECORD: usize = 100;

pub(crate) struct AuditEntry {
    actor: String,
    address: Option<String>,
    action: AuditAction,
    outcome: AuditOutcome,
    subject: String,
    detail: String,
}

impl ReadTx {
    /// The latest hundred records about `subject`, oldest first.
    pub async fn history(&mut self, subject: &str) -> Result<Vec<AuditRecord>> {
        let sql = "SELECT * FROM audit WHERE subject = $1 ORDER BY number DESC LIMIT 100";
        query(sql)
            .bind(subject)
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .rev()
            .map(read)
            .collect()
    }

    /// Newest first. A node is shown and found by its name, also after it was forgotten.
    pub async fn audit_records(&mut self, filter: &AuditFilter) -> Result<Vec<AuditRecord>> {
        let order = if filter.after.is_some() {
            "ASC"
        } else {
            "DESC"
        };
        let clusters = filter.clusters.as_deref().unwrap_or_default();
        let within = filter
            .clusters
            .as_ref()
            .map(|all| one_of("cluster", all.len(), 8))
            .unwrap_or_default();
        let sql = format!("SELECT number, at, actor, address, action, outcome, detail, cluster,
                          COALESCE((SELECT name FROM nodes WHERE id = subject),
                                   (SELECT name FROM forgotten_nodes WHERE id = subject), subject) AS subject
                   FROM audit WHERE number < $1 AND number > $7 AND at >= $2 AND ($3 IS NULL OR actor = $3)
                     AND ($4 IS NULL OR REPLACE(action, $4, '') <> action)
                     AND ($5 IS NULL OR audit.subject = $5 OR audit.subject IN
                          (SELECT id FROM nodes WHERE name = $5 UNION SELECT id FROM forgotten_nodes WHERE name = $5)){within}
                   ORDER BY number {order} LIMIT $6");
        let select = query(AssertSqlSafe(sql))
            .bind(
                filter
                    .before
                    .and_then(|number| number.try_into().ok())
                    .unwrap_or(i64::MAX),
            )
            .bind(filter.since.0)
            .bind(&filter.actor)
            .bind(&filter.action)
            .bind(&filter.subject)
            .bind(i64::from(filter.limit))
            .bind(
                filter
                    .after
                    .map_or(0, |number| number.try_into().unwrap_or(i64::MAX)),
            );
        clusters
            .iter()
            .fold(select, |select, name| select.bind(name.as_str()))
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl WriteTx {
    /// `subject` is the id or name of what was acted on.
    pub fn audit(&mut self, actor: &Actor, action: AuditAction, subject: &str, detail: &str) {
        self.audit_as(action.outcome(), actor, action, subject, detail);
    }

    /// Records a change of many lines, after `heading`. It takes several records if it is long, and none is left out.
    pub fn audit_lines(
        &mut self,
        outcome: AuditOutcome,
        actor: &Actor,
        action: AuditAction,
        subject: &str,
        heading: &str,
        lines: &[String],
    ) {
        if lines.is_empty() {
            self.audit_as(outcome, actor, action, subject, heading);
        }
        let parts = lines.len().div_ceil(LINES_IN_A_RECORD);
        for (part, lines) in (1..).zip(lines.chunks(LINES_IN_A_RECORD)) {
            let place = if parts > 1 {
                format!(" (part {part} of {parts})")
            } else {
                String::new()
            };
            self.audit_as(
                outcome,
                actor,
                action,
                subject,
                &format!("{heading}{place}: {}", lines.join("; ")),
            );
        }
    }

    pub fn audit_as(
        &mut self,
        outcome: AuditOutcome,
        actor: &Actor,
        action: AuditAction,
        subject: &str,
        detail: &str,
    ) {
        self.audit_entries.push(AuditEntry {
            actor: actor.name().into(),
            address: actor.address().map(|address| address.to_string()),
            action,
            outcome,
            subject: subject.into(),
            detail: detail.into(),
        });
    }

    pub(crate) async fn write_audit_entries(&mut self) -> Result<()> {
        let entries = std::mem::take(&mut self.audit_entries);
        if entries.is_empty() {
            return Ok(());
        }
        let now = self.now();
        let last: i64 = query_scalar("SELECT COALESCE(MAX(number), 0) FROM audit")
            .fetch_one(&mut *self.db)
            .await?;
        let mut number = last;
        for entries in batches(&entries) {
            let mut insert = query(AssertSqlSafe(format!(
                "INSERT INTO audit (number, at, actor, address, action, outcome, subject, detail, cluster) VALUES {}",
                placeholders(entries.len(), 9)
            )));
            for AuditEntry {
                actor,
                address,
                action,
                outcome,
                subject,
                detail,
            } in entries
            {
                number += 1;
                let is_of_the_hub =
                    *action == AuditAction::BackupTaken && subject == AuditAction::OF_THE_HUB;
                let cluster = (action.is_about_a_cluster() && !is_of_the_hub).then_some(subject);
                insert = insert.bind(number).bind(now.0).bind(actor).bind(address);
                insert = insert
                    .bind(action.to_string())
                    .bind(outcome.to_string())
                    .bind(subject)
                    .bind(detail)
                    .bind(cluster);
            }
            insert.execute(&mut *self.db).await?;
        }
        let sql = "UPDATE audit SET cluster = COALESCE((SELECT cluster FROM nodes WHERE id = audit.subject),
                                                       (SELECT cluster FROM forgotten_nodes WHERE id = audit.subject),
                                                       (SELECT cluster FROM tokens WHERE id = audit.subject))
                   WHERE number > $1 AND cluster IS NULL";
        query(sql).bind(last).execute(&mut *self.db).await?;
        Ok(())
    }
}

fn read(row: &Row) -> Result<AuditRecord> {
    Ok(AuditRecord {
        number: row.try_get::<i64, _>("number")?.unsigned_abs(),
        at: row.time("at")?,
        actor: row.try_get("actor")?,
        address: row.try_get("address")?,
        action: row.try_get("action")?,
        outcome: row.try_get("outcome")?,
        subject: row.try_get("subject")?,
        detail: row.try_get("detail")?,
        cluster: row.optional_id("cluster")?,
    })
}
