//! A gateway's life: take what it needs, register, serve, and leave the host as it was.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use postern_os::StateDir;
use postern_proto::v1::{GatewayHello, GatewayStatus, GatewayUpdate, PodUpdate, SavedPods};
use postern_proto::{Snapshot, connect_any};
use postern_tunnel::net::gateway::DEVICE;
use postern_tunnel::{LastEndpoints, MAX_THREADS, PrivateKey, Socket, Tun};
use prost::Message;
use secrecy::SecretString;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::data_path::{DataPath, Parts};
use crate::dns::Upstream;
use crate::flow_file::FlowFile;
use crate::health::Health;
use crate::link::{self, HubEvent, ID, Link};
use crate::log::FlowLog;
use crate::restored_hub::RestoredHub;
use crate::saver::{SavedFile, Saver};
use crate::warning::Warning;
use crate::{HubAccess, Monitor, Settings, last_endpoints, siblings};

const CREDENTIAL: &str = "credential.key";
const WIREGUARD_KEY: &str = "wireguard.key";
const SIBLING_KEY: &str = "sibling.key";
/// The file with a complete `GatewayUpdate`, to start from while the hub is down.
const SNAPSHOT: SavedFile<GatewayUpdate> = SavedFile {
    name: "snapshot.pb",
    encode: GatewayUpdate::encode_to_vec,
    // An older snapshot would bring back rules and nodes that have been removed.
    must_be_current: true,
    warning: "cannot save the peers and policy, so after a restart nothing would pass until the hub answers",
};
const LAST_ENDPOINTS: SavedFile<Vec<LastEndpoints>> = SavedFile {
    name: last_endpoints::FILE,
    encode: |all| last_endpoints::encode(all),
    must_be_current: false,
    warning: "cannot save where the nodes are, so after a restart idle ones would come back late",
};
const PODS: SavedFile<SavedPods> = SavedFile {
    name: "pods.pb",
    encode: SavedPods::encode_to_vec,
    must_be_current: true,
    warning: "cannot save which pod is where, so after a restart rules for pods would wait for the hub",
};
/// How often temporary rules are expired and health is checked.
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
/// How long the last flow records are given to leave, at the end.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(200);

pub struct Gateway {
    settings: Settings,
    parts: Parts,
    monitor: Monitor,
}

impl Gateway {
    /// Takes the port and the device. Nothing lasts if this fails, or if the result is dropped.
    pub fn bind(settings: Settings) -> anyhow::Result<Self> {
        let listen = settings.wireguard_listen;
        let socket = Socket::bind(listen);
        let socket = socket.with_context(|| {
            format!("cannot listen for WireGuard on UDP {listen} (--wireguard-listen)")
        })?;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let queues = Tun::open_queues(
            DEVICE,
            settings.threads.unwrap_or_else(cores).clamp(1, MAX_THREADS),
        )?;
        let port = socket.local_addr()?.port();
        let listener = TcpListener::bind((listen.ip(), port)).with_context(|| {
            format!("cannot listen for other gateways on TCP {listen} (--wireguard-listen)")
        })?;
        let sockets = socket
            .into_group(queues.len())
            .context("cannot share the WireGuard port among threads")?;
        let pairs = queues.into_iter().zip(sockets).collect();
        let monitor = Monitor::new()?;
        let upstream = Upstream::new(&settings.dns_upstreams, monitor.dns.clone())?.into();
        Ok(Self {
            settings,
            parts: Parts {
                pairs,
                listener,
                upstream,
            },
            monitor,
        })
    }

    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// The id that the hub gave this gateway, if it has registered.
    pub fn id(&self) -> Option<String> {
        std::fs::read_to_string(self.settings.data_dir.join(ID))
            .ok()
            .map(|id| id.trim().into())
    }

