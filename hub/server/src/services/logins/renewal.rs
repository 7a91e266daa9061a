//! Renews sessions at the provider. Only the leader does so, since a provider may take each refresh token once.

use futures_util::{StreamExt, TryStreamExt, stream};
use postern_model::{Actor, AuditAction, Identity, SessionRecord, UserKind};
use secrecy::SecretString;

use super::{Logins, extend};
use crate::base::error::Result;
use crate::shared::oidc::{OidcError, SsoClient, Tokens};

const SESSIONS_AT_ONCE: usize = 8;
const SECONDS_BETWEEN_TRIES: i64 = 10;

impl Logins {
    /// A session that the provider refuses ends. One that it does not answer for lapses, and works again once it does.
    pub async fn renew_sessions(&self) -> Result<()> {
        let Some(sso) = &self.issuers.sso else {
            return Ok(());
        };
        let due = self.store.read().await?.sessions_to_renew().await?;
        stream::iter(due)
            .map(Ok)
            .try_for_each_concurrent(SESSIONS_AT_ONCE, |(session, token)| {
                self.renew(sso, session, token)
            })
            .await
    }

    async fn renew(
        &self,
        sso: &SsoClient,
        mut session: SessionRecord,
        token: SecretString,
    ) -> Result<()> {
        let hash = session.token_hash.clone();
        let asked_at = self.clock.now();
        let user = self.store.read().await?.user(&session.user).await?;
        let Some(known) = user.as_ref().and_then(|user| user.identity()) else {
            return Ok(());
        };
        // One provider must never be sent another's token.
        let answer = if known.issuer == sso.issuer.url {
            sso.refresh(&token).await
        } else {
            Err(OidcError::Refused(
                "the hub has another provider now".into(),
            ))
        };
        // The old token may be spent, so the new one is stored before anything else can fail.
        if let Some(token) = answer
            .as_ref()
            .ok()
            .and_then(|it| it.refresh_token.as_deref())
        {
            let mut tx = self.store.write().await?;
            tx.set_refresh_token(&hash, &token.into()).await?;
            tx.commit().await?;
        }
        let outcome = async { recognise(sso, answer?, known).await }.await;

        let mut tx = self.store.write().await?;
        let (Some(_), Some(mut user)) = (tx.session(&hash).await?, tx.user(&session.user).await?)
        else {
            return Ok(());
        };
        match outcome {
            Ok((identity, tokens)) => {
                extend(&mut session, &tokens, asked_at);
                if user.identity() != Some(&identity) {
                    user.kind = UserKind::External(identity);
                    tx.save_user(&user).await?;
                }
            }
            Err(OidcError::Refused(why)) => {
                tx.delete_session(&hash).await?;
                tx.audit(&Actor::Hub, AuditAction::SessionEnded, &user.name, &why);
            }
            Err(cause) => {
                tracing::warn!(user = user.name, "cannot renew a session: {cause}");
                session.renew_at = tx.now() + SECONDS_BETWEEN_TRIES;
            }
        }
        tx.update_session(&session).await?;
        Ok(tx.commit().await?)
    }
}

async fn recognise(
    sso: &SsoClient,
    tokens: Tokens,
    known: &Identity,
) -> Result<(Identity, Tokens), OidcError> {
    let identity = sso.identify_again(&tokens).await?;
    if !identity.is_same_as(known) || identity.email != known.email {
        return Err(OidcError::Refused(
            "the provider now names someone else".into(),
        ));
    }
    Ok((identity, tokens))
}
