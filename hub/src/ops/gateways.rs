//! Gateways: letting them in, and what they are told.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use postern_os::clock::now;
use postern_policy::{Mode, Rule};
use postern_proto::Snapshot;
use postern_proto::token::Kind;
use postern_proto::v1::{
    self, ClusterPolicy, GatewayEndpoint, GatewayHello, GatewayPresence, GatewayUpdate, RegisterRequest, Sibling,
    Siblings, TunnelPeer,
};

use super::egress::policy_json;
use super::{pick, use_token};
use crate::Core;
use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::keys::{hash, new_id};
use crate::store::{Actor, GatewayRecord, GatewayRun, NodeRecord, Tx};

const LONGEST_KEY: usize = 256;
/// A node holds a session with each that it is told of.
const GATEWAYS_OF_A_NODE: usize = 8;

/// What one stream has sent so far.
#[derive(Default)]
pub struct Told {
    snapshot: Snapshot,
    /// What each cluster's policy was made from, so that it is not made again for every node that joins.
    sources: HashMap<String, (String, Vec<Rule>)>,
}

impl Core {
    pub async fn register_gateway(&self, request: RegisterRequest, address: IpAddr) -> Result<String> {
        self.attempts.count(address, std::time::Instant::now())?;
        if Kind::of(&request.credential) != Some(Kind::Gateway) {
            return Err(Error::Invalid("that is not a gateway's credential".into()));
        }
        let (mut tx, hash) = (self.store.write().await?, hash(&request.credential));
        if let Some(known) = tx.gateway_with(&hash).await? {
            return Ok(known.id);
        }
        let token = use_token(&mut tx, &request.token).await?;
        if token.pool.is_some() {
            return Err(Error::Denied(format!("join token {} is for a node, not a gateway", token.id)));
        }
        let gateway = GatewayRecord { id: new_id(), hash, created_at: now(), ..GatewayRecord::default() };
        tx.save_gateway(&gateway).await?;
        tx.audit(
            &Actor::new("gateway", address),
            "gateway registered",
            &gateway.id,
            &format!("by join token {}", token.id),
        )
        .await?;
        tx.commit().await.map(|()| gateway.id)
    }

    pub async fn greet_gateway(&self, actor: &Actor, id: &str, hello: GatewayHello) -> Result<()> {
        let (Ok(key), Ok(endpoint)) = (hello.wireguard_public_key[..].try_into(), hello.endpoint.parse()) else {
            return Err(Error::Invalid("a gateway needs a WireGuard key and an endpoint".into()));
        };
        let mut tx = self.store.write().await?;
        for old in tx.gateways().await? {
            if old.id != id && old.endpoint == Some(endpoint) && self.presence.gateways.get(&old.id).is_some() {
                return Err(Error::Conflict(format!("gateway {} is connected, and is at {endpoint}", old.id)));
            }
            let new = match old.id == id {
                true => GatewayRecord {
                    wireguard_key: Some(key),
                    endpoint: Some(endpoint),
                    zone: claim(&hello.zone),
                    version: claim(&hello.version),
                    sibling_key: Some(hello.sibling_key.clone()).filter(|key| (1..=LONGEST_KEY).contains(&key.len())),
                    ..old.clone()
                },
                // This one has taken its place, with a new key.
                false => GatewayRecord { endpoint: old.endpoint.filter(|theirs| *theirs != endpoint), ..old.clone() },
            };
            if new != old {
                tx.save_gateway(&new).await?;
                tx.audit(actor, "gateway changed", &new.id, &format!("gateway {id} is at {endpoint}")).await?;
            }
        }
        tx.commit().await
    }

