//! Takes backups of each cluster's etcd and of the hub's own store, keeps the latest, and restores a cluster.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use postern_cluster::Role;
use postern_model::{
    Actor, Alert, AlertKind, AuditAction, ClusterName, ClusterProgress, ClusterRecord, DepartureCause, NodeRecord,
    Permission, Timestamp,
};
use postern_os::clock::Clock;
use postern_planner::NodeError;
use postern_store::Store;
use postern_talos_api::messages::Data;
use ring::digest::{self, SHA256_OUTPUT_LEN};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use crate::base::error::{Error, Result};
use crate::base::keys::Keys;
use crate::shared::backups::{Archive, Backup, Series, finish};
use crate::shared::fleet::Fleet;
use crate::shared::node_api::{NodeClient, NodeRef, first_to_answer, in_time};

const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const SECONDS_AFTER_A_FAILURE: i64 = 5 * 60;
/// For each piece of a snapshot.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);

/// In each method, `cluster` is `None` for the hub's own store.
pub struct Backups {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub archive: Arc<Archive>,
    pub nodes: Arc<NodeClient>,
    pub keys: Arc<Keys>,
    pub clock: Arc<dyn Clock>,
    /// The schedule for the hub's own store.
    pub schedule: postern_cluster::Backups,
    /// One backup is taken at a time.
    pub turn: tokio::sync::Mutex<()>,
}

/// What the schedule remembers of one series.
#[derive(Clone, Copy)]
struct LastBackup {
    at: Timestamp,
    retry_at: Timestamp,
}

impl Backups {
    /// The backup goes on if the caller leaves.
    pub async fn create(self: &Arc<Self>, actor: &Actor, cluster: Option<ClusterName>) -> Result<Backup> {
        actor.require(Permission::ManageBackups)?;
        let backups = self.clone();
        let actor = actor.clone();
        tokio::spawn(async move { backups.take_and_record(&actor, cluster.as_ref()).await }).await?
    }

    /// Newest first.
    pub async fn list(&self, actor: &Actor, cluster: Option<&ClusterName>) -> Result<Vec<Backup>> {
        actor.require(Permission::Read)?;
        let (series, _) = self.series(cluster).await?;
        self.archive.files.list(&series).await.map_err(|cause| Error::TryAgain(format!("{cause:#}")))
    }

    /// Makes the next control plane start etcd from a backup. Every earlier control plane must be gone.
    pub async fn restore(&self, actor: &Actor, name: &ClusterName, id: &str) -> Result<Backup> {
        actor.require(Permission::ManageBackups)?;
        let (series, _) = self.series(Some(name)).await?;
        let backup = self.find_and_verify(&series, id).await.map_err(|cause| Error::Conflict(format!("{cause:#}")))?;

        let mut tx = self.store.write().await?;
        let may_run_etcd = |NodeRecord { progress, .. }: &&NodeRecord| {
            progress.config.is_some() && progress.departure.as_ref().is_none_or(|it| it.cause != DepartureCause::Dead)
        };
        // A second etcd beside one that runs would be a second cluster.
        if let Some(NodeRecord { name, .. }) = tx.control_planes(name).await?.iter().find(may_run_etcd) {
            return Err(Error::Conflict(format!(
                "control plane {name} may still have its etcd; terminate its instance, or wipe the machine and \
                 `postern nodes forget {name}`"
            )));
        }
        let vacancies = tx.progress(name).await?.vacancies;
        let progress = ClusterProgress { restore: Some(backup.id.clone()), vacancies, ..ClusterProgress::default() };
        tx.save_progress(name, &progress).await?;
        tx.audit(actor, AuditAction::RestoreBegun, name, &backup.id);
        tx.commit().await?;
        Ok(backup)
    }

    /// Takes each backup as it falls due. The stored backups say when that is, so a restart changes nothing.
    pub async fn follow_schedules(&self) {
        let mut known: HashMap<Option<ClusterName>, LastBackup> = HashMap::new();
        loop {
            sleep(BETWEEN_LOOKS).await;
            for (cluster, every) in self.schedules().await.unwrap_or_default() {
                let remembered = known.get(&cluster).copied();
                if remembered.is_none_or(|last| self.clock.now() >= (last.at + every).max(last.retry_at)) {
                    let last = self.take_if_due(cluster.as_ref(), every, remembered).await;
                    known.insert(cluster, last);
                }
            }
        }
    }

    async fn take_if_due(
        &self,
        cluster: Option<&ClusterName>,
        every: i64,
        remembered: Option<LastBackup>,
    ) -> LastBackup {
        let pause = every.min(SECONDS_AFTER_A_FAILURE);
        let stored = self.list(&Actor::Hub, cluster).await.ok().and_then(|all| Some(all.first()?.created_at));
        let now = self.clock.now();
        // The very first backup waits a little, so that it is of something.
        let at = stored.or(remembered.map(|last| last.at)).unwrap_or(now - every + pause);
        if now < at + every {
            return LastBackup { at, retry_at: now };
        }
        match self.take_and_record(&Actor::Hub, cluster).await {
            Ok(backup) => LastBackup { at: backup.created_at, retry_at: now },
            Err(_) => LastBackup { at, retry_at: self.clock.now() + pause },
        }
    }

