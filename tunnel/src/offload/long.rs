//! Long packets: several TCP segments behind one set of headers, for a path that carries more than the internet does.
//!
//! A long packet is a valid IPv4 packet with two marks. Its reserved flag is set, and its urgent pointer holds the size
//! of its segments. The far end takes the marks off, and has its kernel cut the packet to that size again.

use super::*;

/// Shorter segments go one by one. Otherwise one packet of a node's could leave the gateway as thousands.
pub const SHORTEST_SEGMENT: usize = 512;

const RESERVED_FLAG: u8 = 0x80;
const TCP_URGENT: usize = 18;

/// Whether a TCP packet's segments may share their headers. They must be plain data, as those that are merged are.
pub(super) fn may_hold(packet: &[u8], segment_size: usize) -> bool {
    packet[0] == 0x45
        && be16(packet, IP_FLAGS) & 0xbfff == 0
        && packet[IP + TCP_FLAGS] & !TCP_PSH == TCP_ACK
        && be16(packet, IP + TCP_URGENT) == 0
        && segment_size >= SHORTEST_SEGMENT
}

/// The checksums are left to the caller.
pub(super) fn mark(packet: &mut [u8], segment_size: usize) {
    packet[IP_FLAGS] |= RESERVED_FLAG;
    put(
        packet,
        IP + TCP_URGENT,
        &(segment_size as u16).to_be_bytes(),
    );
}

/// Takes the marks off sound TCP data, and returns the size of its segments if it is a long packet.
///
/// The TCP checksum is left wrong, since a packet of several segments gets new ones from the kernel.
pub(super) fn unmark(packet: &mut [u8], payload_len: usize) -> Option<usize> {
    if packet[IP_PROTOCOL] != TCP || packet[IP_FLAGS] & RESERVED_FLAG == 0 {
        return None;
    }
    let segment_size = usize::from(be16(packet, IP + TCP_URGENT));
    (SHORTEST_SEGMENT..payload_len)
        .contains(&segment_size)
        .then(|| {
            packet[IP_FLAGS] &= !RESERVED_FLAG;
            put(packet, IP + TCP_URGENT, &[0, 0]);
            segment_size
        })
}
