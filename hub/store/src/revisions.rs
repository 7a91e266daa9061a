//! Every file that was applied to a cluster.

use anyhow::Context;
use postern_model::{Bundle, ClusterName, Revision};
use secrecy::ExposeSecret;
use sqlx::{Row as _, query, query_scalar};

use crate::columns::{Columns, Row, from_json, to_json};
use crate::sealer::place;
use crate::{ReadTx, Result, WriteTx};

impl ReadTx {
    /// Oldest first.
    pub async fn revisions(&mut self, cluster: &ClusterName) -> Result<Vec<Revision>> {
        let select = query(
            "SELECT number, at, actor, changes FROM revisions WHERE cluster = $1 ORDER BY number",
        );
        select
            .bind(cluster.as_str())
            .fetch_all(&mut *self.db)
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// Zero if the cluster has none.
    pub async fn last_revision(&mut self, cluster: &ClusterName) -> Result<u32> {
        let select =
            query_scalar("SELECT COALESCE(MAX(number), 0) FROM revisions WHERE cluster = $1");
        let number: i64 = select
            .bind(cluster.as_str())
            .fetch_one(&mut *self.db)
            .await?;
        Ok(number as u32)
    }

    pub async fn bundle(&mut self, cluster: &ClusterName, number: u32) -> Result<Option<Bundle>> {
        let select =
            query_scalar("SELECT bundle FROM revisions WHERE cluster = $1 AND number = $2");
        let found = select
            .bind(cluster.as_str())
            .bind(i64::from(number))
            .fetch_optional(&mut *self.db)
            .await?;
        let Some::<String>(sealed) = found else {
            return Ok(None);
        };
        let json = self
            .sealer()
            .open_text(&place_of_bundle(cluster, number.into()), &sealed)?;
        let damaged =
            || format!("the store holds a damaged revision {number} of cluster {cluster}");
        Ok(Some(from_json(json.expose_secret()).with_context(damaged)?))
    }
}

impl WriteTx {
    pub async fn add_revision(
        &mut self,
        cluster: &ClusterName,
        revision: &Revision,
        bundle: &Bundle,
    ) -> Result<()> {
        let number = i64::from(revision.number);
        let sealed = self.sealer().seal(
            &place_of_bundle(cluster, number),
            to_json(bundle)?.as_bytes(),
        )?;
        query("INSERT INTO revisions (cluster, number, at, actor, changes, bundle) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(cluster.as_str())
            .bind(number)
            .bind(revision.at.0)
            .bind(&revision.user)
            .bind(i64::from(revision.changes))
            .bind(sealed)
            .execute(&mut *self.db)
            .await?;
        Ok(())
    }
}

pub(crate) fn place_of_bundle(cluster: &str, number: i64) -> String {
    place(cluster, &format!("revision {number}"))
}

fn read(row: &Row) -> Result<Revision> {
    Ok(Revision {
        number: row.try_get::<i64, _>("number")? as u32,
        at: row.time("at")?,
        user: row.try_get("actor")?,
        changes: row.try_get::<i64, _>("changes")? as u32,
    })
}
