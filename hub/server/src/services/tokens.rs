//! Join tokens, and the user-data that carries one.

use std::sync::Arc;

use postern_cluster::{HubAddress, Role};
use postern_model::{
    Actor, AuditAction, ClusterName, Permission, TokenPurpose, TokenRecord, TokenState,
};
use postern_os::hash::sha256_hex;
use postern_os::random::new_id;
use postern_proto::token::{self, Kind};
use postern_store::Store;
use postern_talos::boot;
use secrecy::{ExposeSecret, SecretString};

use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::shared::attempt::Attempt;
use crate::shared::credentials::confirm;
use crate::shared::join_tokens::{UNKNOWN_TOKEN, revoke_token, valid_token};
use crate::shared::pick::{pick, pick_pool};

const LONGEST_LIFE: u64 = 3650 * 86_400;

pub struct Tokens {
    pub store: Store,
    pub hubs: Arc<HubDirectory>,
}

pub struct TokenView {
    pub record: TokenRecord,
    pub state: TokenState,
}

pub struct NewToken {
    pub record: TokenRecord,
    pub secret: SecretString,
    pub hub: HubAddress,
}

/// What a machine boots with.
#[derive(Default)]
pub struct UserData {
    pub text: String,
    /// For a Talos machine with a token: the other two files of a nocloud volume, the last only with a static address.
    pub meta_data: Option<String>,
    pub network_config: Option<String>,
    /// The same for the metal platform.
    pub kernel_arguments: Option<String>,
}

impl Tokens {
    pub async fn create(
        &self,
        actor: &Actor,
        purpose: TokenPurpose,
        uses: u32,
        seconds: u64,
    ) -> Result<NewToken> {
        let request = format!("for {purpose}, {uses} uses, {seconds} s");
        let create = async {
            actor.require_in(Permission::ManageTokens, purpose.cluster())?;
            if uses == 0 || !(1..=LONGEST_LIFE).contains(&seconds) {
                return Err(Error::Invalid(
                    "a token needs at least one use, and a life from a second to ten years".into(),
                ));
            }
            let mut tx = self.store.write().await?;
            if actor.principal().is_some() {
                confirm(&mut tx, actor).await?;
            }
            let in_words = match &purpose {
                TokenPurpose::Gateway => "a gateway".into(),
                TokenPurpose::Node { name: Some(_), .. } if uses > 1 => {
                    return Err(Error::Invalid("a named node's token has one use".into()));
                }
                TokenPurpose::Node {
                    cluster,
                    pool,
                    name,
                } => {
                    let record = tx.cluster(cluster).await?;
                    let pool = pick_pool(&record.spec, pool)?;
                    let named = name
                        .as_ref()
                        .map(|name| pool.node_or_advice(name))
                        .transpose()
                        .map_err(Error::NotFound)?;
                    format!("{} of cluster {cluster}", pool.title(named))
                }
            };
            let secret = token::generate(Kind::Join);
            let record = TokenRecord {
                id: new_id(),
                hash: sha256_hex(secret.expose_secret()),
                purpose,
                uses,
                used: 0,
                expires_at: tx.now() + seconds as i64,
                revoked_at: None,
                created_by: Some(actor.name().into()),
            };
            tx.save_token(&record).await?;
            tx.audit(
                actor,
                AuditAction::TokenCreated,
                &record.id,
                &format!("for {in_words}, {uses} uses, {seconds} s"),
            );
            tx.commit().await?;
            Ok(NewToken {
                record,
                secret,
                hub: self.hubs.address(),
            })
        };
        Attempt::new(&self.store, actor, AuditAction::TokenCreated, "")
            .asking_for([request])
            .run(create)
            .await
    }

    pub async fn list(&self, actor: &Actor) -> Result<Vec<TokenView>> {
        actor.require_somewhere(Permission::Read)?;
        let mut tx = self.store.read().await?;
        let now = tx.now();
        Ok(tx
            .tokens()
            .await?
            .into_iter()
            .filter(|record| is_seen_by(actor, record))
            .map(|record| TokenView {
                state: record.state(now),
                record,
            })
            .collect())
    }

    /// `wanted` is a token's id, or the token itself: whoever finds a leaked token has that, and not its id.
    pub async fn revoke(&self, actor: &Actor, wanted: &str) -> Result<TokenView> {
        // Even a token with a slip in it must stay out of the audit trail.
        let may_be_a_token = wanted.len() > new_id().len();
        let subject = if may_be_a_token { "a token" } else { wanted };
        let revoke = async {
            actor.require_somewhere(Permission::ManageTokens)?;
            let mut tx = self.store.write().await?;
            let all = tx.tokens().await?;
            let mut seen = all.iter().filter(|token| is_seen_by(actor, token));
            let mut record = match Kind::of(wanted) {
                Some(_) => {
                    let hash = sha256_hex(wanted);
                    seen.find(|token| token.hash == hash)
                        .ok_or_else(|| Error::NotFound(UNKNOWN_TOKEN.into()))?
                }
                None => pick(seen, "token", wanted, |token| [&token.id])?,
            }
            .clone();
            actor.require_in(Permission::ManageTokens, record.purpose.cluster())?;
            revoke_token(&mut tx, actor, &mut record, "").await?;
            tx.commit().await?;
            Ok(TokenView {
                record,
                state: TokenState::Revoked,
            })
        };
        Attempt::new(&self.store, actor, AuditAction::TokenRevoked, subject)
            .may_quote_a_secret(may_be_a_token)
            .run(revoke)
            .await
    }

    pub async fn user_data(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        pool: &str,
        token: Option<&str>,
    ) -> Result<UserData> {
        // User-data holds no secret that the caller did not bring, so only a refusal is of note.
        let require = async { Ok(actor.require_in(Permission::ManageTokens, cluster)?) };
        Attempt::new(&self.store, actor, AuditAction::UserDataGiven, cluster)
            .run(require)
            .await?;
        let mut tx = self.store.read().await?;
        let record = tx.cluster(cluster).await?;
        let pool = pick_pool(&record.spec, pool)?;
        let token = token.map(str::trim);
        let text = record.spec.user_data(pool, &self.hubs.address(), token);
        let token = match token {
            Some(token) => valid_token(&mut tx, token).await?,
            None if pool.group.is_some() => {
                return Ok(UserData {
                    text,
                    ..UserData::default()
                });
            }
            None => {
                return Err(Error::Invalid(format!(
                    "pool {0} names no scaling group, so its machines need --token; \
                     `postern tokens create --cluster {cluster} --pool {0}` makes one",
                    pool.name
                )));
            }
        };
        let hostname = match &token.purpose {
            TokenPurpose::Node {
                cluster: own,
                pool: its_pool,
                name,
            } if own == cluster && *its_pool == pool.name => name.as_deref(),
            _ => {
                return Err(Error::Conflict(format!(
                    "join token {} is not for this cluster and pool",
                    token.id
                )));
            }
        };
        if pool.role == Role::Host {
            return Ok(UserData {
                text,
                ..UserData::default()
            });
        }
        let link = pool.link(
            hostname
                .map(|name| pool.node_or_advice(name))
                .transpose()
                .map_err(Error::NotFound)?,
        );
        Ok(UserData {
            meta_data: Some(boot::meta_data(&token.id, hostname)),
            network_config: link.and_then(|link| link.network_config()),
            kernel_arguments: Some(boot::kernel_arguments(&text, hostname, link)),
            text,
        })
    }
}

fn is_seen_by(actor: &Actor, token: &TokenRecord) -> bool {
    actor.may_in(Permission::Read, token.purpose.cluster())
}
