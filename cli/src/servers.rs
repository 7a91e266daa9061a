//! `serve`, `hub` and `gateway`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Subcommand};
use ipnet::Ipv4Net;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use postern_azure::{Azure, Verifier};
use postern_cloud::{Clouds, Provider};
use postern_gateway::{Gateway, HubAccess, MAX_THREADS};
use postern_hub::{
    Database, Dependencies, Hub, InfraSettings, Listeners, LoginSettings, SsoSettings,
};
use postern_policy::{Scope, scope};
use postern_proto::Pin;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::commands::role::DEFAULT_ROLE;
use crate::commands::store;
use crate::failure::Outcome;
use crate::logs;
use crate::output::Format;
use crate::probes::Probes;

#[derive(Subcommand)]
pub enum Command {
    /// Run a hub and a gateway together in one process
    Serve {
        #[command(flatten)]
        common: CommonFlags,
        #[command(flatten)]
        hub: HubFlags,
        #[command(flatten)]
        gateway: GatewayFlags,
    },
    /// Run a hub: the server that admits nodes, configures them and stores cluster secrets
    Hub {
        #[command(flatten)]
        common: CommonFlags,
        #[command(flatten)]
        hub: HubFlags,
    },
    /// Run a gateway: the server that filters and forwards the nodes' outbound traffic
    Gateway {
        #[command(flatten)]
        common: CommonFlags,
        /// The address on which the hub serves nodes and gateways. Separate several hubs with commas
        #[arg(
            long,
            env = "POSTERN_HUB",
            value_name = "IP:PORT",
            value_delimiter = ',',
            required = true
        )]
        hub: Vec<SocketAddr>,
        /// The fingerprint that identifies the hub, as `postern tokens create --gateway` prints it
        #[arg(long, env = "POSTERN_HUB_PIN", value_name = "PIN")]
        hub_pin: Pin,
        /// A join token from `postern tokens create --gateway`. It is needed only for the first start
        #[arg(long, env = "POSTERN_TOKEN", hide_env_values = true)]
        token: Option<String>,
        #[command(flatten)]
        gateway: GatewayFlags,
    },
}

