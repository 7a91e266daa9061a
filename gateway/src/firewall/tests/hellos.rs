//! Ways to show the gateway one hello and the server another.

use super::*;

/// The two names are as long as each other, so one hello can take the other's place byte for byte.
fn good_and_evil() -> (Vec<u8>, Vec<u8>) {
    (hello("good.example"), hello("evil.example"))
}

#[test]
fn a_hello_in_pieces_passes_as_it_comes_and_only_the_last_piece_waits_for_the_verdict() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    for (number, hello, allowed) in [(1, good, true), (2, evil, false)] {
        let tcp = bench.connect(tcp(number, 443));
        let passed: Vec<bool> = (0..hello.len())
            .map(|at| bench.out(&tcp.data(at, &hello[at..=at])))
            .collect();
        assert_eq!(
            passed,
            [vec![true; hello.len() - 1], vec![allowed]].concat()
        );
    }
    let [to_node, to_server] = bench.resets();
    assert_eq!(to_node, [(40_002, THEIRS + 1)]);
    assert!(to_server.contains(&(40_002, tcp(2, 443).seq(hello("evil.example").len() - 1))));
    assert_eq!(bench.denials(), ["no-rule"]);
}

/// Sets the marks of a long packet: the reserved flag, and the size of its segments as the urgent pointer.
fn as_long_packet(mut packet: Vec<u8>) -> Vec<u8> {
    packet[6] |= 0x80;
    packet[38..40].copy_from_slice(&512_u16.to_be_bytes());
    packet
}

#[test]
fn a_long_packet_is_judged_by_its_bytes_and_cannot_replace_a_hello() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    let long = |tcp: Tcp, hello: &[u8]| as_long_packet(tcp.data(0, &[hello, &[0; 4000]].concat()));

    let denied = bench.connect(tcp(1, 443));
    assert!(!bench.out(&long(denied, &evil)));
    assert_eq!(bench.denials(), ["no-rule"]);

    let allowed = bench.connect(tcp(2, 443));
    assert!(bench.out(&long(allowed, &good)));
    assert!(!bench.out(&long(allowed, &evil)));
}

#[test]
fn no_name_no_tls_and_no_hello_in_ten_seconds_are_denials() {
    let mut bench = Bench::new(&["good.example"]);
    for (number, first_bytes, code) in [
        (1, hello("192.0.2.1"), "no-server-name"),
        (2, b"GET /".to_vec(), "not-tls"),
    ] {
        let tcp = bench.connect(tcp(number, 443));
        assert!(
            !bench.out(&tcp.data(0, &first_bytes))
                && !bench.out(&tcp.data(0, &hello("good.example")))
        );
        assert_eq!(bench.denials(), [code]);
    }
    let slow = bench.connect(tcp(3, 443));
    bench.wait(9);
    assert!(bench.out(&slow.data(0, &[22])) && bench.denials().is_empty());
    assert_eq!(bench.denials(), ["hello-too-slow"]);
    assert!(!bench.out(&slow.data(1, &[3])));
}

#[test]
fn a_segment_out_of_order_is_dropped_until_its_turn() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    let tcp = bench.connect(tcp(1, 443));
    assert!(!bench.out(&tcp.data(10, &evil[10..])));
    assert!(bench.out(&tcp.data(0, &good[..10])) && bench.out(&tcp.data(10, &good[10..])));
}

#[test]
fn bytes_that_are_sent_again_must_be_the_same_until_the_server_has_the_hello() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    let tcp = bench.connect(tcp(1, 443));
    let end = good.len();
    assert!(bench.out(&tcp.data(0, &good[..end - 1])));
    assert!(!bench.out(&tcp.data(0, &evil)) && bench.out(&tcp.data(5, &good[5..])));

    // The decoy may never have arrived: its checksum or its TTL may have seen to that.
    let from_before_the_start = segment(
        tcp.from,
        tcp.to,
        tcp.first_seq,
        THEIRS + 1,
        ACK,
        &[&[0], &evil[..]].concat(),
    );
    assert!(!bench.out(&tcp.data(0, &evil)) && !bench.out(&from_before_the_start));
    assert!(bench.back(&tcp.reply(20, b"")) && !bench.out(&tcp.data(20, &evil[20..])));
    assert!(bench.out(&tcp.data(0, &good)) && bench.out(&tcp.data(end + 100, b"early data")));

    assert!(
        bench.back(&tcp.reply(end, b"")) && bench.out(&tcp.data(0, &evil)),
        "by now the server ignores it"
    );
}

