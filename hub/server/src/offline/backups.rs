//! Lists backups, unpacks one, or restores a hub from one.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use postern_cloud::Clouds;
use postern_model::{Actor, AuditAction, Formation, NodeState, RolloutStop, TokenState};
use postern_os::StateDir;
use postern_os::clock::SystemClock;
use postern_store::{Location, Setting, WriteTx};

use crate::base::data_dir::{STORE, read_secrets_key};
use crate::shared::backups::{Backup, BackupFiles, BackupTarget, Key, Series};

const SECONDS_TO_TAKE_BACK: i64 = 7 * 24 * 60 * 60;

/// The backups in a folder or a bucket, whichever hub took them.
pub struct StoredBackups(pub(super) BackupFiles);

impl StoredBackups {
    pub fn new(target: BackupTarget, clouds: Clouds) -> Self {
        Self(BackupFiles {
            target,
            clouds,
            clock: Arc::new(SystemClock),
        })
    }

    /// The backups of hubs' stores, newest first.
    pub async fn list(&self) -> anyhow::Result<Vec<Backup>> {
        self.0.list(&Series::of_hub(None)).await
    }

    /// Makes the store in `data_dir`, which must have none.
    pub async fn restore(
        &self,
        id: &str,
        key_file: &Path,
        data_dir: &Path,
    ) -> anyhow::Result<Backup> {
        let key = read_secrets_key(key_file)?;
        let series = Series::of_hub(None);
        let backup = self.0.find(&series, id).await?;
        let dir = StateDir::open(data_dir)?;
        let is_empty = ["", "-wal"]
            .iter()
            .all(|ending| !dir.join(&format!("{STORE}{ending}")).exists());
        ensure!(
            is_empty,
            "{} has a store already; name an empty folder",
            data_dir.display()
        );

        let scratch = tempfile::tempdir_in(data_dir)?;
        let draft = scratch.path().join(STORE);
        let mut copy = tempfile::NamedTempFile::new_in(&scratch)?;
        self.unpack(&series, &backup, key, scratch.path(), &mut copy)
            .await?;
        copy.persist(&draft)?.sync_all()?;

        let store = super::open(Location::File(draft.clone()), &key).await?;
        let mut tx = store.write().await?;
        reset_after_restore(&mut tx, &backup).await?;
        tx.commit().await?;
        store.close().await;
        std::fs::rename(draft, dir.join(STORE))?;
        Ok(backup)
    }

    /// Writes what a backup of `cluster` holds, which is etcd's snapshot.
    pub async fn snapshot(
        &self,
        cluster: &str,
        id: &str,
        key_file: &Path,
        into: impl Write,
    ) -> anyhow::Result<()> {
        let key = read_secrets_key(key_file)?;
        let series = Series::of_cluster(cluster, None);
        let backup = self.0.find(&series, id).await?;
        self.unpack(&series, &backup, key, &std::env::temp_dir(), into)
            .await
    }

    async fn unpack(
        &self,
        series: &Series,
        backup: &Backup,
        key: [u8; 32],
        scratch: &Path,
        mut into: impl Write,
    ) -> anyhow::Result<()> {
        let file = self.0.fetch(series, &backup.id, scratch).await?;
        let unpacked = Key::new(key)
            .open(&series.folder, file)
            .and_then(|mut contents| io::copy(&mut contents, &mut into));
        unpacked
            .map(drop)
            .with_context(|| format!("backup {}", backup.id))
    }
}

/// Takes out of an old store all that would make the hub act on what may no longer be so.
async fn reset_after_restore(tx: &mut WriteTx, backup: &Backup) -> postern_store::Result<()> {
    let now = tx.now();
    for mut token in tx
        .tokens()
        .await?
        .into_iter()
        .filter(|token| token.state(now) == TokenState::Valid)
    {
        token.revoked_at = Some(now);
        tx.save_token(&token).await?;
    }
    tx.delete_all_sessions().await?;
    for cluster in tx.clusters().await? {
        let mut progress = tx.progress(&cluster.name).await?;
        progress.restored_from = Some(backup.created_at);
        if cluster.spec.talos.is_some() {
            if !progress.formation.is_done() {
                // It may have formed since.
                progress.formation = Formation::Imported;
            }
            let why = format!(
                "the hub was restored to {}, and its cluster file may be old",
                backup.created_at
            );
            progress.stop = Some(RolloutStop {
                node: "the restore".into(),
                why: why.into(),
            });
        }
        progress.restore = None;
        progress.vacancies.clear();
        tx.save_progress(&cluster.name, &progress).await?;
    }
    let mut nodes = tx.all_nodes().await?;
    nodes.retain(|node| node.state != NodeState::Gone);
    for node in &mut nodes {
        if let Some(unmade) = node
            .progress
            .change
            .take()
            .filter(|change| change.reboots.is_none())
        {
            node.progress.config = Some(unmade.from);
        }
        node.progress.removal = None;
        node.progress.is_from_backup = node.state.is_admitted();
        // It may have been healthy since, and must not be rebooted.
        node.progress.was_healthy |= node.progress.config.is_some();
    }
    tx.save_progress_of(&Vec::from_iter(&nodes)).await?;
    // An address that was given out since must stay free for its node.
    tx.skip_tunnel_addresses().await?;
    tx.set_time_setting(Setting::RestoredFrom, backup.created_at)
        .await?;
    tx.set_time_setting(Setting::TakesBackUntil, now + SECONDS_TO_TAKE_BACK)
        .await?;
    tx.set_time_setting(Setting::RestoredAt, now).await?;
    tx.note_latest_backup(None, backup.created_at).await?;
    tx.audit(&Actor::Hub, AuditAction::Restored, "hub", &backup.id);
    Ok(())
}