    /// Serves until `stop` is ready.
    pub async fn run(self, hub: HubAccess, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (dir, credential) = self.join(&hub).await?;
        let id = self.id();
        let Self {
            settings,
            parts,
            monitor,
        } = self;
        let key = PrivateKey::from_bytes(dir.key(WIREGUARD_KEY)?);
        let endpoint = SocketAddr::new(settings.advertise, parts.listener.local_addr()?.port());
        let threads = parts.pairs.len();
        let sibling_key = siblings::Key::from_seed(&dir.key(SIBLING_KEY)?)?;
        let hello = GatewayHello {
            sibling_key: sibling_key.public(),
            wireguard_public_key: key.public().0.into(),
            endpoint: endpoint.to_string(),
            zone: settings.zone.clone().unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").into(),
            run_id: format!("{:016x}", fastrand::u64(..)),
            has_mirror: true,
        };

        let mut log = FlowLog::default();
        log.gateway = id;
        let mut warnings: Vec<Warning> = Vec::new();
        if let Some(path) = &settings.flow_log {
            warnings.push(FlowFile::open(path)?.follow(monitor.reader(&mut log, "file")));
        }
        let (status, status_watch) = watch::channel(GatewayStatus {
            is_ready: Some(false),
            ..Default::default()
        });
        let (event_sender, mut events) = mpsc::channel(1);
        let mut tasks = JoinSet::new();
        tasks.spawn(monitor.clone().follow(monitor.reader(&mut log, "metrics")));
        tasks.spawn(
            Link {
                hub,
                dir: dir.clone(),
                credential,
                hello,
                status: status_watch,
                flows: monitor.reader(&mut log, "hub"),
                events: event_sender,
                is_connected: monitor.hub.clone(),
            }
            .run(),
        );

        let mut stop = std::pin::pin!(stop);
        let mut restored = RestoredHub::default();
        let saved_pods = dir
            .read(PODS.name)?
            .and_then(|bytes| SavedPods::decode(&bytes[..]).ok());
        let mut early_pods = saved_pods.unwrap_or_default().clusters;
        let everything = match load_snapshot(&dir)? {
            Some(saved) => saved,
            None => tokio::select! {
                first = first_update(&mut events, &mut early_pods) => restored.amend_everything(&Snapshot::default(), first?),
                () = &mut stop => return Ok(()),
            },
        };
        let mut path = DataPath::start(
            parts,
            (key, sibling_key),
            everything,
            dir.clone(),
            &settings,
            log,
        )
        .await?;
        early_pods
            .into_iter()
            .for_each(|update| path.placements.apply(update));
        path.reconnect(last_endpoints::load(&dir)).await?;
        let snapshots = Saver::start(dir.clone(), SNAPSHOT);
        snapshots.save(path.snapshot.everything());
        let pods = Saver::start(dir.clone(), PODS);
        let mut are_pods_saved = false;
        let endpoints = Saver::start(dir, LAST_ENDPOINTS);
        warnings
            .extend([&snapshots.warning, &endpoints.warning, &pods.warning].map(Warning::clone));
        let mut health_ticks = tokio::time::interval(HEALTH_INTERVAL);
        let mut status_ticks = tokio::time::interval(STATUS_INTERVAL);
        let mut health = Health {
            is_starting: true,
            ..Health::default()
        };
        let mut counts = GatewayStatus::default();
        tracing::info!(%endpoint, threads, "the gateway has started, and is testing itself");
        loop {
            tokio::select! {
                () = &mut stop => break,
                _ = health_ticks.tick() => {
                    path.expire_rules().await?;
                    let mut now = path.health();
                    now.warnings.extend(warnings.iter().filter_map(Warning::get));
                    if now != health {
                        path.announce_readiness(now.is_ready()).await?;
                        monitor.note_health(&now);
                        now.log_changes_since(&health);
                        health = now;
                        publish(&status, &counts, &health);
                    }
                }
                _ = status_ticks.tick() => {
                    counts = GatewayStatus { withheld_nodes: counts.withheld_nodes, ..path.collect_status().await? };
                    monitor.tunnels.set(counts.live_nodes.len() as i64);
                    publish(&status, &counts, &health);
                    endpoints.save_if_changed(path.last_endpoints().await?);
                    if !std::mem::replace(&mut are_pods_saved, true) {
                        pods.save(path.placements.to_saved());
                    }
                }
                Some(event) = events.recv() => {
                    path.apply(match event {
                        HubEvent::Pods(update) => {
                            path.place_pods(update).await?;
                            are_pods_saved = false;
                            continue;
                        }
                        HubEvent::Changes(changes) => restored.amend(&path.snapshot, changes),
                        HubEvent::Everything(everything) => {
                            path.snapshot.changes_to(restored.amend_everything(&path.snapshot, everything))
                        }
                        HubEvent::UnknownGateway => {
                            path.snapshot.changes_to(GatewayUpdate { peers: vec![], siblings: Some(Default::default()), ..path.snapshot.everything() })
                        }
                    }).await?;
                    snapshots.save(path.snapshot.everything());
                    counts.withheld_nodes = restored.withheld.iter().cloned().collect();
                    publish(&status, &counts, &health);
                }
            }
        }
        monitor.note_health(&Health {
            faults: vec!["it is stopping".into()],
            ..health
        });
        endpoints.save_if_changed(path.last_endpoints().await?);
        pods.save(path.placements.to_saved());
        path.stop().await?;
        tokio::time::sleep(SHUTDOWN_GRACE).await;
        snapshots.finish().await?;
        pods.finish().await?;
        Ok(endpoints.finish().await?)
    }

