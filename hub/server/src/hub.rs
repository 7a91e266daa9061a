//! Starts a hub, and keeps it and its background tasks running.

use std::convert::Infallible;
use std::future::pending;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use postern_model::{Actor, TokenPurpose};
use postern_proto::Pin;
use postern_store::LeaseConnection;
use secrecy::SecretString;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::base::certificates;
use crate::base::error::Result;
use crate::monitor::Monitor;
use crate::settings::{Dependencies, Settings};
use crate::shared::webhook::Webhook;
use crate::start;
use crate::wiring::{Parts, Ports, wire};

/// How many connections may wait to be accepted. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;

pub struct Listeners {
    node: TcpListener,
    operator: TcpListener,
}

pub struct Hub {
    parts: Parts,
    ports: Ports,
    listeners: Listeners,
    webhook: Option<Webhook>,
    lease_connection: Option<LeaseConnection>,
}

impl Listeners {
    /// This comes before anything is written, so that a port in use changes nothing.
    pub fn bind(settings: &Settings) -> anyhow::Result<Self> {
        let bind = |address: SocketAddr, flag: &str| {
            listen(address).with_context(|| format!("cannot listen on TCP {address} ({flag})"))
        };
        Ok(Self {
            node: bind(settings.node_listen, "--node-listen")?,
            operator: bind(settings.operator_listen, "--operator-listen")?,
        })
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Hub {
    pub async fn open(
        settings: &Settings,
        listeners: Listeners,
        dependencies: Dependencies,
    ) -> anyhow::Result<Self> {
        let webhook = settings
            .webhook
            .as_ref()
            .map(|(url, secret_file)| Webhook::new(url, secret_file))
            .transpose()?;
        let team_tls = settings
            .tls
            .clone()
            .map(certificates::from_files)
            .transpose()?;
        let node_port = listeners.node.local_addr()?.port();
        let opened = start::open(
            settings,
            node_port,
            listeners.operator.local_addr()?,
            &dependencies.clock,
        )
        .await?;
        let is_shared = settings.database.is_some();
        if is_shared && settings.backup_to.is_none() {
            tracing::warn!(
                "backups go to this hub's own folder; give every hub the same place with --backup-to"
            );
        }
        let (parts, ports) = wire(settings, opened, dependencies, team_tls)?;
        let lease_connection = parts.coordination.join().await?;
        let mut tx = parts.store.write().await?;
        tx.interrupt_runs(|hub| !is_shared || hub.is_none_or(|hub| hub == parts.hubs.own.address))
            .await?;
        tx.commit().await?;
        Ok(Self {
            parts,
            ports,
            listeners,
            webhook,
            lease_connection,
        })
    }

    pub fn monitor(&self) -> Monitor {
        self.parts.monitor.clone()
    }

    /// How a gateway in this process reaches the hub.
    pub fn local_access(&self) -> anyhow::Result<(SocketAddr, Pin)> {
        let mut address = self.listeners.node.local_addr()?;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Ok((address, self.parts.keys.pin))
    }

    /// A join token for such a gateway, unless it has an id that the hub still knows.
    pub async fn local_gateway_token(
        &self,
        id: Option<&str>,
    ) -> anyhow::Result<Option<SecretString>> {
        let services = &self.parts.services;
        if services
            .gateways
            .list(&Actor::Hub)
            .await?
            .iter()
            .any(|gateway| Some(gateway.record.id.as_str()) == id)
        {
            return Ok(None);
        }
        Ok(Some(
            services
                .tokens
                .create(&Actor::Hub, TokenPurpose::Gateway, 1, 60)
                .await?
                .secret,
        ))
    }

    /// Serves until `stop` is ready.
    pub async fn run(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self {
            parts,
            ports,
            listeners,
            webhook,
            lease_connection,
        } = self;
        let coordination = &parts.coordination;
        let operators = listeners.operator.local_addr()?;
        tracing::info!(nodes = %parts.hubs.own.address, %operators, pin = %parts.keys.pin, "the hub is ready");
        let outcome = tokio::select! {
            () = stop => Ok(()),
            () = ports.nodes.serve(listeners.node, coordination) => Ok(()),
            () = ports.operators.serve(listeners.operator, coordination) => Ok(()),
            Err(cause) = coordination.run_under_leases(lease_connection, || work(&parts, webhook.as_ref())) => Err(cause),
        };
        let is_in_touch = coordination.lease().lasts();
        coordination.leave().await;
        parts.services.infra.stop().await;
        if is_in_touch {
            note_alive(&parts).await?;
            parts.auth.write_last_uses().await?;
        }
        outcome
    }
}

/// What every hub does while it has a lease.
async fn work(parts: &Parts, webhook: Option<&Webhook>) -> Infallible {
    let close_connections = || async {
        parts.node_client.close_old_connections();
        Ok(())
    };
    tokio::select! {
        never = parts.tasks.every(1, "write_refusals", || parts.refusals.flush()) => never,
        never = parts.tasks.every(60, "write_last_uses", || parts.auth.write_last_uses()) => never,
        never = parts.tasks.every(5, "sweep_nodes", || parts.observer.sweep()) => never,
        never = parts.tasks.every(30, "check_health", || parts.services.health.check_all()) => never,
        never = parts.tasks.every(60, "close_node_connections", close_connections) => never,
        never = parts.placements.keep_up() => never,
        never = parts.peers.follow_all(), if parts.store.database().is_some() => never,
        never = lead(parts, webhook) => never,
    }
}

/// What one hub does for all.
async fn lead(parts: &Parts, webhook: Option<&Webhook>) -> Infallible {
    let Parts {
        tasks,
        services,
        coordination,
        ..
    } = parts;
    coordination.take_the_lead().await;
    let send_alerts = async {
        let Some(webhook) = webhook else {
            return pending().await;
        };
        webhook.keep_sending(&parts.store, coordination).await
    };
    tokio::select! {
        never = parts.reconciler.run() => never,
        never = back_up(parts) => never,
        never = send_alerts => never,
        never = tasks.every(2, "renew_sessions", || services.logins.renew_sessions()) => never,
        never = tasks.every(60, "archive_records", || archive_records(parts)) => never,
        never = tasks.every(5, "check_drift", || services.infra.check_drift_when_due()) => never,
        never = tasks.every(30, "note_alive", || note_alive(parts)) => never,
        never = tasks.every(2, "watch_gateways", || services.gateways.alert_on_lost()) => never,
        never = tasks.every(2, "note_who_is_connected", || services.nodes.note_who_is_connected()) => never,
        never = tasks.every(60, "drop_old_flows", || drop_old_flows(parts)) => never,
        never = tasks.every(60 * 60, "prune_nodes", || services.nodes.prune_gone()) => never,
        never = tasks.every(60 * 60, "prune_alerts", || prune_alerts(parts)) => never,
    }
}

/// On a task of its own, since a backup blocks now and then.
async fn back_up(parts: &Parts) -> Infallible {
    let mut task = JoinSet::new();
    loop {
        let backups = parts.services.backups.clone();
        task.spawn(
            parts
                .coordination
                .lease()
                .run(async move { backups.follow_schedules().await }),
        );
        task.join_next().await;
    }
}

/// On a task of its own, since writing a file blocks.
async fn archive_records(parts: &Parts) -> Result<()> {
    let archive = parts.services.archive.clone();
    let mut task = JoinSet::new();
    task.spawn(async move { archive.catch_up().await });
    task.join_all().await.into_iter().collect()
}

async fn note_alive(parts: &Parts) -> Result<()> {
    let mut tx = parts.store.write().await?;
    tx.note_alive().await?;
    Ok(tx.commit().await?)
}

/// This runs each minute, so the time that it goes by can gain ten times as fast as the real one, and no faster.
async fn drop_old_flows(parts: &Parts) -> Result<()> {
    let mut tx = parts.store.write().await?;
    let now = tx.advance_steady_time(10 * 60).await?;
    tx.commit().await?;
    Ok(parts.flows.drop_old(now).await?)
}

async fn prune_alerts(parts: &Parts) -> Result<()> {
    let mut tx = parts.coordination.write_as_leader().await?;
    tx.prune_alerts().await?;
    Ok(tx.commit().await?)
}
