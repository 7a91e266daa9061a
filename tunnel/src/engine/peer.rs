//! One peer: its WireGuard sessions, where it is, and its timers.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Tunn, TunnResult};

use super::batch::Batch;
use super::gateway_health::{GatewayHealth, HealthState};
use super::long_path::LongPath;
use super::probe::{self, EchoLimiter, MtuSearch, Probe, Step};
use super::{Identity, Path, Wire};
use crate::offload::{self, Limits};
use crate::{MTU, PublicKey, key};

/// What WireGuard adds to a packet.
const OVERHEAD: usize = 32;
const KEEPALIVE_SECONDS: u16 = 25;
/// A node often sends its handshake a moment before its gateway has heard of it, and WireGuard's own retry takes 5 s.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(4);
const FREE_RESPONSE_INTERVAL: Duration = Duration::from_secs(1);
/// WireGuard's timers all fire within 15 s of the data that set them.
const BUSY_FOR: Duration = Duration::from_secs(20);
/// Room for a handshake or a keepalive.
const SHORT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// A node initiates from any endpoint, and may send only from this tunnel address.
    Node(Ipv4Addr),
    /// A gateway is reached at this endpoint, and takes every packet that is not for a node.
    Gateway(SocketAddr),
}

#[derive(Clone, Copy, Debug)]
pub struct PeerStats {
    pub key: PublicKey,
    pub endpoint: Option<SocketAddr>,
    /// The age of the session in use, if there is one.
    pub since_handshake: Option<Duration>,
    /// When the peer last sent data, a keepalive or a handshake response.
    pub heard_at: Option<Instant>,
    /// Whether the peer is a gateway that has stopped answering.
    pub is_silent: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// The largest packet that the path to the peer carries in one piece.
    pub mtu: u16,
    /// The longest long packet that it carried when that was last tried, if any.
    pub long_mtu: Option<u16>,
}

pub struct PeerState {
    pub key: PublicKey,
    pub peer: Peer,
    pub tunn: Tunn,
    pub path: Option<Path>,
    pub mtu: u16,
    pub index: u32,
    /// Whether the peer's timers run at each tick.
    pub is_awake: bool,
    heard_at: Option<Instant>,
    busy_until: Option<Instant>,
    search: MtuSearch,
    long_path: LongPath,
    echoes: EchoLimiter,
    pub health: GatewayHealth,
    /// When to retry the handshake with a gateway that has no session or is silent, and the pause before that retry.
    retry: Option<(Instant, Duration)>,
    limiter: Arc<RateLimiter>,
    free_response_at: Option<Instant>,
}

impl PeerState {
    pub fn new(own: &Identity, key: PublicKey, peer: Peer, index: u32) -> Self {
        let path = match peer {
            Peer::Node(_) => None,
            Peer::Gateway(remote) => Some(Path {
                remote,
                local: None,
            }),
        };
        let keepalive = path.map(|_| KEEPALIVE_SECONDS);
        let tunn = Tunn::new(
            own.key.0.clone(),
            key.0.into(),
            None,
            keepalive,
            index,
            Some(own.no_limit.clone()),
        );
        let is_awake = path.is_some();
        let search = MtuSearch::default();
        Self {
            key,
            peer,
            tunn,
            path,
            mtu: MTU,
            index,
            is_awake,
            heard_at: None,
            busy_until: None,
            search,
            long_path: LongPath::default(),
            echoes: EchoLimiter::default(),
            health: GatewayHealth::default(),
            retry: None,
            limiter: own.limiter.clone(),
            free_response_at: None,
        }
    }

    pub fn has_session(&self) -> bool {
        self.tunn.time_since_last_handshake().is_some()
    }

    /// Whether a handshake response passes the rate limit. One a second needs no cookie, or a gateway that reconnects
    /// to all its nodes would take their responses for a flood.
    pub fn admit_response(
        &mut self,
        path: Path,
        datagram: &[u8],
        now: Instant,
        wire: &mut impl Wire,
    ) -> bool {
        if self
            .free_response_at
            .is_none_or(|at| now - at >= FREE_RESPONSE_INTERVAL)
        {
            self.free_response_at = Some(now);
            return true;
        }
        let mut scratch = [0; SHORT];
        let verdict = self
            .limiter
            .verify_packet(Some(path.remote.ip()), datagram, &mut scratch);
        if let Err(TunnResult::WriteToNetwork(cookie)) = &verdict {
            wire.send(path, cookie, cookie.len());
        }
        verdict.is_ok()
    }

