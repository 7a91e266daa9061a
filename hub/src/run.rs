//! Starting a hub, and keeping it running.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ipnet::Ipv4Net;
use postern_os::StateDir;
use postern_os::clock::now;
use postern_proto::Pin;
use postern_proto::token::{self, Kind};
use postern_proto::v1::CreateTokenRequest;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpListener;

use crate::alerts::Webhook;
use crate::backups::{Backups, Key, Place, RESTORED_AT};
use crate::hubs::Hubs;
use crate::keys::{Keys, Sealer, hash};
use crate::roles::UserRole;
use crate::store::{Actor, Database, FlowStore, Location, MOVED_AT, Store, Tether, Tx, UserRecord, new_client_name};
use crate::{Core, Monitor, Settings, api, certificates, infra, reconcile};

pub const STORE: &str = "hub.db";
pub const FLOW_LOG: &str = "flows.db";
pub const SECRETS_KEY: &str = "secrets.key";
/// An empty file that marks the folder of a hub which has run on PostgreSQL.
const IN_DATABASE: &str = "store-in-database";
const ADMIN: &str = "admin.yaml";
/// The setting that holds when gateways are first served after a restore.
const GATEWAYS_WAIT_UNTIL: &str = "gateways_wait_until";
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
    tether: Option<Tether>,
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
    /// With its store in the data folder.
    pub async fn open(settings: &Settings, listeners: Listeners) -> anyhow::Result<Self> {
        Self::open_on(None, settings, listeners).await
    }

    /// With its store in `database` if there is one, which other hubs may share.
    pub async fn open_on(
        database: Option<&Database>,
        settings: &Settings,
        listeners: Listeners,
    ) -> anyhow::Result<Self> {
        ensure!(
            database.is_none() || settings.secrets_key_file.is_some(),
            "--database-url needs --secrets-key-file, with the same key for every hub"
        );
        let given_key = settings.secrets_key_file.as_deref().map(read_key).transpose()?;
        let webhook = settings.webhook.as_ref().map(|(url, secret_file)| Webhook::new(url, secret_file)).transpose()?;
        let team_tls = settings.tls.clone().map(certificates::from_files).transpose()?;
        let dir = StateDir::open(&settings.data_dir)?;
        if given_key.is_none() && dir.join(STORE).exists() && !dir.join(SECRETS_KEY).exists() {
            bail!(
                "{} is missing; put it back, or name the store's key with --secrets-key-file",
                dir.join(SECRETS_KEY).display()
            );
        }
        let secrets_key = given_key.map_or_else(|| dir.key(SECRETS_KEY), Ok)?;
        let sealer = Sealer::new(&secrets_key);

        let address = SocketAddr::new(settings.advertise, listeners.node.local_addr()?.port());
        let shared = database.map(|database| Location::Postgres(database.as_client(&new_client_name(address))));
        let place_of = |file: &str| shared.clone().unwrap_or_else(|| Location::File(dir.join(file)));
        ensure!(
            database.is_some() || dir.join(STORE).exists() || !dir.join(IN_DATABASE).exists(),
            "this hub's store is in PostgreSQL; pass --database-url"
        );
        let store = Store::open(place_of(STORE), sealer.clone()).await?;
        let flows = FlowStore::open(place_of(FLOW_LOG), settings.flow_retention, settings.flow_max_records).await?;
        let mut tx = store.write().await?;
        check_is_the_right_store(&mut tx, &dir, database.is_some()).await?;
        let keys = Keys::load(&mut tx, sealer).await?;
        let (pin, tunnel_range) = (keys.pin()?, tunnel_range(&mut tx, settings.tunnel_range).await?);
        let operator_address = operator_address(settings, listeners.operator.local_addr()?);
        if settings.new_admin || tx.users().await?.is_empty() {
            write_admin(&mut tx, &dir, &operator_address, pin).await?;
        }
        if tx.remove_setting(RESTORED_AT).await? {
            tx.set_setting(GATEWAYS_WAIT_UNTIL, &(now() + SECONDS_FOR_NODES_TO_RETURN).to_string()).await?;
        }
        let gateways_wait_until =
            tx.setting(GATEWAYS_WAIT_UNTIL).await?.and_then(|text| text.parse().ok()).unwrap_or(0);
        tx.commit().await?;
        if database.is_some() {
            dir.write(IN_DATABASE, b"")?;
        }
        if database.is_some() && settings.backup_to.is_none() {
            tracing::warn!("backups go to this hub's own folder; give every hub the same place with --backup-to");
        }

        let core = Core {
            store,
            flows,
            keys,
            pin,
            hubs: Hubs::new(address, operator_address, database.is_none()),
            tunnel_range,
            aws: Default::default(),
            challenges: Default::default(),
            attempts: Default::default(),
            presence: Default::default(),
            refusals: Default::default(),
            relays: Default::default(),
            connections: Default::default(),
            infra: infra::Runner::new(&settings.infra, dir.join("infra"))?,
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
            gateways_wait_until,
        };
        let tether = core.join().await?;
        let mut tx = core.store.write().await?;
        infra::note_interrupted(&mut tx, |hub| database.is_none() || hub.is_none_or(|hub| hub == address)).await?;
        tx.commit().await?;
        Ok(Self { core: core.into(), listeners, webhook, tether, _dir: dir })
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
        let nodes = core.hubs.own().address;
        tracing::info!(%nodes, operators = %operator.local_addr()?, pin = %core.pin, "the hub is ready");
        let chores = async || {
            tokio::select! {
                never = every(1, async || core.refusals.flush(&core.store).await) => never,
                never = lead(core, self.webhook.as_ref()) => never,
            }
        };
        let outcome = tokio::select! {
            () = stop => Ok(()),
            () = api::serve(node, for_nodes) => Ok(()),
            () = api::serve(operator, for_operators) => Ok(()),
            () = core.connections.keep_closing_old() => Ok(()),
            Err(cause) = core.serve_terms(self.tether, chores) => Err(cause),
        };
        let is_in_touch = core.hubs.term().lasts();
        core.leave().await;
        core.infra.stop().await;
        if is_in_touch {
            note_alive(core).await?;
        }
        outcome
    }
}

