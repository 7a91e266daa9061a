//! A gateway that has restarted and its nodes, on a clock that the test moves.

use super::handshakes::{COOKIE_REPLY, flood};
use super::*;

const STEP: Duration = Duration::from_millis(250);
const INITIATION: u8 = 1;

/// A gateway that has just restarted, and nodes that still hold sessions with the process before it.
fn restarted(count: u8) -> (End, Vec<End>) {
    let mut before = End::new(1);
    let nodes: Vec<_> = (2..2 + count)
        .map(|number| End::joined(number, &mut before))
        .collect();
    let mut gateway = End::with_key(1, before.key.clone());
    nodes.iter().for_each(|node| {
        gateway
            .engine
            .set_peer(node.key.public(), Peer::Node(node.address))
    });
    before
        .engine
        .last_endpoints()
        .for_each(|node| gateway.engine.reconnect(node));
    (gateway, nodes)
}

/// Returns how many nodes the gateway sent a handshake to.
fn call_all(gateway: &mut End, now: Instant) -> usize {
    std::iter::from_fn(|| {
        gateway
            .engine
            .reconnect_next(now, &mut gateway.out)
            .then_some(())
    })
    .count()
}

#[test]
fn idle_nodes_are_back_after_one_call_each_with_no_cookie_even_in_a_flood_and_stay_asleep() {
    let (mut gateway, mut nodes) = restarted(20);
    let now = Instant::now();
    flood(&mut gateway);
    assert_eq!(call_all(&mut gateway, now), 20);
    nodes
        .iter_mut()
        .for_each(|node| exchange(&mut gateway, node));
    assert_eq!(
        gateway
            .engine
            .peers()
            .filter(|peer| peer.since_handshake.is_some())
            .count(),
        20
    );
    assert_eq!(call_all(&mut gateway, now + Duration::from_secs(60)), 0);
    assert!(
        gateway.engine.awake.is_empty()
            && !gateway
                .engine
                .has_reconnect_due(now + Duration::from_secs(600))
    );

    let down = [packet(SERVER, nodes[0].address, 10)];
    gateway.transmit(&down);
    gateway.pass_to(&mut nodes[0]);
    assert_eq!(std::mem::take(&mut nodes[0].out.packets), down);
    nodes
        .iter_mut()
        .for_each(|node| assert_connected(node, &mut gateway));
}

#[test]
fn a_lost_call_is_repeated_and_a_node_that_is_gone_is_given_up_but_not_forgotten() {
    let (mut gateway, mut nodes) = restarted(2);
    let mut now = Instant::now();
    let mut calls = Vec::new();
    for step in 0..400 {
        calls.push(call_all(&mut gateway, now));
        if step > 0 {
            exchange(&mut gateway, &mut nodes[0]);
        }
        gateway.out.datagrams.clear();
        now += STEP;
    }
    assert_eq!(
        (&calls[..9], calls.iter().sum()),
        (
            &[2, 0, 0, 0, 0, 0, 0, 0, 2][..],
            2 + usize::from(reconnect::TRIES)
        )
    );
    assert_connected(&mut nodes[0], &mut gateway);
    assert_eq!(gateway.engine.last_endpoints().count(), 2);
}

#[test]
fn a_node_that_has_called_from_elsewhere_or_was_removed_is_not_called() {
    let (mut gateway, mut nodes) = restarted(2);
    let stale = gateway
        .engine
        .last_endpoints()
        .find(|it| it.node == nodes[0].address)
        .unwrap();
    gateway.engine.remove_peer(nodes[1].key.public());
    nodes[0].endpoint = ([10, 9, 9, 9], 1).into();
    let End { engine, out, .. } = &mut nodes[0];
    engine
        .peers
        .with_key(gateway.key.public())
        .unwrap()
        .initiate_handshake(out);
    exchange(&mut nodes[0], &mut gateway);
    gateway.engine.reconnect(stale);
    assert_eq!(call_all(&mut gateway, Instant::now()), 0);
    assert_eq!(
        gateway
            .engine
            .last_endpoints()
            .map(|it| it.remote)
            .collect::<Vec<_>>(),
        [nodes[0].endpoint]
    );
}

#[test]
fn calls_that_cross_leave_a_working_session_however_often_the_node_had_called_in_vain() {
    // boringtun keeps eight sessions, each in the place that its number gives.
    for (in_vain, is_node_first) in (0..9).flat_map(|count| [(count, true), (count, false)]) {
        let (mut gateway, mut nodes) = restarted(1);
        let node = &mut nodes[0];
        for _ in 0..=in_vain {
            node.out.datagrams.clear();
            node.engine
                .peers
                .with_key(gateway.key.public())
                .unwrap()
                .initiate_handshake(&mut node.out);
        }
        call_all(&mut gateway, Instant::now());
        if is_node_first {
            exchange(node, &mut gateway)
        } else {
            exchange(&mut gateway, node)
        }
        assert_connected(node, &mut gateway);
    }
}

#[test]
fn in_a_flood_a_second_response_within_a_second_must_show_a_cookie() {
    let (mut gateway, mut nodes) = restarted(1);
    flood(&mut gateway);
    call_all(&mut gateway, Instant::now());
    gateway.pass_to(&mut nodes[0]);
    let path = Path {
        remote: nodes[0].endpoint,
        local: None,
    };
    let now = Instant::now();
    (0..2).for_each(|_| {
        gateway
            .engine
            .receive(path, &nodes[0].out.datagrams[0].1, now, &mut gateway.out)
    });
    assert_eq!(
        gateway
            .out
            .datagrams
            .iter()
            .map(|(_, datagram)| datagram[0])
            .collect::<Vec<_>>(),
        [4, COOKIE_REPLY]
    );
}

#[test]
fn nodes_that_lose_a_gateway_in_the_same_instant_fall_out_of_step() {
    let (_, mut nodes) = restarted(200);
    let mut now = Instant::now();
    nodes
        .iter_mut()
        .for_each(|node| node.transmit(&[packet(node.address, SERVER, 10)]));
    let has_called = |node: &mut End, now| {
        node.engine.tick(now, &mut node.out);
        node.out
            .datagrams
            .drain(..)
            .any(|(_, datagram)| datagram[0] == INITIATION)
    };
    let mut callers = Vec::new();
    for _ in 0..60 {
        now += STEP;
        callers.push(
            nodes
                .iter_mut()
                .map(|node| usize::from(has_called(node, now)))
                .sum::<usize>(),
        );
    }
    let late = &callers[24..];
    assert!(late.iter().all(|count| *count < 100), "{callers:?}");
    assert!(
        late.windows(16)
            .all(|four_seconds| four_seconds.iter().sum::<usize>() >= 200),
        "{callers:?}"
    );
}
