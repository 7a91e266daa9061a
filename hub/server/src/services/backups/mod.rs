//! Takes backups of each cluster's etcd and of the hub's own store, keeps the latest, and restores a cluster.

mod schedule;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use postern_model::{
    Actor, AuditAction, ClusterName, ClusterProgress, ClusterRecord, DepartureCause, NodeRecord,
    Permission,
};
use postern_os::clock::Clock;
use postern_store::Store;
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::base::error::{Error, Result};
use crate::base::keys::Keys;
use crate::shared::attempt::Attempt;
use crate::shared::backups::{Archive, Backup, Series, backup_failed, backups_not_pruned};
use crate::shared::node_api::NodeApi;

/// A person is waiting for it.
const LIST_TIMEOUT: Duration = Duration::from_secs(15);

/// In each method, `cluster` is `None` for the hub's own store.
pub struct Backups {
    pub store: Store,
    pub archive: Arc<Archive>,
    pub nodes: Arc<dyn NodeApi>,
    pub keys: Arc<Keys>,
    pub clock: Arc<dyn Clock>,
    /// The schedule for the hub's own store.
    pub schedule: postern_cluster::Backups,
    /// One backup is taken at a time.
    pub turn: tokio::sync::Mutex<()>,
}

impl Backups {
    /// The backup goes on if the caller leaves.
    pub async fn create(
        self: &Arc<Self>,
        actor: &Actor,
        cluster: Option<ClusterName>,
    ) -> Result<Backup> {
        let backups = self.clone();
        let actor = actor.clone();
        let create = async move {
            let take = async {
                actor.require_in(Permission::ManageBackups, cluster.as_ref())?;
                backups.take_and_record(&actor, cluster.as_ref()).await
            };
            Attempt::new(
                &backups.store,
                &actor,
                AuditAction::BackupTaken,
                subject(cluster.as_ref()),
            )
            .run(take)
            .await
        };
        tokio::spawn(create).await?
    }

    /// Newest first.
    pub async fn list(&self, actor: &Actor, cluster: Option<&ClusterName>) -> Result<Vec<Backup>> {
        actor.require_in(Permission::Read, cluster)?;
        let (series, _) = self.series(cluster).await?;
        let silent = |_| {
            Error::TryAgain(format!(
                "the backups were not listed in {} s",
                LIST_TIMEOUT.as_secs()
            ))
        };
        timeout(LIST_TIMEOUT, self.archive.files.list(&series))
            .await
            .map_err(silent)?
            .map_err(|cause| Error::TryAgain(format!("{cause:#}")))
    }

    /// Makes the next control plane start etcd from a backup. Every earlier control plane must be gone.
    pub async fn restore(&self, actor: &Actor, name: &ClusterName, id: &str) -> Result<Backup> {
        let restore = async {
            actor.require_in(Permission::ManageBackups, name)?;
            let (series, _) = self.series(Some(name)).await?;
            let backup = self
                .find_and_verify(&series, id)
                .await
                .map_err(|cause| Error::Conflict(format!("{cause:#}")))?;

            let mut tx = self.store.write().await?;
            let may_run_etcd = |NodeRecord { progress, .. }: &&NodeRecord| {
                progress.config.is_some()
                    && progress
                        .departure
                        .as_ref()
                        .is_none_or(|it| it.cause != DepartureCause::Dead)
            };
            // A second etcd beside one that runs would be a second cluster.
            if let Some(NodeRecord { name, .. }) =
                tx.control_planes(name).await?.iter().find(may_run_etcd)
            {
                return Err(Error::Conflict(format!(
                    "control plane {name} may still have its etcd; terminate its instance, or wipe the machine and \
                 `postern nodes forget {name}`"
                )));
            }
            let ClusterProgress {
                vacancies,
                restored_from,
                ..
            } = tx.progress(name).await?;
            let progress = ClusterProgress {
                restore: Some(backup.id.clone()),
                vacancies,
                restored_from,
                ..Default::default()
            };
            tx.save_progress(name, &progress).await?;
            tx.audit(actor, AuditAction::RestoreBegun, name, &backup.id);
            tx.commit().await?;
            Ok(backup)
        };
        Attempt::new(&self.store, actor, AuditAction::RestoreBegun, name)
            .asking_for([id])
            .run(restore)
            .await
    }

