//! Cookies, origins and headers: all that keeps another site, or a stranger, out of the console.

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use postern_model::Actor;
use postern_os::hash::sha256_hex;

use super::{Console, PageRequest, html};
use crate::base::error::{Error, Result};
use crate::shared::auth::Caller;
use crate::shared::connection::ConnectionGuard;

const FORM_LIMIT: usize = 64 << 10;
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
];

pub async fn add_headers(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// SameSite is not enough, since every port of a host is the same site.
pub async fn check_origin(request: Request, next: Next) -> Response {
    let scheme = if is_forwarded(&request) {
        "http"
    } else {
        "https"
    };
    let own = format!("{scheme}://{}", value(&request, header::HOST));
    if request.method() != Method::GET && value(&request, header::ORIGIN) != own {
        return html::failure(
            None,
            Error::Denied("this form was not sent from the console".into()),
        );
    }
    next.run(request).await
}

pub async fn admit(
    console: Console,
    connection: &ConnectionGuard,
    path: &'static str,
    request: Request,
) -> Result<PageRequest> {
    let Console { services, auth, .. } = console;
    let user = auth.console_user(cookie(&request)).await?;
    connection.admit_as(Caller::user(&user));
    let fields = if request.method() == Method::GET {
        query(&request)
    } else {
        let form = axum::body::to_bytes(request.into_body(), FORM_LIMIT).await;
        let form =
            form.map_err(|_| Error::OverLimit("the form is over the limit of 64 KiB".into()))?;
        form_urlencoded::parse(&form).into_owned().collect()
    };
    // The user's last form may have gone to another hub.
    auth.store.catch_up().await?;
    Ok(PageRequest {
        services,
        auth,
        actor: Actor::user(user, connection.address),
        path,
        fields,
    })
}

pub async fn sign_in(
    State(console): State<Console>,
    Extension(connection): Extension<ConnectionGuard>,
    request: Request,
) -> Response {
    let code = query(&request)
        .into_iter()
        .find(|(name, _)| name == "code")
        .unwrap_or_default()
        .1;

    match console
        .services
        .sign_ins
        .sign_in(&code, connection.address)
        .await
    {
        Ok(secret) => (
            [(header::SET_COOKIE, session_cookie(&request, &secret))],
            Redirect::to("/"),
        )
            .into_response(),
        Err(error) => html::failure(None, console.refusals.note(connection.address, error)),
    }
}

pub async fn sign_out(State(console): State<Console>, request: Request) -> Response {
    let cleared = format!(
        "{}=; Max-Age=0; {}",
        cookie_name(&request),
        cookie_flags(&request)
    );
    match console.services.sign_ins.sign_out(cookie(&request)).await {
        Ok(()) => ([(header::SET_COOKIE, cleared)], Redirect::to("/")).into_response(),
        Err(error) => html::failure(None, error),
    }
}

/// Whether the request came through `postern console`, to which the browser speaks plain HTTP.
pub fn is_forwarded(request: &Request) -> bool {
    request.extensions().get::<super::Forwarded>().is_some()
}

/// A browser shares cookies among a host's ports, and each port may be another hub's console.
fn cookie_name(request: &Request) -> String {
    format!("postern-{}", &sha256_hex(value(request, header::HOST))[..8])
}

fn cookie_flags(request: &Request) -> String {
    format!(
        "Path=/; HttpOnly; SameSite=Strict{}",
        if is_forwarded(request) {
            ""
        } else {
            "; Secure"
        }
    )
}

/// The value of a `Set-Cookie` header.
pub fn session_cookie(request: &Request, secret: &str) -> String {
    format!(
        "{}={secret}; {}",
        cookie_name(request),
        cookie_flags(request)
    )
}

fn cookie(request: &Request) -> &str {
    cookie_named(request, &cookie_name(request))
}

pub fn cookie_named<'a>(request: &'a Request, name: &str) -> &'a str {
    let pairs = value(request, header::COOKIE).split(';');
    pairs
        .filter_map(|pair| pair.trim().split_once('='))
        .find(|(key, _)| *key == name)
        .unwrap_or_default()
        .1
}

fn query(request: &Request) -> Vec<(String, String)> {
    form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect()
}

pub fn value(request: &Request, name: HeaderName) -> &str {
    request
        .headers()
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}
