//! What is done with backups while there is no hub.

use std::io;
use std::path::Path;

use anyhow::{Context, ensure};
use postern_os::StateDir;
use postern_os::clock::now;
use postern_os::text::time;
use postern_proto::v1::Backup;

use super::{Key, Place, Series};
use crate::enrol::{RESTORED_FROM, TAKES_BACK_UNTIL};
use crate::error::Result;
use crate::keys::Sealer;
use crate::run::{STORE, read_key};
use crate::store::{Actor, Formation, Location, Stop, Store, Tx};

/// The setting that is there from a restore until the hub's next start.
pub const RESTORED_AT: &str = "restored_at";
const SECONDS_TO_TAKE_BACK: i64 = 7 * 24 * 60 * 60;

/// The backups in a place.
pub struct Offline(pub Place);

impl Offline {
    /// Those of any hub's store.
    pub async fn list(&self) -> anyhow::Result<Vec<Backup>> {
        self.0.list(&Series::of_hub(None)).await
    }

    /// Makes the store in `data_dir`, which must have none.
    pub async fn restore(&self, id: &str, key_file: &Path, data_dir: &Path) -> anyhow::Result<Backup> {
        let (key, series) = (read_key(key_file)?, Series::of_hub(None));
        let backup = self.0.find(&series, id).await?;
        let dir = StateDir::open(data_dir)?;
        let is_empty = ["", "-wal"].iter().all(|ending| !dir.join(&format!("{STORE}{ending}")).exists());
        ensure!(is_empty, "{} has a store already; name an empty folder", data_dir.display());

        let scratch = tempfile::tempdir_in(data_dir)?;
        let (file, draft) = (self.0.fetch(&series, &backup.id, scratch.path()).await?, scratch.path().join(STORE));
        let mut copy = tempfile::NamedTempFile::new_in(&scratch)?;
        let unpacked =
            Key::new(key).open(&series.folder, file).and_then(|mut contents| io::copy(&mut contents, &mut copy));
        unpacked.with_context(|| format!("backup {}", backup.id))?;
        copy.persist(&draft)?.sync_all()?;

        let store = Store::open(Location::File(draft.clone()), Sealer::new(&key)).await?;
        let mut tx = store.write().await?;
        distrust(&mut tx, &backup).await?;
        tx.commit().await?;
        store.close().await;
        std::fs::rename(draft, dir.join(STORE))?;
        Ok(backup)
    }

    /// Writes what a backup of `cluster` holds: etcd's snapshot.
    pub async fn snapshot(
        &self,
        cluster: &str,
        id: &str,
        key_file: &Path,
        mut into: impl io::Write,
    ) -> anyhow::Result<()> {
        let (key, series) = (read_key(key_file)?, Series { folder: format!("clusters/{cluster}"), owner: None });
        let backup = self.0.find(&series, id).await?;
        let file = self.0.fetch(&series, &backup.id, &std::env::temp_dir()).await?;
        let unpacked =
            Key::new(key).open(&series.folder, file).and_then(|mut contents| io::copy(&mut contents, &mut into));
        unpacked.map(drop).with_context(|| format!("backup {}", backup.id))
    }
}

/// Takes out of an old store all that would make the hub act on what may no longer be so.
async fn distrust(tx: &mut Tx, backup: &Backup) -> Result<()> {
    for mut token in tx.tokens().await?.into_iter().filter(|token| token.fault(now()).is_none()) {
        token.revoked_at = Some(now());
        tx.save_token(&token).await?;
    }
    for cluster in tx.clusters().await?.iter().filter(|cluster| cluster.spec.talos.is_some()) {
        let mut progress = tx.progress(&cluster.spec.name).await?;
        if !progress.formation.is_done() {
            // It may have formed since.
            progress.formation = Formation::Imported;
        }
        let why = format!("the hub was restored to {}, and its cluster file may be old", time(backup.created_at));
        (progress.stop, progress.restore, progress.vacancies) =
            (Some(Stop { node: "the restore".into(), why }), None, Vec::new());
        tx.save_progress(&cluster.spec.name, &progress).await?;
    }
    for mut node in tx.nodes(None).await? {
        (node.progress.change, node.progress.removal) = (None, None);
        // It may have been healthy since, and must not be rebooted.
        node.progress.was_healthy |= node.progress.setup.is_some();
        tx.save_node_progress(&node).await?;
    }
    // An address that was given out since must stay free for its node.
    tx.skip_tunnel_addresses().await?;
    tx.set_setting(RESTORED_FROM, &backup.created_at.to_string()).await?;
    tx.set_setting(TAKES_BACK_UNTIL, &(now() + SECONDS_TO_TAKE_BACK).to_string()).await?;
    tx.set_setting(RESTORED_AT, &now().to_string()).await?;
    tx.audit(&Actor::new("hub", None), "restored", "hub", &backup.id).await
}
