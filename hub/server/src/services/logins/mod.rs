//! Signs people in through the provider of single sign-on, and CI jobs by their own ID tokens.
//!
//! The hub stores nothing until a sign-in has succeeded. The caller carries the attempt, sealed, so any hub can end it.

mod renewal;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use postern_model::{
    Actor, AuditAction, Identity, Principal, SessionRecord, Timestamp, UserKind, UserRecord,
};
use postern_os::clock::Clock;
use postern_os::hash::sha256_hex;
use postern_os::random::random;
use postern_os::text::{printable, sanitize};
use postern_proto::Pin;
use postern_proto::token::{self, Kind};
use postern_store::{ConsoleToken, Store, WriteTx};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::shared::departed_users::remove_user;
use crate::shared::oidc::{Authorization, Grant, Issuer, Issuers, SsoClient, Tokens};
use crate::shared::rate_limit::RateLimit;

const SECONDS_FOR_AN_ATTEMPT: i64 = 10 * 60;
const SECONDS_FOR_A_PERSON: i64 = 12 * 60 * 60;
const SECONDS_FOR_A_JOB: i64 = 60 * 60;
/// How long a session works with no word from the provider. Streams end within the rest of a quarter of an hour.
const LONGEST_LEASE_SECONDS: i64 = 14 * 60;
const SHORTEST_LEASE_SECONDS: i64 = 30;
const LONGEST_NAME: usize = 255;

pub struct Logins {
    pub store: Store,
    pub issuers: Arc<Issuers>,
    /// The audience of CI jobs' tokens, so that a token for one hub is good at no other.
    pub pin: Pin,
    pub clock: Arc<dyn Clock>,
    pub attempts: RateLimit,
}

/// Where a person must go to sign in.
pub struct Challenge {
    pub url: String,
    /// For the device flow: what to type there, and the seconds between two polls.
    pub device: Option<(String, u32)>,
    /// Ends the sign-in. It must stay with whoever began that.
    pub attempt: String,
}

pub struct NewSession {
    pub user: Principal,
    pub secret: SecretString,
}

pub enum Progress {
    Done(Box<NewSession>),
    Pending { slow_down: bool },
}

/// Who holds a session's secret.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
pub enum Client {
    #[strum(to_string = "the CLI")]
    Cli,
    #[strum(to_string = "the console")]
    Console,
}

#[derive(Serialize, Deserialize)]
struct Attempt {
    ends_at: Timestamp,
    client: Client,
    flow: Flow,
}

#[derive(Serialize, Deserialize)]
enum Flow {
    Code(Authorization),
    Device(String),
}

impl Logins {
    pub fn offers_sso(&self) -> bool {
        self.issuers.sso.is_some()
    }

    /// With no `redirect_uri`, it begins the device flow.
    pub async fn begin(
        &self,
        client: Client,
        redirect_uri: Option<&str>,
        from: IpAddr,
    ) -> Result<Challenge> {
        self.attempts.count(from, Instant::now())?;
        let (url, device, flow) = if let Some(redirect_uri) = redirect_uri {
            let (url, authorization) = self.sso()?.authorize(redirect_uri).await?;
            (url.into(), None, Flow::Code(authorization))
        } else {
            let grant = self.sso()?.authorize_device().await?;
            let device = (grant.user_code, grant.interval.unwrap_or(5));
            (
                grant.verification_uri,
                Some(device),
                Flow::Device(grant.device_code),
            )
        };
        let attempt = Attempt {
            ends_at: self.clock.now() + SECONDS_FOR_AN_ATTEMPT,
            client,
            flow,
        };
        let attempt = self
            .store
            .sealer()
            .seal_login(&serde_json::to_string(&attempt)?)?;
        Ok(Challenge {
            url,
            device,
            attempt,
        })
    }

    /// `callback` is the query with which the provider sent the browser back. The device flow has none.
    pub async fn finish(
        &self,
        client: Client,
        attempt: &str,
        callback: &str,
        from: IpAddr,
    ) -> Result<Progress> {
        self.attempts.count(from, Instant::now())?;
        let sso = self.sso()?;
        let (tokens, nonce) = match self.open(attempt, client)? {
            Flow::Code(authorization) => {
                let code = code_in(callback, &authorization, &sso.issuer)?;
                (
                    sso.redeem_code(&authorization, &code).await?,
                    Some(authorization.nonce),
                )
            }
            Flow::Device(code) => match sso.poll_device(&code).await? {
                Grant::Given(tokens) => (tokens, None),
                Grant::Pending { slow_down } => return Ok(Progress::Pending { slow_down }),
            },
        };
        let identity = sso.identify(&tokens, nonce.as_deref()).await?;
        let session = self
            .start_session(identity, Some(tokens), client, from)
            .await?;
        Ok(Progress::Done(session.into()))
    }

