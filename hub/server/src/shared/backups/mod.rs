//! The files of backups: their encryption, and where they are kept.

mod envelope;
mod target;

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

pub use envelope::{Key, finish};
use postern_model::ClusterRecord;
use postern_os::hash::sha256_hex;
pub use target::{Backup, BackupFiles, BackupTarget, Series};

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

impl Archive {
    /// A cluster of the same name with other secrets could not use these backups, so they are not its own.
    pub fn series_of(&self, cluster: &ClusterRecord) -> Result<Series> {
        let owner = sha256_hex(self.secrets.of(cluster)?.secrets.cluster_id())[..8].into();
        Ok(Series::of_cluster(&cluster.name, Some(owner)))
    }

    pub async fn open(&self, series: &Series, id: &str) -> anyhow::Result<Box<dyn Read + Send>> {
        let file = self.files.fetch(series, id, &self.scratch).await?;
        Ok(Box::new(self.key.open(&series.folder, file)?))
    }
}
