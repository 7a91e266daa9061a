//! HTTPS to AWS. It follows no redirect.

use std::time::Duration;

use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::{Error, root_cause};

/// Shared among a host's addresses. It leaves a call the time to try again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Transport(Client<HttpsConnector<HttpConnector>, String>);

impl Transport {
    pub fn new() -> Result<Self, Error> {
        let no_roots = |cause| {
            Error::Unavailable(format!(
                "there are no CA certificates to check AWS with: {cause}"
            ))
        };
        let tls =
            HttpsConnectorBuilder::new().with_provider_and_native_roots(postern_proto::crypto());
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = tls
            .map_err(no_roots)?
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        Ok(Self(
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(connector),
        ))
    }

    /// Returns the reply, which may have up to `limit` bytes, or why none came.
    pub async fn send(
        &self,
        request: Request<String>,
        limit: usize,
    ) -> Result<(StatusCode, String), String> {
        let (head, body) = self
            .0
            .request(request)
            .await
            .map_err(|cause| root_cause(&cause))?
            .into_parts();
        let body = Limited::new(body, limit)
            .collect()
            .await
            .map_err(|cause| cause.to_string())?;
        Ok((
            head.status,
            String::from_utf8_lossy(&body.to_bytes()).into_owned(),
        ))
    }
}