    /// Trades a CI job's ID token for a session that is not renewed.
    pub async fn exchange(&self, id_token: &str, from: IpAddr) -> Result<NewSession> {
        self.attempts.count(from, Instant::now())?;
        let named = Issuer::named_in(id_token)
            .ok_or(Error::Unauthenticated("that is not an ID token".into()))?;
        let issuer = self
            .issuers
            .ci
            .iter()
            .find(|issuer| issuer.url == named)
            .ok_or_else(|| {
                let named = sanitize(&named).unwrap_or_default();
                Error::Unauthenticated(format!(
                    "the hub takes no ID token of the issuer {named}; see its --ci-issuer"
                ))
            })?;
        let claims = issuer.verify(id_token, &self.pin.to_string()).await?;
        let identity = Identity {
            issuer: named,
            subject: claims["sub"].as_str().unwrap_or_default().into(),
            email: None,
            groups: Vec::new(),
        };
        self.start_session(identity, None, Client::Cli, from).await
    }

    /// Ends the caller's session, and with it their kubeconfigs and talosconfigs.
    pub async fn log_out(&self, actor: &Actor) -> Result<()> {
        let user = actor
            .principal()
            .filter(|user| user.is_session)
            .ok_or(Error::Conflict(
                "this config holds a user's token and no session; `postern users revoke` ends that"
                    .into(),
            ))?;
        let mut tx = self.store.write().await?;
        tx.delete_session(&user.credential).await?;
        tx.audit(
            actor,
            AuditAction::SessionEnded,
            &user.name,
            "by `postern logout`",
        );
        Ok(tx.commit().await?)
    }

    fn sso(&self) -> Result<&SsoClient> {
        let advice =
            "start it with --sso-issuer, or ask an admin for a config from `postern users create`";
        let none = || Error::Conflict(format!("this hub has no single sign-on; {advice}"));
        self.issuers.sso.as_ref().ok_or_else(none)
    }

    fn open(&self, sealed: &str, client: Client) -> Result<Flow> {
        let json = self.store.sealer().open_login(sealed).ok();
        json.and_then(|json| serde_json::from_str::<Attempt>(json.expose_secret()).ok())
            .filter(|attempt| attempt.client == client && self.clock.now() < attempt.ends_at)
            .map(|attempt| attempt.flow)
            .ok_or(Error::Unauthenticated(
                "this sign-in was begun elsewhere, or over ten minutes ago; begin again".into(),
            ))
    }

    /// Removes another person who had this email address, with their own roles. Returns whether there was one.
    async fn remove_namesake(&self, identity: &Identity) -> Result<bool> {
        let name = identity.user_name();
        let mut tx = self.store.write().await?;
        let user = tx.user(&name).await?;
        if user
            .as_ref()
            .and_then(UserRecord::identity)
            .is_none_or(|known| known.is_same_as(identity))
        {
            return Ok(false);
        }
        if identity.email.is_none() {
            return Err(Error::Conflict(format!(
                "a job of another issuer is the user {name}; `postern users revoke` frees the name"
            )));
        }
        remove_user(
            &mut tx,
            &Actor::Hub,
            &name,
            "someone else has signed in under this name",
        )
        .await?;
        tx.commit().await?;
        Ok(true)
    }

