//! Every address of the console.

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn;
use axum::response::Response;
use axum::routing::{MethodFilter, get, on, post};
use axum::{Extension, Router};
use postern_model::Permission::{
    self, DecideOnNodes, ManageBackups, ManageTokens, ManageUsers, Plan, Read, RunInfra,
};

use super::pages::{audit, backups, egress, infra, node, nodes, overview, tokens, users};
use super::{Console, PageRequest, guard, html, sso, streams};
use crate::base::error::{Error, Result};
use crate::shared::connection::ConnectionGuard;

const GET: MethodFilter = MethodFilter::GET;
const POST: MethodFilter = MethodFilter::POST;

struct Guarded(Router<Console>);

impl Console {
    pub fn routes(self) -> Router {
        let Guarded(routes) = Guarded(Router::new())
            .add(GET, "/", Read, overview::page)
            .add(GET, "/health", Read, overview::health)
            .add(GET, "/events", Read, streams::changes)
            .add(GET, "/nodes", Read, nodes::page)
            .add(POST, "/nodes/decide", DecideOnNodes, nodes::decide)
            .add(GET, "/nodes/show", Read, node::page)
            .add(GET, "/egress", Read, egress::page)
            .add(GET, "/infra", Read, infra::page)
            .add(GET, "/infra/output", Read, streams::output)
            .add(POST, "/infra/run", Plan, infra::run)
            .add(POST, "/infra/cancel", RunInfra, infra::cancel)
            .add(GET, "/tokens", Read, tokens::page)
            .add(POST, "/tokens/create", ManageTokens, tokens::create)
            .add(POST, "/tokens/revoke", ManageTokens, tokens::revoke)
            .add(GET, "/backups", Read, backups::page)
            .add(POST, "/backups/create", ManageBackups, backups::create)
            .add(GET, "/users", Read, users::page)
            .add(POST, "/users/create", ManageUsers, users::create)
            .add(POST, "/users/revoke", ManageUsers, users::revoke)
            .add(GET, "/audit", Read, audit::page);
        let routes = routes
            .route("/sign-in", get(guard::sign_in))
            .route("/sign-out", post(guard::sign_out))
            .route("/sso/start", get(sso::start))
            .route("/sso/callback", get(sso::callback))
            .fallback(async || {
                html::failure(None, Error::NotFound("the console has no such page".into()))
            });
        with_files(routes.with_state(self))
    }
}

/// All that a browser gets from a hub whose certificate it cannot verify.
pub fn directions() -> Router {
    with_files(Router::new().fallback(sso::directions))
}

fn with_files(pages: Router) -> Router {
    let file =
        |kind: &'static str, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    pages
        .route(
            "/console.css",
            file("text/css", include_str!("console.css")),
        )
        .route(
            "/console.js",
            file("text/javascript", include_str!("console.js")),
        )
        .route("/icon.svg", file("image/svg+xml", include_str!("icon.svg")))
        .layer(from_fn(guard::check_origin))
        .layer(from_fn(guard::add_headers))
}

impl Guarded {
    /// Only a user with `permission` for some cluster gets an answer. The services keep that to their clusters.
    fn add<F>(
        self,
        verb: MethodFilter,
        path: &'static str,
        permission: Permission,
        answer: fn(PageRequest) -> F,
    ) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        let handle = async move |State(console): State<Console>,
                                 Extension(connection): Extension<ConnectionGuard>,
                                 request: Request| {
            let submissions = console.submissions.clone();
            let offers_sso = console.services.logins.offers_sso() && !guard::is_forwarded(&request);
            let request = match guard::admit(console, &connection, path, request).await {
                Ok(request) => request,
                Err(Error::Unauthenticated(_)) if offers_sso => return sso::invitation(),
                Err(error) => return html::failure(None, error),
            };
            let actor = request.actor.clone();
            let answered = async {
                let permitted = actor.require_somewhere(permission).map_err(Error::from);
                if verb == GET {
                    permitted?;
                    return answer(request).await;
                }
                // The service refuses the form too, and audits what was tried.
                permitted.and(submissions.answer(request, answer).await)
            };
            answered
                .await
                .unwrap_or_else(|error| html::failure(Some(&actor), error))
        };
        Self(self.0.route(path, on(verb, handle)))
    }
}