    async fn take_and_record(&self, actor: &Actor, name: Option<&ClusterName>) -> Result<Backup> {
        let what = name.map_or("the hub".into(), |name| format!("cluster {name}"));
        let _turn = self.turn.lock().await;
        let (backup, awaited) = match self.take(name).await {
            Ok(taken) => taken,
            Err(error @ (Error::NotFound(_) | Error::Invalid(_))) => return Err(error),
            Err(cause) => {
                let mut tx = self.store.write().await?;
                tx.raise(
                    &backup_failed(name),
                    &format!("the backup of {what} failed: {cause:#}"),
                )
                .await?;
                tx.commit().await?;
                return Err(Error::TryAgain(format!("cannot back up {what}: {cause:#}")));
            }
        };
        // Old backups go only now, so that those which fail never push out those that did not.
        let pruned = self.prune(name).await;

        let mut tx = self.store.write().await?;
        tx.audit(actor, AuditAction::BackupTaken, subject(name), &backup.id);
        tx.note_latest_backup(name, backup.created_at).await?;
        tx.resolve(&backup_failed(name)).await?;
        let not_pruned = backups_not_pruned(name);
        match pruned {
            Ok(()) => tx.resolve(&not_pruned).await?,
            Err(cause) => {
                tx.raise(
                    &not_pruned,
                    &format!("old backups of {what} are not deleted: {cause:#}"),
                )
                .await?
            }
        }
        if let Some(name) = name.filter(|_| awaited.is_some()) {
            let mut progress = tx.progress(name).await?;
            progress
                .backup_due
                .take_if(|revision| Some(&*revision) == awaited.as_ref());
            tx.save_progress(name, &progress).await?;
        }
        tx.commit().await?;
        Ok(backup)
    }

    /// Also returns the revision whose upgrade was waiting for a backup when this one began.
    async fn take(&self, name: Option<&ClusterName>) -> Result<(Backup, Option<String>)> {
        let (series, cluster) = self.series(name).await?;
        let Some(cluster) = cluster else {
            return Ok((self.archive.add_store(&series, &self.store).await?, None));
        };
        let mut tx = self.store.read().await?;
        let awaited = tx.progress(&cluster.name).await?.backup_due;
        let control_planes = tx.control_planes(&cluster.name).await?;
        drop(tx);
        let mut draft = self.archive.begin(&series)?;
        self.nodes
            .etcd_snapshot(&cluster, &control_planes, &mut draft.file)
            .await?;
        Ok((self.archive.add(&series, draft).await?, awaited))
    }

    async fn prune(&self, name: Option<&ClusterName>) -> anyhow::Result<()> {
        let (series, cluster) = self.series(name).await?;
        if cluster.is_none() {
            // The cure for a damaged record is a backup from before the damage.
            let mut tx = self.store.read().await?;
            for cluster in tx.clusters().await? {
                tx.progress(&cluster.name).await?;
            }
        }
        let keep = cluster.map_or(self.schedule.keep, |cluster| cluster.spec.backups.keep);
        for old in self.archive.files.list(&series).await?.iter().skip(keep) {
            self.archive.files.delete(&series, &old.id).await?;
        }
        Ok(())
    }

    async fn find_and_verify(&self, series: &Series, id: &str) -> anyhow::Result<Backup> {
        let backup = self.archive.files.find(series, id).await?;
        let mut contents = self.archive.open(series, &backup.id).await?;
        block_in_place(|| io::copy(&mut contents, &mut io::sink()))
            .with_context(|| format!("backup {}", backup.id))?;
        Ok(backup)
    }

    async fn series(
        &self,
        cluster: Option<&ClusterName>,
    ) -> Result<(Series, Option<Arc<ClusterRecord>>)> {
        let Some(name) = cluster else {
            return Ok((Series::of_hub(Some(self.keys.short_pin(8))), None));
        };
        let cluster = self.store.read().await?.cluster(name).await?;
        if cluster.spec.talos.is_none() {
            return Err(Error::NotFound(format!(
                "cluster {name} has no Talos pool, and so no etcd"
            )));
        }
        Ok((self.archive.series_of(&cluster)?, Some(cluster)))
    }
}

/// What a backup is of, in the audit trail.
fn subject(cluster: Option<&ClusterName>) -> &str {
    cluster.map_or(AuditAction::OF_THE_HUB, ClusterName::as_str)
}
