//! Follows one TCP connection: far enough to read its ClientHello, to know when it ends, and to end it.
//!
//! The server must see the hello that we saw. So from the SYN until the server has acknowledged the hello, the node's
//! bytes pass only in order, and a byte that is sent again must be the same byte.

use std::time::Instant;

use etherparse::TcpHeaderSlice;
use postern_policy::{Hello, HelloReader};

use super::packet::end_of;

pub struct Connection {
    pub first_seq: u32,
    /// When the server accepted this very SYN. Until then the server may still hold an older connection on the same
    /// ports.
    pub answered: Option<Instant>,
    pub hello: Option<Hello>,
    opening: Option<Box<Opening>>,
    pub node: Side,
    pub server: Side,
}

#[derive(Default)]
struct Opening {
    reader: HelloReader,
    stream: Vec<u8>,
}

/// What one end has sent.
#[derive(Default)]
pub struct Side {
    next_seq: Option<u32>,
    acknowledged: Option<u32>,
    finished: bool,
    reset: bool,
}

#[derive(Debug, PartialEq)]
pub enum Screened {
    Pass,
    Drop,
    /// This segment completes the hello, and passes if the hello does.
    HelloRead,
}

impl Connection {
    pub fn new(first_seq: u32) -> Self {
        Self {
            first_seq,
            answered: None,
            hello: None,
            opening: Some(Box::default()),
            node: Side::default(),
            server: Side::default(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.node.reset || self.is_closed_at_server()
    }

    /// Whether the server has seen the connection close. A node can fake a reset, and the server and the kernel then
    /// keep the connection.
    pub fn is_closed_at_server(&self) -> bool {
        self.server.reset || (self.node.finished && self.server.finished)
    }

    /// Whether the connection is closed, and nothing is left to be sent again.
    pub fn is_over(&self) -> bool {
        let has_all_of =
            |side: &Side, other: &Side| other.finished && side.acknowledged == other.next_seq;
        self.node.reset
            || self.server.reset
            || (has_all_of(&self.node, &self.server) && has_all_of(&self.server, &self.node))
    }

    pub fn is_half_closed(&self) -> bool {
        self.node.finished || self.server.finished
    }

    /// How many of the node's bytes are kept.
    pub fn held(&self) -> usize {
        self.opening
            .as_ref()
            .map_or(0, |opening| opening.stream.len())
    }

    /// Stops reading. No name can be taken from this connection after that.
    pub fn give_up_reading(&mut self) {
        self.opening = None;
        self.hello = Some(Hello::TooLong);
    }

    /// Looks at a segment from the node, before it may pass.
    pub fn screen(&mut self, tcp: &TcpHeaderSlice<'_>, payload: &[u8]) -> Screened {
        let in_turn = match tcp.syn() {
            // Once the opening is over, a SYN with the same number could start a second stream that nobody reads.
            true => self.opening.is_some() || self.answered.is_none(),
            false => self.answered.is_some() || (tcp.rst() && payload.is_empty()),
        };
        // A server takes an urgent byte out of the stream.
        if !in_turn || (tcp.urg() && self.opening.is_some()) {
            return Screened::Drop;
        }
        let Some(opening) = self.opening.as_mut().filter(|_| !payload.is_empty()) else {
            return Screened::Pass;
        };
        let offset = tcp
            .sequence_number()
            .wrapping_sub(self.first_seq)
            .wrapping_sub(u32::from(!tcp.syn())) as usize;
        let Some(seen) = opening.stream.get(offset..) else {
            // After the hello any byte may pass. A number in the upper half lies before the stream, and may overlap it.
            return if self.hello.is_some() && offset <= i32::MAX as usize {
                Screened::Pass
            } else {
                Screened::Drop
            };
        };
        let (again, new) = payload.split_at(payload.len().min(seen.len()));
        if !seen.starts_with(again) {
            return Screened::Drop;
        }
        if self.hello.is_some() {
            return Screened::Pass;
        }
        opening.stream.extend_from_slice(new);
        self.hello = opening.reader.read(new);
        match self.hello {
            None => return Screened::Pass,
            Some(Hello::Name(_)) => opening.reader = HelloReader::default(),
            Some(_) => self.opening = None,
        }
        Screened::HelloRead
    }

    pub fn passed_from_node(&mut self, tcp: &TcpHeaderSlice<'_>, payload: &[u8]) {
        self.node.sent(tcp, payload);
    }

    pub fn passed_from_server(&mut self, tcp: &TcpHeaderSlice<'_>, payload: &[u8], now: Instant) {
        self.server.reset |= tcp.rst();
        let acknowledged = tcp
            .acknowledgment_number()
            .wrapping_sub(self.first_seq)
            .wrapping_sub(1) as usize;
        // Data on a SYN is never forwarded, so a number past the first is the answer to another SYN.
        if self.answered.is_none() && tcp.syn() && tcp.ack() && acknowledged == 0 {
            self.answered = Some(now);
        }
        if self.answered.is_some() {
            self.server.sent(tcp, payload);
            if self.hello.is_some()
                && tcp.ack()
                && !tcp.syn()
                && (self.held()..=i32::MAX as usize).contains(&acknowledged)
            {
                self.opening = None;
            }
        }
    }
}

impl Side {
    fn sent(&mut self, tcp: &TcpHeaderSlice<'_>, payload: &[u8]) {
        let end = end_of(tcp, payload);
        if self
            .next_seq
            .is_none_or(|next| end.wrapping_sub(next) as i32 > 0)
        {
            self.next_seq = Some(end);
        }
        if tcp.ack() {
            self.acknowledged = Some(tcp.acknowledgment_number());
        }
        self.finished |= tcp.fin();
        self.reset |= tcp.rst();
    }

    /// The sequence number and acknowledgement of each reset to try on this end. An end accepts only the exact number
    /// that it expects next, which is all that `other` sent if that arrived, and what it last acknowledged if nothing
    /// did.
    pub fn resets(&self, other: &Self) -> impl Iterator<Item = (u32, Option<u32>)> {
        let behind = self
            .acknowledged
            .filter(|acknowledged| Some(*acknowledged) != other.next_seq);
        let ack = self.next_seq;
        behind
            .into_iter()
            .chain([other.next_seq.unwrap_or(0)])
            .map(move |seq| (seq, ack))
    }
}
