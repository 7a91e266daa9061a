//! `serve`, `hub` and `gateway`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Subcommand};
use ipnet::Ipv4Net;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use postern_gateway::{Gateway, HubAccess, MAX_THREADS};
use postern_hub::{Database, Hub, InfraSettings, Listeners};
use postern_policy::{Scope, scope};
use postern_proto::Pin;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::commands::role::USUAL_ROLE;
use crate::commands::store;
use crate::failure::Outcome;
use crate::logs;
use crate::output::Format;
use crate::probes::Probes;

#[derive(Subcommand)]
pub enum Command {
    /// Run a hub and a gateway in one process
    Serve {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        hub: HubFlags,
        #[command(flatten)]
        gateway: GatewayFlags,
    },
    /// Run a hub, which admits nodes and holds their clusters' secrets
    Hub {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        hub: HubFlags,
    },
    /// Run a gateway, which is its clusters' one way out
    Gateway {
        #[command(flatten)]
        place: Place,
        /// The hub's address for nodes, or several with commas
        #[arg(long, env = "POSTERN_HUB", value_name = "IP:PORT", value_delimiter = ',', required = true)]
        hub: Vec<SocketAddr>,
        /// The hub's pin
        #[arg(long, env = "POSTERN_HUB_PIN", value_name = "PIN")]
        hub_pin: Pin,
        /// From `postern tokens create --gateway`. Needed only at the first start
        #[arg(long, env = "POSTERN_TOKEN", hide_env_values = true)]
        token: Option<String>,
        #[command(flatten)]
        gateway: GatewayFlags,
    },
}

