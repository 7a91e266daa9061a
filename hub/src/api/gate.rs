//! The one place that decides who may call what. It runs before a request's body is read.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::{Extension, Router};
use postern_proto::token::Kind;
use tonic::Status;

use super::PATIENCE;
use crate::Core;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::Actor;

pub const REGISTER: &str = "/postern.v1.GatewayService/Register";

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    /// For agents and gateways.
    Node,
    Operator,
}

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    known: Arc<AtomicBool>,
}

/// What the gate puts on a gateway's request. An operator's gets an [`Actor`].
#[derive(Clone)]
pub struct GatewayId(pub String);

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        Self { address, known: Arc::default() }
    }

    /// Notes that the caller has shown who it is, so that its connection may stay.
    pub fn welcome(&self) {
        self.known.store(true, Ordering::Relaxed);
    }

    /// Ready when a stranger has held its connection for as long as enrolling can take.
    pub async fn overstays(&self) {
        tokio::time::sleep(PATIENCE * 3).await;
        if self.known.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }
}

pub fn guard(routes: Router, core: &Arc<Core>, port: Port) -> Router {
    let core = core.clone();
    routes.layer(middleware::from_fn(move |Extension(peer): Extension<Peer>, request: Request, next: Next| {
        let core = core.clone();
        async move {
            let outcome = pass(&core, port, &peer, request, next).await;
            outcome.unwrap_or_else(|error| Status::from(core.refusals.note(peer.address, error)).into_http())
        }
    }))
}

/// What the gate left on a request.
pub fn found<T: Clone + Send + Sync + 'static, M>(request: &tonic::Request<M>) -> Result<T> {
    request.extensions().get().cloned().ok_or_else(|| Error::Denied("this call did not pass the gate".into()))
}

async fn pass(core: &Core, port: Port, peer: &Peer, mut request: Request, next: Next) -> Result<Response> {
    let path = request.uri().path();
    let service = path.split('/').nth(1).unwrap_or_default();
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default().to_owned();
    let require = |wanted: Kind, whose: &str| match Kind::of(&token) {
        Some(kind) if kind == wanted => Ok(hash(&token)),
        Some(kind) => Err(Error::Denied(format!("{} cannot call {whose} methods", kind.described()))),
        None => Err(Error::Unknown(format!("{whose} methods need {}", wanted.described()))),
    };

    match (service, port) {
        // The proof is in the message, which is small and must come quickly.
        ("postern.v1.NodeService", Port::Node) => return in_time(next.run(request)).await,
        (_, Port::Node) if path == REGISTER => return in_time(next.run(request)).await,
        ("postern.v1.GatewayService", Port::Node) => {
            let hash = require(Kind::Gateway, "a gateway's")?;
            let gateway = core.store.read().await?.gateway_with(&hash).await?;
            let gateway = gateway.ok_or_else(|| Error::Unknown("the hub does not know this gateway".into()))?;
            request.extensions_mut().insert(GatewayId(gateway.id));
        }
        ("postern.v1.OperatorService", _) => {
            let hash = require(Kind::User, "an operator's")?;
            if port != Port::Operator {
                return Err(Error::Denied(
                    "this is the port for nodes; operators use that of --operator-listen".into(),
                ));
            }
            let user = core.store.read().await?.user_with(&hash).await?;
            let user = user.ok_or_else(|| Error::Unknown("the hub does not know this user's token".into()))?;
            request.extensions_mut().insert(Actor::new(&user, peer.address));
        }
        (_, Port::Operator) => {
            return Err(Error::Denied("this is the port for operators; others use that of --node-listen".into()));
        }
        (_, Port::Node) => return Err(Error::Denied("the hub has no such service".into())),
    }
    peer.welcome();
    Ok(next.run(request).await)
}

async fn in_time(call: impl Future<Output = Response>) -> Result<Response> {
    let too_slow = |_| Error::TryAgain("the call was over the limit of 10 s".into());
    tokio::time::timeout(PATIENCE, call).await.map_err(too_slow)
}
