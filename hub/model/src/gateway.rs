//! A gateway's record, and which gateways a node is told of.

use std::net::SocketAddr;

use postern_os::hash::sha256_hex;

use crate::{NodeId, NodeRecord, Timestamp};

/// A node holds a session with each gateway that it is told of.
const MOST_FOR_A_NODE: usize = 8;

postern_os::string_id!(GatewayId);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GatewayRecord {
    pub id: GatewayId,
    pub credential_hash: String,
    /// This field and the next four are known once the gateway has connected.
    pub wireguard_key: Option<[u8; 32]>,
    pub endpoint: Option<SocketAddr>,
    pub zone: Option<String>,
    pub version: Option<String>,
    /// False for a gateway of 0.2.0.
    pub has_mirror: bool,
    /// The key that other gateways know it by.
    pub sibling_key: Option<Vec<u8>>,
    pub created_at: Timestamp,
    pub drained_at: Option<Timestamp>,
}

/// What a node needs in order to call a gateway.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TunnelEndpoint {
    pub public_key: [u8; 32],
    pub address: SocketAddr,
}

/// Best first.
pub fn gateways_for_node(gateways: &[GatewayRecord], node: &NodeRecord) -> Vec<TunnelEndpoint> {
    let zone = node
        .instance
        .as_ref()
        .map(|instance| instance.zone.as_str());
    let endpoint = |gateway: &GatewayRecord| {
        Some(TunnelEndpoint {
            public_key: gateway.wireguard_key?,
            address: gateway.endpoint?,
        })
    };
    in_order(gateways, &node.id, zone)
        .into_iter()
        .filter_map(endpoint)
        .take(MOST_FOR_A_NODE)
        .collect()
}

/// Gateways in the node's own zone come first, and draining ones last. Among equals a hash spreads the nodes, so that
/// a new gateway takes only its own share. The order does not follow who is connected, so it never flaps.
fn in_order<'a>(
    gateways: &'a [GatewayRecord],
    node: &NodeId,
    zone: Option<&str>,
) -> Vec<&'a GatewayRecord> {
    let mut gateways: Vec<_> = gateways.iter().collect();
    gateways.sort_by_cached_key(|gateway| {
        let is_elsewhere = zone.is_none() || gateway.zone.as_deref() != zone;
        (
            gateway.drained_at.is_some(),
            is_elsewhere,
            sha256_hex(&format!("{} {node}", gateway.id)),
        )
    });
    gateways
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: usize = 900;

    fn gateway(id: &str, zone: Option<&str>) -> GatewayRecord {
        GatewayRecord {
            id: id.into(),
            zone: zone.map(Into::into),
            ..GatewayRecord::default()
        }
    }

    /// For each node in `zone`, the gateways' ids in its order.
    fn orders(gateways: &[GatewayRecord], zone: Option<&str>) -> Vec<String> {
        let order = |node: usize| {
            in_order(gateways, &node.to_string().into(), zone)
                .iter()
                .map(|gateway| gateway.id.as_str())
                .collect()
        };
        (0..NODES).map(order).collect()
    }

    #[test]
    fn a_node_prefers_its_own_zone_unless_that_gateway_is_draining() {
        let mut gateways = [
            gateway("a", Some("east")),
            gateway("b", Some("west")),
            gateway("c", None),
        ];
        assert!(
            orders(&gateways, Some("east"))
                .iter()
                .all(|order| order.starts_with('a'))
        );
        assert!(
            orders(&gateways, Some("west"))
                .iter()
                .all(|order| order.starts_with('b'))
        );
        gateways[1].drained_at = Some(Timestamp(1));
        assert!(
            orders(&gateways, Some("west"))
                .iter()
                .all(|order| order.ends_with('b'))
        );
    }

    #[test]
    fn nodes_with_no_gateway_of_their_zone_spread_evenly_and_move_only_to_a_new_one() {
        let gateways = [
            gateway("a", Some("east")),
            gateway("b", None),
            gateway("c", Some("west")),
        ];
        for zone in [None, Some("north")] {
            let (before, after) = (orders(&gateways[..2], zone), orders(&gateways, zone));
            for id in ['a', 'b', 'c'] {
                let share = after.iter().filter(|order| order.starts_with(id)).count();
                assert!(
                    share.abs_diff(NODES / 3) < 50,
                    "{id} has {share} of {NODES}"
                );
            }
            assert!(
                before
                    .iter()
                    .zip(&after)
                    .all(|(before, after)| *before == after.replace('c', ""))
            );
        }
    }
}
