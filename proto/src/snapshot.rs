//! All that a hub has told a gateway. The gateway keeps it, so that it acts only on what has changed.

use std::collections::{BTreeMap, BTreeSet};

use crate::v1::{ClusterPolicy, GatewayUpdate, Siblings, TunnelPeer};

#[derive(Debug, Default)]
pub struct Snapshot {
    tunnel_range: String,
    pub clusters: BTreeMap<String, ClusterPolicy>,
    /// The peers, by node id.
    pub peers: BTreeMap<String, TunnelPeer>,
    siblings: Option<Siblings>,
    /// When a hub sent the last update, by its own clock. Zero if it did not say.
    sent_at: i64,
}

impl Snapshot {
    /// Turns a complete update into the changes from this snapshot.
    pub fn changes_to(&self, mut everything: GatewayUpdate) -> GatewayUpdate {
        let clusters: BTreeSet<&String> = everything
            .clusters
            .iter()
            .map(|cluster| &cluster.name)
            .collect();
        let peers: BTreeSet<&String> = everything.peers.iter().map(|peer| &peer.node_id).collect();
        everything.removed_clusters = self
            .clusters
            .keys()
            .filter(|name| !clusters.contains(name))
            .cloned()
            .collect();
        everything.removed_peers = self
            .peers
            .keys()
            .filter(|id| !peers.contains(id))
            .cloned()
            .collect();
        everything
            .clusters
            .retain(|cluster| self.clusters.get(&cluster.name) != Some(cluster));
        everything
            .peers
            .retain(|peer| self.peers.get(&peer.node_id) != Some(peer));
        everything
            .siblings
            .take_if(|siblings| self.siblings.as_ref() == Some(siblings));
        everything
    }

    /// Whether this may hold changes that were made at `time` or later.
    pub fn is_as_new_as(&self, time: i64) -> bool {
        !self.tunnel_range.is_empty() && (self.sent_at == 0 || self.sent_at >= time)
    }

    pub fn apply(&mut self, update: GatewayUpdate) {
        self.tunnel_range = update.tunnel_range;
        self.sent_at = self.sent_at.max(update.sent_at);
        self.siblings = update.siblings.or(self.siblings.take());
        for name in &update.removed_clusters {
            self.clusters.remove(name);
        }
        for id in &update.removed_peers {
            self.peers.remove(id);
        }
        self.clusters.extend(
            update
                .clusters
                .into_iter()
                .map(|cluster| (cluster.name.clone(), cluster)),
        );
        self.peers.extend(
            update
                .peers
                .into_iter()
                .map(|peer| (peer.node_id.clone(), peer)),
        );
    }

    pub fn everything(&self) -> GatewayUpdate {
        GatewayUpdate {
            tunnel_range: self.tunnel_range.clone(),
            clusters: self.clusters.values().cloned().collect(),
            peers: self.peers.values().cloned().collect(),
            siblings: self.siblings.clone(),
            sent_at: self.sent_at,
            ..GatewayUpdate::default()
        }
    }
}
