//! A node's engine and doorman with no thread or device, so that one process can be thousands of nodes.

use std::io::IoSlice;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Instant;

use postern_tunnel::drive::{HEADER_LEN, HandshakeGate, Identity, Initiation, Merging, Path, Wire};
use postern_tunnel::{Engine, PrivateKey, PublicKey, Shard, Unfiltered};

pub struct SimulatedNode {
    engine: Engine<Unfiltered>,
    gate: HandshakeGate,
    link: Link,
}

struct Link {
    socket: UdpSocket,
    initiation: Option<Initiation>,
    packets: Vec<Vec<u8>>,
}

impl SimulatedNode {
    /// `socket` must not block.
    pub fn new(key: PrivateKey, gateway: (PublicKey, SocketAddr), socket: UdpSocket) -> Self {
        let identity = Arc::new(Identity::new(key));
        let mut engine = Engine::new(identity.clone(), Shard::ALL, Unfiltered, Merging::Nothing);
        engine.set_gateways(&[gateway]);
        Self {
            engine,
            gate: HandshakeGate::new(identity),
            link: Link {
                socket,
                initiation: None,
                packets: Vec::new(),
            },
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.gate.tick(now);
        self.engine.tick(now, &mut self.link);
    }

    /// Sends an IPv4 packet into the tunnel.
    pub fn send(&mut self, packet: &[u8], now: Instant) {
        self.engine.transmit(
            &mut [&[0; HEADER_LEN], packet].concat(),
            now,
            &mut self.link,
        );
        self.engine.flush(now, &mut self.link);
    }

    /// Empties its socket, and returns the packets that came out of the tunnel.
    pub fn receive(&mut self, now: Instant) -> Vec<Vec<u8>> {
        let mut datagram = [0; 1500];
        while let Ok((len, remote)) = self.link.socket.recv_from(&mut datagram) {
            let path = Path {
                remote,
                local: None,
            };
            self.engine
                .receive(path, &datagram[..len], now, &mut self.link);
            let Some(initiation) = self.link.initiation.take() else {
                continue;
            };
            if let Some((_, admitted)) = self
                .gate
                .admit(initiation, |cookie| self.link.send_whole(path, cookie))
            {
                self.engine.answer_initiation(&admitted, &mut self.link);
            }
        }
        self.engine.flush(now, &mut self.link);
        std::mem::take(&mut self.link.packets)
    }
}

impl Wire for Link {
    fn send(&mut self, path: Path, datagrams: &[u8], stride: usize) {
        datagrams
            .chunks(stride)
            .for_each(|datagram| self.send_whole(path, datagram));
    }

    fn send_whole(&mut self, path: Path, datagram: &[u8]) {
        let _ = self.socket.send_to(datagram, path.remote);
    }

    fn deliver(&mut self, frame: &[IoSlice<'_>]) {
        self.packets.push(
            frame
                .iter()
                .flat_map(|piece| piece.iter().copied())
                .skip(HEADER_LEN)
                .collect(),
        );
    }

    fn queue_initiation(&mut self, initiation: Initiation) {
        self.initiation = Some(initiation);
    }
}
