//! Flows: what opens one, what ends one, and what is written about it.

use etherparse::Icmpv4Type;
use etherparse::icmpv4::DestUnreachableHeader;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn too_big(from: Ipv4Addr, to: Ipv4Addr, about: &[u8]) -> Vec<u8> {
    let kind = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FragmentationNeeded {
        next_hop_mtu: 1280,
    });
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        .icmpv4(kind)
        .write(&mut packet, &about[..28])
        .unwrap();
    packet
}

fn fragment(mut packet: Vec<u8>, id: u8, offset: u8, more: bool) -> Vec<u8> {
    packet[4..8].copy_from_slice(&[0, id, if more { 0x20 } else { 0 }, offset]);
    packet
}

#[test]
fn a_grant_that_ends_leaves_its_flows_open_and_lets_no_new_one_in() {
    let mut bench = Bench::new(&["good.example", "good.example:22"]);
    let open = [
        bench.connect_tls(tcp(1, 443), "good.example"),
        bench.connect(tcp(2, 22)),
    ];
    lock(&bench.grants).sweep_some(&mut Default::default(), now() + 10_000);
    bench.set_policy(
        Mode::Enforce,
        &["good.example", "good.example:22", "new.example"],
    );
    bench.wait(3 * 3600);
    assert!(
        open.iter().all(|tcp| bench.back(&tcp.reply(0, b"more")))
            && !bench.out(&tcp(3, 443).syn(b""))
    );
}

#[test]
fn a_flow_goes_by_the_name_that_was_resolved_last_and_thousands_on_one_address_cost_it_little() {
    let mut bench = Bench::new(&[]);
    *lock(&bench.grants) = Grants::new(10_000);
    (0..5000).for_each(|number| bench.grant(&format!("n{number}.wild.example")));
    bench.grant("n7.wild.example");
    bench.set_policy(Mode::Observe, &["*.wild.example"]);
    bench.connect(tcp(0, 22));
    assert_eq!(bench.records()[0].host(), "n7.wild.example");

    bench.set_policy(Mode::Enforce, &["*.wild.example"]);
    (1..900).for_each(|number| _ = bench.connect_tls(tcp(number, 443), "n0.wild.example"));
}

#[test]
fn use_renews_a_grant() {
    let mut bench = Bench::new(&["good.example"]);
    bench.connect_tls(tcp(1, 443), "good.example");
    assert!(lock(&bench.grants).holds(SERVER, &"good.example".parse().unwrap(), now() + 3500));
}

#[test]
fn a_new_policy_ends_the_flows_that_it_no_longer_allows_and_only_those() {
    let mut bench = Bench::new(&["192.0.2.0/24", "good.example:22", "good.example:7 udp"]);
    bench.grant("also.example");
    let kept = bench.connect_tls(tcp(1, 443), "good.example");
    let named_otherwise = bench.connect_tls(tcp(2, 443), "also.example");
    let ssh = bench.connect(tcp(3, 22));
    let faked_close = bench.connect(tcp(4, 22));
    assert!(
        bench.out(&faked_close.flagged(999_999, RST, b""))
            && bench.out(&udp((NODE, 9), (SERVER, 7)))
    );

    bench.set_policy(Mode::Enforce, &["good.example"]);
    let [to_node, to_server] = bench
        .resets()
        .map(|resets| resets.iter().map(|(port, _)| *port).collect::<Vec<_>>());
    assert_eq!(
        (to_node, to_server),
        (
            vec![40_002, 40_003, 40_004],
            vec![40_002, 40_003, 40_004, 40_004]
        )
    );
    assert_eq!(
        [kept, named_otherwise, ssh, faked_close].map(|tcp| bench.back(&tcp.reply(0, b"x"))),
        [true, false, false, false]
    );
    assert!(!bench.back(&udp((SERVER, 7), (NODE, 9))));
}

#[test]
fn only_replies_come_back_and_a_flow_that_was_never_judged_is_reset() {
    let mut bench = Bench::new(&["0.0.0.0/0:1-65535", "0.0.0.0/0:1-65535 udp"]);
    let unknown = tcp(1, 443);
    assert!(
        !bench.back(&udp((SERVER, 7), (NODE, 9)))
            && !bench.back(&segment(unknown.to, unknown.from, 0, 0, SYN, b""))
    );
    bench.resets();
    assert!(!bench.out(&unknown.data(7, b"x")) && !bench.back(&unknown.reply(7, b"x")));
    assert_eq!(
        bench.resets(),
        [[(40_001, THEIRS + 1)], [(40_001, unknown.seq(7))]]
    );
    assert!(!bench.out(&unknown.flagged(7, RST, b"")) && bench.resets() == [[], []]);
}

#[test]
fn nothing_reaches_another_node_or_the_gateway_but_dns_in_any_mode() {
    let mut bench = Bench::new(&[]);
    bench.set_policy(
        Mode::Observe,
        &["198.18.0.0/15:1-65535 udp", "0.0.0.0/0:1-65535 udp"],
    );
    for to in [
        (OTHER_NODE, 53),
        (RESOLVER, 54),
        ([203, 0, 113, 1].into(), 53),
    ] {
        assert!(!bench.out(&udp((NODE, 9), to)));
    }
    assert_eq!(bench.denials(), ["forbidden"; 3]);
    assert!(
        bench.out(&udp((NODE, 9), (RESOLVER, 53))) && bench.back(&udp((RESOLVER, 53), (NODE, 9)))
    );
}

