//! Tells a gateway who may go where. The first update is everything, and each later one is only what has changed.

use std::collections::{HashMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use postern_model::{ClusterName, ClusterRecord, GatewayId, GatewayRecord, NodeId, Timestamp, TunnelRange};
use postern_policy::{Mode, Rule};
use postern_store::{Change, Topic};

use super::Gateways;
use crate::base::error::{Error, Result};
use crate::shared::fleet::FleetState;
use crate::shared::outbox::Outbox;
use crate::shared::policies::egress_of;

/// A gateway saves its state after each update, so a crowd of changes is sent together.
const BETWEEN_UPDATES: Duration = Duration::from_millis(50);

pub struct GatewayUpdate {
    pub tunnel_range: TunnelRange,
    /// Each cluster's policy, as JSON.
    pub policies: Vec<(ClusterName, String)>,
    pub removed_clusters: Vec<ClusterName>,
    pub peers: Vec<(NodeId, Peer)>,
    pub removed_peers: Vec<NodeId>,
    /// All the other gateways, if any has changed.
    pub siblings: Option<Vec<Sibling>>,
}

#[derive(Clone, PartialEq)]
pub struct Peer {
    pub name: String,
    pub cluster: ClusterName,
    pub public_key: [u8; 32],
    pub address: Ipv4Addr,
}

#[derive(Clone, PartialEq)]
pub struct Sibling {
    pub endpoint: SocketAddr,
    pub key: Vec<u8>,
}

/// What one gateway has been sent so far.
#[derive(Default)]
struct SentState {
    /// What each policy was made from: its cluster's record, and its temporary rules.
    clusters: HashMap<ClusterName, (Arc<ClusterRecord>, Vec<Rule>)>,
    peers: HashMap<NodeId, Peer>,
    siblings: Option<Vec<Sibling>>,
}

impl Gateways {
    pub(super) async fn send_updates(&self, id: &GatewayId, outbox: &Outbox<GatewayUpdate>) -> Result<()> {
        let mut news = self.store.changes().subscribe(Topic::Anything);
        let journal = self.store.changes().journal();
        let mut sent = SentState::default();
        loop {
            let (changes, _) = journal.take();
            let update = {
                let fleet = self.fleet.read().await?;
                if fleet.gateways().iter().all(|gateway| gateway.id != *id) {
                    return Err(Error::Unauthenticated("this gateway was removed".into()));
                }
                let mut update = GatewayUpdate::empty(self.tunnel_range);
                sent.update_siblings(fleet.gateways(), id, &mut update);
                if changes.iter().any(|change| matches!(change, Change::Cluster(_) | Change::Everything)) {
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
}

impl GatewayUpdate {
    fn empty(tunnel_range: TunnelRange) -> Self {
        Self {
            tunnel_range,
            policies: Vec::new(),
            removed_clusters: Vec::new(),
            peers: Vec::new(),
            removed_peers: Vec::new(),
            siblings: None,
        }
    }

    fn is_empty(&self) -> bool {
        let changes = self.policies.len() + self.removed_clusters.len() + self.peers.len() + self.removed_peers.len();
        changes == 0 && self.siblings.is_none()
    }
}

impl SentState {
    fn update_siblings(&mut self, gateways: &[GatewayRecord], own: &GatewayId, update: &mut GatewayUpdate) {
        let sibling = |it: &GatewayRecord| Some(Sibling { endpoint: it.endpoint?, key: it.sibling_key.clone()? });
        let siblings = Some(gateways.iter().filter(|gateway| gateway.id != *own).filter_map(sibling).collect());
        if siblings != self.siblings {
            update.siblings.clone_from(&siblings);
            self.siblings = siblings;
        }
    }

    fn update_clusters(&mut self, fleet: &FleetState, now: Timestamp, update: &mut GatewayUpdate) -> Result<()> {
        let deleted = self.clusters.extract_if(|name, _| fleet.cluster(name).is_err());
        update.removed_clusters.extend(deleted.map(|(name, _)| name));
        for cluster in fleet.clusters() {
            let record = &cluster.record;
            let temporary = cluster.temporary_rules(now);
            let sent = self.clusters.get(&record.name);
            if sent.is_some_and(|(old, rules)| old.revision == record.revision && *rules == temporary) {
                continue;
            }
            let egress = egress_of(&record.spec, &temporary);
            if sent.is_none_or(|(old, rules)| egress_of(&old.spec, rules) != egress) {
                update.policies.push((record.name.clone(), serde_json::to_string(&egress)?));
            }
            self.clusters.insert(record.name.clone(), (record.clone(), temporary));
        }
        Ok(())
    }

    /// This comes after the clusters, since a peer goes by the policy that its gateway has been sent.
    fn update_peers(&mut self, fleet: &FleetState, changes: HashSet<Change>, update: &mut GatewayUpdate) {
        let mut ids = HashSet::new();
        if changes.contains(&Change::Everything) {
            ids.extend(self.peers.keys().cloned());
            ids.extend(fleet.nodes(None).map(|node| node.id.clone()));
        }
        // A new policy may have turned the tunnel on or off.
        for (cluster, _) in &update.policies {
            ids.extend(fleet.nodes(Some(cluster)).map(|node| node.id.clone()));
        }
        for change in changes {
            if let Change::Node { id, .. } = change {
                ids.insert(id);
            }
        }
        for id in ids {
            match self.peer(fleet, &id) {
                Some(peer) if self.peers.get(&id) != Some(&peer) => {
                    self.peers.insert(id.clone(), peer.clone());
                    update.peers.push((id, peer));
                }
                None if self.peers.remove(&id).is_some() => update.removed_peers.push(id),
                _ => {}
            }
        }
    }

    fn peer(&self, fleet: &FleetState, id: &NodeId) -> Option<Peer> {
        let node = fleet.node(id).filter(|node| node.state.is_admitted())?;
        self.clusters.get(&node.cluster).filter(|(cluster, _)| cluster.spec.egress.mode != Mode::Bypass)?;
        Some(Peer {
            name: node.name.clone(),
            cluster: node.cluster.clone(),
            public_key: node.wireguard_key?,
            address: node.tunnel_address?,
        })
    }
}
