//! What is done to a hub's store and its backups while no hub runs on them.

mod backups;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
pub use backups::StoredBackups;
use postern_os::StateDir;
use postern_os::clock::SystemClock;
use postern_store::{Database, Location, Sealer, Store};

use crate::base::data_dir::{FLOW_LOG, SECRETS_KEY, STORE, read_secrets_key};
use crate::base::keys::Keys;
use crate::shared::backups::{Archive, Backup, Key, Series};
use crate::shared::cluster_secrets::ClusterSecrets;

/// Moves a store from SQLite to PostgreSQL. Returns false if that had been done already.
pub async fn move_store(
    data_dir: &Path,
    key_file: Option<&Path>,
    database: &Database,
) -> anyhow::Result<bool> {
    let dir = open_data_dir(data_dir)?;
    let key = read_secrets_key(key_file.unwrap_or(&dir.join(SECRETS_KEY)))?;
    open(Location::File(dir.join(STORE)), &key)
        .await?
        .move_to(database, &dir.join(FLOW_LOG))
        .await
}

/// Puts a store under the key in `new_file`. No key file is written. Returns the backup that was taken first.
pub async fn rotate_key(
    data_dir: &Path,
    old_file: Option<&Path>,
    new_file: &Path,
    backups: StoredBackups,
) -> anyhow::Result<Backup> {
    let dir = open_data_dir(data_dir)?;
    let old_file = old_file.map_or(dir.join(SECRETS_KEY), Into::into);
    rotate(
        Location::File(dir.join(STORE)),
        &old_file,
        new_file,
        backups,
        data_dir,
    )
    .await
}

/// The same for hubs that share a database.
pub async fn rotate_key_in(
    database: &Database,
    old_file: &Path,
    new_file: &Path,
    backups: StoredBackups,
) -> anyhow::Result<Backup> {
    rotate(
        Location::Postgres(database.clone()),
        old_file,
        new_file,
        backups,
        &std::env::temp_dir(),
    )
    .await
}

async fn rotate(
    location: Location,
    old_file: &Path,
    new_file: &Path,
    StoredBackups(files): StoredBackups,
    scratch: &Path,
) -> anyhow::Result<Backup> {
    let old = read_secrets_key(old_file)?;
    let new = read_secrets_key(new_file)?;
    ensure!(old != new, "the new key is the same as the old");
    let store = open(location, &old).await?;
    let series = {
        let mut tx = store.write().await?;
        tx.check_secrets_key().await?;
        Series::of_hub(Some(Keys::load(&mut tx).await?.short_pin(8)))
    };
    let secrets = ClusterSecrets::new(store.sealer().clone()).into();
    let archive = Archive {
        files,
        key: Key::new(old),
        scratch: scratch.into(),
        secrets,
    };
    let backup = archive
        .add_store(&series, &store)
        .await
        .context("cannot back the store up, so its key stays")?;
    store.rotate_key(&Sealer::new(&new)).await?;
    Ok(backup)
}

fn open_data_dir(path: &Path) -> anyhow::Result<StateDir> {
    ensure!(
        path.join(STORE).exists(),
        "{} holds no hub's store",
        path.display()
    );
    Ok(StateDir::open(path)?)
}

async fn open(location: Location, key: &[u8; 32]) -> anyhow::Result<Store> {
    Store::open(location, Sealer::new(key), Arc::new(SystemClock)).await
}
