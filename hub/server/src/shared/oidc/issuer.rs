//! One issuer: its discovery document, its keys, and the checks of its ID tokens.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use reqwest::{Client, RequestBuilder, StatusCode, Url, redirect};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::OidcError;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: usize = 1 << 20;
/// A key that the issuer has withdrawn is trusted for no longer.
const DOCUMENTS_KEPT: Duration = Duration::from_secs(5 * 60);
/// Anyone can send a token with an unknown key, and must not make the hub flood the issuer.
const BETWEEN_FETCHES: Duration = Duration::from_secs(2);

pub type Claims = Map<String, Value>;

pub struct Issuer {
    pub url: String,
    pub(super) http: Client,
    last_fetch: Mutex<Option<Fetch>>,
}

struct Fetch {
    began: Instant,
    ended: Instant,
    outcome: Result<Arc<Documents>, String>,
}

pub(super) struct Documents {
    pub discovery: Discovery,
    keys: Vec<Jwk>,
}

/// An issuer for CI has none of the endpoints.
#[derive(Deserialize)]
pub(super) struct Discovery {
    issuer: String,
    jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
    pub userinfo_endpoint: Option<String>,
    pub device_authorization_endpoint: Option<String>,
    #[serde(default)]
    pub scopes_supported: Vec<String>,
    #[serde(default)]
    pub token_endpoint_auth_methods_supported: Vec<String>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

impl Issuer {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        secure_url(url)?;
        let _ = postern_proto::crypto().as_ref().clone().install_default();
        let http = Client::builder()
            .redirect(redirect::Policy::none())
            .timeout(CALL_TIMEOUT);
        Ok(Self {
            url: url.into(),
            http: http.build()?,
            last_fetch: Mutex::default(),
        })
    }

    /// The issuer that a token claims to be from. It only says whose keys to check the token with.
    pub fn named_in(token: &str) -> Option<String> {
        let claims: Claims = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        Some(claims.get("iss")?.as_str()?.into())
    }

    /// The claims of an ID token that this issuer has signed for `audience`, and that has not expired.
    pub async fn verify(&self, token: &str, audience: &str) -> Result<Claims, OidcError> {
        let refused = |why: &str| OidcError::refused(format_args!("the ID token {why}"));
        let header = jsonwebtoken::decode_header(token).ok();
        let header = header
            .filter(|header| header.alg.family() != AlgorithmFamily::Hmac)
            .ok_or_else(|| refused("is not a JWT with a public-key signature"))?;
        let asked = Instant::now();
        let mut key = self.documents().await?.key(header.kid.as_deref());
        if key.is_none() {
            key = self
                .fetch_unless(|last| last.began >= asked)
                .await?
                .key(header.kid.as_deref());
        }
        let key =
            key.ok_or_else(|| refused("is signed with a key that its issuer does not publish"))?;

        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["aud", "exp", "iss", "sub"]);
        validation.set_issuer(&[&self.url]);
        validation.set_audience(&[audience]);
        validation.validate_nbf = true;
        let decoded = jsonwebtoken::decode::<Claims>(token, &key, &validation);
        decoded
            .map(|token| token.claims)
            .map_err(|cause| match cause.kind() {
                ErrorKind::InvalidIssuer => {
                    refused(&format!("is not from the issuer {}", self.url))
                }
                ErrorKind::InvalidAudience => {
                    refused(&format!("is not for the audience {audience}"))
                }
                ErrorKind::ExpiredSignature => refused("has expired"),
                ErrorKind::ImmatureSignature => refused("is not valid yet"),
                ErrorKind::MissingRequiredClaim(claim) => refused(&format!("has no `{claim}`")),
                _ => refused("has a wrong signature, or is damaged"),
            })
    }

    pub(super) async fn documents(&self) -> Result<Arc<Documents>, OidcError> {
        self.fetch_unless(|last| {
            let kept = if last.outcome.is_ok() {
                DOCUMENTS_KEPT
            } else {
                BETWEEN_FETCHES
            };
            last.ended.elapsed() < kept
        })
        .await
    }

    /// Callers who wait together share one fetch.
    async fn fetch_unless(
        &self,
        will_do: impl Fn(&Fetch) -> bool,
    ) -> Result<Arc<Documents>, OidcError> {
        let mut last_fetch = self.last_fetch.lock().await;
        let fetch = match &mut *last_fetch {
            Some(last) if will_do(last) => last,
            place => {
                if let Some(last) = place {
                    sleep(BETWEEN_FETCHES.saturating_sub(last.ended.elapsed())).await;
                }
                let began = Instant::now();
                let outcome = self
                    .fetch()
                    .await
                    .map(Arc::new)
                    .map_err(|cause| format!("{cause:#}"));
                place.insert(Fetch {
                    began,
                    ended: Instant::now(),
                    outcome,
                })
            }
        };
        fetch
            .outcome
            .clone()
            .map_err(|why| OidcError::unavailable(anyhow!(why)))
    }

    async fn fetch(&self) -> anyhow::Result<Documents> {
        let url = format!(
            "{}/.well-known/openid-configuration",
            self.url.trim_end_matches('/')
        );
        let discovery: Discovery = self.get(&url).await?;
        ensure!(
            discovery.issuer == self.url,
            "it calls itself {}, and the hub was given {}",
            discovery.issuer,
            self.url
        );
        let KeySet { keys } = self.get(&discovery.jwks_uri).await?;
        // A key of an unknown kind must not hide the others.
        let keys = keys
            .into_iter()
            .filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        let keys = keys.filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption));
        Ok(Documents {
            discovery,
            keys: keys.collect(),
        })
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> anyhow::Result<T> {
        let (status, body) = send(self.http.get(secure_url(url)?)).await?;
        ensure!(status.is_success(), "{url} answered {status}");
        serde_json::from_slice(&body).with_context(|| format!("cannot read {url}"))
    }
}

impl Documents {
    /// A token may leave the key's id out only if there is one key.
    fn key(&self, id: Option<&str>) -> Option<DecodingKey> {
        let key = match (id, &self.keys[..]) {
            (None, [only]) => only,
            (id, all) => all
                .iter()
                .find(|key| id.is_some() && key.common.key_id.as_deref() == id)?,
        };
        DecodingKey::from_jwk(key).ok()
    }
}

/// Keys and tokens travel only over TLS, or on loopback.
pub fn secure_url(text: &str) -> anyhow::Result<Url> {
    let is_secure = |url: &Url| {
        let address = url.host_str().and_then(|host| host.parse::<IpAddr>().ok());
        url.scheme() == "https"
            || (url.scheme() == "http" && address.is_some_and(|it| it.is_loopback()))
    };
    Url::parse(text)
        .ok()
        .filter(is_secure)
        .with_context(|| format!("{text:?} is not an https URL"))
}

pub(super) async fn send(request: RequestBuilder) -> anyhow::Result<(StatusCode, Vec<u8>)> {
    let mut response = request.header("accept", "application/json").send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(
            body.len() <= ANSWER_LIMIT,
            "its answer is over the limit of 1 MiB"
        );
    }
    Ok((response.status(), body))
}
