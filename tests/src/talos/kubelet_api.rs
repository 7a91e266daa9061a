//! As much of the kubelet's API as `kubectl logs` and `kubectl exec` need. Every command is `cat`.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{any, get};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::pki::{Authority, Identity};
use super::system::System;

pub const PORT: u16 = 10_250;
/// From RFC 6455.
const WEBSOCKET_GUID: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

// WebSocket's opcodes.
const CONTINUATION: u8 = 0;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;

// A message's first byte names its channel.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const OUTCOME: u8 = 3;
const END_OF_CHANNEL: u8 = 255;

type Socket = TokioIo<Upgraded>;

pub fn serve(system: &System) {
    let tls =
        Authority::of(&system.config(), "cluster.ca").server(&Identity::self_signed("kubelet"));
    let routes = Router::new()
        .route("/containerLogs/{*container}", get(logs))
        .route("/exec/{*container}", any(exec));
    system.serve(PORT, tls, routes, |_| true);
}

async fn logs(uri: Uri) -> Body {
    let last = if has(&uri, "follow=true") {
        u64::MAX
    } else {
        1
    };
    Body::from_stream(stream::iter(1..=last).then(async |number| {
        tokio::time::sleep(Duration::from_millis(200)).await;
        Ok::<_, Infallible>(format!("line {number}\n"))
    }))
}

async fn exec(request: Request) -> Result<Response, StatusCode> {
    let key = request
        .headers()
        .get("sec-websocket-key")
        .ok_or(StatusCode::BAD_REQUEST)?;
    let proof = digest(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[key.as_bytes(), WEBSOCKET_GUID.as_bytes()].concat(),
    );
    let has_input = has(request.uri(), "input=1");
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            let _ = echo(&mut TokioIo::new(upgraded), has_input).await;
        }
    });
    let reply = Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-accept", BASE64_STANDARD.encode(proof))
        .header("sec-websocket-protocol", "v5.channel.k8s.io");
    Ok(reply.body(Body::empty()).unwrap())
}

fn has(uri: &Uri, parameter: &str) -> bool {
    uri.query()
        .unwrap_or_default()
        .split('&')
        .any(|pair| pair == parameter)
}

async fn echo(socket: &mut Socket, mut has_input: bool) -> io::Result<()> {
    while has_input {
        let (opcode, payload) = receive(socket).await?;
        match (opcode, &payload[..]) {
            (BINARY, [STDIN, input @ ..]) | (CONTINUATION, input) => {
                send(socket, BINARY, &[&[STDOUT], input].concat()).await?;
            }
            (BINARY, [END_OF_CHANNEL, STDIN]) | (CLOSE, _) => has_input = false,
            (PING, _) => send(socket, PONG, &payload).await?,
            _ => {}
        }
    }
    send(
        socket,
        BINARY,
        &[&[OUTCOME], &br#"{"status": "Success"}"#[..]].concat(),
    )
    .await?;
    send(socket, CLOSE, &1000_u16.to_be_bytes()).await?;
    // To close with bytes unread would reset the connection, and could lose the outcome.
    while receive(socket).await?.0 != CLOSE {}
    Ok(())
}

async fn receive(socket: &mut Socket) -> io::Result<(u8, Vec<u8>)> {
    let opcode = socket.read_u8().await? & 0x0f;
    let len = match socket.read_u8().await? & 0x7f {
        126 => socket.read_u16().await?.into(),
        127 => socket.read_u64().await? as usize,
        len => len.into(),
    };
    let (mask, mut payload) = (socket.read_u32().await?.to_be_bytes(), vec![0; len]);
    socket.read_exact(&mut payload).await?;
    payload
        .iter_mut()
        .zip(mask.iter().cycle())
        .for_each(|(byte, mask)| *byte ^= mask);
    Ok((opcode, payload))
}

async fn send(socket: &mut Socket, opcode: u8, payload: &[u8]) -> io::Result<()> {
    let len = match payload.len() {
        len @ ..126 => vec![len as u8],
        len @ ..65_536 => [&[126], &(len as u16).to_be_bytes()[..]].concat(),
        len => [&[127], &(len as u64).to_be_bytes()[..]].concat(),
    };
    socket
        .write_all(&[&[0x80 | opcode], &len[..], payload].concat())
        .await?;
    socket.flush().await
}
