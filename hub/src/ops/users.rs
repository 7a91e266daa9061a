//! Users, their way into a cluster, and what they have done.

use postern_proto::KUBERNETES_NAME;
use postern_proto::token::{self, Kind};
use postern_proto::v1::{Access, Api, AuditRecord, GetAccessRequest, ListAuditRequest, NewUser, User};
use secrecy::ExposeSecret;

use crate::Core;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::roles::UserRole;
use crate::store::{Actor, UserRecord};

/// The audit trail has these for actors that are not people.
const RESERVED: [&str; 4] = ["aws", "gateway", "hub", "node"];
const AUDIT_PAGE: u32 = 1000;

impl Core {
    pub async fn create_user(&self, actor: &Actor, User { name, role }: User) -> Result<NewUser> {
        let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.@".contains(c));
        if !is_plain || name.len() > 48 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err(Error::Invalid(format!(
                "{name:?} is not a user's name: use up to 48 of a-z, 0-9 and inner -_.@"
            )));
        }
        if RESERVED.contains(&name.as_str()) {
            return Err(Error::Invalid(format!("the name {name} is kept for Postern's own use")));
        }
        let unknown = || Error::Invalid(format!("{role:?} is not a role; expected admin, operator or viewer"));
        let token = token::generate(Kind::User).expose_secret().to_owned();
        let user =
            UserRecord { name: name.clone(), role: UserRole::named(&role).ok_or_else(unknown)?, hash: hash(&token) };

        let mut tx = self.store.write().await?;
        if tx.user(&name).await?.is_some() {
            return Err(Error::Conflict(format!(
                "there is already a user {name}; `postern users revoke {name}` frees the name"
            )));
        }
        tx.save_user(&user).await?;
        tx.audit(actor, "user created", &name, &role).await?;
        tx.commit().await?;
        Ok(NewUser { name, role, hub: self.operator_addresses(), pin: self.pin.to_string(), token })
    }

    pub async fn list_users(&self) -> Result<Vec<User>> {
        Ok(self.store.read().await?.users().await?.into_iter().map(view).collect())
    }

    pub async fn revoke_user(&self, actor: &Actor, name: &str) -> Result<User> {
        let mut tx = self.store.write().await?;
        // The caller is looked up again, so that two admins who revoke each other at once leave one.
        if name == actor.name || tx.user(&actor.name).await?.is_none() {
            return Err(Error::Conflict("only another admin can revoke an admin, so that there is always one".into()));
        }
        let missing = || Error::NotFound(format!("there is no user {name:?}; `postern users list` shows them"));
        let user = tx.user(name).await?.ok_or_else(missing)?;
        tx.delete_user(name).await?;
        tx.audit(actor, "user revoked", name, "").await?;
        tx.commit().await.map(|()| view(user))
    }

    pub async fn list_audit(&self, actor: &Actor, mut filter: ListAuditRequest) -> Result<Vec<AuditRecord>> {
        filter.limit = if filter.limit == 0 { AUDIT_PAGE } else { filter.limit.min(AUDIT_PAGE) };
        let mut records = self.store.read().await?.audit_records(&filter).await?;
        records.iter_mut().for_each(|record| actor.redact(&mut record.detail));
        Ok(records)
    }

    pub async fn access(&self, actor: &Actor, request: GetAccessRequest) -> Result<Access> {
        let (api, cluster) = (request.api(), &request.cluster);
        let (server_names, file) = match api {
            Api::Kubernetes => (vec![KUBERNETES_NAME.into()], "a kubeconfig"),
            Api::Talos => (self.operator_names(), "a talosconfig"),
            Api::Unspecified => return Err(Error::Invalid("the request names no API".into())),
        };
        let mut tx = self.store.write().await?;
        if tx.cluster(cluster).await?.spec.talos.is_none() {
            return Err(Error::Conflict(format!("cluster {cluster} has no Talos pool, and so no API")));
        }
        let user = tx.user(&actor.name).await?.ok_or_else(|| Error::Unknown("this user has been revoked".into()))?;
        tx.audit(actor, "access given", cluster, file).await?;
        tx.commit().await?;
        let token = self.keys.access_token(api, cluster, &user).expose_secret().into();
        Ok(Access { user: user.name, token, ca: self.keys.ca_pem(), server_names })
    }
}

fn view(user: UserRecord) -> User {
    User { name: user.name, role: user.role.to_string() }
}
