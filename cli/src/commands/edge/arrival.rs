//! Waits for an edge's instances, and leaves a CLI config that names each of its hubs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use postern_proto::v1::{ListGatewaysRequest, ListHubsRequest};
use secrecy::ExposeSecret;
use serde_json::Value;

use super::{Edge, Outputs, texts};
use crate::failure::{Failure, Outcome};
use crate::output::note;
use crate::{files, hub};

impl Edge<'_> {
    /// Waits until the `wanted` instances are up, and returns where the config is.
    pub(super) async fn connect(
        &self,
        outputs: &Outputs,
        wanted: &BTreeMap<&str, &str>,
        seconds: u64,
    ) -> Outcome<PathBuf> {
        let late = |_| {
            Failure::Failed(
                "they are not up yet, or --operators lacks this machine; run this again to go on waiting".into(),
            )
        };
        tokio::time::timeout(Duration::from_secs(seconds), self.keep_asking(outputs, wanted)).await.map_err(late)?
    }

    async fn keep_asking(&self, outputs: &Outputs, wanted: &BTreeMap<&str, &str>) -> Outcome<PathBuf> {
        let pause = async || match *self.workspace.tofu.stop.borrow() {
            true => Err(Failure::Failed("it was stopped".into())),
            false => Ok(tokio::time::sleep(Duration::from_secs(2))),
        };
        let output = |name: &str| outputs.get(name).unwrap_or(&Value::Null);
        let secret = output("admin_config_secret").as_str().unwrap_or_default();
        let mut config = loop {
            match self.workspace.tofu.account.secret(secret).await? {
                Some(text) => break self.global.keep_config(text.expose_secret(), self.name)?,
                None => pause().await?.await,
            }
        };
        add_hubs(&mut config, &texts(output("hub_addresses")))?;
        let mut told = String::new();
        loop {
            match awaited(&config, wanted).await {
                Some(all) if all.is_empty() => return Ok(config.path),
                Some(all) if all.join(", ") != told => {
                    told = all.join(", ");
                    note(&format!("Still to come: {told}"));
                }
                _ => {}
            }
            pause().await?.await;
        }
    }
}

/// Those that are not up. `None` if no hub answers.
async fn awaited<'a>(config: &hub::Config, wanted: &BTreeMap<&'a str, &str>) -> Option<Vec<&'a str>> {
    let mut hub = config.connect().await.ok()?;
    let gateways = hub.list_gateways(ListGatewaysRequest {}).await.ok()?.into_inner().gateways;
    let mut up: Vec<String> = gateways.into_iter().filter(|it| it.connected).filter_map(|it| it.endpoint).collect();
    match hub.list_hubs(ListHubsRequest {}).await {
        Ok(reply) => up.extend(reply.into_inner().hubs.into_iter().filter(|it| it.running).map(|it| it.address)),
        // `--binary` is of a release whose hub is always alone.
        Err(status) if status.code() == tonic::Code::Unimplemented => up.extend(wanted.get("hub").map(|&it| it.into())),
        Err(_) => return None,
    }
    let is_up = |address: &str| up.iter().any(|it| it.split(':').next() == Some(address));
    Some(wanted.iter().filter(|(_, address)| !is_up(address)).map(|(name, _)| *name).collect())
}

/// A config that its owner has pointed elsewhere, at a proxy perhaps, stays as it is.
fn add_hubs(config: &mut hub::Config, hubs: &[&str]) -> Outcome {
    if config.addresses.len() == hubs.len() || !config.addresses.iter().all(|known| hubs.contains(&known.as_str())) {
        return Ok(());
    }
    let line =
        |old: &str| if old.starts_with("hub:") { format!("hub: {}\n", hubs.join(",")) } else { format!("{old}\n") };
    let rewrite = || {
        let text: String = std::fs::read_to_string(&config.path)?.lines().map(line).collect();
        files::write_private(&config.path.canonicalize()?, &text)
    };
    rewrite().with_context(|| format!("cannot add the new hubs to {}", config.path.display()))?;
    config.addresses = hubs.iter().map(|&hub| hub.into()).collect();
    Ok(())
}
