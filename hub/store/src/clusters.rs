//! Clusters and their progress.

use std::sync::Arc;

use anyhow::Context;
use postern_model::{ClusterName, ClusterProgress, ClusterRecord};
use postern_os::random::new_id;
use secrecy::ExposeSecret;
use sqlx::{Row as _, query, query_scalar};

use crate::columns::{Columns, Row, from_json, to_json};
use crate::sealer::place;
use crate::{Change, Error, ReadTx, Result, Sealer, WriteTx};

impl ReadTx {
    pub async fn find_cluster(&mut self, name: &ClusterName) -> Result<Option<Arc<ClusterRecord>>> {
        let select =
            query_scalar("SELECT revision FROM clusters WHERE name = $1").bind(name.as_str());
        let Some::<String>(revision) = select.fetch_optional(&mut *self.db).await? else {
            return Ok(None);
        };
        if let Some(known) = self
            .shared
            .clusters
            .lock()
            .get(name)
            .filter(|known| known.revision == revision)
        {
            return Ok(Some(known.clone()));
        }
        let select = query("SELECT * FROM clusters WHERE name = $1").bind(name.as_str());
        let row = select.fetch_one(&mut *self.db).await?;
        let damaged = |cause: Error| Error::DamagedCluster(name.clone(), cause.to_string());
        let mut cluster = read(&row, name, self.sealer()).map_err(damaged)?;
        cluster.hubs = self.hubs_in_configs().await?;
        cluster.secret_values = self.secret_values(name, &cluster.spec).await?;
        let cluster = Arc::new(cluster);
        self.shared
            .clusters
            .lock()
            .insert(name.clone(), cluster.clone());
        Ok(Some(cluster))
    }

    pub async fn cluster(&mut self, name: &ClusterName) -> Result<Arc<ClusterRecord>> {
        self.find_cluster(name)
            .await?
            .ok_or_else(|| Error::NoSuchCluster(name.clone()))
    }

    pub async fn cluster_names(&mut self) -> Result<Vec<ClusterName>> {
        let names = query_scalar("SELECT name FROM clusters ORDER BY name")
            .fetch_all(&mut *self.db)
            .await?;
        Ok(names.into_iter().map(|name: String| name.into()).collect())
    }

    pub async fn clusters(&mut self) -> Result<Vec<Arc<ClusterRecord>>> {
        let mut clusters = Vec::new();
        for name in self.cluster_names().await? {
            clusters.push(self.cluster(&name).await?);
        }
        Ok(clusters)
    }

    pub async fn progress(&mut self, cluster: &ClusterName) -> Result<ClusterProgress> {
        let select =
            query_scalar("SELECT progress FROM clusters WHERE name = $1").bind(cluster.as_str());
        let Some::<String>(sealed) = select.fetch_optional(&mut *self.db).await?.flatten() else {
            return Ok(ClusterProgress::default());
        };
        let json = self
            .sealer()
            .open_text(&place(cluster, "progress"), &sealed)
            .ok();
        let progress = json.and_then(|json| from_json(json.expose_secret()));
        progress.ok_or_else(|| {
            Error::DamagedCluster(cluster.clone(), "its `progress` cannot be read".into())
        })
    }
}

impl WriteTx {
    pub async fn save_cluster(&mut self, cluster: &ClusterRecord) -> Result<()> {
        let sql = "INSERT INTO clusters (name, revision, file, spec, shape, secrets, updated_at)
                   VALUES ($1, $2, $3, $4, $5, $6, $7)
                   ON CONFLICT (name) DO UPDATE SET
                     revision = excluded.revision, file = excluded.file, spec = excluded.spec, shape = excluded.shape,
                     secrets = excluded.secrets, updated_at = excluded.updated_at";
        let sealer = self.sealer().clone();
        let seal =
            |column: &str, text: &str| sealer.seal(&place(&cluster.name, column), text.as_bytes());
        query(sql)
            .bind(cluster.name.as_str())
            .bind(&cluster.revision)
            .bind(seal("file", &cluster.file)?)
            .bind(seal("spec", &to_json(&cluster.spec)?)?)
            .bind(cluster.shape.as_ref().map(to_json).transpose()?)
            .bind(&cluster.sealed_secrets)
            .bind(cluster.updated_at.0)
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Cluster(cluster.name.clone()));
        Ok(())
    }

    /// The cluster must have no nodes but those that are gone.
    pub async fn delete_cluster(&mut self, name: &ClusterName) -> Result<()> {
        for node in self
            .gone_nodes()
            .await?
            .iter()
            .filter(|node| node.cluster == *name)
        {
            self.forget_node(node).await?;
        }
        query("DELETE FROM alerts WHERE cluster = $1")
            .bind(name.as_str())
            .execute(&mut *self.db)
            .await?;
        query("DELETE FROM secrets WHERE cluster = $1")
            .bind(name.as_str())
            .execute(&mut *self.db)
            .await?;
        query("DELETE FROM latest_backups WHERE cluster = $1")
            .bind(name.as_str())
            .execute(&mut *self.db)
            .await?;
        query("DELETE FROM clusters WHERE name = $1")
            .bind(name.as_str())
            .execute(&mut *self.db)
            .await?;
        self.shared.clusters.lock().remove(name);
        self.changes.push(Change::Cluster(name.clone()));
        Ok(())
    }

    pub async fn save_progress(
        &mut self,
        cluster: &ClusterName,
        progress: &ClusterProgress,
    ) -> Result<()> {
        let sealed = self
            .sealer()
            .seal(&place(cluster, "progress"), to_json(progress)?.as_bytes())?;
        let update = query("UPDATE clusters SET progress = $2 WHERE name = $1");
        update
            .bind(cluster.as_str())
            .bind(sealed)
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Progress(cluster.clone()));
        Ok(())
    }

    /// Makes every hub read the cluster again, since something that its configs are made from has changed.
    pub(crate) async fn revise_cluster(&mut self, name: &ClusterName) -> Result<()> {
        let update = query("UPDATE clusters SET revision = $2 WHERE name = $1");
        update
            .bind(name.as_str())
            .bind(new_id())
            .execute(&mut *self.db)
            .await?;
        self.changes.push(Change::Cluster(name.clone()));
        Ok(())
    }
}

fn read(row: &Row, name: &ClusterName, sealer: &Sealer) -> Result<ClusterRecord> {
    let open = |column: &str| {
        Ok::<_, Error>(sealer.open_text(&place(name, column), row.try_get(column)?)?)
    };
    let spec = from_json(open("spec")?.expose_secret()).context("its `spec` cannot be read")?;
    let mut cluster = ClusterRecord::new(
        spec,
        open("file")?.expose_secret().into(),
        row.time("updated_at")?,
    );
    cluster.revision = row.try_get("revision")?;
    cluster.shape = row.decoded("shape", from_json)?;
    cluster.sealed_secrets = row.try_get("secrets")?;
    Ok(cluster)
}
