//! A shard's peers, by key, by session index and by address.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::Identity;
use super::flow_affinity::FlowAffinity;
use super::gateway_health::HealthState;
use super::peer::{Peer, PeerState};
use crate::Shard;
use crate::key::{self, PublicKey};
use crate::offload::TCP;

pub struct Peers {
    identity: Arc<Identity>,
    pub shard: Shard,
    by_index: HashMap<u32, Box<PeerState>>,
    by_key: HashMap<PublicKey, u32>,
    nodes: HashMap<Ipv4Addr, u32>,
    /// The gateways' indexes, best first.
    pub gateways: Vec<u32>,
    pub affinity: FlowAffinity,
}

impl Peers {
    pub fn new(identity: Arc<Identity>, shard: Shard) -> Self {
        Self {
            identity,
            shard,
            by_index: HashMap::default(),
            by_key: HashMap::default(),
            nodes: HashMap::default(),
            gateways: Vec::new(),
            affinity: FlowAffinity::default(),
        }
    }

    /// A key that has moved to another shard's address is only removed.
    pub fn set(&mut self, key: PublicKey, peer: Peer) {
        if self.with_key(key).is_some_and(|state| state.peer == peer) {
            return;
        }
        self.remove(key);
        if let Peer::Node(address) = peer {
            if !self.shard.has(address) {
                return;
            }
            if let Some(displaced) = self
                .nodes
                .get(&address)
                .and_then(|index| self.by_index.get(index))
            {
                self.remove(displaced.key);
            }
        }
        // The index is visible on the wire, so it is random. boringtun adds a low byte for the session.
        let index = loop {
            let index = u32::from_ne_bytes(key::random()) >> 8;
            if self.shard.has_index(index) && !self.by_index.contains_key(&index) {
                break index;
            }
        };
        self.by_key.insert(key, index);
        match peer {
            Peer::Node(address) => _ = self.nodes.insert(address, index),
            Peer::Gateway(_) => self.gateways.push(index),
        }
        self.identity.shards().insert(key, self.shard.index);
        self.by_index.insert(
            index,
            Box::new(PeerState::new(&self.identity, key, peer, index)),
        );
    }

    pub fn remove(&mut self, key: PublicKey) {
        let Some(state) = self
            .by_key
            .remove(&key)
            .and_then(|index| self.by_index.remove(&index))
        else {
            return;
        };
        match state.peer {
            Peer::Node(address) => _ = self.nodes.remove(&address),
            Peer::Gateway(_) => {
                self.gateways.retain(|index| *index != state.index);
                self.affinity.mark_stale(state.index);
            }
        }
        // The key's new shard may have registered it already.
        let mut shards = self.identity.shards();
        if shards.get(&key) == Some(&self.shard.index) {
            shards.remove(&key);
        }
    }

    /// Gateways that stay keep their sessions and their flows.
    pub fn set_gateways(&mut self, gateways: &[(PublicKey, SocketAddr)]) {
        let gone = self
            .each_gateway()
            .map(|it| it.key)
            .filter(|key| gateways.iter().all(|(kept, _)| kept != key));
        for key in gone.collect::<Vec<_>>() {
            self.remove(key);
        }
        gateways
            .iter()
            .for_each(|(key, endpoint)| self.set(*key, Peer::Gateway(*endpoint)));
        self.gateways.sort_by_key(|index| {
            gateways
                .iter()
                .position(|(key, _)| self.by_key.get(key) == Some(index))
        });
    }

    pub fn with_key(&mut self, key: PublicKey) -> Option<&mut PeerState> {
        self.by_index
            .get_mut(self.by_key.get(&key)?)
            .map(Box::as_mut)
    }

    pub fn with_address(&mut self, node: Ipv4Addr) -> Option<&mut PeerState> {
        self.with_index(*self.nodes.get(&node)?)
    }

    pub fn with_session(&mut self, receiver_index: u32) -> Option<&mut PeerState> {
        self.with_index(receiver_index >> 8)
    }

    pub fn with_index(&mut self, index: u32) -> Option<&mut PeerState> {
        self.by_index.get_mut(&index).map(Box::as_mut)
    }

    /// The peer that an IPv4 packet goes to.
    pub fn for_packet(&mut self, packet: &[u8], now: Instant) -> Option<&mut PeerState> {
        let header = packet
            .first_chunk::<20>()
            .filter(|header| header[0] >> 4 == 4)?;
        if let Some(index) = self.nodes.get(&Ipv4Addr::new(
            header[16], header[17], header[18], header[19],
        )) {
            return self.with_index(*index);
        }
        let (best, state) = self
            .best_gateway(now)
            .map(|best| (best.index, best.health.state(now)))?;
        let is_lost = |index: u32| {
            self.by_index
                .get(&index)
                .is_none_or(|gateway| match header[9] {
                    TCP => gateway.health.is_dead(now),
                    _ => gateway.health.state(now) > state.max(HealthState::OnProbation),
                })
        };
        let index = self.affinity.choose(packet, best, is_lost);
        let gateway = self.with_index(index)?;
        gateway.health.note_sent(now);
        Some(gateway)
    }

    /// The gateway for new flows.
    pub fn best_gateway(&self, now: Instant) -> Option<&PeerState> {
        self.each_gateway()
            .min_by_key(|gateway| gateway.health.state(now))
    }

    pub fn each_gateway(&self) -> impl Iterator<Item = &PeerState> {
        self.gateways
            .iter()
            .filter_map(|index| self.by_index.get(index))
            .map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.by_index.values().map(Box::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut PeerState> {
        self.by_index.values_mut().map(Box::as_mut)
    }
}
