//! The TLS server behind the firewall. Whatever reaches it, it must never read a hello but for the allowed name.

use std::collections::{BTreeMap, HashMap};

use etherparse::TcpSlice;
use postern_fuzz::wire::TCP;
use postern_policy::{Hello, HelloReader};

use crate::{NAME, SERVER, address};

/// The server's streams, by the node's port.
#[derive(Default)]
pub struct Server(HashMap<u16, Stream>);

#[derive(Default)]
struct Stream {
    start: u32,
    is_accepted: bool,
    /// Past this offset, a byte that is sent again takes the place of the first.
    acknowledged: u32,
    bytes: BTreeMap<u32, u8>,
}

impl Server {
    pub fn received(&mut self, packet: &[u8]) {
        let Some(tcp) = segment(packet, 16) else {
            return;
        };
        if tcp.syn() {
            assert!(tcp.payload().is_empty(), "data on a SYN got out");
            if !tcp.ack() && !tcp.rst() {
                let stream = Stream {
                    start: tcp.sequence_number().wrapping_add(1),
                    ..Stream::default()
                };
                self.0.insert(tcp.source_port(), stream);
            }
        }
        let Some(stream) = self
            .0
            .get_mut(&tcp.source_port())
            .filter(|stream| stream.is_accepted)
        else {
            return;
        };
        let first = tcp.sequence_number().wrapping_sub(stream.start);
        let bytes = (0..)
            .zip(tcp.payload())
            .map(|(index, byte)| (first.wrapping_add(index), *byte));
        stream
            .bytes
            .extend(bytes.filter(|(offset, _)| *offset >= stream.acknowledged));
        match HelloReader::default().read(&stream.in_order()) {
            Some(Hello::Name(name)) => assert_eq!(name.as_str(), NAME),
            other => assert_eq!(other, None),
        }
    }

    pub fn sent(&mut self, packet: &[u8]) {
        let Some(tcp) = segment(packet, 12).filter(TcpSlice::ack) else {
            return;
        };
        let Some(stream) = self.0.get_mut(&tcp.destination_port()) else {
            return;
        };
        match tcp.acknowledgment_number().wrapping_sub(stream.start) {
            offset if tcp.syn() => stream.is_accepted |= offset == 0,
            offset if offset as usize <= stream.in_order().len() => {
                stream.acknowledged = stream.acknowledged.max(offset);
            }
            // A server that acknowledges what it never got is in league with the node, and needs no hello.
            offset if offset as i32 > 0 => drop(self.0.remove(&tcp.destination_port())),
            _ => {}
        }
    }
}

impl Stream {
    fn in_order(&self) -> Vec<u8> {
        (0..)
            .zip(&self.bytes)
            .map_while(|(next, (offset, byte))| (next == *offset).then_some(*byte))
            .collect()
    }
}

/// The TCP segment in `packet`, if the server's address is at offset `end`.
fn segment(packet: &[u8], end: usize) -> Option<TcpSlice<'_>> {
    (packet[9] == TCP && address(packet, end) == SERVER)
        .then(|| TcpSlice::from_slice(&packet[20..]).unwrap())
}
