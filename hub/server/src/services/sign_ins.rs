//! The console's one-time links, and the sign-ins that they make. Any hub takes them, until the last hub stops.

use std::net::IpAddr;

use postern_model::{Actor, AuditAction, Permission, Principal};
use postern_os::hash::sha256_hex;
use postern_os::random::random;
use postern_store::{ConsoleToken, Store, WriteTx};

use crate::base::error::{Error, Result};
use crate::shared::credentials::{confirm, holder_of};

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
        actor.require_somewhere(Permission::Read)?;
        let mut tx = self.store.write().await?;
        let user = confirm(&mut tx, actor).await?;
        tx.audit(actor, AuditAction::ConsoleLinkGiven, &user.name, "");
        Ok(format!(
            "/sign-in?code={}",
            issue(tx, ConsoleToken::Link, user, SECONDS_FOR_A_LINK).await?
        ))
    }

    /// Spends a link's code, and returns a cookie's value.
    pub async fn sign_in(&self, code: &str, from: IpAddr) -> Result<String> {
        let spent = || {
            Error::Unauthenticated(
                "this link has been used, or is too old; `postern console` makes another".into(),
            )
        };
        let (mut tx, credential) = self
            .spend(ConsoleToken::Link, code)
            .await?
            .ok_or_else(spent)?;
        let (_, user) = holder_of(&mut tx, &credential).await?.ok_or_else(spent)?;
        tx.audit(
            &Actor::user(user.clone(), from),
            AuditAction::SignedIn,
            &user.name,
            "to the console",
        );
        issue(tx, ConsoleToken::Cookie, &user, SECONDS_SIGNED_IN).await
    }

    pub async fn sign_out(&self, cookie: &str) -> Result<()> {
        let Some((mut tx, _)) = self.spend(ConsoleToken::Cookie, cookie).await? else {
            return Ok(());
        };
        // After single sign-on, the cookie is also the secret of a session.
        tx.delete_session(&sha256_hex(cookie)).await?;
        Ok(tx.commit().await?)
    }

    async fn spend(&self, kind: ConsoleToken, secret: &str) -> Result<Option<(WriteTx, String)>> {
        let hash = sha256_hex(secret);
        // This is read first, so that a stranger cannot keep the writer busy.
        if self
            .store
            .read()
            .await?
            .credential_of_sign_in(kind, &hash)
            .await?
            .is_none()
        {
            return Ok(None);
        }
        let mut tx = self.store.write().await?;
        let credential = tx.credential_of_sign_in(kind, &hash).await?;
        tx.delete_sign_in(&hash).await?;
        Ok(credential.map(|credential| (tx, credential)))
    }
}

async fn issue(
    mut tx: WriteTx,
    kind: ConsoleToken,
    user: &Principal,
    seconds: i64,
) -> Result<String> {
    let secret = hex::encode(random());
    tx.add_sign_in(kind, &sha256_hex(&secret), &user.credential, seconds)
        .await?;
    tx.commit().await?;
    Ok(secret)
}
