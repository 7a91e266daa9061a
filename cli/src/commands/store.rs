//! `rotate-key` and `move-store`, which work on a store while no hub runs.

use std::path::PathBuf;

use postern_hub::{BackupTarget, Database, offline};

use super::backups::stored_in;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::note;

#[derive(clap::Args)]
pub struct RotateKey {
    /// The hub's data folder
    #[arg(
        long,
        env = "POSTERN_DATA_DIR",
        value_name = "DIR",
        required_unless_present = "database_url"
    )]
    data_dir: Option<PathBuf>,
    /// The URL of the PostgreSQL database, if the hubs use one
    #[arg(
        long,
        env = "POSTERN_DATABASE_URL",
        value_name = "URL",
        hide_env_values = true,
        requires = "secrets_key_file"
    )]
    database_url: Option<String>,
    /// The file with the current key [default: DIR/secrets.key]
    #[arg(long, env = "POSTERN_SECRETS_KEY_FILE", value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
    /// The file with the new key, which you can generate with `openssl rand -hex 32`
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
    /// Where to store the backup that is taken first: a folder, or s3://BUCKET/PREFIX [default: DIR/backups]
    #[arg(
        long,
        env = "POSTERN_BACKUP_TO",
        value_name = "PLACE",
        required_unless_present = "data_dir"
    )]
    backup_to: Option<BackupTarget>,
}

#[derive(clap::Args)]
pub struct MoveStore {
    /// The hub's data folder
    #[arg(long, env = "POSTERN_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The empty PostgreSQL database to move to, as postgres://USER:PASSWORD@HOST/NAME
    #[arg(
        long,
        env = "POSTERN_DATABASE_URL",
        value_name = "URL",
        hide_env_values = true
    )]
    database_url: String,
    /// The file with the key that encrypts secrets in the database [default: DIR/secrets.key]
    #[arg(long, env = "POSTERN_SECRETS_KEY_FILE", value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
}

/// Parses a database URL. clap must not parse it, since clap's error would print the password.
pub fn database(url: &str) -> Outcome<Database> {
    Database::parse(url).map_err(|cause| Failure::Invalid(format!("{cause:#}")))
}

impl RotateKey {
    pub async fn run(self, global: &Global) -> Outcome {
        global.confirm(
            "put the store under the new key, after which no hub starts with the old one",
        )?;
        let data_dir = self.data_dir.unwrap_or_default();
        let backups = stored_in(
            self.backup_to
                .unwrap_or(BackupTarget::default_for(&data_dir)?),
        );
        let old = self.secrets_key_file.as_deref();
        let backup = match self.database_url.zip(old) {
            Some((url, old)) => {
                offline::rotate_key_in(&database(&url)?, old, &self.to, backups).await?
            }
            None => offline::rotate_key(&data_dir, old, &self.to, backups).await?,
        };
        note(&format!(
            "The store as it was, under the old key, is at {}.",
            backup.location
        ));
        note(
            "The store is under the new key. Put that in the old one's place, start the hub, and take new backups.",
        );
        note("Keep the old key for as long as the backups that were made with it.");
        Ok(())
    }
}

impl MoveStore {
    pub async fn run(self) -> Outcome {
        let database = database(&self.database_url)?;
        let is_moved =
            offline::move_store(&self.data_dir, self.secrets_key_file.as_deref(), &database)
                .await?;
        note(if is_moved {
            "The store is moved."
        } else {
            "The store had been moved already."
        });
        note("Start each hub with --database-url, and with this hub's key as --secrets-key-file.");
        Ok(())
    }
}
