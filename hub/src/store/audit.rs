//! Who did what, written in the same transaction as the change; and who was turned away.

use std::net::IpAddr;

use postern_os::clock::now;
use postern_proto::v1::{AuditRecord, Event, ListAuditRequest, Refusal};
use sqlx::{query, query_as, query_scalar};

use super::Tx;
use crate::error::Result;
use crate::roles::UserRole;

const REFUSALS_KEPT: i64 = 1000;

#[derive(Clone, Debug)]
pub struct Actor {
    /// A user's name, or `node`, `gateway` or `hub`.
    pub name: String,
    pub address: Option<IpAddr>,
    /// Only a user has one.
    pub role: Option<UserRole>,
}

/// In characters. A reason is part of a key, and PostgreSQL indexes none over about 2,700 bytes.
pub const LONGEST_REFUSAL: usize = 600;

impl Actor {
    pub fn new(name: &str, address: impl Into<Option<IpAddr>>) -> Self {
        Self { name: name.into(), address: address.into(), role: None }
    }
}

impl Tx {
    /// `subject` is the id or name of what was acted on.
    pub async fn audit(&mut self, actor: &Actor, action: &str, subject: &str, detail: &str) -> Result<()> {
        query("INSERT INTO audit SELECT COALESCE(MAX(number), 0) + 1, $1, $2, $3, $4, $5, $6 FROM audit")
            .bind(now())
            .bind(&actor.name)
            .bind(actor.address.map(|address| address.to_string()))
            .bind(action)
            .bind(subject)
            .bind(detail)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }

    /// The latest hundred, oldest first.
    pub async fn events(&mut self, subject: &str) -> Result<Vec<Event>> {
        let sql = "SELECT at, actor, action, detail FROM audit WHERE subject = $1 ORDER BY number DESC LIMIT 100";
        let rows = query_as(sql).bind(subject).fetch_all(&mut *self.db).await?;
        Ok(rows.into_iter().rev().map(|(at, actor, action, detail)| Event { at, actor, action, detail }).collect())
    }

    /// Newest first.
    pub async fn audit_records(&mut self, filter: &ListAuditRequest) -> Result<Vec<AuditRecord>> {
        let sql = "SELECT number, at, actor, address, action, COALESCE((SELECT name FROM nodes WHERE id = subject), subject), detail
                   FROM audit WHERE number < $1 AND at >= $2 AND ($3 IS NULL OR actor = $3)
                   AND ($4 IS NULL OR REPLACE(action, $4, '') <> action)
                   AND ($5 IS NULL OR subject = $5 OR subject IN (SELECT id FROM nodes WHERE name = $5))
                   ORDER BY number DESC LIMIT $6";
        let before = filter.before.and_then(|number| number.try_into().ok()).unwrap_or(i64::MAX);
        let query = query_as(sql).bind(before).bind(filter.since).bind(&filter.actor).bind(&filter.action);
        let rows = query.bind(&filter.subject).bind(i64::from(filter.limit)).fetch_all(&mut *self.db).await?;
        let record = |(number, at, actor, address, action, subject, detail): (i64, _, _, _, _, _, _)| AuditRecord {
            number: number.unsigned_abs(),
            at,
            actor,
            address,
            action,
            subject,
            detail,
        };
        Ok(rows.into_iter().map(record).collect())
    }

    /// Returns whether it is the first of its kind.
    pub async fn count_refusal(&mut self, address: IpAddr, reason: &str, count: u32) -> Result<bool> {
        let sql = "INSERT INTO refusals VALUES ($1, $2, $3, $4, $4) ON CONFLICT (address, reason)
                   DO UPDATE SET count = refusals.count + excluded.count, last_at = excluded.last_at RETURNING count";
        let count = i64::from(count);
        let query = query_scalar(sql).bind(address.to_string()).bind(reason).bind(count).bind(now());
        Ok(query.fetch_one(&mut *self.db).await.map(|total: i64| total == count)?)
    }

    pub async fn prune_refusals(&mut self) -> Result<()> {
        let sql = "DELETE FROM refusals WHERE (address, reason) NOT IN
                   (SELECT address, reason FROM refusals ORDER BY last_at DESC LIMIT $1)";
        query(sql).bind(REFUSALS_KEPT).execute(&mut *self.db).await?;
        Ok(())
    }

    /// A SQLite store may hold some.
    pub(super) async fn delete_overlong_refusals(&mut self) -> Result<()> {
        let delete = query("DELETE FROM refusals WHERE LENGTH(reason) > $1").bind(LONGEST_REFUSAL as i64);
        Ok(delete.execute(&mut *self.db).await.map(drop)?)
    }

    pub async fn refusals(&mut self) -> Result<Vec<Refusal>> {
        let sql = "SELECT address, reason, count, first_at, last_at FROM refusals ORDER BY last_at, first_at";
        let rows: Vec<(_, _, i64, _, _)> = query_as(sql).fetch_all(&mut *self.db).await?;
        let refusal = |(address, reason, count, first_at, last_at): (_, _, i64, _, _)| Refusal {
            address,
            reason,
            count: count.unsigned_abs(),
            first_at,
            last_at,
        };
        Ok(rows.into_iter().map(refusal).collect())
    }
}
