//! The running tunnel, firewall, resolver and mirror, kept in step with what the hub says.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ahash::AHashSet;
use anyhow::{Context, ensure};
use ipnet::Ipv4Net;
use postern_mirror::Mirror;
use postern_os::StateDir;
use postern_os::clock::now;
use postern_policy::{Egress, OffLimits, Policy};
use postern_proto::Snapshot;
use postern_proto::v1::{ClusterPolicy, GatewayStatus, GatewayUpdate, PodUpdate, Sibling};
use postern_tunnel::net::conntrack::Conntrack;
use postern_tunnel::net::gateway::Forwarding;
use postern_tunnel::{Engine, LastEndpoints, Peer, PrivateKey, Socket, Tun, Tunnel};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::conntrack_firewall::{ConntrackFirewall, flow_limits};
use crate::dns::{Resolver, Server, Upstream};
use crate::firewall::{Change, Firewall};
use crate::grant_file::GrantFile;
use crate::grant_store::GrantStore;
use crate::health::Health;
use crate::log::FlowLog;
use crate::peer_changes::{PeerChanges, parse};
use crate::placements::Placements;
use crate::roster::{Cluster, Roster};
use crate::siblings::{self, Feed, PendingSyncs, Siblings};
use crate::uplink::Uplink;
use crate::watchdog::Watchdog;
use crate::{Settings, lock, mirror};

/// A node sends a keepalive every 25 s, so one that has been silent for longer than this has no tunnel.
const LONGEST_SILENCE: Duration = Duration::from_secs(35);
const MIRROR_CACHE: &str = "mirror";
const NO_WAY_OUT: &str = "it has lost its way out: no server answers that did before";
/// A new peer costs its thread a key agreement, and packets wait meanwhile.
const PEERS_AT_ONCE: usize = 8;

/// The devices and sockets that are opened before the host is changed or the hub is asked.
pub struct Parts {
    /// A TUN queue and a socket for each thread.
    pub pairs: Vec<(Tun, Socket)>,
    /// The listener for other gateways, on the same port.
    pub listener: std::net::TcpListener,
    pub upstream: Arc<Upstream>,
}

pub struct DataPath {
    // The fields are in the order in which they stop: no packet is forwarded after the table has gone.
    tasks: JoinSet<()>,
    tunnel: Tunnel<ConntrackFirewall>,
    watchdog: Watchdog,
    range: Ipv4Net,
    pub snapshot: Snapshot,
    roster: Arc<Mutex<Roster>>,
    grants: Arc<Feed>,
    pub placements: Arc<Placements>,
    siblings: watch::Sender<Vec<Sibling>>,
    pending_syncs: PendingSyncs,
    uplink: Arc<Uplink>,
    upstream: Arc<Upstream>,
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
        let range: Ipv4Net = everything
            .tunnel_range
            .parse()
            .context("the hub sent no tunnel range")?;
        let address = range.hosts().next().context("the tunnel range is empty")?;
        let mirror = Mirror::new(dir.join(MIRROR_CACHE), settings.mirror_cache)?;
        let store = Arc::new(GrantStore::new(settings.max_grants_per_cluster));
        let grants = Arc::new(Feed::new(store.clone(), GrantFile::open(dir, store)?));
        let roster = Arc::<Mutex<Roster>>::default();
        let firewall = Firewall::new(
            address,
            flow_limits(settings.max_flows_per_node),
            log.clone(),
        );
        let uplink = firewall.uplink();

        let forwarding = Forwarding::set_up(
            Ipv4Net::new_assert(address, range.prefix_len()),
            &parts.pairs[0].0,
        )?;
        let mut tasks = JoinSet::new();
        let resolver = Arc::new(Resolver::new(
            roster.clone(),
            parts.upstream.clone(),
            grants.clone(),
            uplink.clone(),
            log.clone(),
        ));
        tasks.spawn(Server::bind(address)?.serve(resolver.clone()));
        let mirror = mirror::Server {
            mirror,
            roster: roster.clone(),
            resolver,
            log,
        };
        tasks.spawn(mirror.serve(mirror::listen(address)?));
        let watchdog = Watchdog::start(forwarding, uplink.clone())?;
        let filter = || {
            Ok(ConntrackFirewall {
                firewall: firewall.fork(),
                conntrack: Conntrack::open()?,
            })
        };
        let mut path = Self {
            tasks,
            tunnel: Tunnel::start(parts.pairs, key, filter)?,
            watchdog,
            range,
            snapshot: Snapshot::default(),
            roster,
            grants: grants.clone(),
            placements: firewall.placements(),
            siblings: watch::Sender::default(),
            pending_syncs: PendingSyncs::default(),
            uplink: uplink.clone(),
            upstream: parts.upstream.clone(),
        };
        path.announce_readiness(false).await?;
        path.apply(everything).await?;

