//! The secrets that clusters' files name.

use postern_cluster::{Cluster, SecretValue, SecretValues};
use postern_model::{ClusterName, Timestamp};
use postern_os::random::new_id;
use secrecy::{ExposeSecret, SecretString};
use sqlx::{query, query_as, query_scalar};

use crate::sealer::place;
use crate::{ReadTx, Result, WriteTx};

impl ReadTx {
    /// Each name in order, with when its value was last set.
    pub async fn secret_names(
        &mut self,
        cluster: &ClusterName,
    ) -> Result<Vec<(String, Timestamp)>> {
        let select =
            query_as("SELECT name, updated_at FROM secrets WHERE cluster = $1 ORDER BY name");
        let rows = select
            .bind(cluster.as_str())
            .fetch_all(&mut *self.db)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(name, at)| (name, Timestamp(at)))
            .collect())
    }

    /// Those that the patches and manifests of `spec` name, as far as they are set.
    pub async fn secret_values(
        &mut self,
        cluster: &ClusterName,
        spec: &Cluster,
    ) -> Result<SecretValues> {
        let mut values = Vec::new();
        for name in spec.config_secrets() {
            let Some(value) = self.secret(cluster, name).await? else {
                continue;
            };
            let select =
                query_scalar("SELECT version FROM secrets WHERE cluster = $1 AND name = $2");
            let version = select
                .bind(cluster.as_str())
                .bind(name)
                .fetch_one(&mut *self.db)
                .await?;
            values.push((name.to_owned(), SecretValue { value, version }));
        }
        Ok(values.into_iter().collect())
    }

    pub async fn secret(
        &mut self,
        cluster: &ClusterName,
        name: &str,
    ) -> Result<Option<SecretString>> {
        let select = query_scalar("SELECT value FROM secrets WHERE cluster = $1 AND name = $2");
        let sealed: Option<String> = select
            .bind(cluster.as_str())
            .bind(name)
            .fetch_optional(&mut *self.db)
            .await?;
        let open = |sealed: String| {
            self.sealer()
                .open_text(&place_of_secret(cluster, name), &sealed)
        };
        let damaged = |_| {
            crate::Error::DamagedCluster(
                cluster.clone(),
                format!("its secret {name} cannot be read"),
            )
        };
        sealed.map(open).transpose().map_err(damaged)
    }
}

impl WriteTx {
    /// The secret gets a new version, which rolls out to the nodes whose configs hold it.
    pub async fn save_secret(
        &mut self,
        cluster: &ClusterName,
        name: &str,
        value: &SecretString,
    ) -> Result<()> {
        let sealed = self.sealer().seal(
            &place_of_secret(cluster, name),
            value.expose_secret().as_bytes(),
        )?;
        let sql = "INSERT INTO secrets (cluster, name, value, updated_at, version) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (cluster, name) DO UPDATE SET
                     value = excluded.value, updated_at = excluded.updated_at, version = excluded.version";
        query(sql)
            .bind(cluster.as_str())
            .bind(name)
            .bind(sealed)
            .bind(self.now().0)
            .bind(new_id())
            .execute(&mut *self.db)
            .await?;
        self.revise_cluster(cluster).await
    }

    /// Returns whether it was there.
    pub async fn delete_secret(&mut self, cluster: &ClusterName, name: &str) -> Result<bool> {
        let delete = query("DELETE FROM secrets WHERE cluster = $1 AND name = $2")
            .bind(cluster.as_str())
            .bind(name);
        Ok(delete.execute(&mut *self.db).await?.rows_affected() > 0)
    }
}

pub(crate) fn place_of_secret(cluster: &str, name: &str) -> String {
    place(cluster, &format!("secret {name}"))
}
