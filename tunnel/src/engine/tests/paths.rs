//! Finding a path's MTU.

use super::*;

/// Lets five seconds pass, and returns what the node and the gateway then take the MTU to be.
fn mtus_after_a_while(node: &mut End, gateway: &mut End, clock: &mut Instant) -> [u16; 2] {
    for _ in 0..20 {
        *clock += Duration::from_millis(250);
        node.engine.tick(*clock, &mut node.out);
        exchange(node, gateway);
    }
    assert!(
        node.out.packets.is_empty() && gateway.out.packets.is_empty(),
        "a probe reached a device"
    );
    [node, gateway].map(|end| end.engine.peers().next().unwrap().mtu)
}

#[test]
fn both_ends_follow_a_path_that_narrows_in_either_direction_and_widens_again() {
    let mut gateway = End::new(1);
    let mut clock = Instant::now();
    let mut node = End::joined(2, &mut gateway);
    // What 1,280 and 1,400 bytes leave for UDP's payload.
    for (up, down, mtu) in [
        (Some(1252), None, 1220),
        (None, Some(1372), 1340),
        (None, None, 1420),
    ] {
        node.out.widest = up;
        gateway.out.widest = down;
        assert_connected(&mut node, &mut gateway);
        assert_eq!(
            mtus_after_a_while(&mut node, &mut gateway, &mut clock),
            [mtu; 2]
        );
    }
}

#[test]
fn a_gateway_that_echoes_nothing_leaves_the_mtu_alone() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    gateway.out.widest = Some(0);
    assert_eq!(
        mtus_after_a_while(&mut node, &mut gateway, &mut Instant::now()),
        [1420; 2]
    );
}

#[test]
fn an_idle_node_probes_once_and_does_not_wake_its_peer() {
    let mut gateway = End::new(1);
    let mut clock = Instant::now();
    let mut node = End::joined(2, &mut gateway);
    node.out.sends = 0;
    node.out.widest = Some(1472);
    (0..3).for_each(|_| _ = mtus_after_a_while(&mut node, &mut gateway, &mut clock));
    assert_eq!((node.out.sends, gateway.engine.awake.len()), (1, 0));
}

#[test]
fn a_node_cannot_have_its_segments_cut_to_nothing_or_have_echoes_without_end() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    node.transmit(&vec![Probe::Ask { len: 100, mtu: 0 }.encode(); 1000]);
    let path = Path {
        remote: node.endpoint,
        local: None,
    };
    let now = Instant::now();
    node.out.datagrams.iter().for_each(|(_, datagram)| {
        gateway
            .engine
            .receive(path, datagram, now, &mut gateway.out)
    });
    assert_eq!(gateway.out.datagrams.len(), probe::MAX_ECHOES_PER_SECOND);
    assert_eq!(gateway.engine.peers().next().unwrap().mtu, 516);
}

/// An upload for one tick, over a path that drops a datagram longer than `widest`. Returns the longest that was sent.
fn upload(node: &mut End, gateway: &mut End, clock: &mut Instant, widest: usize) -> usize {
    *clock += Duration::from_millis(250);
    node.engine.tick(*clock, &mut node.out);
    burst(node, gateway, *clock, widest)
}

/// Half a megabyte of that, with no tick.
fn burst(node: &mut End, gateway: &mut End, now: Instant, widest: usize) -> usize {
    let cross = |from: &mut End, to: &mut End| {
        let path = Path {
            remote: from.endpoint,
            local: None,
        };
        for (_, datagram) in from
            .out
            .datagrams
            .drain(..)
            .filter(|(_, it)| it.len() <= widest)
        {
            to.engine.receive(path, &datagram, now, &mut to.out);
        }
        to.engine.flush(now, &mut to.out);
    };
    for _ in 0..2 {
        cross(node, gateway);
        cross(gateway, node);
    }
    for _ in 0..8 {
        node.engine
            .transmit(&mut offload::tests::full_frame(47), now, &mut node.out);
    }
    node.engine.flush(now, &mut node.out);
    let is_a_probe = |len: &usize| {
        long_path::LENGTHS
            .iter()
            .any(|it| usize::from(*it) + 32 == *len)
    };
    let longest = node
        .out
        .datagrams
        .iter()
        .map(|(_, it)| it.len())
        .filter(|len| !is_a_probe(len))
        .max()
        .unwrap();
    cross(node, gateway);
    longest
}

#[test]
fn long_packets_fit_each_clouds_path_and_end_within_a_second_when_it_narrows() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    let mut clock = Instant::now();
    for (path, segments, long_mtu) in [
        (9001, 6, Some(8921)),
        (3900, 2, Some(3820)),
        (1500, 1, None),
        (8896, 6, Some(8816)),
    ] {
        let sent =
            Vec::from_iter((0..20).map(|_| upload(&mut node, &mut gateway, &mut clock, path - 28)));
        assert_eq!(sent[19], 32 + 52 + segments * 1368, "{path}");
        assert!(
            sent[3..].iter().all(|len| *len <= path - 28),
            "{path}: {sent:?}"
        );
        assert_eq!(node.engine.peers().next().unwrap().long_mtu, long_mtu);
    }
    assert_eq!(gateway.engine.peers().next().unwrap().long_mtu, Some(8816));

    let sent = [(); 4].map(|()| upload(&mut node, &mut gateway, &mut clock, 1252));
    assert!(sent[0] > 8000 && sent[3] <= 1252, "{sent:?}");
}

#[test]
fn a_transfer_after_a_pause_has_long_packets_before_the_next_tick() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    let mut clock = Instant::now();
    mtus_after_a_while(&mut node, &mut gateway, &mut clock);
    let sent = [(); 2].map(|()| burst(&mut node, &mut gateway, clock, 9000));
    assert_eq!(sent, [1452, 32 + 52 + 6 * 1368]);
}

#[test]
fn an_end_whose_device_cannot_cut_long_packets_is_sent_none() {
    for is_the_node in [true, false] {
        let mut gateway = End::new(1);
        let mut node = End::joined(2, &mut gateway);
        (node.engine.takes_long, gateway.engine.takes_long) = (!is_the_node, is_the_node);
        let mut clock = Instant::now();
        assert!((0..8).all(|_| upload(&mut node, &mut gateway, &mut clock, 9000) == 1452));
        assert_eq!(gateway.engine.peers().next().unwrap().long_mtu, None);
    }
}
