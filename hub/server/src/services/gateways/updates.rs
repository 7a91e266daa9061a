//! Tells a gateway who may go where. The first update is everything, and each later one is only what has changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use postern_model::{
    ClusterName, ClusterRecord, GatewayId, GatewayRecord, NodeId, Timestamp, TunnelRange,
};
use postern_policy::{Mode, Rule};
use postern_store::{Change, Setting, Topic};
use secrecy::ExposeSecret;

use super::Gateways;
use crate::base::error::{Error, Result};
use crate::shared::fleet::FleetState;
use crate::shared::outbox::Outbox;
use crate::shared::policies::egress_of;

/// A gateway saves its state after each update, so a crowd of changes is sent together.
const BETWEEN_UPDATES: Duration = Duration::from_millis(50);
const BETWEEN_LOOKS_AT_A_RESTORE: Duration = Duration::from_secs(10 * 60);

/// `USER:PASSWORD` for each registry, by the secret's name.
type Logins = BTreeMap<String, String>;

pub struct GatewayUpdate {
    pub tunnel_range: TunnelRange,
    pub at: Timestamp,
    /// When the backup was taken that the hub was restored from, while a gateway may know better than that.
    pub restored_from: Option<Timestamp>,
    pub policies: Vec<ClusterPolicy>,
    pub removed_clusters: Vec<ClusterName>,
    /// The clusters whose policies cannot be sent. The gateway keeps what it has of them.
    pub damaged_clusters: Vec<ClusterName>,
    pub peers: Vec<(NodeId, Peer)>,
    pub removed_peers: Vec<NodeId>,
    /// All the other gateways, if any has changed.
    pub siblings: Option<Vec<Sibling>>,
}

pub struct ClusterPolicy {
    pub name: ClusterName,
    /// As JSON.
    pub egress: String,
    pub logins: Logins,
    /// Whether it is from the backup that the hub was restored from, and no admin has applied it since.
    pub is_unconfirmed: bool,
}

#[derive(Clone, PartialEq)]
pub struct Peer {
    pub name: String,
    pub cluster: ClusterName,
    pub pool: String,
    pub public_key: [u8; 32],
    pub address: Ipv4Addr,
    /// Whether it may have been cut off after that backup.
    pub is_unconfirmed: bool,
}

#[derive(Clone, PartialEq)]
pub struct Sibling {
    pub endpoint: SocketAddr,
    pub key: Vec<u8>,
}

/// What one gateway has been sent so far.
#[derive(Default)]
struct SentState {
    /// What each policy was made from: its cluster's record, the rules that are added to it, and its logins.
    clusters: HashMap<ClusterName, (Arc<ClusterRecord>, Vec<Rule>, Logins)>,
    unconfirmed: HashSet<ClusterName>,
    peers: HashMap<NodeId, Peer>,
    siblings: Option<Vec<Sibling>>,
}

impl Gateways {
    /// Ends when an admin confirms a restored cluster, and when the hub's restore no longer counts. The gateway then
    /// calls again, and is sent everything.
    pub(super) async fn send_updates(
        &self,
        id: &GatewayId,
        outbox: &Outbox<GatewayUpdate>,
    ) -> Result<()> {
        tokio::select! {
            ended = self.send_changes(id, outbox) => ended,
            ended = self.end_of_restore() => ended,
        }
    }

    async fn end_of_restore(&self) -> Result<()> {
        if self.last_restore().await?.0.is_none() {
            return std::future::pending().await;
        }
        while self.last_restore().await?.0.is_some() {
            tokio::time::sleep(BETWEEN_LOOKS_AT_A_RESTORE).await;
        }
        Ok(())
    }

