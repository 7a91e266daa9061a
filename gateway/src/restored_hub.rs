//! Keeps what the hub's store has lost, through damage or through a restore from a backup.
//!
//! A restored hub marks the policies and the peers that no admin has confirmed since. A gateway that heard from a hub
//! after that backup was taken knows better: it keeps its own policy, and does not let a marked peer back in.

use std::collections::{BTreeSet, HashSet};

use postern_proto::Snapshot;
use postern_proto::v1::GatewayUpdate;

#[derive(Default)]
pub struct RestoredHub {
    /// Whether this gateway's state is newer than the hub's backup. It is decided anew on each connection.
    knows_better: bool,
    /// The ids of the nodes that the hub admits, and this gateway keeps out.
    pub withheld: BTreeSet<String>,
}

impl RestoredHub {
    /// Amends the first update on a connection, which is everything.
    pub fn amend_everything(
        &mut self,
        own: &Snapshot,
        mut everything: GatewayUpdate,
    ) -> GatewayUpdate {
        let knows_better =
            everything.restored_from > 0 && own.is_as_new_as(everything.restored_from);
        *self = Self {
            knows_better,
            withheld: BTreeSet::new(),
        };
        keep_damaged_clusters(own, &mut everything);
        if knows_better {
            let confirmed = everything
                .clusters
                .iter()
                .filter(|cluster| !cluster.unconfirmed);
            let confirmed: HashSet<&String> = confirmed.map(|cluster| &cluster.name).collect();
            let named = everything
                .peers
                .iter()
                .map(|peer| &peer.node_id)
                .chain(&everything.removed_peers);
            let named: HashSet<&String> = named.collect();
            let newer_peers = own.peers.values().filter(|peer| {
                !confirmed.contains(&peer.cluster) && !named.contains(&peer.node_id)
            });
            let newer_peers: Vec<_> = newer_peers.cloned().collect();
            let is_unknown = |name: &String| {
                everything
                    .clusters
                    .iter()
                    .all(|cluster| cluster.name != *name)
            };
            let newer_clusters: Vec<_> = own
                .clusters
                .values()
                .filter(|it| is_unknown(&it.name))
                .cloned()
                .collect();
            everything.peers.extend(newer_peers);
            everything.clusters.extend(newer_clusters);
        }
        self.amend(own, everything)
    }

    /// Amends any update, and takes the marks off.
    pub fn amend(&mut self, own: &Snapshot, mut update: GatewayUpdate) -> GatewayUpdate {
        for cluster in &mut update.clusters {
            let is_unconfirmed = std::mem::take(&mut cluster.unconfirmed);
            if let Some(newer) = own
                .clusters
                .get(&cluster.name)
                .filter(|_| is_unconfirmed && self.knows_better)
            {
                cluster.clone_from(newer);
            }
        }
        for id in &update.removed_peers {
            self.withheld.remove(id);
        }
        update.peers.retain_mut(|peer| {
            let is_unconfirmed = std::mem::take(&mut peer.unconfirmed);
            let is_withheld =
                is_unconfirmed && self.knows_better && !own.peers.contains_key(&peer.node_id);
            if is_withheld {
                self.withheld.insert(peer.node_id.clone());
            } else {
                self.withheld.remove(&peer.node_id);
            }
            !is_withheld
        });
        update
    }
}

/// Adds the gateway's own copy of each cluster that the hub cannot read.
fn keep_damaged_clusters(own: &Snapshot, everything: &mut GatewayUpdate) {
    let damaged = std::mem::take(&mut everything.damaged_clusters);
    let removed: HashSet<&String> = everything.removed_peers.iter().collect();
    let peers = own
        .peers
        .values()
        .filter(|peer| damaged.contains(&peer.cluster) && !removed.contains(&peer.node_id));
    everything.peers.extend(peers.cloned());
    everything.clusters.extend(
        damaged
            .iter()
            .filter_map(|name| own.clusters.get(name))
            .cloned(),
    );
}