#[test]
fn quic_is_refused_by_icmp_unless_a_rule_names_it() {
    let mut bench = Bench::new(&["good.example"]);
    let quic = udp((NODE, 9), (SERVER, 443));
    assert!(!bench.out(&quic));
    let error = bench.injected.to_peers.pop().unwrap();
    assert_eq!((&error[20..22], &error[28..]), (&[3, 13][..], &quic[..]));
    bench.set_policy(Mode::Enforce, &["good.example:443 udp"]);
    assert!(bench.out(&quic));
}

#[test]
fn icmp_errors_pass_if_they_are_about_a_flow() {
    let mut bench = Bench::new(&["good.example:22"]);
    let router = Ipv4Addr::new(192, 0, 2, 99);
    let open = bench.connect(tcp(1, 22));
    let unknown = tcp(2, 22);
    assert!(
        bench.back(&too_big(router, NODE, &open.data(0, b"")))
            && bench.out(&too_big(NODE, SERVER, &open.reply(0, b"")))
    );
    assert!(
        !bench.back(&too_big(router, NODE, &unknown.data(0, b"")))
            && !bench.out(&too_big(NODE, SERVER, &unknown.reply(0, b"")))
    );
    assert!(
        !bench.out(&too_big(NODE, router, &open.reply(0, b""))),
        "an error is no way to reach a third party"
    );

    bench.set_policy(Mode::Enforce, &["good.example:22", "good.example"]);
    let unnamed = bench.connect(tcp(3, 443));
    let error = too_big(NODE, SERVER, &open.reply(0, b""));
    assert!(
        !bench.out(&too_big(NODE, SERVER, &unnamed.reply(0, b""))),
        "nor to send before a hello"
    );
    assert!(!bench.out(&[error, vec![0; 1000]].concat()));
    assert_eq!(
        bench.records()[0].bytes_sent,
        28,
        "and what it carries is counted"
    );
}

#[test]
fn tcp_fragments_are_dropped_and_udps_follow_an_allowed_first() {
    let mut bench = Bench::new(&["good.example:22", "good.example:7 udp"]);
    let open = bench.connect(tcp(1, 22));
    assert!(
        !bench.out(&fragment(open.data(0, b"x"), 1, 0, true))
            && !bench.out(&fragment(open.data(0, b"x"), 1, 1, false))
    );

    let allowed = udp((NODE, 9), (SERVER, 7));
    let denied = udp((NODE, 9), (SERVER, 8));
    assert!(!bench.out(&fragment(allowed.clone(), 2, 2, false)));
    assert!(
        bench.out(&fragment(allowed.clone(), 2, 0, true))
            && bench.out(&fragment(allowed.clone(), 2, 2, false))
    );
    assert!(
        !bench.out(&fragment(denied.clone(), 3, 0, true))
            && !bench.out(&fragment(denied, 3, 2, false))
    );
    (0..2).for_each(|_| bench.wait(1));
    assert!(!bench.out(&fragment(allowed, 2, 2, false)));
}

#[test]
fn a_ping_passes_in_fragments_and_its_id_opens_no_way_for_another_protocol() {
    let mut bench = Bench::new(&["good.example icmp"]);
    let request = ping(NODE, SERVER);
    assert!(!bench.out(&fragment(request.clone(), 1, 3, false)));
    assert!(
        bench.out(&fragment(request.clone(), 1, 0, true))
            && bench.out(&fragment(request, 1, 3, false))
    );
    assert!(!bench.out(&fragment(udp((NODE, 9), (SERVER, 7)), 1, 3, false)));
    let mut reply = ping(SERVER, NODE);
    reply[20] = 0;
    assert!(
        bench.back(&fragment(reply.clone(), 2, 0, true))
            && bench.back(&fragment(reply, 2, 3, false))
    );
}

#[test]
fn at_its_limit_a_node_is_refused_until_a_flow_is_idle_and_others_are_not() {
    let mut bench = Bench::with_limits(
        &["good.example:22"],
        FlowLimits {
            per_node: 3,
            in_all: 5,
        },
    );
    let other = |number| Tcp {
        from: SocketAddrV4::new(OTHER_NODE, number),
        ..tcp(0, 22)
    };
    let flows = [1, 2, 3].map(|number| bench.connect(tcp(number, 22)));
    assert!(!bench.out(&tcp(4, 22).syn(b"")) && !bench.out(&tcp(5, 22).syn(b"")));
    assert_eq!(
        [1, 2, 3].map(|number| bench.out(&other(number).syn(b""))),
        [true, true, false],
        "the gateway's own limit"
    );
    assert_eq!(bench.denials(), ["too-many-flows"; 2]);

    bench.wait(30);
    assert!(bench.out(&flows[0].data(0, b"x")) && bench.out(&tcp(4, 22).syn(b"")));
    assert_eq!(
        flows.map(|tcp| bench.back(&tcp.reply(0, b""))),
        [true, false, true]
    );
}