    /// `tokens` are those of a person.
    async fn start_session(
        &self,
        identity: Identity,
        tokens: Option<Tokens>,
        client: Client,
        from: IpAddr,
    ) -> Result<NewSession> {
        let name = identity.user_name();
        if name.len() > LONGEST_NAME || printable(&name) != name {
            return Err(Error::Unauthenticated(
                "the provider's name for this user is too long, or not plain text".into(),
            ));
        }
        // This is only read, since a public issuer vouches for anyone.
        let mut roles = identity.roles(&self.store.read().await?.role_bindings().await?);
        if !roles.is_empty() && self.remove_namesake(&identity).await? {
            roles = identity.roles(&self.store.read().await?.role_bindings().await?);
        }
        if roles.is_empty() {
            return Err(no_role(&identity));
        }

        let secret = match client {
            Client::Cli => token::generate(Kind::User),
            Client::Console => hex::encode(random()).into(),
        };
        let mut tx = self.store.write().await?;
        let now = tx.now();
        let user = save_identity(&mut tx, identity).await?;
        let refresh_token = tokens.as_ref().and_then(|it| it.refresh_token.as_deref());
        let seconds = match (&tokens, refresh_token) {
            (None, _) => SECONDS_FOR_A_JOB,
            (Some(_), None) => LONGEST_LEASE_SECONDS,
            (Some(_), Some(_)) => SECONDS_FOR_A_PERSON,
        };
        let mut session = SessionRecord {
            token_hash: sha256_hex(secret.expose_secret()),
            user: name,
            renew_at: now + seconds,
            valid_until: now + seconds,
            ends_at: now + seconds,
        };
        if let Some(tokens) = tokens.as_ref().filter(|_| refresh_token.is_some()) {
            extend(&mut session, tokens, now);
        }
        tx.add_session(&session).await?;
        if let Some(token) = refresh_token {
            tx.set_refresh_token(&session.token_hash, &token.into())
                .await?;
        }
        if client == Client::Console {
            let hash = &session.token_hash;
            tx.add_sign_in(ConsoleToken::Cookie, hash, hash, seconds)
                .await?;
        }
        let user = Principal {
            is_session: true,
            expires_at: Some(session.ends_at),
            ..Principal::of(user, roles)
        };
        let detail = format!("to {client}, as {}", user.roles);
        tx.audit(
            &Actor::user(user.clone(), from),
            AuditAction::SignedIn,
            &user.name,
            &detail,
        );
        tx.commit().await?;
        Ok(NewSession { user, secret })
    }
}

/// Gives a session a new lease, no longer than the provider's own tokens last. It is renewed after a third of that.
fn extend(session: &mut SessionRecord, tokens: &Tokens, now: Timestamp) {
    let lease = tokens
        .expires_in
        .unwrap_or(i64::MAX)
        .clamp(SHORTEST_LEASE_SECONDS, LONGEST_LEASE_SECONDS);
    session.renew_at = now + lease / 3;
    session.valid_until = session.ends_at.min(now + lease);
}

/// Returns the user for `identity`.
async fn save_identity(tx: &mut WriteTx, identity: Identity) -> Result<UserRecord> {
    let name = identity.user_name();
    match tx.user(&name).await? {
        Some(mut user)
            if user
                .identity()
                .is_some_and(|known| known.is_same_as(&identity)) =>
        {
            user.kind = UserKind::External(identity);
            tx.save_user(&user).await?;
            return Ok(user);
        }
        Some(_) => {
            return Err(Error::TryAgain(
                "someone else is signing in under this name".into(),
            ));
        }
        None => {}
    }
    let mut user = UserRecord::new(
        &name,
        UserKind::External(identity),
        hex::encode(random()),
        tx.now(),
    );
    tx.add_user(&mut user).await?;
    Ok(user)
}

fn code_in(callback: &str, authorization: &Authorization, issuer: &Issuer) -> Result<String> {
    let field = |name: &str| {
        form_urlencoded::parse(callback.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    };
    let refuse = |why: &str| Error::Unauthenticated(sanitize(why).unwrap_or_default());
    if field("state").as_ref() != Some(&authorization.state) {
        return Err(refuse(
            "the provider's answer has another sign-in's state; begin again",
        ));
    }
    if field("iss").is_some_and(|named| named != issuer.url) {
        return Err(refuse("the answer is from another issuer than the hub's"));
    }
    field("code").ok_or_else(|| {
        let [error, description] =
            ["error", "error_description"].map(|name| field(name).unwrap_or_default());
        refuse(&format!("the provider refused: {error} ({description})"))
    })
}

fn no_role(identity: &Identity) -> Error {
    let subject = identity.email.as_ref().unwrap_or(&identity.subject);
    let groups = match (&identity.email, &identity.groups[..]) {
        (None, _) => String::new(),
        (Some(_), []) => ", and is in no group".into(),
        (Some(_), groups) => format!(", nor has any of the groups {}", groups.join(", ")),
    };
    let why = sanitize(&format!("the subject {subject} has no role{groups}")).unwrap_or_default();
    Error::Denied(format!("{why}; an admin can run `postern roles grant`"))
}