#[derive(Args)]
pub struct Place {
    /// The folder for keys and state
    #[arg(long, env = "POSTERN_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The address at which nodes reach this machine
    #[arg(long, env = "POSTERN_ADVERTISE", value_name = "IP", value_parser = reachable_address)]
    advertise: IpAddr,
    /// error, warn, info, debug or trace
    #[arg(long, env = "POSTERN_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
    /// With json, one object a line
    #[arg(long, env = "POSTERN_LOG_FORMAT", value_name = "FORM", value_enum, default_value_t)]
    log_format: Format,
    /// For /metrics, /healthz and /readyz, with no sign-in [default: 127.0.0.1:9464]
    #[arg(long, env = "POSTERN_METRICS_LISTEN", value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct HubFlags {
    /// For agents and gateways
    #[arg(long, env = "POSTERN_NODE_LISTEN", value_name = "IP:PORT", default_value = "0.0.0.0:7443")]
    node_listen: SocketAddr,
    /// For the CLI and the console
    #[arg(long, env = "POSTERN_OPERATOR_LISTEN", value_name = "IP:PORT", default_value = "127.0.0.1:8443")]
    operator_listen: SocketAddr,
    /// The address written into admin.yaml [default: that of --operator-listen]
    #[arg(long, env = "POSTERN_OPERATOR_ADVERTISE", value_name = "HOST[:PORT]")]
    operator_advertise: Option<String>,
    /// Where tunnel addresses come from. Fixed at the first start [default: 198.18.0.0/15]
    #[arg(long, env = "POSTERN_TUNNEL_RANGE", value_name = "CIDR", value_parser = tunnel_range)]
    tunnel_range: Option<Ipv4Net>,
    /// Keep the store in PostgreSQL, which several hubs can share: postgres://USER:PASSWORD@HOST/NAME [default: in DIR]
    #[arg(
        long,
        env = "POSTERN_DATABASE_URL",
        value_name = "URL",
        hide_env_values = true,
        requires = "secrets_key_file"
    )]
    database_url: Option<String>,
    /// The key that encrypts secrets in the store, as 64 hexadecimal digits [default: DIR/secrets.key]
    #[arg(long, env = "POSTERN_SECRETS_KEY_FILE", value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
    /// Replace the admin's token and write admin.yaml again
    #[arg(long, env = "POSTERN_NEW_ADMIN")]
    new_admin: bool,
    /// How long flow records are kept
    #[arg(long, env = "POSTERN_FLOW_RETENTION", value_name = "TIME", default_value = "7d")]
    #[arg(value_parser = humantime::parse_duration)]
    flow_retention: Duration,
    /// How many flow records are kept at most
    #[arg(long, env = "POSTERN_FLOW_MAX_RECORDS", value_name = "N", default_value_t = 1_000_000)]
    flow_max_records: u32,
    /// OpenTofu, 1.10 or later, for `postern infra`
    #[arg(long, env = "POSTERN_TOFU", value_name = "PROGRAM", default_value = "tofu")]
    tofu: PathBuf,
    /// The IAM role that it runs as, in each cluster's account
    #[arg(long, env = "POSTERN_INFRA_ROLE", value_name = "NAME", default_value = USUAL_ROLE)]
    infra_role: String,
    /// The edge module's output `edge` as JSON, if this hub is in an edge
    #[arg(long, env = "POSTERN_EDGE_FILE", value_name = "FILE")]
    edge_file: Option<PathBuf>,
    /// Assume that role by web identity, as the issuer whose documents you publish at this URL
    #[arg(long, env = "POSTERN_OIDC_ISSUER", value_name = "URL", value_parser = issuer)]
    oidc_issuer: Option<String>,
    /// How often each cluster's infrastructure is checked for drift; 0s for never
    #[arg(long, env = "POSTERN_DRIFT_INTERVAL", value_name = "TIME", default_value = "6h")]
    #[arg(value_parser = humantime::parse_duration)]
    drift_interval: Duration,
    /// Where backups go: a folder, or s3://BUCKET/PREFIX [default: DIR/backups]
    #[arg(long, env = "POSTERN_BACKUP_TO", value_name = "PLACE")]
    backup_to: Option<postern_hub::Place>,
    /// How often the hub's own store is backed up; 0s for never
    #[arg(long, env = "POSTERN_BACKUP_EVERY", value_name = "TIME", default_value = "1h")]
    #[arg(value_parser = humantime::parse_duration)]
    backup_every: Duration,
    /// How many of those are kept
    #[arg(long, env = "POSTERN_BACKUP_KEEP", value_name = "N", default_value_t = 48, value_parser = at_least_one())]
    backup_keep: usize,
    /// Where alerts are posted
    #[arg(
        long,
        env = "POSTERN_WEBHOOK_URL",
        value_name = "URL",
        requires = "webhook_secret_file",
        hide_env_values = true
    )]
    webhook_url: Option<String>,
    /// The secret that they are signed with
    #[arg(long, env = "POSTERN_WEBHOOK_SECRET_FILE", value_name = "FILE", requires = "webhook_url")]
    webhook_secret_file: Option<PathBuf>,
    /// A certificate chain, as PEM, for browsers that come straight to the operators' port
    #[arg(long, env = "POSTERN_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key, as PEM
    #[arg(long, env = "POSTERN_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct GatewayFlags {
    /// For nodes' tunnels over UDP, and for other gateways over TCP
    #[arg(long, env = "POSTERN_WIREGUARD_LISTEN", value_name = "IP:PORT", default_value = "0.0.0.0:51820")]
    wireguard_listen: SocketAddr,
    /// A resolver to ask for allowed names. Repeatable [default: the host's]
    #[arg(long, env = "POSTERN_DNS_UPSTREAM", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = resolver)]
    dns_upstream: Vec<SocketAddr>,
    /// Instances in this availability zone prefer this gateway
    #[arg(long, env = "POSTERN_ZONE")]
    zone: Option<String>,
    /// Also append flow records to this file as JSON lines; `-` is standard output
    #[arg(long, env = "POSTERN_FLOW_LOG", value_name = "FILE")]
    flow_log: Option<PathBuf>,
    /// The most open flows that one node may have
    #[arg(long, env = "POSTERN_MAX_FLOWS", value_name = "N", default_value_t = 65_536, value_parser = at_least_one())]
    max_flows: usize,
    /// The most grants that one cluster may have
    #[arg(long, env = "POSTERN_MAX_GRANTS", value_name = "N", default_value_t = 262_144, value_parser = at_least_one())]
    max_grants: usize,
    /// How many threads move packets. More than one needs CAP_BPF [default: one for each core]
    #[arg(long, env = "POSTERN_THREADS", value_name = "N", value_parser = at_least_one().range(1..=MAX_THREADS as u64))]
    threads: Option<usize>,
}

impl Command {
    pub async fn run(self) -> Outcome {
        let url = match &self {
            Self::Serve { hub, .. } | Self::Hub { hub, .. } => hub.database_url.as_deref(),
            Self::Gateway { .. } => None,
        };
        let database = url.map(store::database).transpose()?;
        Ok(self.run_on(database.as_ref()).await?)
    }

