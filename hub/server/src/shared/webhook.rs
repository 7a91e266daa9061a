//! Sends alerts to a webhook, signed as the Standard Webhooks specification says.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use postern_model::{RaisedAlert, Timestamp};
use postern_proto::Backoff;
use postern_store::{Store, Topic};
use reqwest::{Client, Url, redirect};
use ring::hmac;
use serde_json::json;

use crate::base::coordination::Coordination;

/// An alert that is older is no news.
const SECONDS_TO_TRY: i64 = 60 * 60;
const POST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhook {
    url: Url,
    key: hmac::Key,
    client: Client,
}

impl Webhook {
    /// The secret is `whsec_` and base64, or any other text as it is.
    pub fn new(url: &str, secret_file: &Path) -> anyhow::Result<Self> {
        let file = secret_file.display();
        let text =
            postern_os::read_text(secret_file).with_context(|| format!("cannot read {file}"))?;
        let secret = match text.trim().strip_prefix("whsec_") {
            Some(encoded) => BASE64_STANDARD.decode(encoded).unwrap_or_default(),
            None => text.trim().into(),
        };
        ensure!(
            secret.len() >= 16,
            "{file} must hold a secret of 16 bytes or more; `openssl rand -hex 32` makes one"
        );
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let _ = postern_proto::crypto().as_ref().clone().install_default();
        Ok(Self {
            url: url.context("--webhook-url is not an http or https URL")?,
            key: hmac::Key::new(hmac::HMAC_SHA256, &secret),
            client: Client::builder()
                .redirect(redirect::Policy::none())
                .timeout(POST_TIMEOUT)
                .build()?,
        })
    }

    /// Sends the oldest alert first, and each until the webhook takes it. This is for the leader.
    pub async fn keep_sending(&self, store: &Store, coordination: &Coordination) -> Infallible {
        let mut news = store.changes().subscribe(Topic::Alerts);
        let mut backoff = Backoff::default();
        loop {
            match self.send_next(store, coordination).await {
                Ok(true) => backoff = Backoff::default(),
                Ok(false) => drop(news.changed().await),
                Err(cause) => {
                    tracing::warn!("cannot send an alert to the webhook: {cause:#}");
                    backoff.wait().await;
                }
            }
        }
    }

    /// Returns whether there was an alert to send.
    async fn send_next(&self, store: &Store, coordination: &Coordination) -> anyhow::Result<bool> {
        let mut tx = store.read().await?;
        let now = tx.now();
        let Some(alert) = tx.unsent_alert(now - SECONDS_TO_TRY).await? else {
            return Ok(false);
        };
        drop(tx);
        self.post(&alert, now).await?;
        let mut tx = coordination.write_as_leader().await?;
        tx.note_alert_sent(&alert.id).await?;
        tx.commit().await?;
        Ok(true)
    }

    async fn post(&self, alert: &RaisedAlert, Timestamp(now): Timestamp) -> anyhow::Result<()> {
        let RaisedAlert {
            id,
            at,
            kind,
            cluster,
            message,
        } = alert;
        let body =
            json!({"id": id, "at": at.to_string(), "kind": kind, "cluster": cluster, "message": message}).to_string();
        let signature = BASE64_STANDARD.encode(hmac::sign(
            &self.key,
            format!("{id}.{now}.{body}").as_bytes(),
        ));
        let request = self
            .client
            .post(self.url.clone())
            .header("content-type", "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{signature}"))
            .body(body);
        // The URL may itself be a secret.
        let status = request
            .send()
            .await
            .map_err(reqwest::Error::without_url)?
            .status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}
