//! Passes kubectl's and talosctl's calls on to a cluster, under a certificate in the user's name that never leaves the hub.

mod kubectl;
mod node_errors;
mod talosctl;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use postern_model::{
    Actor, AuditAction, AuditOutcome, ClusterRecord, NodeRecord, NodeState, Permission, Principal,
};
use postern_os::text::{printable, sanitize};
use postern_store::Store;
use tokio::sync::Mutex;

use crate::base::error::Result;
use crate::base::keys::ClusterApi;
use crate::shared::auth::{Auth, Caller, token_in};
use crate::shared::connection::ConnectionGuard;
use crate::shared::fleet::Fleet;
use crate::shared::node_api::NodeClient;
use crate::shared::refusals::Refusals;

const CALLS_REMEMBERED: usize = 256;

pub struct Proxy {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub auth: Arc<Auth>,
    pub nodes: Arc<NodeClient>,
    pub refusals: Arc<Refusals>,
}

/// What the proxy remembers of one connection to the hub.
#[derive(Clone, Default)]
pub struct ProxyConnection {
    /// The calls that have been audited, each as its user, its cluster and its words.
    audited: Arc<Mutex<BTreeSet<[String; 3]>>>,
    /// The connection to an API server that the last request went over.
    upstream: Arc<Mutex<Option<kubectl::Upstream>>>,
}

/// A user on the way to one of a cluster's APIs.
struct ProxyUser {
    user: Principal,
    actor: Actor,
    cluster: Arc<ClusterRecord>,
    guard: ConnectionGuard,
    connection: ProxyConnection,
}

impl Proxy {
    /// Lets the holder of a kubeconfig or a talosconfig through, if that is still a user. The token is not passed on.
    async fn admit(&self, request: &mut Request, api: ClusterApi) -> Result<ProxyUser> {
        let token = request
            .headers_mut()
            .remove(AUTHORIZATION)
            .and_then(|value| token_in(value.as_bytes()));
        let guard: ConnectionGuard = request
            .extensions()
            .get()
            .cloned()
            .context("a request has no connection")?;
        let connection = request
            .extensions()
            .get()
            .cloned()
            .context("a request has no connection")?;
        let (user, cluster) = self
            .auth
            .cluster_user(&token.unwrap_or_default(), api)
            .await?;
        let actor = Actor::user(user.clone(), guard.address);
        actor.require_in(Permission::ReachClusters, &cluster.name)?;
        guard.admit_as(Caller::user(&user));
        Ok(ProxyUser {
            user,
            actor,
            cluster,
            guard,
            connection,
        })
    }

    /// Audits a call before it is passed on, or how it ended. What the connection has had before is not audited again,
    /// since some clients poll.
    async fn audit(
        &self,
        caller: &ProxyUser,
        outcome: AuditOutcome,
        action: AuditAction,
        call: &str,
    ) -> Result<()> {
        let cluster = &caller.cluster.name;
        // Any user can be refused, so only what may change something is recorded at any length.
        let call = if caller.is_admin() {
            printable(call)
        } else {
            sanitize(call).unwrap_or_default()
        };
        let key = [
            caller.user.credential.clone(),
            cluster.to_string(),
            format!("{outcome} {call}"),
        ];
        let mut audited = caller.connection.audited.lock().await;
        if !audited.contains(&key) {
            let mut tx = self.store.write().await?;
            tx.audit_as(outcome, &caller.actor, action, cluster, &call);
            tx.commit().await?;
            if audited.len() < CALLS_REMEMBERED {
                audited.insert(key);
            }
        }
        Ok(())
    }

    /// The call has been made by now, so its answer goes to the caller even if this fails.
    async fn audit_ending(
        &self,
        caller: &ProxyUser,
        outcome: AuditOutcome,
        action: AuditAction,
        ending: &str,
    ) {
        if let Err(cause) = self.audit(caller, outcome, action, ending).await {
            tracing::error!(
                user = caller.user.name,
                "cannot audit that {ending:?} {outcome}: {cause}"
            );
        }
    }

    /// Oldest first.
    async fn configured_nodes(&self, cluster: &ClusterRecord) -> Result<Vec<Arc<NodeRecord>>> {
        let fleet = self.fleet.read().await?;
        Ok(fleet
            .nodes(Some(&cluster.name))
            .filter(|node| node.state == NodeState::Configured)
            .cloned()
            .collect())
    }
}

impl ProxyUser {
    /// Whoever may change a cluster and read its secrets is an admin inside it too. Anyone else only reads.
    fn is_admin(&self) -> bool {
        [Permission::ManageClusters, Permission::ReadSecrets]
            .into_iter()
            .all(|it| self.actor.may_in(it, &self.cluster.name))
    }
}
