//! Removes a user, with all that would go on working in their name.

use postern_model::{Actor, AuditAction, RoleHolder, TokenState, UserRecord};
use postern_store::WriteTx;

use crate::base::error::Result;
use crate::shared::join_tokens::revoke_token;

/// What a user leaves behind.
#[derive(Default)]
pub struct Legacy {
    /// The ids of their join tokens, which are revoked.
    pub tokens: Vec<String>,
    /// Their temporary rules, which have ended.
    pub rules: Vec<String>,
    /// The users that they made, who stay.
    pub users: Vec<String>,
}

pub async fn remove_user(tx: &mut WriteTx, actor: &Actor, name: &str, why: &str) -> Result<Legacy> {
    let mut legacy = Legacy::default();
    let consequence = format!("user {name} was revoked");
    for mut token in tx.tokens().await? {
        if token.created_by.as_deref() == Some(name) && token.state(tx.now()) == TokenState::Valid {
            revoke_token(tx, actor, &mut token, &consequence).await?;
            legacy.tokens.push(token.id);
        }
    }
    for (cluster, temporary) in tx.delete_temporary_rules_of(name).await? {
        let rule = temporary.rule.to_yaml();
        tx.audit(
            actor,
            AuditAction::AllowedForAWhile,
            &cluster,
            &format!("{rule} for 0 s: {consequence}"),
        );
        legacy.rules.push(format!("{rule} of cluster {cluster}"));
    }
    let user = tx.user(name).await?;
    let identity = user.as_ref().and_then(UserRecord::identity);
    for binding in tx.role_bindings().await? {
        if matches!(binding.holder, RoleHolder::Subject(_))
            && identity.is_some_and(|it| binding.is_for(it))
        {
            tx.delete_role_binding(&binding.id).await?;
            tx.audit(
                actor,
                AuditAction::RoleRevoked,
                &binding.id,
                &binding.to_string(),
            );
        }
    }
    tx.delete_user(name).await?;
    let others = tx.users().await?.into_iter();
    legacy.users.extend(
        others
            .filter(|user| user.created_by.as_deref() == Some(name))
            .map(|user| user.name),
    );
    tx.audit(actor, AuditAction::UserRevoked, name, why);
    Ok(legacy)
}
