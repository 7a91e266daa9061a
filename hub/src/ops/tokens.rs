//! Join tokens, and the user-data that carries one.

use postern_cluster::{Cluster, Role};
use postern_os::clock::now;
use postern_proto::token::{self, Kind};
use postern_proto::v1::{self, CreateTokenRequest, GetUserDataReply, GetUserDataRequest, NewToken};
use postern_talos::boot;
use secrecy::ExposeSecret;

use super::{pick, pool_of};
use crate::Core;
use crate::error::{Error, Result};
use crate::keys::{hash, new_id};
use crate::store::{Actor, TokenRecord, Tx};

const LONGEST_LIFE: u64 = 3650 * 86_400;

impl Core {
    pub async fn create_token(&self, actor: &Actor, request: CreateTokenRequest) -> Result<NewToken> {
        let CreateTokenRequest { cluster, pool, gateway, uses, ttl_seconds, node } = request;
        if uses == 0 || !(1..=LONGEST_LIFE).contains(&ttl_seconds) {
            return Err(Error::Invalid("a token needs at least one use, and a life from a second to ten years".into()));
        }
        if node.is_some() && (gateway || uses > 1) {
            return Err(Error::Invalid("a named node's token has one use, and is not for a gateway".into()));
        }
        let mut tx = self.store.write().await?;
        let mut purpose = "a gateway".to_owned();
        if !gateway {
            let record = tx.cluster(&cluster).await?;
            let pool = pool_of(&record.spec, &pool)?;
            let named = node.as_ref().map(|name| pool.node_or_advice(name)).transpose().map_err(Error::NotFound)?;
            purpose = format!("{} of cluster {cluster}", pool.title(named));
        }
        let (id, token, expires_at) = (new_id(), token::generate(Kind::Join), now() + ttl_seconds as i64);
        let (token, pool) = (token.expose_secret().to_owned(), (!gateway).then_some((cluster, pool)));
        let record = TokenRecord {
            id,
            hash: hash(&token),
            pool,
            node,
            uses: uses.into(),
            used: 0,
            expires_at,
            revoked_at: None,
        };
        tx.save_token(&record).await?;
        tx.audit(actor, "token created", &record.id, &format!("for {purpose}, {uses} uses")).await?;
        tx.commit().await?;
        Ok(NewToken {
            id: record.id,
            token,
            hub: self.hub_address().addresses,
            hub_pin: self.pin.to_string(),
            uses,
            expires_at,
        })
    }

    pub async fn list_tokens(&self) -> Result<Vec<v1::Token>> {
        Ok(self.store.read().await?.tokens().await?.into_iter().map(view).collect())
    }

    pub async fn revoke_token(&self, actor: &Actor, wanted: &str) -> Result<v1::Token> {
        let mut tx = self.store.write().await?;
        let mut token = match Kind::of(wanted) {
            // Whoever finds a leaked token has that, and not its id.
            Some(_) => tx.token_with(&hash(wanted)).await?.ok_or_else(|| Error::NotFound(UNKNOWN.into()))?,
            None => pick(&tx.tokens().await?, "token", wanted, |token| vec![&token.id])?.clone(),
        };
        revoke(&mut tx, actor, &mut token, "").await?;
        tx.commit().await.map(|()| view(token))
    }

    /// A token for workers must not come to admit control planes because a pool's name was used again.
    pub(super) async fn revoke_tokens_of_changed_pools(
        &self,
        tx: &mut Tx,
        actor: &Actor,
        old: Option<&Cluster>,
        new: &Cluster,
    ) -> Result<()> {
        let role = |spec: Option<&Cluster>, pool: &str| Some(spec?.pool(pool)?.role);
        for mut token in tx.tokens().await? {
            if token
                .pool
                .as_ref()
                .is_some_and(|(cluster, pool)| *cluster == new.name && role(old, pool) != role(Some(new), pool))
            {
                revoke(tx, actor, &mut token, "its pool is gone or has another role").await?;
            }
        }
        Ok(())
    }

    pub async fn user_data(
        &self,
        GetUserDataRequest { cluster, pool, token }: GetUserDataRequest,
    ) -> Result<GetUserDataReply> {
        let mut tx = self.store.read().await?;
        let record = tx.cluster(&cluster).await?;
        let (pool, token) = (pool_of(&record.spec, &pool)?, token.as_deref().map(str::trim));
        let text = record.spec.user_data(pool, &self.hub_address(), token);
        let token = match token {
            Some(token) => valid_token(&mut tx, token).await?,
            None if pool.asg.is_some() => return Ok(GetUserDataReply { text, ..GetUserDataReply::default() }),
            None => {
                return Err(Error::Invalid(format!(
                    "pool {0} names no `asg`, so its machines need --token; \
                     `postern tokens create --cluster {cluster} --pool {0}` makes one",
                    pool.name
                )));
            }
        };
        if token.pool != Some((cluster, pool.name.clone())) {
            return Err(Error::Conflict(format!("join token {} is not for this cluster and pool", token.id)));
        }
        if pool.role == Role::Host {
            return Ok(GetUserDataReply { text, ..GetUserDataReply::default() });
        }
        let named = token.node.as_ref().map(|name| pool.node_or_advice(name)).transpose().map_err(Error::NotFound)?;
        let (link, hostname) = (pool.link(named), token.node.as_deref());
        Ok(GetUserDataReply {
            meta_data: Some(boot::meta_data(&token.id, hostname)),
            network_config: link.and_then(|link| link.network_config()),
            kernel_arguments: Some(boot::kernel_arguments(&text, hostname, link)),
            text,
        })
    }
}

const UNKNOWN: &str = "the join token is not one that this hub made";

/// Counts one use of a token, which stands only if `tx` is committed.
pub async fn use_token(tx: &mut Tx, token: &str) -> Result<TokenRecord> {
    let mut token = valid_token(tx, token).await?;
    token.used += 1;
    tx.save_token(&token).await.map(|()| token)
}

async fn valid_token(tx: &mut Tx, token: &str) -> Result<TokenRecord> {
    let token = tx.token_with(&hash(token)).await?.ok_or_else(|| Error::Denied(UNKNOWN.into()))?;
    match token.fault(now()) {
        Some(fault) => {
            Err(Error::Denied(format!("join token {} is {fault}; `postern tokens create` makes another", token.id)))
        }
        None => Ok(token),
    }
}

async fn revoke(tx: &mut Tx, actor: &Actor, token: &mut TokenRecord, why: &str) -> Result<()> {
    if token.revoked_at.is_none() {
        token.revoked_at = Some(now());
        tx.save_token(token).await?;
        tx.audit(actor, "token revoked", &token.id, why).await?;
    }
    Ok(())
}

fn view(token: TokenRecord) -> v1::Token {
    let state = token.fault(now()).unwrap_or("valid").into();
    let kind = if token.pool.is_some() { "node" } else { "gateway" }.into();
    let (cluster, pool) = token.pool.unzip();
    let (uses, used, expires_at) = (token.uses as u32, token.used as u32, token.expires_at);
    v1::Token { id: token.id, kind, cluster, pool, node: token.node, state, uses, used, expires_at }
}