    /// Opens the data folder. A new gateway reaches the hub first, so that a wrong address leaves nothing behind.
    async fn join(&self, hub: &HubAccess) -> anyhow::Result<(Arc<StateDir>, SecretString)> {
        let mut channel = None;
        if self.id().is_none() {
            ensure!(
                hub.token.is_some(),
                "a new gateway needs --token; `postern tokens create --gateway` makes one"
            );
            channel = Some(connect_any(&hub.addresses, hub.pin).await?);
        }
        let dir = StateDir::open(&self.settings.data_dir)?;
        let credential = postern_proto::token::format(
            postern_proto::token::Kind::Gateway,
            &dir.key(CREDENTIAL)?,
        );
        if let Some(channel) = channel {
            link::register(channel, hub, &credential, &dir).await?;
        }
        Ok((dir.into(), credential))
    }
}

fn load_snapshot(dir: &StateDir) -> anyhow::Result<Option<GatewayUpdate>> {
    let Some(bytes) = dir.read(SNAPSHOT.name)? else {
        tracing::info!("no peers and policy are saved, so nothing passes until the hub sends them");
        return Ok(None);
    };
    // A file that is cut off between two fields still decodes. It holds no peer without its policy, since policies come
    // first.
    let saved = GatewayUpdate::decode(&bytes[..])
        .ok()
        .filter(|saved| saved.tunnel_range.parse::<ipnet::Ipv4Net>().is_ok());
    if saved.is_none() {
        tracing::warn!(
            "{} is damaged, so nothing passes until the hub sends it again",
            dir.join(SNAPSHOT.name).display()
        );
    }
    Ok(saved)
}

/// The updates of pods that come before it are added to `pods`.
async fn first_update(
    events: &mut mpsc::Receiver<HubEvent>,
    pods: &mut Vec<PodUpdate>,
) -> anyhow::Result<GatewayUpdate> {
    loop {
        match events
            .recv()
            .await
            .context("the link to the hub has stopped")?
        {
            HubEvent::Everything(everything) => return Ok(everything),
            HubEvent::Pods(update) => pods.push(update),
            HubEvent::Changes(_) | HubEvent::UnknownGateway => {}
        }
    }
}

fn publish(status: &watch::Sender<GatewayStatus>, counts: &GatewayStatus, health: &Health) {
    let new = GatewayStatus {
        problem: health.problem(),
        is_ready: Some(health.is_ready()),
        ..counts.clone()
    };
    status.send_if_modified(|old| std::mem::replace(old, new) != *old);
}
