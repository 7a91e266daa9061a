//! Turns packets into WireGuard datagrams and back, in batches. It does no I/O.

mod batch;
mod filter;
mod flow_affinity;
mod gateway_health;
mod handshake_gate;
mod label;
mod long_path;
mod peer;
mod peers;
mod probe;
mod reconnect;
#[cfg(test)]
mod tests;

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use boringtun::noise::{Packet, Tunn, TunnResult};

use self::batch::Batch;
pub use self::filter::{Filter, Injected, Labelling, Unfiltered};
pub use self::handshake_gate::{HandshakeGate, Identity, Initiation, PeerInitiation};
pub use self::label::{Label, Opening};
pub use self::peer::{Peer, PeerStats};
use self::peers::Peers;
pub use self::probe::Probe;
pub use self::reconnect::LastEndpoints;
use self::reconnect::ReconnectQueue;
use crate::offload::{self, Merger, Merging};
use crate::{MTU, PublicKey, Shard};

/// The length of the keepalive that answers a valid handshake response. A cookie reply is longer.
const KEEPALIVE_LEN: usize = 32;
/// How often idle peers' timers run, which is only to erase old keys.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// One shard of a tunnel.
pub struct Engine<F> {
    pub filter: F,
    /// A gateway clears this flag to have nodes send new flows to another gateway, if they have one.
    pub is_ready: bool,
    peers: Peers,
    /// The indexes of the nodes whose timers may fire. Gateways are always ticked, so they are not listed.
    awake: Vec<u32>,
    swept: Option<Instant>,
    reconnects: ReconnectQueue,
    batch: Batch,
    merger: Merger,
    /// Whether the device can cut a long packet. If not, no peer is told that it may send one.
    takes_long: bool,
    injected: Injected,
}

/// The two ends of a datagram. An answer leaves from the address that was called, of however many the host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub remote: SocketAddr,
    pub local: Option<IpAddr>,
}

