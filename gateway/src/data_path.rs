//! The running tunnel, firewall and resolver, kept in step with what the hub says.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use anyhow::{Context, ensure};
use ipnet::Ipv4Net;
use postern_policy::{Egress, Grants, Policy};
use postern_proto::text::now;
use postern_proto::v1::{ClusterPolicy, GatewayStatus, GatewayUpdate, Sibling, TunnelPeer};
use postern_proto::{Snapshot, StateDir};
use postern_tunnel::net::gateway::{self as net, Forwarding};
use postern_tunnel::{Engine, Peer, PrivateKey, PublicKey, Socket, Tun, Tunnel, Whereabouts};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::dns::{Resolver, Server, Upstream};
use crate::firewall::{Change, Firewall, FlowLimits};
use crate::grant_file::GrantFile;
use crate::log::FlowLog;
use crate::roster::{Cluster, Member, Roster};
use crate::siblings::{self, Arrears, Feed, Siblings};
use crate::upkeep::{Findings, Upkeep};
use crate::uplink::Uplink;
use crate::{Settings, lock};

/// A session that is older than this has expired.
const SESSION_LIFE: Duration = Duration::from_secs(180);
const NO_WAY_OUT: &str = "it has lost its way out: no server answers that did before, so nodes use other gateways";
/// A new peer costs its thread a key agreement, and packets wait meanwhile.
const PEERS_AT_ONCE: usize = 8;

/// What can be had before anything is changed or the hub is asked.
pub struct Parts {
    /// For each thread.
    pub pairs: Vec<(Tun, Socket)>,
    /// For other gateways, on the same port.
    pub listener: std::net::TcpListener,
    pub upstream: Upstream,
}

pub struct DataPath {
    // In the order in which they stop: no packet is forwarded after the table has gone.
    tasks: JoinSet<()>,
    tunnel: Tunnel<Firewall>,
    _forwarding: Arc<Mutex<Forwarding>>,
    range: Ipv4Net,
    pub snapshot: Snapshot,
    roster: Arc<Mutex<Roster>>,
    upkeep: Upkeep,
    pub findings: mpsc::Receiver<Findings>,
    host_addresses: Vec<Ipv4Addr>,
    /// Read from disk, for clusters that have not been named yet.
    loaded_grants: AHashMap<String, Grants>,
    max_grants: usize,
    off_limits: Vec<Ipv4Net>,
    siblings: watch::Sender<Vec<Sibling>>,
    arrears: Arrears,
    uplink: Arc<Uplink>,
    has_obstacle: bool,
    is_ready: bool,
}

impl DataPath {
    pub async fn start(
        parts: Parts,
        (key, sibling_key): (PrivateKey, siblings::Key),
        everything: GatewayUpdate,
        dir: Arc<StateDir>,
        settings: &Settings,
        log: FlowLog,
    ) -> anyhow::Result<Self> {
        let range: Ipv4Net = everything.tunnel_range.parse().context("the hub sent no tunnel range")?;
        let address = range.hosts().next().context("the tunnel range is empty")?;
        let (grant_file, loaded_grants) = GrantFile::open(dir, settings.max_grants_per_cluster)?;
        let (grant_file, roster) = (Arc::new(grant_file), Arc::<Mutex<Roster>>::default());

        let forwarding = Forwarding::set_up(Ipv4Net::new_assert(address, range.prefix_len())).await?;
        let (forwarding, server, mut tasks) =
            (Arc::new(Mutex::new(forwarding)), Server::bind(address)?, JoinSet::new());
        let feed = Arc::new(Feed::new(roster.clone(), grant_file.clone()));
        let firewall =
            Firewall::new(address, flow_limits(settings.max_flows_per_node, net::conntrack_limit()), log.clone());
        tasks.spawn(
            server.serve(Resolver::new(roster.clone(), parts.upstream, feed.clone(), firewall.uplink(), log).into()),
        );
        let upkeep = Upkeep { forwarding: Arc::downgrade(&forwarding), roster: roster.clone(), grant_file };
        let (finder, findings) = mpsc::channel(1);
        tasks.spawn(upkeep.clone().run(finder));
        let mut path = Self {
            tasks,
            tunnel: Tunnel::start(parts.pairs, key, || firewall.fork())?,
            _forwarding: forwarding,
            range,
            snapshot: Snapshot::default(),
            roster,
            upkeep,
            findings,
            host_addresses: net::host_addresses().await?,
            loaded_grants,
            max_grants: settings.max_grants_per_cluster,
            off_limits: Vec::new(),
            siblings: watch::Sender::default(),
            arrears: Arrears::default(),
            uplink: firewall.uplink(),
            has_obstacle: false,
            is_ready: false,
        };
        path.tunnel.with(|engine| engine.is_ready = false).await?;
        path.apply(everything).await?;
        path.loaded_grants = AHashMap::new();

        parts.listener.set_nonblocking(true)?;
        let (listener, arrears) = (TcpListener::from_std(parts.listener)?, path.arrears.clone());
        path.tasks.spawn(Siblings { key: sibling_key, listener, feed, arrears }.keep_up(path.siblings.subscribe()));
        let (uplink, siblings) = (path.uplink.clone(), path.siblings.subscribe());
        path.tasks.spawn(async move { uplink.watch(|| !siblings.borrow().is_empty()).await });
        Ok(path)
    }

