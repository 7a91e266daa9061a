//! Cuts what the kernel hands over into packets that fit the wire.

use super::*;
use crate::checksum;

/// What a path to a peer carries in one piece.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest ordinary packet.
    pub mtu: usize,
    /// The longest [long packet](super::long), if the peer takes those.
    pub long: Option<usize>,
}

/// Calls `emit` with each packet in `frame`, checksums complete. A malformed frame gives none.
///
/// TCP is cut to the limits whatever its ends have agreed, so a narrow path needs no help from the ends. No payload is
/// copied: each segment's headers overwrite the end of the segment before it.
pub fn split(frame: &mut [u8], limits: Limits, mut emit: impl FnMut(&[u8])) {
    let Some((header, packet)) = frame.split_first_chunk_mut() else {
        return;
    };
    let header = Header::decode(header);
    match header.gso_type {
        GSO_NONE if packet.len() > limits.mtu && may_be_cut(&header, packet) => {
            split_tcp(packet, limits.mtu, limits, emit)
        }
        GSO_NONE if header.flags & NEEDS_CHECKSUM == 0 => emit(packet),
        GSO_NONE => {
            if let Some(packet) = finish_checksum(&header, packet) {
                emit(packet);
            }
        }
        GSO_TCPV4 if header.segment_size > 0 => {
            split_tcp(packet, header.segment_size.into(), limits, emit)
        }
        _ => {}
    }
}

/// Whether a single TCP segment may be cut. The pieces get new checksums, which must not make a corrupt packet look
/// valid.
fn may_be_cut(header: &Header, packet: &[u8]) -> bool {
    tcp_headers(packet).is_some_and(|(ip_len, _)| {
        let (ip, tcp) = packet.split_at(ip_len);
        be16(ip, 6) & 0x3fff == 0
            && tcp[TCP_FLAGS] & (TCP_SYN | TCP_RST | TCP_URG) == 0
            && (header.flags & NEEDS_CHECKSUM != 0
                || checksum::is_valid(tcp, checksum::pseudo_header(ip, tcp.len())))
    })
}

/// Completes an offloaded checksum. The kernel has left the pseudo-header's sum in the field.
fn finish_checksum<'a>(header: &Header, packet: &'a mut [u8]) -> Option<&'a [u8]> {
    let transport = packet.get_mut(usize::from(header.checksum_start)..)?;
    let checksum = match !checksum::fold(checksum::sum(transport)) {
        // To UDP zero means "no checksum", and to TCP the two are the same.
        0 => 0xffff,
        other => other,
    };
    let at = usize::from(header.checksum_offset);
    transport
        .get_mut(at..at + 2)?
        .copy_from_slice(&checksum.to_ne_bytes());
    Some(packet)
}

fn split_tcp(packet: &mut [u8], segment_size: usize, limits: Limits, mut emit: impl FnMut(&[u8])) {
    let Some((ip_len, headers_len)) = tcp_headers(packet) else {
        return;
    };
    let mut original = [0; 120];
    let original = &mut original[..headers_len];
    original.copy_from_slice(&packet[..headers_len]);
    let payload_len = packet.len() - headers_len;
    let segment_size = segment_size.min(limits.mtu - headers_len);
    let segments_in_a_packet = limits
        .long
        .filter(|_| long::may_hold(original, segment_size))
        .map_or(1, |longest| {
            (longest.max(limits.mtu) - headers_len) / segment_size
        });
    let step = segment_size * segments_in_a_packet;

    for start in (0..payload_len).step_by(step) {
        let index = start / segment_size;
        let end = payload_len.min(start + step);
        let segment = &mut packet[start..end + headers_len];
        let len = segment.len();
        put(segment, 0, original);
        if end - start > segment_size {
            long::mark(segment, segment_size);
        }

        let (ip, tcp) = segment.split_at_mut(ip_len);
        put(ip, IP_LEN, &(len as u16).to_be_bytes());
        put(
            ip,
            IP_ID,
            &be16(ip, IP_ID).wrapping_add(index as u16).to_be_bytes(),
        );
        checksum::fill(ip, IP_CHECKSUM, 0);

        put(
            tcp,
            TCP_SEQ,
            &be32(tcp, TCP_SEQ).wrapping_add(start as u32).to_be_bytes(),
        );
        if start > 0 {
            tcp[TCP_FLAGS] &= !TCP_CWR;
        }
        if end < payload_len {
            tcp[TCP_FLAGS] &= !(TCP_FIN | TCP_PSH);
        }
        checksum::fill(tcp, TCP_CHECKSUM, checksum::pseudo_header(ip, len - ip_len));
        emit(segment);
    }
}
