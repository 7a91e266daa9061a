//! Conversations to start from.

use std::net::SocketAddrV4;

use etherparse::PacketBuilder;
use postern_fuzz::wire::{self, ACK, FIN, SYN, put, step};
use postern_gateway::fuzzing::Packet;

use crate::{BACK, NAME, NEW_POLICY, NODE, OPEN, OUT, RESOLVER, SERVER, WAIT};

pub fn all() -> Vec<Vec<u8>> {
    let node = SocketAddrV4::new(NODE, 40_000);
    let https = SocketAddrV4::new(SERVER, 443);
    let ssh = SocketAddrV4::new(OPEN, 22);
    let dns = SocketAddrV4::new(RESOLVER, 53);
    let ntp = SocketAddrV4::new(OPEN, 123);
    let query = wire::udp(node, ntp, b"time?");
    let answer = wire::udp(ntp, node, b"late");
    let error = |about: &[u8], from| Packet::parse(about).unwrap().refusal(from).unwrap();
    let fragment = |packet: &[u8], flags_and_offset: u16| {
        let mut packet = packet.to_vec();
        put(&mut packet, 6, flags_and_offset);
        packet
    };
    let mut echo = Vec::new();
    PacketBuilder::ipv4(NODE.octets(), OPEN.octets(), 64)
        .icmpv4_echo_request(1, 1)
        .write(&mut echo, b"")
        .unwrap();

    vec![
        connection(node, https, &hello(NAME)),
        connection(node, https, &hello("evil.example")),
        // These two are as long as the tunnel's long packets.
        connection(node, https, &[hello(NAME), vec![23; 4000]].concat()),
        connection(
            node,
            https,
            &[hello("evil.example"), vec![23; 4000]].concat(),
        ),
        connection(node, ssh, b"SSH-2.0-client"),
        [
            step(OUT, &wire::udp(node, dns, b"?")),
            step(BACK, &wire::udp(dns, node, b"!")),
            step(OUT, &echo),
        ]
        .concat(),
        [
            step(OUT, &query),
            step(BACK, &answer),
            step(BACK, &error(&query, OPEN)),
            step(OUT, &error(&answer, NODE)),
        ]
        .concat(),
        [
            (OUT, &query, 0x2000),
            (OUT, &query, 1),
            (BACK, &answer, 0x2000),
            (BACK, &answer, 1),
        ]
        .map(|(way, packet, offset)| step(way, &fragment(packet, offset)))
        .concat(),
        (1..=6)
            .flat_map(|port| step(OUT, &wire::udp(SocketAddrV4::new(NODE, port), ntp, b"")))
            .collect(),
    ]
}

/// A TCP connection. Its sequence numbers wrap within the stream, which is sent in two pieces and then once more.
fn connection(node: SocketAddrV4, server: SocketAddrV4, stream: &[u8]) -> Vec<u8> {
    let half = stream.len() / 2;
    let seq = |offset: usize| (u32::MAX - 20).wrapping_add(offset as u32);
    let out = |offset, flags, payload: &[u8]| {
        step(
            OUT,
            &wire::tcp(node, server, seq(offset), 5001, flags, payload),
        )
    };
    let back = |offset, flags| {
        step(
            BACK,
            &wire::tcp(server, node, 5000, seq(offset), flags, b""),
        )
    };
    [
        out(0, SYN, b""),
        back(1, SYN | ACK),
        out(1, ACK, &stream[..half]),
        out(1 + half, ACK, &stream[half..]),
        out(1, ACK, stream),
        back(1 + stream.len(), ACK),
        step(NEW_POLICY, b""),
        step(WAIT + 1, b""),
        out(1 + stream.len(), ACK | FIN, b"bye"),
        back(5 + stream.len(), ACK | FIN),
    ]
    .concat()
}

/// The shortest ClientHello with this name, so that mutations fall on headers and not on a key share.
fn hello(name: &str) -> Vec<u8> {
    let vector =
        |width: usize, bytes: &[u8]| [&bytes.len().to_be_bytes()[8 - width..], bytes].concat();
    let extension = [
        vec![0, 0],
        vector(
            2,
            &vector(2, &[vec![0], vector(2, name.as_bytes())].concat()),
        ),
    ]
    .concat();
    let body = [
        vec![3; 34],
        vec![0, 0, 2, 0x13, 1, 1, 0],
        vector(2, &extension),
    ]
    .concat();
    [
        vec![22, 3, 1],
        vector(2, &[vec![1], vector(3, &body)].concat()),
    ]
    .concat()
}
