//! Works out which nodes leave and which join when the hub sends changed peers.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use postern_proto::v1::{GatewayUpdate, TunnelPeer};
use postern_tunnel::PublicKey;

use crate::roster::{Cluster, Member, Roster};

/// The changes must be applied in this order, since one node may take the address or the key that another gives up.
#[derive(Default)]
pub struct PeerChanges {
    pub leaving: Vec<Ipv4Addr>,
    pub joining: Vec<(Arc<Member>, Arc<Cluster>)>,
    pub old_keys: Vec<PublicKey>,
    pub new_keys: Vec<(PublicKey, Ipv4Addr)>,
}

impl PeerChanges {
    /// Works out the changes, and brings `roster` up to date. `before` holds the peers that `roster` was made from, by
    /// node id.
    pub fn of(
        update: &GatewayUpdate,
        before: &BTreeMap<String, TunnelPeer>,
        roster: &mut Roster,
    ) -> Self {
        let mut changes = Self::default();
        let removed = update.removed_peers.iter().map(|id| (id, None));
        for (id, new) in removed.chain(update.peers.iter().map(|peer| (&peer.node_id, Some(peer))))
        {
            let Some((old, (key, address))) =
                before.get(id).and_then(|old| Some((old, parse(old)?)))
            else {
                continue;
            };
            let new = new.filter(|new| new.cluster == old.cluster).and_then(parse);
            if new != Some((key, address)) {
                changes.old_keys.push(key);
            }
            // A node that only has a new key keeps its flows.
            if new.is_none_or(|(_, new_address)| new_address != address) {
                roster.members.remove(&address);
                changes.leaving.push(address);
            }
        }
        for peer in &update.peers {
            let (Some((key, address)), Some(cluster)) =
                (parse(peer), roster.clusters.get(&peer.cluster))
            else {
                tracing::warn!(node = peer.name, "the hub sent a peer that makes no sense");
                continue;
            };
            changes.new_keys.push((key, address));
            if roster
                .members
                .get(&address)
                .is_none_or(|member| member.id != peer.node_id)
            {
                let member = Arc::new(Member::new(
                    &peer.node_id,
                    &peer.name,
                    &peer.cluster,
                    address,
                ));
                roster.members.insert(address, member.clone());
                changes.joining.push((member, cluster.clone()));
            }
            if !peer.pool.is_empty() {
                roster.members[&address]
                    .pool
                    .get_or_init(|| peer.pool.clone());
            }
        }
        changes
    }
}

pub fn parse(peer: &TunnelPeer) -> Option<(PublicKey, Ipv4Addr)> {
    Some((
        PublicKey(peer.public_key[..].try_into().ok()?),
        peer.address.parse().ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use postern_policy::{Egress, Grants, Policy};
    use postern_proto::Snapshot;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Up to four nodes, no two with one key or one address. A key of no bytes is invalid.
    fn peers() -> impl Strategy<Value = Vec<TunnelPeer>> {
        let shuffled = || Just((1..=6).collect::<Vec<u8>>()).prop_shuffle();
        (shuffled(), shuffled(), prop::collection::vec(0..8_u8, 4)).prop_map(
            |(keys, addresses, kinds)| {
                let peer = |(node, kind): (usize, u8)| TunnelPeer {
                    unconfirmed: false,
                    pool: String::new(),
                    node_id: node.to_string(),
                    name: node.to_string(),
                    cluster: if kind == 2 { "b" } else { "a" }.into(),
                    public_key: vec![keys[node]; if kind == 1 { 0 } else { 32 }],
                    address: format!("198.18.0.{}", addresses[node]),
                };
                kinds
                    .into_iter()
                    .enumerate()
                    .filter(|(_, kind)| *kind > 0)
                    .map(peer)
                    .collect()
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_a_gateway_has_missed_it_holds_only_the_keys_and_members_that_the_hub_names_now(
            history in prop::collection::vec(peers(), 1..6),
        ) {
            let cluster = |name: &str| {
                let policy = Policy::new(Egress::default(), 0);
                let grants = Mutex::new(Grants::new(1)).into();
                (name.to_owned(), Arc::new(Cluster { name: name.into(), policy, grants }))
            };
            let mut roster = Roster { clusters: [cluster("a"), cluster("b")].into(), ..Roster::default() };
            let mut snapshot = Snapshot::default();
            let mut keys = BTreeMap::new();
            let mut firewall = BTreeMap::new();
            for peers in history {
                let update = snapshot.changes_to(GatewayUpdate { peers: peers.clone(), ..GatewayUpdate::default() });
                let changes = PeerChanges::of(&update, &snapshot.peers, &mut roster);
                snapshot.apply(update);
                firewall.retain(|address, _| !changes.leaving.contains(address));
                firewall.extend(changes.joining.iter().map(|(it, of)| (it.address, (it.id.clone(), of.name.clone()))));
                keys.retain(|key, _| !changes.old_keys.contains(&PublicKey(*key)));
                keys.extend(changes.new_keys.iter().map(|(key, address)| (key.0, *address)));

                let sound = || peers.iter().filter_map(|peer| Some((peer, parse(peer)?)));
                prop_assert_eq!(&keys, &sound().map(|(_, (key, address))| (key.0, address)).collect());
                let members = sound().map(|(it, (_, address))| (address, (it.node_id.clone(), it.cluster.clone())));
                prop_assert_eq!(&firewall, &members.collect());
                let known = roster.members.values().map(|it| (it.address, (it.id.clone(), it.cluster.clone())));
                prop_assert_eq!(&firewall, &known.collect());
            }
        }
    }
}
