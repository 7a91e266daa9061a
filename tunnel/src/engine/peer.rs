//! One peer: its WireGuard sessions, where it is, and its timers.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Tunn, TunnResult};

use super::batch::Batch;
use super::{Path, Wire};
use crate::{PrivateKey, PublicKey};

/// What WireGuard adds to a packet.
const OVERHEAD: usize = 32;
const KEEPALIVE_SECONDS: u16 = 25;
/// A node often calls a moment before its gateway has heard of it, and WireGuard's own retry takes 5 s.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// Calls us from wherever it is, and may send from this address alone.
    Node(Ipv4Addr),
    /// Is called at this endpoint, and takes every packet that is for no node.
    Gateway(SocketAddr),
}

#[derive(Clone, Copy, Debug)]
pub struct PeerStats {
    pub key: PublicKey,
    /// The age of the session in use, if there is one.
    pub since_handshake: Option<Duration>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

pub struct PeerState {
    pub key: PublicKey,
    pub peer: Peer,
    pub tunn: Tunn,
    pub path: Option<Path>,
    /// When to call a gateway again that has no session, and the pause before that.
    retry: Option<(Instant, Duration)>,
}

impl PeerState {
    pub fn new(own: &PrivateKey, key: PublicKey, peer: Peer, index: u32, limiter: Arc<RateLimiter>) -> Self {
        let path = match peer {
            Peer::Node(_) => None,
            Peer::Gateway(remote) => Some(Path { remote, local: None }),
        };
        let keepalive = path.map(|_| KEEPALIVE_SECONDS);
        let tunn = Tunn::new(own.0.clone(), key.0.into(), None, keepalive, index, Some(limiter));
        Self { key, peer, tunn, path, retry: None }
    }

    pub fn may_send_from(&self, source: Ipv4Addr) -> bool {
        !matches!(self.peer, Peer::Node(address) if address != source)
    }

    /// Follows a node that has moved. Only authenticated data proves that: a handshake can be replayed.
    pub fn heard_at(&mut self, path: Path) {
        if let Peer::Node(_) = self.peer {
            self.path = Some(path);
        }
    }

    pub fn send(&mut self, packet: &[u8], batch: &mut Batch, wire: &mut impl Wire) {
        let Some(path) = self.path else { return };
        batch.push(path, packet.len() + OVERHEAD, wire, |slot| match self.tunn.encapsulate(packet, slot) {
            TunnResult::WriteToNetwork(datagram) => datagram.len(),
            _ => 0,
        });
    }

    /// Sends the packets that waited for a session.
    pub fn send_queued(&mut self, scratch: &mut [u8], wire: &mut impl Wire) {
        let Some(path) = self.path else { return };
        while let TunnResult::WriteToNetwork(datagram) = self.tunn.decapsulate(None, &[], scratch) {
            wire.send(path, datagram, datagram.len());
        }
    }

    /// Rekeys, sends keepalives and expires sessions. A gateway with no session is called until it answers.
    pub fn tick(&mut self, now: Instant, scratch: &mut [u8], wire: &mut impl Wire) {
        if let (TunnResult::WriteToNetwork(datagram), Some(path)) = (self.tunn.update_timers(scratch), self.path) {
            wire.send(path, datagram, datagram.len());
        }
        if matches!(self.peer, Peer::Node(_)) || self.tunn.time_since_last_handshake().is_some() {
            self.retry = None;
        } else if self.retry.is_none_or(|(due, _)| now >= due) {
            let pause = self.retry.map_or(FIRST_RETRY, |(_, pause)| LAST_RETRY.min(pause * 2));
            self.retry = Some((now + pause, pause));
            self.call(scratch, wire);
        }
    }

    pub fn call(&mut self, scratch: &mut [u8], wire: &mut impl Wire) {
        let initiation = self.tunn.format_handshake_initiation(scratch, true);
        if let (TunnResult::WriteToNetwork(datagram), Some(path)) = (initiation, self.path) {
            wire.send(path, datagram, datagram.len());
        }
    }

    pub fn stats(&self) -> PeerStats {
        let (since_handshake, sent, received, ..) = self.tunn.stats();
        PeerStats { key: self.key, since_handshake, bytes_sent: sent as u64, bytes_received: received as u64 }
    }
}
