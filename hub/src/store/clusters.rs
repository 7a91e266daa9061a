//! Clusters, and their temporary rules.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use postern_cluster::{Cluster, Inputs};
use postern_os::clock::now;
use postern_policy::Rule;
use postern_talos::Signer;
use postern_talos::config::Shape;
use secrecy::ExposeSecret;
use sqlx::{Row as _, query, query_scalar};

use super::{Topic, Tx, decoded, from_json, required, to_json};
use crate::error::{Error, Result};
use crate::lock;

pub struct ClusterRecord {
    pub spec: Cluster,
    pub revision: String,
    pub file: String,
    pub shape: Option<Shape>,
    pub sealed_secrets: Option<String>,
    pub updated_at: i64,
    /// See [`Tx::hubs_in_configs`]. A change to them is a new revision.
    pub hubs: Vec<SocketAddr>,
    pub derived: Derived,
}

/// What follows from a record and is slow to work out, kept from its first use.
#[derive(Default)]
pub struct Derived {
    inputs: OnceLock<Inputs>,
    /// For the Talos API, and for Kubernetes'.
    pub signers: OnceLock<(Signer, Signer)>,
}

impl ClusterRecord {
    pub fn inputs(&self) -> &Inputs {
        self.derived.inputs.get_or_init(|| Inputs::new(&self.spec))
    }

    /// A short name for all that goes into a node's config. It changes when a hub comes or goes for good.
    pub fn inputs_of(&self, pool: &str, node: &str) -> String {
        self.hubs.iter().fold(self.inputs().of(pool, node).into(), |inputs, hub| format!("{inputs} {hub}"))
    }
}

impl Tx {
    pub async fn find_cluster(&mut self, name: &str) -> Result<Option<Arc<ClusterRecord>>> {
        let revision = query_scalar("SELECT revision FROM clusters WHERE name = $1").bind(name);
        let Some::<String>(revision) = revision.fetch_optional(&mut *self.db).await? else { return Ok(None) };
        if let Some(known) = lock(&self.shared.clusters).get(name).filter(|known| known.revision == revision) {
            return Ok(Some(known.clone()));
        }
        let row = query("SELECT * FROM clusters WHERE name = $1").bind(name).fetch_one(&mut *self.db).await?;
        let hubs = self.hubs_in_configs().await?;
        let open = |column: &str, sealed: &str| {
            String::from_utf8(self.shared.sealer.open(&place(name, column), sealed).ok()?.expose_secret().into()).ok()
        };
        let cluster = Arc::new(ClusterRecord {
            spec: required(&row, "spec", |sealed| from_json(&open("spec", sealed)?))?,
            revision,
            file: required(&row, "file", |sealed| open("file", sealed))?,
            shape: decoded(&row, "shape", from_json)?,
            sealed_secrets: row.try_get("secrets")?,
            updated_at: row.try_get("updated_at")?,
            hubs,
            derived: Derived::default(),
        });
        lock(&self.shared.clusters).insert(name.into(), cluster.clone());
        Ok(Some(cluster))
    }

    pub async fn cluster(&mut self, name: &str) -> Result<Arc<ClusterRecord>> {
        let missing = || Error::NotFound(format!("there is no cluster {name:?}; `postern clusters list` shows them"));
        self.find_cluster(name).await?.ok_or_else(missing)
    }

    pub async fn clusters(&mut self) -> Result<Vec<Arc<ClusterRecord>>> {
        let names: Vec<String> =
            query_scalar("SELECT name FROM clusters ORDER BY name").fetch_all(&mut *self.db).await?;
        let mut clusters = Vec::new();
        for name in names {
            clusters.push(self.cluster(&name).await?);
        }
        Ok(clusters)
    }

    pub async fn save_cluster(&mut self, cluster: &ClusterRecord) -> Result<()> {
        let sql = "INSERT INTO clusters VALUES ($1, $2, $3, $4, $5, $6, $7, NULL) ON CONFLICT (name) DO UPDATE SET
                   revision = $2, file = $3, spec = $4, shape = $5, secrets = $6, updated_at = $7";
        let seal =
            |column: &str, text: &str| self.shared.sealer.seal(&place(&cluster.spec.name, column), text.as_bytes());
        query(sql)
            .bind(&cluster.spec.name)
            .bind(&cluster.revision)
            .bind(seal("file", &cluster.file)?)
            .bind(seal("spec", &to_json(&cluster.spec)?)?)
            .bind(cluster.shape.as_ref().map(to_json).transpose()?)
            .bind(&cluster.sealed_secrets)
            .bind(cluster.updated_at)
            .execute(&mut *self.db)
            .await?;
        self.touched.extend([Topic::Assignments, Topic::Gateways, Topic::Cluster(cluster.spec.name.clone())]);
        Ok(())
    }

    pub async fn delete_cluster(&mut self, name: &str) -> Result<()> {
        for node in self.gone_nodes(Some(name)).await? {
            self.forget_node(&node).await?;
        }
        query("DELETE FROM alerts WHERE cluster = $1").bind(name).execute(&mut *self.db).await?;
        query("DELETE FROM clusters WHERE name = $1").bind(name).execute(&mut *self.db).await?;
        lock(&self.shared.clusters).remove(name);
        self.touched.extend([Topic::Assignments, Topic::Gateways]);
        Ok(())
    }

    /// Those that have not ended, each with its `until`.
    pub async fn temporary_rules(&mut self, cluster: &str) -> Result<Vec<Rule>> {
        let sql = "SELECT * FROM temporary_rules WHERE cluster = $1 AND expires_at > $2 ORDER BY rule";
        let rows = query(sql).bind(cluster).bind(now()).fetch_all(&mut *self.db).await?;
        rows.iter()
            .map(|row| Ok(Rule { until: row.try_get("expires_at")?, ..required(row, "rule", from_json)? }))
            .collect()
    }

    /// A rule that is there already gets the new end.
    pub async fn save_temporary_rule(&mut self, cluster: &str, rule: &Rule, until: i64) -> Result<()> {
        let sql =
            "INSERT INTO temporary_rules VALUES ($1, $2, $3) ON CONFLICT (cluster, rule) DO UPDATE SET expires_at = $3";
        query(sql).bind(cluster).bind(to_json(rule)?).bind(until).execute(&mut *self.db).await?;
        query("DELETE FROM temporary_rules WHERE expires_at <= $1").bind(now()).execute(&mut *self.db).await?;
        self.touched.extend([Topic::Gateways, Topic::Cluster(cluster.into())]);
        Ok(())
    }
}

/// What a sealed column of a cluster is bound to.
pub fn place(cluster: &str, column: &str) -> String {
    format!("clusters/{cluster}/{column}")
}
