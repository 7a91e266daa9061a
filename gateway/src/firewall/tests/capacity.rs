//! Which flows make room at a limit, and that the kernel is told of each flow that ends.

use super::*;

const THIRD_NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 4);

fn ssh(node: Ipv4Addr, number: u16) -> Tcp {
    Tcp {
        from: SocketAddrV4::new(node, 1024 + number),
        ..tcp(0, 22)
    }
}

/// A firewall with three nodes, whose share of the 160 flows is 53 each.
fn crowded() -> Bench {
    let mut bench = Bench::with_limits(
        &["good.example:22"],
        FlowLimits {
            per_node: 80,
            in_all: 160,
        },
    );
    let member = Member::new("third", "node", "c", THIRD_NODE);
    bench.change(Change::Join(
        member.into(),
        bench.cluster(Mode::Enforce, &["good.example:22"]),
    ));
    bench
}

/// How many of these connections the node may open, with a tick after each.
fn opened(bench: &mut Bench, node: Ipv4Addr, numbers: std::ops::Range<u16>) -> usize {
    let mut open = |tcp: Tcp| {
        let passes = bench.out(&tcp.syn(b"")) && bench.back(&tcp.syn_ack());
        bench.wait(0);
        passes
    };
    numbers.filter(|number| open(ssh(node, *number))).count()
}

#[test]
fn a_quiet_long_connection_does_not_keep_closed_flows_from_making_room() {
    let mut bench = Bench::with_limits(
        &["good.example:22"],
        FlowLimits {
            per_node: 500,
            in_all: 10_000,
        },
    );
    let quiet = bench.connect(ssh(NODE, 0));
    for number in 1..=2500 {
        let short = bench.connect(ssh(NODE, number));
        bench.close(short);
        bench.wait((number % 100 == 0).into());
    }
    assert!(bench.back(&quiet.reply(0, b"still here")) && bench.firewall.open_flows() == 1);
}

#[test]
fn a_connection_whose_last_bytes_are_not_acknowledged_is_not_ended_to_make_room() {
    let mut bench = Bench::with_limits(
        &["good.example:22"],
        FlowLimits {
            per_node: 1,
            in_all: 100,
        },
    );
    let tcp = bench.connect(ssh(NODE, 0));
    let last = segment(
        tcp.to,
        tcp.from,
        THEIRS + 1,
        tcp.seq(1),
        FIN | ACK,
        b"lost on the way",
    );
    assert!(bench.out(&tcp.flagged(0, FIN | ACK, b"")) && bench.back(&last));
    assert!(!bench.out(&ssh(NODE, 1).syn(b"")) && bench.back(&last));
}

#[test]
fn other_nodes_closed_flows_make_room_and_no_open_one_goes() {
    let mut bench = crowded();
    for (node, number) in [NODE, OTHER_NODE]
        .into_iter()
        .flat_map(|node| (0..70).map(move |number| (node, number)))
    {
        let tcp = bench.connect(ssh(node, number));
        if number >= 10 {
            bench.close(tcp);
        }
    }
    assert_eq!(opened(&mut bench, THIRD_NODE, 0..80), 80);
    assert_eq!(bench.firewall.open_flows(), 100);
}

#[test]
fn other_nodes_idle_flows_make_room_and_their_records_say_so() {
    let mut bench = crowded();
    assert_eq!(
        [NODE, OTHER_NODE].map(|node| opened(&mut bench, node, 0..70)),
        [70; 2]
    );
    bench.wait(29);
    assert!(bench.out(&ssh(NODE, 0).data(0, b"in use")));
    bench.wait(1);
    assert_eq!(opened(&mut bench, THIRD_NODE, 0..50), 50);
    assert!(bench.back(&ssh(NODE, 0).reply(6, b"")));
    let ended: Vec<_> = bench
        .records()
        .into_iter()
        .filter(|record| !record.open)
        .collect();
    assert!(
        ended.len() >= 30
            && ended
                .iter()
                .all(|it| it.ended_by() == "limit" && it.node_id != "third")
    );
}

#[test]
fn nodes_that_fill_the_gateway_with_busy_flows_harm_only_themselves() {
    let mut bench = crowded();
    assert_eq!(opened(&mut bench, THIRD_NODE, 0..1), 1);
    bench.wait(100);
    assert_eq!(
        [NODE, OTHER_NODE].map(|node| opened(&mut bench, node, 0..80)),
        [80, 59]
    );
    assert!(
        bench.back(&ssh(THIRD_NODE, 0).reply(0, b"")),
        "its idle connection is kept"
    );
    assert_eq!(opened(&mut bench, THIRD_NODE, 1..53), 52);
    assert!((0..53).all(|number| bench.back(&ssh(THIRD_NODE, number).reply(0, b""))));
}

#[test]
fn closed_flows_never_hold_more_than_a_quarter_of_the_ports_to_a_server() {
    let mut bench = Bench::with_limits(
        &["good.example:22"],
        FlowLimits {
            per_node: 65_536,
            in_all: 196_608,
        },
    );
    for number in 0..20_000 {
        let short = bench.connect(ssh(NODE, number));
        bench.close(short);
    }
    bench.wait(0);
    assert_eq!(
        (
            bench.held_flows(),
            bench.firewall.take_ended(usize::MAX).len()
        ),
        (16_384, 20_000 - 16_384)
    );
}

#[test]
fn each_flow_that_ends_is_named_for_the_kernel_once_unless_its_ports_are_in_use_again() {
    let mut bench = Bench::new(&["good.example:22", "good.example:7 udp", "good.example icmp"]);
    let [closed, reused] = [0, 1].map(|number| bench.connect(ssh(NODE, number)));
    [closed, reused]
        .into_iter()
        .for_each(|tcp| bench.close(tcp));
    assert!(bench.out(&udp((NODE, 9), (SERVER, 7))) && bench.out(&ping(NODE, SERVER)));
    bench.connect(Tcp {
        first_seq: 7,
        ..reused
    });
    let at = SocketAddrV4::new;
    for (seconds, ended) in [
        (30, vec![]),
        (1, vec![Entry::Echo(at(NODE, 7), at(SERVER, 0))]),
        (30, vec![Entry::Tcp(closed.from, closed.to)]),
        (60, vec![Entry::Udp(at(NODE, 9), at(SERVER, 7))]),
    ] {
        bench.wait(seconds);
        assert_eq!(bench.firewall.take_ended(9), ended);
    }
}
