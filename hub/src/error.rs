//! Why a call failed, in words for whoever made it.

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong, whatever state the hub is in.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The request does not fit the present state.
    #[error("{0}")]
    Conflict(String),
    /// The caller has not shown who it is.
    #[error("{0}")]
    Unknown(String),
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
    /// Passes on what another hub answered.
    pub fn of_other_hub(status: Status) -> Self {
        let reason = postern_proto::describe(&status);
        match status.code() {
            Code::InvalidArgument => Self::Invalid(reason),
            Code::NotFound => Self::NotFound(reason),
            Code::FailedPrecondition => Self::Conflict(reason),
            _ => Self::TryAgain(reason),
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(cause: sqlx::Error) -> Self {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_FULL: &str = "53100";
        const NUL_IN_TEXT: &str = "22021";
        /// PostgreSQL's classes for a broken connection, and for a server that stops or starts.
        const AWAY: [&str; 2] = ["080", "57P"];
        let is_away = matches!(cause, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut);
        match cause.as_database_error().and_then(|cause| cause.code()).as_deref() {
            Some(SQLITE_FULL) => Self::OverLimit("the hub's disk is full, so this was not stored".into()),
            Some(POSTGRES_FULL) => Self::OverLimit("the database's disk is full, so this was not stored".into()),
            Some(NUL_IN_TEXT) => Self::Invalid("a name cannot hold a NUL character".into()),
            code if is_away || code.is_some_and(|code| AWAY.iter().any(|class| code.starts_with(class))) => {
                Self::TryAgain("the hub's database does not answer".into())
            }
            _ => Self::Internal(anyhow::anyhow!("the store failed: {cause}")),
        }
    }
}

impl From<postern_aws::Error> for Error {
    fn from(cause: postern_aws::Error) -> Self {
        match cause {
            postern_aws::Error::Refused(reason) => Self::Denied(reason),
            postern_aws::Error::Unavailable(reason) => Self::TryAgain(reason),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(reason) => Self::invalid_argument(reason),
            Error::NotFound(reason) => Self::not_found(reason),
            Error::Conflict(reason) => Self::failed_precondition(reason),
            Error::Unknown(reason) => Self::unauthenticated(reason),
            Error::Denied(reason) => Self::permission_denied(reason),
            Error::OverLimit(reason) => Self::resource_exhausted(reason),
            Error::TryAgain(reason) => Self::unavailable(reason),
            Error::Internal(cause) => {
                tracing::error!("a call failed: {cause:#}");
                Self::internal("the hub failed; its log has the cause")
            }
        }
    }
}