    /// What has changed since this stream was last told.
    pub async fn gateway_update(&self, id: &str, told: &mut Told) -> Result<GatewayUpdate> {
        let mut tx = self.store.read().await?;
        let (itself, others): (Vec<_>, Vec<_>) = tx.gateways().await?.into_iter().partition(|gateway| gateway.id == id);
        if itself.is_empty() {
            return Err(Error::Unknown("this gateway was removed".into()));
        }
        let sibling = |it: GatewayRecord| Some(Sibling { endpoint: it.endpoint?.to_string(), key: it.sibling_key? });
        let siblings = Some(Siblings { gateways: others.into_iter().filter_map(sibling).collect() });
        let mut everything =
            GatewayUpdate { tunnel_range: self.tunnel_range.to_string(), siblings, ..GatewayUpdate::default() };
        for cluster in tx.clusters().await? {
            let name = &cluster.spec.name;
            let source = (cluster.revision.clone(), tx.temporary_rules(name).await?);
            everything.clusters.push(match told.snapshot.clusters.get(name) {
                Some(same) if told.sources.get(name) == Some(&source) => same.clone(),
                _ => ClusterPolicy { name: name.clone(), egress: policy_json(&cluster.spec, &source.1)? },
            });
            told.sources.insert(name.clone(), source);
            if cluster.spec.egress.mode != Mode::Bypass {
                everything.peers.extend(tx.nodes(Some(name)).await?.into_iter().filter_map(peer));
            }
        }
        let changes = told.snapshot.changes_to(everything);
        told.snapshot.apply(changes.clone());
        Ok(changes)
    }

    pub async fn list_gateways(&self) -> Result<Vec<v1::Gateway>> {
        Ok(self.store.read().await?.gateways().await?.into_iter().map(|gateway| self.view_gateway(gateway)).collect())
    }

    pub async fn drain_gateway(&self, actor: &Actor, wanted: &str, undo: bool) -> Result<v1::Gateway> {
        let mut tx = self.store.write().await?;
        let all = tx.gateways().await?;
        let mut gateway = pick(&all, "gateway", wanted, |gateway| vec![&gateway.id])?.clone();
        let can_take_over = |other: &GatewayRecord| {
            let is_well = self.presence.gateways.get(&other.id).is_some_and(|said| is_ready(&said));
            other.id != gateway.id && other.drained_at.is_none() && is_well
        };
        if gateway.drained_at.is_some() == undo {
            if !undo && !all.iter().any(can_take_over) {
                return Err(Error::Conflict(
                    "no other gateway is connected and well, so its nodes could not move".into(),
                ));
            }
            gateway.drained_at = (!undo).then(now);
            tx.save_gateway(&gateway).await?;
            tx.audit(actor, if undo { "gateway back in use" } else { "gateway drained" }, &gateway.id, "").await?;
        }
        tx.commit().await.map(|()| self.view_gateway(gateway))
    }

    pub async fn remove_gateway(&self, actor: &Actor, wanted: &str) -> Result<v1::Gateway> {
        let mut tx = self.store.write().await?;
        let gateway = pick(&tx.gateways().await?, "gateway", wanted, |gateway| vec![&gateway.id])?.clone();
        tx.delete_gateway(&gateway.id).await?;
        tx.audit(actor, "gateway removed", &gateway.id, "").await?;
        tx.commit().await?;
        // No run has this name.
        let none = GatewayRun { gateway: gateway.id.clone(), run: "removed".into() };
        if let Err(cause) = self.flows.close_all_but(&none).await {
            tracing::error!("cannot close the flow records that gateway {} left open: {cause}", gateway.id);
        }
        Ok(self.view_gateway(gateway))
    }

    /// The addresses of the gateways themselves, as far as the hub knows them. No rule opens one.
    pub async fn gateway_addresses(&self, tx: &mut Tx) -> Result<Vec<Ipv4Addr>> {
        let mut addresses = vec![self.resolver()];
        for gateway in tx.gateways().await? {
            if let Some(SocketAddr::V4(endpoint)) = gateway.endpoint {
                addresses.push(*endpoint.ip());
            }
            let said = self.presence.gateways.get(&gateway.id).unwrap_or_default();
            addresses.extend(said.addresses.iter().filter_map(|address| address.parse::<Ipv4Addr>().ok()));
        }
        Ok(addresses)
    }

