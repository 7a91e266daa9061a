//! Engines that talk to each other in memory.

use std::net::Ipv4Addr;
use std::time::Duration;

use etherparse::PacketBuilder;

use super::doorman::{HANDSHAKES_FOR_AN_ADDRESS, HANDSHAKES_WITHOUT_COOKIE};
use super::*;

const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const COOKIE_REPLY: u8 = 3;

#[derive(Default)]
struct Output {
    sends: usize,
    datagrams: Vec<(SocketAddr, Vec<u8>)>,
    packets: Vec<Vec<u8>>,
}

impl Wire for Output {
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize) {
        self.sends += 1;
        self.datagrams.extend(datagrams.chunks(stride).map(|datagram| (path.remote, datagram.to_vec())));
    }

    fn deliver(&mut self, frame: &[IoSlice<'_>]) {
        self.packets.push(frame[1..].iter().flat_map(|slice| slice.iter().copied()).collect());
    }
}

struct End {
    engine: Engine<Unfiltered>,
    key: PrivateKey,
    endpoint: SocketAddr,
    address: Ipv4Addr,
    out: Output,
}

impl End {
    fn new(number: u8) -> Self {
        let key = PrivateKey::generate();
        Self {
            engine: Engine::new(key.clone(), Unfiltered, true),
            key,
            endpoint: ([10, 0, 0, number], 51820).into(),
            address: Ipv4Addr::new(198, 18, 0, number),
            out: Output::default(),
        }
    }

    /// A node of `gateway` that has made its first call, which is not delivered yet.
    fn calling(number: u8, gateway: &mut End) -> Self {
        let mut node = Self::new(number);
        gateway.engine.set_peer(node.key.public(), Peer::Node(node.address));
        node.engine.set_peer(gateway.key.public(), Peer::Gateway(gateway.endpoint));
        node.engine.tick(Instant::now(), &mut node.out);
        node
    }

    fn joined(number: u8, gateway: &mut End) -> Self {
        let mut node = Self::calling(number, gateway);
        exchange(&mut node, gateway);
        node
    }

    fn transmit(&mut self, packets: &[Vec<u8>]) {
        for packet in packets {
            let mut frame = [&[0; offload::HEADER_LEN][..], packet].concat();
            self.engine.transmit(&mut frame, Instant::now(), &mut self.out);
        }
        self.engine.flush(&mut self.out);
    }

    fn receive(&mut self, remote: SocketAddr, datagram: &[u8]) {
        self.engine.receive(Path { remote, local: None }, datagram, Instant::now(), &mut self.out);
        self.engine.flush(&mut self.out);
    }

    fn pass_to(&mut self, other: &mut End) -> usize {
        let theirs: Vec<_> = self.out.datagrams.extract_if(.., |(to, _)| *to == other.endpoint).collect();
        theirs.iter().for_each(|(_, datagram)| other.receive(self.endpoint, datagram));
        theirs.len()
    }
}

fn exchange(a: &mut End, b: &mut End) {
    while a.pass_to(b) + b.pass_to(a) > 0 {}
}

fn packet(from: Ipv4Addr, to: Ipv4Addr, len: usize) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.octets(), to.octets(), 64).udp(1, 2).write(&mut packet, &vec![7; len]).unwrap();
    packet
}

fn assert_connected(node: &mut End, gateway: &mut End) {
    let (up, down) = ([packet(node.address, SERVER, 100)], [packet(SERVER, node.address, 200)]);
    node.transmit(&up);
    exchange(node, gateway);
    gateway.transmit(&down);
    exchange(node, gateway);
    assert_eq!(std::mem::take(&mut gateway.out.packets), up);
    assert_eq!(std::mem::take(&mut node.out.packets), down);
}

#[test]
fn peers_come_and_go_while_the_others_keep_their_sessions() {
    let mut gateway = End::new(1);
    let mut nodes: Vec<_> = (2..40).map(|number| End::joined(number, &mut gateway)).collect();
    let mut removed = nodes.remove(0);
    gateway.engine.remove_peer(removed.key.public());
    gateway.engine.set_peer(nodes[0].key.public(), Peer::Node(nodes[0].address));

    removed.transmit(&[packet(removed.address, SERVER, 10)]);
    gateway.transmit(&[packet(SERVER, removed.address, 10)]);
    exchange(&mut removed, &mut gateway);
    assert!(gateway.out.packets.is_empty() && removed.out.packets.is_empty());
    nodes.iter_mut().for_each(|node| assert_connected(node, &mut gateway));
}

#[test]
fn a_node_cannot_send_from_another_address() {
    let mut gateway = End::new(1);
    let (mut node, other) = (End::joined(2, &mut gateway), End::joined(3, &mut gateway));
    node.transmit(&[packet(other.address, SERVER, 10), packet(SERVER, SERVER, 10)]);
    assert_eq!(node.pass_to(&mut gateway), 2);
    assert!(gateway.out.packets.is_empty());
}