        parts.listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(parts.listener)?;
        let siblings = Siblings {
            key: sibling_key,
            listener,
            feed: grants,
            pending_syncs: path.pending_syncs.clone(),
        };
        path.tasks
            .spawn(siblings.keep_up(path.siblings.subscribe()));
        path.tasks.spawn(async move { uplink.watch().await });
        path.tasks.spawn(parts.upstream.watch());
        Ok(path)
    }

    pub async fn apply(&mut self, update: GatewayUpdate) -> anyhow::Result<()> {
        ensure!(
            update.tunnel_range == self.range.to_string(),
            "the hub's tunnel range is {} and this gateway's was {}; start it with an empty --data-dir",
            update.tunnel_range,
            self.range
        );
        let clusters: Vec<_> = update
            .clusters
            .iter()
            .map(|cluster| self.compile(cluster))
            .collect();
        // The firewall is updated before the resolver, so that no name resolves whose connection would still be
        // refused.
        self.change(clusters.iter().cloned().map(Change::Policy).collect())
            .await?;

        let PeerChanges {
            leaving,
            joining,
            old_keys,
            new_keys,
        } = {
            let mut roster = lock(&self.roster);
            roster.clusters.extend(
                clusters
                    .into_iter()
                    .map(|cluster| (cluster.name.clone(), cluster)),
            );
            let is_changed = |name: &String| {
                update.removed_clusters.contains(name)
                    || update.clusters.iter().any(|it| it.name == *name)
            };
            roster.logins.retain(|(cluster, _), _| !is_changed(cluster));
            for cluster in &update.clusters {
                let logins = cluster.logins.iter();
                roster.logins.extend(logins.map(|(name, value)| {
                    ((cluster.name.clone(), name.clone()), value.as_str().into())
                }));
            }
            for name in &update.removed_clusters {
                roster.clusters.remove(name);
                self.placements.forget(name);
                self.grants.store.forget(name);
                self.upstream.note_rules(name, &[]);
            }
            PeerChanges::of(&update, &self.snapshot.peers, &mut roster)
        };
        self.refresh_off_limits().await?;
        // The firewall hears before the keys are removed, so that a node that must leave is still sent its resets.
        let joins = joining
            .into_iter()
            .map(|(member, cluster)| Change::Join(member, cluster));
        self.change(
            leaving
                .into_iter()
                .map(Change::Leave)
                .chain(joins)
                .collect(),
        )
        .await?;
        self.tunnel
            .with(|engine| old_keys.into_iter().for_each(|key| engine.remove_peer(key)))
            .await?;
        // While there are no peers there are no packets to delay.
        let at_once = if self.snapshot.peers.is_empty() {
            usize::MAX
        } else {
            PEERS_AT_ONCE
        };
        for some in new_keys.chunks(at_once).map(<[_]>::to_vec) {
            let set = |engine: &mut Engine<_>| {
                some.into_iter()
                    .for_each(|(key, at)| engine.set_peer(key, Peer::Node(at)))
            };
            self.tunnel.with(set).await?;
        }
        if let Some(siblings) = &update.siblings {
            self.siblings.send_replace(siblings.gateways.clone());
        }
        self.snapshot.apply(update);
        Ok(())
    }

    pub async fn place_pods(&self, update: PodUpdate) -> anyhow::Result<()> {
        self.placements.apply(update);
        self.change(vec![Change::Pods]).await
    }

    pub async fn last_endpoints(&self) -> anyhow::Result<Vec<LastEndpoints>> {
        Ok(self
            .tunnel
            .with(|engine| engine.last_endpoints().collect::<Vec<_>>())
            .await?
            .concat())
    }

    /// Reconnects to the nodes that the last process knew.
    pub async fn reconnect(&self, nodes: Vec<LastEndpoints>) -> anyhow::Result<()> {
        Ok(self
            .tunnel
            .with(|engine| nodes.into_iter().for_each(|node| engine.reconnect(node)))
            .await
            .map(drop)?)
    }

    /// Ends the temporary rules that are due. That is the gateway's job, since the hub may be down by then.
    pub async fn expire_rules(&mut self) -> anyhow::Result<()> {
        let is_stale = |cluster: &&Arc<Cluster>| {
            cluster
                .policy
                .good_until
                .is_some_and(|until| until <= now())
        };
        let clusters: Vec<_> = (lock(&self.roster).clusters.values().filter(is_stale))
            .filter_map(|cluster| self.snapshot.clusters.get(&cluster.name).cloned())
            .collect();
        if clusters.is_empty() {
            return Ok(());
        }
        self.apply(GatewayUpdate {
            tunnel_range: self.range.to_string(),
            clusters,
            ..GatewayUpdate::default()
        })
        .await
    }

    pub fn health(&self) -> Health {
        let findings = self.watchdog.findings();
        let no_way_out = self.uplink.is_lost().then(|| NO_WAY_OUT.into());
        Health {
            is_starting: !(findings.is_tested
                && self.upstream.is_tested()
                && self.pending_syncs.is_empty()),
            faults: [findings.obstacle, no_way_out, self.upstream.fault()]
                .into_iter()
                .flatten()
                .collect(),
            warnings: self.grants.file.warning.get().into_iter().collect(),
        }
    }

    /// Tells nodes whether to send new flows here.
    pub async fn announce_readiness(&self, is_ready: bool) -> anyhow::Result<()> {
        Ok(self
            .tunnel
            .with(move |engine| engine.is_ready = is_ready)
            .await
            .map(drop)?)
    }

    /// Counts the nodes and the flows, for a status with no problem. An error means that the data path is dead.
    pub async fn collect_status(&mut self) -> anyhow::Result<GatewayStatus> {
        self.refresh_off_limits().await?;
        let shards = self.tunnel.with(|engine| {
            let live = engine.peers().filter(|peer| {
                peer.heard_at
                    .is_some_and(|at| at.elapsed() < LONGEST_SILENCE)
            });
            (
                live.map(|peer| peer.key).collect::<Vec<_>>(),
                engine.filter.firewall.open_flows() as u64,
            )
        });
        let shards = shards.await?;
        let live: AHashSet<_> = shards.iter().flat_map(|(live, _)| live).collect();
        let peers = self
            .snapshot
            .peers
            .values()
            .filter(|peer| parse(peer).is_some_and(|(key, _)| live.contains(&key)));
        Ok(GatewayStatus {
            live_nodes: peers.map(|peer| peer.node_id.clone()).collect(),
            open_flows: shards.iter().map(|(_, open_flows)| open_flows).sum(),
            addresses: self
                .watchdog
                .findings()
                .host_addresses
                .iter()
                .map(ToString::to_string)
                .collect(),
            ..GatewayStatus::default()
        })
    }

    /// Resets every connection, so that clients retry at once, and writes their last records.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.change(vec![Change::Stop]).await?;
        self.grants.file.finish().await;
        Ok(())
    }

    /// Tells every thread's firewall. A node joins only the firewall of its own shard.
    async fn change(&self, mut changes: Vec<Change>) -> anyhow::Result<()> {
        let tell = move |engine: &mut Engine<ConntrackFirewall>| {
            changes.retain(|change| !matches!(change, Change::Join(member, _) if !engine.shard().has(member.address)));
            engine.filter.firewall.change(changes);
        };
        Ok(self.tunnel.with(tell).await.map(drop)?)
    }

    fn compile(&self, ClusterPolicy { name, egress, .. }: &ClusterPolicy) -> Arc<Cluster> {
        let egress: Egress = serde_json::from_str(egress).unwrap_or_else(|cause| {
            tracing::error!(
                cluster = name,
                "cannot read the policy, so all is denied; upgrade this gateway: {cause}"
            );
            Egress::default()
        });
        tracing::info!(cluster = name, mode = %egress.mode, rules = egress.rules.len() + egress.scoped_rules.len(), "policy in force");
        self.upstream.note_rules(name, &egress.rules);
        Arc::new(Cluster {
            name: name.clone(),
            policy: Policy::new(egress, now()),
            grants: self.grants.store.of(name),
        })
    }

    async fn refresh_off_limits(&mut self) -> anyhow::Result<()> {
        let mut ranges: Vec<Ipv4Net> = self
            .watchdog
            .findings()
            .host_addresses
            .into_iter()
            .map(Ipv4Net::from)
            .collect();
        ranges.extend(
            lock(&self.roster)
                .clusters
                .values()
                .flat_map(|cluster| &cluster.policy.nodes),
        );
        ranges.push(self.range);
        let off_limits = OffLimits::new(&ranges);
        let before = std::mem::replace(&mut lock(&self.roster).off_limits, off_limits.clone());
        if off_limits != before {
            self.change(vec![Change::OffLimits(off_limits)]).await?;
        }
        Ok(())
    }
}