    async fn send_changes(&self, id: &GatewayId, outbox: &Outbox<GatewayUpdate>) -> Result<()> {
        let mut news = self.store.changes().subscribe(Topic::Anything);
        let journal = self.store.changes().journal();
        let mut sent = SentState::default();
        let (restored_from, mut cut_off) = self.last_restore().await?;
        loop {
            let (changes, _) = journal.take();
            let update = {
                let fleet = self.fleet.read().await?;
                if fleet.gateways().iter().all(|gateway| gateway.id != *id) {
                    return Err(Error::Unauthenticated("this gateway was removed".into()));
                }
                if sent
                    .unconfirmed
                    .iter()
                    .any(|name| !is_unconfirmed(&fleet, name))
                {
                    return Ok(());
                }
                let mut update =
                    GatewayUpdate::empty(self.tunnel_range, self.clock.now(), restored_from);
                update.removed_peers.append(&mut cut_off);
                sent.update_siblings(fleet.gateways(), id, &mut update);
                // A node that gets the mirror may be the last that needed the registries themselves.
                let awaits_nodes = sent
                    .clusters
                    .values()
                    .any(|(_, added, _)| added.iter().any(|rule| rule.until.is_none()));
                if awaits_nodes
                    || changes.iter().any(|change| {
                        matches!(
                            change,
                            Change::Cluster(_) | Change::Progress(_) | Change::Everything
                        )
                    })
                {
                    sent.update_clusters(&fleet, self.clock.now(), &mut update)?;
                }
                sent.update_peers(&fleet, changes, &mut update);
                update
            };
            if !update.is_empty() {
                outbox.send(update).await;
                tokio::time::sleep(BETWEEN_UPDATES).await;
            }
            let _ = news.changed().await;
        }
    }

    /// The time of the backup that the hub was restored from, if gateways may still keep what is newer. They then keep
    /// the peers that the hub does not name, so this also returns the nodes that must not be among those.
    async fn last_restore(&self) -> Result<(Option<Timestamp>, Vec<NodeId>)> {
        let awaits_an_admin = self
            .fleet
            .read()
            .await?
            .clusters()
            .any(|it| it.progress.restored_from.is_some());
        let mut tx = self.store.read().await?;
        let is_recent = tx
            .time_setting(Setting::TakesBackUntil)
            .await?
            .is_some_and(|until| tx.now() < until);
        let restored_from = tx
            .time_setting(Setting::RestoredFrom)
            .await?
            .filter(|_| awaits_an_admin || is_recent);
        let Some(time) = restored_from else {
            return Ok((None, Vec::new()));
        };
        let mut cut_off = tx.forgotten_since(time).await?;
        cut_off.extend(
            tx.all_nodes()
                .await?
                .into_iter()
                .filter(|node| node.state.is_final())
                .map(|node| node.id),
        );
        Ok((restored_from, cut_off))
    }
}

impl GatewayUpdate {
    fn empty(tunnel_range: TunnelRange, at: Timestamp, restored_from: Option<Timestamp>) -> Self {
        Self {
            tunnel_range,
            at,
            restored_from,
            policies: Vec::new(),
            removed_clusters: Vec::new(),
            damaged_clusters: Vec::new(),
            peers: Vec::new(),
            removed_peers: Vec::new(),
            siblings: None,
        }
    }

    fn is_empty(&self) -> bool {
        let changes = self.policies.len()
            + self.removed_clusters.len()
            + self.peers.len()
            + self.removed_peers.len();
        changes == 0 && self.siblings.is_none()
    }
}

impl SentState {
    fn update_siblings(
        &mut self,
        gateways: &[GatewayRecord],
        own: &GatewayId,
        update: &mut GatewayUpdate,
    ) {
        let sibling = |it: &GatewayRecord| {
            Some(Sibling {
                endpoint: it.endpoint?,
                key: it.sibling_key.clone()?,
            })
        };
        let siblings = Some(
            gateways
                .iter()
                .filter(|gateway| gateway.id != *own)
                .filter_map(sibling)
                .collect(),
        );
        if siblings != self.siblings {
            update.siblings.clone_from(&siblings);
            self.siblings = siblings;
        }
    }

