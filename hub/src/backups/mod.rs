//! Backups of each cluster's etcd and of the hub's own store: taking them, keeping the latest, and restoring a cluster.

mod envelope;
mod etcd;
mod place;
mod restore_hub;

use std::fs::File;
use std::io::{self, Seek};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
pub use envelope::Key;
pub use place::{Place, Series};
use postern_os::clock::now;
use postern_proto::v1::{Backup, RestoreClusterRequest};
pub use restore_hub::{Offline, RESTORED_AT};
use tokio::task::block_in_place;

use crate::Core;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::{Actor, Alert, Cause, ClusterProgress, ClusterRecord, Formation};

const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const SECONDS_AFTER_A_FAILURE: i64 = 5 * 60;

pub struct Backups {
    pub place: Place,
    pub key: Key,
    /// For files that are on their way.
    pub scratch: std::path::PathBuf,
    /// The hub's own.
    pub schedule: postern_cluster::Backups,
    /// One is taken at a time.
    pub turn: tokio::sync::Mutex<()>,
}

impl Core {
    /// Of a cluster's etcd, or with no name of the hub's store.
    pub async fn create_backup(&self, actor: &Actor, name: &str) -> Result<Backup> {
        let (series, cluster) = self.series(name).await?;
        let _turn = self.backups.turn.lock().await;
        let outcome = self.take_backup(&series, cluster.as_deref()).await;
        let (mut tx, alert) = (self.store.write().await?, Alert::new("backup_failed", name, ""));
        let what = if name.is_empty() { "the hub".into() } else { format!("cluster {name}") };
        match &outcome {
            Ok(backup) => {
                tx.audit(actor, "backup taken", if name.is_empty() { "hub" } else { name }, &backup.id).await?;
                tx.resolve(&alert).await?;
            }
            Err(cause) => tx.raise(&alert, &format!("the backup of {what} failed: {cause:#}")).await?,
        }
        tx.commit().await?;
        outcome.map_err(|cause| Error::TryAgain(format!("cannot back up {what}: {cause:#}")))
    }

    pub async fn list_backups(&self, name: &str) -> Result<Vec<Backup>> {
        self.backups
            .place
            .list(&self.series(name).await?.0)
            .await
            .map_err(|cause| Error::TryAgain(format!("{cause:#}")))
    }

    pub async fn restore_cluster(
        &self,
        actor: &Actor,
        RestoreClusterRequest { cluster: name, id }: &RestoreClusterRequest,
    ) -> Result<Backup> {
        self.store.read().await?.cluster(name).await?;
        let series = self.series(name).await?.0;
        let checked = async {
            let backup = self.backups.place.find(&series, id).await?;
            let mut contents = self.open_backup(&series, &backup.id).await?;
            block_in_place(|| io::copy(&mut contents, &mut io::sink()))
                .with_context(|| format!("backup {}", backup.id))?;
            anyhow::Ok(backup)
        };
        let backup = checked.await.map_err(|cause| Error::Conflict(format!("{cause:#}")))?;

        let mut tx = self.store.write().await?;
        let may_run_etcd = |node: &&crate::store::NodeRecord| {
            node.progress.setup.is_some()
                && node.progress.departure.as_ref().is_none_or(|departure| departure.cause != Cause::Dead)
        };
        // A second etcd beside one that runs would be a second cluster.
        if let Some(node) = tx.control_planes(name).await?.iter().find(may_run_etcd) {
            return Err(Error::Conflict(format!(
                "control plane {0} may still have its etcd; terminate its instance, or wipe the machine and `postern nodes forget {0}`",
                node.name
            )));
        }
        let ClusterProgress { vacancies, .. } = tx.progress(name).await?;
        let progress = ClusterProgress {
            formation: Formation::Unformed,
            restore: Some(backup.id.clone()),
            vacancies,
            ..Default::default()
        };
        tx.save_progress(name, &progress).await?;
        tx.audit(actor, "restore begun", name, &backup.id).await?;
        tx.commit().await.map(|()| backup)
    }

