//! Passes talosctl's calls to a node.

use parking_lot::Mutex;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body as _, Bytes, Frame, Incoming};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_cluster::Role;
use postern_model::{AuditAction, AuditOutcome, NodeRecord};
use postern_proto::ANY_CONTROL_PLANE;
use tonic::{Code, Status};

use super::node_errors::NodeErrors;
use super::{Proxy, ProxyUser};
use crate::base::error::{Error, Result};
use crate::base::keys::ClusterApi;
use crate::shared::attempt::{in_brief, outcome_of};
use crate::shared::node_api::{Identity, NodeRef, first_to_answer, in_time};

/// The headers in which talosctl names the nodes that a call is for. The first outranks the second.
const NODE: &str = "node";
const NODES: &str = "nodes";

/// One call, on its way.
struct Call {
    proxy: Arc<Proxy>,
    caller: ProxyUser,
    /// The method and its nodes.
    words: String,
    may_change: bool,
    /// Set if the call may change nodes, and Talos answers for each of them apart.
    node_errors: Option<Mutex<NodeErrors>>,
}

impl Proxy {
    /// Fails only for a caller that is not let in. Any later error is in the response.
    pub async fn talosctl(self: &Arc<Self>, mut request: Request) -> Result<Response> {
        let caller = self.admit(&mut request, ClusterApi::Talos).await?;
        let (header, targets) = take_targets(request.headers_mut());
        let path = request.uri().path().to_owned();
        // A call that changes a node must say which node.
        let may_change = caller.is_admin() && !targets.is_empty();
        let call = Call {
            proxy: self.clone(),
            words: if targets.is_empty() {
                path.clone()
            } else {
                format!("{path} on {}", targets.join(", "))
            },
            may_change,
            node_errors: (may_change && header == NODES).then(Mutex::default),
            caller,
        };
        let forward = async {
            self.check_may_pass(&call.caller, &path).await?;
            if call.may_change {
                self.audit(
                    &call.caller,
                    AuditOutcome::Started,
                    AuditAction::TalosctlUsed,
                    &call.words,
                )
                .await?;
            }
            self.forward_to_talos(&call, header, &targets, request)
                .await
        };
        Ok(match forward.await {
            Ok(response) => call.pass_on(response).await,
            Err(error) => {
                call.audit_ending(outcome_of(&error), &in_brief(&error))
                    .await;
                Status::from(error).into_http()
            }
        })
    }

    async fn forward_to_talos(
        &self,
        Call {
            caller, may_change, ..
        }: &Call,
        header: &'static str,
        targets: &[String],
        mut request: Request,
    ) -> Result<Response<Incoming>> {
        let mut nodes = self.configured_nodes(&caller.cluster).await?;
        let address = |node: &NodeRecord| {
            node.fixed_address(&caller.cluster.spec)
                .map(|address| address.to_string())
        };
        let is_target = |node: &Arc<NodeRecord>| match targets {
            [only] => *only == node.name || Some(only) == address(node).as_ref(),
            _ => false,
        };
        if nodes
            .iter()
            .any(|node| is_target(node) && address(node).is_none())
        {
            // The node's DHCP address may be another machine's by now, so only its own agent is sure to lead to it.
            nodes.retain(is_target);
        } else {
            for target in targets {
                let unsure =
                    || Error::Invalid(format!("{target} has no fixed address, so name it alone"));
                let named = nodes.iter().find(|node| node.name == *target);
                let target = named
                    .map_or(Some(target.clone()), |node| address(node))
                    .ok_or_else(unsure)?;
                request
                    .headers_mut()
                    .append(header, target.parse().map_err(anyhow::Error::from)?);
            }
            // Only a control plane passes a call on.
            nodes.retain(|node| node.role == Role::ControlPlane || is_target(node));
            nodes.sort_by_key(|node| {
                (
                    node.role != Role::ControlPlane,
                    !is_target(node),
                    !node.progress.was_healthy,
                )
            });
        }

        let who = Identity {
            name: &caller.user.name_in_clusters,
            group: if *may_change { "os:admin" } else { "os:reader" },
        };
        let attempts = nodes.iter().map(|node| {
            (
                &**node,
                self.nodes
                    .talos_as(NodeRef::new(&caller.cluster, node), who),
            )
        });
        let attempts = attempts.collect();
        let connect = async {
            let stream = TokioIo::new(first_to_answer(attempts).await?);
            in_time(http2::handshake(TokioExecutor::new(), stream)).await
        };
        let (mut sender, connection) = connect
            .await
            .map_err(|why| Error::TryAgain(why.to_string()))?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await;
        response.map_err(|cause| Error::TryAgain(format!("the node hung up: {cause}")))
    }

