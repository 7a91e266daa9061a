//! Calls to a cloud's instance metadata service.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_LIMIT: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Metadata {
    pub address: SocketAddr,
    timeout: Duration,
}

impl Metadata {
    pub fn at(address: SocketAddr) -> Self {
        Self {
            address,
            timeout: TIMEOUT,
        }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub async fn ask(
        self,
        method: Method,
        path: &str,
        header: (&str, &str),
        body: &str,
    ) -> anyhow::Result<String> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("host", self.address.to_string())
            .header("content-length", body.len())
            .header(header.0, header.1)
            .body(Full::new(Bytes::from(body.to_owned())))?;
        let outcome = tokio::time::timeout(self.timeout, self.send(request)).await;
        outcome
            .unwrap_or_else(|_| Err(anyhow!("no answer; is POSTERN_PLATFORM right?")))
            .with_context(|| format!("cannot read the instance metadata at {}", self.address))
    }

    async fn send(self, request: Request<Full<Bytes>>) -> anyhow::Result<String> {
        let stream = TokioIo::new(TcpStream::connect(self.address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let path = request.uri().path().to_owned();
        let reply = sender.send_request(request).await?;
        ensure!(
            reply.status().is_success(),
            "{path} answers {}",
            reply.status()
        );
        let body = Limited::new(reply.into_body(), REPLY_LIMIT)
            .collect()
            .await
            .map_err(|cause| anyhow!(cause))?;
        Ok(String::from_utf8_lossy(&body.to_bytes()).trim().into())
    }
}

/// Calls `probe` until it finds something.
pub async fn poll<T>(interval: Duration, probe: impl AsyncFn() -> Option<T>) -> T {
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        tokio::time::sleep(interval).await;
    }
}
