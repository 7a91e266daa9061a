//! Checks, spends and revokes join tokens.

use postern_model::{Actor, AuditAction, TokenRecord, TokenState};
use postern_os::hash::sha256_hex;
use postern_store::{ReadTx, WriteTx};

use crate::base::error::{Error, Result};

pub const UNKNOWN_TOKEN: &str = "the join token is not one that this hub made";

/// Counts one use of a token, which stands only if `tx` is committed.
pub async fn use_token(tx: &mut WriteTx, token: &str) -> Result<TokenRecord> {
    let mut token = valid_token(tx, token).await?;
    token.used += 1;
    tx.save_token(&token).await?;
    Ok(token)
}

pub async fn valid_token(tx: &mut ReadTx, token: &str) -> Result<TokenRecord> {
    let token = tx
        .token_with_hash(&sha256_hex(token))
        .await?
        .ok_or_else(|| Error::Denied(UNKNOWN_TOKEN.into()))?;
    match token.state(tx.now()) {
        TokenState::Valid => Ok(token),
        state => Err(Error::Denied(format!(
            "join token {} is {state}; `postern tokens create` makes another",
            token.id
        ))),
    }
}

pub async fn revoke_token(
    tx: &mut WriteTx,
    actor: &Actor,
    token: &mut TokenRecord,
    why: &str,
) -> Result<()> {
    if token.revoked_at.is_none() {
        token.revoked_at = Some(tx.now());
        tx.save_token(token).await?;
        tx.audit(actor, AuditAction::TokenRevoked, &token.id, why);
    }
    Ok(())
}
