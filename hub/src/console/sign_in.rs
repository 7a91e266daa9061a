//! One-time links, and the sign-ins that they make. Both live in memory, so a restart ends them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;

use postern_proto::enrolment::random;
use postern_proto::text::now;
use postern_proto::v1::ConsoleLink;

use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::{Actor, UserRecord};
use crate::{Core, lock};

const SECONDS_FOR_A_LINK: i64 = 10 * 60;
const SECONDS_SIGNED_IN: i64 = 12 * 60 * 60;
/// Of each kind, for one user. The oldest makes way.
const MOST_AT_ONCE: usize = 32;

#[derive(Default)]
pub struct SignIns {
    links: Secrets,
    cookies: Secrets,
}

/// By its hash, the hash of its user's token and when it ends. So none outlives its user.
#[derive(Default)]
struct Secrets(Mutex<HashMap<String, (String, i64)>>);

impl Secrets {
    fn issue(&self, user: &UserRecord, seconds: i64) -> String {
        let (secret, mut all) = (hex::encode(random()), lock(&self.0));
        all.retain(|_, (_, end)| now() < *end);
        let own = all.iter().filter(|(_, (owner, _))| *owner == user.hash);
        let oldest = own.clone().min_by_key(|(_, (_, end))| *end).map(|(key, _)| key.clone());
        if let Some(oldest) = oldest.filter(|_| own.count() >= MOST_AT_ONCE) {
            all.remove(&oldest);
        }
        all.insert(hash(&secret), (user.hash.clone(), now() + seconds));
        secret
    }

    fn owner(&self, secret: &str) -> Option<String> {
        lock(&self.0).get(&hash(secret)).filter(|(_, end)| now() < *end).map(|(owner, _)| owner.clone())
    }

    fn take(&self, secret: &str) -> Option<String> {
        lock(&self.0).remove(&hash(secret)).filter(|(_, end)| now() < *end).map(|(owner, _)| owner)
    }
}

impl Core {
    pub async fn create_console_link(&self, actor: &Actor) -> Result<ConsoleLink> {
        let mut tx = self.store.write().await?;
        let user = tx.user(&actor.name).await?.ok_or_else(|| Error::Unknown("this user has been revoked".into()))?;
        tx.audit(actor, "console link given", &user.name, "").await?;
        tx.commit().await?;
        let code = self.sign_ins.links.issue(&user, SECONDS_FOR_A_LINK);
        Ok(ConsoleLink { path: format!("/sign-in?code={code}"), is_direct: self.team_tls.is_some() })
    }

    /// Spends a link's code, and returns a cookie's value.
    pub(super) async fn sign_in(&self, code: &str, from: IpAddr) -> Result<String> {
        let spent = || Error::Unknown("this link has been used, or is too old; `postern console` makes another".into());
        let owner = self.sign_ins.links.take(code).ok_or_else(spent)?;
        let mut tx = self.store.write().await?;
        let user = tx.user_with(&owner).await?.ok_or_else(spent)?;
        tx.audit(&Actor::of(&user, from), "signed in", &user.name, "to the console").await?;
        tx.commit().await.map(|()| self.sign_ins.cookies.issue(&user, SECONDS_SIGNED_IN))
    }

    pub(super) fn sign_out(&self, cookie: &str) {
        self.sign_ins.cookies.take(cookie);
    }

    pub(super) async fn signed_in(&self, cookie: &str) -> Result<UserRecord> {
        let nobody = || Error::Unknown("you are not signed in; run `postern console`".into());
        let owner = self.sign_ins.cookies.owner(cookie).ok_or_else(nobody)?;
        self.store.read().await?.user_with(&owner).await?.ok_or_else(nobody)
    }
}
