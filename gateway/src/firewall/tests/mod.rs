//! The firewall, with packets made in memory and a clock that the test moves.

mod capacity;
mod explain;
mod flows;
mod hellos;
mod pods;
mod records;

use std::sync::Mutex;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use postern_os::clock::now;
use postern_policy::{Egress, Grants, Mode, Policy, Rule};
use postern_proto::v1::Flow as Record;

use super::*;
use crate::lock;
use crate::log::Reader;

const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const OTHER_NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 3);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// The server's first sequence number.
const THEIRS: u32 = 5000;

struct Bench {
    firewall: Firewall,
    now: Instant,
    injected: Injected,
    grants: Arc<Mutex<Grants>>,
    log: Reader,
}

/// The node's end of a TCP connection.
#[derive(Clone, Copy)]
struct Tcp {
    from: SocketAddrV4,
    to: SocketAddrV4,
    first_seq: u32,
}

impl Bench {
    /// Two nodes of one cluster, which has resolved `good.example` to the server.
    fn new(rules: &[&str]) -> Self {
        Self::with_limits(
            rules,
            FlowLimits {
                per_node: 1000,
                in_all: 1500,
            },
        )
    }

    fn with_limits(rules: &[&str], limits: FlowLimits) -> Self {
        let mut log = FlowLog::default();
        let reader = log.add_reader();
        let grants = Arc::new(Mutex::new(Grants::new(100)));
        let firewall = Firewall::new(RESOLVER, limits, log);
        let mut bench = Self {
            firewall,
            now: Instant::now(),
            injected: Injected::default(),
            grants,
            log: reader,
        };
        bench.grant("good.example");
        let cluster = bench.cluster(Mode::Enforce, rules);
        let member = |address: Ipv4Addr| Member::new(&address.to_string(), "node", "c", address);
        [NODE, OTHER_NODE].into_iter().for_each(|address| {
            bench.change(Change::Join(member(address).into(), cluster.clone()))
        });
        bench.change(Change::OffLimits(OffLimits::new(&off_limits())));
        bench
    }

    /// Each rule is a destination, and maybe after a space a protocol.
    fn cluster(&self, mode: Mode, rules: &[&str]) -> Arc<Cluster> {
        let rule = |text: &&str| {
            let mut words = text.split(' ');
            Rule::for_destination(
                words.next().unwrap(),
                words.next().map(|protocol| protocol.parse().unwrap()),
            )
            .unwrap()
        };
        let policy = Policy::new(
            Egress {
                mode,
                rules: rules.iter().map(rule).collect(),
                ..Egress::default()
            },
            0,
        );
        Arc::new(Cluster {
            name: "c".into(),
            policy,
            grants: self.grants.clone(),
        })
    }

    fn set_policy(&mut self, mode: Mode, rules: &[&str]) {
        self.change(Change::Policy(self.cluster(mode, rules)));
    }

    fn grant(&self, name: &str) {
        lock(&self.grants).insert(SERVER, &name.parse().unwrap(), now() + 100);
    }

    fn change(&mut self, change: Change) {
        self.firewall.change(vec![change]);
        self.wait(0);
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.firewall.tick(self.now, &mut self.injected);
    }

    fn out(&mut self, packet: &[u8]) -> bool {
        self.firewall
            .admit_from_peer(packet, self.now, &mut self.injected)
    }

    fn back(&mut self, packet: &[u8]) -> bool {
        self.firewall
            .admit_to_peer(packet, self.now, &mut self.injected)
    }

    #[track_caller]
    fn connect(&mut self, tcp: Tcp) -> Tcp {
        assert!(
            self.out(&tcp.syn(b"")) && self.back(&tcp.syn_ack()) && self.out(&tcp.data(0, b""))
        );
        tcp
    }

    /// A connection whose hello has passed, and has been acknowledged.
    #[track_caller]
    fn connect_tls(&mut self, tcp: Tcp, name: &str) -> Tcp {
        self.connect(tcp);
        assert!(
            self.out(&tcp.data(0, &hello(name))) && self.back(&tcp.reply(hello(name).len(), b""))
        );
        tcp
    }

    /// Closes a connection on which nothing was sent, to the last acknowledgement.
    #[track_caller]
    fn close(&mut self, tcp: Tcp) {
        assert!(self.out(&tcp.flagged(0, FIN | ACK, b"")));
        assert!(self.back(&segment(
            tcp.to,
            tcp.from,
            THEIRS + 1,
            tcp.seq(1),
            FIN | ACK,
            b""
        )));
        assert!(self.out(&segment(tcp.from, tcp.to, tcp.seq(1), THEIRS + 2, ACK, b"")));
    }