#[test]
fn a_new_key_for_an_address_displaces_the_old() {
    let mut gateway = End::new(1);
    let mut old = End::joined(2, &mut gateway);
    let mut new = End::joined(2, &mut gateway);
    old.transmit(&[packet(old.address, SERVER, 10)]);
    old.pass_to(&mut gateway);
    assert!(gateway.out.packets.is_empty());
    assert_connected(&mut new, &mut gateway);
}

#[test]
fn an_unknown_key_gets_no_answer_and_is_let_in_soon_after_it_is_added() {
    let mut gateway = End::new(1);
    let mut node = End::calling(2, &mut gateway);
    gateway.engine.remove_peer(node.key.public());
    node.pass_to(&mut gateway);
    assert!(gateway.out.datagrams.is_empty());

    gateway.engine.set_peer(node.key.public(), Peer::Node(node.address));
    node.engine.tick(Instant::now() + Duration::from_millis(250), &mut node.out);
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn datagrams_of_one_size_leave_in_one_call() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    let packets = [1000, 1000, 1000, 10, 1000, 1200].map(|len| packet(node.address, SERVER, len));
    node.out.sends = 0;
    node.transmit(&packets);
    assert_eq!(node.out.sends, 3);
    node.pass_to(&mut gateway);
    assert_eq!(gateway.out.packets, packets);
}

#[test]
fn packets_in_flight_survive_a_rekey() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    let (_, old) = node.out.datagrams.remove(0);

    node.engine.peers.with_key(gateway.key.public()).unwrap().call(&mut [0; 256], &mut node.out);
    exchange(&mut node, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    assert_ne!(node.out.datagrams[0].1[4..8], old[4..8], "a new session has a new index");
    node.pass_to(&mut gateway);
    gateway.receive(node.endpoint, &old);
    assert_eq!(gateway.out.packets.len(), 2);
}

#[test]
fn only_fresh_data_moves_a_node() {
    let elsewhere: SocketAddr = ([10, 9, 9, 9], 1).into();
    let mut gateway = End::new(1);
    let mut node = End::calling(2, &mut gateway);
    let initiation = node.out.datagrams[0].1.clone();
    gateway.receive(elsewhere, &initiation);
    gateway.out.datagrams.clear();
    gateway.transmit(&[packet(SERVER, node.address, 10)]);
    assert!(gateway.out.datagrams.is_empty(), "a handshake alone gives the node no endpoint");

    node.engine.tick(Instant::now() + Duration::from_secs(1), &mut node.out);
    exchange(&mut node, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    let data = node.out.datagrams[0].1.clone();
    node.pass_to(&mut gateway);
    gateway.receive(elsewhere, &data);
    gateway.transmit(&[packet(SERVER, node.address, 10)]);
    assert_eq!(gateway.out.packets.drain(..).count(), 1);
    assert_eq!(gateway.out.datagrams.pop().unwrap().0, node.endpoint);

    node.endpoint = elsewhere;
    assert_connected(&mut node, &mut gateway);
}

fn flood(gateway: &mut End) {
    let noise = End::calling(200, gateway).out.datagrams.remove(0).1;
    for _ in 0..=HANDSHAKES_WITHOUT_COOKIE {
        gateway.receive(([10, 9, 9, 9], 1).into(), &noise);
    }
    assert_eq!(gateway.out.datagrams.drain(..).next_back().unwrap().1[0], COOKIE_REPLY);
}

#[test]
fn under_load_a_caller_gets_in_by_a_cookie() {
    let mut gateway = End::new(1);
    flood(&mut gateway);
    let mut node = End::calling(2, &mut gateway);
    node.pass_to(&mut gateway);
    assert_eq!(gateway.out.datagrams[0].1[0], COOKIE_REPLY);
    gateway.pass_to(&mut node);
    node.engine.tick(Instant::now() + Duration::from_secs(1), &mut node.out);
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn under_load_one_address_gets_a_bounded_share() {
    let mut gateway = End::new(1);
    flood(&mut gateway);
    let mut node = End::joined(2, &mut gateway);
    for _ in 0..3 * HANDSHAKES_FOR_AN_ADDRESS {
        node.engine.peers.with_key(gateway.key.public()).unwrap().call(&mut [0; 256], &mut node.out);
    }
    node.pass_to(&mut gateway);
    assert_eq!(gateway.out.datagrams.len(), HANDSHAKES_FOR_AN_ADDRESS as usize);
}

#[test]
fn forged_datagrams_of_any_length_are_dropped() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 500)]);
    let real = node.out.datagrams.remove(0).1;
    for (kind, len) in (0..6).flat_map(|kind| (1..200).chain([9000, 65_535]).map(move |len| (kind, len))) {
        let mut forged = real.clone();
        forged[0] = kind;
        forged.resize(len, 0);
        gateway.receive(node.endpoint, &forged);
    }
    assert!(gateway.out.packets.is_empty() && gateway.out.datagrams.is_empty());
    assert_connected(&mut node, &mut gateway);
}
