//! Showing and deleting clusters, and their secrets.

use anyhow::Context;
use postern_proto::v1::{self, GetClusterReply, TemporaryRule};
use postern_talos::Secrets;
use secrecy::{ExposeSecret, SecretString};

use crate::Core;
use crate::error::{Error, Result};
use crate::store::{Actor, ClusterRecord, State, Tx, place};

impl Core {
    pub async fn list_clusters(&self) -> Result<Vec<v1::Cluster>> {
        let (mut tx, mut views) = (self.store.read().await?, Vec::new());
        for cluster in tx.clusters().await? {
            views.push(view(self, &mut tx, &cluster).await?);
        }
        Ok(views)
    }

    pub async fn get_cluster(&self, actor: &Actor, name: &str) -> Result<GetClusterReply> {
        let mut tx = self.store.read().await?;
        let cluster = tx.cluster(name).await?;
        let text = if actor.sees_secrets() { cluster.file.clone() } else { String::new() };
        Ok(GetClusterReply { cluster: Some(view(self, &mut tx, &cluster).await?), text })
    }

    pub async fn delete_cluster(&self, actor: &Actor, name: &str) -> Result<()> {
        let mut tx = self.store.write().await?;
        tx.cluster(name).await?;
        if tx.infra(name).await?.applied.is_some() || tx.runs(name, 1).await?.iter().any(|run| run.end.is_none()) {
            return Err(Error::Conflict(format!(
                "cluster {name} has infrastructure; `postern infra destroy {name}` first"
            )));
        }
        if let count @ 1.. = tx.nodes(Some(name)).await?.len() {
            return Err(Error::Conflict(format!(
                "cluster {name} still has nodes ({count}); `postern nodes forget` them first"
            )));
        }
        tx.delete_cluster(name).await?;
        tx.audit(actor, "cluster deleted", name, "").await?;
        tx.commit().await.map(|()| self.infra.remove_files(name))
    }

    pub async fn export_secrets(&self, actor: &Actor, name: &str) -> Result<SecretString> {
        let mut tx = self.store.write().await?;
        let secrets = self.secrets_of(&*tx.cluster(name).await?)?;
        tx.audit(actor, "secrets exported", name, "").await?;
        tx.commit().await.map(|()| secrets.to_yaml())
    }

    pub fn secrets_of(&self, cluster: &ClusterRecord) -> Result<Secrets> {
        let name = &cluster.spec.name;
        let none = || Error::NotFound(format!("cluster {name} has no Talos pool, and so no secrets"));
        let yaml = self.keys.sealer.open(&place(name, "secrets"), cluster.sealed_secrets.as_ref().ok_or_else(none)?)?;
        let secrets = str::from_utf8(yaml.expose_secret()).ok().and_then(|yaml| Secrets::from_yaml(yaml).ok());
        Ok(secrets.with_context(|| format!("the secrets of cluster {name} are damaged"))?)
    }
}

async fn view(core: &Core, tx: &mut Tx, cluster: &ClusterRecord) -> Result<v1::Cluster> {
    let (spec, talos) = (&cluster.spec, cluster.spec.talos.as_ref());
    let counts = tx.count_nodes(&spec.name).await?;
    let pools = spec.pools.iter().map(|pool| {
        let count = |state: State| {
            let found = counts.iter().find(|(name, of, _)| *name == pool.name && *of == state.to_string());
            found.map_or(0, |(_, _, count)| *count as u32)
        };
        v1::Pool {
            name: pool.name.clone(),
            role: pool.role.to_string(),
            asg: pool.asg.clone(),
            approval: pool.approval.to_string(),
            nodes: count(State::Approved) + count(State::Configured),
            pending: count(State::Pending),
        }
    });
    let temporary = tx.temporary_rules(&spec.name).await?.into_iter();
    Ok(v1::Cluster {
        name: spec.name.clone(),
        talos: talos.map(|talos| talos.version.to_string()),
        kubernetes: talos.map(|talos| talos.kubernetes.to_string()),
        endpoint: talos.map(|talos| talos.endpoint_url()),
        egress_mode: spec.egress.mode.to_string(),
        pools: pools.collect(),
        updated_at: cluster.updated_at,
        infra: core.infra_view(tx, spec).await?,
        temporary_rules: temporary
            .map(|rule| TemporaryRule { rule: rule.to_yaml(), expires_at: rule.until.unwrap_or(0) })
            .collect(),
    })
}
