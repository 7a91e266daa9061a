//! Finds the CLI's config, and connects to the hub that it names.

use std::path::PathBuf;

use postern_proto::v1::operator_service_client::OperatorServiceClient;
use postern_proto::{Bearer, MESSAGE_LIMIT, Pin, connect};
use postern_talos::yaml;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::failure::{Failure, Outcome};
use crate::{Global, files};

pub type Client = OperatorServiceClient<InterceptedService<Channel, Bearer>>;

#[derive(Clone)]
pub struct Config {
    path: PathBuf,
    /// `HOST:PORT`.
    pub address: String,
    pin: Pin,
    token: String,
}

impl Global {
    pub async fn hub(&self) -> Outcome<Client> {
        let Config { path, address, pin, token } = self.hub_config()?;
        let channel = connect(&address, pin).await;
        let channel =
            channel.map_err(|cause| Failure::Failed(format!("{cause}; check that it runs, and {}", path.display())))?;
        Ok(OperatorServiceClient::with_interceptor(channel, Bearer(token.into()))
            .max_decoding_message_size(MESSAGE_LIMIT))
    }

    /// Read once, since it may come from a pipe.
    pub fn hub_config(&self) -> Outcome<Config> {
        if let Some(known) = self.hub_config.get() {
            return Ok(known.clone());
        }
        let path = self.config_path()?;
        let (_, config) = files::read(&path, |text| {
            let config = yaml::parse_one(text)?;
            let text = |key: &str| config.required(key)?.text().map(str::to_owned);
            let (address, pin) = (text("hub")?, config.required("pin")?.parse("a pin")?);
            Ok(Config { path: path.clone(), address, pin, token: text("token")? })
        })?;
        Ok(self.hub_config.get_or_init(|| config).clone())
    }

    fn config_path(&self) -> Outcome<PathBuf> {
        let usual =
            || std::env::home_dir().map(|home| home.join(".config/postern/config.yaml")).filter(|path| path.exists());
        self.config.clone().or_else(usual).ok_or_else(|| {
            Failure::Invalid(
                "no config names a hub; pass --config or set POSTERN_CONFIG to the admin.yaml in the hub's --data-dir, \
                 or copy that to ~/.config/postern/config.yaml"
                    .into(),
            )
        })
    }
}
