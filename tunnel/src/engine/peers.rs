//! A shard's peers, by key, by session index and by address.

use std::net::Ipv4Addr;
use std::sync::Arc;

use foldhash::HashMap;

use super::Identity;
use super::peer::{Peer, PeerState};
use crate::Shard;
use crate::key::{self, PublicKey};

pub struct Peers {
    identity: Arc<Identity>,
    pub shard: Shard,
    by_index: HashMap<u32, Box<PeerState>>,
    by_key: HashMap<PublicKey, u32>,
    /// `None` is the default route.
    routes: HashMap<Option<Ipv4Addr>, u32>,
}

impl Peers {
    pub fn new(identity: Arc<Identity>, shard: Shard) -> Self {
        Self { identity, shard, by_index: HashMap::default(), by_key: HashMap::default(), routes: HashMap::default() }
    }

    /// A key that has moved to another shard's address is only removed.
    pub fn set(&mut self, key: PublicKey, peer: Peer) {
        if self.with_key(key).is_some_and(|state| state.peer == peer) {
            return;
        }
        self.remove(key);
        if !self.shard.has(route(peer).unwrap_or(Ipv4Addr::UNSPECIFIED)) {
            return;
        }
        if let Some(displaced) = self.routes.get(&route(peer)).and_then(|index| self.by_index.get(index)) {
            self.remove(displaced.key);
        }
        // The index is visible on the wire, so it is random. boringtun adds a low byte for the session.
        let index = loop {
            let index = u32::from_ne_bytes(key::random()) >> 8;
            if self.shard.has_index(index) && !self.by_index.contains_key(&index) {
                break index;
            }
        };
        self.by_key.insert(key, index);
        self.routes.insert(route(peer), index);
        self.identity.shards().insert(key, self.shard.index);
        self.by_index.insert(index, Box::new(PeerState::new(&self.identity, key, peer, index)));
    }

    pub fn remove(&mut self, key: PublicKey) {
        let Some(state) = self.by_key.remove(&key).and_then(|index| self.by_index.remove(&index)) else { return };
        self.routes.remove(&route(state.peer));
        // Its new shard may have come first.
        let mut shards = self.identity.shards();
        if shards.get(&key) == Some(&self.shard.index) {
            shards.remove(&key);
        }
    }

    pub fn with_key(&mut self, key: PublicKey) -> Option<&mut PeerState> {
        self.by_index.get_mut(self.by_key.get(&key)?).map(Box::as_mut)
    }

    pub fn with_session(&mut self, receiver_index: u32) -> Option<&mut PeerState> {
        self.with_index(receiver_index >> 8)
    }

    pub fn with_index(&mut self, index: u32) -> Option<&mut PeerState> {
        self.by_index.get_mut(&index).map(Box::as_mut)
    }

    /// The peer that an IPv4 packet goes to.
    pub fn for_packet(&mut self, packet: &[u8]) -> Option<&mut PeerState> {
        let header = packet.first_chunk::<20>().filter(|header| header[0] >> 4 == 4)?;
        let destination = Ipv4Addr::new(header[16], header[17], header[18], header[19]);
        let index = self.routes.get(&Some(destination)).or_else(|| self.routes.get(&None))?;
        self.by_index.get_mut(index).map(Box::as_mut)
    }

    pub fn gateway(&mut self) -> Option<&mut PeerState> {
        self.with_index(*self.routes.get(&None)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.by_index.values().map(Box::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut PeerState> {
        self.by_index.values_mut().map(Box::as_mut)
    }
}

fn route(peer: Peer) -> Option<Ipv4Addr> {
    match peer {
        Peer::Node(address) => Some(address),
        Peer::Gateway(_) => None,
    }
}
