//! Moves a stopped hub's store from SQLite to PostgreSQL.

use std::path::Path;

use anyhow::ensure;
use postern_os::StateDir;
use postern_os::clock::now;

use super::copy::copy;
use super::engine::Engine;
use super::flows::FLOWS;
use super::settings::ALIVE_AT;
use super::{Actor, Database, Location, STATE, Store, Tx};
use crate::error::Result;
use crate::keys::{Keys, Sealer};
use crate::run::{FLOW_LOG, SECRETS_KEY, STORE, read_key};

/// The setting that marks the file which was left behind, so that no hub runs on it again.
pub const MOVED_AT: &str = "moved_at";

/// Safe to repeat, wherever it was cut short. Returns false if it had been done already.
pub async fn move_store(data_dir: &Path, key_file: Option<&Path>, database: &Database) -> anyhow::Result<bool> {
    ensure!(data_dir.join(STORE).exists(), "{} holds no hub's store", data_dir.display());
    let dir = StateDir::open(data_dir)?;
    let sealer = Sealer::new(&read_key(key_file.unwrap_or(&dir.join(SECRETS_KEY)))?);
    let file = Store::open(Location::File(dir.join(STORE)), sealer.clone()).await?;
    let mut from = file.write().await?;
    Keys::read(&mut from, sealer.clone()).await?;

    let target = Location::Postgres(database.clone());
    let shared = Store::open(target.clone(), sealer).await?;
    let (ours, theirs) = (identity(&mut from).await?, identity(&mut shared.read().await?).await?);
    if from.setting(MOVED_AT).await?.is_some() {
        ensure!(ours.0 == theirs.0, "this store was moved to another database, and is out of date; restore a backup");
        return Ok(false);
    }
    // They are equal if an earlier attempt got as far as its commit.
    if ours != theirs {
        let taken = format!("{target} holds a hub's store already; name an empty database");
        ensure!(theirs.0.is_none(), taken);
        move_flows(&dir, &target).await?;
        let mut to = shared.write().await?;
        ensure!(identity(&mut to).await? == theirs, taken);
        from.delete_overlong_refusals().await?;
        copy(&STATE, &mut from.db, &mut to.db).await?;
        to.audit(&Actor::new("hub", None), "store moved", "hub", &format!("to {target}")).await?;
        to.commit().await?;
    }
    from.set_setting(MOVED_AT, &now().to_string()).await?;
    from.commit().await?;
    file.close().await;
    Ok(true)
}

/// Whose store it is, and when a hub last ran on it.
async fn identity(tx: &mut Tx) -> Result<(Option<String>, Option<String>)> {
    Ok((tx.setting("ca").await?, tx.setting(ALIVE_AT).await?))
}

async fn move_flows(dir: &StateDir, target: &Location) -> anyhow::Result<()> {
    let file = Engine::open(Location::File(dir.join(FLOW_LOG)), &FLOWS).await?;
    let shared = Engine::open(target.clone(), &FLOWS).await?;
    let (mut from, mut to) = (file.read().await?, shared.write().await?);
    copy(&FLOWS, &mut from, &mut to).await?;
    Ok(to.commit().await?)
}
