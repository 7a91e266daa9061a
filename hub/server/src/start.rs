//! Opens the data folder and the store, and at a first start makes the hub's keys and its admin.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::ensure;
use ipnet::Ipv4Net;
use postern_model::{Actor, AuditAction, Timestamp, TunnelRange, UserKind, UserRecord, UserRole};
use postern_os::StateDir;
use postern_os::clock::Clock;
use postern_os::hash::sha256_hex;
use postern_proto::Pin;
use postern_proto::token::{self, Kind};
use postern_store::{FlowStore, Location, Sealer, Setting, Store, WriteTx};
use secrecy::ExposeSecret;

use crate::base::data_dir::{self, ADMIN_CONFIG, FLOW_LOG, IN_DATABASE, STORE};
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::Keys;
use crate::settings::Settings;
use crate::shared::backups::Key;

/// Twice the longest that an agent waits between two attempts.
const SECONDS_FOR_NODES_TO_RETURN: i64 = 30;

/// What the hub has read from its folder and its store.
pub struct Opened {
    pub dir: StateDir,
    pub store: Store,
    pub flows: Arc<FlowStore>,
    pub keys: Arc<Keys>,
    pub backup_key: Key,
    pub hubs: Arc<HubDirectory>,
    pub tunnel_range: TunnelRange,
    pub gateways_served_from: Timestamp,
}

/// `node_port` and `operator_socket` are what the hub is listening on.
pub async fn open(
    settings: &Settings,
    node_port: u16,
    operator_socket: SocketAddr,
    clock: &Arc<dyn Clock>,
) -> anyhow::Result<Opened> {
    let is_shared = settings.database.is_some();
    let given_key = settings
        .secrets_key_file
        .as_deref()
        .map(data_dir::read_secrets_key)
        .transpose()?;
    ensure!(
        !is_shared || given_key.is_some(),
        "--database-url needs --secrets-key-file, with the same key for every hub"
    );
    let dir = StateDir::open(&settings.data_dir)?;
    let secrets_key = given_key.map_or_else(|| data_dir::own_secrets_key(&dir), Ok)?;
    ensure!(
        is_shared || dir.join(STORE).exists() || !dir.join(IN_DATABASE).exists(),
        "this hub's store is in PostgreSQL; pass --database-url"
    );

    let address = SocketAddr::new(settings.advertise, node_port);
    let database = settings
        .database
        .as_ref()
        .map(|database| Location::Postgres(database.for_hub(address)));
    let location = |file: &str| {
        database
            .clone()
            .unwrap_or_else(|| Location::File(dir.join(file)))
    };
    let store = Store::open(location(STORE), Sealer::new(&secrets_key), clock.clone()).await?;
    let flows = FlowStore::open(
        location(FLOW_LOG),
        settings.flow_retention,
        settings.flow_max_records,
        clock.clone(),
    )
    .await?;
    let mut tx = store.write().await?;
    data_dir::check_is_the_right_store(&mut tx, &dir, is_shared).await?;
    let keys = Keys::load(&mut tx).await?;
    let tunnel_range = tunnel_range(&mut tx, settings.tunnel_range).await?;
    let operator_address = operator_address(settings, operator_socket);
    // So the hub always has a way in that needs no provider.
    let is_a_way_in = |user: &UserRecord| {
        matches!(
            user.kind,
            UserKind::Token {
                role: UserRole::Admin,
                cluster: None
            }
        ) && user.expires_at.is_none_or(|end| clock.now() < end)
    };
    if settings.new_admin || !tx.users().await?.iter().any(is_a_way_in) {
        write_admin(&mut tx, &dir, &operator_address, keys.pin).await?;
    }
    if tx.remove_setting(Setting::RestoredAt).await? {
        tx.set_time_setting(
            Setting::GatewaysWaitUntil,
            clock.now() + SECONDS_FOR_NODES_TO_RETURN,
        )
        .await?;
    }
    let gateways_served_from = tx
        .time_setting(Setting::GatewaysWaitUntil)
        .await?
        .unwrap_or_default();
    tx.commit().await?;
    if is_shared {
        dir.write(IN_DATABASE, b"")?;
    }
    Ok(Opened {
        dir,
        store,
        flows: flows.into(),
        hubs: HubDirectory::new(address, operator_address, keys.pin, clock.clone()).into(),
        keys: keys.into(),
        backup_key: Key::new(secrets_key),
        tunnel_range,
        gateways_served_from,
    })
}

async fn tunnel_range(tx: &mut WriteTx, wanted: Option<Ipv4Net>) -> anyhow::Result<TunnelRange> {
    let Some(stored) = tx.setting(Setting::TunnelRange).await? else {
        let range = wanted.unwrap_or(postern_policy::USUAL_TUNNEL_RANGE);
        tx.set_setting(Setting::TunnelRange, &range.to_string())
            .await?;
        return Ok(TunnelRange(range));
    };
    ensure!(
        wanted.is_none_or(|wanted| wanted == stored),
        "--tunnel-range cannot change: nodes' configs rest on {stored}"
    );
    Ok(TunnelRange(stored))
}

fn operator_address(settings: &Settings, listening: SocketAddr) -> String {
    let with_port = |host: IpAddr| SocketAddr::new(host, listening.port()).to_string();
    match settings
        .operator_advertise
        .as_deref()
        .map(|host| (host, host.parse()))
    {
        Some((_, Ok(address))) => with_port(address),
        Some((host, _))
            if host
                .rsplit_once(':')
                .is_some_and(|(_, port)| port.parse::<u16>().is_ok()) =>
        {
            host.into()
        }
        Some((host, _)) => format!("{host}:{}", listening.port()),
        None if listening.ip().is_unspecified() => with_port(settings.advertise),
        None => listening.to_string(),
    }
}

/// The file is written before the commit. After a crash between the two, the next start does both again.
async fn write_admin(
    tx: &mut WriteTx,
    dir: &StateDir,
    address: &str,
    pin: Pin,
) -> anyhow::Result<()> {
    let token = token::generate(Kind::User);
    let config =
        serde_json::json!({"hub": address, "pin": pin.to_string(), "token": token.expose_secret()});
    dir.write(
        ADMIN_CONFIG,
        postern_talos::yaml::emit(&[config.into()]).as_bytes(),
    )?;
    let kind = UserKind::Token {
        role: UserRole::Admin,
        cluster: None,
    };
    let mut admin = UserRecord::new("admin", kind, sha256_hex(token.expose_secret()), tx.now());
    admin.created_by = Some(Actor::Hub.name().into());
    tx.add_user(&mut admin).await?;
    tx.audit(&Actor::Hub, AuditAction::UserCreated, &admin.name, "");
    tracing::info!(
        "to use the CLI: export POSTERN_CONFIG={}",
        dir.join(ADMIN_CONFIG).display()
    );
    Ok(())
}
