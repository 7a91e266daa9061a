//! A pull-only OCI mirror. It knows nothing of nodes or clusters: a [`Gatekeeper`] judges each pull and records it.
//!
//! Of all that a client sends, a registry hears only a checked repository, and a tag or a digest.

mod blobs;
mod cache;
mod manifests;
mod request;
mod server;
mod upstream;

use std::net::Ipv4Addr;
use std::sync::Arc;

use async_trait::async_trait;
use http::StatusCode;
use postern_policy::Reason;
pub use request::{BadRequest, Digest, Object, Pull, Request, byte_range};
use secrecy::SecretString;
pub use server::Mirror;

/// Stands for one client.
pub trait Gatekeeper: Send + Sync + 'static {
    fn admit(&self, pull: &Pull) -> Admission;

    /// Hears of a request that is no pull.
    fn note_refusal(&self, why: &BadRequest);
}

pub enum Admission {
    Serve(Arc<dyn Permit>),
    /// The client may reach the registry itself, and is sent there with its own login.
    Redirect,
    /// With the words for the client.
    Refuse(String),
}

/// What one request may do, and where it is recorded.
#[async_trait]
pub trait Permit: Send + Sync {
    /// Nothing that was fetched for one tenant is served to another.
    fn tenant(&self) -> &str;

    /// `USER:PASSWORD` for the registry.
    fn login(&self) -> Option<&SecretString>;

    /// The addresses of `host` that the mirror may connect to.
    async fn addresses(&self, host: &str, port: u16) -> Result<Vec<Ipv4Addr>, Error>;

    /// `digests` are the manifest's own, and those of the manifests that it lists.
    fn note_manifest(&self, digests: Vec<Digest>);

    fn note_sent(&self, bytes: u64);

    fn note_failure(&self, error: &Error);
}

/// Why an admitted pull failed. None quotes a registry, whose words could be anything.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the registry does not have it")]
    NotFound,
    #[error(
        "the registry refuses the mirror; the repository may not exist, or may need a `login` in `egress.images`"
    )]
    Unauthorized,
    #[error("the registry limits the mirror's rate")]
    RateLimited,
    #[error("the registry leads to {0}, and {1}")]
    Forbidden(Ipv4Addr, Reason),
    #[error("what the registry sent does not match its digest")]
    Corrupt,
    #[error("the registry cannot be used: {0}")]
    Unavailable(String),
}

impl Error {
    /// A word for the flow log that programs can rely on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotFound => "not-found",
            Self::Unauthorized => "unauthorized",
            Self::RateLimited => "rate-limited",
            Self::Forbidden(_, reason) => reason.code(),
            Self::Corrupt => "corrupt",
            Self::Unavailable(_) => "registry-failed",
        }
    }

    fn status(&self) -> StatusCode {
        match self {
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Unauthorized | Self::Forbidden(..) => StatusCode::FORBIDDEN,
            Self::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Self::Corrupt => StatusCode::BAD_GATEWAY,
            // containerd tries again after a 503, and not after a 502.
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// Whether the registry has said nothing of the image itself.
    fn is_outage(&self) -> bool {
        matches!(self, Self::RateLimited | Self::Unavailable(_))
    }
}

fn unavailable(cause: impl ToString) -> Error {
    Error::Unavailable(cause.to_string())
}
