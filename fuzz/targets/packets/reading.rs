//! One packet by itself: etherparse reads the same from it, no prefix reads otherwise, and its refusal ends there.

use etherparse::{SlicedPacket, TransportSlice};
use postern_fuzz::wire;
use postern_gateway::fuzzing::{Body, Packet};

use crate::RESOLVER;

/// An ICMP error that quotes an IP header with every option.
const LONGEST_HEADERS: usize = 20 + 8 + 60 + 8;

pub fn check(bytes: &[u8]) {
    let whole = Packet::parse(bytes);
    for len in 0..bytes.len().min(LONGEST_HEADERS + 1) {
        // What is too short to be known for an echo is `Other`, which never passes.
        if let Some(prefix) =
            Packet::parse(&bytes[..len]).filter(|prefix| !matches!(prefix.body, Body::Other))
        {
            let whole = whole.as_ref().unwrap();
            assert_eq!(
                (prefix.source, prefix.destination),
                (whole.source, whole.destination)
            );
            assert!(whole.payload.starts_with(prefix.payload));
        }
    }
    let Some(packet) = whole else { return };

    let mut repaired = bytes.to_vec();
    wire::repair(&mut repaired);
    let ports = (packet.source.port(), packet.destination.port());
    match SlicedPacket::from_ip(&repaired)
        .ok()
        .and_then(|theirs| theirs.transport)
    {
        _ if matches!(packet.body, Body::Other) => {}
        Some(TransportSlice::Tcp(tcp)) => {
            assert_eq!(
                (ports, packet.payload),
                ((tcp.source_port(), tcp.destination_port()), tcp.payload())
            );
        }
        Some(TransportSlice::Udp(udp)) => {
            assert_eq!(
                (ports, packet.payload),
                ((udp.source_port(), udp.destination_port()), udp.payload())
            );
        }
        _ => assert!(!matches!(packet.body, Body::Tcp(_))),
    }

    if let Some(bytes) = packet.refusal(RESOLVER) {
        let refusal = Packet::parse(&bytes).unwrap();
        assert!(wire::is_sound(&bytes) && bytes.len() <= packet.bytes.len() + 28);
        assert_eq!(refusal.destination.ip(), packet.source.ip());
        assert!(
            refusal.refusal(RESOLVER).is_none(),
            "two gateways would refuse each other for ever"
        );
    }
}
