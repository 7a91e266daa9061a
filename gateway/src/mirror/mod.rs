//! Serves the mirror inside the tunnel, under each node's policy.

mod pulls;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ahash::AHashMap;
use anyhow::Context;
use async_trait::async_trait;
use postern_mirror::{Admission, BadRequest, Digest, Error, Gatekeeper, Mirror, Permit, Pull};
use postern_policy::{Destination, ImageRule, MIRROR_PORT, PullVerdict, Transport};
use postern_tunnel::net::gateway::DEVICE;
use secrecy::SecretString;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::pulls::Pulls;
use crate::dns::Resolver;
use crate::lock;
use crate::log::FlowLog;
use crate::roster::{Cluster, Roster};

/// How many connections a node may have. Further ones are closed.
const CONNECTIONS: usize = 64;
/// A node that has taken no byte for this long loses its connection.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Server {
    pub mirror: Mirror,
    pub roster: Arc<Mutex<Roster>>,
    pub resolver: Arc<Resolver>,
    pub log: FlowLog,
}

/// A node, with a clone for each of its connections.
#[derive(Clone)]
struct Client {
    server: Arc<Server>,
    pulls: Arc<Pulls>,
    /// It counts the clones.
    connection: Arc<()>,
}

struct Admitted {
    server: Arc<Server>,
    pulls: Arc<Pulls>,
    cluster: Arc<Cluster>,
    rule: Arc<ImageRule>,
    login: Option<SecretString>,
    pull: Pull,
}

/// The socket is bound to the tunnel's device, so nothing else on the network can pull. Connections inherit its options.
pub fn listen(address: Ipv4Addr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        socket.bind_device(Some(DEVICE.as_bytes()))?;
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(STALL_TIMEOUT))?;
        socket.bind(&SocketAddr::from((address, MIRROR_PORT)).into())?;
        socket.listen(1024)?;
        TcpListener::from_std(socket.into())
    };
    listen().with_context(|| format!("cannot serve the mirror at {address}:{MIRROR_PORT}; no other program may listen on that port of every address"))
}

impl Server {
    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        let mut nodes: AHashMap<String, Client> = AHashMap::new();
        let mut connections = JoinSet::new();
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(_) = connections.join_next() => continue,
                _ = ticks.tick() => {
                    nodes.retain(|_, node| node.pulls.flush() || Arc::strong_count(&node.pulls) > 1);
                    continue;
                }
            };
            let Ok((stream, from)) = accepted else {
                // The process is most likely out of file descriptors.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let IpAddr::V4(address) = from.ip() else {
                continue;
            };
            let Some((member, _)) = lock(&server.roster).at(address) else {
                continue;
            };
            let node = nodes.entry(member.id.clone()).or_insert_with(|| Client {
                server: server.clone(),
                pulls: Pulls::new(member, server.log.clone()).into(),
                connection: Arc::default(),
            });
            if Arc::strong_count(&node.connection) <= CONNECTIONS {
                let client = node.clone();
                connections.spawn(async move { client.server.mirror.serve(stream, &client).await });
            }
        }
    }
}

impl Gatekeeper for Client {
    /// The policy is looked up for each request, since a connection may outlive it.
    fn admit(&self, pull: &Pull) -> Admission {
        let member = &self.pulls.member;
        let found = lock(&self.server.roster).at(member.address);
        let Some((_, cluster)) = found.filter(|(now_there, _)| now_there.id == member.id) else {
            return Admission::Refuse("this node has been removed".into());
        };
        match cluster.policy.judge_pull(&pull.repository, member.source()) {
            PullVerdict::Mirrored(rule) => {
                let login = rule.login.clone().and_then(|name| {
                    lock(&self.server.roster)
                        .logins
                        .get(&(cluster.name.clone(), name))
                        .cloned()
                });
                let (server, pulls) = (self.server.clone(), self.pulls.clone());
                Admission::Serve(Arc::new(Admitted {
                    server,
                    pulls,
                    cluster,
                    rule,
                    login,
                    pull: pull.clone(),
                }))
            }
            PullVerdict::Direct(rule) => {
                self.pulls.note_redirect(pull, rule.as_deref());
                Admission::Redirect
            }
            PullVerdict::Observed => {
                self.pulls.note_denial(pull, true);
                Admission::Redirect
            }
            PullVerdict::Denied => {
                self.pulls.note_denial(pull, false);
                Admission::Refuse(format!(
                    "the egress policy of cluster {} does not cover this image; add {} to `egress.images`",
                    cluster.name, pull.repository
                ))
            }
        }
    }

    fn note_refusal(&self, why: &BadRequest) {
        self.pulls.note_bad_request(why);
    }
}

#[async_trait]
impl Permit for Admitted {
    fn tenant(&self) -> &str {
        &self.cluster.name
    }

    fn login(&self) -> Option<&SecretString> {
        self.login.as_ref()
    }

    async fn addresses(&self, host: &str, port: u16) -> Result<Vec<Ipv4Addr>, Error> {
        let found = match (host.parse(), host.parse()) {
            (Ok(address), _) => vec![address],
            (_, Ok(name)) => self
                .server
                .resolver
                .addresses(&name)
                .await
                .map_err(|why| Error::Unavailable(format!("{name} does not resolve: {why}")))?,
            _ => {
                return Err(Error::Unavailable(
                    "it leads to neither a name nor an IPv4 address".into(),
                ));
            }
        };
        let off_limits = lock(&self.server.roster).off_limits.clone();
        let check = |address: Ipv4Addr| {
            let to = Destination {
                address,
                port,
                transport: Transport::Tcp,
            };
            self.cluster
                .policy
                .check_mirror_target(&self.rule, to, &off_limits)
                .map(|()| address)
                .map_err(|why| Error::Forbidden(address, why))
        };
        let (allowed, refused): (Vec<_>, Vec<_>) =
            found.into_iter().map(check).partition(Result::is_ok);
        if allowed.is_empty() { refused } else { allowed }
            .into_iter()
            .collect()
    }

    fn note_manifest(&self, digests: Vec<Digest>) {
        self.pulls.note_manifest(&self.pull, &self.rule, digests);
    }

    fn note_sent(&self, bytes: u64) {
        self.pulls.note_sent(&self.pull, &self.rule, bytes);
    }

    fn note_failure(&self, error: &Error) {
        self.pulls.note_failure(&self.pull, error);
    }
}
