//! Calls that carry a bearer token, which is renewed before it expires.

use std::process::Stdio;
use std::time::Duration;

use postern_cloud::{Error, Result, async_trait};
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Cache, Call, CallError, Http, Patience, Reply};

/// A metadata service hands out the same token until about this long before it expires.
const RENEWED_BEFORE: Duration = Duration::from_secs(3 * 60);

#[derive(Clone)]
pub struct Token {
    pub secret: SecretString,
    pub life: Duration,
}

#[async_trait]
pub trait TokenSource: Send + Sync {
    async fn fetch(&self, http: &Http) -> Result<Token>;
}

pub struct Client {
    pub http: Http,
    source: Box<dyn TokenSource>,
    token: Cache<(), Token>,
}

impl Token {
    /// Reads an OAuth 2 token response. Azure's metadata service gives `expires_in` as text.
    pub fn from_oauth(reply: &Value) -> Result<Self> {
        let seconds = reply["expires_in"]
            .as_u64()
            .or_else(|| reply["expires_in"].as_str()?.parse().ok());
        Self::new(&reply["access_token"], seconds.unwrap_or_default())
    }

    pub fn new(secret: &Value, seconds: u64) -> Result<Self> {
        let secret = secret
            .as_str()
            .ok_or(Error::Unavailable("the reply holds no token".into()))?;
        Ok(Self {
            secret: secret.into(),
            life: Duration::from_secs(seconds),
        })
    }
}

/// A token that is not renewed.
#[async_trait]
impl TokenSource for Token {
    async fn fetch(&self, _: &Http) -> Result<Token> {
        Ok(self.clone())
    }
}

impl Client {
    pub fn new(source: impl TokenSource + 'static, patience: Patience) -> Self {
        Self {
            http: Http::new(patience),
            source: Box::new(source),
            token: Cache::default(),
        }
    }

    pub async fn token(&self) -> Result<SecretString> {
        let life = |token: &Token| token.life.saturating_sub(RENEWED_BEFORE);
        Ok(self
            .token
            .get((), life, self.source.fetch(&self.http))
            .await?
            .secret)
    }

    pub async fn send(&self, call: Call) -> std::result::Result<Reply, CallError> {
        let token = self
            .token()
            .await
            .map_err(|cause| CallError::new(&call.what, cause.to_string()))?;
        self.http.send(&call, Some(&token)).await
    }

    /// `None` if the cloud says that there is no such thing.
    pub async fn send_if_found(&self, call: Call) -> Result<Option<Reply>> {
        match self.send(call).await {
            Err(CallError {
                status: Some(404), ..
            }) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    pub async fn json<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        Ok(self.send(call).await?.json().await?)
    }

    /// `None` if the cloud says that there is no such thing.
    pub async fn find<T: DeserializeOwned>(&self, call: Call) -> Result<Option<T>> {
        match self.send_if_found(call).await? {
            Some(reply) => Ok(Some(reply.json().await?)),
            None => Ok(None),
        }
    }
}

/// Runs a cloud's own CLI, which holds a person's login, and reads the JSON that it prints.
pub async fn ask_program(program: &str, arguments: &[&str]) -> Result<Value> {
    let failed = |why: &dyn std::fmt::Display| {
        Error::Unavailable(format!("cannot get a token from `{program}`: {why}"))
    };
    let mut command = tokio::process::Command::new(program);
    let output = command
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .await
        .map_err(|cause| failed(&cause))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(failed(&postern_os::text::printable(complaint.trim())));
    }
    serde_json::from_slice(&output.stdout).map_err(|_| failed(&"it printed no JSON"))
}
