//! Finds out who is calling, before a request's body is read. What a user may do is for each service to check.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Extension, Router};
use postern_model::Actor;
use postern_proto::token::Kind;
use tokio::sync::Notify;
use tokio::time::timeout;
use tonic::{Code, Status};

use super::Api;
use crate::base::error::{Error, Result};
use crate::shared::admission::{CALL_TIMEOUT, too_slow};
use crate::shared::auth::{Caller, require_kind, token_in};
use crate::shared::connection::ConnectionGuard;

pub const REGISTER: &str = "/postern.v1.GatewayService/Register";

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// For agents, gateways and other hubs.
    Node,
    Operator,
}

/// On a stranger's request. It must be told that the message has come, or the call is ended.
#[derive(Clone, Default)]
pub struct Deadline(Arc<Notify>);

impl Deadline {
    /// Lifts the limit on the call's time. The call's queue has limits of its own.
    pub fn lift(self) {
        self.0.notify_one();
    }
}

pub fn guard(routes: Router, api: &Api, side: Side) -> Router {
    let api = Arc::new(api.clone());
    let check =
        move |Extension(connection): Extension<ConnectionGuard>, request: Request, next: Next| {
            let api = api.clone();
            async move {
                let outcome = pass(&api, side, &connection, request, next).await;
                outcome.unwrap_or_else(|error| {
                    Status::from(api.refusals.note(connection.address, error)).into_http()
                })
            }
        };
    routes.layer(middleware::from_fn(check))
}

/// What the gate left on a request: an [`Actor`] on a user's, a `GatewayId` on a gateway's, or a [`Deadline`].
pub fn found<T: Clone + Send + Sync + 'static, M>(request: &tonic::Request<M>) -> Result<T> {
    request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Error::Denied("this call did not pass the gate".into()))
}

async fn pass(
    api: &Api,
    side: Side,
    connection: &ConnectionGuard,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let path = request.uri().path().to_owned();
    let (service, method) = path
        .trim_start_matches('/')
        .split_once('/')
        .unwrap_or_default();
    let token = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| token_in(value.as_bytes()))
        .unwrap_or_default();
    let denied = |why: &str| Err(Error::Denied(why.into()));
    match (service, side) {
        ("postern.v1.NodeService", Side::Node) => as_stranger(request, next).await,
        (_, Side::Node) if path == REGISTER => as_stranger(request, next).await,
        ("postern.v1.GatewayService", Side::Node) => {
            require_kind(&token, Kind::Gateway, "a gateway's")?;
            request
                .extensions_mut()
                .insert(api.auth.gateway(&token).await?);
            connection.admit();
            Ok(next.run(request).await)
        }
        ("postern.v1.HubService", Side::Node) => {
            connection.admit_as(api.auth.hub(&token).await?);
            Ok(next.run(request).await)
        }
        ("postern.v1.LoginService", Side::Operator) => as_stranger(request, next).await,
        ("postern.v1.OperatorService", _) => {
            require_kind(&token, Kind::User, "an operator's")?;
            if side != Side::Operator {
                return denied(
                    "this is the port for nodes; operators use that of --operator-listen",
                );
            }
            let user = api.auth.user(&token).await?;
            connection.admit_as(Caller::user(&user));
            // The user's last command may have gone to another hub.
            api.auth.store.catch_up().await?;
            request
                .extensions_mut()
                .insert(Actor::user(user, connection.address));
            let response = next.run(request).await;
            match Status::from_header_map(response.headers()) {
                Some(status) if status.code() == Code::Unimplemented => denied(&format!(
                    "the hub has no method {method:?}; it may be older than this CLI"
                )),
                Some(status) if status.code() == Code::PermissionDenied => denied(status.message()),
                _ => Ok(response),
            }
        }
        (_, Side::Operator) if !service.starts_with("postern.") => {
            Box::pin(api.proxy.talosctl(request)).await
        }
        (_, Side::Operator) => {
            denied("this is the port for operators; others use that of --node-listen")
        }
        (_, Side::Node) => denied("the hub has no such service"),
    }
}

/// A stranger's proof is in its message, which is small and must come quickly.
async fn as_stranger(mut request: Request, next: Next) -> Result<Response> {
    let deadline = Deadline::default();
    request.extensions_mut().insert(deadline.clone());
    tokio::select! {
        response = next.run(request) => Ok(response),
        Err(_) = timeout(CALL_TIMEOUT, deadline.0.notified()) => Err(too_slow()),
    }
}
