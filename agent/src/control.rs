//! `status` and `down`: a socket in the state folder, one line in and one answer out.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use postern_os::StateDir;
use postern_os::environment::HOST_STATE_DIR;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::settings::{DEFAULT_STATE_DIR, state_dir};
use crate::state::{Shared, State, WIREGUARD_KEY};

const SOCKET: &str = "control.sock";
const DONE: &str = "the tunnel, its routes and its firewall are removed\n";

pub struct Server(Option<UnixListener>);

pub struct DownRequest(UnixStream);

impl Server {
    /// A full or read-only disk may not take the socket. The tunnel must run all the same.
    pub fn bind(dir: &StateDir) -> anyhow::Result<Self> {
        use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let path = dir.join(SOCKET);
        let listener = match dir.remove(SOCKET).and_then(|()| UnixListener::bind(&path)) {
            Err(cause)
                if matches!(
                    cause.kind(),
                    StorageFull | QuotaExceeded | ReadOnlyFilesystem
                ) =>
            {
                tracing::error!(
                    "`status` and `down` will not work: cannot listen at {}: {cause}",
                    path.display()
                );
                return Ok(Self(None));
            }
            listener => listener.with_context(|| format!("cannot listen at {}", path.display()))?,
        };
        std::fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Self(Some(listener)))
    }

    /// Answers `status`, until it is asked `down`.
    pub async fn serve(&self, state: &Shared) -> DownRequest {
        let Some(listener) = &self.0 else {
            return std::future::pending().await;
        };
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                continue;
            };
            let mut request = String::new();
            let _ = tokio::time::timeout(
                Duration::from_secs(1),
                (&mut stream).take(64).read_to_string(&mut request),
            )
            .await;
            let answer = match request.as_str() {
                "down" => return DownRequest(stream),
                "status json" => format!("{:#}\n", report(&state.borrow())),
                _ => as_text(&report(&state.borrow())),
            };
            let _ = stream.write_all(answer.as_bytes()).await;
        }
    }
}

impl DownRequest {
    pub async fn answer(mut self, outcome: anyhow::Result<()>) -> anyhow::Result<()> {
        let answer = outcome
            .as_ref()
            .map_or_else(|cause| format!("{cause:#}"), |()| DONE.into());
        let _ = self.0.write_all(answer.as_bytes()).await;
        outcome
    }
}

pub async fn status(json: bool) -> anyhow::Result<String> {
    let (dir, request) = (
        find_state_dir(),
        if json { "status json" } else { "status" },
    );
    ask(&dir, request)
        .await?
        .with_context(|| format!("no agent is running with its state in {}", dir.display()))
}

pub async fn down() -> anyhow::Result<String> {
    let dir = find_state_dir();
    match ask(&dir, "down").await? {
        Some(failure) if failure != DONE => bail!("{failure}"),
        Some(_) => {}
        None => crate::network::take_down(&StateDir::open(&dir)?)?,
    }
    Ok(DONE.into())
}

/// A shell does not have the service's environment, so both usual places are tried.
fn find_state_dir() -> PathBuf {
    let was_used = |dir: &PathBuf| dir.join(WIREGUARD_KEY).try_exists().unwrap_or(true);
    let used = || {
        [DEFAULT_STATE_DIR, HOST_STATE_DIR]
            .map(PathBuf::from)
            .into_iter()
            .find(was_used)
    };
    state_dir()
        .or_else(used)
        .unwrap_or(DEFAULT_STATE_DIR.into())
}

/// `None` if no agent is running.
async fn ask(dir: &std::path::Path, request: &str) -> anyhow::Result<Option<String>> {
    let mut stream = match UnixStream::connect(dir.join(SOCKET)).await {
        Err(cause)
            if matches!(
                cause.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
            ) =>
        {
            return Ok(None);
        }
        stream => stream.with_context(|| {
            format!("cannot reach the agent in {}; are you root?", dir.display())
        })?,
    };
    stream.write_all(request.as_bytes()).await?;
    stream.shutdown().await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok(Some(answer))
}

fn report(state: &State) -> serde_json::Value {
    let (node, wanted) = (state.hub.as_ref().ok(), state.wanted.admitted());
    let gateway = state.tunnel.clone().ok().flatten();
    json!({
        "status": state.line(),
        "connected": node.is_some(),
        "id": node.map(|node| &node.node_id),
        "name": node.map(|node| &node.name),
        "cluster": node.map(|node| &node.cluster),
        "state": node.map(|node| &node.state),
        "fingerprint": state.fingerprint,
        "way_out": state.wanted.name(),
        "tunnel_up": state.tunnel_is_up(),
        "tunnel_address": wanted.map(|wanted| &wanted.address),
        "resolver": wanted.map(|wanted| &wanted.resolver),
        "gateway": gateway.and_then(|gateway| gateway.endpoint).map(|endpoint| endpoint.to_string()),
        "seconds_since_handshake": gateway.and_then(|gateway| gateway.since_handshake).map(|age| age.as_secs()),
        "path_mtu": gateway.map(|gateway| gateway.mtu),
        "long_packet_mtu": gateway.and_then(|gateway| gateway.long_mtu),
        "bytes_sent": gateway.map(|gateway| gateway.bytes_sent),
        "bytes_received": gateway.map(|gateway| gateway.bytes_received),
    })
}

fn as_text(report: &serde_json::Value) -> String {
    let fields = report
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null());
    let line = |(name, value): (&String, &serde_json::Value)| {
        let value = value
            .as_str()
            .map_or_else(|| value.to_string(), postern_os::text::printable);
        format!("{:24}{value}\n", name.replace('_', " "))
    };
    fields.map(line).collect()
}
