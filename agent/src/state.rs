//! What the agent knows, and the one line that says what it is doing.

use std::convert::Infallible;

use postern_os::StateDir;
use postern_os::text::printable;
use postern_proto::v1::Assignment;
use postern_tunnel::{PeerStats, PrivateKey};
use tokio::sync::watch;

use crate::cloud::Notice;
use crate::settings::Settings;
use crate::way_out::WayOut;

pub const WIREGUARD_KEY: &str = "wireguard.key";
/// The file of saved tunnel settings, so that the tunnel comes back after a restart, with the hub down.
pub const TUNNEL_SETTINGS: &str = "tunnel.pb";

pub type Shared = watch::Sender<State>;

pub struct State {
    pub wireguard_key: PrivateKey,
    /// The fingerprint of the enrolment key, if that is in use.
    pub fingerprint: Option<String>,
    /// What the hub wants, while it is connected; or why it is not.
    pub hub: Result<Assignment, String>,
    pub wanted: WayOut,
    pub tunnel: Result<Option<PeerStats>, String>,
    /// The progress of giving Talos its config.
    pub config: Option<String>,
    /// Set once the cloud has said that it will take the machine away.
    pub notice: Option<Notice>,
}

impl State {
    pub fn load(dir: &StateDir, settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self {
            wireguard_key: PrivateKey::from_bytes(dir.key(WIREGUARD_KEY)?),
            fingerprint: None,
            hub: Err("connecting".into()),
            // What the hub last said is newer than the settings.
            wanted: dir
                .read(TUNNEL_SETTINGS)?
                .map_or_else(|| settings.way_out.clone(), |saved| WayOut::decode(&saved)),
            tunnel: Ok(None),
            config: None,
            notice: None,
        })
    }

    pub fn tunnel_is_up(&self) -> bool {
        matches!(
            self.tunnel,
            Ok(Some(PeerStats {
                since_handshake: Some(_),
                is_silent: false,
                ..
            }))
        )
    }

    pub fn gateway_is_silent(&self) -> bool {
        matches!(
            self.tunnel,
            Ok(Some(PeerStats {
                is_silent: true,
                ..
            }))
        )
    }

    pub fn line(&self) -> String {
        let line = match &self.hub {
            Err(why) if self.tunnel_is_up() => {
                format!("the tunnel is up; waiting for the hub: {why}")
            }
            Err(why) => format!("waiting for the hub: {why}"),
            Ok(Assignment {
                name,
                state,
                reason,
                ..
            }) if state == "pending" => {
                let fingerprint = self.fingerprint.as_deref().unwrap_or("unknown");
                format!(
                    "waiting for approval ({reason}); fingerprint {fingerprint}; run: postern nodes approve {name}"
                )
            }
            Ok(assignment) if !assignment.is_admitted() => {
                format!(
                    "{} is {}, and has no tunnel ({})",
                    assignment.name, assignment.state, assignment.reason
                )
            }
            Ok(assignment) => self.line_when_admitted(assignment),
        };
        match &self.tunnel {
            Err(why) if !self.hub.as_ref().is_ok_and(Assignment::is_admitted) => {
                printable(&format!("{line}; its routes are not in place: {why}"))
            }
            _ => printable(&line),
        }
    }

    fn line_when_admitted(&self, Assignment { name, tunnel, .. }: &Assignment) -> String {
        match (tunnel, &self.tunnel, &self.config) {
            (_, Err(why), _) => format!("waiting to set the tunnel up: {why}"),
            (Some(tunnel), ..) if !self.tunnel_is_up() => match tunnel.gateways.first() {
                Some(gateway) => format!(
                    "waiting for a handshake with the gateway at UDP {}",
                    gateway.endpoint
                ),
                None => "waiting for a gateway to connect to the hub".into(),
            },
            (.., Some(progress)) => progress.clone(),
            (Some(tunnel), ..) => format!(
                "{name} is up at {}; its resolver is {}",
                tunnel.address, tunnel.resolver
            ),
            (None, ..) => format!("{name} is up, with no tunnel: its cluster bypasses the gateway"),
        }
    }
}

/// Calls `say` with the status line, now and whenever it changes.
pub async fn watch_status_line(state: &Shared, mut say: impl AsyncFnMut(&str)) -> Infallible {
    let mut changes = state.subscribe();
    let mut said = String::new();
    loop {
        let line = changes.borrow_and_update().line();
        if line != said {
            say(&line).await;
            said = line;
        }
        let _ = changes.changed().await;
    }
}

pub async fn log_status(state: &Shared) -> Infallible {
    watch_status_line(state, async |line| tracing::info!("{line}")).await
}
