//! Packets for seeds, a list of them as one input, and checksums done the slow way.

use std::net::SocketAddrV4;

use etherparse::PacketBuilder;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

/// Each step of an input is a byte that says what to do, a length, and a packet.
pub fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[action, high, low], rest) = input.split_first_chunk()?;
        let (packet, rest) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
        input = rest;
        Some((action, packet))
    })
}

pub fn step(action: u8, packet: &[u8]) -> Vec<u8> {
    [&[action][..], &(packet.len() as u16).to_be_bytes(), packet].concat()
}

pub fn tcp(
    from: SocketAddrV4,
    to: SocketAddrV4,
    seq: u32,
    ack: u32,
    flags: u8,
    payload: &[u8],
) -> Vec<u8> {
    let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64);
    let mut packet = Vec::new();
    ip.tcp(from.port(), to.port(), seq, 1000)
        .ack(ack)
        .write(&mut packet, payload)
        .unwrap();
    packet[33] = flags;
    repair(&mut packet);
    packet
}

pub fn udp(from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) -> Vec<u8> {
    let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64);
    let mut packet = Vec::new();
    ip.udp(from.port(), to.port())
        .write(&mut packet, payload)
        .unwrap();
    packet
}

/// Makes the lengths and checksums right, as far as the packet has room for them. A fuzzer would never find them.
pub fn repair(packet: &mut [u8]) {
    let Some(ip_len) = ip_len(packet) else { return };
    let (ip, transport) = packet.split_at_mut(ip_len);
    put(ip, 2, (ip_len + transport.len()) as u16);
    put(ip, 10, 0);
    put(ip, 10, !sum(ip));
    let at = match (ip[9], transport.len()) {
        (TCP, 20..) => 16,
        (UDP, len @ 8..) => {
            put(transport, 4, len as u16);
            6
        }
        _ => return,
    };
    put(transport, at, 0);
    put(transport, at, !transport_sum(ip, transport));
}

/// Whether a packet's length and both its checksums are right.
pub fn is_sound(packet: &[u8]) -> bool {
    ip_len(packet)
        .map(|ip_len| packet.split_at(ip_len))
        .is_some_and(|(ip, transport)| {
            usize::from(word(ip, 2)) == packet.len()
                && sum(ip) == 0xffff
                && transport_sum(ip, transport) == 0xffff
        })
}

pub fn ip_len(packet: &[u8]) -> Option<usize> {
    Some(usize::from(packet.first()? & 0x0f) * 4).filter(|len| (20..=packet.len()).contains(len))
}

pub fn transport_sum(ip: &[u8], transport: &[u8]) -> u16 {
    if ip[9] == ICMP {
        sum(transport)
    } else {
        sum(&[&pseudo_header(ip, transport.len()), transport].concat())
    }
}

pub fn pseudo_header(ip: &[u8], transport_len: usize) -> Vec<u8> {
    [
        &ip[12..20],
        &[0, ip[9]],
        &(transport_len as u16).to_be_bytes(),
    ]
    .concat()
}

pub fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn put(bytes: &mut [u8], at: usize, word: u16) {
    bytes[at..at + 2].copy_from_slice(&word.to_be_bytes());
}
