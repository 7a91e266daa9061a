//! Role bindings, which give roles to the groups and subjects of an issuer.

use std::sync::Arc;

use postern_model::{Actor, AuditAction, Permission, RoleBinding, RoleHolder};
use postern_os::random::new_id;
use postern_os::text::printable;
use postern_store::Store;

use crate::base::error::{Error, Result};
use crate::shared::attempt::Attempt;
use crate::shared::credentials::confirm;
use crate::shared::oidc::Issuers;
use crate::shared::pick::{pick, pick_role};

const LONGEST_HOLDER: usize = 255;

pub struct RoleBindings {
    pub store: Store,
    pub issuers: Arc<Issuers>,
}

pub struct GrantRequest {
    pub role: String,
    pub cluster: Option<String>,
    pub holder: RoleHolder,
    /// It may be left out if only one issuer can be meant.
    pub issuer: Option<String>,
}

impl RoleBindings {
    /// To repeat a grant changes nothing. The cluster need not exist yet, so that a CI job can make it.
    pub async fn grant(&self, actor: &Actor, request: GrantRequest) -> Result<RoleBinding> {
        let GrantRequest {
            role,
            cluster,
            holder,
            issuer,
        } = &request;
        let grant = async {
            actor.require(Permission::ManageUsers)?;
            let (role, cluster) = pick_role(role, cluster.as_deref())?;
            let (RoleHolder::Group(name) | RoleHolder::Subject(name)) = holder;
            if !(1..=LONGEST_HOLDER).contains(&name.len())
                || printable(name) != *name
                || name.contains('*')
            {
                return Err(Error::Invalid("a group or a subject is up to 255 characters, and is matched exactly, with no `*`".into()));
            }
            let issuer = self.issuer_for(holder, issuer.as_deref())?;
            let mut tx = self.store.write().await?;
            confirm(&mut tx, actor).await?;
            let is_the_same = |it: &RoleBinding| {
                it.role == role
                    && it.cluster == cluster
                    && it.issuer == issuer
                    && it.holder == *holder
            };
            if let Some(known) = tx.role_bindings().await?.into_iter().find(is_the_same) {
                return Ok(known);
            }
            let binding = RoleBinding {
                id: new_id(),
                role,
                cluster,
                issuer: issuer.into(),
                holder: holder.clone(),
                created_by: actor.name().into(),
                created_at: tx.now(),
            };
            tx.add_role_binding(&binding).await?;
            tx.audit(
                actor,
                AuditAction::RoleGranted,
                &binding.id,
                &binding.to_string(),
            );
            tx.commit().await?;
            Ok(binding)
        };
        Attempt::new(&self.store, actor, AuditAction::RoleGranted, "")
            .asking_for([format!("{role} to {holder}")])
            .run(grant)
            .await
    }

    pub async fn list(&self, actor: &Actor) -> Result<Vec<RoleBinding>> {
        actor.require(Permission::Read)?;
        Ok(self.store.read().await?.role_bindings().await?)
    }

    /// Whoever had the role through this binding loses it at once, in open streams too.
    pub async fn revoke(&self, actor: &Actor, id: &str) -> Result<RoleBinding> {
        let revoke = async {
            actor.require(Permission::ManageUsers)?;
            let mut tx = self.store.write().await?;
            let binding =
                pick(tx.role_bindings().await?.iter(), "role", id, |it| [&it.id])?.clone();
            tx.delete_role_binding(&binding.id).await?;
            tx.audit(
                actor,
                AuditAction::RoleRevoked,
                &binding.id,
                &binding.to_string(),
            );
            tx.commit().await?;
            Ok(binding)
        };
        Attempt::new(&self.store, actor, AuditAction::RoleRevoked, id)
            .run(revoke)
            .await
    }

    /// Groups and email addresses come from single sign-on. Any other subject is a CI job's, if the hub takes those.
    fn issuer_for(&self, holder: &RoleHolder, named: Option<&str>) -> Result<&str> {
        let sso = self.issuers.sso_url();
        let candidates: Vec<&str> = match holder {
            RoleHolder::Group(_) => sso.into_iter().collect(),
            RoleHolder::Subject(_) if named.is_some() || self.issuers.ci.is_empty() => {
                self.issuers.urls().collect()
            }
            RoleHolder::Subject(subject) if subject.contains('@') && !subject.contains(':') => {
                sso.into_iter().collect()
            }
            RoleHolder::Subject(_) => self.issuers.ci.iter().map(|it| it.url.as_str()).collect(),
        };
        let found = match (named, &candidates[..]) {
            (_, []) => {
                return Err(Error::Conflict(format!(
                    "no issuer of this hub can name the {holder}; start it with --sso-issuer or --ci-issuer"
                )));
            }
            (None, [only]) => Some(only),
            (named, all) => all.iter().find(|url| Some(**url) == named),
        };
        found.copied().ok_or_else(|| {
            Error::Invalid(format!(
                "give --issuer, as one of {}",
                candidates.join(", ")
            ))
        })
    }
}
