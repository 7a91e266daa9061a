//! One gateway with many nodes: fifty that all send, and ten thousand that are connected and idle.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use boringtun::noise::{Tunn, TunnResult};
use boringtun::x25519::{PublicKey, StaticSecret};
use postern_proto::enrolment::random;
use postern_proto::v1::{GatewayUpdate, TunnelPeer};
use prost::Message;

use super::joins::crowd_addresses;
use super::load::{self, Sink};
use super::report::Report;
use super::report::Target::{self, AtLeast, AtMost};
use crate::{GATEWAY, Host, Lab, wait_until};

const SENDERS: usize = 50;
const PEERS: u32 = 10_000;
/// A busy gateway takes only so many handshakes from one address.
const ADDRESSES: u32 = 500;
const IDLE_FOR: Duration = Duration::from_secs(10);

pub fn measure(lab: &mut Lab, report: &mut Report) {
    let (sink, (hosts, mut agents)): (_, (Vec<_>, Vec<_>)) =
        (Sink::serve(lab), (0..SENDERS).map(|_| lab.join_host("bench", "hosts")).unzip());
    let runs = report.in_turns(&[&hosts[..], &hosts[..1]], |hosts| sink.upload_from(hosts));
    let [all, one] = [0, 1].map(|side| runs[side].iter().map(|run| run.iter().sum()).collect::<Vec<f64>>());
    report.ratio("50 nodes uploading at once", "Gbit/s", &all, ("one node", &one), AtLeast(0.8));
    let jain = |(run, sum): (&Vec<f64>, f64)| sum * sum / (SENDERS as f64 * run.iter().map(|it| it * it).sum::<f64>());
    report.figure("Jain's index of those", "", &runs[0].iter().zip(all).map(jain).collect::<Vec<_>>(), AtLeast(0.9));

    agents.truncate(1);
    with_idle_peers(lab, &hosts[0], report);
}

/// The peers are added to what the gateway has saved, and it starts from that with its hub down.
fn with_idle_peers(lab: &mut Lab, node: &Host, report: &mut Report) {
    let (arguments, file) = (lab.gateway_arguments(), lab.gateway_host.path("data/snapshot.pb"));
    lab.kill_hub();
    lab.gateway.take().unwrap().terminate();
    let alone = GatewayUpdate::decode(&fs::read(&file).unwrap()[..]).unwrap();
    let keys: Vec<StaticSecret> = (0..PEERS).map(|_| random().into()).collect();
    let mut crowded = alone.clone();
    crowded.peers.extend(keys.iter().zip(0..).map(|(key, number): (_, u32)| TunnelPeer {
        node_id: format!("{number:016x}"),
        name: format!("idle-{number}"),
        cluster: "bench".into(),
        public_key: PublicKey::from(key).as_bytes().into(),
        address: Ipv4Addr::from(Ipv4Addr::new(198, 19, 0, 1).to_bits() + number).to_string(),
    }));

    let (mut memory, mut cores, mut handshakes) = (Vec::new(), Vec::new(), Vec::new());
    let speeds = report.in_turns(&[Some(&keys), None], |keys| {
        fs::write(&file, if keys.is_some() { &crowded } else { &alone }.encode_to_vec()).unwrap();
        lab.start_gateway_as(lab.gateway_host.command(crate::sandbox::postern()).args(&arguments));
        let gateway = lab.gateway.take().unwrap();
        let download = || {
            wait_until("the node is back", || {
                node.sh(&format!("ping -c 1 -W 1 {}", crate::internet::FILES)).succeeded()
            });
            load::tcp(node, "--reverse").0
        };
        let Some(keys) = keys else { return download() };

        let (mut crowd, began) = (Crowd::new(lab, keys), Instant::now());
        crowd.connect();
        handshakes.push(began.elapsed().as_secs_f64());
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| crowd.idle(&is_over));
            let before = gateway.cpu_seconds();
            thread::sleep(IDLE_FOR);
            cores.push((gateway.cpu_seconds() - before) / IDLE_FOR.as_secs_f64());
            let speed = download();
            memory.push(gateway.peak_mib());
            is_over.store(true, Ordering::Relaxed);
            speed
        })
    });
    report.figure("10,000 peers: until all have a session", "s", &handshakes, Target::None);
    report.figure("10,000 peers: peak memory", "MiB", &memory, AtMost(256.0));
    report.figure("10,000 peers: idle", "cores", &cores, AtMost(0.1));
    report.ratio("10,000 peers: one node's download", "Gbit/s", &speeds[0], ("without them", &speeds[1]), AtLeast(0.9));
}

/// The WireGuard side of many agents.
struct Crowd {
    peers: Vec<Tunn>,
    sockets: Vec<UdpSocket>,
}

impl Crowd {
    fn new(lab: &Lab, keys: &[StaticSecret]) -> Self {
        let dir = postern_proto::StateDir::open(&lab.gateway_host.path("copy")).unwrap();
        fs::copy(lab.gateway_host.path("data/wireguard.key"), dir.join("wireguard.key")).unwrap();
        let gateway = PublicKey::from(&StaticSecret::from(dir.key("wireguard.key").unwrap()));
        let socket = |address: Ipv4Addr| {
            let socket = UdpSocket::bind((address, 0)).unwrap();
            socket.connect((GATEWAY, 51820)).unwrap();
            socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
            socket
        };
        let peers = keys.iter().zip(0..).map(|(key, index)| Tunn::new(key.clone(), gateway, None, None, index, None));
        Self { peers: peers.collect(), sockets: crowd_addresses(ADDRESSES).map(socket).collect() }
    }

    fn connect(&mut self) {
        (0..self.peers.len()).for_each(|peer| self.shake_hands(peer));
    }

    /// As agents do: a keepalive every 25 s, and a new session every 120 s.
    fn idle(&mut self, is_over: &AtomicBool) {
        let (began, mut keepalives, mut sessions) = (Instant::now(), 0, 0);
        while !is_over.load(Ordering::Relaxed) {
            let due = |every: f64| (began.elapsed().as_secs_f64() / every * f64::from(PEERS)) as usize;
            if sessions < due(120.0) {
                self.shake_hands(sessions % self.peers.len());
                sessions += 1;
            } else if keepalives < due(25.0) {
                let peer = keepalives % PEERS as usize;
                send(&self.sockets[peer % self.sockets.len()], self.peers[peer].encapsulate(&[], &mut [0; 256]));
                keepalives += 1;
            } else {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }

    fn shake_hands(&mut self, peer: usize) {
        let (socket, peer) = (&self.sockets[peer % self.sockets.len()], &mut self.peers[peer]);
        let mut answer = [0; 256];
        // The first answer may be a cookie.
        let has_session = (0..100).any(|_| {
            send(socket, peer.format_handshake_initiation(&mut [0; 256], true));
            socket
                .recv(&mut answer)
                .is_ok_and(|len| send(socket, peer.decapsulate(None, &answer[..len], &mut [0; 256])))
        });
        assert!(has_session, "the gateway does not answer a peer");
    }
}

fn send(socket: &UdpSocket, result: TunnResult<'_>) -> bool {
    matches!(result, TunnResult::WriteToNetwork(datagram) if socket.send(datagram).is_ok())
}
