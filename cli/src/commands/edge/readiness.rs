//! Waits for an edge's instances to start, and saves a CLI config that names each of its hubs.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use postern_proto::v1::{ListGatewaysRequest, ListHubsRequest};
use postern_talos::yaml;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::{Edge, Outputs, strings};
use crate::failure::{Failure, Outcome};
use crate::output::note;
use crate::{files, hub};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Edge<'_> {
    /// Waits until the `wanted` instances are up, and returns the path of the CLI's config.
    pub(super) async fn wait_until_ready(
        &self,
        outputs: &Outputs,
        wanted: &BTreeMap<&str, &str>,
        seconds: u64,
    ) -> Outcome<PathBuf> {
        let mut failures = Vec::new();
        let waiting = async {
            tokio::select! {
                outcome = self.poll(outputs, wanted) => outcome,
                never = self.watch_launches(wanted, &mut failures) => match never {},
            }
        };
        let outcome = tokio::time::timeout(Duration::from_secs(seconds), waiting).await;
        outcome.unwrap_or_else(|_| {
            let why = match &failures[..] {
                [] => "they are not up yet, or --operators lacks this machine".into(),
                failures => format!("an instance cannot be launched: {}", failures.join("; ")),
            };
            Err(Failure::Failed(format!(
                "{why}; run this again to go on waiting"
            )))
        })
    }

    /// Keeps `failures` current. A first launch may fail while a role is new, so a failure does not end the wait.
    async fn watch_launches(
        &self,
        wanted: &BTreeMap<&str, &str>,
        failures: &mut Vec<String>,
    ) -> Infallible {
        let groups: Vec<_> = wanted
            .keys()
            .map(|key| format!("{}-{key}", self.name).into())
            .collect();
        loop {
            if let Ok(found) = self.workspace.tofu.account.launch_failures(&groups).await {
                let new = found.iter().filter(|failure| !failures.contains(failure));
                new.for_each(|failure| note(&format!("warning: a launch failed in {failure}")));
                *failures = found;
            }
            tokio::time::sleep(5 * POLL_INTERVAL).await;
        }
    }

    async fn poll(&self, outputs: &Outputs, wanted: &BTreeMap<&str, &str>) -> Outcome<PathBuf> {
        let output = |name: &str| outputs.get(name).unwrap_or(&Value::Null);
        let secret = output("admin_config_secret").as_str().unwrap_or_default();
        let mut config = loop {
            match self.workspace.tofu.account.secret(secret).await? {
                Some(text) => break self.global.save_config(text.expose_secret(), self.name)?,
                None => self.pause().await?,
            }
        };
        add_hubs(&mut config, &strings(output("hub_addresses")))?;
        let mut printed = Vec::new();
        loop {
            match missing_instances(&config, wanted).await {
                Some(missing) if missing.is_empty() => return Ok(config.path),
                Some(missing) if missing != printed => {
                    note(&format!("Still to come: {}", missing.join(", ")));
                    printed = missing;
                }
                _ => {}
            }
            self.pause().await?;
        }
    }

    /// Sleeps until the next poll, or fails if the user has pressed Ctrl-C.
    async fn pause(&self) -> Outcome {
        if *self.workspace.tofu.stop.borrow() {
            return Err(Failure::Failed("it was stopped".into()));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        Ok(())
    }
}

/// The names of the `wanted` instances that are not up, or `None` if no hub answers.
async fn missing_instances<'a>(
    config: &hub::Config,
    wanted: &BTreeMap<&'a str, &str>,
) -> Option<Vec<&'a str>> {
    let mut hub = config.connect().await.ok()?;
    let gateways = hub
        .list_gateways(ListGatewaysRequest {})
        .await
        .ok()?
        .into_inner()
        .gateways;
    let hubs = hub
        .list_hubs(ListHubsRequest {})
        .await
        .ok()?
        .into_inner()
        .hubs;
    let mut up: Vec<String> = gateways
        .into_iter()
        .filter(|it| it.connected)
        .filter_map(|it| it.endpoint)
        .collect();
    up.extend(
        hubs.into_iter()
            .filter(|it| it.running)
            .map(|it| it.address),
    );
    let is_up = |address: &str| up.iter().any(|it| it.split(':').next() == Some(address));
    Some(
        wanted
            .iter()
            .filter(|(_, address)| !is_up(address))
            .map(|(name, _)| *name)
            .collect(),
    )
}

/// Makes the config name all of `hubs`. A config that names some other address, such as a proxy's, is left unchanged.
fn add_hubs(config: &mut hub::Config, hubs: &[&str]) -> Outcome {
    if config.addresses.len() == hubs.len()
        || !config
            .addresses
            .iter()
            .all(|known| hubs.contains(&known.as_str()))
    {
        return Ok(());
    }
    write_hubs(&config.path, hubs)
        .with_context(|| format!("cannot add the new hubs to {}", config.path.display()))?;
    config.addresses = hubs.iter().map(|&hub| hub.into()).collect();
    Ok(())
}

/// Rewrites a config file with a new value for `hub`. Its other keys are kept, but not its comments.
fn write_hubs(path: &Path, hubs: &[&str]) -> anyhow::Result<()> {
    let mut document = yaml::parse_one(&postern_os::read_text(path)?)?;
    *document.get_mut("hub").context("`hub` is missing")? = Value::from(hubs.join(",")).into();
    // The path is resolved first, so that a symbolic link is not replaced with a file.
    Ok(files::write_private(
        &path.canonicalize()?,
        &yaml::emit(&[document]),
    )?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hubs_are_added_to_a_config_in_any_yaml_style_and_encoding() {
        let in_utf16 = "\u{feff}hub: a:1\r\ntoken: t\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for saved in [
            b"hub:\n  a:1\ntoken: t\n".to_vec(),
            br#"{"hub": "a:1", "token": "t"}"#.to_vec(),
            in_utf16,
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, saved).unwrap();
            write_hubs(file.path(), &["a:1", "b:1"]).unwrap();
            let config = yaml::parse_one(&postern_os::read_text(file.path()).unwrap()).unwrap();
            assert_eq!(
                [config.text_at("hub"), config.text_at("token")],
                [Some("a:1,b:1"), Some("t")]
            );
        }
    }
}
