//! What the instance metadata says: which EC2 instance this is, and whether it is about to be taken away.
//!
//! The agent proves itself with the identity credentials that every instance has. The agent signs a request, and the
//! hub sends it to STS.

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use http::{Method, Request};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use postern_proto::enrolment::{BINDING_HEADER, STS_BODY, STS_CONTENT_TYPE};
use postern_proto::v1::{AwsProof, ChallengeReply};
use serde::Deserialize;
use tokio::net::TcpStream;

const CREDENTIALS: &str =
    "/latest/meta-data/identity-credentials/ec2/security-credentials/ec2-instance";
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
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
    pub async fn fetch(service: SocketAddr) -> anyhow::Result<Self> {
        let fetch = async {
            let get = |path| read(service, path);
            // The parser's own message could quote a key.
            let keys = serde_json::from_str(&get(CREDENTIALS).await?)
                .ok()
                .context("its credentials are malformed")?;
            anyhow::Ok(Self {
                region: get("/latest/meta-data/placement/region").await?,
                keys,
            })
        };
        let outcome = tokio::time::timeout(METADATA_TIMEOUT, fetch)
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer; is this EC2?")));
        outcome.with_context(|| format!("cannot read the instance metadata at {service}"))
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
pub async fn spot_notice(service: SocketAddr) {
    let read = async |path| {
        tokio::time::timeout(METADATA_TIMEOUT, read(service, path))
            .await
            .ok()
            .and_then(Result::ok)
    };
    let mut is_spot = None;
    while is_spot != Some(false) {
        match is_spot {
            None => {
                is_spot = read("/latest/meta-data/instance-life-cycle")
                    .await
                    .map(|kind| kind == "spot")
            }
            // This path does not exist until EC2 gives notice.
            _ if read("/latest/meta-data/spot/instance-action")
                .await
                .is_some() =>
            {
                return;
            }
            _ => {}
        }
        tokio::time::sleep(SPOT_POLL_INTERVAL).await;
    }
    std::future::pending().await
}

async fn read(service: SocketAddr, path: &str) -> anyhow::Result<String> {
    let token = ask(
        service,
        Method::PUT,
        "/latest/api/token",
        ("x-aws-ec2-metadata-token-ttl-seconds", "60"),
    )
    .await?;
    ask(
        service,
        Method::GET,
        path,
        ("x-aws-ec2-metadata-token", &token),
    )
    .await
}

async fn ask(
    service: SocketAddr,
    method: Method,
    path: &str,
    header: (&str, &str),
) -> anyhow::Result<String> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(service).await?))
            .await?;
    tokio::spawn(connection);
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("host", service.to_string())
        .header("content-length", "0");
    let reply = sender
        .send_request(
            request
                .header(header.0, header.1)
                .body(Empty::<Bytes>::new())?,
        )
        .await?;
    ensure!(
        reply.status().is_success(),
        "{path} answers {}",
        reply.status()
    );
    let body = Limited::new(reply.into_body(), 64 << 10)
        .collect()
        .await
        .map_err(|cause| anyhow!(cause))?;
    Ok(String::from_utf8_lossy(&body.to_bytes()).trim().into())
}
