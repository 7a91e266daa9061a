//! Users, and their way into a cluster.

use std::sync::Arc;

use postern_model::{Actor, AuditAction, ClusterName, Permission, UserRecord};
use postern_os::hash::sha256_hex;
use postern_proto::token::{self, Kind};
use postern_proto::{KUBERNETES_NAME, Pin};
use postern_store::Store;
use secrecy::{ExposeSecret, SecretString};

use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::{ClusterApi, Keys};
use crate::shared::attempt::Attempt;

pub struct Users {
    pub store: Store,
    pub keys: Arc<Keys>,
    pub hubs: Arc<HubDirectory>,
}

/// A user, with the three parts of a CLI's config.
pub struct NewUser {
    pub user: UserRecord,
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
    pub async fn create(&self, actor: &Actor, name: &str, role: &str) -> Result<NewUser> {
        let create = async {
            actor.require(Permission::ManageUsers)?;
            check_user_name(name)?;
            let unknown = |_| {
                Error::Invalid(format!(
                    "{role:?} is not a role; expected admin, operator or viewer"
                ))
            };
            let token = token::generate(Kind::User);
            let user = UserRecord {
                name: name.into(),
                role: role.parse().map_err(unknown)?,
                token_hash: sha256_hex(token.expose_secret()),
            };

            let mut tx = self.store.write().await?;
            if tx.user(name).await?.is_some() {
                let advice = format!("`postern users revoke {name}` frees the name");
                return Err(Error::Conflict(format!(
                    "there is already a user {name}; {advice}"
                )));
            }
            tx.save_user(&user).await?;
            tx.audit(actor, AuditAction::UserCreated, name, role);
            tx.commit().await?;
            Ok(NewUser {
                user,
                hubs: self.hubs.operator_addresses(),
                pin: self.keys.pin,
                token,
            })
        };
        Attempt::new(&self.store, actor, AuditAction::UserCreated, name)
            .asking_for([role])
            .run(create)
            .await
    }

    pub async fn list(&self, actor: &Actor) -> Result<Vec<UserRecord>> {
        actor.require(Permission::Read)?;
        Ok(self.store.read().await?.users().await?)
    }

    pub async fn revoke(&self, actor: &Actor, name: &str) -> Result<UserRecord> {
        let revoke = async {
            actor.require(Permission::ManageUsers)?;
            let mut tx = self.store.write().await?;
            // The caller is looked up again, so that two admins who revoke each other at once leave one.
            if name == actor.name() || tx.user(actor.name()).await?.is_none() {
                return Err(Error::Conflict(
                    "only another admin can revoke an admin, so that there is always one".into(),
                ));
            }
            let missing = || {
                Error::NotFound(format!(
                    "there is no user {name:?}; `postern users list` shows them"
                ))
            };
            let user = tx.user(name).await?.ok_or_else(missing)?;
            tx.delete_user(name).await?;
            tx.audit(actor, AuditAction::UserRevoked, name, "");
            tx.commit().await?;
            Ok(user)
        };
        Attempt::new(&self.store, actor, AuditAction::UserRevoked, name)
            .run(revoke)
            .await
    }

    /// A token that reaches one of a cluster's APIs through the hub, as the caller and for as long as that is a user.
    pub async fn cluster_access(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        api: ClusterApi,
    ) -> Result<ClusterAccess> {
        let give = async {
            actor.require(Permission::ReachClusters)?;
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
            let revoked = || Error::Unauthenticated("this user has been revoked".into());
            let user = tx.user(actor.name()).await?.ok_or_else(revoked)?;
            tx.audit(actor, AuditAction::AccessGiven, cluster, file);
            tx.commit().await?;
            let token = self.keys.access_token(api, cluster, &user);
            Ok(ClusterAccess {
                user: user.name,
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
