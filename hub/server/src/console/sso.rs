//! A browser's way through single sign-on, and what it is told where the hub cannot offer that.

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{HOST, REFRESH, SET_COOKIE};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use maud::html;
use postern_proto::LOGIN_CALLBACK;
use secrecy::ExposeSecret;

use super::guard::{cookie_named, is_forwarded, session_cookie, value};
use super::{Console, html};
use crate::base::error::Error;
use crate::services::logins::{Client, Progress};
use crate::shared::connection::ConnectionGuard;

/// The prefix keeps a neighbouring host from planting its own attempt in a browser.
const ATTEMPT_COOKIE: &str = "__Host-postern-sso";
/// `Lax`, since the provider is another site.
const ATTEMPT_FLAGS: &str = "Path=/; Secure; HttpOnly; SameSite=Lax";

pub async fn start(
    State(console): State<Console>,
    Extension(connection): Extension<ConnectionGuard>,
    request: Request,
) -> Response {
    if is_forwarded(&request) {
        return html::failure(
            None,
            Error::Conflict("run `postern login`, and then `postern console`".into()),
        );
    }
    // The provider takes only the addresses that are registered with it, whatever this header says.
    let back = format!("https://{}{LOGIN_CALLBACK}", value(&request, HOST));
    match console
        .services
        .logins
        .begin(Client::Console, Some(&back), connection.address)
        .await
    {
        Ok(challenge) => {
            let cookie = format!("{ATTEMPT_COOKIE}={}; {ATTEMPT_FLAGS}", challenge.attempt);
            ([(SET_COOKIE, cookie)], Redirect::to(&challenge.url)).into_response()
        }
        Err(error) => html::failure(None, console.refusals.note(connection.address, error)),
    }
}

pub async fn callback(
    State(console): State<Console>,
    Extension(connection): Extension<ConnectionGuard>,
    request: Request,
) -> Response {
    let attempt = cookie_named(&request, ATTEMPT_COOKIE).to_owned();
    let query = request.uri().query().unwrap_or_default().to_owned();
    let finish =
        console
            .services
            .logins
            .finish(Client::Console, &attempt, &query, connection.address);
    match connection.during(finish).await {
        Ok(Progress::Done(session)) => {
            let headers = AppendHeaders([
                (
                    SET_COOKIE,
                    session_cookie(&request, session.secret.expose_secret()),
                ),
                (
                    SET_COOKIE,
                    format!("{ATTEMPT_COOKIE}=; Max-Age=0; {ATTEMPT_FLAGS}"),
                ),
                // After a redirect, the browser would still take this for the provider's doing, and withhold the cookie.
                (REFRESH, "0; url=/".into()),
            ]);
            (
                headers,
                html::stranger_page(
                    "Signed in",
                    html! { p.card { a href="/" { "Go to the console" } } },
                ),
            )
                .into_response()
        }
        Ok(Progress::Pending { .. }) => {
            html::failure(None, Error::Invalid("the provider has not answered".into()))
        }
        Err(error) => html::failure(None, console.refusals.note(connection.address, error)),
    }
}

/// For a browser that is not signed in, and can go to the provider.
pub fn invitation() -> Response {
    let body = html! {
        div.card {
            p { a #sso href="/sso/start" { "Sign in with single sign-on" } }
            p.quiet { (html::prose("With a config of your own, or if the provider is down, run `postern console`.")) }
        }
    };
    (
        StatusCode::UNAUTHORIZED,
        html::stranger_page("Not signed in", body),
    )
        .into_response()
}

/// For a browser that cannot verify the hub. It leaves the pin out, since an impostor would show its own.
pub async fn directions() -> Response {
    let body = html! {
        div.card {
            p { "This is a Postern hub. Your browser cannot verify its certificate, so the console opens through the CLI." }
            p { "Ask an admin for the hub's pin, and run:" }
            pre { "postern login HOST:PORT --pin PIN\npostern console" }
            p.quiet { (html::prose("If an admin gave you a config, `postern console` is enough. With `--tls-cert`, the hub serves the console here.")) }
        }
    };
    (
        StatusCode::UNAUTHORIZED,
        html::stranger_page("How to sign in", body),
    )
        .into_response()
}
