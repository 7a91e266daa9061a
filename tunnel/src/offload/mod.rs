//! TCP segmentation offload, done in user space.
//!
//! The kernel hands over and takes TCP packets of up to 64 KiB, behind a `virtio_net_hdr`. Crossing into the kernel
//! once for forty packets in place of forty times is most of what makes the tunnel fast.

mod long;
mod merge;
mod split;
#[cfg(test)]
pub(crate) mod tests;

pub use merge::{Merger, Merging};
pub use split::{Limits, split};

/// The length of the header before every packet on the TUN device.
pub const HEADER_LEN: usize = 10;
pub const LONGEST_FRAME: usize = HEADER_LEN + u16::MAX as usize;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_TCPV4: u8 = 1;
const GSO_UDP: u8 = 5;

pub const UDP: u8 = 17;
pub const TCP: u8 = 6;
pub const TCP_FIN: u8 = 0x01;
pub const TCP_SYN: u8 = 0x02;
pub const TCP_RST: u8 = 0x04;
const TCP_PSH: u8 = 0x08;
pub const TCP_ACK: u8 = 0x10;
const TCP_URG: u8 = 0x20;
const TCP_CWR: u8 = 0x80;

/// The length of an IPv4 header with no options. No other packet is merged, or made long.
const IP: usize = 20;

// Offsets into the IPv4 header.
const IP_LEN: usize = 2;
const IP_ID: usize = 4;
const IP_FLAGS: usize = 6;
const IP_PROTOCOL: usize = 9;
const IP_CHECKSUM: usize = 10;
// Offsets into the TCP header.
const TCP_SEQ: usize = 4;
const TCP_DATA_OFFSET: usize = 12;
pub const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
// Offsets into the UDP header.
const UDP_LEN: usize = 4;
const UDP_CHECKSUM: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Header {
    flags: u8,
    gso_type: u8,
    headers_len: u16,
    segment_size: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

impl Header {
    fn decode(bytes: &[u8; HEADER_LEN]) -> Self {
        let word = |at: usize| u16::from_ne_bytes([bytes[at], bytes[at + 1]]);
        Self {
            flags: bytes[0],
            gso_type: bytes[1],
            headers_len: word(2),
            segment_size: word(4),
            checksum_start: word(6),
            checksum_offset: word(8),
        }
    }

    fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [self.flags, self.gso_type, 0, 0, 0, 0, 0, 0, 0, 0];
        let words = [
            self.headers_len,
            self.segment_size,
            self.checksum_start,
            self.checksum_offset,
        ];
        for (slot, word) in bytes[2..].chunks_exact_mut(2).zip(words) {
            slot.copy_from_slice(&word.to_ne_bytes());
        }
        bytes
    }
}

/// The length of the IP header, and of it and the TCP header together, if `packet` is TCP over IPv4 and holds both.
fn tcp_headers(packet: &[u8]) -> Option<(usize, usize)> {
    let first = *packet.first()?;
    let ip_len = usize::from(first & 0x0f) * 4;
    let tcp_len = usize::from(packet.get(ip_len + TCP_DATA_OFFSET)? >> 4) * 4;
    let whole =
        first >> 4 == 4 && ip_len >= 20 && tcp_len >= 20 && ip_len + tcp_len <= packet.len();
    (whole && packet[IP_PROTOCOL] == TCP).then_some((ip_len, ip_len + tcp_len))
}

fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
