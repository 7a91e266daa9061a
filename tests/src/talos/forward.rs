//! Passes a call on to the nodes in its `node` or `nodes` header.

use std::error::Error;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use postern_talos_api::API_PORT;
use postern_talos_api::messages::{Acknowledgement, Origin};
use prost::Message;
use tokio_rustls::TlsConnector;
use tonic::{Code, Status};

use super::pki::Authority;
use super::system::System;

/// A flag and a length come before each gRPC message.
const PREFIX: usize = 5;

pub enum Targets {
    /// A single node, whose reply is passed back unchanged.
    One(String),
    /// Their replies are joined, and each says whose it is.
    Many(Vec<String>),
}

/// The shape of every unary reply.
#[derive(Message)]
struct Replies {
    #[prost(bytes = "vec", repeated, tag = "1")]
    messages: Vec<Vec<u8>>,
}

/// None if this node answers by itself.
pub fn targets(system: &System, request: &Request) -> Result<Option<Targets>, Status> {
    let header = |name| -> Vec<String> {
        request
            .headers()
            .get_all(name)
            .iter()
            .filter_map(|value| value.to_str().ok().map(Into::into))
            .collect()
    };
    let (nodes, node) = (header("nodes"), header("node"));
    if !system.config().is_control_plane() {
        let own = [system.host.address.to_string(), system.hostname()];
        let is_local =
            nodes.len() < 2 && nodes.iter().chain(&node).all(|target| own.contains(target));
        return if is_local {
            Ok(None)
        } else {
            Err(Status::permission_denied("no request forwarding"))
        };
    }
    if nodes.is_empty() {
        return Ok(node.into_iter().next().map(Targets::One));
    }
    if request.uri().path().starts_with("/cosi.") {
        return Err(Status::invalid_argument(
            "resources cannot be asked of several nodes at once",
        ));
    }
    Ok(Some(Targets::Many(nodes)))
}

pub async fn call(
    system: &Arc<System>,
    role: &str,
    targets: Targets,
    request: Request,
) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let body = BodyExt::collect(body)
        .await
        .map_err(|cause| Status::cancelled(cause.to_string()))?
        .to_bytes();
    let ask = async |target: &str| {
        let outcome = exchange(system, role, target, &head.uri, body.clone()).await;
        outcome.unwrap_or_else(|cause| {
            Err(Status::unavailable(format!(
                "cannot reach {target}: {cause}"
            )))
        })
    };
    let targets = match targets {
        Targets::One(target) => return Ok(respond(ask(&target).await?)),
        Targets::Many(targets) => targets,
    };
    let (outcomes, is_stream) = (
        join_all(targets.iter().map(|target| ask(target))).await,
        head.uri.path().ends_with("/List"),
    );
    let mut all = Vec::new();
    for (hostname, outcome) in targets.into_iter().zip(outcomes) {
        let unwrap = |reply: &Vec<u8>| Replies::decode(&reply[..]).unwrap().messages;
        let (messages, error) = match outcome {
            Ok(messages) if is_stream => (messages, String::new()),
            Ok(replies) => (replies.iter().flat_map(unwrap).collect(), String::new()),
            Err(status) => (
                vec![vec![]],
                format!(
                    "rpc error: code = {:?} desc = {}",
                    status.code(),
                    status.message()
                ),
            ),
        };
        // The origin is field 1 of them all, and protobuf merges what is appended.
        let origin = Acknowledgement {
            origin: Some(Origin { hostname, error }),
        }
        .encode_to_vec();
        all.extend(
            messages
                .into_iter()
                .map(|message| [message, origin.clone()].concat()),
        );
    }
    Ok(respond(if is_stream {
        all
    } else {
        vec![Replies { messages: all }.encode_to_vec()]
    }))
}

/// The target's messages, or its refusal.
async fn exchange(
    system: &Arc<System>,
    role: &str,
    target: &str,
    uri: &Uri,
    body: Bytes,
) -> Result<Result<Vec<Vec<u8>>, Status>, Box<dyn Error + Send + Sync>> {
    let (config, caller) = (system.config(), system.clone());
    let own = (target == system.hostname()).then_some(system.host.address);
    let address = own
        .or(config.resolve(target).first().copied())
        .ok_or("no such host")?;
    let tcp =
        tokio::task::spawn_blocking(move || caller.connect((address, API_PORT).into())).await??;
    tcp.set_nonblocking(true)?;

    let authority = Authority::of(&config, "machine.ca");
    let mut tls = authority.client(Some(&authority.issue(role, &[])));
    tls.alpn_protocols = vec![b"h2".into()];
    let stream =
        TlsConnector::from(Arc::new(tls)).connect(target.to_owned().try_into()?, tcp.try_into()?);
    let stream: TokioIo<tokio_rustls::client::TlsStream<tokio::net::TcpStream>> =
        TokioIo::new(stream.await?);
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);

    let request = Request::post(format!("https://{target}{}", uri.path()))
        .header("content-type", "application/grpc");
    let (head, body) = sender
        .send_request(request.body(Full::new(body))?)
        .await?
        .into_parts();
    let body = BodyExt::collect(body).await?;
    let status = Status::from_header_map(body.trailers().unwrap_or(&head.headers))
        .ok_or("it gave no status")?;
    if status.code() != Code::Ok {
        return Ok(Err(Status::new(status.code(), status.message())));
    }
    let (mut bytes, mut messages) = (body.to_bytes(), Vec::new());
    while !bytes.is_empty() {
        let len = u32::from_be_bytes(bytes.split_to(PREFIX)[1..].try_into()?);
        messages.push(bytes.split_to(len as usize).to_vec());
    }
    Ok(Ok(messages))
}

fn respond(messages: Vec<Vec<u8>>) -> Response {
    let framed =
        |message: Vec<u8>| [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    let body = Body::from_stream(
        futures_util::stream::iter(messages).map(move |message| Ok::<_, Status>(framed(message))),
    );
    let body = Body::new(body.with_trailers(std::future::ready(Some(Ok(trailers)))));
    Response::builder()
        .header("content-type", "application/grpc")
        .body(body)
        .unwrap()
}
