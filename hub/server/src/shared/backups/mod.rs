//! The files of backups: their encryption, and where they are kept.

mod envelope;
mod target;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

pub use envelope::Key;
use envelope::Sealing;
use flate2::write::GzEncoder;
use postern_model::{Alert, AlertKind, ClusterName, ClusterRecord, Timestamp};
use postern_os::hash::sha256_hex;
use postern_store::Store;
pub use target::{Backup, BackupFiles, BackupTarget, Series};
use tokio::task::block_in_place;

use crate::base::error::Result;
use crate::shared::cluster_secrets::ClusterSecrets;

/// A running hub's backups.
pub struct Archive {
    pub files: BackupFiles,
    pub key: Key,
    /// A folder for files that are on their way.
    pub scratch: PathBuf,
    pub secrets: Arc<ClusterSecrets>,
}

/// A backup that is being written.
pub struct Draft {
    began: Timestamp,
    pub file: GzEncoder<Sealing<File>>,
}

impl Archive {
    /// A cluster of the same name with other secrets could not use these backups, so they are not its own.
    pub fn series_of(&self, cluster: &ClusterRecord) -> Result<Series> {
        let owner = sha256_hex(self.secrets.of(cluster)?.secrets.cluster_id())[..8].into();
        Ok(Series::of_cluster(&cluster.name, Some(owner)))
    }

    pub fn begin(&self, series: &Series) -> anyhow::Result<Draft> {
        let file = self
            .key
            .seal(&series.folder, tempfile::tempfile_in(&self.scratch)?)?;
        Ok(Draft {
            began: self.files.clock.now(),
            file,
        })
    }

    pub async fn add(
        &self,
        series: &Series,
        Draft { began, file }: Draft,
    ) -> anyhow::Result<Backup> {
        let mut file = envelope::finish(file)?;
        file.rewind()?;
        self.files.add(series, began, file).await
    }

    pub async fn add_store(&self, series: &Series, store: &Store) -> anyhow::Result<Backup> {
        let mut draft = self.begin(series)?;
        let copy = tempfile::NamedTempFile::new_in(&self.scratch)?;
        store.copy_to(copy.path()).await?;
        block_in_place(|| io::copy(&mut File::open(copy.path())?, &mut draft.file))?;
        self.add(series, draft).await
    }

    pub async fn open(&self, series: &Series, id: &str) -> anyhow::Result<Box<dyn Read + Send>> {
        let file = self.files.fetch(series, id, &self.scratch).await?;
        Ok(Box::new(self.key.open(&series.folder, file)?))
    }
}

/// In this and the next, `cluster` is `None` for the hub's own store.
pub fn backup_failed(cluster: Option<&ClusterName>) -> Alert {
    Alert {
        kind: AlertKind::BackupFailed,
        cluster: cluster.cloned(),
        subject: String::new(),
    }
}

pub fn backups_not_pruned(cluster: Option<&ClusterName>) -> Alert {
    Alert {
        kind: AlertKind::BackupsNotPruned,
        ..backup_failed(cluster)
    }
}
