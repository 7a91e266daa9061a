//! Starting a hub, and keeping it running.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ipnet::Ipv4Net;
use postern_proto::token::{self, Kind};
use postern_proto::v1::CreateTokenRequest;
use postern_proto::{Pin, StateDir};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpListener;

use crate::alerts::Webhook;
use crate::backups::{Backups, Key, Place, RESTORED_AT};
use crate::keys::{Keys, Sealer, hash};
use crate::roles::UserRole;
use crate::store::{Actor, FlowStore, Store, Tx, UserRecord};
use crate::{Core, Monitor, Settings, api, console, infra, reconcile};

pub const STORE: &str = "hub.db";
const FLOWS: &str = "flows.db";
pub const SECRETS_KEY: &str = "secrets.key";
const ADMIN: &str = "admin.yaml";
const DEFAULT_TUNNEL_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
/// Twice the longest that an agent waits between two attempts.
const SECONDS_FOR_NODES_TO_RETURN: i64 = 30;

pub struct Listeners {
    node: TcpListener,
    operator: TcpListener,
}

pub struct Hub {
    core: Arc<Core>,
    listeners: Listeners,
    webhook: Option<Webhook>,
    _dir: StateDir,
}

impl Listeners {
    /// Comes before anything is written, so that a port in use changes nothing.
    pub async fn bind(settings: &Settings) -> anyhow::Result<Self> {
        let bind = async |address: SocketAddr, flag: &str| {
            TcpListener::bind(address).await.with_context(|| format!("cannot listen on TCP {address} ({flag})"))
        };
        let node = bind(settings.node_listen, "--node-listen").await?;
        Ok(Self { node, operator: bind(settings.operator_listen, "--operator-listen").await? })
    }
}

impl Hub {
    pub async fn open(settings: &Settings, listeners: Listeners) -> anyhow::Result<Self> {
        let given_key = settings.secrets_key_file.as_deref().map(read_key).transpose()?;
        let webhook = settings.webhook.as_ref().map(|(url, secret_file)| Webhook::new(url, secret_file)).transpose()?;
        let team_tls = settings.tls.as_ref().map(|(chain, key)| console::tls(chain, key)).transpose()?;
        let dir = StateDir::open(&settings.data_dir)?;
        if given_key.is_none() && dir.join(STORE).exists() && !dir.join(SECRETS_KEY).exists() {
            bail!(
                "{} is missing; put it back, or name the store's key with --secrets-key-file",
                dir.join(SECRETS_KEY).display()
            );
        }
        let secrets_key = given_key.map_or_else(|| dir.key(SECRETS_KEY), Ok)?;
        let sealer = Sealer::new(&secrets_key);

        let store = Store::open(&dir.join(STORE), sealer.clone()).await?;
        let mut tx = store.write().await?;
        let keys = Keys::load(&mut tx, sealer).await?;
        let (pin, tunnel_range) = (keys.pin()?, tunnel_range(&mut tx, settings.tunnel_range).await?);
        let operator_address = operator_address(settings, listeners.operator.local_addr()?);
        if settings.new_admin || tx.users().await?.is_empty() {
            write_admin(&mut tx, &dir, &operator_address, pin).await?;
        }
        tx.note_start().await?;
        let is_restored = tx.remove_setting(RESTORED_AT).await?;
        infra::note_interrupted(&mut tx).await?;
        tx.commit().await?;

        let core = Core {
            store,
            flows: FlowStore::open(&dir.join(FLOWS), settings.flow_retention, settings.flow_max_records).await?,
            keys,
            pin,
            address: SocketAddr::new(settings.advertise, listeners.node.local_addr()?.port()),
            operator_address,
            started_at: postern_proto::text::now(),
            tunnel_range,
            aws: Default::default(),
            challenges: Default::default(),
            attempts: Default::default(),
            presence: Default::default(),
            refusals: Default::default(),
            relays: Default::default(),
            connections: Default::default(),
            infra: infra::Runner::new(&settings.infra, dir.join("infra"))?,
            sign_ins: Default::default(),
            team_tls,
            clouds: Default::default(),
            backups: Backups {
                place: settings.backup_to.clone().unwrap_or(Place::Folder(std::path::absolute(dir.join("backups"))?)),
                key: Key::new(secrets_key),
                scratch: settings.data_dir.clone(),
                schedule: settings.backups,
                turn: Default::default(),
            },
            denied_registries: Default::default(),
            gateways_wait_until: if is_restored { postern_proto::text::now() + SECONDS_FOR_NODES_TO_RETURN } else { 0 },
        };
        Ok(Self { core: core.into(), listeners, webhook, _dir: dir })
    }

    pub fn monitor(&self) -> Monitor {
        Monitor(self.core.clone())
    }

