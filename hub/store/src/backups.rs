//! When each thing was last backed up. In each method, `cluster` is `None` for the hub's own store.

use postern_model::{ClusterName, Timestamp};
use sqlx::{query, query_scalar};

use crate::{ReadTx, Result, WriteTx};

impl ReadTx {
    pub async fn latest_backup(
        &mut self,
        cluster: Option<&ClusterName>,
    ) -> Result<Option<Timestamp>> {
        let select =
            query_scalar("SELECT at FROM latest_backups WHERE cluster = $1").bind(name(cluster));
        Ok(select.fetch_optional(&mut *self.db).await?.map(Timestamp))
    }
}

impl WriteTx {
    pub async fn note_latest_backup(
        &mut self,
        cluster: Option<&ClusterName>,
        at: Timestamp,
    ) -> Result<()> {
        let sql = "INSERT INTO latest_backups (cluster, at) VALUES ($1, $2)
                   ON CONFLICT (cluster) DO UPDATE SET at = excluded.at";
        query(sql)
            .bind(name(cluster))
            .bind(at.0)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

fn name(cluster: Option<&ClusterName>) -> &str {
    cluster.map_or("", ClusterName::as_str)
}
