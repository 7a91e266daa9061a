//! The table of peers, by key, by session index and by address.

use std::net::Ipv4Addr;
use std::sync::Arc;

use boringtun::noise::rate_limiter::RateLimiter;
use foldhash::HashMap;

use super::peer::{Peer, PeerState};
use crate::key::{self, PrivateKey, PublicKey};

#[derive(Default)]
pub struct Peers {
    by_index: HashMap<u32, Box<PeerState>>,
    by_key: HashMap<PublicKey, u32>,
    /// `None` is the default route.
    routes: HashMap<Option<Ipv4Addr>, u32>,
}

impl Peers {
    /// Adds a peer, in place of any that has its key or its route. One that is unchanged keeps its sessions.
    pub fn set(&mut self, own: &PrivateKey, key: PublicKey, peer: Peer, limiter: &Arc<RateLimiter>) {
        if self.with_key(key).is_some_and(|state| state.peer == peer) {
            return;
        }
        self.remove(key);
        if let Some(displaced) = self.routes.get(&route(peer)).and_then(|index| self.by_index.get(index)) {
            self.remove(displaced.key);
        }
        // The index is visible on the wire, so it is random. boringtun adds a low byte for the session.
        let index = loop {
            let index = u32::from_ne_bytes(key::random()) >> 8;
            if !self.by_index.contains_key(&index) {
                break index;
            }
        };
        self.by_index.insert(index, Box::new(PeerState::new(own, key, peer, index, limiter.clone())));
        self.by_key.insert(key, index);
        self.routes.insert(route(peer), index);
    }

    pub fn remove(&mut self, key: PublicKey) {
        if let Some(state) = self.by_key.remove(&key).and_then(|index| self.by_index.remove(&index)) {
            self.routes.remove(&route(state.peer));
        }
    }

    pub fn with_key(&mut self, key: PublicKey) -> Option<&mut PeerState> {
        self.by_index.get_mut(self.by_key.get(&key)?).map(Box::as_mut)
    }

    pub fn with_session(&mut self, receiver_index: u32) -> Option<&mut PeerState> {
        self.by_index.get_mut(&(receiver_index >> 8)).map(Box::as_mut)
    }

    /// The peer that an IPv4 packet goes to.
    pub fn for_packet(&mut self, packet: &[u8]) -> Option<&mut PeerState> {
        let header = packet.first_chunk::<20>().filter(|header| header[0] >> 4 == 4)?;
        let destination = Ipv4Addr::new(header[16], header[17], header[18], header[19]);
        let index = self.routes.get(&Some(destination)).or_else(|| self.routes.get(&None))?;
        self.by_index.get_mut(index).map(Box::as_mut)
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
