//! Every address of the console.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn;
use axum::response::Response;
use axum::routing::{MethodFilter, get, on, post};
use axum::{Extension, Router};

use super::pages::{audit, backups, egress, infra, node, nodes, overview, tokens, users};
use super::{Visit, guard, html, streams};
use crate::Core;
use crate::api::Peer;
use crate::error::{Error, Result};

const GET: MethodFilter = MethodFilter::GET;
const POST: MethodFilter = MethodFilter::POST;

struct Guarded(Router<Arc<Core>>);

pub fn routes(core: &Arc<Core>) -> Router {
    let Guarded(routes) = Guarded(Router::new())
        .add(GET, "/", "ListClusters", overview::page)
        .add(GET, "/health", "GetHealth", overview::health)
        .add(GET, "/events", "ListClusters", streams::changes)
        .add(GET, "/nodes", "ListNodes", nodes::page)
        .add(POST, "/nodes/decide", "DecideNodes", nodes::decide)
        .add(GET, "/nodes/show", "GetNode", node::page)
        .add(GET, "/egress", "ListFlows", egress::page)
        .add(GET, "/infra", "ListInfraRuns", infra::page)
        .add(GET, "/infra/output", "FollowInfraRun", streams::output)
        .add(POST, "/infra/run", "StartInfraRun", infra::run)
        .add(GET, "/tokens", "ListTokens", tokens::page)
        .add(POST, "/tokens/create", "CreateToken", tokens::create)
        .add(POST, "/tokens/revoke", "RevokeToken", tokens::revoke)
        .add(GET, "/backups", "ListBackups", backups::page)
        .add(POST, "/backups/create", "CreateBackup", backups::create)
        .add(GET, "/users", "ListUsers", users::page)
        .add(POST, "/users/create", "CreateUser", users::create)
        .add(POST, "/users/revoke", "RevokeUser", users::revoke)
        .add(GET, "/audit", "ListAudit", audit::page);
    let file = |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    routes
        .route("/sign-in", get(guard::sign_in))
        .route("/sign-out", post(guard::sign_out))
        .route("/console.css", file("text/css", include_str!("console.css")))
        .route("/console.js", file("text/javascript", include_str!("console.js")))
        .route("/icon.svg", file("image/svg+xml", include_str!("icon.svg")))
        .fallback(async || html::failure(None, Error::NotFound("the console has no such page".into())))
        .layer(from_fn(guard::check_origin))
        .layer(from_fn(guard::add_headers))
        .with_state(core.clone())
}

impl Guarded {
    /// Whoever may call the `method` of `OperatorService` gets as far as `answer`.
    fn add<F>(self, verb: MethodFilter, path: &'static str, method: &'static str, answer: fn(Visit) -> F) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        let handle = async move |State(core): State<Arc<Core>>, Extension(peer): Extension<Peer>, request: Request| {
            let visit = match guard::admit(core, &peer, path, request).await {
                Ok(visit) => visit,
                Err(error) => return html::failure(None, error),
            };
            let actor = visit.actor.clone();
            let answered = async { actor.may_call(method).map(|()| answer(visit))?.await };
            answered.await.unwrap_or_else(|error| html::failure(Some(&actor), error))
        };
        Self(self.0.route(path, on(verb, handle)))
    }
}
