//! Handshakes under load.

use super::super::handshake_gate::{HANDSHAKES_WITHOUT_COOKIE, MAX_HANDSHAKES_PER_ADDRESS};
use super::*;

pub const COOKIE_REPLY: u8 = 3;

pub fn flood(gateway: &mut End) {
    let noise = End::calling(200, gateway).out.datagrams.remove(0).1;
    for _ in 0..=HANDSHAKES_WITHOUT_COOKIE {
        gateway.receive(([10, 9, 9, 9], 1).into(), &noise);
    }
    assert_eq!(
        gateway.out.datagrams.drain(..).next_back().unwrap().1[0],
        COOKIE_REPLY
    );
}

#[test]
fn under_load_a_caller_gets_in_by_a_cookie() {
    let mut gateway = End::new(1);
    flood(&mut gateway);
    let mut node = End::calling(2, &mut gateway);
    node.pass_to(&mut gateway);
    assert_eq!(gateway.out.datagrams[0].1[0], COOKIE_REPLY);
    gateway.pass_to(&mut node);
    node.engine
        .tick(Instant::now() + Duration::from_secs(1), &mut node.out);
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn under_load_one_address_gets_a_bounded_share() {
    let mut gateway = End::new(1);
    flood(&mut gateway);
    let mut node = End::joined(2, &mut gateway);
    for _ in 0..3 * MAX_HANDSHAKES_PER_ADDRESS {
        node.engine
            .peers
            .with_key(gateway.key.public())
            .unwrap()
            .initiate_handshake(&mut node.out);
    }
    node.pass_to(&mut gateway);
    assert_eq!(
        gateway.out.datagrams.len(),
        MAX_HANDSHAKES_PER_ADDRESS as usize
    );
}
