//! Finds the CLI's config, and connects to the hub that it names.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::{Bearer, MESSAGE_LIMIT, Pin, connect_one_of};
use postern_talos::yaml;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::failure::{Failure, Outcome};
use crate::{Global, files};

pub type Client = OperatorServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub struct Config {
    pub path: PathBuf,
    /// Each hub's `HOST:PORT`.
    pub addresses: Vec<String>,
    /// The address of the first hub that answered. Clones of the config share it.
    first_reachable: Arc<OnceLock<String>>,
    pub pin: Pin,
    token: String,
}

impl Global {
    pub async fn hub(&self) -> Outcome<Client> {
        self.hub_config()?.connect().await
    }

    /// The CLI's config. The file is read only once, since it may be a pipe.
    pub fn hub_config(&self) -> Outcome<Config> {
        if let Some(known) = self.hub_config.get() {
            return Ok(known.clone());
        }
        let path = self.config.clone().or_else(|| default_path().filter(|path| path.exists())).ok_or_else(|| {
            Failure::Invalid(
                "no config names a hub; pass --config or set POSTERN_CONFIG to the admin.yaml in the hub's --data-dir, \
                 or copy that to ~/.config/postern/config.yaml"
                    .into(),
            )
        })?;
        let config = Config::read(&path)?;
        Ok(self.hub_config.get_or_init(|| config).clone())
    }

    /// Saves the config for the edge called `name`, unless a config with the same pin is already saved.
    ///
    /// If the default file belongs to another hub, the new config goes into a file beside it.
    #[cfg(feature = "aws")]
    pub fn save_config(&self, text: &str, name: &str) -> Outcome<Config> {
        use anyhow::Context;

        let first = std::path::absolute(
            self.config
                .clone()
                .or_else(default_path)
                .context("there is no home folder")?,
        )?;
        let mut new = Config::parse(&first, text).context("the hub's admin config is damaged")?;
        let beside = first.with_file_name(format!(
            "{name}-{}.yaml",
            &new.pin.to_string()["sha256:".len()..][..8]
        ));
        let known = [&first, &beside]
            .into_iter()
            .filter_map(|path| Config::read(path).ok())
            .find(|it| it.pin == new.pin);
        if let Some(known) = known {
            return Ok(known);
        }
        if first.exists() {
            new.path = beside;
        }
        files::write_private(&new.path, text)
            .with_context(|| format!("cannot write {}", new.path.display()))?;
        Ok(new)
    }
}

impl Config {
    pub async fn connect(&self) -> Outcome<Client> {
        let Self {
            path,
            addresses,
            first_reachable,
            pin,
            token,
        } = self;
        let channel = connect_one_of(addresses, *pin).await;
        let (address, channel) = channel.map_err(|cause| {
            Failure::Failed(format!(
                "{cause}; check that it runs, and {}",
                path.display()
            ))
        })?;
        let _ = first_reachable.set(address.clone());
        Ok(
            OperatorServiceClient::with_interceptor(channel, Bearer(token.as_str().into()))
                .max_decoding_message_size(MESSAGE_LIMIT),
        )
    }

    /// The hub that answered first, for a program that takes only one.
    pub fn address(&self) -> &str {
        self.first_reachable.get().unwrap_or(&self.addresses[0])
    }

    fn read(path: &Path) -> Outcome<Self> {
        files::read(path, |text| Self::parse(path, text)).map(|(_, config)| config)
    }

    fn parse(path: &Path, text: &str) -> Result<Self, yaml::Error> {
        let config = yaml::parse_one(text)?;
        let text = |key: &str| config.required(key)?.text().map(str::to_owned);
        let addresses = text("hub")?
            .split(',')
            .map(|address| address.trim().to_owned())
            .collect();
        let pin = config.required("pin")?.parse("a pin")?;
        Ok(Self {
            path: path.into(),
            addresses,
            first_reachable: Arc::default(),
            pin,
            token: text("token")?,
        })
    }
}

fn default_path() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".config/postern/config.yaml"))
}
