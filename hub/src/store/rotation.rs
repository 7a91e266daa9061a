//! Puts every sealed value of a store that no hub is running on under another key.

use std::path::Path;

use anyhow::{Context, ensure};
use postern_os::StateDir;
use secrecy::ExposeSecret;
use sqlx::{AssertSqlSafe, query, query_as, raw_sql};

use super::{Actor, Database, Location, MOVED_AT, Store, Tether, place};
use crate::keys::{Keys, SEALED_V1, Sealer};
use crate::run::{SECRETS_KEY, STORE, read_key};

const SEALED_COLUMNS: [&str; 4] = ["file", "spec", "secrets", "progress"];

/// In one transaction, so after a crash one of the two keys opens it all. No key file is written.
pub async fn rotate_key(data_dir: &Path, old_file: Option<&Path>, new_file: &Path) -> anyhow::Result<()> {
    ensure!(data_dir.join(STORE).exists(), "{} holds no hub's store", data_dir.display());
    let dir = StateDir::open(data_dir)?;
    rotate(Location::File(dir.join(STORE)), old_file.unwrap_or(&dir.join(SECRETS_KEY)), new_file).await
}

/// The same for hubs that share a database, all of which must be stopped.
pub async fn rotate_key_in(database: &Database, old_file: &Path, new_file: &Path) -> anyhow::Result<()> {
    rotate(Location::Postgres(database.clone()), old_file, new_file).await
}

async fn rotate(location: Location, old_file: &Path, new_file: &Path) -> anyhow::Result<()> {
    let (old, new) = (read_key(old_file)?, read_key(new_file)?);
    ensure!(old != new, "the new key is the same as the old");
    let (old, new) = (Sealer::new(&old), Sealer::new(&new));
    let reseal = |place: &str, sealed: &str| new.seal(place, old.open(place, sealed)?.expose_secret());

    let store = Store::open(location, old.clone()).await?;
    Keys::read(&mut store.read().await?, old.clone()).await?;
    if let Some(database) = store.database() {
        Tether::open(database).await?.throw_out_overdue().await?;
    }
    let mut tx = store.write().await?;
    ensure!(tx.setting(MOVED_AT).await?.is_none(), "this store was moved to PostgreSQL; pass --database-url");
    if let Some(hub) = tx.hubs().await?.iter().find(|hub| hub.term.is_some()) {
        anyhow::bail!("the hub at {} is running; stop every hub first", hub.address);
    }
    let settings: Vec<(String, String)> = query_as("SELECT name, value FROM settings").fetch_all(&mut *tx.db).await?;
    for (name, sealed) in settings.iter().filter(|(_, value)| value.starts_with(SEALED_V1)) {
        tx.set_setting(name, &reseal(name, sealed)?).await?;
    }
    for column in SEALED_COLUMNS {
        let select = AssertSqlSafe(format!("SELECT name, {column} FROM clusters WHERE {column} IS NOT NULL"));
        for (name, sealed) in query_as::<_, (String, String)>(select).fetch_all(&mut *tx.db).await? {
            let update = AssertSqlSafe(format!("UPDATE clusters SET {column} = $2 WHERE name = $1"));
            query(update).bind(&name).bind(reseal(&place(&name, column), &sealed)?).execute(&mut *tx.db).await?;
        }
    }
    tx.audit(&Actor::new("hub", None), "secrets key rotated", "hub", "").await?;
    tx.commit().await?;
    // Free pages still hold what the old key opens.
    let wipe = raw_sql(if store.database().is_some() { "VACUUM FULL settings, clusters" } else { "VACUUM" });
    let wiped = wipe.execute(&store.0.engine.writer()).await;
    wiped.context("the store is under the new key, but what the old one opens was not wiped from its files")?;
    store.close().await;
    Ok(())
}