    async fn check_may_pass(&self, caller: &ProxyUser, path: &str) -> Result<()> {
        let why = match path.rsplit('/').next() {
            Some("Kubeconfig" | "GenerateClientConfiguration") => {
                "that would make a key which outlives its user; use `postern kubeconfig`, `postern apply` for an upgrade, \
                 or --drain=false"
            }
            Some("Bootstrap")
                if !self
                    .store
                    .read()
                    .await?
                    .progress(&caller.cluster.name)
                    .await?
                    .formation
                    .is_done() =>
            {
                "the hub bootstraps this cluster, and a second call would make a second one"
            }
            Some("Dmesg" | "Events" | "Logs" | "Processes" | "ServiceList")
                if !caller.is_admin() && !caller.cluster.secret_values.is_empty() =>
            {
                "Talos may quote one of the cluster's secrets there, so that takes the role admin"
            }
            // Talos shows a reader its manifests, and with them the cluster's bootstrap token.
            _ if path.starts_with("/cosi.") && !caller.is_admin() => {
                "Talos's resources hold secrets, so to read them takes the role admin"
            }
            _ => return Ok(()),
        };
        Err(Error::Denied(why.into()))
    }
}

/// Takes out the nodes that a call is for. Returns them, after the header that named them.
fn take_targets(headers: &mut HeaderMap) -> (&'static str, Vec<String>) {
    let header = if headers.contains_key(NODE) {
        NODE
    } else {
        NODES
    };
    let named = headers
        .get_all(header)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let targets = named
        .filter(|name| *name != ANY_CONTROL_PLANE)
        .map(str::to_owned)
        .collect();
    headers.remove(NODE);
    headers.remove(NODES);
    (header, targets)
}

impl Call {
    /// Gives talosctl the node's answer, and audits the status that ends it.
    async fn pass_on(self, response: Response<Incoming>) -> Response {
        self.audit_status(response.headers()).await;
        if response.body().is_end_stream() {
            return response.map(|_| Body::empty());
        }
        let call = Arc::new(self);
        let watch = move |frame: hyper::Result<Frame<Bytes>>| {
            let call = call.clone();
            async move {
                let frame = frame.or_else(|_| unavailable())?;
                if let Some((errors, data)) = call.node_errors.as_ref().zip(frame.data_ref()) {
                    errors.lock().read(data);
                }
                if let Some(trailers) = frame.trailers_ref() {
                    call.audit_status(trailers).await;
                }
                Ok::<_, Status>(frame)
            }
        };
        response.map(|body| Body::new(StreamBody::new(BodyStream::new(body).then(watch))))
    }

    async fn audit_status(&self, headers: &HeaderMap) {
        let Some(code) = Status::from_header_map(headers).map(|status| status.code()) else {
            return;
        };
        let failed = self
            .node_errors
            .as_ref()
            .map(|errors| errors.lock().failed_nodes())
            .unwrap_or_default();
        if !failed.is_empty() {
            return self
                .audit_ending(
                    AuditOutcome::Failed,
                    &format!("an error from {}", failed.join(", ")),
                )
                .await;
        }
        let outcome = match code {
            Code::Ok => AuditOutcome::Succeeded,
            Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition => {
                AuditOutcome::Refused
            }
            _ => AuditOutcome::Failed,
        };
        // Talos's message is left out, since it may quote a config.
        self.audit_ending(outcome, &format!("{code:?}")).await;
    }

    async fn audit_ending(&self, outcome: AuditOutcome, ending: &str) {
        if self.may_change || outcome == AuditOutcome::Refused {
            let ending = format!("{}: {ending}", self.words);
            self.proxy
                .audit_ending(&self.caller, outcome, AuditAction::TalosctlUsed, &ending)
                .await;
        }
    }
}

/// talosctl follows a node through a reboot only if its stream ends with this status.
fn unavailable<T>() -> Result<Frame<T>, Status> {
    let mut trailers = HeaderMap::new();
    Status::unavailable("the node hung up").add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}
