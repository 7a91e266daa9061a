//! One-time links, and the sign-ins that they make. Any hub takes them, until the last hub stops.

use std::net::IpAddr;

use postern_os::random::random;
use postern_proto::v1::ConsoleLink;

use crate::Core;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::{Actor, Pass, Tx, UserRecord};

const SECONDS_FOR_A_LINK: i64 = 10 * 60;
const SECONDS_SIGNED_IN: i64 = 12 * 60 * 60;

impl Core {
    pub async fn create_console_link(&self, actor: &Actor) -> Result<ConsoleLink> {
        let mut tx = self.store.write().await?;
        let user = tx.user(&actor.name).await?.ok_or_else(|| Error::Unknown("this user has been revoked".into()))?;
        tx.audit(actor, "console link given", &user.name, "").await?;
        let code = issue(tx, Pass::Link, &user, SECONDS_FOR_A_LINK).await?;
        Ok(ConsoleLink { path: format!("/sign-in?code={code}"), is_direct: self.team_tls.is_some() })
    }

    /// Spends a link's code, and returns a cookie's value.
    pub(super) async fn sign_in(&self, code: &str, from: IpAddr) -> Result<String> {
        let spent = || Error::Unknown("this link has been used, or is too old; `postern console` makes another".into());
        let (mut tx, user) = self.spend(Pass::Link, code).await?.ok_or_else(spent)?;
        tx.audit(&Actor::of(&user, from), "signed in", &user.name, "to the console").await?;
        issue(tx, Pass::Cookie, &user, SECONDS_SIGNED_IN).await
    }

    pub(super) async fn sign_out(&self, cookie: &str) -> Result<()> {
        let Some((tx, _)) = self.spend(Pass::Cookie, cookie).await? else { return Ok(()) };
        tx.commit().await
    }

    pub(super) async fn signed_in(&self, cookie: &str) -> Result<UserRecord> {
        let nobody = || Error::Unknown("you are not signed in; run `postern console`".into());
        self.store.read().await?.user_with_pass(Pass::Cookie, &hash(cookie)).await?.ok_or_else(nobody)
    }

    async fn spend(&self, kind: Pass, secret: &str) -> Result<Option<(Tx, UserRecord)>> {
        let hash = hash(secret);
        // So that a stranger cannot keep the writer busy.
        if self.store.read().await?.user_with_pass(kind, &hash).await?.is_none() {
            return Ok(None);
        }
        let mut tx = self.store.write().await?;
        let user = tx.user_with_pass(kind, &hash).await?;
        tx.delete_pass(&hash).await.map(|()| user.map(|user| (tx, user)))
    }
}

async fn issue(mut tx: Tx, kind: Pass, user: &UserRecord, seconds: i64) -> Result<String> {
    let secret = hex::encode(random());
    tx.add_pass(kind, &hash(&secret), user, seconds).await?;
    tx.commit().await.map(|()| secret)
}