#[derive(Args)]
pub struct CommonFlags {
    /// The folder in which this server keeps its keys and state
    #[arg(long, env = "POSTERN_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The IP address at which nodes reach this machine
    #[arg(long, env = "POSTERN_ADVERTISE", value_name = "IP", value_parser = reachable_address)]
    advertise: IpAddr,
    /// How much to log: error, warn, info, debug or trace
    #[arg(
        long,
        env = "POSTERN_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: Level,
    /// The log format. With json, each line is one JSON object
    #[arg(
        long,
        env = "POSTERN_LOG_FORMAT",
        value_name = "FORM",
        value_enum,
        default_value_t
    )]
    log_format: Format,
    /// The address on which to serve /metrics, /healthz and /readyz, without authentication [default: 127.0.0.1:9464]
    #[arg(long, env = "POSTERN_METRICS_LISTEN", value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct HubFlags {
    /// The address on which the hub listens for nodes and gateways
    #[arg(
        long,
        env = "POSTERN_NODE_LISTEN",
        value_name = "IP:PORT",
        default_value = "0.0.0.0:7443"
    )]
    node_listen: SocketAddr,
    /// The address on which the hub listens for the CLI and the web console
    #[arg(
        long,
        env = "POSTERN_OPERATOR_LISTEN",
        value_name = "IP:PORT",
        default_value = "127.0.0.1:8443"
    )]
    operator_listen: SocketAddr,
    /// The address at which users reach the hub, which is written into their configs [default: --operator-listen]
    #[arg(long, env = "POSTERN_OPERATOR_ADVERTISE", value_name = "HOST[:PORT]")]
    operator_advertise: Option<String>,
    /// The range from which nodes get their tunnel addresses. It cannot change after the first start
    /// [default: 198.18.0.0/15]
    #[arg(long, env = "POSTERN_TUNNEL_RANGE", value_name = "CIDR", value_parser = tunnel_range)]
    tunnel_range: Option<Ipv4Net>,
    /// Use a PostgreSQL database, which several hubs can share: postgres://USER:PASSWORD@HOST/NAME
    /// [default: SQLite in DIR]
    #[arg(
        long,
        env = "POSTERN_DATABASE_URL",
        value_name = "URL",
        hide_env_values = true,
        requires = "secrets_key_file"
    )]
    database_url: Option<String>,
    /// The file with the key that encrypts secrets in the database, as 64 hexadecimal digits [default: DIR/secrets.key]
    #[arg(long, env = "POSTERN_SECRETS_KEY_FILE", value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
    /// Replace the admin user's token and write a new admin.yaml, for when that file is lost or leaked
    #[arg(long, env = "POSTERN_NEW_ADMIN")]
    new_admin: bool,
    /// How long to keep flow records, which are the log of outbound connections
    #[arg(
        long,
        env = "POSTERN_FLOW_RETENTION",
        value_name = "TIME",
        default_value = "7d"
    )]
    #[arg(value_parser = humantime::parse_duration)]
    flow_retention: Duration,
    /// The maximum number of flow records to keep
    #[arg(
        long,
        env = "POSTERN_FLOW_MAX_RECORDS",
        value_name = "N",
        default_value_t = 1_000_000
    )]
    flow_max_records: u32,
    /// The OpenTofu program that `postern infra` runs on the hub, version 1.10 or later
    #[arg(
        long,
        env = "POSTERN_TOFU",
        value_name = "PROGRAM",
        default_value = "tofu"
    )]
    tofu: PathBuf,
    /// The name of the IAM role or the service account that OpenTofu runs as, in each cluster's account on AWS or GCP
    #[arg(long, env = "POSTERN_INFRA_ROLE", value_name = "NAME", default_value = DEFAULT_ROLE)]
    infra_role: String,
    /// A JSON file with the output `edge` of the edge module, if this hub runs in an edge
    #[arg(long, env = "POSTERN_EDGE_FILE", value_name = "FILE")]
    edge_file: Option<PathBuf>,
    /// Prove this hub to clouds with OIDC tokens. Publish the files from `postern infra issuer` at this URL
    #[arg(long, env = "POSTERN_OIDC_ISSUER", value_name = "URL", value_parser = issuer)]
    oidc_issuer: Option<String>,
    /// How often to check each cluster's cloud resources for changes made outside Postern; 0s turns this off
    #[arg(
        long,
        env = "POSTERN_DRIFT_INTERVAL",
        value_name = "TIME",
        default_value = "6h"
    )]
    #[arg(value_parser = humantime::parse_duration)]
    drift_interval: Duration,
    /// More root certificates for Azure's attested documents, as PEM, for when Azure moves to a new root
    #[arg(long, env = "POSTERN_AZURE_ROOTS", value_name = "FILE")]
    azure_roots: Option<PathBuf>,
    /// Where to store backups: a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://ACCOUNT/CONTAINER/PREFIX
    /// [default: DIR/backups]
    #[arg(long, env = "POSTERN_BACKUP_TO", value_name = "PLACE")]
    backup_to: Option<postern_hub::BackupTarget>,
    /// Where to keep every flow record and audit record, as compressed JSON lines: a place as for --backup-to
    #[arg(long, env = "POSTERN_ARCHIVE_TO", value_name = "PLACE")]
    archive_to: Option<postern_hub::BackupTarget>,
    /// How often to back up the hub's own database; 0s turns this off
    #[arg(
        long,
        env = "POSTERN_BACKUP_EVERY",
        value_name = "TIME",
        default_value = "1h"
    )]
    #[arg(value_parser = humantime::parse_duration)]
    backup_every: Duration,
    /// How many backups of the hub's own database to keep
    #[arg(long, env = "POSTERN_BACKUP_KEEP", value_name = "N", default_value_t = 48, value_parser = at_least_one())]
    backup_keep: usize,
    /// The URL to which the hub posts alerts
    #[arg(
        long,
        env = "POSTERN_WEBHOOK_URL",
        value_name = "URL",
        requires = "webhook_secret_file",
        hide_env_values = true
    )]
    webhook_url: Option<String>,
    /// The file with the secret that signs the alerts sent to --webhook-url
    #[arg(
        long,
        env = "POSTERN_WEBHOOK_SECRET_FILE",
        value_name = "FILE",
        requires = "webhook_url"
    )]
    webhook_secret_file: Option<PathBuf>,
    /// A PEM certificate chain, for browsers that connect directly to --operator-listen
    #[arg(
        long,
        env = "POSTERN_TLS_CERT",
        value_name = "FILE",
        requires = "tls_key"
    )]
    tls_cert: Option<PathBuf>,
    /// The PEM private key for --tls-cert
    #[arg(
        long,
        env = "POSTERN_TLS_KEY",
        value_name = "FILE",
        requires = "tls_cert"
    )]
    tls_key: Option<PathBuf>,
    /// The issuer URL of an OpenID Connect provider, through which people sign in
    #[arg(long, env = "POSTERN_SSO_ISSUER", value_name = "URL", requires = "sso_client_id", value_parser = trusted_issuer)]
    sso_issuer: Option<String>,
    /// The hub's client id at that provider
    #[arg(
        long,
        env = "POSTERN_SSO_CLIENT_ID",
        value_name = "ID",
        requires = "sso_issuer"
    )]
    sso_client_id: Option<String>,
    /// The file with the hub's client secret, unless it is a public client
    #[arg(
        long,
        env = "POSTERN_SSO_CLIENT_SECRET_FILE",
        value_name = "FILE",
        requires = "sso_issuer"
    )]
    sso_client_secret_file: Option<PathBuf>,
    /// The claim in which the provider lists a person's groups
    #[arg(
        long,
        env = "POSTERN_SSO_GROUPS_CLAIM",
        value_name = "CLAIM",
        default_value = "groups"
    )]
    sso_groups_claim: String,
    /// An issuer whose ID tokens CI jobs may sign in with, such as https://token.actions.githubusercontent.com.
    /// Repeat the flag for several
    #[arg(long, env = "POSTERN_CI_ISSUER", value_name = "URL", value_delimiter = ',', value_parser = trusted_issuer)]
    ci_issuer: Vec<String>,
}

