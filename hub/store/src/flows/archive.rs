//! How far the archive has got in the flow log. A record that it lacks is kept past the log's limits.

use postern_proto::Flow;
use sqlx::{AnyConnection, query, query_as, query_scalar};

use super::FlowStore;
use crate::Result;

impl FlowStore {
    /// The oldest records that the archive lacks, with the number to give [`Self::note_archived`] once it has them.
    pub async fn unarchived(&self, most: u32) -> Result<Option<(Vec<Flow>, i64)>> {
        let sql = "SELECT number, record FROM flows WHERE number > (SELECT COALESCE(MAX(number), 0) FROM archived)
                   ORDER BY number LIMIT $1";
        let rows: Vec<(i64, Vec<u8>)> = query_as(sql)
            .bind(i64::from(most))
            .fetch_all(&self.engine.readers())
            .await?;
        let (numbers, records): (Vec<i64>, Vec<Vec<u8>>) = rows.into_iter().unzip();
        let flows = self.decode_all(&records)?;
        Ok(numbers.last().map(|last| (flows, *last)))
    }

    /// With zero, this only says that there is an archive.
    pub async fn note_archived(&self, number: i64) -> Result<()> {
        let mut tx = self.engine.write().await?;
        let earlier = last_archived(&mut tx).await?.unwrap_or(0);
        query("DELETE FROM archived").execute(&mut *tx).await?;
        query("INSERT INTO archived (number) VALUES ($1)")
            .bind(number.max(earlier))
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }

    pub async fn note_no_archive(&self) -> Result<()> {
        let mut tx = self.engine.write().await?;
        query("DELETE FROM archived").execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    /// An archive that stays down must not fill the disk, so it may be behind by only as many records as the log holds.
    pub(super) async fn last_deletable(&self, tx: &mut AnyConnection) -> Result<i64> {
        let oldest_waited_for = *self.latest.borrow() - i64::from(self.max_records);
        Ok(last_archived(tx)
            .await?
            .map_or(i64::MAX, |number| number.max(oldest_waited_for)))
    }
}

async fn last_archived(tx: &mut AnyConnection) -> Result<Option<i64>> {
    Ok(query_scalar("SELECT number FROM archived")
        .fetch_optional(tx)
        .await?)
}
