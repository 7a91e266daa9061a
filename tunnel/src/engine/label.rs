//! A node's word on where a flow comes from, which masquerading hides from the gateway.
//!
//! A label goes just ahead of the flow's first packet. Like a probe it has no addresses, so no kernel forwards one, and
//! any other WireGuard drops it.

use std::net::{Ipv4Addr, SocketAddrV4};

/// The second of the two protocol numbers for private use.
const PROTOCOL: u8 = 254;
/// That of Linux's SYN, so that the two leave in one batch.
const LEN: usize = 60;

/// The first packet of a flow, as it is in the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Opening {
    pub protocol: u8,
    /// For an ICMP echo, its id.
    pub node_port: u16,
    pub to: SocketAddrV4,
    /// The sequence number of a SYN, and otherwise zero.
    pub first_seq: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub opening: Opening,
    /// Where the flow comes from before it is masqueraded.
    pub source: SocketAddrV4,
    /// The UID of the pod that has that address, if one does.
    pub pod: Option<u128>,
}

impl Opening {
    /// For UDP and echoes, any packet may be the first.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (ip, rest) = packet.split_first_chunk::<20>()?;
        let is_later_fragment = u16::from_be_bytes([ip[6], ip[7]]) & 0x1fff != 0;
        let head = rest
            .first_chunk::<8>()
            .filter(|_| ip[0] == 0x45 && !is_later_fragment)?;
        let word = |at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        const ECHO_REQUEST: u8 = 8;
        let (node_port, port, first_seq) = match i32::from(ip[9]) {
            nix::libc::IPPROTO_TCP if rest.get(13)? & (SYN | ACK) == SYN => {
                (word(0), word(2), u32::from_be_bytes(*head.last_chunk()?))
            }
            nix::libc::IPPROTO_UDP => (word(0), word(2), 0),
            nix::libc::IPPROTO_ICMP if head[0] == ECHO_REQUEST => (word(4), 0, 0),
            _ => return None,
        };
        let to = SocketAddrV4::new(Ipv4Addr::from(*ip.last_chunk::<4>()?), port);
        Some(Self {
            protocol: ip[9],
            node_port,
            to,
            first_seq,
        })
    }

    pub fn is_tcp(&self) -> bool {
        i32::from(self.protocol) == nix::libc::IPPROTO_TCP
    }

    pub fn is_udp(&self) -> bool {
        i32::from(self.protocol) == nix::libc::IPPROTO_UDP
    }
}

impl Label {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let it = packet
            .first_chunk::<LEN>()
            .filter(|it| it[9] == PROTOCOL && it[12..20] == [0; 8])?;
        let word = |at: usize| u16::from_be_bytes([it[at], it[at + 1]]);
        let end = |at: usize| {
            SocketAddrV4::new(
                Ipv4Addr::new(it[at], it[at + 1], it[at + 2], it[at + 3]),
                word(at + 4),
            )
        };
        let opening = Opening {
            protocol: it[20],
            node_port: word(22),
            to: end(24),
            first_seq: u32::from_be_bytes(*it[30..].first_chunk()?),
        };
        let pod = u128::from_be_bytes(*it[40..].first_chunk()?);
        Some(Self {
            opening,
            source: end(34),
            pod: (pod != 0).then_some(pod),
        })
    }

    pub fn encode(&self) -> [u8; LEN] {
        let end = |end: SocketAddrV4| [&end.ip().octets()[..], &end.port().to_be_bytes()].concat();
        let mut packet = [0; LEN];
        packet[0] = 0x45;
        packet[3] = LEN as u8;
        packet[9] = PROTOCOL;
        packet[20] = self.opening.protocol;
        packet[22..24].copy_from_slice(&self.opening.node_port.to_be_bytes());
        packet[24..30].copy_from_slice(&end(self.opening.to));
        packet[30..34].copy_from_slice(&self.opening.first_seq.to_be_bytes());
        packet[34..40].copy_from_slice(&end(self.source));
        packet[40..56].copy_from_slice(&self.pod.unwrap_or(0).to_be_bytes());
        packet
    }
}

#[cfg(test)]
#[test]
fn a_label_names_a_syn_and_comes_back_as_it_was_sent() {
    let tcp = || {
        etherparse::PacketBuilder::ipv4([198, 18, 0, 2], [192, 0, 2, 1], 64).tcp(1000, 443, 77, 9)
    };
    let [mut syn, mut answer] = [Vec::new(), Vec::new()];
    tcp().syn().write(&mut syn, &[]).unwrap();
    tcp().syn().ack(1).write(&mut answer, &[]).unwrap();
    let opening = Opening {
        protocol: 6,
        node_port: 1000,
        to: "192.0.2.1:443".parse().unwrap(),
        first_seq: 77,
    };
    assert_eq!(
        [Opening::of(&syn), Opening::of(&answer)],
        [Some(opening), None]
    );

    let label = Label {
        opening,
        source: "10.244.1.2:40000".parse().unwrap(),
        pod: Some(u128::MAX - 1),
    };
    assert_eq!(
        [Label::parse(&label.encode()), Label::parse(&syn)],
        [Some(label), None]
    );
}