#[derive(Args)]
pub struct GatewayFlags {
    /// The address on which the gateway listens for nodes' tunnels (UDP) and for other gateways (TCP)
    #[arg(
        long,
        env = "POSTERN_WIREGUARD_LISTEN",
        value_name = "IP:PORT",
        default_value = "0.0.0.0:51820"
    )]
    wireguard_listen: SocketAddr,
    /// A DNS server that resolves allowed names. Repeat the flag for several [default: those in /etc/resolv.conf]
    #[arg(long, env = "POSTERN_DNS_UPSTREAM", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = resolver)]
    dns_upstream: Vec<SocketAddr>,
    /// This gateway's availability zone. Nodes in the same zone prefer this gateway
    #[arg(long, env = "POSTERN_ZONE")]
    zone: Option<String>,
    /// Also append flow records to this file as JSON lines; `-` is standard output
    #[arg(long, env = "POSTERN_FLOW_LOG", value_name = "FILE")]
    flow_log: Option<PathBuf>,
    /// The maximum number of open connections for one node
    #[arg(long, env = "POSTERN_MAX_FLOWS", value_name = "N", default_value_t = 65_536, value_parser = at_least_one())]
    max_flows: usize,
    /// The maximum number of grants (addresses allowed by a DNS lookup) for one cluster
    #[arg(long, env = "POSTERN_MAX_GRANTS", value_name = "N", default_value_t = 262_144, value_parser = at_least_one())]
    max_grants: usize,
    /// The most disk space that the image mirror uses for its cache, such as 500MB or 20GiB; 0 turns the cache off
    #[arg(
        long,
        env = "POSTERN_MIRROR_CACHE",
        value_name = "SIZE",
        default_value = "10GiB"
    )]
    mirror_cache: bytesize::ByteSize,
    /// The number of threads that forward packets. More than one requires CAP_BPF [default: one for each core]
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
        let (Self::Serve { common, .. } | Self::Hub { common, .. } | Self::Gateway { common, .. }) =
            &self;
        logs::start(common.log_level, common.log_format);
        let (stop, probes) = (
            prepare_process()?,
            Probes::bind(common.metrics_listen).await?,
        );
        match self {
            Self::Hub { common, hub } => {
                let clouds = clouds(hub.azure_roots()?);
                let settings = hub.settings(&common, database);
                let hub = Hub::open(
                    &settings,
                    Listeners::bind(&settings)?,
                    Dependencies::new(clouds),
                )
                .await?;
                probes.serve(Some(hub.monitor()), None);
                hub.run(stop).await
            }
            Self::Gateway {
                common,
                hub,
                hub_pin,
                token,
                gateway,
            } => {
                let token = token.map(|token| token.trim().into());
                let gateway = Gateway::bind(gateway.settings(&common))?;
                probes.serve(None, Some(gateway.monitor()));
                gateway
                    .run(
                        HubAccess {
                            addresses: hub,
                            pin: hub_pin,
                            token,
                        },
                        stop,
                    )
                    .await
            }
            Self::Serve {
                common,
                hub,
                gateway,
            } => {
                let clouds = clouds(hub.azure_roots()?);
                let settings = hub.settings(&common, database);
                let listeners = Listeners::bind(&settings)?;
                let gateway = Gateway::bind(gateway.settings(&CommonFlags {
                    data_dir: common.data_dir.join("gateway"),
                    ..common
                }))?;
                let hub = Hub::open(&settings, listeners, Dependencies::new(clouds)).await?;
                probes.serve(Some(hub.monitor()), Some(gateway.monitor()));
                serve(hub, gateway, stop).await
            }
        }
    }
}

/// The clouds that a hub can call. Only this crate names them.
pub fn clouds(azure_roots: Vec<CertificateDer<'static>>) -> Clouds {
    Clouds::default()
        .with(Provider::Aws, Arc::new(postern_aws::Aws::default()))
        .with(Provider::Gcp, Arc::new(postern_gcp::Gcp::default()))
        .with(
            Provider::Azure,
            Arc::new(Azure::new(Verifier::new(azure_roots))),
        )
}

