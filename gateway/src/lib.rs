//! The egress gateway: it ends the nodes' tunnels, answers their DNS, serves their images, and judges each flow.
//!
//! The hub says who the nodes are and what each cluster allows. The gateway holds no key of a cluster, and goes on under
//! the last policy that it received while the hub is down.

mod conntrack_firewall;
mod data_path;
mod dns;
mod firewall;
mod flow_file;
mod grant_file;
mod grant_store;
mod health;
mod last_endpoints;
mod link;
mod log;
mod mirror;
mod monitor;
mod peer_changes;
mod placements;
mod restored_hub;
mod roster;
mod run;
mod saver;
mod siblings;
mod uplink;
mod warning;
mod watchdog;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

pub use monitor::Monitor;
use postern_proto::Pin;
pub use postern_tunnel::MAX_THREADS;
pub use run::Gateway;
use secrecy::SecretString;

/// What the fuzz targets need to run the firewall and its packet parser without a tunnel.
pub mod fuzzing {
    pub use crate::firewall::{Body, Change, Firewall, FlowLimits, Packet};
    pub use crate::log::FlowLog;
    pub use crate::roster::{Cluster, Member};
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub data_dir: PathBuf,
    /// The address at which nodes reach this gateway.
    pub advertise: IpAddr,
    pub wireguard_listen: SocketAddr,
    /// The upstream resolvers. If there are none, the host's resolvers are used.
    pub dns_upstreams: Vec<SocketAddr>,
    pub zone: Option<String>,
    /// A file to append flow records to as JSON lines; `-` is standard output.
    pub flow_log: Option<PathBuf>,
    pub max_flows_per_node: usize,
    pub max_grants_per_cluster: usize,
    /// The most bytes that the mirror keeps on disk.
    pub mirror_cache: u64,
    /// How many threads move packets. By default there is one for each core.
    pub threads: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct HubAccess {
    pub addresses: Vec<SocketAddr>,
    pub pin: Pin,
    /// A join token, which is needed until the gateway has registered.
    pub token: Option<SecretString>,
}

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
