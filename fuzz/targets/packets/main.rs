//! The firewall, under any packets from both sides: only what a rule allows gets out, and only answers get in.
#![no_main]

mod examples;
mod reading;
mod server;

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use postern_fuzz::wire::{self, ICMP, TCP, UDP, word};
use postern_fuzz::{MIB, seeds, within_memory};
use postern_gateway::fuzzing::{Change, Cluster, Firewall, FlowLimits, FlowLog, Member};
use postern_policy::{Egress, Grants, Policy, Protocol, Rule};
use postern_tunnel::{Filter, Injected};
use server::Server;

const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
/// A server that the policy opens for TLS to `NAME` alone.
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const NAME: &str = "good.example";
/// A server that the policy opens for SSH, NTP and echoes.
const OPEN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const FLOWS: usize = 4;

// A step's action. From `WAIT` up it is the square root of a time.
const OUT: u8 = 0;
const BACK: u8 = 1;
const NEW_POLICY: u8 = 2;
const WAIT: u8 = 3;

libfuzzer_sys::fuzz_target!(init: seeds::write("packets", examples::all()), |script: &[u8]| {
    within_memory(MIB, || run(script));
});

fn run(script: &[u8]) {
    let mut firewall = Firewall::new(
        RESOLVER,
        FlowLimits {
            per_node: FLOWS,
            in_all: 100,
        },
        FlowLog::default(),
    );
    let cluster = cluster();
    let mut now = Instant::now();
    let mut server = Server::default();
    let mut calls = HashSet::new();
    firewall.change(vec![Change::Join(
        Member::new("id", "node", "c", NODE).into(),
        cluster.clone(),
    )]);
    firewall.tick(now, &mut Injected::default());

    for (action, packet) in wire::steps(script) {
        reading::check(packet);
        let mut injected = Injected::default();
        let mut out = Vec::new();
        match action {
            OUT if firewall.admit_from_peer(packet, now, &mut injected) => out.push(packet),
            BACK if firewall.admit_to_peer(packet, now, &mut injected) => {
                assert_is_an_answer(packet, &calls);
                server.sent(packet);
            }
            OUT | BACK => {}
            NEW_POLICY => firewall.change(vec![Change::Policy(cluster.clone())]),
            WAIT.. => {
                now += Duration::from_secs(u64::from(action - WAIT).pow(2));
                firewall.tick(now, &mut injected);
            }
        }
        for own in injected.to_host.iter().chain(&injected.to_peers) {
            assert!(wire::is_sound(own), "the firewall made a damaged packet");
        }
        assert!(injected.to_peers.iter().all(|own| address(own, 16) == NODE));
        let is_a_bare_reset =
            |own: &&[u8]| own.len() == 40 && own[9] == TCP && own[33] & !wire::ACK == 0x04;
        out.extend(
            injected
                .to_host
                .iter()
                .map(Vec::as_slice)
                .filter(|own| !is_a_bare_reset(own)),
        );
        for packet in out {
            assert_is_allowed(packet);
            calls
                .extend(ports(packet).map(|(from, to)| (packet[9], from, address(packet, 16), to)));
            server.received(packet);
        }
        assert!(firewall.open_flows() <= FLOWS);
    }

    firewall.change(vec![Change::Leave(NODE)]);
    firewall.tick(now, &mut Injected::default());
    assert_eq!(firewall.open_flows(), 0);
}

fn cluster() -> Arc<Cluster> {
    let rules = [
        (NAME, None),
        ("192.0.2.2:22", None),
        ("192.0.2.2:123", Some(Protocol::Udp)),
        ("192.0.2.2", Some(Protocol::Icmp)),
    ];
    let rules = rules
        .map(|(to, protocol)| Rule::for_destination(to, protocol).unwrap())
        .into();
    let mut grants = Grants::new(10);
    grants.insert(SERVER, &NAME.parse().unwrap(), i64::MAX);
    let policy = Policy::new(
        Egress {
            rules,
            ..Egress::default()
        },
        0,
    );
    Arc::new(Cluster {
        name: "c".into(),
        policy,
        grants: Mutex::new(grants).into(),
    })
}

fn assert_is_allowed(packet: &[u8]) {
    assert_eq!((packet[0], address(packet, 12)), (0x45, NODE));
    let is_allowed = match (
        address(packet, 16),
        packet[9],
        ports(packet).map(|(_, to)| to),
    ) {
        (RESOLVER, TCP | UDP, Some(53)) | (SERVER, TCP, Some(443)) | (OPEN, TCP, Some(22)) => true,
        (OPEN, UDP, Some(123) | None) => true,
        (OPEN, ICMP, _) if is_a_later_fragment(packet) => true,
        (OPEN, ICMP, _) if matches!(packet[20], 0 | 8) => true,
        (SERVER | OPEN, ICMP, _) => matches!(packet[20], 3 | 11 | 12),
        _ => false,
    };
    assert!(
        is_allowed && (packet[9] != TCP || word(packet, 6) & 0x3fff == 0),
        "this got out: {packet:02x?}"
    );
}

/// Each call is a protocol, the node's port, and an address with its port.
fn assert_is_an_answer(packet: &[u8], calls: &HashSet<(u8, u16, Ipv4Addr, u16)>) {
    let source = address(packet, 12);
    let is_an_answer = match (packet[9], ports(packet)) {
        (protocol, Some((from, to))) => {
            (source, from) == (RESOLVER, 53) || calls.contains(&(protocol, to, source, from))
        }
        (UDP, None) => matches!(source, RESOLVER | OPEN),
        (ICMP, None) if !is_a_later_fragment(packet) && matches!(packet[20], 3 | 11 | 12) => {
            matches!(address(packet, 28 + 16), SERVER | OPEN)
        }
        (ICMP, None) => matches!(source, RESOLVER | OPEN),
        _ => false,
    };
    assert!(
        is_an_answer && address(packet, 16) == NODE,
        "this got in: {packet:02x?}"
    );
}

/// A packet's ports. There are none in ICMP, or in a fragment after the first.
fn ports(packet: &[u8]) -> Option<(u16, u16)> {
    (packet[9] != ICMP && !is_a_later_fragment(packet))
        .then(|| (word(packet, 20), word(packet, 22)))
}

fn is_a_later_fragment(packet: &[u8]) -> bool {
    word(packet, 6) & 0x1fff != 0
}

fn address(packet: &[u8], at: usize) -> Ipv4Addr {
    Ipv4Addr::from(*packet[at..].first_chunk::<4>().unwrap())
}
