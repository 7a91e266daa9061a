//! Cookies, origins and headers: all that keeps another site, or a stranger, out of the console.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use super::{Visit, html};
use crate::Core;
use crate::api::Peer;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::Actor;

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
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// SameSite is not enough, since every port of a host is the same site.
pub async fn check_origin(request: Request, next: Next) -> Response {
    let scheme = if is_forwarded(&request) { "http" } else { "https" };
    let own = format!("{scheme}://{}", value(&request, header::HOST));
    match request.method() == Method::GET || value(&request, header::ORIGIN) == own {
        true => next.run(request).await,
        false => html::failure(None, Error::Denied("this form was not sent from the console".into())),
    }
}

pub async fn admit(core: Arc<Core>, peer: &Peer, path: &'static str, request: Request) -> Result<Visit> {
    let user = core.signed_in(cookie(&request)).await?;
    peer.welcome(Some(&user));
    let fields = match request.method() == Method::GET {
        true => query(&request),
        false => {
            let form = axum::body::to_bytes(request.into_body(), FORM_LIMIT).await;
            let form = form.map_err(|_| Error::OverLimit("the form is over the limit of 64 KiB".into()))?;
            form_urlencoded::parse(&form).into_owned().collect()
        }
    };
    Ok(Visit { core, actor: Actor::of(&user, peer.address), path, fields })
}

pub async fn sign_in(State(core): State<Arc<Core>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    let code = query(&request).into_iter().find(|(name, _)| name == "code").unwrap_or_default().1;
    let (name, flags) = (cookie_name(&request), cookie_flags(&request));
    match core.sign_in(&code, peer.address).await {
        Ok(secret) => ([(header::SET_COOKIE, format!("{name}={secret}; {flags}"))], Redirect::to("/")).into_response(),
        Err(error) => html::failure(None, core.refusals.note(peer.address, error)),
    }
}

pub async fn sign_out(State(core): State<Arc<Core>>, request: Request) -> Response {
    let cleared = format!("{}=; Max-Age=0; {}", cookie_name(&request), cookie_flags(&request));
    match core.sign_out(cookie(&request)).await {
        Ok(()) => ([(header::SET_COOKIE, cleared)], Redirect::to("/")).into_response(),
        Err(error) => html::failure(None, error),
    }
}

/// It came through `postern console`, to which the browser speaks plain HTTP.
fn is_forwarded(request: &Request) -> bool {
    request.extensions().get::<super::Forwarded>().is_some()
}

/// A browser shares cookies among a host's ports, and each port may be another hub's console.
fn cookie_name(request: &Request) -> String {
    format!("postern-{}", &hash(value(request, header::HOST))[..8])
}

fn cookie_flags(request: &Request) -> String {
    format!("Path=/; HttpOnly; SameSite=Strict{}", if is_forwarded(request) { "" } else { "; Secure" })
}

fn cookie(request: &Request) -> &str {
    let (name, pairs) = (cookie_name(request), value(request, header::COOKIE).split(';'));
    pairs.filter_map(|pair| pair.trim().split_once('=')).find(|(key, _)| *key == name).unwrap_or_default().1
}

fn query(request: &Request) -> Vec<(String, String)> {
    form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).into_owned().collect()
}

fn value(request: &Request, name: HeaderName) -> &str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
