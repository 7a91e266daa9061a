//! The console's one-time links, and the sign-ins that they make. Any hub takes them, until the last hub stops.

use std::net::IpAddr;

use postern_model::{Actor, AuditAction, Permission, UserRecord};
use postern_os::hash::sha256_hex;
use postern_os::random::random;
use postern_store::{SessionToken, Store, WriteTx};

use crate::base::error::{Error, Result};

const SECONDS_FOR_A_LINK: i64 = 10 * 60;
const SECONDS_SIGNED_IN: i64 = 12 * 60 * 60;

pub struct SignIns {
    pub store: Store,
    /// Whether the hub has a certificate of the team's own, so that a browser can go to it directly.
    pub serves_browsers: bool,
}

impl SignIns {
    /// Returns the path of a link that signs a browser in as the caller.
    pub async fn create_link(&self, actor: &Actor) -> Result<String> {
        actor.require(Permission::Read)?;
        let mut tx = self.store.write().await?;
        let revoked = || Error::Unauthenticated("this user has been revoked".into());
        let user = tx.user(actor.name()).await?.ok_or_else(revoked)?;
        tx.audit(actor, AuditAction::ConsoleLinkGiven, &user.name, "");
        Ok(format!(
            "/sign-in?code={}",
            issue(tx, SessionToken::Link, &user, SECONDS_FOR_A_LINK).await?
        ))
    }

    /// Spends a link's code, and returns a cookie's value.
    pub async fn sign_in(&self, code: &str, from: IpAddr) -> Result<String> {
        let spent = || {
            Error::Unauthenticated(
                "this link has been used, or is too old; `postern console` makes another".into(),
            )
        };
        let (mut tx, user) = self
            .spend(SessionToken::Link, code)
            .await?
            .ok_or_else(spent)?;
        tx.audit(
            &Actor::user(&user, from),
            AuditAction::SignedIn,
            &user.name,
            "to the console",
        );
        issue(tx, SessionToken::Cookie, &user, SECONDS_SIGNED_IN).await
    }

    pub async fn sign_out(&self, cookie: &str) -> Result<()> {
        let Some((tx, _)) = self.spend(SessionToken::Cookie, cookie).await? else {
            return Ok(());
        };
        Ok(tx.commit().await?)
    }

    async fn spend(
        &self,
        kind: SessionToken,
        secret: &str,
    ) -> Result<Option<(WriteTx, UserRecord)>> {
        let hash = sha256_hex(secret);
        // This is read first, so that a stranger cannot keep the writer busy.
        if self
            .store
            .read()
            .await?
            .user_with_session(kind, &hash)
            .await?
            .is_none()
        {
            return Ok(None);
        }
        let mut tx = self.store.write().await?;
        let user = tx.user_with_session(kind, &hash).await?;
        tx.delete_session(&hash).await?;
        Ok(user.map(|user| (tx, user)))
    }
}

async fn issue(
    mut tx: WriteTx,
    kind: SessionToken,
    user: &UserRecord,
    seconds: i64,
) -> Result<String> {
    let secret = hex::encode(random());
    tx.add_session(kind, &sha256_hex(&secret), user, seconds)
        .await?;
    tx.commit().await?;
    Ok(secret)
}