    /// How a gateway in this process reaches the hub.
    pub fn local_access(&self) -> anyhow::Result<(SocketAddr, Pin)> {
        let mut address = self.listeners.node.local_addr()?;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Ok((address, self.core.pin))
    }

    /// A join token for such a gateway, unless it has an id that the hub still knows.
    pub async fn local_gateway_token(&self, id: Option<&str>) -> anyhow::Result<Option<SecretString>> {
        if self.core.list_gateways().await?.iter().any(|gateway| Some(gateway.id.as_str()) == id) {
            return Ok(None);
        }
        let request = CreateTokenRequest { gateway: true, uses: 1, ttl_seconds: 60, ..CreateTokenRequest::default() };
        Ok(Some(self.core.create_token(&Actor::new("hub", None), request).await?.token.into()))
    }

    /// Serves until `stop` is ready.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (core, Listeners { node, operator }) = (&self.core, self.listeners);
        let (for_nodes, for_operators) = (api::for_nodes(core)?, api::for_operators(core)?);
        tracing::info!(nodes = %core.address, operators = %operator.local_addr()?, pin = %core.pin, "the hub is ready");
        let note_alive = async || {
            let mut tx = core.store.write().await?;
            tx.note_alive().await?;
            tx.commit().await
        };
        tokio::select! {
            () = stop => {}
            () = api::serve(node, for_nodes) => {}
            () = api::serve(operator, for_operators) => {}
            () = reconcile::run(core) => {}
            () = core.connections.keep_closing_old() => {}
            () = every(1, async || core.refusals.flush(&core.store).await) => {}
            () = every(30, &note_alive) => {}
            () = every(60, async || core.flows.drop_old().await) => {}
            () = backing_up(core.clone()) => {}
            () = core.keep_sending_alerts(self.webhook.as_ref()) => {}
            () = every(60 * 60, async || core.prune().await) => {}
            () = every(5, async || core.check_drift_when_due().await) => {}
        }
        core.infra.stop().await;
        Ok(note_alive().await?)
    }
}

pub fn read_key(path: &std::path::Path) -> anyhow::Result<[u8; 32]> {
    let key = std::fs::read(path).and_then(|text| StateDir::parse_key(&text));
    key.with_context(|| format!("cannot read the secrets key {}; `openssl rand -hex 32` makes one", path.display()))
}

async fn every(seconds: u64, chore: impl AsyncFn() -> crate::error::Result<()>) {
    loop {
        if let Err(cause) = chore().await {
            tracing::error!("{cause}");
        }
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
}

/// On a task of its own, since it blocks now and then.
async fn backing_up(core: Arc<Core>) {
    let mut task = tokio::task::JoinSet::new();
    task.spawn(async move { core.keep_backing_up().await });
    task.join_next().await;
}

async fn tunnel_range(tx: &mut Tx, wanted: Option<Ipv4Net>) -> anyhow::Result<Ipv4Net> {
    let Some(stored) = tx.setting("tunnel_range").await? else {
        let range = wanted.unwrap_or(DEFAULT_TUNNEL_RANGE);
        tx.set_setting("tunnel_range", &range.to_string()).await?;
        return Ok(range);
    };
    let stored = stored.parse()?;
    ensure!(
        wanted.is_none_or(|wanted| wanted == stored),
        "--tunnel-range cannot change: nodes' configs rest on {stored}"
    );
    Ok(stored)
}

fn operator_address(settings: &Settings, listening: SocketAddr) -> String {
    let with_port = |host: IpAddr| SocketAddr::new(host, listening.port()).to_string();
    match settings.operator_advertise.as_deref().map(|host| (host, host.parse())) {
        Some((_, Ok(address))) => with_port(address),
        Some((host, _)) if host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => host.into(),
        Some((host, _)) => format!("{host}:{}", listening.port()),
        None if listening.ip().is_unspecified() => with_port(settings.advertise),
        None => listening.to_string(),
    }
}

/// The file is written before the commit. After a crash between the two, the next start does both again.
async fn write_admin(tx: &mut Tx, dir: &StateDir, address: &str, pin: Pin) -> anyhow::Result<()> {
    let token = token::generate(Kind::User);
    let config = serde_json::json!({"hub": address, "pin": pin.to_string(), "token": token.expose_secret()});
    dir.write(ADMIN, postern_talos::yaml::emit(&[config.into()]).as_bytes())?;
    tx.save_user(&UserRecord { name: "admin".into(), role: UserRole::Admin, hash: hash(token.expose_secret()) })
        .await?;
    tx.audit(&Actor::new("hub", None), "user created", "admin", "").await?;
    tracing::info!("to use the CLI: export POSTERN_CONFIG={}", dir.join(ADMIN).display());
    Ok(())
}
