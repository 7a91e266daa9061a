//! Who did what. Each record is written in the same transaction as the change that it tells of.

use postern_model::{Actor, AuditAction, AuditFilter, AuditRecord};
use sqlx::{AssertSqlSafe, Row as _, query, query_scalar};

use crate::columns::{Columns, Row, batches, placeholders};
use crate::{ReadTx, Result, WriteTx};

pub(crate) struct AuditEntry {
    actor: String,
    address: Option<String>,
    action: AuditAction,
    subject: String,
    detail: String,
}

impl ReadTx {
    /// The latest hundred records about `subject`, oldest first.
    pub async fn history(&mut self, subject: &str) -> Result<Vec<AuditRecord>> {
        let sql = "SELECT * FROM audit WHERE subject = $1 ORDER BY number DESC LIMIT 100";
        query(sql).bind(subject).fetch_all(&mut *self.db).await?.iter().rev().map(read).collect()
    }

    /// Newest first. A node that still exists is shown by its name.
    pub async fn audit_records(&mut self, filter: &AuditFilter) -> Result<Vec<AuditRecord>> {
        let sql = "SELECT number, at, actor, address, action, detail,
                          COALESCE((SELECT name FROM nodes WHERE id = subject), subject) AS subject
                   FROM audit WHERE number < $1 AND at >= $2 AND ($3 IS NULL OR actor = $3)
                   AND ($4 IS NULL OR REPLACE(action, $4, '') <> action)
                   AND ($5 IS NULL OR audit.subject = $5 OR audit.subject IN (SELECT id FROM nodes WHERE name = $5))
                   ORDER BY number DESC LIMIT $6";
        let select = query(sql)
            .bind(filter.before.and_then(|number| number.try_into().ok()).unwrap_or(i64::MAX))
            .bind(filter.since.0)
            .bind(&filter.actor)
            .bind(&filter.action)
            .bind(&filter.subject)
            .bind(i64::from(filter.limit));
        select.fetch_all(&mut *self.db).await?.iter().map(read).collect()
    }
}

impl WriteTx {
    /// `subject` is the id or name of what was acted on.
    pub fn audit(&mut self, actor: &Actor, action: AuditAction, subject: &str, detail: &str) {
        self.audit_entries.push(AuditEntry {
            actor: actor.name().into(),
            address: actor.address().map(|address| address.to_string()),
            action,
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
        let mut number: i64 =
            query_scalar("SELECT COALESCE(MAX(number), 0) FROM audit").fetch_one(&mut *self.db).await?;
        for entries in batches(&entries) {
            let mut insert = query(AssertSqlSafe(format!(
                "INSERT INTO audit (number, at, actor, address, action, subject, detail) VALUES {}",
                placeholders(entries.len(), 7)
            )));
            for AuditEntry { actor, address, action, subject, detail } in entries {
                number += 1;
                insert = insert.bind(number).bind(now.0).bind(actor).bind(address);
                insert = insert.bind(action.to_string()).bind(subject).bind(detail);
            }
            insert.execute(&mut *self.db).await?;
        }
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
        subject: row.try_get("subject")?,
        detail: row.try_get("detail")?,
    })
}