    fn view_gateway(&self, gateway: GatewayRecord) -> v1::Gateway {
        let presence = self.presence.gateways.get(&gateway.id);
        let (connected, presence) = (presence.is_some(), presence.unwrap_or_default());
        v1::Gateway {
            id: gateway.id,
            endpoint: gateway.endpoint.map(|endpoint| endpoint.to_string()),
            zone: gateway.zone,
            version: gateway.version,
            connected,
            ready: connected && is_ready(&presence),
            nodes: presence.live_nodes.len() as u32,
            problem: presence.problem.clone(),
            dropped_records: presence.dropped_records,
            draining: gateway.drained_at.is_some(),
            open_flows: presence.open_flows,
        }
    }
}

fn is_ready(said: &GatewayPresence) -> bool {
    said.is_ready.unwrap_or(said.problem.is_none())
}

pub async fn gateways_for(tx: &mut Tx, node: &NodeRecord) -> Result<Vec<GatewayEndpoint>> {
    let mut gateways = tx.gateways().await?;
    sort_for_node(&mut gateways, &node.id, node.instance.as_ref().map(|instance| &*instance.zone));
    let endpoint = |gateway: GatewayRecord| {
        Some(GatewayEndpoint { public_key: gateway.wireguard_key?.into(), endpoint: gateway.endpoint?.to_string() })
    };
    Ok(gateways.into_iter().filter_map(endpoint).take(GATEWAYS_OF_A_NODE).collect())
}

/// Those in the node's own zone first, and draining ones last. Among equals a hash spreads the nodes, so that a new
/// gateway takes only its own share. The order does not follow who is connected, so it never flaps.
fn sort_for_node(gateways: &mut [GatewayRecord], node_id: &str, zone: Option<&str>) {
    gateways.sort_by_cached_key(|gateway| {
        let is_elsewhere = zone.is_none() || gateway.zone.as_deref() != zone;
        (gateway.drained_at.is_some(), is_elsewhere, hash(&format!("{} {node_id}", gateway.id)))
    });
}

fn peer(node: NodeRecord) -> Option<TunnelPeer> {
    let (public_key, address) = (node.wireguard_key?.into(), node.tunnel_address?.to_string());
    node.state.is_admitted().then_some(TunnelPeer {
        node_id: node.id,
        name: node.name,
        cluster: node.cluster,
        public_key,
        address,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: usize = 900;

    fn gateway(id: &str, zone: Option<&str>) -> GatewayRecord {
        GatewayRecord { id: id.into(), zone: zone.map(Into::into), ..GatewayRecord::default() }
    }

    /// For each node in `zone`, the gateways' ids in its order.
    fn orders(gateways: &[GatewayRecord], zone: Option<&str>) -> Vec<String> {
        let order = |node: usize| {
            let mut gateways = gateways.to_vec();
            sort_for_node(&mut gateways, &node.to_string(), zone);
            gateways.into_iter().map(|gateway| gateway.id).collect()
        };
        (0..NODES).map(order).collect()
    }

    #[test]
    fn a_node_prefers_its_own_zone_unless_that_gateway_is_draining() {
        let mut gateways = [gateway("a", Some("east")), gateway("b", Some("west")), gateway("c", None)];
        assert!(orders(&gateways, Some("east")).iter().all(|order| order.starts_with('a')));
        assert!(orders(&gateways, Some("west")).iter().all(|order| order.starts_with('b')));
        gateways[1].drained_at = Some(1);
        assert!(orders(&gateways, Some("west")).iter().all(|order| order.ends_with('b')));
    }

    #[test]
    fn nodes_with_no_gateway_of_their_zone_spread_evenly_and_move_only_to_a_new_one() {
        let gateways = [gateway("a", Some("east")), gateway("b", None), gateway("c", Some("west"))];
        for zone in [None, Some("north")] {
            let (before, after) = (orders(&gateways[..2], zone), orders(&gateways, zone));
            for id in ['a', 'b', 'c'] {
                let share = after.iter().filter(|order| order.starts_with(id)).count();
                assert!(share.abs_diff(NODES / 3) < 50, "{id} has {share} of {NODES}");
            }
            assert!(before.iter().zip(&after).all(|(before, after)| *before == after.replace('c', "")));
        }
    }
}
