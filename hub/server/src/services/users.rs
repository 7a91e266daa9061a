//! Users, and their way into a cluster.

use std::sync::Arc;

use postern_model::{
    Actor, AuditAction, ClusterName, Permission, Roles, Timestamp, UserKind, UserRecord,
};
use postern_os::hash::sha256_hex;
use postern_proto::token::{self, Kind};
use postern_proto::{KUBERNETES_NAME, Pin};
use postern_store::{ReadTx, Store};
use secrecy::{ExposeSecret, SecretString};

use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::{ClusterApi, Keys};
use crate::shared::attempt::Attempt;
use crate::shared::auth::Auth;
use crate::shared::credentials::confirm;
use crate::shared::departed_users::{Legacy, remove_user};
use crate::shared::pick::pick_role;

const USUAL_LIFE: u64 = 90 * 86_400;
const LONGEST_LIFE: u64 = 3650 * 86_400;

pub struct Users {
    pub store: Store,
    pub keys: Arc<Keys>,
    pub hubs: Arc<HubDirectory>,
    pub auth: Arc<Auth>,
}

pub struct UserView {
    pub record: UserRecord,
    pub roles: Roles,
}

pub struct RevokedUser {
    /// With the roles that their groups would give them at another sign-in.
    pub user: UserView,
    pub legacy: Legacy,
}

/// A user, with the three parts of a CLI's config.
pub struct NewUser {
    pub user: UserView,
    pub hubs: String,
    pub pin: Pin,
    pub token: SecretString,
}

/// What a kubeconfig or a talosconfig is made of.
pub struct ClusterAccess {
    pub user: String,
    pub token: SecretString,
    /// The hub's CA, as PEM.
    pub ca: String,
    /// The names and addresses in the certificate that the API is served with.
    pub server_names: Vec<String>,
}

impl Users {
    /// The token lasts `seconds`, or else 90 days.
    pub async fn create(
        &self,
        actor: &Actor,
        name: &str,
        role: &str,
        cluster: Option<&str>,
        seconds: Option<u64>,
    ) -> Result<NewUser> {
        let create = async {
            actor.require(Permission::ManageUsers)?;
            check_user_name(name)?;
            let (role, cluster) = pick_role(role, cluster)?;
            let mut tx = self.store.write().await?;
            confirm(&mut tx, actor).await?;
            if tx.user(name).await?.is_some() {
                let advice = format!("`postern users revoke {name}` frees the name");
                return Err(Error::Conflict(format!(
                    "there is already a user {name}; {advice}"
                )));
            }
            let mut user = UserRecord::new(
                name,
                UserKind::Token { role, cluster },
                String::new(),
                tx.now(),
            );
            user.created_by = Some(actor.name().into());
            let token = give_token(&mut user, tx.now(), seconds)?;
            tx.add_user(&mut user).await?;
            tx.audit(
                actor,
                AuditAction::UserCreated,
                name,
                &user.roles(&[]).to_string(),
            );
            tx.commit().await?;
            Ok(self.with_config(user, token))
        };
        Attempt::new(&self.store, actor, AuditAction::UserCreated, name)
            .asking_for([role])
            .run(create)
            .await
    }

    /// Replaces a user's token. They stay the same user, to Kubernetes too.
    pub async fn renew(&self, actor: &Actor, name: &str, seconds: Option<u64>) -> Result<NewUser> {
        let renew = async {
            actor.require(Permission::ManageUsers)?;
            let mut tx = self.store.write().await?;
            confirm(&mut tx, actor).await?;
            let mut user = find(&mut tx, name).await?;
            if user.identity().is_some() {
                return Err(Error::Conflict(format!(
                    "{name} has no token, and signs in with `postern login`"
                )));
            }
            // The caller's connection would end with the old token, before the new one had reached them.
            if name == actor.name() {
                return Err(Error::Conflict(
                    "only another admin can renew an admin's token".into(),
                ));
            }
            let token = give_token(&mut user, tx.now(), seconds)?;
            tx.save_user(&user).await?;
            tx.audit(actor, AuditAction::UserRenewed, name, "");
            tx.commit().await?;
            Ok(self.with_config(user, token))
        };
        Attempt::new(&self.store, actor, AuditAction::UserRenewed, name)
            .run(renew)
            .await
    }