    /// How many flows are held, including closed ones that are still remembered.
    fn held_flows(&self) -> usize {
        self.firewall.shared.capacity.flows.load(Ordering::Relaxed)
    }

    /// The node's port and the sequence number of each reset since the last look: to nodes, and to servers.
    fn resets(&mut self) -> [Vec<(u16, u32)>; 2] {
        let Injected {
            to_peers, to_host, ..
        } = std::mem::take(&mut self.injected);
        [to_peers, to_host].map(|packets| {
            let reset = |packet: &Vec<u8>| match SlicedPacket::from_ip(packet).unwrap().transport {
                Some(TransportSlice::Tcp(tcp)) if tcp.rst() => (
                    tcp.source_port().max(tcp.destination_port()),
                    tcp.sequence_number(),
                ),
                other => panic!("not a reset: {other:?}"),
            };
            packets.iter().map(reset).collect()
        })
    }

    /// The records since the last look, a second from now.
    fn records(&mut self) -> Vec<Record> {
        self.wait(1);
        std::iter::from_fn(|| self.log.records.try_recv().ok()).collect()
    }

    fn denials(&mut self) -> Vec<String> {
        self.records()
            .into_iter()
            .filter_map(|record| record.code)
            .collect()
    }
}

fn off_limits() -> Vec<ipnet::Ipv4Net> {
    vec![
        "198.18.0.0/15".parse().unwrap(),
        "203.0.113.1/32".parse().unwrap(),
    ]
}

/// A connection from a port of 40,000 and up. Its sequence numbers wrap within the hello.
fn tcp(number: u16, port: u16) -> Tcp {
    Tcp {
        from: SocketAddrV4::new(NODE, 40_000 + number),
        to: SocketAddrV4::new(SERVER, port),
        first_seq: u32::MAX - 20,
    }
}

impl Tcp {
    fn syn(&self, payload: &[u8]) -> Vec<u8> {
        segment(self.from, self.to, self.first_seq, 0, SYN, payload)
    }

    fn syn_ack(&self) -> Vec<u8> {
        segment(self.to, self.from, THEIRS, self.seq(0), SYN | ACK, b"")
    }

    fn data(&self, offset: usize, payload: &[u8]) -> Vec<u8> {
        self.flagged(offset, ACK, payload)
    }

    fn flagged(&self, offset: usize, flags: u8, payload: &[u8]) -> Vec<u8> {
        segment(
            self.from,
            self.to,
            self.seq(offset),
            THEIRS + 1,
            flags,
            payload,
        )
    }

    fn reply(&self, acknowledged: usize, payload: &[u8]) -> Vec<u8> {
        segment(
            self.to,
            self.from,
            THEIRS + 1,
            self.seq(acknowledged),
            ACK,
            payload,
        )
    }

    fn seq(&self, offset: usize) -> u32 {
        self.first_seq.wrapping_add(1).wrapping_add(offset as u32)
    }
}

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;

fn segment(
    from: SocketAddrV4,
    to: SocketAddrV4,
    seq: u32,
    ack: u32,
    flags: u8,
    payload: &[u8],
) -> Vec<u8> {
    let mut packet = Vec::new();
    let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64);
    ip.tcp(from.port(), to.port(), seq, 1000)
        .ack(ack)
        .write(&mut packet, payload)
        .unwrap();
    packet[33] = flags;
    packet
}

fn udp(from: (Ipv4Addr, u16), to: (Ipv4Addr, u16)) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.0.octets(), to.0.octets(), 64)
        .udp(from.1, to.1)
        .write(&mut packet, b"datagram")
        .unwrap();
    packet
}

fn ping(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        .icmpv4_echo_request(7, 1)
        .write(&mut packet, &[0; 16])
        .unwrap();
    packet
}

fn hello(name: &str) -> Vec<u8> {
    let vector =
        |width: usize, bytes: &[u8]| [&bytes.len().to_be_bytes()[8 - width..], bytes].concat();
    let names = vector(2, &[vec![0], vector(2, name.as_bytes())].concat());
    let body = [
        vec![3; 34],
        vec![0, 0, 2, 0x13, 1, 1, 0],
        vector(2, &[vec![0, 0], vector(2, &names)].concat()),
    ]
    .concat();
    [
        vec![22, 3, 1],
        vector(2, &[vec![1], vector(3, &body)].concat()),
    ]
    .concat()
}