    /// Each thing that is backed up on a schedule, and the seconds between its backups.
    async fn schedules(&self) -> Result<Vec<(Option<ClusterName>, i64)>> {
        let fleet = self.fleet.read().await?;
        let mut all = Vec::from_iter(self.schedule.every.map(|every| (None, every)));
        for cluster in fleet.clusters().filter(|cluster| cluster.progress.formation.is_done()) {
            let name = &cluster.record.name;
            if fleet.nodes(Some(name)).any(|node| node.role == Role::ControlPlane) {
                all.extend(cluster.record.spec.backups.every.map(|every| (Some(name.clone()), every)));
            }
        }
        Ok(all)
    }

    async fn take_and_record(&self, actor: &Actor, name: Option<&ClusterName>) -> Result<Backup> {
        let (series, cluster) = self.series(name).await?;
        let _turn = self.turn.lock().await;
        let outcome = self.take(&series, cluster.as_deref()).await;
        let alert = Alert { kind: AlertKind::BackupFailed, cluster: name.cloned(), subject: String::new() };
        let what = name.map_or("the hub".into(), |name| format!("cluster {name}"));
        let mut tx = self.store.write().await?;
        match &outcome {
            Ok(backup) => {
                tx.audit(actor, AuditAction::BackupTaken, name.map_or("hub", |name| name), &backup.id);
                tx.resolve(&alert).await?;
            }
            Err(cause) => tx.raise(&alert, &format!("the backup of {what} failed: {cause:#}")).await?,
        }
        tx.commit().await?;
        outcome.map_err(|cause| Error::TryAgain(format!("cannot back up {what}: {cause:#}")))
    }

    async fn take(&self, series: &Series, cluster: Option<&ClusterRecord>) -> anyhow::Result<Backup> {
        let Archive { files, key, scratch, .. } = &*self.archive;
        let began = self.clock.now();
        let mut file = key.seal(&series.folder, tempfile::tempfile_in(scratch)?)?;
        match cluster {
            Some(cluster) => self.snapshot_etcd(cluster, &mut file).await?,
            None => {
                let copy = tempfile::NamedTempFile::new_in(scratch)?;
                self.store.copy_to(copy.path()).await?;
                block_in_place(|| io::copy(&mut File::open(copy.path())?, &mut file))?;
            }
        }
        let mut file = finish(file)?;
        file.rewind()?;
        let backup = files.add(series, began, file).await?;
        // Old backups go only now, so that those which fail never push out those that did not.
        let keep = cluster.map_or(self.schedule.keep, |cluster| cluster.spec.backups.keep);
        for old in files.list(series).await?.iter().skip(keep) {
            files.delete(series, &old.id).await?;
        }
        Ok(backup)
    }

    async fn snapshot_etcd(&self, cluster: &ClusterRecord, into: &mut impl Write) -> anyhow::Result<()> {
        let nodes = self.store.read().await?.control_planes(&cluster.name).await?;
        // A member that is cut off from its leader would give an old state.
        let with_leader = |node| async move {
            let (talos, _) = self.nodes.talos(NodeRef::new(cluster, node)).await?;
            let status = in_time(talos.etcd_status(None)).await?;
            let has_leader = status.leader != 0 && !status.is_learner;
            has_leader.then_some(talos).ok_or_else(|| NodeError::Failed("its etcd has no leader".into()))
        };
        let talos = first_to_answer(nodes.iter().map(|node| (node, with_leader(node))).collect()).await?;

        // etcd ends a snapshot with the hash of all that comes before it.
        let mut pieces = talos.etcd_snapshot().await?;
        let mut hash = digest::Context::new(&digest::SHA256);
        let mut tail = Vec::new();
        while let Some(Data { bytes }) =
            timeout(SNAPSHOT_TIMEOUT, pieces.message()).await?.map_err(postern_talos_api::client::Error::from)?
        {
            block_in_place(|| into.write_all(&bytes))?;
            tail.extend(bytes);
            hash.update(tail.drain(..tail.len().saturating_sub(SHA256_OUTPUT_LEN)).as_slice());
        }
        ensure!(hash.finish().as_ref() == tail, "the snapshot is not whole");
        Ok(())
    }

    async fn find_and_verify(&self, series: &Series, id: &str) -> anyhow::Result<Backup> {
        let backup = self.archive.files.find(series, id).await?;
        let mut contents = self.archive.open(series, &backup.id).await?;
        block_in_place(|| io::copy(&mut contents, &mut io::sink())).with_context(|| format!("backup {}", backup.id))?;
        Ok(backup)
    }

    async fn series(&self, cluster: Option<&ClusterName>) -> Result<(Series, Option<Arc<ClusterRecord>>)> {
        let Some(name) = cluster else { return Ok((Series::of_hub(Some(self.keys.short_pin(8))), None)) };
        let cluster = self.store.read().await?.cluster(name).await?;
        Ok((self.archive.series_of(&cluster)?, Some(cluster)))
    }
}