#[cfg(test)]
mod tests {
    use postern_proto::v1::{ClusterPolicy, TunnelPeer};

    use super::*;

    /// Clusters are `NAME=POLICY` and peers are `CLUSTER/ID`. A `?` at the end marks either as unconfirmed.
    fn update(sent_at: i64, restored_from: i64, items: &str) -> GatewayUpdate {
        let mut update = GatewayUpdate {
            tunnel_range: "198.18.0.0/15".into(),
            sent_at,
            restored_from,
            ..Default::default()
        };
        for item in items.split(' ') {
            let unconfirmed = item.ends_with('?');
            let item = item.trim_end_matches('?');
            if let Some((name, egress)) = item.split_once('=') {
                update.clusters.push(ClusterPolicy {
                    name: name.into(),
                    egress: egress.into(),
                    unconfirmed,
                    ..Default::default()
                });
            } else if let Some((cluster, id)) = item.split_once('/') {
                let peer = TunnelPeer {
                    node_id: id.into(),
                    cluster: cluster.into(),
                    unconfirmed,
                    ..Default::default()
                };
                update.peers.push(peer);
            }
        }
        update
    }

    /// What a gateway that was last sent `own` has after `everything`, and whom it keeps out.
    fn after(own: GatewayUpdate, everything: GatewayUpdate) -> (String, Vec<String>) {
        let mut snapshot = Snapshot::default();
        snapshot.apply(own);
        let mut restored = RestoredHub::default();
        let amended = restored.amend_everything(&snapshot, everything);
        snapshot.apply(snapshot.changes_to(amended));
        let clusters = snapshot
            .clusters
            .values()
            .map(|it| format!("{}={}", it.name, it.egress));
        let peers = snapshot
            .peers
            .values()
            .map(|it| format!("{}/{}", it.cluster, it.node_id));
        (
            clusters.chain(peers).collect::<Vec<_>>().join(" "),
            restored.withheld.into_iter().collect(),
        )
    }

    const OWN: &str = "a=new b=new a/kept b/made-since a/new";
    const RESTORED: &str = "a=old? a/kept? a/revoked? a/approved-now";

    #[test]
    fn a_newer_gateway_keeps_its_policies_and_peers_and_keeps_revoked_nodes_out() {
        // A gateway that does not know how old its state is takes it for newer.
        for sent_at in [100, 0] {
            let (state, withheld) = after(update(sent_at, 0, OWN), update(200, 100, RESTORED));
            assert_eq!(
                state,
                "a=new b=new a/approved-now a/kept b/made-since a/new"
            );
            assert_eq!(withheld, ["revoked"]);
        }
    }

    #[test]
    fn an_older_or_empty_gateway_takes_what_the_hub_has() {
        for own in [update(99, 0, OWN), GatewayUpdate::default()] {
            let (state, withheld) = after(own, update(200, 100, RESTORED));
            assert_eq!(
                (state.as_str(), withheld.len()),
                ("a=old a/approved-now a/kept a/revoked", 0)
            );
        }
    }

    #[test]
    fn a_cluster_that_the_hub_cannot_read_stays_as_it_is_but_for_its_revoked_nodes() {
        let mut everything = update(200, 0, "b=newer");
        everything.damaged_clusters = vec!["a".into(), "unknown".into()];
        everything.removed_peers = vec!["new".into()];
        assert_eq!(
            after(update(150, 0, OWN), everything).0,
            "a=new b=newer a/kept"
        );
    }

    #[test]
    fn what_an_admin_has_decided_since_the_restore_outranks_the_gateway() {
        let revoking = GatewayUpdate {
            removed_peers: vec!["new".into()],
            ..update(200, 100, "a=old? a/kept?")
        };
        assert_eq!(
            after(update(150, 0, OWN), revoking).0,
            "a=new b=new a/kept b/made-since"
        );
        let confirming = update(200, 100, "a=applied a/kept");
        assert_eq!(
            after(update(150, 0, OWN), confirming).0,
            "a=applied b=new a/kept b/made-since"
        );
    }
}