    pub async fn list(&self, actor: &Actor) -> Result<Vec<UserView>> {
        actor.require(Permission::Read)?;
        let unwritten = self.auth.last_uses.lock().clone();
        let mut tx = self.store.read().await?;
        let bindings = tx.role_bindings().await?;
        let view = |mut record: UserRecord| {
            let latest = unwritten
                .get(&record.name)
                .filter(|at| Some(**at) >= record.created_at);
            record.last_used_at = record.last_used_at.max(latest.copied());
            UserView {
                roles: record.roles(&bindings),
                record,
            }
        };
        Ok(tx.users().await?.into_iter().map(view).collect())
    }

    pub async fn revoke(&self, actor: &Actor, name: &str) -> Result<RevokedUser> {
        let revoke = async {
            actor.require(Permission::ManageUsers)?;
            let mut tx = self.store.write().await?;
            // The caller is looked up again, so that two admins who revoke each other at once leave one.
            if name == actor.name() || confirm(&mut tx, actor).await.is_err() {
                return Err(Error::Conflict(
                    "only another admin can revoke an admin, so that there is always one".into(),
                ));
            }
            let record = find(&mut tx, name).await?;
            let legacy = remove_user(&mut tx, actor, name, "").await?;
            let roles = record.roles(&tx.role_bindings().await?);
            tx.commit().await?;
            Ok(RevokedUser {
                user: UserView { record, roles },
                legacy,
            })
        };
        Attempt::new(&self.store, actor, AuditAction::UserRevoked, name)
            .run(revoke)
            .await
    }

    fn with_config(&self, record: UserRecord, token: SecretString) -> NewUser {
        NewUser {
            user: UserView {
                roles: record.roles(&[]),
                record,
            },
            hubs: self.hubs.operator_addresses(),
            pin: self.keys.pin,
            token,
        }
    }

    /// A token that reaches one of a cluster's APIs through the hub, as the caller and for as long as the caller's
    /// own token or session lasts.
    pub async fn cluster_access(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        api: ClusterApi,
    ) -> Result<ClusterAccess> {
        let give = async {
            actor.require_in(Permission::ReachClusters, cluster)?;
            let (server_names, file) = match api {
                ClusterApi::Kubernetes => (vec![KUBERNETES_NAME.into()], "a kubeconfig"),
                ClusterApi::Talos => (self.hubs.operator_names(), "a talosconfig"),
            };
            let mut tx = self.store.write().await?;
            if tx.cluster(cluster).await?.spec.talos.is_none() {
                return Err(Error::Conflict(format!(
                    "cluster {cluster} has no Talos pool, and so no API"
                )));
            }
            let user = confirm(&mut tx, actor).await?;
            tx.audit(actor, AuditAction::AccessGiven, cluster, file);
            tx.commit().await?;
            let token = self.keys.access_token(api, cluster, user);
            Ok(ClusterAccess {
                user: user.name.clone(),
                token,
                ca: self.keys.ca_pem(),
                server_names,
            })
        };
        Attempt::new(&self.store, actor, AuditAction::AccessGiven, cluster)
            .run(give)
            .await
    }
}

async fn find(tx: &mut ReadTx, name: &str) -> Result<UserRecord> {
    let missing = || {
        Error::NotFound(format!(
            "there is no user {name:?}; `postern users list` shows them"
        ))
    };
    tx.user(name).await?.ok_or_else(missing)
}

fn give_token(user: &mut UserRecord, now: Timestamp, seconds: Option<u64>) -> Result<SecretString> {
    let seconds = seconds.unwrap_or(USUAL_LIFE);
    if !(1..=LONGEST_LIFE).contains(&seconds) {
        return Err(Error::Invalid(
            "a user's token lasts from a second to ten years".into(),
        ));
    }
    let token = token::generate(Kind::User);
    user.token_hash = sha256_hex(token.expose_secret());
    user.expires_at = Some(now + seconds as i64);
    Ok(token)
}

fn check_user_name(name: &str) -> Result<()> {
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.@".contains(c));
    if !is_plain || name.len() > 48 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Err(Error::Invalid(format!(
            "{name:?} is not a user's name: use up to 48 of a-z, 0-9 and inner -_.@"
        )));
    }
    if Actor::RESERVED_NAMES.contains(&name) {
        return Err(Error::Invalid(format!(
            "the name {name} is kept for Postern's own use"
        )));
    }
    Ok(())
}