    fn update_clusters(
        &mut self,
        fleet: &FleetState,
        now: Timestamp,
        update: &mut GatewayUpdate,
    ) -> Result<()> {
        update
            .damaged_clusters
            .extend(fleet.damaged_clusters().cloned());
        let deleted = self
            .clusters
            .extract_if(|name, _| matches!(fleet.cluster(name), Err(Error::NotFound(_))));
        update
            .removed_clusters
            .extend(deleted.map(|(name, _)| name));
        for cluster in fleet.clusters() {
            let record = &cluster.record;
            let added = fleet.added_rules(cluster, now);
            let logins: Logins = cluster
                .logins
                .iter()
                .map(|(name, value)| (name.clone(), value.expose_secret().into()))
                .collect();
            let sent = self
                .clusters
                .get(&record.name)
                .filter(|(.., old)| *old == logins);
            if sent
                .is_some_and(|(old, rules, _)| old.revision == record.revision && *rules == added)
            {
                continue;
            }
            let egress = egress_of(&record.spec, &added);
            if sent.is_none_or(|(old, rules, _)| egress_of(&old.spec, rules) != egress) {
                let is_unconfirmed = cluster.progress.restored_from.is_some();
                self.unconfirmed
                    .extend(is_unconfirmed.then(|| record.name.clone()));
                let egress = serde_json::to_string(&egress)?;
                update.policies.push(ClusterPolicy {
                    name: record.name.clone(),
                    egress,
                    logins: logins.clone(),
                    is_unconfirmed,
                });
            }
            self.clusters
                .insert(record.name.clone(), (record.clone(), added, logins));
        }
        Ok(())
    }

    /// This comes after the clusters, since a peer goes by the policy that its gateway has been sent.
    fn update_peers(
        &mut self,
        fleet: &FleetState,
        changes: HashSet<Change>,
        update: &mut GatewayUpdate,
    ) {
        let mut ids = HashSet::new();
        if changes.contains(&Change::Everything) {
            ids.extend(self.peers.keys().cloned());
            ids.extend(fleet.nodes(None).map(|node| node.id.clone()));
        }
        // A new policy may have turned the tunnel on or off.
        for policy in &update.policies {
            ids.extend(fleet.nodes(Some(&policy.name)).map(|node| node.id.clone()));
        }
        for change in changes {
            if let Change::Node { id, .. } = change {
                ids.insert(id);
            }
        }
        let keeps_its_own =
            update.restored_from.is_some() || fleet.damaged_clusters().next().is_some();
        for id in ids {
            match self.peer(fleet, &id) {
                Some(peer) if self.peers.get(&id) != Some(&peer) => {
                    self.peers.insert(id.clone(), peer.clone());
                    update.peers.push((id, peer));
                }
                None if self.peers.remove(&id).is_some() => update.removed_peers.push(id),
                None if keeps_its_own && fleet.node(&id).is_none_or(|it| it.state.is_final()) => {
                    update.removed_peers.push(id);
                }
                _ => {}
            }
        }
    }

    fn peer(&self, fleet: &FleetState, id: &NodeId) -> Option<Peer> {
        let node = fleet.node(id).filter(|node| node.state.is_admitted())?;
        self.clusters
            .get(&node.cluster)
            .filter(|(cluster, ..)| cluster.spec.egress.mode != Mode::Bypass)?;
        Some(Peer {
            name: node.name.clone(),
            cluster: node.cluster.clone(),
            pool: node.pool.clone(),
            public_key: node.wireguard_key?,
            address: node.tunnel_address?,
            is_unconfirmed: node.progress.is_from_backup
                && self.unconfirmed.contains(&node.cluster),
        })
    }
}

fn is_unconfirmed(fleet: &FleetState, cluster: &ClusterName) -> bool {
    fleet
        .cluster(cluster)
        .is_ok_and(|cluster| cluster.progress.restored_from.is_some())
}
