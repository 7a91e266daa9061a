//! Joins consecutive packets of one flow into one write to the kernel.

use std::io::IoSlice;
use std::ops::Range;

use super::*;
use crate::checksum;

const MAX_PACKET: usize = u16::MAX as usize;
const MAX_PIECES: usize = 64;

/// Which protocols the TUN device accepts as merged packets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Merging {
    Nothing,
    Tcp,
    TcpAndUdp,
}

/// Packets are decrypted straight into this buffer, and leave it as a list of slices, so no payload is copied.
pub struct Merger {
    merging: Merging,
    buffer: Box<[u8]>,
    /// The run so far: the whole first packet, then the payloads of the rest.
    pieces: Vec<Range<usize>>,
    headers_len: usize,
    payload_len: usize,
    segment_size: usize,
}

impl Merger {
    pub fn new(merging: Merging) -> Self {
        let longest_run = MAX_PACKET + MAX_PIECES * (IP + 60);
        Self {
            merging,
            buffer: vec![0; longest_run + MAX_PACKET + 1].into(),
            pieces: Vec::with_capacity(MAX_PIECES),
            headers_len: 0,
            payload_len: 0,
            segment_size: 0,
        }
    }

    /// Where to put the next packet. The slot has room for any datagram.
    pub fn slot(&mut self) -> &mut [u8] {
        let start = self.end();
        &mut self.buffer[start..]
    }

    /// Takes the `len` bytes at the start of the slot as a packet. `deliver` gets each frame that is complete.
    pub fn commit(&mut self, len: usize, deliver: &mut impl FnMut(&[IoSlice<'_>])) {
        let range = self.end()..self.end() + len;
        let packet = &mut self.buffer[range.clone()];
        let Some(headers_len) = mergeable(packet, self.merging) else {
            self.flush(deliver);
            return deliver(&[
                IoSlice::new(&[0; HEADER_LEN]),
                IoSlice::new(&self.buffer[range]),
            ]);
        };
        let push = packet[IP_PROTOCOL] == TCP && packet[IP + TCP_FLAGS] & TCP_PSH != 0;
        let payload_len = len - headers_len;

        let of_long_packet = long::unmark(packet, payload_len);
        if self.is_continued_by(&self.buffer[range.clone()], headers_len, of_long_packet) {
            self.pieces.push(range.start + headers_len..range.end);
            self.payload_len += payload_len;
            if push {
                self.buffer[IP + TCP_FLAGS] |= TCP_PSH;
            }
        } else {
            self.flush(deliver);
            self.buffer.copy_within(range, 0);
            self.pieces.push(0..len);
            self.headers_len = headers_len;
            self.payload_len = payload_len;
            self.segment_size = of_long_packet.unwrap_or(payload_len);
        }
        if push || !payload_len.is_multiple_of(self.segment_size) || self.pieces.len() == MAX_PIECES
        {
            self.flush(deliver);
        }
    }

    /// Delivers the run so far, if there is one.
    pub fn flush(&mut self, deliver: &mut impl FnMut(&[IoSlice<'_>])) {
        let header = match self.pieces.len() {
            0 => return,
            _ if self.payload_len == self.segment_size => Header::default(),
            _ => self.seal(),
        }
        .encode();
        let mut slices = [IoSlice::new(&header); MAX_PIECES + 1];
        for (slice, piece) in slices[1..].iter_mut().zip(&self.pieces) {
            *slice = IoSlice::new(&self.buffer[piece.clone()]);
        }
        deliver(&slices[..=self.pieces.len()]);
        self.pieces.clear();
    }

    fn end(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.end)
    }

    /// `of_long_packet` is the size of the packet's segments, if it has several.
    fn is_continued_by(
        &self,
        packet: &[u8],
        headers_len: usize,
        of_long_packet: Option<usize>,
    ) -> bool {
        if self.pieces.is_empty() || headers_len != self.headers_len {
            return false;
        }
        let first = &self.buffer[..headers_len];
        let same = |range: Range<usize>| packet[range.clone()] == first[range];
        let may_fragment = first[IP_FLAGS] & 0x40 == 0;
        let is_next_segment = || {
            same(IP + 8..IP + TCP_FLAGS) // acknowledgement
                && same(IP + 14..IP + TCP_CHECKSUM) // window
                && same(IP + 18..headers_len) // options
                && be32(packet, IP + TCP_SEQ) == be32(first, IP + TCP_SEQ).wrapping_add(self.payload_len as u32)
        };
        same(0..IP_LEN) // version, DSCP and ECN
            && same(6..IP_CHECKSUM) // fragment flags, TTL, protocol
            && same(12..IP + 4) // addresses and ports
            && (first[IP_PROTOCOL] == UDP || is_next_segment())
            && (!may_fragment || be16(packet, IP_ID) == be16(first, IP_ID).wrapping_add((self.payload_len / self.segment_size) as u16))
            && of_long_packet.map_or(packet.len() - headers_len <= self.segment_size, |size| size == self.segment_size)
            && packet.len() + self.payload_len <= MAX_PACKET
    }

    /// Makes the first packet's headers describe the whole run.
    fn seal(&mut self) -> Header {
        let len = self.headers_len + self.payload_len;
        let (ip, transport) = self.buffer.split_at_mut(IP);
        put(ip, IP_LEN, &(len as u16).to_be_bytes());
        checksum::fill(ip, IP_CHECKSUM, 0);
        let (gso_type, checksum_at) = if ip[IP_PROTOCOL] == TCP {
            (GSO_TCPV4, TCP_CHECKSUM)
        } else {
            (GSO_UDP, UDP_CHECKSUM)
        };
        if gso_type == GSO_UDP {
            put(transport, UDP_LEN, &((len - IP) as u16).to_be_bytes());
        }
        put(
            transport,
            checksum_at,
            &checksum::fold(checksum::pseudo_header(ip, len - IP)).to_ne_bytes(),
        );
        Header {
            flags: NEEDS_CHECKSUM,
            gso_type,
            headers_len: self.headers_len as u16,
            segment_size: self.segment_size as u16,
            checksum_start: IP as u16,
            checksum_offset: checksum_at as u16,
        }
    }
}

/// The length of the headers, if `packet` is plain TCP or UDP data.
///
/// The kernel trusts a merged packet and checksums it afresh, so a corrupt segment must be kept out of one.
fn mergeable(packet: &[u8], merging: Merging) -> Option<usize> {
    let (ip, transport) = packet
        .split_at_checked(IP)
        .filter(|(ip, _)| ip[0] == 0x45)?;
    let headers_len = match (ip[IP_PROTOCOL], merging) {
        (TCP, Merging::Tcp | Merging::TcpAndUdp) => {
            tcp_headers(packet)
                .filter(|_| transport[TCP_FLAGS] & !TCP_PSH == TCP_ACK)?
                .1
        }
        (UDP, Merging::TcpAndUdp)
            if transport.len() >= 8 && usize::from(be16(transport, UDP_LEN)) == transport.len() =>
        {
            IP + 8
        }
        _ => return None,
    };
    let plain = packet.len() > headers_len
        && be16(ip, 6) & 0x3fff == 0
        && checksum::is_valid(ip, 0)
        && checksum::is_valid(transport, checksum::pseudo_header(ip, transport.len()));
    plain.then_some(headers_len)
}