#[test]
fn data_on_the_syn_counts() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    assert!(!bench.out(&tcp(1, 443).syn(&evil)));
    assert_eq!(bench.denials(), ["no-rule"]);

    // The SYN goes on without it, and what is sent in its place must be the same.
    let tcp = tcp(2, 443);
    bench.resets();
    assert!(!bench.out(&tcp.syn(&good)) && !bench.out(&tcp.syn(&evil)));
    let [bare] = &bench.injected.to_host[..] else {
        panic!("one SYN")
    };
    assert_eq!(
        (bare.len(), &bare[12..28], bare[33]),
        (40, &tcp.syn(b"")[12..28], SYN)
    );
    assert!(
        bench.back(&tcp.syn_ack())
            && !bench.out(&tcp.data(0, &evil))
            && bench.out(&tcp.data(0, &good))
    );
}

#[test]
fn an_urgent_byte_cannot_hide_in_a_hello() {
    let mut bench = Bench::new(&["good.example"]);
    let tcp = bench.connect(tcp(1, 443));
    assert!(!bench.out(&tcp.flagged(0, ACK | URG, &hello("good.example"))));
    assert!(
        !bench.out(&tcp.flagged(0, ACK | URG, b"")),
        "the pointer may point ahead, at bytes still to come"
    );
}

#[test]
fn a_second_syn_on_the_same_ports_lends_no_verdict_to_the_first_connection() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    let real = bench.connect(tcp(1, 443));
    let decoy = Tcp {
        first_seq: real.first_seq.wrapping_sub(100_000),
        ..real
    };
    // The server keeps its connection, and answers the new SYN with a plain acknowledgement.
    bench.out(&decoy.syn(&good));
    assert!(bench.back(&real.reply(0, b"")) && !bench.out(&real.data(0, &evil)));
}

#[test]
fn the_answer_to_one_syn_does_not_pass_for_the_answer_to_a_decoy_that_ends_where_it_begins() {
    let mut bench = Bench::new(&["good.example"]);
    let (good, evil) = good_and_evil();
    let real = tcp(1, 443);
    let decoy = Tcp {
        first_seq: real.first_seq.wrapping_sub(good.len() as u32),
        ..real
    };
    assert!(bench.out(&real.syn(b"")));
    bench.out(&decoy.syn(&good));
    assert!(bench.back(&real.syn_ack()) && !bench.out(&real.data(0, &evil)));
}

#[test]
fn a_faked_reset_neither_stops_the_clock_nor_leaves_the_server_holding_on() {
    let mut bench = Bench::new(&["good.example"]);
    let tcp = bench.connect(tcp(1, 443));
    assert!(bench.out(&tcp.flagged(999_999, RST, b"")));
    bench.wait(6);
    assert!(bench.out(&tcp.data(0, &[22])));
    bench.wait(6);
    assert!(bench.resets()[1].contains(&(40_001, tcp.seq(0))) && !bench.out(&tcp.data(1, &[3])));
}

#[test]
fn a_verdict_is_not_inherited_by_the_next_connection_on_the_same_ports_and_numbers() {
    let mut bench = Bench::new(&["good.example"]);
    let (_, evil) = good_and_evil();
    let tcp = bench.connect_tls(tcp(1, 443), "good.example");
    assert!(!bench.out(&tcp.syn(b"")));
    assert!(bench.out(&tcp.flagged(evil.len(), RST, b"")));
    bench.connect(tcp);
    assert!(!bench.out(&tcp.data(0, &evil)));
}

#[test]
fn unfinished_hellos_take_a_bounded_amount_of_memory_from_their_own_node_alone() {
    let mut bench = Bench::new(&["good.example"]);
    let almost = [&[22, 3, 1, 0x40, 0, 1, 0, 0x3f, 0xfc][..], &[0; 16_000]].concat();
    let held = (0..400).filter(|number| {
        let tcp = bench.connect(tcp(*number, 443));
        bench.out(&tcp.data(0, &almost))
    });
    assert_eq!(held.count(), (4 << 20) / almost.len());
    assert_eq!(bench.denials(), ["too-many-hellos"]);
    bench.connect_tls(
        Tcp {
            from: SocketAddrV4::new(OTHER_NODE, 40_000),
            ..tcp(0, 443)
        },
        "good.example",
    );

    bench.wait(10);
    let again = bench.connect(tcp(500, 443));
    assert!(bench.out(&again.data(0, &almost)));
}
