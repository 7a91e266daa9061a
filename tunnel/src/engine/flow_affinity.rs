//! Remembers which gateway each of a node's flows goes through. Only that gateway can carry the flow, so a failover
//! moves only new flows.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::offload::{TCP, TCP_ACK, TCP_FIN, TCP_FLAGS, TCP_RST, TCP_SYN, UDP};
use crate::segment;

/// Flows past this many are not remembered, and always take the best gateway.
const LIMIT: usize = 57_000;
/// How long an idle TCP connection is remembered, which is as long as a gateway keeps it.
const OPEN_TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(4 * 60 * 60);
const OTHER_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const DNS: [u8; 2] = 53_u16.to_be_bytes();
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// A stale connection is nudged this many times, since the first nudge may come before the new session does.
const NUDGES: u8 = 3;
/// The kernel answers one nudge of a connection in half a second, and by default 1,000 in all in a second.
const NUDGE_INTERVAL: Duration = Duration::from_millis(750);
const NUDGES_AT_ONCE: usize = 500;

#[derive(Default)]
pub struct FlowAffinity {
    /// The flows, by destination and ports. The source is always the node's own address.
    flows: HashMap<[u8; 8], FlowEntry>,
    sweeps: u32,
    swept: Option<Instant>,
    own_address: [u8; 4],
    has_stale_flows: bool,
    nudged: Option<Instant>,
}

struct FlowEntry {
    gateway: u32,
    /// The value of `sweeps` when the flow last sent a packet.
    seen: u32,
    is_open_tcp: bool,
    is_closing: bool,
    nudges_left: u8,
}

impl FlowAffinity {
    /// The gateway for an IPv4 packet: its flow's gateway, unless that is lost, and otherwise `best`.
    pub fn choose(&mut self, packet: &[u8], best: u32, is_lost: impl FnOnce(u32) -> bool) -> u32 {
        let Some((key, flags)) = flow_of(packet) else {
            return best;
        };
        let fresh = FlowEntry {
            gateway: best,
            seen: self.sweeps,
            is_open_tcp: false,
            is_closing: false,
            nudges_left: 0,
        };
        self.own_address.copy_from_slice(&packet[12..16]);
        let has_room = self.flows.len() < LIMIT;
        let flow = match self.flows.get_mut(&key) {
            Some(flow) if flags & (TCP_SYN | TCP_ACK) != TCP_SYN && !is_lost(flow.gateway) => flow,
            None if !has_room => return best,
            _ => self.flows.entry(key).insert_entry(fresh).into_mut(),
        };
        flow.seen = self.sweeps;
        flow.is_closing |= flags & (TCP_FIN | TCP_RST) != 0;
        // An attempt that gets no further must not be kept for hours.
        flow.is_open_tcp = flags & TCP_ACK != 0 && !flow.is_closing;
        flow.gateway
    }

    /// A node sends nothing after a reset, so nothing else would show that its flow is over.
    pub fn note_reply(&mut self, packet: &[u8]) {
        if !self.flows.is_empty() && flow_of(packet).is_some_and(|(_, flags)| flags & TCP_RST != 0)
        {
            let key = [12, 13, 14, 15, 22, 23, 20, 21].map(|at| packet[at]);
            if let Some(flow) = self.flows.get_mut(&key) {
                flow.is_open_tcp = false;
            }
        }
    }

    /// Marks a gateway's connections as stale, since it may no longer know them. A connection that only waits for data
    /// would never find that out.
    pub fn mark_stale(&mut self, gateway: u32) {
        for flow in self
            .flows
            .values_mut()
            .filter(|flow| flow.gateway == gateway && flow.is_open_tcp)
        {
            flow.nudges_left = NUDGES;
            self.has_stale_flows = true;
        }
    }

    /// Returns nudges: packets for the host that each make a stale connection send a challenge ACK (RFC 5961). A
    /// gateway that knows the connection forwards the ACK, to no effect. Any other gateway answers it with a reset.
    pub fn nudges(&mut self, now: Instant) -> Vec<Vec<u8>> {
        if !self.has_stale_flows
            || self
                .nudged
                .is_some_and(|nudged| now - nudged < NUDGE_INTERVAL)
        {
            return Vec::new();
        }
        let stale = self
            .flows
            .iter_mut()
            .filter(|(_, flow)| flow.is_open_tcp && flow.nudges_left > 0);
        let nudge = |(key, flow): (&[u8; 8], &mut FlowEntry)| {
            flow.nudges_left -= 1;
            let [a, b, c, d, ports @ ..] = *key;
            let node = SocketAddrV4::new(
                self.own_address.into(),
                u16::from_be_bytes([ports[0], ports[1]]),
            );
            let server = SocketAddrV4::new(
                Ipv4Addr::new(a, b, c, d),
                u16::from_be_bytes([ports[2], ports[3]]),
            );
            // Conntrack lets a stray SYN-ACK through, whatever its numbers.
            segment::bare(server, node, TCP_SYN | TCP_ACK)
        };
        let nudges: Vec<_> = stale.take(NUDGES_AT_ONCE).map(nudge).collect();
        self.has_stale_flows = !nudges.is_empty();
        self.nudged = Some(now);
        nudges
    }

    pub fn tick(&mut self, now: Instant) {
        if self.swept.is_none_or(|swept| now - swept >= SWEEP_INTERVAL) {
            self.swept = Some(now);
            self.sweeps += 1;
            let life = |flow: &FlowEntry| {
                if flow.is_open_tcp {
                    OPEN_TCP_IDLE_TIMEOUT
                } else {
                    OTHER_IDLE_TIMEOUT
                }
            };
            self.flows
                .retain(|_, flow| SWEEP_INTERVAL * (self.sweeps - flow.seen) <= life(flow));
        }
    }
}

/// A packet's flow key, and its flags if it is TCP. A DNS query is not a flow, since any gateway can answer it.
fn flow_of(packet: &[u8]) -> Option<([u8; 8], u8)> {
    let (ip, rest) = packet.split_first_chunk::<20>()?;
    let has_ports = ip[0] == 0x45
        && [TCP, UDP].contains(&ip[9])
        && u16::from_be_bytes([ip[6], ip[7]]) & 0x1fff == 0;
    let ports = rest
        .first_chunk::<4>()
        .filter(|ports| has_ports && (ip[9] == TCP || ports[2..] != DNS))?;
    let key = [
        ip[16], ip[17], ip[18], ip[19], ports[0], ports[1], ports[2], ports[3],
    ];
    Some((
        key,
        rest.get(TCP_FLAGS)
            .copied()
            .filter(|_| ip[9] == TCP)
            .unwrap_or(0),
    ))
}
