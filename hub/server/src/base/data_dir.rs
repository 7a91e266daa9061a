//! The files in a hub's data folder.

use std::path::Path;

use anyhow::{Context, ensure};
use postern_os::StateDir;
use postern_store::{ReadTx, Setting};

pub const STORE: &str = "hub.db";
pub const FLOW_LOG: &str = "flows.db";
pub const SECRETS_KEY: &str = "secrets.key";
pub const ADMIN_CONFIG: &str = "admin.yaml";
/// An empty file that marks the folder of a hub which has run on PostgreSQL.
pub const IN_DATABASE: &str = "store-in-database";

pub fn read_secrets_key(path: &Path) -> anyhow::Result<[u8; 32]> {
    let key = postern_os::read_text(path).and_then(|text| StateDir::parse_key(text.as_bytes()));
    key.with_context(|| {
        format!(
            "cannot read the secrets key {}; `openssl rand -hex 32` makes one",
            path.display()
        )
    })
}

/// The key in the folder. It is made at a first start, and never for a store that exists.
pub fn own_secrets_key(dir: &StateDir) -> anyhow::Result<[u8; 32]> {
    let file = dir.join(SECRETS_KEY);
    ensure!(
        file.exists() || !dir.join(STORE).exists(),
        "{} is missing; put it back, or name the store's key with --secrets-key-file",
        file.display()
    );
    // After a rotation, this is a file that a person has saved.
    if file.exists() {
        read_secrets_key(&file)
    } else {
        Ok(dir.renew_key(SECRETS_KEY)?)
    }
}

/// A hub that began afresh, or went back to an old copy, would hold other keys or nodes than its clusters know.
pub async fn check_is_the_right_store(
    tx: &mut ReadTx,
    dir: &StateDir,
    is_shared: bool,
) -> anyhow::Result<()> {
    let file = dir.join(STORE);
    ensure!(
        !tx.has_setting(Setting::MovedAt).await?,
        "{} was moved to PostgreSQL; pass --database-url",
        file.display()
    );
    if !is_shared {
        return Ok(dir.remove(IN_DATABASE)?);
    }
    if !tx.has_setting(Setting::Ca).await? {
        let mark = dir.join(IN_DATABASE);
        ensure!(
            !mark.exists(),
            "the database is empty, and this hub has run on another; check --database-url, or to begin afresh delete {}",
            mark.display()
        );
        ensure!(
            !file.exists(),
            "the database is empty, and {} is not; `postern move-store` moves it there",
            file.display()
        );
    }
    Ok(())
}
