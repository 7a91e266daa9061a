//! The one place that decides who may call what. It runs before a request's body is read.

use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Extension, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use postern_proto::token::Kind;
use postern_proto::v1::Api;
use tonic::Status;

use super::peer::{Caller, Peer};
use super::{PATIENCE, talosctl};
use crate::error::{Error, Result};
use crate::keys::{Keys, hash};
use crate::store::{Actor, ClusterRecord, UserRecord};
use crate::{Core, hubs};

pub const REGISTER: &str = "/postern.v1.GatewayService/Register";

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// For agents, gateways and other hubs.
    Node,
    Operator,
}

/// What the gate puts on a gateway's request. An operator's gets an [`Actor`].
#[derive(Clone)]
pub struct GatewayId(pub String);

/// A user on the way to one of a cluster's APIs.
pub struct Visitor {
    pub user: UserRecord,
    /// Its groups in Kubernetes and in Talos.
    pub groups: (&'static str, &'static str),
    pub cluster: Arc<ClusterRecord>,
}

pub fn guard(routes: Router, core: &Arc<Core>, side: Side) -> Router {
    let core = core.clone();
    routes.layer(middleware::from_fn(move |Extension(peer): Extension<Peer>, request: Request, next: Next| {
        let core = core.clone();
        async move {
            let outcome = pass(&core, side, &peer, request, next).await;
            outcome.unwrap_or_else(|error| Status::from(core.refusals.note(peer.address, error)).into_http())
        }
    }))
}

/// What the gate left on a request.
pub fn found<T: Clone + Send + Sync + 'static, M>(request: &tonic::Request<M>) -> Result<T> {
    request.extensions().get().cloned().ok_or_else(|| Error::Denied("this call did not pass the gate".into()))
}

/// Lets the holder of a kubeconfig or a talosconfig through, if it is still a user.
pub async fn admit(core: &Core, peer: &Peer, request: &mut Request, api: Api) -> Result<Visitor> {
    let header = request.headers_mut().remove("authorization");
    let token = header.as_ref().and_then(|value| token_in(value.to_str().ok()?)).unwrap_or_default();
    let unknown = || Error::Unknown("the hub knows no user by this token; `postern connect` has a current one".into());
    let ((cluster, name), mut tx) = (Keys::holder_of(&token).ok_or_else(unknown)?, core.store.read().await?);
    let user = tx.user(&name).await?.filter(|user| core.keys.is_access_token_of(&token, api, &cluster, user));
    let (groups, user) = user.and_then(|user| Some((user.role.groups()?, user))).ok_or_else(unknown)?;
    peer.welcome(Some(&user));
    Ok(Visitor { user, groups, cluster: tx.cluster(&cluster).await? })
}

/// talosctl can send one only as a password.
fn token_in(header: &str) -> Option<String> {
    match header.split_once(' ')? {
        ("Bearer", token) => Some(token.into()),
        ("Basic", pair) => Some(str::from_utf8(&BASE64_STANDARD.decode(pair).ok()?).ok()?.rsplit_once(':')?.1.into()),
        _ => None,
    }
}

async fn pass(core: &Core, side: Side, peer: &Peer, mut request: Request, next: Next) -> Result<Response> {
    let path = request.uri().path();
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(token_in).unwrap_or_default();
    let require = |wanted: Kind, whose: &str| match Kind::of(&token) {
        Some(kind) if kind == wanted => Ok(hash(&token)),
        Some(kind) => Err(Error::Denied(format!("{} cannot call {whose} methods", kind.described()))),
        None => Err(Error::Unknown(format!("{whose} methods need {}", wanted.described()))),
    };

    match (service, side) {
        // The proof is in the message, which is small and must come quickly.
        ("postern.v1.NodeService", Side::Node) => return in_time(next.run(request)).await,
        (_, Side::Node) if path == REGISTER => return in_time(next.run(request)).await,
        ("postern.v1.GatewayService", Side::Node) => {
            let hash = require(Kind::Gateway, "a gateway's")?;
            let gateway = core.store.read().await?.gateway_with(&hash).await?;
            let gateway = gateway.ok_or_else(|| Error::Unknown("the hub does not know this gateway".into()))?;
            request.extensions_mut().insert(GatewayId(gateway.id));
            peer.welcome(None);
        }
        ("postern.v1.HubService", Side::Node) => {
            let term = core.keys.verify(hubs::PURPOSE, &token).and_then(|term| String::from_utf8(term).ok());
            let caller = Caller::Hub(term.ok_or_else(|| Error::Unknown("a hub's methods need a hub's token".into()))?);
            if !caller.is_still_one(core).await? {
                return Err(Error::Unknown("the calling hub's term is over".into()));
            }
            peer.welcome_as(Some(caller));
        }
        ("postern.v1.OperatorService", _) => {
            let hash = require(Kind::User, "an operator's")?;
            if side != Side::Operator {
                return Err(Error::Denied(
                    "this is the port for nodes; operators use that of --operator-listen".into(),
                ));
            }
            let user = core.store.read().await?.user_with(&hash).await?;
            let user = user.ok_or_else(|| Error::Unknown("the hub does not know this user's token".into()))?;
            peer.welcome(Some(&user));
            let actor = Actor::of(&user, peer.address);
            actor.may_call(method)?;
            request.extensions_mut().insert(actor);
        }
        (_, Side::Operator) if !service.starts_with("postern.") => {
            let visitor = admit(core, peer, &mut request, Api::Talos).await?;
            let outcome = talosctl::forward(core, peer, &visitor, request).await;
            return Ok(outcome.unwrap_or_else(|error| Status::from(error).into_http()));
        }
        (_, Side::Operator) => {
            return Err(Error::Denied("this is the port for operators; others use that of --node-listen".into()));
        }
        (_, Side::Node) => return Err(Error::Denied("the hub has no such service".into())),
    }
    Ok(next.run(request).await)
}

async fn in_time(call: impl Future<Output = Response>) -> Result<Response> {
    let too_slow = |_| Error::TryAgain("the call was over the limit of 10 s".into());
    tokio::time::timeout(PATIENCE, call).await.map_err(too_slow)
}
