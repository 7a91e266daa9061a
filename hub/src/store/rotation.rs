//! Puts every sealed value of a stopped hub under another key.

use std::path::Path;

use anyhow::ensure;
use postern_proto::StateDir;
use secrecy::ExposeSecret;
use sqlx::{AssertSqlSafe, query, query_as};

use super::{Actor, Store, place};
use crate::keys::{SEALED_V1, Sealer};
use crate::run::{SECRETS_KEY, STORE, read_key};

const SEALED_COLUMNS: [&str; 4] = ["file", "spec", "secrets", "progress"];

/// In one transaction, so after a crash one of the two keys opens it all. No key file is written.
pub async fn rotate_key(data_dir: &Path, old_file: Option<&Path>, new_file: &Path) -> anyhow::Result<()> {
    ensure!(data_dir.join(STORE).exists(), "{} holds no hub's store", data_dir.display());
    let dir = StateDir::open(data_dir)?;
    let (old, new) = (read_key(old_file.unwrap_or(&dir.join(SECRETS_KEY)))?, read_key(new_file)?);
    ensure!(old != new, "the new key is the same as the old");
    let (old, new) = (Sealer::new(&old), Sealer::new(&new));
    let reseal = |place: &str, sealed: &str| new.seal(place, old.open(place, sealed)?.expose_secret());

    let store = Store::open(&dir.join(STORE), old.clone()).await?;
    let mut tx = store.write().await?;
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
    if let Err(cause) = query("VACUUM").execute(&store.pools.writer).await {
        anyhow::bail!(
            "the store is under the new key, but what the old one opens was not wiped from its file: {cause}"
        );
    }
    store.close().await;
    Ok(())
}