    pub fn may_send_from(&self, source: Ipv4Addr) -> bool {
        !matches!(self.peer, Peer::Node(address) if address != source)
    }

    /// The peer has sent what cannot be replayed: data, or the response to this side's own handshake.
    pub fn note_response(&mut self, now: Instant) {
        self.heard_at = Some(now);
        self.health.note_heard();
    }

    /// Follows a node that has moved. Only authenticated data proves that: a handshake can be replayed.
    pub fn note_heard(&mut self, path: Path, now: Instant) {
        self.note_response(now);
        if let Peer::Node(_) = self.peer {
            self.path = Some(path);
        }
    }

    /// Runs a sleeping peer's timers. This must come before any use of the peer's sessions, since boringtun looks at
    /// the clock only when its timers run.
    pub fn catch_up(&mut self, wire: &mut impl Wire) {
        if !self.is_awake {
            self.run_timers(wire);
        }
    }

    /// Data sets timers, so for a while the peer must be ticked. Keepalives and answered handshakes set none.
    pub fn note_data(&mut self, now: Instant, awake: &mut Vec<u32>) {
        self.busy_until = Some(now + BUSY_FOR);
        if !std::mem::replace(&mut self.is_awake, true) {
            awake.push(self.index);
        }
    }

    pub fn send(&mut self, packet: &[u8], batch: &mut Batch, wire: &mut impl Wire) {
        let Some(path) = self.path else { return };
        batch.push(path, packet.len() + OVERHEAD, wire, |slot| {
            match self.tunn.encapsulate(packet, slot) {
                TunnResult::WriteToNetwork(datagram) => datagram.len(),
                _ => 0,
            }
        });
    }

    /// Sends a frame from the TUN device, cut to what this peer's path carries, with its label ahead of it.
    pub fn send_frame(
        &mut self,
        label: Option<super::Label>,
        frame: &mut [u8],
        now: Instant,
        batch: &mut Batch,
        wire: &mut impl Wire,
    ) {
        if let Some(label) = label {
            self.send(&label.encode(), batch, wire);
        }
        let limits = Limits {
            mtu: self.mtu.into(),
            long: self.long_path.lease(now).map(usize::from),
        };
        offload::split(frame, limits, |packet| self.send(packet, batch, wire));
    }

