//! Asks the real resolvers. Each query is made afresh, so nothing of a node's own message leaves but a name and a type.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Context;
use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{TokioResolver, system_conf};
use postern_policy::HostName;

pub struct Upstream(TokioResolver);

impl Upstream {
    /// With no `servers`, those of the host.
    pub fn new(servers: &[SocketAddr]) -> anyhow::Result<Self> {
        let mut servers: Vec<NameServerConfig> = servers.iter().map(server).collect();
        if servers.is_empty() {
            let host = system_conf::read_system_conf();
            servers = host.context("cannot read the host's resolvers; name one with --dns-upstream")?.0.name_servers;
        }
        let config = ResolverConfig::from_name_servers(servers);
        let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        // Two tries must end before the 5 s after which clients give up.
        (options.timeout, options.attempts) = (Duration::from_secs(2), 1);
        options.negative_max_ttl = Some(Duration::from_secs(super::LONGEST_TTL.into()));
        options.cache_size = 16_384;
        Ok(Self(builder.build()?))
    }

    /// The records at the end of `name`'s chain of CNAMEs, and how many seconds they are good for.
    pub async fn look_up(&self, name: &HostName, kind: RecordType) -> Result<(Vec<RData>, u32), ResponseCode> {
        let mut full =
            Name::from_labels(name.as_str().split('.').map(str::as_bytes)).or(Err(ResponseCode::NXDomain))?;
        full.set_fqdn(true);
        match self.0.lookup(full, kind).await {
            Ok(found) => {
                let ttl = found.valid_until().saturating_duration_since(Instant::now()).as_secs_f32().ceil() as u32;
                let records = found.answers().iter().filter(|record| record.record_type() == kind);
                Ok((records.map(|record| record.data.clone()).collect(), ttl))
            }
            Err(cause) if cause.is_nx_domain() => Err(ResponseCode::NXDomain),
            Err(cause) if cause.is_no_records_found() => Ok((Vec::new(), 0)),
            Err(cause) => {
                tracing::debug!(%name, "the upstream resolver failed: {cause}");
                Err(ResponseCode::ServFail)
            }
        }
    }
}

fn server(address: &SocketAddr) -> NameServerConfig {
    let mut server = NameServerConfig::udp_and_tcp(address.ip());
    server.connections.iter_mut().for_each(|connection| connection.port = address.port());
    server
}
