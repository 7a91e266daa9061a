//! What a user's token or session is good for just now.

use postern_model::{Actor, Principal, UserKind, UserRecord};
use postern_store::ReadTx;

use crate::base::error::{Error, Result};

/// The user whose token or session has the hash `credential`, with their present roles. `None` if nobody's has.
pub async fn holder_of(
    tx: &mut ReadTx,
    credential: &str,
) -> Result<Option<(UserRecord, Principal)>> {
    let now = tx.now();
    let refuse = |why: String| Err(Error::Unauthenticated(why));
    if let Some(user) = tx.user_with_token(credential).await?
        && matches!(user.kind, UserKind::Token { .. })
    {
        if let Some(end) = user.expires_at.filter(|end| *end <= now) {
            let name = &user.name;
            return refuse(format!(
                "the token of user {name} expired at {end}; an admin can run `postern users renew {name}`"
            ));
        }
        let principal = Principal::of(user.clone(), user.roles(&[]));
        return Ok(Some((user, principal)));
    }

    let Some(session) = tx.session(credential).await? else {
        return Ok(None);
    };
    let Some(user) = tx.user(&session.user).await? else {
        return Ok(None);
    };
    let name = &user.name;
    if session.ends_at <= now {
        return refuse(format!(
            "the session of {name} has ended; run `postern login`"
        ));
    }
    if session.valid_until <= now {
        return refuse(format!(
            "the provider has not renewed the session of {name}, which works again once it does"
        ));
    }
    let roles = user.roles(&tx.role_bindings().await?);
    if roles.is_empty() {
        return refuse(format!(
            "{name} no longer has a role; an admin can run `postern roles grant`"
        ));
    }
    let principal = Principal {
        credential: credential.into(),
        is_session: true,
        expires_at: Some(session.ends_at),
        ..Principal::of(user.clone(), roles)
    };
    Ok(Some((user, principal)))
}

/// Looks a caller up again, inside the transaction that gives them something which must not outlive them.
pub async fn confirm<'a>(tx: &mut ReadTx, actor: &'a Actor) -> Result<&'a Principal> {
    let revoked = || Error::Unauthenticated("this user has been revoked".into());
    let principal = actor.principal().ok_or_else(revoked)?;
    let (_, current) = holder_of(tx, &principal.credential)
        .await?
        .ok_or_else(revoked)?;
    current
        .roles
        .covers(&principal.roles)
        .then_some(principal)
        .ok_or_else(revoked)
}
