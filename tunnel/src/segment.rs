//! Writes the TCP segments that the tunnel makes up itself, to see what the kernel does with them.

use std::net::SocketAddrV4;

use crate::checksum;
use crate::offload::{TCP, TCP_FLAGS};

/// An IPv4 packet with no options and no data, whose sequence numbers are zero.
pub fn bare(from: SocketAddrV4, to: SocketAddrV4, flags: u8) -> Vec<u8> {
    let mut ip = [
        [0x45, 0, 0, 40],
        [0; 4],
        [64, TCP, 0, 0],
        from.ip().octets(),
        to.ip().octets(),
    ]
    .concat();
    checksum::fill(&mut ip, 10, 0);

    let mut tcp = [0; 20];
    tcp[..2].copy_from_slice(&from.port().to_be_bytes());
    tcp[2..4].copy_from_slice(&to.port().to_be_bytes());
    // Five words of header, the flags, and a window.
    tcp[TCP_FLAGS - 1..][..4].copy_from_slice(&[0x50, flags, 0xff, 0xff]);
    checksum::fill(&mut tcp, 16, checksum::pseudo_header(&ip, 20));
    [&ip[..], &tcp].concat()
}