    /// Takes each backup as it falls due. What is in the place says when that is, so a restart changes nothing.
    pub async fn keep_backing_up(&self) {
        // By cluster: when the last was taken, or when to try again.
        let mut known: std::collections::HashMap<String, (i64, i64)> = Default::default();
        loop {
            tokio::time::sleep(BETWEEN_LOOKS).await;
            for (name, every) in self.schedules().await.unwrap_or_default() {
                if known.get(&name).is_some_and(|(last, not_before)| now() < (last + every).max(*not_before)) {
                    continue;
                }
                // The first one waits, so that it is of something.
                let first =
                    || known.get(&name).map_or(now() - every + every.min(SECONDS_AFTER_A_FAILURE), |(last, _)| *last);
                let mut last = self
                    .list_backups(&name)
                    .await
                    .ok()
                    .and_then(|all| Some(all.first()?.created_at))
                    .unwrap_or_else(first);
                let mut not_before = 0;
                if now() >= last + every {
                    match self.create_backup(&Actor::new("hub", None), &name).await {
                        Ok(backup) => last = backup.created_at,
                        Err(_) => not_before = now() + every.min(SECONDS_AFTER_A_FAILURE),
                    }
                }
                known.insert(name, (last, not_before));
            }
        }
    }

    /// Each thing that is backed up by itself, and how often.
    async fn schedules(&self) -> Result<Vec<(String, i64)>> {
        let (mut tx, mut all) =
            (self.store.read().await?, Vec::from_iter(self.backups.schedule.every.map(|every| (String::new(), every))));
        for cluster in tx.clusters().await? {
            let name = &cluster.spec.name;
            if tx.progress(name).await?.formation.is_done() && !tx.control_planes(name).await?.is_empty() {
                all.extend(cluster.spec.backups.every.map(|every| (name.clone(), every)));
            }
        }
        Ok(all)
    }

    async fn take_backup(&self, series: &Series, cluster: Option<&ClusterRecord>) -> anyhow::Result<Backup> {
        let (Backups { place, key, scratch, schedule, .. }, began) = (&self.backups, now());
        let mut file = key.seal(&series.folder, tempfile::tempfile_in(scratch)?)?;
        match cluster {
            Some(cluster) => self.snapshot_etcd(cluster, &mut file).await?,
            None => {
                let copy = tempfile::NamedTempFile::new_in(scratch)?;
                self.store.copy_to(copy.path()).await?;
                block_in_place(|| io::copy(&mut File::open(copy.path())?, &mut file))?;
            }
        }
        let mut file = envelope::finish(file)?;
        file.rewind()?;
        let backup = place.add(series, began, file).await?;
        // Only now, so that backups which fail never push out those that did not.
        for old in place.list(series).await?.iter().skip(cluster.map_or(schedule, |cluster| &cluster.spec.backups).keep)
        {
            place.delete(series, &old.id).await?;
        }
        Ok(backup)
    }

    async fn open_backup(&self, series: &Series, id: &str) -> anyhow::Result<impl io::Read + Send + use<>> {
        let file = self.backups.place.fetch(series, id, &self.backups.scratch).await?;
        Ok(self.backups.key.open(&series.folder, file)?)
    }

    async fn series(&self, name: &str) -> Result<(Series, Option<Arc<ClusterRecord>>)> {
        if name.is_empty() {
            return Ok((Series::of_hub(Some(&self.pin)), None));
        }
        let cluster = self.store.read().await?.cluster(name).await?;
        Ok((self.series_of(&cluster)?, Some(cluster)))
    }

    /// A cluster of the same name with other secrets could not use them.
    fn series_of(&self, cluster: &ClusterRecord) -> Result<Series> {
        let owner = hash(self.secrets_of(cluster)?.cluster_id())[..8].into();
        Ok(Series { folder: format!("clusters/{}", cluster.spec.name), owner: Some(owner) })
    }
}