    /// Sends the packets that waited for a session.
    pub fn send_queued(&mut self, scratch: &mut [u8], wire: &mut impl Wire) {
        let Some(path) = self.path else { return };
        while let TunnResult::WriteToNetwork(datagram) = self.tunn.decapsulate(None, &[], scratch) {
            wire.send(path, datagram, datagram.len());
        }
    }

    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }

    /// Rekeys, sends keepalives and expires sessions.
    pub fn tick_node(&mut self, now: Instant, is_ready: bool, wire: &mut impl Wire) {
        // A handshake is repeated until it is answered.
        if self.run_timers(wire) {
            self.busy_until = Some(now + BUSY_FOR);
        }
        self.is_awake = self.is_busy(now);
        if !is_ready && self.echoes.has_asked() {
            self.send_probe(
                Probe::Echo {
                    len: probe::SHORTEST,
                    is_ready,
                },
                wire,
            );
        }
    }

    /// Runs a gateway's timers, and retries the handshake while it has no session or is silent. `has_data` says whether
    /// any gateway has carried data lately, and `takes_long` whether this end's device can cut a long packet.
    pub fn tick_gateway(
        &mut self,
        now: Instant,
        has_data: bool,
        takes_long: bool,
        wire: &mut impl Wire,
    ) {
        self.run_timers(wire);
        let is_suspect = self.health.tick(now);
        if self.has_session() && self.health.state(now) != HealthState::Silent {
            self.retry = None;
            if is_suspect {
                self.health.note_try(now);
                self.send_probe(
                    Probe::Ask {
                        len: probe::SHORTEST,
                        mtu: self.mtu,
                    },
                    wire,
                );
            }
            if takes_long {
                self.probe_long_path(now, wire);
            }
            self.search_path(now, has_data, wire);
        } else if self.retry.is_none_or(|(due, _)| now >= due) {
            let pause = self
                .retry
                .map_or(FIRST_RETRY, |(_, pause)| LAST_RETRY.min(pause * 2));
            // Nodes that lost a gateway together must not retry in waves, of which the gateway could take only a part.
            let early = pause / 2 * u32::from(u8::from_ne_bytes(key::random())) / 255;
            self.retry = Some((now + pause - early, pause));
            self.health.note_try(now);
            self.initiate_handshake(wire);
        }
    }

    pub fn initiate_handshake(&mut self, wire: &mut impl Wire) {
        self.send_short(wire, |tunn, scratch| {
            tunn.format_handshake_initiation(scratch, true)
        });
    }

    pub fn take_probe(&mut self, probe: Probe, now: Instant, is_ready: bool, wire: &mut impl Wire) {
        match (probe, self.peer) {
            (Probe::Ask { len, mtu }, Peer::Node(_)) if self.echoes.allow(now) => {
                self.mtu = mtu;
                self.send_probe(Probe::Echo { len, is_ready }, wire);
            }
            (Probe::Echo { len, is_ready }, Peer::Gateway(_)) => {
                self.search.note_echo(len);
                self.health.note_readiness(is_ready);
                if self.long_path.note_proof(len, now) {
                    self.send_probe(Probe::Receipt { of_len: len }, wire);
                }
            }
            (Probe::Receipt { of_len }, Peer::Node(_)) => {
                _ = self.long_path.note_proof(of_len, now)
            }
            _ => {}
        }
    }

    pub fn stats(&self) -> PeerStats {
        let (since_handshake, sent, received, ..) = self.tunn.stats();
        PeerStats {
            key: self.key,
            endpoint: self.path.map(|path| path.remote),
            since_handshake,
            heard_at: self.heard_at,
            is_silent: self.health.is_silent(),
            bytes_sent: sent as u64,
            bytes_received: received as u64,
            mtu: self.mtu,
            long_mtu: self.long_path.last_known(),
        }
    }

    /// Returns whether the timers sent a handshake or a keepalive.
    fn run_timers(&mut self, wire: &mut impl Wire) -> bool {
        self.send_short(wire, |tunn, scratch| tunn.update_timers(scratch))
    }

    /// Sends the handshake or keepalive that `make` writes, and returns whether there was one.
    fn send_short(
        &mut self,
        wire: &mut impl Wire,
        make: impl for<'a> FnOnce(&mut Tunn, &'a mut [u8]) -> TunnResult<'a>,
    ) -> bool {
        let mut scratch = [0; SHORT];
        let (TunnResult::WriteToNetwork(datagram), Some(path)) =
            (make(&mut self.tunn, &mut scratch), self.path)
        else {
            return false;
        };
        wire.send(path, datagram, datagram.len());
        true
    }

    /// Probes a gateway's path between two ticks, if bulk has just begun on it.
    pub fn probe_for_new_bulk(&mut self, now: Instant, wire: &mut impl Wire) {
        if self.long_path.has_new_bulk(self.bytes_moved()) {
            self.probe_long_path(now, wire);
        }
    }

    fn bytes_moved(&self) -> u64 {
        let (_, sent, received, ..) = self.tunn.stats();
        (sent + received) as u64
    }

    fn probe_long_path(&mut self, now: Instant, wire: &mut impl Wire) {
        let round = self.long_path.next(now, self.bytes_moved());
        let ordinary = if round.is_in_doubt {
            self.search.hurry()
        } else {
            &[]
        };
        for &len in round.lengths_to_try.iter().chain(ordinary) {
            self.send_probe(Probe::Ask { len, mtu: self.mtu }, wire);
        }
    }

    fn search_path(&mut self, now: Instant, has_data: bool, wire: &mut impl Wire) {
        match self.search.next(now, has_data) {
            Some(Step::Try(lengths)) => {
                self.health.note_sent(now);
                lengths
                    .iter()
                    .for_each(|&len| self.send_probe(Probe::Ask { len, mtu: self.mtu }, wire));
            }
            Some(Step::Found(mtu)) if mtu != self.mtu => {
                self.mtu = mtu;
                self.send_probe(
                    Probe::Ask {
                        len: probe::SHORTEST,
                        mtu,
                    },
                    wire,
                );
            }
            _ => {}
        }
    }

    fn send_probe(&mut self, probe: Probe, wire: &mut impl Wire) {
        let packet = probe.encode();
        let mut scratch = vec![0; packet.len() + SHORT];
        if let (TunnResult::WriteToNetwork(datagram), Some(path)) =
            (self.tunn.encapsulate(&packet, &mut scratch), self.path)
        {
            wire.send_whole(path, datagram);
        }
    }
}
