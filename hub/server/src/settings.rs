//! What a hub is started with.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use postern_cloud::Clouds;
use postern_os::clock::{Clock, SystemClock};
use postern_store::Database;

use crate::shared::backups::BackupTarget;
use crate::shared::infra_setup::InfraSettings;
use crate::shared::node_api::NodeApi;
use crate::shared::oidc::LoginSettings;

#[derive(Clone, Debug)]
pub struct Settings {
    pub data_dir: PathBuf,
    /// If unset, the store is SQLite in the data folder.
    pub database: Option<Database>,
    /// The address at which nodes and gateways reach this hub.
    pub advertise: IpAddr,
    pub node_listen: SocketAddr,
    pub operator_listen: SocketAddr,
    /// `HOST[:PORT]`, for users' configs.
    pub operator_advertise: Option<String>,
    /// It is fixed at the first start.
    pub tunnel_range: Option<Ipv4Net>,
    /// If unset, `secrets.key` in the data folder.
    pub secrets_key_file: Option<PathBuf>,
    /// Whether to replace the admin's token, and write `admin.yaml` again.
    pub new_admin: bool,
    pub flow_retention: Duration,
    pub flow_max_records: u32,
    pub infra: InfraSettings,
    pub logins: LoginSettings,
    /// If unset, `backups` in the data folder.
    pub backup_to: Option<BackupTarget>,
    /// Where flow records and audit records are kept for good, if anywhere.
    pub archive_to: Option<BackupTarget>,
    /// The schedule for the hub's own store.
    pub backups: postern_cluster::Backups,
    /// The webhook's URL, and the file with its secret.
    pub webhook: Option<(String, PathBuf)>,
    /// The files of the certificate and the key that browsers are served with.
    pub tls: Option<(PathBuf, PathBuf)>,
}

/// The world outside the hub.
pub struct Dependencies {
    pub clouds: Clouds,
    pub clock: Arc<dyn Clock>,
    /// If unset, nodes are reached through their agents' relays.
    pub node_api: Option<Arc<dyn NodeApi>>,
}

impl Dependencies {
    pub fn new(clouds: Clouds) -> Self {
        Self {
            clouds,
            clock: Arc::new(SystemClock),
            node_api: None,
        }
    }
}
