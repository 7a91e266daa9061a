//! Finds the CLI's config, and connects to the hub that it names.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::{Bearer, MESSAGE_LIMIT, Pin, connect_one_of};
use postern_talos::yaml;
use serde_json::json;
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
    /// Whether `postern login` wrote the file, and so may write it again.
    pub is_session: bool,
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
                "no config names a hub; run `postern login`, or pass --config or set POSTERN_CONFIG to the admin.yaml in \
                 the hub's --data-dir, or copy that to ~/.config/postern/config.yaml"
                    .into(),
            )
        })?;
        let config = Config::read(&path)?;
        Ok(self.hub_config.get_or_init(|| config).clone())
    }

    /// Where the config is, or would be.
    pub fn config_path(&self) -> Outcome<PathBuf> {
        let path = self.config.clone().or_else(default_path);
        Ok(std::path::absolute(
            path.context("there is no home folder")?,
        )?)
    }

    /// Saves the config for the edge called `name`, unless a config with the same pin is already saved.
    ///
    /// If the default file belongs to another hub, the new config goes into a file beside it.
    #[cfg(feature = "clouds")]
    pub fn save_config(&self, text: &str, name: &str) -> Outcome<Config> {
        let first = self.config_path()?;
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
            ..
        } = self;
        if token.is_empty() {
            return Err(Failure::Failed(
                "you are signed out; run `postern login`".into(),
            ));
        }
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

    /// The config that a login would replace, if there is one. A user's token cannot be shown again, so it is never lost so.
    pub fn read_for_login(path: &Path) -> Outcome<Option<Self>> {
        if std::fs::metadata(path).is_ok_and(|file| file.len() > 0) {
            let config = Self::read(path)?;
            let advice = "move it away, or pass --config with another file";
            let is_in_the_way =
                || Failure::Invalid(format!("{} holds a user's token; {advice}", path.display()));
            return config
                .is_session
                .then_some(Some(config))
                .ok_or_else(is_in_the_way);
        }
        Ok(None)
    }

    /// With an empty `token`, the file only remembers the hub.
    pub fn write_session(path: &Path, addresses: &[String], pin: Pin, token: &str) -> Outcome {
        let config = json!({"hub": addresses.join(","), "pin": pin.to_string(), "token": token, "session": true});
        let written = files::write_private(path, &yaml::emit(&[config.into()]));
        Ok(written.with_context(|| format!("cannot write {}", path.display()))?)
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
            is_session: config.get("session").is_some(),
        })
    }
}

fn default_path() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".config/postern/config.yaml"))
}