    async fn run_on(self, database: Option<&Database>) -> anyhow::Result<()> {
        let (Self::Serve { place, .. } | Self::Hub { place, .. } | Self::Gateway { place, .. }) = &self;
        logs::start(place.log_level, place.log_format);
        let (stop, probes) = (prepare_process()?, Probes::bind(place.metrics_listen).await?);
        match self {
            Self::Hub { place, hub } => {
                let settings = hub.settings(&place);
                let hub = Hub::open_on(database, &settings, Listeners::bind(&settings).await?).await?;
                probes.serve(Some(hub.monitor()), None);
                hub.run(stop).await
            }
            Self::Gateway { place, hub, hub_pin, token, gateway } => {
                let token = token.map(|token| token.trim().into());
                let gateway = Gateway::bind(gateway.settings(&place))?;
                probes.serve(None, Some(gateway.monitor()));
                gateway.run(HubAccess { addresses: hub, pin: hub_pin, token }, stop).await
            }
            Self::Serve { place, hub, gateway } => {
                let settings = hub.settings(&place);
                let listeners = Listeners::bind(&settings).await?;
                let gateway =
                    Gateway::bind(gateway.settings(&Place { data_dir: place.data_dir.join("gateway"), ..place }))?;
                let hub = Hub::open_on(database, &settings, listeners).await?;
                probes.serve(Some(hub.monitor()), Some(gateway.monitor()));
                serve(hub, gateway, stop).await
            }
        }
    }
}

/// The gateway stops first, so that the hub is there for its last flow records.
async fn serve(hub: Hub, gateway: Gateway, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let (address, pin) = hub.local_access()?;
    let token = hub.local_gateway_token(gateway.id().as_deref()).await?;
    let mut gateway_ended = Ok(());
    hub.run(async { gateway_ended = gateway.run(HubAccess { addresses: vec![address], pin, token }, stop).await })
        .await?;
    gateway_ended
}

/// Sets up limits, and returns what is ready once the process is asked to stop.
fn prepare_process() -> anyhow::Result<impl Future<Output = ()>> {
    // A socket for each node, and the usual soft limit is 1,024.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("cannot raise the limit on open files")?;

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Log rotation sends it, and there is nothing to reload. Once it has been listened for, it ends no process.
    drop(signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

impl HubFlags {
    fn settings(self, place: &Place) -> postern_hub::Settings {
        postern_hub::Settings {
            data_dir: place.data_dir.clone(),
            advertise: place.advertise,
            node_listen: self.node_listen,
            operator_listen: self.operator_listen,
            operator_advertise: self.operator_advertise,
            tunnel_range: self.tunnel_range,
            secrets_key_file: self.secrets_key_file,
            new_admin: self.new_admin,
            flow_retention: self.flow_retention,
            flow_max_records: self.flow_max_records,
            backup_to: self.backup_to,
            backups: postern_cluster::Backups {
                every: Some(self.backup_every.as_secs() as i64).filter(|every| *every > 0),
                keep: self.backup_keep,
            },
            webhook: self.webhook_url.zip(self.webhook_secret_file),
            tls: self.tls_cert.zip(self.tls_key),
            infra: InfraSettings {
                tofu: self.tofu,
                role: self.infra_role,
                edge_file: self.edge_file,
                oidc_issuer: self.oidc_issuer,
                drift_interval: self.drift_interval,
            },
        }
    }
}

impl GatewayFlags {
    fn settings(self, place: &Place) -> postern_gateway::Settings {
        postern_gateway::Settings {
            data_dir: place.data_dir.clone(),
            advertise: place.advertise,
            wireguard_listen: self.wireguard_listen,
            dns_upstreams: self.dns_upstream,
            zone: self.zone,
            flow_log: self.flow_log,
            max_flows_per_node: self.max_flows,
            max_grants_per_cluster: self.max_grants,
            threads: self.threads,
        }
    }
}

fn reachable_address(text: &str) -> anyhow::Result<IpAddr> {
    let address: IpAddr =
        text.parse().context("give an IP address with no port, since nodes have no DNS until they join")?;
    ensure!(!address.is_unspecified() && !address.is_multicast(), "give an address that nodes can reach");
    Ok(address)
}

fn tunnel_range(text: &str) -> anyhow::Result<Ipv4Net> {
    let range: Ipv4Net = text.parse()?;
    ensure!(range == range.trunc() && (8..=29).contains(&range.prefix_len()), "give a whole range from /8 to /29");
    ensure!(scope(range) != Scope::Forbidden, "it is loopback, link-local or multicast");
    Ok(range)
}

fn issuer(text: &str) -> anyhow::Result<String> {
    let url = text.trim_end_matches('/');
    let is_plain =
        |rest: &str| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c));
    ensure!(url.strip_prefix("https://").is_some_and(is_plain), "AWS takes only an https URL with no port or query");
    Ok(url.into())
}

fn resolver(text: &str) -> anyhow::Result<SocketAddr> {
    Ok(text.parse().or_else(|_| text.parse().map(|address: IpAddr| SocketAddr::new(address, 53)))?)
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}
