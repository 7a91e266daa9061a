//! Passes kubectl's requests to a control plane, under a certificate in the user's name that never leaves the hub.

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
use postern_proto::v1::Api;
use serde_json::json;
use tonic::{Code, Status};

use super::gate::{Visitor, admit};
use super::peer::{Peer, Upstream};
use crate::Core;
use crate::error::{Error, Result};
use crate::reach::{API_SERVER_NAME, CERTIFICATE_LIFE, Reached, first_to_answer, in_time};
use crate::store::{NodeRecord, State};

pub fn routes(core: &Arc<Core>) -> Router {
    let core = core.clone();
    Router::new().fallback(async move |Extension(peer): Extension<Peer>, mut request: Request| {
        let outcome = match admit(&core, &peer, &mut request, Api::Kubernetes).await {
            Ok(visitor) => forward(&core, &peer, &visitor, request).await,
            Err(error) => Err(core.refusals.note(peer.address, error)),
        };
        outcome.unwrap_or_else(refusal)
    })
}

async fn forward(core: &Arc<Core>, peer: &Peer, visitor: &Visitor, mut request: Request) -> Result<Response> {
    let path = request.uri().path_and_query().map_or("", |path| path.as_str());
    if let Some(rest) = path.strip_prefix(&format!("/clusters/{}/", visitor.cluster.spec.name)) {
        *request.uri_mut() = format!("/{rest}").parse().map_err(anyhow::Error::from)?;
    }
    if may_change_or_reveal(&request) {
        // With no query, which holds the command of an `exec`.
        peer.audit(core, visitor, "kubectl used", format!("{} {}", request.method(), request.uri().path())).await?;
    }
    let owner = (visitor.cluster.spec.name.clone(), visitor.user.hash.clone());
    let mut kept = peer.upstream.lock().await;
    let mut reusable = kept.take().filter(|old| old.owner == owner && old.opened.elapsed() < CERTIFICATE_LIFE / 2);
    if let Some(old) = &mut reusable
        && in_time(old.sender.ready()).await.is_err()
    {
        reusable = None;
    }
    let upstream = kept.insert(match reusable {
        Some(upstream) => upstream,
        None => Upstream { owner, opened: Instant::now(), sender: dial(core, visitor).await? },
    });

    let near = hyper::upgrade::on(&mut request);
    let answer = upstream.sender.send_request(request).await;
    let mut response = answer.map_err(|cause| Error::TryAgain(format!("the control plane hung up: {cause}")))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(splice(core.clone(), peer.clone(), near, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

/// An escape may spell `secrets`.
fn may_change_or_reveal(request: &Request) -> bool {
    let is_telling = ["/secrets", "/proxy", "%"].iter().any(|part| request.uri().path().contains(part));
    is_telling || !request.method().is_safe() || request.headers().contains_key(header::UPGRADE)
}

/// A control plane that is ready; or if none is, any that answers, so that an admin can find out why.
async fn dial(core: &Core, visitor: &Visitor) -> Result<SendRequest<Body>> {
    let mut nodes = core.store.read().await?.control_planes(&visitor.cluster.spec.name).await?;
    nodes.retain(|node| node.state == State::Configured);
    let attempts =
        |must_be_ready| nodes.iter().map(|node| (node, connect(core, visitor, node, must_be_ready))).collect();
    match first_to_answer(attempts(true)).await {
        Ok(sender) => Ok(sender),
        Err(_) => first_to_answer(attempts(false)).await.map_err(Error::TryAgain),
    }
}

async fn connect(core: &Core, visitor: &Visitor, node: &NodeRecord, must_be_ready: bool) -> Reached<SendRequest<Body>> {
    let name = format!("postern:{}", visitor.user.name);
    let stream = core.reach(&visitor.cluster, node).kubernetes_as((&name, visitor.groups.0), b"http/1.1").await?;
    let (mut sender, connection) = in_time(http1::handshake(TokioIo::new(stream))).await?;
    tokio::spawn(connection.with_upgrades());
    if must_be_ready {
        in_time(check_ready(&mut sender)).await?;
    }
    Ok(sender)
}

async fn check_ready(sender: &mut SendRequest<Body>) -> anyhow::Result<()> {
    let request = Request::get("/readyz").header(header::HOST, API_SERVER_NAME).body(Body::empty())?;
    let response = sender.send_request(request).await?;
    anyhow::ensure!(response.status().is_success(), "its API server is not ready");
    to_bytes(Body::new(response.into_body()), 1024).await?;
    Ok(sender.ready().await?)
}

/// The connection has left HTTP behind, and with it the task that would have ended it for a revoked user.
async fn splice(core: Arc<Core>, peer: Peer, near: OnUpgrade, far: OnUpgrade) {
    let Ok((near, far)) = tokio::try_join!(near, far) else { return };
    let (mut near, mut far) = (TokioIo::new(near), TokioIo::new(far));
    tokio::select! { _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}, () = peer.must_go(&core) => {} }
}

/// In the form that kubectl prints.
fn refusal(error: Error) -> Response {
    let status = Status::from(error);
    let (code, reason) = match status.code() {
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "Unauthorized"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
    };
    let body = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": status.message(),
    });
    (code, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