/// Runs both servers. The gateway stops first, so that the hub can still store the gateway's last flow records.
async fn serve(hub: Hub, gateway: Gateway, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let (address, pin) = hub.local_access()?;
    let token = hub.local_gateway_token(gateway.id().as_deref()).await?;
    let mut gateway_ended = Ok(());
    hub.run(async {
        gateway_ended = gateway
            .run(
                HubAccess {
                    addresses: vec![address],
                    pin,
                    token,
                },
                stop,
            )
            .await
    })
    .await?;
    gateway_ended
}

/// Raises the limit on open files, and returns a future that completes on SIGTERM or SIGINT.
fn prepare_process() -> anyhow::Result<impl Future<Output = ()>> {
    // Each node needs a socket, and the usual soft limit is only 1,024.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
        .context("cannot raise the limit on open files")?;

    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    // Ignore SIGHUP, which log rotation sends. Its handler stays installed after the listener is dropped.
    drop(signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

impl HubFlags {
    fn azure_roots(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let Some(path) = &self.azure_roots else {
            return Ok(Vec::new());
        };
        let read = || {
            let roots = CertificateDer::pem_slice_iter(postern_os::read_text(path)?.as_bytes())
                .collect::<Result<Vec<_>, _>>()?;
            ensure!(!roots.is_empty(), "it holds no certificate");
            Ok(roots)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn settings(self, common: &CommonFlags, database: Option<&Database>) -> postern_hub::Settings {
        postern_hub::Settings {
            database: database.cloned(),
            data_dir: common.data_dir.clone(),
            advertise: common.advertise,
            node_listen: self.node_listen,
            operator_listen: self.operator_listen,
            operator_advertise: self.operator_advertise,
            tunnel_range: self.tunnel_range,
            secrets_key_file: self.secrets_key_file,
            new_admin: self.new_admin,
            flow_retention: self.flow_retention,
            flow_max_records: self.flow_max_records,
            backup_to: self.backup_to,
            archive_to: self.archive_to,
            backups: postern_cluster::Backups {
                every: Some(self.backup_every.as_secs() as i64).filter(|every| *every > 0),
                keep: self.backup_keep,
            },
            webhook: self.webhook_url.zip(self.webhook_secret_file),
            tls: self.tls_cert.zip(self.tls_key),
            logins: LoginSettings {
                sso: self
                    .sso_issuer
                    .zip(self.sso_client_id)
                    .map(|(issuer, client_id)| SsoSettings {
                        issuer,
                        client_id,
                        client_secret_file: self.sso_client_secret_file,
                        groups_claim: self.sso_groups_claim,
                    }),
                ci_issuers: self.ci_issuer,
            },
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
    fn settings(self, common: &CommonFlags) -> postern_gateway::Settings {
        postern_gateway::Settings {
            data_dir: common.data_dir.clone(),
            advertise: common.advertise,
            wireguard_listen: self.wireguard_listen,
            dns_upstreams: self.dns_upstream,
            zone: self.zone,
            flow_log: self.flow_log,
            max_flows_per_node: self.max_flows,
            max_grants_per_cluster: self.max_grants,
            mirror_cache: self.mirror_cache.as_u64(),
            threads: self.threads,
        }
    }
}

fn reachable_address(text: &str) -> anyhow::Result<IpAddr> {
    let address: IpAddr = text
        .parse()
        .context("give an IP address with no port, since nodes have no DNS until they join")?;
    ensure!(
        !address.is_unspecified() && !address.is_multicast(),
        "give an address that nodes can reach"
    );
    Ok(address)
}

fn tunnel_range(text: &str) -> anyhow::Result<Ipv4Net> {
    let range: Ipv4Net = text.parse()?;
    ensure!(
        range == range.trunc() && (8..=29).contains(&range.prefix_len()),
        "give a whole range from /8 to /29"
    );
    ensure!(
        scope(range) != Scope::Forbidden,
        "it is loopback, link-local or multicast"
    );
    Ok(range)
}

fn issuer(text: &str) -> anyhow::Result<String> {
    let url = text.trim_end_matches('/');
    let is_plain = |rest: &str| {
        !rest.is_empty()
            && rest
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c))
    };
    ensure!(
        url.strip_prefix("https://").is_some_and(is_plain),
        "a cloud takes only an https URL with no port or query"
    );
    Ok(url.into())
}

fn trusted_issuer(text: &str) -> anyhow::Result<String> {
    postern_hub::secure_url(text).map(|_| text.into())
}

fn resolver(text: &str) -> anyhow::Result<SocketAddr> {
    Ok(text.parse().or_else(|_| {
        text.parse()
            .map(|address: IpAddr| SocketAddr::new(address, 53))
    })?)
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}
