//! `rotate-key`.

use std::path::PathBuf;

use crate::failure::Outcome;
use crate::output::note;

#[derive(clap::Args)]
pub struct Command {
    /// The hub's folder
    #[arg(long, env = "POSTERN_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The key in use [default: DIR/secrets.key]
    #[arg(long, env = "POSTERN_SECRETS_KEY_FILE", value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
    /// The new key, as `openssl rand -hex 32` makes one
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
}

impl Command {
    pub async fn run(self) -> Outcome {
        postern_hub::rotate_key(&self.data_dir, self.secrets_key_file.as_deref(), &self.to).await?;
        note("The store is under the new key. Put that in the old one's place, start the hub, and take new backups.");
        note("Keep the old key for as long as the backups that were made with it.");
        Ok(())
    }
}
