//! Path MTU discovery: finds the largest packet that crosses between a node and its gateway in one piece, both ways.
//!
//! The node asks, inside the tunnel and with fragments forbidden, and the gateway echoes at the same length. That needs
//! no ICMP, which narrow paths often filter. Any other WireGuard drops a probe, and both ends keep the full MTU.

use std::time::{Duration, Instant};

use super::long_path;
use crate::MTU;

/// The packet lengths to try. The last is what the tunnel leaves of the 576 bytes that every IPv4 path carries.
const LENGTHS: [u16; 16] = [
    MTU, 1400, 1380, 1360, 1340, 1320, 1300, 1280, 1260, 1240, 1220, 1200, 1100, 960, 740, 516,
];
pub const SHORTEST: u16 = 24;
pub const LONGEST: u16 = long_path::LENGTHS[0];
const ECHO_TIMEOUT: Duration = Duration::from_millis(200);
/// The pause between rounds while data flows. A path that narrows silently loses large packets for this long.
const ROUND_INTERVAL: Duration = Duration::from_secs(3);
pub const MAX_ECHOES_PER_SECOND: usize = 256;
/// One of the two protocol numbers for private use.
const PROTOCOL: u8 = 253;

/// On the wire: an IPv4 header with both addresses zero, a byte for the kind, one for unreadiness, the MTU, and padding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    /// A node's request for an echo. It also carries the MTU that the node has found so far.
    Ask { len: u16, mtu: u16 },
    /// A gateway's reply. A gateway that is not ready also sends echoes unasked.
    Echo { len: u16, is_ready: bool },
    /// A node's word that a long echo has reached it. The length is where an `Ask` has its MTU.
    Receipt { of_len: u16 },
}

impl Probe {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let head = packet
            .first_chunk::<{ SHORTEST as usize }>()
            .filter(|it| it[9] == PROTOCOL && it[12..20] == [0; 8])?;
        let len = u16::try_from(packet.len())
            .ok()
            .filter(|len| *len <= LONGEST)?;
        let number = u16::from_be_bytes([head[22], head[23]]);
        match head[20] {
            1 => Some(Self::Ask {
                len,
                mtu: number.clamp(LENGTHS[15], MTU),
            }),
            2 => Some(Self::Echo {
                len,
                is_ready: head[21] == 0,
            }),
            3 => Some(Self::Receipt { of_len: number }),
            _ => None,
        }
    }

    pub fn encode(self) -> Vec<u8> {
        let (kind, len, mtu) = match self {
            Self::Ask { len, mtu } => (1, len, mtu),
            Self::Echo { len, .. } => (2, len, 0),
            Self::Receipt { of_len } => (3, SHORTEST, of_len),
        };
        let mut packet = vec![0; len.into()];
        packet[0] = 0x45;
        packet[9] = PROTOCOL;
        packet[20] = kind;
        packet[21] = matches!(
            self,
            Self::Echo {
                is_ready: false,
                ..
            }
        )
        .into();
        packet[2..4].copy_from_slice(&len.to_be_bytes());
        packet[22..24].copy_from_slice(&mtu.to_be_bytes());
        packet
    }
}

/// A round tries the full length, and if that is lost, every length twice.
#[derive(Default)]
pub struct MtuSearch {
    due: Option<Instant>,
    tries: u8,
    longest: Option<u16>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Try(&'static [u16]),
    Found(u16),
}

impl MtuSearch {
    pub fn next(&mut self, now: Instant, has_data: bool) -> Option<Step> {
        if self
            .due
            .is_some_and(|due| now < due || (self.tries == 0 && !has_data))
        {
            return None;
        }
        if self.tries == 3 || (self.tries > 0 && self.longest == Some(MTU)) {
            self.due = Some(now + ROUND_INTERVAL);
            self.tries = 0;
            return self.longest.map(Step::Found);
        }
        self.due = Some(now + ECHO_TIMEOUT);
        self.tries += 1;
        if self.tries > 1 {
            return Some(Step::Try(&LENGTHS));
        }
        self.longest = None;
        Some(Step::Try(&LENGTHS[..1]))
    }

    /// Begins a round that makes both tries of every length at once. Returns the lengths of the first.
    pub fn hurry(&mut self) -> &'static [u16] {
        *self = Self {
            due: None,
            tries: 2,
            longest: None,
        };
        &LENGTHS
    }

    pub fn note_echo(&mut self, len: u16) {
        if LENGTHS.contains(&len) {
            self.longest = self.longest.max(Some(len));
        }
    }
}

/// Bounds the echoes that one node gets, since each is sent by itself and passes no filter.
#[derive(Default)]
pub struct EchoLimiter(Option<(Instant, usize)>);

impl EchoLimiter {
    pub fn has_asked(&self) -> bool {
        self.0.is_some()
    }

    pub fn allow(&mut self, now: Instant) -> bool {
        self.0
            .take_if(|(since, _)| now - *since >= Duration::from_secs(1));
        let (_, count) = self.0.get_or_insert((now, 0));
        *count += 1;
        *count <= MAX_ECHOES_PER_SECOND
    }
}