/// What one hub does for all.
async fn lead(core: &Arc<Core>, webhook: Option<&Webhook>) -> Infallible {
    core.take_the_lead().await;
    tokio::select! {
        never = reconcile::run(core) => never,
        never = backing_up(core) => never,
        never = core.keep_sending_alerts(webhook) => never,
        never = every(30, async || note_alive(core).await) => never,
        never = every(60, async || core.flows.drop_old().await) => never,
        never = every(60 * 60, async || core.prune().await) => never,
        never = every(5, async || core.check_drift_when_due().await) => never,
    }
}

async fn note_alive(core: &Core) -> crate::error::Result<()> {
    let mut tx = core.store.write().await?;
    tx.note_alive().await?;
    tx.commit().await
}

/// A hub that began afresh, or went back to an old copy, would hold other keys or nodes than its clusters know.
async fn check_is_the_right_store(tx: &mut Tx, dir: &StateDir, is_shared: bool) -> anyhow::Result<()> {
    let file = dir.join(STORE);
    ensure!(tx.setting(MOVED_AT).await?.is_none(), "{} was moved to PostgreSQL; pass --database-url", file.display());
    if !is_shared {
        return Ok(dir.remove(IN_DATABASE)?);
    }
    if tx.setting("ca").await?.is_none() {
        let mark = dir.join(IN_DATABASE);
        ensure!(
            !mark.exists(),
            "the database is empty, and this hub has run on another; check --database-url, or to begin afresh delete {}",
            mark.display()
        );
        ensure!(
            !file.exists(),
            "the database is empty, and {} is not; `postern move-store` moves it there",
            file.display()
        );
    }
    Ok(())
}

pub fn read_key(path: &std::path::Path) -> anyhow::Result<[u8; 32]> {
    let key = postern_os::read_text(path).and_then(|text| StateDir::parse_key(text.as_bytes()));
    key.with_context(|| format!("cannot read the secrets key {}; `openssl rand -hex 32` makes one", path.display()))
}

async fn every(seconds: u64, chore: impl AsyncFn() -> crate::error::Result<()>) -> Infallible {
    loop {
        if let Err(cause) = chore().await {
            tracing::error!("{cause}");
        }
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
}

/// On a task of its own, since it blocks now and then.
async fn backing_up(core: &Arc<Core>) -> Infallible {
    let mut task = tokio::task::JoinSet::new();
    loop {
        let core = core.clone();
        task.spawn(core.hubs.term().run(async move { core.keep_backing_up().await }));
        task.join_next().await;
    }
}

async fn tunnel_range(tx: &mut Tx, wanted: Option<Ipv4Net>) -> anyhow::Result<Ipv4Net> {
    let Some(stored) = tx.setting("tunnel_range").await? else {
        let range = wanted.unwrap_or(postern_policy::USUAL_TUNNEL_RANGE);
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
