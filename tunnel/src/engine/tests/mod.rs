//! Engines that talk to each other in memory.

mod failover;
mod handshakes;
mod paths;
mod peers;
mod restarts;

use std::net::Ipv4Addr;

use etherparse::PacketBuilder;

use super::*;
use crate::PrivateKey;

const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

#[derive(Default)]
struct Output {
    sends: usize,
    datagrams: Vec<(SocketAddr, Vec<u8>)>,
    packets: Vec<Vec<u8>>,
    initiations: Vec<Initiation>,
    /// The longest datagram that the path carries whole.
    widest: Option<usize>,
}

impl Wire for Output {
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize) {
        self.sends += 1;
        self.datagrams.extend(
            datagrams
                .chunks(stride)
                .map(|datagram| (path.remote, datagram.to_vec())),
        );
    }

    fn send_whole(&mut self, path: Path, datagram: &[u8]) {
        if self.widest.is_none_or(|widest| datagram.len() <= widest) {
            self.send(path, datagram, datagram.len());
        }
    }

    fn queue_initiation(&mut self, initiation: Initiation) {
        self.initiations.push(initiation);
    }

    fn deliver(&mut self, frame: &[IoSlice<'_>]) {
        self.packets.push(
            frame[1..]
                .iter()
                .flat_map(|slice| slice.iter().copied())
                .collect(),
        );
    }
}

struct End {
    engine: Engine<Unfiltered>,
    gate: HandshakeGate,
    key: PrivateKey,
    endpoint: SocketAddr,
    address: Ipv4Addr,
    out: Output,
}

impl End {
    fn new(number: u8) -> Self {
        Self::with_key(number, PrivateKey::generate())
    }

    fn with_key(number: u8, key: PrivateKey) -> Self {
        let identity = Arc::new(Identity::new(key.clone()));
        Self {
            engine: Engine::new(identity.clone(), Shard::ALL, Unfiltered, Merging::Tcp),
            gate: HandshakeGate::new(identity),
            key,
            endpoint: ([10, 0, 0, number], 51820).into(),
            address: Ipv4Addr::new(198, 18, 0, number),
            out: Output::default(),
        }
    }

    /// A node of `gateway` that has sent its first initiation, which is not delivered yet.
    fn calling(number: u8, gateway: &mut End) -> Self {
        let mut node = Self::new(number);
        gateway
            .engine
            .set_peer(node.key.public(), Peer::Node(node.address));
        node.engine
            .set_peer(gateway.key.public(), Peer::Gateway(gateway.endpoint));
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
            self.engine
                .transmit(&mut frame, Instant::now(), &mut self.out);
        }
        self.engine.flush(Instant::now(), &mut self.out);
    }

    fn receive(&mut self, remote: SocketAddr, datagram: &[u8]) {
        self.engine.receive(
            Path {
                remote,
                local: None,
            },
            datagram,
            Instant::now(),
            &mut self.out,
        );
        while let Some(initiation) = self.out.initiations.pop() {
            if let Some((_, admitted)) = self.gate.admit(initiation, |cookie| {
                self.out.send(initiation.path, cookie, cookie.len())
            }) {
                self.engine.answer_initiation(&admitted, &mut self.out);
            }
        }
        self.engine.flush(Instant::now(), &mut self.out);
    }

    fn pass_to(&mut self, other: &mut End) -> usize {
        let theirs: Vec<_> = self
            .out
            .datagrams
            .extract_if(.., |(to, _)| *to == other.endpoint)
            .collect();
        theirs
            .iter()
            .for_each(|(_, datagram)| other.receive(self.endpoint, datagram));
        theirs.len()
    }
}

fn exchange(a: &mut End, b: &mut End) {
    while a.pass_to(b) + b.pass_to(a) > 0 {}
}

fn packet(from: Ipv4Addr, to: Ipv4Addr, len: usize) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        .udp(1, 2)
        .write(&mut packet, &vec![7; len])
        .unwrap();
    packet
}

fn assert_connected(node: &mut End, gateway: &mut End) {
    let up = [packet(node.address, SERVER, 100)];
    let down = [packet(SERVER, node.address, 200)];
    node.transmit(&up);
    exchange(node, gateway);
    gateway.transmit(&down);
    exchange(node, gateway);
    assert_eq!(std::mem::take(&mut gateway.out.packets), up);
    assert_eq!(std::mem::take(&mut node.out.packets), down);
}
