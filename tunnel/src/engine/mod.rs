//! Turns packets into WireGuard datagrams and back, in batches. It does no I/O.

mod batch;
mod doorman;
mod filter;
mod peer;
mod peers;
#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use boringtun::noise::{Packet, Tunn, TunnResult};

use self::batch::Batch;
use self::doorman::Doorman;
pub use self::filter::{Filter, Injected, Unfiltered};
pub use self::peer::{Peer, PeerStats};
use self::peers::Peers;
use crate::offload::{self, Merger};
use crate::{PrivateKey, PublicKey};

pub struct Engine<F> {
    pub filter: F,
    doorman: Doorman,
    peers: Peers,
    batch: Batch,
    merger: Merger,
    injected: Injected,
}

/// The two ends of a datagram. An answer leaves from the address that was called, of however many the host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub remote: SocketAddr,
    pub local: Option<IpAddr>,
}

/// Where an engine's output goes.
pub(crate) trait Wire {
    /// Datagrams for the network, each `stride` bytes long but the last.
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize);

    /// One frame for the TUN device, in pieces.
    fn deliver(&mut self, frame: &[IoSlice<'_>]);
}

impl<F: Filter> Engine<F> {
    pub(crate) fn new(key: PrivateKey, filter: F, merge: bool) -> Self {
        Self {
            filter,
            doorman: Doorman::new(key),
            peers: Peers::default(),
            batch: Batch::default(),
            merger: Merger::new(merge),
            injected: Injected::default(),
        }
    }

    /// Adds a peer, in place of any that has its key or its address. One that is unchanged keeps its sessions.
    pub fn set_peer(&mut self, key: PublicKey, peer: Peer) {
        self.peers.set(&self.doorman.key, key, peer, &self.doorman.limiter);
    }

    pub fn remove_peer(&mut self, key: PublicKey) {
        self.peers.remove(key);
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerStats> {
        self.peers.iter().map(peer::PeerState::stats)
    }

    /// Takes one frame from the TUN device.
    pub(crate) fn transmit(&mut self, frame: &mut [u8], now: Instant, wire: &mut impl Wire) {
        let packet = frame.get(offload::HEADER_LEN..).unwrap_or_default();
        let Some(peer) = self.peers.for_packet(packet) else { return };
        if self.filter.admit_to_peer(packet, now, &mut self.injected) {
            offload::split(frame, |packet| peer.send(packet, &mut self.batch, wire));
        }
    }

    /// Takes one datagram from the network.
    pub(crate) fn receive(&mut self, path: Path, datagram: &[u8], now: Instant, wire: &mut impl Wire) {
        let Ok(message) = Tunn::parse_incoming_packet(datagram) else { return };
        let peer = match &message {
            Packet::HandshakeInit(_) => {
                self.doorman.caller(path, datagram, wire).and_then(|key| self.peers.with_key(key))
            }
            Packet::HandshakeResponse(response) => self.peers.with_session(response.receiver_idx),
            Packet::PacketCookieReply(cookie) => self.peers.with_session(cookie.receiver_idx),
            Packet::PacketData(data) => self.peers.with_session(data.receiver_idx),
        };
        let Some(peer) = peer else { return };

        match (message, peer.tunn.decapsulate(Some(path.remote.ip()), datagram, self.merger.slot())) {
            (_, TunnResult::WriteToTunnelV4(packet, source)) => {
                peer.heard_at(path);
                if peer.may_send_from(source) && self.filter.admit_from_peer(packet, now, &mut self.injected) {
                    let len = packet.len();
                    self.merger.commit(len, &mut |frame| wire.deliver(frame));
                }
            }
            // A keepalive, which is also how the caller confirms a new session.
            (Packet::PacketData(_), TunnResult::Done) => {
                peer.heard_at(path);
                peer.send_queued(self.merger.slot(), wire);
            }
            (message, TunnResult::WriteToNetwork(answer)) => {
                wire.send(path, answer, answer.len());
                if let Packet::HandshakeResponse(_) = message {
                    peer.send_queued(self.merger.slot(), wire);
                }
            }
            _ => {}
        }
    }

    /// Ends a batch: nothing is held back after this.
    pub(crate) fn flush(&mut self, wire: &mut impl Wire) {
        self.merger.flush(&mut |frame| wire.deliver(frame));
        for packet in self.injected.to_host.drain(..) {
            wire.deliver(&[IoSlice::new(&[0; offload::HEADER_LEN]), IoSlice::new(&packet)]);
        }
        for packet in self.injected.to_peers.drain(..) {
            if let Some(peer) = self.peers.for_packet(&packet) {
                peer.send(&packet, &mut self.batch, wire);
            }
        }
        self.batch.flush(wire);
    }

    pub(crate) fn tick(&mut self, now: Instant, wire: &mut impl Wire) {
        self.doorman.tick(now);
        for peer in self.peers.iter_mut() {
            peer.tick(now, self.merger.slot(), wire);
        }
        self.filter.tick(now, &mut self.injected);
        self.flush(wire);
    }
}
