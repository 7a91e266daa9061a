//! The hub: it decides which machines are nodes, gives them their configs, and tells gateways who may go where.
//!
//! `api` speaks gRPC and checks who calls. `enrol` and `ops` do the work, each change in one transaction of `store`.
//! `reconcile` forms clusters and changes them, and reaches their nodes by `reach`, across a `relay`.
//! It follows AWS by `cloud`. `infra` runs OpenTofu. `console` offers `ops` to browsers.
//! `hubs` is what lets several share a database.

mod alerts;
mod api;
mod backups;
mod certificates;
mod cloud;
mod console;
mod enrol;
mod error;
mod hubs;
mod infra;
mod keys;
mod kube;
mod monitor;
mod ops;
mod presence;
mod reach;
mod reconcile;
mod refusals;
mod relay;
mod roles;
mod run;
mod store;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

pub use backups::{Offline, Place};
use ipnet::Ipv4Net;
pub use monitor::Monitor;
use postern_aws::Aws;
use postern_cluster::HubAddress;
use postern_proto::Pin;
pub use run::{Hub, Listeners};
pub use store::{Database, move_store, rotate_key, rotate_key_in};

#[derive(Clone, Debug)]
pub struct Settings {
    pub data_dir: PathBuf,
    /// The address at which nodes and gateways reach this hub.
    pub advertise: IpAddr,
    pub node_listen: SocketAddr,
    pub operator_listen: SocketAddr,
    /// `HOST[:PORT]`, for `admin.yaml`.
    pub operator_advertise: Option<String>,
    /// Fixed at the first start.
    pub tunnel_range: Option<Ipv4Net>,
    /// If unset, `secrets.key` in the data folder.
    pub secrets_key_file: Option<PathBuf>,
    /// Replaces the admin's token, and writes `admin.yaml` again.
    pub new_admin: bool,
    pub flow_retention: Duration,
    pub flow_max_records: u32,
    pub infra: InfraSettings,
    /// If unset, `backups` in the data folder.
    pub backup_to: Option<Place>,
    /// Of the hub's own store.
    pub backups: postern_cluster::Backups,
    /// Its URL, and the file with its secret.
    pub webhook: Option<(String, PathBuf)>,
    /// The files of the certificate and the key that browsers are served with.
    pub tls: Option<(PathBuf, PathBuf)>,
}

/// For clusters whose files have an `infra` section.
#[derive(Clone, Debug)]
pub struct InfraSettings {
    pub tofu: PathBuf,
    /// The name of the IAM role that OpenTofu runs as, in each cluster's account.
    pub role: String,
    /// Holds the edge module's output `edge`, as JSON.
    pub edge_file: Option<PathBuf>,
    /// If set, the role is assumed by web identity.
    pub oidc_issuer: Option<String>,
    /// Zero for never.
    pub drift_interval: Duration,
}

/// What every call works with.
struct Core {
    store: store::Store,
    flows: store::FlowStore,
    keys: keys::Keys,
    pin: Pin,
    hubs: hubs::Hubs,
    tunnel_range: Ipv4Net,
    aws: Aws,
    challenges: enrol::Challenges,
    attempts: enrol::Attempts,
    presence: presence::Presence,
    refusals: refusals::Refusals,
    relays: relay::Relays,
    connections: reach::Connections,
    infra: infra::Runner,
    team_tls: Option<std::sync::Arc<rustls::ServerConfig>>,
    clouds: cloud::Clouds,
    backups: backups::Backups,
    /// Those that have been raised, so that a flood of denials writes nothing.
    denied_registries: std::sync::Mutex<std::collections::HashSet<store::Alert>>,
    /// Until then gateways keep the peers that they have, which may be more than a restored store knows.
    gateways_wait_until: i64,
}

impl Core {
    fn hub_address(&self) -> HubAddress {
        self.address_of(&self.hubs.all().iter().map(|hub| hub.address).collect::<Vec<_>>())
    }

    fn address_of(&self, hubs: &[SocketAddr]) -> HubAddress {
        let addresses = hubs.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        HubAddress { addresses, pin: self.pin.to_string() }
    }

    /// Each hub's `HOST:PORT`, with commas, for users' configs.
    fn operator_addresses(&self) -> String {
        let all: std::collections::BTreeSet<_> = self.hubs.all().into_iter().map(|hub| hub.operator_address).collect();
        Vec::from_iter(all).join(",")
    }

    /// What the operators' port may be called. talosctl has no pin, and checks the name that it dials.
    fn operator_names(&self) -> Vec<String> {
        let own = self.hubs.own();
        let host = own.operator_address.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
        let mut names = vec![postern_proto::HUB_NAME.to_owned()];
        for name in [&host.to_ascii_lowercase(), &own.address.ip().to_string(), "localhost", "127.0.0.1", "::1"] {
            names.extend((name.is_ascii() && !names.iter().any(|known| known == name)).then(|| name.into()));
        }
        names
    }

    /// The first address of the tunnel range, on every gateway.
    fn resolver(&self) -> std::net::Ipv4Addr {
        (self.tunnel_range.network().to_bits() + 1).into()
    }
}

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs what takes long off the threads that serve calls.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> error::Result<T> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)?)
}
