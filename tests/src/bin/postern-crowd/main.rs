//! Thousands of nodes for the benchmark, each with the agent's engine, an address and a socket of its own.
//!
//! `postern-crowd KEYS GATEWAY FIRST_ADDRESS FIRST_TUNNEL_ADDRESS SERVER`. The file has the gateway's public key and then
//! each node's private one, as bytes. It idles until its input ends. For each line there, every node pings the server
//! each second until it is answered: all at once for `burst`, and otherwise spread over a few seconds. It then prints
//! how many had to ping again.

mod simulated;

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use postern_tunnel::drive::TICK;
use postern_tunnel::{PrivateKey, PublicKey};

use self::simulated::SimulatedNode;

/// A ping is repeated after the same time as TCP's first SYN.
const BETWEEN_PINGS: Duration = Duration::from_secs(1);
const SPREAD: Duration = Duration::from_secs(5);

struct Node {
    tunnel: SimulatedNode,
    address: Ipv4Addr,
    ping_due: Option<Instant>,
    pings: u32,
}

/// One thread's nodes.
struct Group {
    nodes: Vec<Node>,
    sockets: Epoll,
    server: Ipv4Addr,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [keys, gateway, first, first_inside, server] =
        &std::env::args().skip(1).collect::<Vec<_>>()[..]
    else {
        return Err("this is a part of `./dev bench`".into());
    };
    let (keys, server) = (std::fs::read(keys)?, server.parse()?);
    let (gateway_key, keys) = keys
        .as_chunks::<32>()
        .0
        .split_first()
        .ok_or("there are no keys")?;
    let gateway: (_, SocketAddr) = (PublicKey(*gateway_key), gateway.parse()?);
    let [first, first_inside] = [first.parse()?, first_inside.parse()?].map(Ipv4Addr::to_bits);

    let (threads, (reporter, reports)) =
        (std::thread::available_parallelism()?.get(), mpsc::channel());
    let mut groups = Vec::new();
    for thread in 0..threads {
        let mut group = Group {
            nodes: Vec::new(),
            sockets: Epoll::new(EpollCreateFlags::empty())?,
            server,
        };
        for (key, number) in keys.iter().zip(0..).skip(thread).step_by(threads) {
            let socket = UdpSocket::bind((Ipv4Addr::from(first + number), 0))?;
            socket.set_nonblocking(true)?;
            group.sockets.add(
                &socket,
                EpollEvent::new(EpollFlags::EPOLLIN, group.nodes.len() as u64),
            )?;
            let tunnel = SimulatedNode::new(PrivateKey::from_bytes(*key), gateway, socket);
            group.nodes.push(Node {
                tunnel,
                address: (first_inside + number).into(),
                ping_due: None,
                pings: 0,
            });
        }
        groups.push(group);
    }
    let start = |group: Group| {
        let ((commander, orders), reporter) = (mpsc::channel(), reporter.clone());
        std::thread::spawn(move || group.run(&orders, &reporter));
        commander
    };
    let commanders: Vec<_> = groups.into_iter().map(start).collect();
    println!("started");
    for line in std::io::stdin().lines() {
        let spread = if line? == "burst" {
            Duration::ZERO
        } else {
            SPREAD
        };
        commanders
            .iter()
            .try_for_each(|commander| commander.send(spread))?;
        println!("{}", reports.iter().take(threads).sum::<usize>());
    }
    Ok(())
}

impl Group {
    fn run(mut self, orders: &Receiver<Duration>, reports: &Sender<usize>) {
        let (count, mut events) = (self.nodes.len(), [EpollEvent::empty(); 64]);
        // Agents do not tick in step.
        let (step, mut next_tick, mut turn) = (TICK / count as u32, Instant::now(), 0);
        let mut unanswered = None;
        loop {
            match orders.try_recv() {
                Ok(spread) => {
                    let (now, step) = (Instant::now(), spread / count as u32);
                    for (node, place) in self.nodes.iter_mut().zip(0..) {
                        (node.ping_due, node.pings) = (Some(now + step * place), 0);
                    }
                    unanswered = Some(count);
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return,
            }
            let ready = self
                .sockets
                .wait(&mut events, u8::from(next_tick > Instant::now()))
                .unwrap_or(0);
            for event in &events[..ready] {
                let node = &mut self.nodes[event.data() as usize];
                let is_echo = |packet: &Vec<u8>| packet.get(20..) == Some(&ECHO_REPLY);
                if node.tunnel.receive(Instant::now()).iter().any(is_echo) && node.pings > 0 {
                    unanswered =
                        unanswered.map(|count| count - usize::from(node.ping_due.take().is_some()));
                }
            }
            if unanswered.take_if(|count| *count == 0).is_some() {
                let _ = reports.send(self.nodes.iter().filter(|node| node.pings > 1).count());
            }

            let now = Instant::now();
            // Ticks that it had no time for are left out, as an agent leaves them out.
            next_tick = next_tick.max(now - TICK);
            for _ in 0..events.len() {
                if next_tick > now {
                    break;
                }
                self.nodes[turn].tick(self.server, now);
                (next_tick, turn) = (next_tick + step, (turn + 1) % count);
            }
        }
    }
}

impl Node {
    fn tick(&mut self, server: Ipv4Addr, now: Instant) {
        if self.ping_due.is_some_and(|due| now >= due) {
            (self.ping_due, self.pings) = (Some(now + BETWEEN_PINGS), self.pings + 1);
            self.tunnel.send(&ping(self.address, server), now);
        }
        self.tunnel.tick(now);
    }
}

/// An ICMP echo reply with its checksum, an id of 1 and a sequence number of 0.
const ECHO_REPLY: [u8; 8] = [0, 0, 0xff, 0xfe, 0, 1, 0, 0];

fn ping(from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        .icmpv4_echo_request(1, 0)
        .write(&mut packet, b"")
        .unwrap();
    packet
}
