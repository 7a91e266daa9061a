//! Why the store could not do something.

use ipnet::Ipv4Net;
use postern_model::ClusterName;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no cluster {:?}; `postern clusters list` shows them", .0.as_str())]
    NoSuchCluster(ClusterName),
    #[error("the stored record of cluster {0} is damaged ({1}); restore the hub from a backup")]
    DamagedCluster(ClusterName, String),
    #[error("the tunnel range {0} is full; forget the nodes that are gone")]
    TunnelRangeFull(Ipv4Net),
    #[error("{whose} disk is full, so this was not stored")]
    DiskFull { whose: &'static str },
    #[error("a name cannot hold a NUL character")]
    NulInText,
    #[error("the hub's database does not answer")]
    Unavailable,
    #[error("this hub has lost the lease")]
    NotTheLeader,
    #[error(transparent)]
    Internal(#[from] anyhow::Error),
}

impl From<sqlx::Error> for Error {
    fn from(cause: sqlx::Error) -> Self {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_FULL: &str = "53100";
        const NUL_IN_TEXT: &str = "22021";
        /// PostgreSQL's classes for a broken connection, and for a server that stops or starts.
        const AWAY: [&str; 2] = ["080", "57P"];
        if matches!(cause, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) {
            return Self::Unavailable;
        }
        match cause
            .as_database_error()
            .and_then(|cause| cause.code())
            .as_deref()
        {
            Some(SQLITE_FULL) => Self::DiskFull { whose: "the hub's" },
            Some(POSTGRES_FULL) => Self::DiskFull {
                whose: "the database's",
            },
            Some(NUL_IN_TEXT) => Self::NulInText,
            Some(code) if AWAY.iter().any(|class| code.starts_with(class)) => Self::Unavailable,
            _ => Self::Internal(anyhow::anyhow!("the store failed: {cause}")),
        }
    }
}
