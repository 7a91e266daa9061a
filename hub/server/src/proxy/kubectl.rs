//! Passes kubectl's requests to a control plane.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use postern_cluster::Role;
use postern_model::{AuditAction, AuditOutcome, ClusterName, NodeRecord};
use postern_planner::NodeError;
use serde_json::json;

use super::{Proxy, ProxyUser};
use crate::base::error::{Error, Result};
use crate::base::keys::ClusterApi;
use crate::shared::attempt::{in_brief, outcome_of};
use crate::shared::auth::{Auth, Caller};
use crate::shared::connection::ConnectionGuard;
use crate::shared::node_api::{
    API_SERVER_NAME, CERTIFICATE_LIFE, Identity, NodeRef, first_to_answer, in_time,
};

/// A connection to an API server.
pub struct Upstream {
    /// The cluster, and the user whose certificate the connection has.
    owner: (ClusterName, Caller),
    opened: Instant,
    sender: SendRequest<Body>,
}

impl Proxy {
    pub fn kubectl_routes(self: &Arc<Self>) -> Router {
        let proxy = self.clone();
        Router::new().fallback(
            async move |Extension(guard): Extension<ConnectionGuard>, mut request: Request| {
                let outcome = match proxy.admit(&mut request, ClusterApi::Kubernetes).await {
                    Ok(caller) => proxy.forward_to_kubernetes(&caller, request).await,
                    Err(error) => Err(proxy.refusals.note(guard.address, error)),
                };
                outcome.unwrap_or_else(refusal)
            },
        )
    }

    async fn forward_to_kubernetes(
        &self,
        caller: &ProxyUser,
        mut request: Request,
    ) -> Result<Response> {
        let path = request
            .uri()
            .path_and_query()
            .map_or("", |path| path.as_str());
        if let Some(rest) = path.strip_prefix(&format!("/clusters/{}/", caller.cluster.name)) {
            *request.uri_mut() = format!("/{rest}").parse().map_err(anyhow::Error::from)?;
        }
        // The query is left out, since it holds the command of an `exec`.
        let call = format!("{} {}", request.method(), request.uri().path());
        let is_of_note = may_change_or_reveal(&request);
        if is_of_note {
            self.audit(
                caller,
                AuditOutcome::Started,
                AuditAction::KubectlUsed,
                &call,
            )
            .await?;
        }
        let response = self.send_to_kubernetes(caller, request).await;
        let (outcome, ending) = match &response {
            Ok(response) => (
                outcome_of_status(response.status()),
                response.status().to_string(),
            ),
            Err(error) => (outcome_of(error), in_brief(error)),
        };
        if is_of_note
            || response
                .as_ref()
                .is_ok_and(|response| response.status() == StatusCode::FORBIDDEN)
        {
            self.audit_ending(
                caller,
                outcome,
                AuditAction::KubectlUsed,
                &format!("{call}: {ending}"),
            )
            .await;
        }
        response
    }

    async fn send_to_kubernetes(
        &self,
        caller: &ProxyUser,
        mut request: Request,
    ) -> Result<Response> {
        let owner = (caller.cluster.name.clone(), Caller::user(&caller.user));
        let mut kept = caller.connection.upstream.lock().await;
        let mut reusable = kept
            .take()
            .filter(|old| old.owner == owner && old.opened.elapsed() < CERTIFICATE_LIFE / 2);
        if let Some(old) = &mut reusable
            && in_time(old.sender.ready()).await.is_err()
        {
            reusable = None;
        }
        let upstream = kept.insert(match reusable {
            Some(upstream) => upstream,
            None => Upstream {
                owner,
                opened: Instant::now(),
                sender: self.dial(caller).await?,
            },
        });

        let near = hyper::upgrade::on(&mut request);
        let answer = upstream.sender.send_request(request).await;
        let mut response = answer
            .map_err(|cause| Error::TryAgain(format!("the control plane hung up: {cause}")))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            tokio::spawn(splice(
                self.auth.clone(),
                caller.guard.clone(),
                near,
                hyper::upgrade::on(&mut response),
            ));
        }
        Ok(response.map(Body::new))
    }

    /// Prefers a control plane that is ready. If none is, any that answers will do, so that an admin can find out why.
    async fn dial(&self, caller: &ProxyUser) -> Result<SendRequest<Body>> {
        let mut nodes = self.configured_nodes(&caller.cluster).await?;
        nodes.retain(|node| node.role == Role::ControlPlane);
        let attempts = |must_be_ready| {
            nodes
                .iter()
                .map(|node| (&**node, self.connect(caller, node, must_be_ready)))
                .collect()
        };
        match first_to_answer(attempts(true)).await {
            Ok(sender) => Ok(sender),
            Err(_) => first_to_answer(attempts(false))
                .await
                .map_err(|why| Error::TryAgain(why.to_string())),
        }
    }

    async fn connect(
        &self,
        caller: &ProxyUser,
        node: &NodeRecord,
        must_be_ready: bool,
    ) -> Result<SendRequest<Body>, NodeError> {
        let who = Identity {
            name: &caller.user.name_in_clusters,
            group: if caller.is_admin() {
                "postern:admins"
            } else {
                "postern:readers"
            },
        };
        let stream = self
            .nodes
            .kubernetes_as(NodeRef::new(&caller.cluster, node), who, b"http/1.1")
            .await?;
        let (mut sender, connection) = in_time(http1::handshake(TokioIo::new(stream))).await?;
        tokio::spawn(connection.with_upgrades());
        if must_be_ready {
            in_time(check_ready(&mut sender)).await?;
        }
        Ok(sender)
    }
}

/// A percent sign counts, since an escape may spell `secrets`.
fn may_change_or_reveal(request: &Request) -> bool {
    let is_telling = ["/secrets", "/proxy", "%"]
        .iter()
        .any(|part| request.uri().path().contains(part));
    is_telling || !request.method().is_safe() || request.headers().contains_key(header::UPGRADE)
}

fn outcome_of_status(status: StatusCode) -> AuditOutcome {
    match status {
        _ if status.is_client_error() => AuditOutcome::Refused,
        _ if status.is_server_error() => AuditOutcome::Failed,
        _ => AuditOutcome::Succeeded,
    }
}

async fn check_ready(sender: &mut SendRequest<Body>) -> anyhow::Result<()> {
    let request = Request::get("/readyz")
        .header(header::HOST, API_SERVER_NAME)
        .body(Body::empty())?;
    let response = sender.send_request(request).await?;
    anyhow::ensure!(
        response.status().is_success(),
        "its API server is not ready"
    );
    to_bytes(Body::new(response.into_body()), 1024).await?;
    Ok(sender.ready().await?)
}

/// The connection has left HTTP behind, and with it the task that would have ended it for a revoked user.
async fn splice(auth: Arc<Auth>, guard: ConnectionGuard, near: OnUpgrade, far: OnUpgrade) {
    let Ok((near, far)) = tokio::try_join!(near, far) else {
        return;
    };
    let [mut near, mut far] = [near, far].map(TokioIo::new);
    tokio::select! { _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}, () = guard.must_close(&auth) => {} }
}

/// An error in the form that kubectl prints.
fn refusal(error: Error) -> Response {
    let (code, reason) = match error {
        Error::Unauthenticated(_) => (StatusCode::UNAUTHORIZED, "Unauthorized"),
        Error::Denied(_) => (StatusCode::FORBIDDEN, "Forbidden"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
    };
    let body = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": error.public_message(),
    });
    (
        code,
        [(header::CONTENT_TYPE, "application/json")],
        body.to_string(),
    )
        .into_response()
}
