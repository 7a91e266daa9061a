//! Finds out which user, gateway or hub a token belongs to. Each answer comes from the database.

use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_model::{Actor, ClusterRecord, GatewayId, UserRecord};
use postern_os::hash::sha256_hex;
use postern_proto::token::Kind;
use postern_store::{SessionToken, Store};

use crate::base::error::{Error, Result};
use crate::base::keys::{ClusterApi, Keys, Purpose};

pub struct Auth {
    pub store: Store,
    pub keys: Arc<Keys>,
}

/// A caller whose connection must not outlast its right to call.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    User { token_hash: String },
    Hub { lease: String },
}

impl Auth {
    pub async fn user(&self, token: &str) -> Result<UserRecord> {
        let user = self
            .store
            .read()
            .await?
            .user_with_token(&sha256_hex(token))
            .await?;
        user.ok_or_else(|| Error::Unauthenticated("the hub does not know this user's token".into()))
    }

    /// The user who is signed in to the console with this cookie.
    pub async fn console_user(&self, cookie: &str) -> Result<UserRecord> {
        let user = self
            .store
            .read()
            .await?
            .user_with_session(SessionToken::Cookie, &sha256_hex(cookie))
            .await?;
        user.ok_or_else(|| {
            Error::Unauthenticated("you are not signed in; run `postern console`".into())
        })
    }

    /// The holder of a kubeconfig or a talosconfig, and the cluster that it is for.
    pub async fn cluster_user(
        &self,
        token: &str,
        api: ClusterApi,
    ) -> Result<(UserRecord, Arc<ClusterRecord>)> {
        let unknown = || {
            Error::Unauthenticated(
                "the hub knows no user by this token; `postern connect` has a current one".into(),
            )
        };
        let (cluster, name) = Keys::holder_of(token).ok_or_else(unknown)?;
        let mut tx = self.store.read().await?;
        let user = tx
            .user(&name)
            .await?
            .filter(|user| self.keys.is_access_token_of(token, api, &cluster, user));
        Ok((user.ok_or_else(unknown)?, tx.cluster(&cluster).await?))
    }

    /// For a call that another hub passes on. That hub has checked the user's token.
    pub async fn actor_named(&self, name: &str, address: Option<IpAddr>) -> Result<Actor> {
        if name == Actor::Hub.name() {
            return Ok(Actor::Hub);
        }
        let user = self.store.read().await?.user(name).await?;
        Ok(Actor::user(
            &user.ok_or_else(|| Error::Unauthenticated("this user has been revoked".into()))?,
            address,
        ))
    }

    pub async fn gateway(&self, token: &str) -> Result<GatewayId> {
        let gateway = self
            .store
            .read()
            .await?
            .gateway_with_credential(&sha256_hex(token))
            .await?;
        Ok(gateway
            .ok_or_else(|| Error::Unauthenticated("the hub does not know this gateway".into()))?
            .id)
    }

    pub async fn hub(&self, token: &str) -> Result<Caller> {
        let lease = self
            .keys
            .verify(Purpose::Hub, token)
            .and_then(|lease| String::from_utf8(lease).ok());
        let lease = lease
            .ok_or_else(|| Error::Unauthenticated("a hub's methods need a hub's token".into()))?;
        let caller = Caller::Hub { lease };
        if !self.is_still_valid(&caller).await? {
            return Err(Error::Unauthenticated(
                "the calling hub's lease is over".into(),
            ));
        }
        Ok(caller)
    }

    pub async fn is_still_valid(&self, caller: &Caller) -> Result<bool> {
        let mut tx = self.store.read().await?;
        Ok(match caller {
            Caller::User { token_hash } => tx.user_with_token(token_hash).await?.is_some(),
            Caller::Hub { lease } => tx
                .hubs()
                .await?
                .iter()
                .any(|hub| hub.lease.as_ref() == Some(lease)),
        })
    }
}

impl Caller {
    pub fn user(user: &UserRecord) -> Self {
        Self::User {
            token_hash: user.token_hash.clone(),
        }
    }
}

/// The token in an `Authorization` header. talosctl can send one only as a password.
pub fn token_in(header: &[u8]) -> Option<String> {
    match str::from_utf8(header).ok()?.split_once(' ')? {
        ("Bearer", token) => Some(token.into()),
        ("Basic", pair) => Some(
            str::from_utf8(&BASE64_STANDARD.decode(pair).ok()?)
                .ok()?
                .rsplit_once(':')?
                .1
                .into(),
        ),
        _ => None,
    }
}

/// Says so if a token is of the wrong kind for `whose` methods.
pub fn require_kind(token: &str, wanted: Kind, whose: &str) -> Result<()> {
    match Kind::of(token) {
        Some(kind) if kind == wanted => Ok(()),
        Some(kind) => Err(Error::Denied(format!(
            "{} cannot call {whose} methods",
            kind.described()
        ))),
        None => Err(Error::Unauthenticated(format!(
            "{whose} methods need {}",
            wanted.described()
        ))),
    }
}