#[test]
fn a_node_that_floods_denials_or_queries_is_cut_short_and_others_are_not() {
    let mut bench = Bench::new(&["good.example:7 udp"]);
    for port in 0..50_000 {
        bench.out(&udp((NODE, 9), (SERVER, 100 + port)));
    }
    assert!((1000..=5000).contains(&bench.injected.to_peers.len()));
    assert_eq!(
        (0..1000)
            .filter(|_| bench.out(&udp((NODE, 9), (RESOLVER, 53))))
            .count(),
        256
    );
    assert!(
        bench.out(&udp((OTHER_NODE, 9), (SERVER, 7)))
            && bench.out(&udp((OTHER_NODE, 9), (RESOLVER, 53)))
    );
    assert_eq!(
        bench
            .records()
            .iter()
            .filter(|record| record.verdict == "denied")
            .count(),
        1024 + 1
    );
    assert!(bench.out(&udp((NODE, 9), (SERVER, 7))) && bench.out(&udp((NODE, 9), (RESOLVER, 53))));
}

#[test]
fn a_flow_has_one_record_that_is_brought_up_to_date_and_like_denials_are_counted_together() {
    let mut bench = Bench::new(&["good.example"]);
    let tcp = bench.connect_tls(tcp(1, 443), "good.example");
    let sent = hello("good.example").len();
    let [opened] = &bench.records()[..] else {
        panic!("one record")
    };
    assert_eq!(
        (
            opened.host(),
            opened.address(),
            opened.port(),
            opened.rule()
        ),
        ("good.example", "192.0.2.1", 443, "{host: good.example}")
    );
    assert!(
        opened.open && opened.resolved && opened.protocol == "tls" && opened.verdict == "allowed"
    );

    assert!(bench.back(&tcp.reply(sent, b"12345")) && bench.records().is_empty());
    assert!(
        bench.out(&tcp.flagged(sent, FIN | ACK, b""))
            && bench.back(&segment(tcp.to, tcp.from, THEIRS + 6, 0, FIN | ACK, b""))
    );
    let [closed] = &bench.records()[..] else {
        panic!("one record")
    };
    assert_eq!(
        (
            &closed.id,
            closed.open,
            closed.bytes_sent,
            closed.bytes_received
        ),
        (&opened.id, false, sent as u64, 5)
    );
    bench.wait(60);
    assert!(bench.records().is_empty() && bench.held_flows() == 0);

    let mut denied = |times: u16| {
        (0..times).for_each(|number| assert!(!bench.out(&super::tcp(number, 25).syn(b""))));
        bench
            .records()
            .into_iter()
            .map(|record| (record.id, record.count))
            .collect::<Vec<_>>()
    };
    let first = denied(30);
    assert_eq!(
        (first[0].1, denied(12)),
        (30, vec![(first[0].0.clone(), 42)])
    );
}

#[test]
fn observe_lets_through_what_enforce_then_ends() {
    let mut bench = Bench::new(&[]);
    bench.set_policy(Mode::Observe, &[]);
    bench.grant("also.example");
    let tcp = bench.connect_tls(tcp(1, 443), "good.example");
    let [record] = &bench.records()[..] else {
        panic!("one record")
    };
    assert_eq!(
        (record.verdict.as_str(), record.observed, record.host()),
        ("denied", true, "good.example")
    );
    bench.set_policy(Mode::Enforce, &["also.example"]);
    assert!(!bench.back(&tcp.reply(0, b"x")));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn garbage_passes_only_to_what_is_allowed_and_leaves_nothing_behind(
        packets in vec((0..6usize, 0..130usize, vec((0..70usize, any::<u8>()), 0..4), any::<bool>()), 1..200),
    ) {
        let mut bench = Bench::new(&["good.example", "good.example:7 udp"]);
        let tcp = tcp(1, 443);
        let hello = hello("good.example");
        let sound = [tcp.syn(b""), tcp.syn_ack(), tcp.data(0, &hello), tcp.reply(9, b"x"), udp((NODE, 9), (SERVER, 7)), too_big(NODE, SERVER, &tcp.syn_ack())];
        for (which, len, damage, is_cut) in packets {
            let mut packet = sound[which].clone();
            for (at, byte) in damage {
                if let Some(slot) = packet.get_mut(at) {
                    *slot = byte;
                }
            }
            packet.truncate(if is_cut { len } else { usize::MAX });
            prop_assert!(!bench.out(&packet) || packet[16..20] == SERVER.octets());
            bench.back(&packet);
        }
        bench.wait(5 * 3600);
        prop_assert_eq!(bench.held_flows(), 0);
    }
}

#[test]
fn an_urgent_syn_is_dropped_and_opens_no_way_in() {
    let mut bench = Bench::new(&["good.example:22"]);
    let ssh = tcp(1, 22);
    assert!(!bench.out(&ssh.flagged(0, SYN | URG, b"")) && !bench.back(&ssh.reply(0, b"")));
    assert_eq!(bench.held_flows(), 0);
}