    pub async fn apply(&mut self, update: GatewayUpdate) -> anyhow::Result<()> {
        ensure!(
            update.tunnel_range == self.range.to_string(),
            "the hub's tunnel range is {} and this gateway's was {}; start it with an empty --data-dir",
            update.tunnel_range,
            self.range
        );
        let clusters: Vec<_> = update.clusters.iter().map(|cluster| self.compile(cluster)).collect();
        // The firewall before the resolver, so that no name resolves whose connection would still be refused.
        self.change(clusters.iter().cloned().map(Change::Policy).collect()).await?;

        let (mut changes, mut gone, mut come) = (Vec::new(), Vec::new(), Vec::new());
        {
            let mut roster = lock(&self.roster);
            roster.clusters.extend(clusters.into_iter().map(|cluster| (cluster.name.clone(), cluster)));
            update.removed_clusters.iter().for_each(|name| drop(roster.clusters.remove(name)));

            for (key, address) in update.removed_peers.iter().filter_map(|id| parse(self.snapshot.peers.get(id)?)) {
                roster.members.remove(&address);
                changes.push(Change::Leave(address));
                gone.push(key);
            }
            for peer in &update.peers {
                let (Some((key, address)), Some(cluster)) = (parse(peer), roster.clusters.get(&peer.cluster).cloned())
                else {
                    tracing::warn!(node = peer.name, "the hub sent a peer that makes no sense");
                    continue;
                };
                come.push((key, address));
                // A node that only has a new key keeps its flows.
                if roster.members.get(&address).is_none_or(|member| member.id != peer.node_id) {
                    let member = Arc::new(Member::new(&peer.node_id, &peer.name, &peer.cluster, address));
                    roster.members.insert(address, member.clone());
                    changes.push(Change::Join(member, cluster));
                }
            }
        }
        self.refresh_off_limits().await?;
        // In two steps, so that a node that must leave is still sent its resets.
        self.change(changes).await?;
        self.tunnel.with(|engine| gone.into_iter().for_each(|key| engine.remove_peer(key))).await?;
        // While there are no peers there are no packets to wait.
        let at_once = if self.snapshot.peers.is_empty() { usize::MAX } else { PEERS_AT_ONCE };
        for some in come.chunks(at_once).map(<[_]>::to_vec) {
            let set =
                |engine: &mut Engine<_>| some.into_iter().for_each(|(key, at)| engine.set_peer(key, Peer::Node(at)));
            self.tunnel.with(set).await?;
        }
        if let Some(siblings) = &update.siblings {
            self.siblings.send_replace(siblings.gateways.clone());
        }
        self.snapshot.apply(update);
        Ok(())
    }

    pub async fn whereabouts(&self) -> anyhow::Result<Vec<Whereabouts>> {
        Ok(self.tunnel.with(|engine| engine.whereabouts().collect::<Vec<_>>()).await?.concat())
    }

    /// Calls the nodes that the last process knew.
    pub async fn recall(&self, nodes: Vec<Whereabouts>) -> anyhow::Result<()> {
        Ok(self.tunnel.with(|engine| nodes.into_iter().for_each(|node| engine.recall(node))).await.map(drop)?)
    }

    /// Ends the temporary rules that are due. That is the gateway's job, since the hub may be down by then.
    pub async fn expire_rules(&mut self) -> anyhow::Result<()> {
        let is_stale = |cluster: &&Arc<Cluster>| cluster.policy.good_until.is_some_and(|until| until <= now());
        let clusters: Vec<_> = (lock(&self.roster).clusters.values().filter(is_stale))
            .filter_map(|cluster| self.snapshot.clusters.get(&cluster.name).cloned())
            .collect();
        if clusters.is_empty() {
            return Ok(());
        }
        self.apply(GatewayUpdate { tunnel_range: self.range.to_string(), clusters, ..GatewayUpdate::default() }).await
    }

    /// It has the grants of every other gateway that it can reach.
    pub fn is_level(&self) -> bool {
        self.arrears.are_paid()
    }

    /// Tells nodes whether to send new flows here, and returns that.
    pub async fn announce_readiness(&mut self) -> anyhow::Result<bool> {
        let is_ready = self.is_level() && !self.uplink.is_lost() && !self.has_obstacle;
        if std::mem::replace(&mut self.is_ready, is_ready) != is_ready {
            self.tunnel.with(move |engine| engine.is_ready = is_ready).await?;
        }
        Ok(is_ready)
    }

