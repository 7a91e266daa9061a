//! EC2.
//!
//! The agent proves itself with the identity credentials that every instance has. The agent signs a request, and the
//! hub sends it to STS.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::Method;
use postern_proto::enrolment::{BINDING_HEADER, STS_BODY, STS_CONTENT_TYPE};
use postern_proto::v1::{AwsProof, ChallengeReply};
use serde::Deserialize;

use super::metadata::{Metadata, poll};

const CREDENTIALS: &str =
    "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance";

const SPOT_POLL_INTERVAL: Duration = Duration::from_secs(5);

pub struct Identity {
    pub region: String,
    keys: Keys,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    token: String,
}

impl Identity {
    pub async fn fetch(service: Metadata) -> anyhow::Result<Self> {
        // The parser's own message could quote a key.
        let keys = serde_json::from_str(&read(service, CREDENTIALS).await?)
            .ok()
            .context("the instance's credentials are malformed")?;
        Ok(Self {
            region: read(service, "/latest/meta-data/placement/region").await?,
            keys,
        })
    }

    /// Signs `sts:GetCallerIdentity`, and nothing else that a hub might ask for.
    pub fn sign(self, challenge: &ChallengeReply, binding: &str) -> anyhow::Result<AwsProof> {
        let Keys {
            access_key_id,
            secret_access_key,
            token,
        } = self.keys;
        let signer = Credentials::new(
            &access_key_id,
            secret_access_key,
            Some(token.clone()),
            None,
            "instance",
        )
        .into();
        let params = SigningParams::builder()
            .identity(&signer)
            .region(&self.region)
            .name("sts")
            .time(UNIX_EPOCH + Duration::from_secs(u32::try_from(challenge.unix_time)?.into()))
            .settings(SigningSettings::default())
            .build()?;
        let headers = [
            ("content-type", STS_CONTENT_TYPE),
            ("host", &challenge.sts_host),
            (BINDING_HEADER, binding),
        ];
        let url = format!("https://{}/", challenge.sts_host);
        let request = SignableRequest::new(
            "POST",
            url,
            headers.into_iter(),
            SignableBody::Bytes(STS_BODY.as_bytes()),
        )?;
        let (added, signature) = sign(request, &params.into())?.into_parts();
        let date = added
            .headers()
            .find(|(name, _)| *name == "x-amz-date")
            .context("the signer set no date")?
            .1
            .into();
        Ok(AwsProof {
            region: self.region,
            date,
            access_key_id,
            session_token: token,
            signature,
        })
    }
}

/// Returns once EC2 says that it will take this instance away.
pub async fn spot_notice(service: Metadata) {
    let kind = || read(service, "/latest/meta-data/instance-life-cycle");
    if poll(SPOT_POLL_INTERVAL, async || kind().await.ok()).await != "spot" {
        return std::future::pending().await;
    }
    // This path does not exist until EC2 gives notice.
    let notice = || read(service, "/latest/meta-data/spot/instance-action");
    poll(SPOT_POLL_INTERVAL, async || notice().await.ok()).await;
}

async fn read(service: Metadata, path: &str) -> anyhow::Result<String> {
    let life = ("x-aws-ec2-metadata-token-ttl-seconds", "60");
    let token = service
        .ask(Method::PUT, "/latest/api/token", life, "")
        .await?;
    service
        .ask(Method::GET, path, ("x-aws-ec2-metadata-token", &token), "")
        .await
}
