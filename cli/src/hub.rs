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

impl Global {
    pub async fn hub(&self) -> Outcome<Client> {
        let path = self.config_path()?;
        let (_, (address, pin, token)) = files::read(&path, |text| {
            let config = yaml::parse_one(text)?;
            let text = |key: &str| config.required(key)?.text().map(str::to_owned);
            Ok((text("hub")?, config.required("pin")?.parse::<Pin>("a pin")?, text("token")?))
        })?;
        let channel = connect(&address, pin).await;
        let channel =
            channel.map_err(|cause| Failure::Failed(format!("{cause}; check that it runs, and {}", path.display())))?;
        Ok(OperatorServiceClient::with_interceptor(channel, Bearer(token.into()))
            .max_decoding_message_size(MESSAGE_LIMIT))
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