    /// Takes in what was found of the host, and says how things stand. An error means that the data path is dead.
    pub async fn check(&mut self, Findings { addresses, problem }: Findings) -> anyhow::Result<GatewayStatus> {
        if let Some(addresses) = addresses {
            self.host_addresses = addresses;
        }
        self.refresh_off_limits().await?;
        let shards = self.tunnel.with(|engine| {
            let live = engine.peers().filter(|peer| peer.since_handshake.is_some_and(|age| age < SESSION_LIFE));
            (live.map(|peer| peer.key).collect::<Vec<_>>(), engine.filter.open_flows() as u64)
        });
        let shards = shards.await?;
        let (live, open_flows): (AHashSet<_>, _) = (shards.iter().flat_map(|(live, _)| live).collect(), shards[0].1);
        let peers = self.snapshot.peers.values().filter(|peer| parse(peer).is_some_and(|(key, _)| live.contains(&key)));
        let live_nodes = peers.map(|peer| peer.node_id.clone()).collect();
        self.has_obstacle = problem.is_some();
        let problem = problem.or_else(|| self.uplink.is_lost().then(|| NO_WAY_OUT.into()));
        Ok(GatewayStatus { problem: problem.unwrap_or_default(), live_nodes, open_flows })
    }

    /// Resets every connection, so that clients retry at once, and writes their last records.
    pub async fn stop(self) -> anyhow::Result<()> {
        let leaving = lock(&self.roster).members.keys().copied().map(Change::Leave).collect();
        self.change(leaving).await?;
        self.upkeep.save_grants()
    }

    /// Tells every thread's firewall. A node joins only its own.
    async fn change(&self, mut changes: Vec<Change>) -> anyhow::Result<()> {
        let tell = move |engine: &mut Engine<Firewall>| {
            changes.retain(|change| !matches!(change, Change::Join(member, _) if !engine.shard().has(member.address)));
            engine.filter.change(changes);
        };
        Ok(self.tunnel.with(tell).await.map(drop)?)
    }

    fn compile(&mut self, ClusterPolicy { name, egress }: &ClusterPolicy) -> Arc<Cluster> {
        let egress: Egress = serde_json::from_str(egress).unwrap_or_else(|cause| {
            tracing::error!(cluster = name, "cannot read the policy, so all is denied; upgrade this gateway: {cause}");
            Egress::default()
        });
        tracing::info!(cluster = name, mode = %egress.mode, rules = egress.rules.len(), "policy in force");
        let kept = lock(&self.roster).clusters.get(name).map(|cluster| cluster.grants.clone());
        let loaded = || Mutex::new(self.loaded_grants.remove(name).unwrap_or(Grants::new(self.max_grants))).into();
        Arc::new(Cluster {
            name: name.clone(),
            policy: Policy::new(egress, now()),
            grants: kept.unwrap_or_else(loaded),
        })
    }

    async fn refresh_off_limits(&mut self) -> anyhow::Result<()> {
        let mut ranges: Vec<Ipv4Net> = self.host_addresses.iter().copied().map(Ipv4Net::from).collect();
        ranges.extend(lock(&self.roster).clusters.values().flat_map(|cluster| &cluster.policy.nodes));
        ranges.push(self.range);
        ranges.sort();
        if ranges != self.off_limits {
            self.off_limits = ranges.clone();
            self.change(vec![Change::OffLimits(ranges)]).await?;
        }
        Ok(())
    }
}

fn parse(peer: &TunnelPeer) -> Option<(PublicKey, Ipv4Addr)> {
    Some((PublicKey(peer.public_key[..].try_into().ok()?), peer.address.parse().ok()?))
}

/// When conntrack is full the kernel drops packets in silence, so our own limits stay below it.
fn flow_limits(wanted_per_node: usize, conntrack: Option<usize>) -> FlowLimits {
    let in_all = conntrack.map_or(usize::MAX, |kernel| kernel / 4 * 3);
    let per_node = wanted_per_node.min(in_all / 2);
    if per_node < wanted_per_node {
        tracing::warn!("a node may have {per_node} open flows; raise net.netfilter.nf_conntrack_max for more");
    }
    FlowLimits { per_node, in_all }
}

#[cfg(test)]
#[test]
fn our_limits_on_flows_stay_below_the_kernels_and_one_node_cannot_take_them_all() {
    let limits = [Some(262_144), Some(65_536), None].map(|kernel| flow_limits(65_536, kernel));
    let expected = [(65_536, 196_608), (24_576, 49_152), (65_536, usize::MAX)];
    assert_eq!(limits.map(|limits| (limits.per_node, limits.in_all)), expected);
}
