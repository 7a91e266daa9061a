//! A call to a stand-in cloud, and its answer.

use std::collections::HashMap;
use std::net::SocketAddr;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Router};
use serde_json::Value;

use super::{Shared, State};

pub type Handler = fn(&mut State, &Request) -> Answer;

pub struct Request {
    pub from: SocketAddr,
    pub method: String,
    pub host: String,
    /// As it was sent, with no first slash.
    pub path: String,
    pub query: HashMap<String, String>,
    pub body: Bytes,
    headers: HeaderMap,
}

pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

pub fn routes(state: Shared, handler: Handler) -> Router {
    Router::new().fallback(
        async move |Extension(from): Extension<SocketAddr>, request: axum::extract::Request| {
            let (parts, body) = request.into_parts();
            let request = Request {
                from,
                method: parts.method.to_string(),
                host: parts.headers["host"]
                    .to_str()
                    .unwrap()
                    .trim_end_matches(":443")
                    .into(),
                path: parts.uri.path()[1..].into(),
                query: fields(parts.uri.query().unwrap_or_default().as_bytes()),
                body: to_bytes(body, usize::MAX).await.unwrap_or_default(),
                headers: parts.headers,
            };
            let answer = tokio::task::block_in_place(|| request.answer(&mut state.lock(), handler));
            let response = answer
                .headers
                .into_iter()
                .fold(Response::builder(), |it, (name, value)| {
                    it.header(name, value)
                });
            response
                .status(answer.status)
                .body(Body::from(answer.body))
                .unwrap()
        },
    )
}

pub fn fields(form: &[u8]) -> HashMap<String, String> {
    form_urlencoded::parse(form).into_owned().collect()
}

impl Request {
    fn answer(&self, state: &mut State, handler: Handler) -> Answer {
        let call = format!("{} {}/{}", self.method, self.host, self.path);
        let is_framed = !self.header("content-length").is_empty()
            || !self.header("transfer-encoding").is_empty();
        if self.method != "GET" && state.fails.is_some_and(|words| call.contains(words)) {
            return Answer::status(400);
        } else if ["POST", "PUT"].contains(&&*self.method) && !is_framed {
            return Answer::status(411);
        }
        let is_denied = state.denies_all
            && (call.contains("/compute/") || call.contains("/Microsoft.Compute/"));
        state.calls.push(call);
        if is_denied {
            return Answer::status(404);
        }
        handler(state, self)
    }

    /// Each part of the path, decoded.
    pub fn parts(&self) -> Vec<String> {
        let decode = |part: &str| {
            fields(format!("part={}", part.replace('+', "%2B")).as_bytes())
                .remove("part")
                .unwrap()
        };
        self.path.split('/').map(decode).collect()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }

    pub fn parameter(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    pub fn token(&self) -> &str {
        self.header("authorization")
            .strip_prefix("Bearer ")
            .unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The role of the edge's instance that calls, if one does.
    pub fn edge_role(&self) -> Option<&'static str> {
        [(crate::HUB, "hub"), (crate::GATEWAY, "gateway")]
            .into_iter()
            .find(|(address, _)| self.from.ip() == *address)
            .map(|it| it.1)
    }
}

impl Answer {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Vec::new(),
        }
    }

    pub fn bytes(body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: body.into(),
            ..Self::status(200)
        }
    }

    pub fn json(body: Value) -> Self {
        Self::bytes(body.to_string()).header("content-type", "application/json")
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }
}
