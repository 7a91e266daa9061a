//! OpenID Connect, as a relying party: the issuers that the hub trusts, and its client at one of them.

mod client;
mod issuer;

use std::path::PathBuf;

pub use client::{Authorization, Grant, SsoClient, Tokens};
pub use issuer::{Issuer, secure_url};
use postern_os::text::sanitize;

#[derive(Clone, Debug, Default)]
pub struct LoginSettings {
    pub sso: Option<SsoSettings>,
    /// The issuers whose ID tokens CI jobs may trade for a session.
    pub ci_issuers: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct SsoSettings {
    pub issuer: String,
    pub client_id: String,
    /// Unset for a public client.
    pub client_secret_file: Option<PathBuf>,
    pub groups_claim: String,
}

pub struct Issuers {
    pub sso: Option<SsoClient>,
    pub ci: Vec<Issuer>,
}

#[derive(Debug, thiserror::Error)]
pub enum OidcError {
    /// The issuer, or its token, says no. To ask again cannot help.
    #[error("{0}")]
    Refused(String),
    #[error("cannot use the OpenID provider: {0}")]
    Unavailable(String),
}

impl Issuers {
    /// No issuer is called yet, so the hub starts while one is down.
    pub fn new(settings: &LoginSettings) -> anyhow::Result<Self> {
        let ci = settings.ci_issuers.iter().map(|url| Issuer::new(url));
        Ok(Self {
            sso: settings.sso.as_ref().map(SsoClient::new).transpose()?,
            ci: ci.collect::<anyhow::Result<_>>()?,
        })
    }

    pub fn sso_url(&self) -> Option<&str> {
        self.sso.as_ref().map(|client| client.issuer.url.as_str())
    }

    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.sso_url()
            .into_iter()
            .chain(self.ci.iter().map(|issuer| issuer.url.as_str()))
    }
}

impl OidcError {
    fn refused(why: impl ToString) -> Self {
        Self::Refused(sanitize(&why.to_string()).unwrap_or_default())
    }

    fn unavailable(cause: impl Into<anyhow::Error>) -> Self {
        Self::Unavailable(sanitize(&format!("{:#}", cause.into())).unwrap_or_default())
    }
}

impl From<OidcError> for crate::base::error::Error {
    fn from(error: OidcError) -> Self {
        match error {
            OidcError::Refused(why) => Self::Unauthenticated(why),
            OidcError::Unavailable(_) => Self::TryAgain(error.to_string()),
        }
    }
}