/// Where an engine's output goes.
pub trait Wire {
    /// Sends datagrams to the network, each `stride` bytes long but the last.
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize);

    /// Sends one datagram that must be lost rather than cut into fragments.
    fn send_whole(&mut self, path: Path, datagram: &[u8]);

    /// Writes one frame, given in pieces, to the TUN device.
    fn deliver(&mut self, frame: &[IoSlice<'_>]);

    /// Hands an initiation to the [`HandshakeGate`].
    fn queue_initiation(&mut self, initiation: Initiation);
}

impl<F: Filter> Engine<F> {
    pub fn new(identity: Arc<Identity>, shard: Shard, filter: F, merging: Merging) -> Self {
        Self {
            filter,
            is_ready: true,
            peers: Peers::new(identity, shard),
            awake: Vec::new(),
            swept: None,
            reconnects: ReconnectQueue::default(),
            batch: Batch::default(),
            merger: Merger::new(merging),
            takes_long: merging != Merging::Nothing,
            injected: Injected::default(),
        }
    }

    pub fn shard(&self) -> Shard {
        self.peers.shard
    }

    /// Adds a peer, in place of any that has its key or its address. An unchanged peer keeps its sessions.
    ///
    /// Call this on every shard. Only the shard that owns the peer keeps it.
    pub fn set_peer(&mut self, key: PublicKey, peer: Peer) {
        self.peers.set(key, peer);
    }

    /// Sets the gateways, best first. A session is held with each, and new flows take the first healthy one.
    pub fn set_gateways(&mut self, gateways: &[(PublicKey, SocketAddr)]) {
        self.peers.set_gateways(gateways);
    }

    /// The gateway that new flows take.
    pub fn gateway(&self, now: Instant) -> Option<PeerStats> {
        self.peers.best_gateway(now).map(peer::PeerState::stats)
    }

    pub fn remove_peer(&mut self, key: PublicKey) {
        self.peers.remove(key);
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerStats> {
        self.peers.iter().map(peer::PeerState::stats)
    }

    /// Where each node was last heard. A gateway saves this for [`Self::reconnect`].
    pub fn last_endpoints(&self) -> impl Iterator<Item = LastEndpoints> {
        self.peers
            .iter()
            .filter_map(|state| match (state.peer, state.path) {
                (Peer::Node(node), Some(Path { remote, local })) => Some(LastEndpoints {
                    node,
                    remote,
                    local,
                }),
                _ => None,
            })
    }

    /// Queues a handshake to where an earlier process last heard a node, unless this process has heard the node. Call
    /// this on every shard.
    pub fn reconnect(
        &mut self,
        LastEndpoints {
            node,
            remote,
            local,
        }: LastEndpoints,
    ) {
        if let Some(peer) = self
            .peers
            .with_address(node)
            .filter(|peer| peer.path.is_none())
        {
            peer.path = Some(Path { remote, local });
            self.reconnects.add(peer.index);
        }
    }

    pub(crate) fn has_reconnect_due(&self, now: Instant) -> bool {
        self.reconnects.has_due(now)
    }

    /// Sends a handshake to one node that has not reconnected yet, and returns whether there was such a node.
    pub(crate) fn reconnect_next(&mut self, now: Instant, wire: &mut impl Wire) -> bool {
        while let Some(reconnect) = self.reconnects.take_due(now) {
            if let Some(peer) = self
                .peers
                .with_index(reconnect.index)
                .filter(|peer| !peer.has_session())
            {
                peer.catch_up(wire);
                peer.initiate_handshake(wire);
                self.reconnects.note_try(reconnect, now);
                return true;
            }
        }
        false
    }

    /// Takes one frame from the TUN device.
    pub fn transmit(&mut self, frame: &mut [u8], now: Instant, wire: &mut impl Wire) {
        let packet = frame.get(offload::HEADER_LEN..).unwrap_or_default();
        let Some(peer) = self.peers.for_packet(packet, now) else {
            return;
        };
        if self.filter.admit_to_peer(packet, now, &mut self.injected) {
            let label = match self.filter.label(packet, frame, now) {
                Labelling::None => None,
                Labelling::Ahead(label) => Some(label),
                Labelling::Later => return,
            };
            peer.catch_up(wire);
            peer.note_data(now, &mut self.awake);
            peer.send_frame(label, frame, now, &mut self.batch, wire);
        }
    }

    /// Takes one datagram from the network.
    pub fn receive(&mut self, path: Path, datagram: &[u8], now: Instant, wire: &mut impl Wire) {
        let Ok(message) = Tunn::parse_incoming_packet(datagram) else {
            return;
        };
        let receiver = match &message {
            Packet::HandshakeInit(_) => {
                if let Ok(datagram) = datagram.try_into() {
                    wire.queue_initiation(Initiation { path, datagram });
                }
                return;
            }
            Packet::HandshakeResponse(response) => response.receiver_idx,
            Packet::PacketCookieReply(cookie) => cookie.receiver_idx,
            Packet::PacketData(data) => data.receiver_idx,
        };
        let Some(peer) = self.peers.with_session(receiver) else {
            return;
        };
        if matches!(message, Packet::HandshakeResponse(_))
            && !peer.admit_response(path, datagram, now, wire)
        {
            return;
        }
        peer.catch_up(wire);

        match (
            message,
            peer.tunn
                .decapsulate(Some(path.remote.ip()), datagram, self.merger.slot()),
        ) {
            (_, TunnResult::WriteToTunnelV4(packet, source)) => {
                peer.note_heard(path, now);
                if let Some(probe) = Probe::parse(packet) {
                    if self.takes_long || packet.len() <= MTU.into() {
                        peer.take_probe(probe, now, self.is_ready, wire);
                    }
                    return;
                }
                if let (Some(label), Peer::Node(node)) = (Label::parse(packet), peer.peer) {
                    return self.filter.take_label(node, label, now, &mut self.injected);
                }
                peer.note_data(now, &mut self.awake);
                if peer.may_send_from(source)
                    && self.filter.admit_from_peer(packet, now, &mut self.injected)
                {
                    self.peers.affinity.note_reply(packet);
                    let len = packet.len();
                    self.merger.commit(len, &mut |frame| wire.deliver(frame));
                }
            }
            // A keepalive, which is also how the initiator confirms a new session.
            (Packet::PacketData(_), TunnResult::Done) => {
                peer.note_heard(path, now);
                peer.send_queued(self.merger.slot(), wire);
            }
            (message, TunnResult::WriteToNetwork(answer)) => {
                wire.send(path, answer, answer.len());
                if matches!(message, Packet::HandshakeResponse(_)) && answer.len() == KEEPALIVE_LEN
                {
                    peer.note_response(now);
                    peer.send_queued(self.merger.slot(), wire);
                }
            }
            _ => {}
        }
    }

    /// Answers an initiation that the handshake gate has admitted.
    pub fn answer_initiation(
        &mut self,
        PeerInitiation {
            key,
            initiation: Initiation { path, datagram },
        }: &PeerInitiation,
        wire: &mut impl Wire,
    ) {
        let Some(peer) = self.peers.with_key(*key) else {
            return;
        };
        peer.catch_up(wire);
        if let TunnResult::WriteToNetwork(answer) =
            peer.tunn
                .decapsulate(Some(path.remote.ip()), datagram, self.merger.slot())
        {
            peer.health.note_initiation();
            wire.send(*path, answer, answer.len());
        }
    }

    /// Ends a batch: nothing is held back after this.
    pub fn flush(&mut self, now: Instant, wire: &mut impl Wire) {
        self.merger.flush(&mut |frame| wire.deliver(frame));
        for packet in self.injected.to_host.drain(..) {
            wire.deliver(&[
                IoSlice::new(&[0; offload::HEADER_LEN]),
                IoSlice::new(&packet),
            ]);
        }
        for packet in self.injected.to_peers.drain(..) {
            if let Some(peer) = self.peers.for_packet(&packet, now) {
                peer.catch_up(wire);
                peer.note_data(now, &mut self.awake);
                peer.send(&packet, &mut self.batch, wire);
            }
        }
        for (label, mut frame) in self.injected.labelled.drain(..) {
            if let Some(peer) = self.peers.for_packet(&frame[offload::HEADER_LEN..], now) {
                peer.catch_up(wire);
                peer.note_data(now, &mut self.awake);
                peer.send_frame(Some(label), &mut frame, now, &mut self.batch, wire);
            }
        }
        self.batch.flush(wire);
        if self.takes_long && !self.peers.gateways.is_empty() {
            self.peers
                .iter_mut()
                .for_each(|gateway| gateway.probe_for_new_bulk(now, wire));
        }
    }

    pub fn tick(&mut self, now: Instant, wire: &mut impl Wire) {
        self.awake.retain(|index| {
            self.peers.with_index(*index).is_some_and(|peer| {
                peer.tick_node(now, self.is_ready, wire);
                peer.is_awake
            })
        });
        if self.swept.is_none_or(|swept| now - swept >= SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.peers.iter_mut().for_each(|peer| peer.catch_up(wire));
        }
        self.peers.affinity.tick(now);
        self.apply_changes(now, wire);
    }

    /// Acts on a change: a new gateway gets a handshake, and the filter applies what it has been told.
    pub(crate) fn apply_changes(&mut self, now: Instant, wire: &mut impl Wire) {
        let has_data = self
            .peers
            .each_gateway()
            .any(|gateway| gateway.is_busy(now));
        let best = self
            .peers
            .best_gateway(now)
            .map(|gateway| gateway.health.state(now));
        let mut has_lost_one = false;
        for index in self.peers.gateways.clone() {
            let Some((gateway, best)) = self.peers.with_index(index).zip(best) else {
                continue;
            };
            gateway.tick_gateway(now, has_data, self.takes_long, wire);
            has_lost_one |= gateway.health.compare(now, best);
            if gateway.health.take_flows_lost(now) {
                self.peers.affinity.mark_stale(index);
            }
        }
        self.injected
            .to_host
            .extend(self.peers.affinity.nudges(now));
        if has_lost_one {
            // The fault may be the node's own. Probe the other gateways, so that none is merely assumed to be healthy.
            self.peers
                .iter_mut()
                .for_each(|gateway| gateway.health.note_sent(now));
        }
        self.filter.tick(now, &mut self.injected);
        self.flush(now, wire);
    }
}
