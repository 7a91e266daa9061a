//! The secrets that a cluster's file names. A value goes in, and no call gives it back.

use postern_cluster::check_name;
use postern_model::{Actor, AuditAction, ClusterName, ClusterRecord, Permission, Timestamp};
use postern_store::ReadTx;
use secrecy::{ExposeSecret, SecretString};

use super::Clusters;
use crate::base::error::{Error, Result};
use crate::shared::attempt::Attempt;

const LARGEST_VALUE: usize = 16 << 10;

impl Clusters {
    /// The cluster need not exist yet, since its first file may name the secret.
    pub async fn set_secret(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        name: &str,
        value: SecretString,
    ) -> Result<Timestamp> {
        let set = async {
            actor.require_in(Permission::ManageClusters, cluster)?;
            [cluster, name]
                .into_iter()
                .try_for_each(check_name)
                .map_err(Error::Invalid)?;
            if !(1..=LARGEST_VALUE).contains(&value.expose_secret().len()) {
                return Err(Error::Invalid(
                    "a secret's value may be neither empty nor over the limit of 16 KiB".into(),
                ));
            }
            let mut tx = self.store.write().await?;
            if is_a_login(&mut tx, cluster, name).await? {
                check_login(name, &value)?;
            }
            // A script may set the same value each time, and that must roll nothing out.
            let old = tx.secret(cluster, name).await.ok().flatten();
            if old.is_none_or(|old| old.expose_secret() != value.expose_secret()) {
                if is_in_configs(&mut tx, cluster, name).await? {
                    let mut progress = tx.progress(cluster).await?;
                    progress.manifests_are_current = false;
                    progress.refused_since = None;
                    tx.save_progress(cluster, &progress).await?;
                }
                tx.save_secret(cluster, name, &value).await?;
            }
            tx.audit(actor, AuditAction::SecretSet, cluster, name);
            let now = tx.now();
            tx.commit().await?;
            Ok(now)
        };
        Attempt::new(&self.store, actor, AuditAction::SecretSet, cluster)
            .run(set)
            .await
    }

    pub async fn secret_names(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
    ) -> Result<Vec<(String, Timestamp)>> {
        actor.require_in(Permission::Read, cluster)?;
        let mut tx = self.store.read().await?;
        let names = tx.secret_names(cluster).await?;
        if names.is_empty() {
            tx.cluster(cluster).await?;
        }
        Ok(names)
    }

    pub async fn delete_secret(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        name: &str,
    ) -> Result<()> {
        let delete = async {
            actor.require_in(Permission::ManageClusters, cluster)?;
            let mut tx = self.store.write().await?;
            if is_a_login(&mut tx, cluster, name).await?
                || is_in_configs(&mut tx, cluster, name).await?
            {
                return Err(Error::Conflict(format!(
                    "the file of cluster {cluster} names {name}; apply it without that first"
                )));
            }
            if !tx.delete_secret(cluster, name).await? {
                return Err(Error::NotFound(format!(
                    "cluster {cluster} has no secret {name:?}"
                )));
            }
            tx.audit(actor, AuditAction::SecretDeleted, cluster, name);
            Ok(tx.commit().await?)
        };
        Attempt::new(&self.store, actor, AuditAction::SecretDeleted, cluster)
            .run(delete)
            .await
    }
}

/// Fails unless every secret that the file names is set.
pub(super) async fn check_secrets_of(
    tx: &mut ReadTx,
    actor: &Actor,
    cluster: &ClusterRecord,
) -> Result<()> {
    let ClusterRecord {
        name: cluster,
        spec,
        ..
    } = cluster;
    let logins = spec.logins().map(|name| (name, true));
    for (name, is_a_login) in logins
        .chain(spec.config_secrets().map(|name| (name, false)))
        .collect::<Vec<_>>()
    {
        let missing = || {
            Error::Conflict(format!(
                "cluster {cluster} has no secret {name}; run `postern secrets set {cluster} {name}` first"
            ))
        };
        let value = tx.secret(cluster, name).await?.ok_or_else(missing)?;
        // A planner may not learn even this much of a value.
        if is_a_login && actor.may_in(Permission::ReadSecrets, cluster) {
            check_login(name, &value)?;
        }
    }
    Ok(())
}

fn check_login(name: &str, value: &SecretString) -> Result<()> {
    let is_valid = value.expose_secret().contains(':');
    is_valid.then_some(()).ok_or_else(|| {
        Error::Invalid(format!(
            "the secret {name} is a login, so it must hold USER:PASSWORD"
        ))
    })
}

async fn is_a_login(tx: &mut ReadTx, cluster: &ClusterName, name: &str) -> Result<bool> {
    let record = tx.find_cluster(cluster).await?;
    Ok(record.is_some_and(|record| record.spec.logins().any(|login| login == name)))
}

async fn is_in_configs(tx: &mut ReadTx, cluster: &ClusterName, name: &str) -> Result<bool> {
    let record = tx.find_cluster(cluster).await?;
    Ok(record.is_some_and(|record| record.spec.config_secrets().any(|it| it == name)))
}
