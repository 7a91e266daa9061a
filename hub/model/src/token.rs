//! Join tokens.

use std::fmt;

use crate::{ClusterName, Timestamp};

#[derive(Clone, Debug)]
pub struct TokenRecord {
    pub id: String,
    pub hash: String,
    pub purpose: TokenPurpose,
    pub uses: u32,
    pub used: u32,
    pub expires_at: Timestamp,
    pub revoked_at: Option<Timestamp>,
    pub created_by: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TokenPurpose {
    Gateway,
    Node {
        cluster: ClusterName,
        pool: String,
        /// The one named node that the token is for, if it is not for any of the pool's.
        name: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum TokenState {
    Valid,
    Revoked,
    Used,
    Expired,
}

impl TokenRecord {
    pub fn state(&self, now: Timestamp) -> TokenState {
        if self.revoked_at.is_some() {
            TokenState::Revoked
        } else if self.used >= self.uses {
            TokenState::Used
        } else if now >= self.expires_at {
            TokenState::Expired
        } else {
            TokenState::Valid
        }
    }
}

impl TokenPurpose {
    pub fn cluster(&self) -> Option<&ClusterName> {
        match self {
            Self::Gateway => None,
            Self::Node { cluster, .. } => Some(cluster),
        }
    }
}

impl fmt::Display for TokenPurpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gateway => f.write_str("a gateway"),
            Self::Node {
                cluster,
                pool,
                name: None,
            } => write!(f, "{cluster}/{pool}"),
            Self::Node {
                cluster,
                pool,
                name: Some(name),
            } => write!(f, "{cluster}/{pool}/{name}"),
        }
    }
}
