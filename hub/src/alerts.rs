//! Sends alerts to a webhook, signed as Standard Webhooks has it.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use postern_os::clock::now;
use postern_os::text::printable;
use postern_proto::Backoff;
use postern_proto::v1::Flow;
use reqwest::{Client, Url, redirect};
use ring::hmac;

use crate::store::{Alert, Topic};
use crate::{Core, lock};

/// An alert that is older is no news.
const SECONDS_TO_TRY: i64 = 60 * 60;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Webhook {
    url: Url,
    key: hmac::Key,
    client: Client,
}

impl Webhook {
    /// The secret is `whsec_` and base64, or any other text as it is.
    pub fn new(url: &str, secret_file: &Path) -> anyhow::Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let text =
            std::fs::read_to_string(secret_file).with_context(|| format!("cannot read {}", secret_file.display()))?;
        let text = text.trim_start_matches('\u{feff}').trim();
        let secret = text
            .strip_prefix("whsec_")
            .map_or(Ok(text.into()), |rest| BASE64_STANDARD.decode(rest))
            .unwrap_or_default();
        ensure!(
            secret.len() >= 16,
            "{} must hold a secret of 16 bytes or more; `openssl rand -hex 32` makes one",
            secret_file.display()
        );
        let _ = postern_proto::crypto().as_ref().clone().install_default();
        let client = Client::builder().redirect(redirect::Policy::none()).timeout(PATIENCE).build()?;
        Ok(Self {
            url: url.context("--webhook-url is not an http or https URL")?,
            key: hmac::Key::new(hmac::HMAC_SHA256, &secret),
            client,
        })
    }

    async fn post(&self, id: &str, body: String) -> anyhow::Result<()> {
        let time = now().to_string();
        let signature = BASE64_STANDARD.encode(hmac::sign(&self.key, format!("{id}.{time}.{body}").as_bytes()));
        let request = self.client.post(self.url.clone()).header("content-type", "application/json").body(body);
        let request = request
            .header("webhook-id", id)
            .header("webhook-timestamp", time)
            .header("webhook-signature", format!("v1,{signature}"));
        // The URL may itself be a secret.
        let status = request.send().await.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

pub fn denied_registry(cluster: &str, host: &str, node: &str) -> (Alert, String) {
    let message = format!("the egress policy denies node {node} the registry {host}");
    (Alert::new("registry_denied", cluster, host), printable(&message))
}

impl Core {
    /// Oldest first, and each until it is taken.
    pub async fn keep_sending_alerts(&self, webhook: Option<&Webhook>) -> Infallible {
        let Some(webhook) = webhook else { return std::future::pending().await };
        let (mut news, mut backoff) = (self.store.subscribe(Topic::Alerts), Backoff::default());
        loop {
            let send_one = async {
                let Some(alert) = self.store.read().await?.unsent_alert(now() - SECONDS_TO_TRY).await? else {
                    return Ok(false);
                };
                webhook.post(&alert.id, serde_json::to_string(&alert)?).await?;
                let mut tx = self.store.write().await?;
                tx.note_sent(&alert.id).await?;
                anyhow::Ok(tx.commit().await.map(|()| true)?)
            };
            match send_one.await {
                Ok(true) => backoff = Backoff::default(),
                Ok(false) => drop(news.changed().await),
                Err(cause) => {
                    tracing::warn!("cannot send an alert to the webhook: {cause:#}");
                    backoff.wait().await;
                }
            }
        }
    }

    /// Only the registries that presets are named for, so that no pod can raise alerts without end.
    pub async fn note_denied_registries(&self, flows: &[Flow]) {
        for flow in flows.iter().filter(|flow| flow.verdict == "denied") {
            let is_registry = |host: &&str| {
                host.contains('.') && postern_policy::presets::named(host.trim_start_matches("registry-1.")).is_some()
            };
            let Some(host) = flow.host.as_deref().filter(is_registry) else { continue };
            let (alert, message) = denied_registry(&flow.cluster, host, &flow.node);
            let raise = async {
                let mut tx = self.store.write().await?;
                tx.cluster(&flow.cluster).await?;
                tx.raise(&alert, &message).await?;
                tx.commit().await
            };
            if !lock(&self.denied_registries).contains(&alert) && raise.await.is_ok() {
                lock(&self.denied_registries).insert(alert);
            }
        }
    }
}
