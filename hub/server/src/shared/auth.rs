//! Finds out which user, gateway or hub a token belongs to. Each answer comes from the database.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use postern_model::{ClusterRecord, GatewayId, Principal, Roles, Timestamp};
use postern_os::hash::sha256_hex;
use postern_proto::token::Kind;
use postern_store::{ConsoleToken, ReadTx, Store};

use crate::base::error::{Error, Result};
use crate::base::keys::{AccessHolder, ClusterApi, Keys, Purpose};
use crate::shared::credentials::holder_of;
use crate::shared::oidc::Issuers;

pub struct Auth {
    pub store: Store,
    pub keys: Arc<Keys>,
    pub issuers: Arc<Issuers>,
    /// When each user last called, for as long as that is not written. So a call that only reads writes nothing.
    pub last_uses: Mutex<HashMap<String, Timestamp>>,
}

/// A caller whose connection must not outlast its right to call.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    User { credential: String, roles: Roles },
    Hub { lease: String },
}

impl Auth {
    pub async fn user(&self, token: &str) -> Result<Principal> {
        self.with_credential(&sha256_hex(token)).await
    }

    /// Also for work that goes on in a user's name, at this hub or another, after their token was checked.
    pub async fn with_credential(&self, credential: &str) -> Result<Principal> {
        let mut tx = self.store.read().await?;
        let unknown =
            "the hub does not know this user's token: it was revoked, or its session has ended";
        self.admit(&mut tx, Some(credential.into()), unknown).await
    }

    /// The user who is signed in to the console with this cookie.
    pub async fn console_user(&self, cookie: &str) -> Result<Principal> {
        let mut tx = self.store.read().await?;
        let credential = tx
            .credential_of_sign_in(ConsoleToken::Cookie, &sha256_hex(cookie))
            .await?;
        self.admit(
            &mut tx,
            credential,
            "you are not signed in; run `postern console`",
        )
        .await
    }

    /// The holder of a kubeconfig or a talosconfig, and the cluster that it is for.
    pub async fn cluster_user(
        &self,
        token: &str,
        api: ClusterApi,
    ) -> Result<(Principal, Arc<ClusterRecord>)> {
        let unknown = "the hub knows no user by this token; `postern connect` has a current one";
        let (cluster, holder) =
            Keys::holder_of(token).ok_or(Error::Unauthenticated(unknown.into()))?;
        let mut tx = self.store.read().await?;
        let credential = match holder {
            AccessHolder::User(name) => tx.user(&name).await?.map(|user| user.token_hash),
            AccessHolder::Session(hash) => Some(hash),
        };
        let credential =
            credential.filter(|it| self.keys.is_access_token_of(token, api, &cluster, it));
        let user = self.admit(&mut tx, credential, unknown).await?;
        Ok((user, tx.cluster(&cluster).await?))
    }

    pub async fn write_last_uses(&self) -> Result<()> {
        if self.last_uses.lock().is_empty() {
            return Ok(());
        }
        let mut tx = self.store.write().await?;
        let uses = std::mem::take(&mut *self.last_uses.lock());
        for (name, at) in uses {
            tx.note_use(&name, at).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn admit(
        &self,
        tx: &mut ReadTx,
        credential: Option<String>,
        if_unknown: &str,
    ) -> Result<Principal> {
        let unknown = || Error::Unauthenticated(if_unknown.into());
        let user = self
            .look_up(tx, &credential.ok_or_else(unknown)?)
            .await?
            .ok_or_else(unknown)?;
        self.last_uses.lock().insert(user.name.clone(), tx.now());
        Ok(user)
    }

    /// A session counts for nothing once the hub no longer trusts its issuer.
    async fn look_up(&self, tx: &mut ReadTx, credential: &str) -> Result<Option<Principal>> {
        let Some((user, principal)) = holder_of(tx, credential).await? else {
            return Ok(None);
        };
        let is_trusted = user
            .identity()
            .is_none_or(|it| self.issuers.urls().any(|url| url == it.issuer));
        Ok(is_trusted.then_some(principal))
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
            Caller::User { credential, roles } => self
                .look_up(&mut tx, credential)
                .await?
                .is_some_and(|user| user.roles.covers(roles)),
            Caller::Hub { lease } => tx
                .hubs()
                .await?
                .iter()
                .any(|hub| hub.lease.as_ref() == Some(lease)),
        })
    }
}

impl Caller {
    pub fn user(user: &Principal) -> Self {
        Self::User {
            credential: user.credential.clone(),
            roles: user.roles.clone(),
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
