//! Why a call failed, in words for whoever made it.

use postern_model::{Forbidden, IllegalTransition};
use tonic::Status;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong, whatever state the hub is in.
    #[error("{0}")]
    Invalid(String),
    /// The same for a user's file. The message may quote it, so it is only for that user.
    #[error("{0}")]
    InvalidFile(String),
    /// The request cannot be undone, and the user has not agreed to that.
    #[error("this would {0}; pass --yes to do it")]
    Unconfirmed(String),
    #[error("{0}")]
    NotFound(String),
    /// The request does not fit the present state.
    #[error("{0}")]
    Conflict(String),
    /// The caller has not shown who it is.
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    OverLimit(String),
    #[error("{0}")]
    TryAgain(String),
    /// The hub's own fault. The cause is logged, and not sent.
    #[error(transparent)]
    Internal(#[from] anyhow::Error),
}

impl Error {
    /// What the caller is told. This logs the cause of an internal error.
    pub fn public_message(&self) -> String {
        let Self::Internal(cause) = self else {
            return self.to_string();
        };
        tracing::error!("a call failed: {cause:#}");
        "the hub failed; its log has the cause".into()
    }
}

impl From<postern_store::Error> for Error {
    fn from(error: postern_store::Error) -> Self {
        use postern_store::Error::*;
        match error {
            NoSuchCluster(_) => Self::NotFound(error.to_string()),
            TunnelRangeFull(_) | DiskFull { .. } => Self::OverLimit(error.to_string()),
            DamagedCluster(..) => Self::Conflict(error.to_string()),
            NulInText => Self::Invalid(error.to_string()),
            Unavailable | NotTheLeader => Self::TryAgain(error.to_string()),
            Internal(cause) => Self::Internal(cause),
        }
    }
}

impl From<postern_cloud::Error> for Error {
    fn from(error: postern_cloud::Error) -> Self {
        match error {
            postern_cloud::Error::Refused(reason) => Self::Denied(reason),
            postern_cloud::Error::Unavailable(reason) => Self::TryAgain(reason),
        }
    }
}

impl From<Forbidden> for Error {
    fn from(error: Forbidden) -> Self {
        Self::Denied(error.to_string())
    }
}

impl From<IllegalTransition> for Error {
    fn from(error: IllegalTransition) -> Self {
        Self::Conflict(error.to_string())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Internal(error.into())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Internal(error.into())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.public_message();
        match error {
            Error::Invalid(_) | Error::InvalidFile(_) => Self::invalid_argument(message),
            Error::Unconfirmed(_) => Self::aborted(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::Conflict(_) => Self::failed_precondition(message),
            Error::Unauthenticated(_) => Self::unauthenticated(message),
            Error::Denied(_) => Self::permission_denied(message),
            Error::OverLimit(_) => Self::resource_exhausted(message),
            Error::TryAgain(_) => Self::unavailable(message),
            Error::Internal(_) => Self::internal(message),
        }
    }
}
