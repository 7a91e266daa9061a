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
