//! Passes talosctl's calls to a node, under a certificate in the user's name that never leaves the hub.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_cluster::Role;
use postern_proto::ANY_CONTROL_PLANE;

use super::gate::Visitor;
use crate::Core;
use crate::error::{Error, Result};
use crate::reach::{first_to_answer, in_time};
use crate::store::{NodeRecord, State};

/// Where talosctl names the nodes that a call is for.
const TARGET_HEADERS: [&str; 2] = ["node", "nodes"];

pub async fn forward(core: &Core, visitor: &Visitor, mut request: Request) -> Result<Response> {
    let (cluster, mut tx) = (&visitor.cluster, core.store.read().await?);
    let (progress, mut nodes) = (tx.progress(&cluster.spec.name).await?, tx.nodes(Some(&cluster.spec.name)).await?);
    drop(tx);
    match request.uri().path().rsplit('/').next() {
        Some("Kubeconfig" | "GenerateClientConfiguration") => {
            let why =
                "that would make a key which outlives its user; `postern kubeconfig` and `postern talosconfig` do not";
            return Err(Error::Denied(why.into()));
        }
        Some("Bootstrap") if !progress.formation.is_done() => {
            return Err(Error::Denied(
                "the hub bootstraps this cluster, and a second call would make a second one".into(),
            ));
        }
        _ => {}
    }

    nodes.retain(|node| node.state == State::Configured);
    let address = |node: &NodeRecord| core.reach(cluster, node).addresses().next();
    let targets = resolve_targets(request.headers_mut(), |name| address(nodes.iter().find(|node| node.name == name)?));
    // Whatever changes a node must say which.
    let role = if targets.is_empty() { "os:reader" } else { visitor.groups.1 };
    let is_target = |node: &NodeRecord| matches!(&targets[..], [only] if Some(only) == address(node).as_ref());
    // Only a control plane passes a call on.
    nodes.retain(|node| node.role == Role::ControlPlane || is_target(node));
    nodes.sort_by_key(|node| (node.role != Role::ControlPlane, !is_target(node), !node.progress.was_healthy));

    let name = format!("postern:{}", visitor.user.name);
    let attempts = nodes.iter().map(|node| (node, core.reach(cluster, node).talos_as((&name, role)))).collect();
    let stream = TokioIo::new(first_to_answer(attempts).await.map_err(Error::TryAgain)?);
    let (mut sender, connection) =
        in_time(http2::handshake(TokioExecutor::new(), stream)).await.map_err(Error::TryAgain)?;
    tokio::spawn(connection);
    let response = sender.send_request(request).await;
    Ok(response.map_err(|cause| Error::TryAgain(format!("the node hung up: {cause}")))?.map(Body::new))
}

/// Puts addresses in place of nodes' names, which no node can look up, and returns the targets.
fn resolve_targets(headers: &mut HeaderMap, address_of: impl Fn(&str) -> Option<String>) -> Vec<String> {
    let mut all = Vec::new();
    for header in TARGET_HEADERS {
        let named = headers.get_all(header).iter().filter_map(|value| value.to_str().ok());
        let targets: Vec<String> = named
            .filter(|name| *name != ANY_CONTROL_PLANE)
            .map(|name| address_of(name).unwrap_or(name.into()))
            .collect();
        headers.remove(header);
        targets
            .iter()
            .flat_map(|target| HeaderValue::from_str(target))
            .for_each(|value| _ = headers.append(header, value));
        all.extend(targets);
    }
    all
}
