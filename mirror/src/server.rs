//! Speaks HTTP with a client.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{TryStreamExt, stream};
use http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE};
use http::request::Parts;
use http::response::Builder;
use http::{Method, Response, StatusCode};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::blobs::Blobs;
use crate::cache::Cache;
use crate::manifests::{DIGEST_HEADER, Manifests};
use crate::upstream::Upstream;
use crate::{
    Admission, BadRequest, Digest, Error, Gatekeeper, Object, Permit, Pull, Request, byte_range,
};

/// For the head of a request, and for a reply that is on its way out.
const BUFFER: usize = 64 << 10;
/// A connection that sends no whole request for this long is closed.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

type Reply = Response<BoxBody<Bytes, Error>>;

pub struct Mirror {
    manifests: Manifests,
    blobs: Blobs,
}

impl Mirror {
    /// The cache in `dir` takes `limit` bytes at most.
    pub fn new(dir: PathBuf, limit: u64) -> Result<Self, rustls::Error> {
        let (cache, upstream) = (Cache::open(dir, limit), Arc::new(Upstream::new()?));
        Ok(Self {
            manifests: Manifests::new(cache.clone(), upstream.clone()),
            blobs: Blobs::new(cache, upstream),
        })
    }

    /// Serves one client's connection to its end.
    pub async fn serve(&self, stream: TcpStream, gatekeeper: &dyn Gatekeeper) {
        // A request's body is never read.
        let answer = |request: http::Request<Incoming>| async {
            Ok::<_, Infallible>(self.answer(request.into_parts().0, gatekeeper).await)
        };
        let _ = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(BUFFER)
            .serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer))
            .await;
    }

    async fn answer(&self, request: Parts, gatekeeper: &dyn Gatekeeper) -> Reply {
        let target = request.uri.path_and_query().map_or("", |it| it.as_str());
        let pull = match Request::parse(&request.method, target) {
            Ok(Request::Pull(pull)) => pull,
            Ok(Request::Ping) => {
                return whole(
                    head(StatusCode::OK).header(CONTENT_TYPE, "application/json"),
                    "{}".into(),
                );
            }
            Err(why) => {
                gatekeeper.note_refusal(&why);
                return match why {
                    // Clients take this to mean that a registry lacks an optional API.
                    BadRequest::Unsupported => refusal(StatusCode::NOT_FOUND, "UNSUPPORTED", why),
                    BadRequest::Push => refusal(StatusCode::FORBIDDEN, "DENIED", why),
                    _ => refusal(StatusCode::BAD_REQUEST, "NAME_INVALID", why),
                };
            }
        };
        let permit = match gatekeeper.admit(&pull) {
            Admission::Serve(permit) => permit,
            Admission::Redirect => {
                return whole(
                    head(StatusCode::TEMPORARY_REDIRECT).header(LOCATION, pull.url_for_node()),
                    Bytes::new(),
                );
            }
            Admission::Refuse(why) => return refusal(StatusCode::FORBIDDEN, "DENIED", why),
        };
        let (outcome, if_missing) = match pull.object {
            Object::Blob(digest) => (
                self.blob(&request, permit.clone(), pull, digest).await,
                "BLOB_UNKNOWN",
            ),
            _ => (
                self.manifest(&request, &*permit, &pull).await,
                "MANIFEST_UNKNOWN",
            ),
        };
        outcome.unwrap_or_else(|failure| {
            permit.note_failure(&failure);
            let code = match failure {
                Error::NotFound => if_missing,
                Error::Unauthorized | Error::Forbidden(..) => "DENIED",
                Error::RateLimited => "TOOMANYREQUESTS",
                Error::Corrupt | Error::Unavailable(_) => "UNAVAILABLE",
            };
            refusal(failure.status(), code, failure)
        })
    }

    async fn manifest(
        &self,
        request: &Parts,
        permit: &dyn Permit,
        pull: &Pull,
    ) -> Result<Reply, Error> {
        let manifest = self.manifests.get(permit, pull).await?;
        permit.note_manifest(manifest.digests());
        if request.method == Method::GET {
            permit.note_sent(manifest.body.len() as u64);
        }
        let head = head(StatusCode::OK)
            .header(CONTENT_TYPE, manifest.media_type)
            .header(DIGEST_HEADER, manifest.digest().to_string());
        Ok(whole(head, manifest.body))
    }

    async fn blob(
        &self,
        request: &Parts,
        permit: Arc<dyn Permit>,
        pull: Pull,
        digest: Digest,
    ) -> Result<Reply, Error> {
        let blob = self.blobs.open(permit, pull, digest).await?;
        let len = blob.len;
        let (head, range) = match request
            .headers
            .get(RANGE)
            .and_then(|it| byte_range(it.to_str().ok()?, len))
        {
            None => (head(StatusCode::OK), 0..len),
            Some(none) if none.is_empty() => {
                let head = head(StatusCode::RANGE_NOT_SATISFIABLE)
                    .header(CONTENT_RANGE, format!("bytes */{len}"));
                return Ok(whole(head, Bytes::new()));
            }
            Some(part) => {
                let which = format!("bytes {}-{}/{len}", part.start, part.end - 1);
                (
                    head(StatusCode::PARTIAL_CONTENT).header(CONTENT_RANGE, which),
                    part,
                )
            }
        };
        let head = head
            .header(CONTENT_TYPE, "application/octet-stream")
            .header(CONTENT_LENGTH, range.end - range.start)
            .header(ACCEPT_RANGES, "bytes")
            .header(DIGEST_HEADER, digest.to_string());
        let (sender, chunks) = mpsc::channel(1);
        if request.method == Method::GET {
            tokio::spawn(blob.send(range, sender));
        }
        Ok(finish(
            head,
            StreamBody::new(ReceiverStream::new(chunks).map_ok(Frame::data)).boxed(),
        ))
    }
}

fn head(status: StatusCode) -> Builder {
    Response::builder()
        .status(status)
        .header("docker-distribution-api-version", "registry/2.0")
}

fn whole(head: Builder, body: Bytes) -> Reply {
    let head = head.header(CONTENT_LENGTH, body.len());
    finish(
        head,
        StreamBody::new(stream::iter([Ok(Frame::data(body))])).boxed(),
    )
}

fn refusal(status: StatusCode, code: &str, why: impl ToString) -> Reply {
    let body = json!({"errors": [{"code": code, "message": why.to_string()}]});
    whole(
        head(status).header(CONTENT_TYPE, "application/json"),
        body.to_string().into(),
    )
}

fn finish(head: Builder, body: BoxBody<Bytes, Error>) -> Reply {
    head.body(body)
        .expect("each header is made of checked ASCII")
}
