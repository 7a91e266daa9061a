//! Passes talosctl's calls to a node, under a certificate in the user's name that never leaves the hub.

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_cluster::Role;
use postern_proto::ANY_CONTROL_PLANE;
use tonic::Status;

use super::gate::Visitor;
use super::peer::Peer;
use crate::Core;
use crate::error::{Error, Result};
use crate::reach::{first_to_answer, in_time};
use crate::roles::UserRole;
use crate::store::{NodeRecord, State};

/// Where talosctl names the nodes that a call is for. The first outranks the second.
const NODE: &str = "node";
const NODES: &str = "nodes";

pub async fn forward(core: &Core, peer: &Peer, visitor: &Visitor, mut request: Request) -> Result<Response> {
    let (cluster, mut tx) = (&visitor.cluster, core.store.read().await?);
    let (progress, mut nodes) = (tx.progress(&cluster.spec.name).await?, tx.nodes(Some(&cluster.spec.name)).await?);
    drop(tx);
    match request.uri().path().rsplit('/').next() {
        Some("Kubeconfig" | "GenerateClientConfiguration") => {
            let why = "that would make a key which outlives its user; use `postern kubeconfig`, `postern apply` \
                       for an upgrade, or --drain=false";
            return Err(Error::Denied(why.into()));
        }
        Some("Bootstrap") if !progress.formation.is_done() => {
            return Err(Error::Denied(
                "the hub bootstraps this cluster, and a second call would make a second one".into(),
            ));
        }
        // Talos shows a reader its manifests, and with them the cluster's bootstrap token.
        _ if request.uri().path().starts_with("/cosi.") && visitor.user.role != UserRole::Admin => {
            return Err(Error::Denied("Talos's resources hold secrets, so to read them takes the role admin".into()));
        }
        _ => {}
    }

    nodes.retain(|node| node.state == State::Configured);
    let (header, targets) = take_targets(request.headers_mut());
    // Whatever changes a node must say which.
    let role = if targets.is_empty() { "os:reader" } else { visitor.groups.1 };
    if role != "os:reader" {
        peer.audit(core, visitor, "talosctl used", format!("{} on {}", request.uri().path(), targets.join(", ")))
            .await?;
    }
    let address = |node: &NodeRecord| core.reach(cluster, node).fixed_address().map(|address| address.to_string());
    let is_target = |node: &NodeRecord| matches!(&targets[..], [only] if *only == node.name || Some(only) == address(node).as_ref());
    if nodes.iter().any(|node| is_target(node) && address(node).is_none()) {
        // Its lease may be another machine's by now, so only its own agent is sure to lead to it.
        nodes.retain(is_target);
    } else {
        for target in &targets {
            let unsure = || Error::Invalid(format!("{target} has no fixed address, so name it alone"));
            let named = nodes.iter().find(|node| node.name == *target);
            let target = named.map_or(Some(target.clone()), address).ok_or_else(unsure)?;
            request.headers_mut().append(header, target.parse().map_err(anyhow::Error::from)?);
        }
        // Only a control plane passes a call on.
        nodes.retain(|node| node.role == Role::ControlPlane || is_target(node));
        nodes.sort_by_key(|node| (node.role != Role::ControlPlane, !is_target(node), !node.progress.was_healthy));
    }

    let name = format!("postern:{}", visitor.user.name);
    let attempts = nodes.iter().map(|node| (node, core.reach(cluster, node).talos_as((&name, role)))).collect();
    let stream = TokioIo::new(first_to_answer(attempts).await.map_err(Error::TryAgain)?);
    let (mut sender, connection) =
        in_time(http2::handshake(TokioExecutor::new(), stream)).await.map_err(Error::TryAgain)?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await;
    Ok(response.map_err(|cause| Error::TryAgain(format!("the node hung up: {cause}")))?.map(unavailable_if_cut))
}

/// Takes out the nodes that a call is for. Returns them, after the header that named them.
fn take_targets(headers: &mut HeaderMap) -> (&'static str, Vec<String>) {
    let header = if headers.contains_key(NODE) { NODE } else { NODES };
    let named = headers.get_all(header).iter().filter_map(|value| value.to_str().ok());
    let targets = named.filter(|name| *name != ANY_CONTROL_PLANE).map(str::to_owned).collect();
    headers.remove(NODE);
    headers.remove(NODES);
    (header, targets)
}

/// talosctl follows a node through a reboot only if its stream ends with this status.
fn unavailable_if_cut(body: Incoming) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    let unavailable = |_| {
        let mut trailers = HeaderMap::new();
        Status::unavailable("the node hung up").add_header(&mut trailers).map(|()| Frame::trailers(trailers))
    };
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| frame.or_else(unavailable))))
}
