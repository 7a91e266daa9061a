//! Credentials that only the AWS CLI can give, such as those of `aws login`.
//!
//! Neither this program nor OpenTofu reads such a session. Both can run a credential process, and the CLI is one.

use std::path::{Path, PathBuf};

use aws_config::credential_process::CredentialProcessProvider;
use aws_config::retry::RetryConfig;
use secrecy::SecretString;

use crate::{Account, Error, loader};

const EXPORT: &str = "aws configure export-credentials --format process";
/// Not `default`, for which keys in `~/.aws/credentials` would win over the process.
const PROFILE: &str = "postern-aws-cli";

impl Account {
    /// The account of a person at a shell. `cache` is a folder of theirs, for a file that OpenTofu may need.
    pub async fn of_user(region: &str, cache: &Path) -> Result<Self, Error> {
        let refusal = match Self::of_caller(region).await {
            Err(refusal) => refusal,
            found => return found,
        };
        let config = loader(region)
            .retry_config(RetryConfig::standard().with_max_attempts(5))
            .credentials_provider(CredentialProcessProvider::new(EXPORT.into()))
            .load()
            .await;
        let mut account = Self::with(config, region).await.map_err(|_| refusal)?;
        let file = cache.join("aws-cli.config");
        let profile = format!(
            "[profile {PROFILE}]\ncredential_process = \
             env AWS_CONFIG_FILE=\"$POSTERN_AWS_CONFIG_FILE\" AWS_PROFILE=\"$POSTERN_AWS_PROFILE\" {EXPORT}\n"
        );
        std::fs::create_dir_all(cache)
            .and_then(|()| std::fs::write(&file, profile))
            .map_err(|cause| {
                Error::Unavailable(format!("cannot write {}: {cause}", file.display()))
            })?;
        account.cli_profile = Some(file);
        Ok(account)
    }

    /// The variables that make another program get its credentials from the CLI, if this one does.
    pub(crate) fn cli_environment(&self) -> Option<[(&'static str, SecretString); 4]> {
        let usual = || Some(std::env::home_dir()?.join(".aws/config"));
        let own = std::env::var_os("AWS_CONFIG_FILE")
            .map(PathBuf::from)
            .or_else(usual)?;
        Some([
            (
                "AWS_CONFIG_FILE",
                self.cli_profile.as_ref()?.to_str()?.into(),
            ),
            ("AWS_PROFILE", PROFILE.into()),
            ("POSTERN_AWS_CONFIG_FILE", own.to_str()?.into()),
            (
                "POSTERN_AWS_PROFILE",
                std::env::var("AWS_PROFILE")
                    .unwrap_or("default".into())
                    .into(),
            ),
        ])
    }
}
