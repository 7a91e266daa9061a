//! The calls that the hub turned away, counted by address and reason.

use std::net::IpAddr;

use postern_model::Refusal;
use sqlx::{Row as _, query, query_scalar};

use crate::columns::{Columns, Row};
use crate::{ReadTx, Result, WriteTx};

const REFUSALS_KEPT: i64 = 1000;
/// In characters. A reason is part of a key, and PostgreSQL indexes no key over about 2,700 bytes.
pub const LONGEST_REFUSAL: usize = 600;

impl ReadTx {
    /// Oldest first.
    pub async fn refusals(&mut self) -> Result<Vec<Refusal>> {
        let select = query("SELECT * FROM refusals ORDER BY last_at, first_at");
        select
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl WriteTx {
    /// Returns whether the refusal is the first of its kind.
    pub async fn count_refusal(
        &mut self,
        address: IpAddr,
        reason: &str,
        count: u32,
    ) -> Result<bool> {
        let sql = "INSERT INTO refusals (address, reason, count, first_at, last_at) VALUES ($1, $2, $3, $4, $4)
                   ON CONFLICT (address, reason)
                   DO UPDATE SET count = refusals.count + excluded.count, last_at = excluded.last_at RETURNING count";
        let reason: String = reason.chars().take(LONGEST_REFUSAL).collect();
        let insert = query_scalar(sql)
            .bind(address.to_string())
            .bind(reason)
            .bind(i64::from(count))
            .bind(self.now().0);
        let total: i64 = insert.fetch_one(&mut *self.db).await?;
        Ok(total == i64::from(count))
    }

    pub async fn prune_refusals(&mut self) -> Result<()> {
        let sql = "DELETE FROM refusals WHERE (address, reason) NOT IN
                   (SELECT address, reason FROM refusals ORDER BY last_at DESC LIMIT $1)";
        query(sql)
            .bind(REFUSALS_KEPT)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

fn read(row: &Row) -> Result<Refusal> {
    Ok(Refusal {
        address: row.try_get("address")?,
        reason: row.try_get("reason")?,
        count: row.try_get::<i64, _>("count")?.unsigned_abs(),
        first_at: row.time("first_at")?,
        last_at: row.time("last_at")?,
    })
}
