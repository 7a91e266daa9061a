//! The bearer secrets. Each says what it is for, so that one used in the wrong place gets a clear refusal.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use secrecy::SecretString;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Lets a node or a gateway join.
    Join,
    Node,
    Gateway,
    User,
    /// Reaches one API of one cluster through the hub, as a user.
    Access,
}

impl Kind {
    pub fn of(token: &str) -> Option<Self> {
        [
            Self::Join,
            Self::Node,
            Self::Gateway,
            Self::User,
            Self::Access,
        ]
        .into_iter()
        .find(|kind| token.starts_with(kind.prefix()))
    }

    pub fn prefix(self) -> &'static str {
        match self {
            Self::Join => "postern_join_",
            Self::Node => "postern_node_",
            Self::Gateway => "postern_gateway_",
            Self::User => "postern_user_",
            Self::Access => "postern_access_",
        }
    }

    pub fn described(self) -> &'static str {
        match self {
            Self::Join => "a join token",
            Self::Node => "a node's credential",
            Self::Gateway => "a gateway's credential",
            Self::User => "a user's token",
            Self::Access => "the token of a kubeconfig or a talosconfig",
        }
    }
}

pub fn format(kind: Kind, secret: &[u8]) -> SecretString {
    format!("{}{}", kind.prefix(), BASE64_URL_SAFE_NO_PAD.encode(secret)).into()
}

/// The bytes that [`format`] was given.
pub fn secret(kind: Kind, token: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD
        .decode(token.strip_prefix(kind.prefix())?)
        .ok()
}

pub fn generate(kind: Kind) -> SecretString {
    format(kind, &postern_os::random::random())
}
