//! Splitting and merging: against a slow model of what a network card does with a frame.
#![no_main]

use std::cell::RefCell;
use std::io::IoSlice;

use postern_fuzz::wire::{self, ACK, FIN, PSH, TCP, UDP, put, word};
use postern_fuzz::{seeds, within_memory};
use postern_tunnel::fuzzing::{HEADER_LEN, Limits, Merger, Merging, Probe, split};

const CWR: u8 = 0x80;
/// The flag of IPv4's that marks a long packet.
const RESERVED: u8 = 0x80;
const GSO_TCP: u8 = 1;
const GSO_UDP: u8 = 5;
/// A flag in a step's action. The action's other bits say how many packets like it follow.
const REPAIR: u8 = 0x80;

thread_local! {
    /// The mergers outlive an input, as in the tunnel they outlive a batch.
    static MERGERS: RefCell<[Merger; 3]> = [Merging::Nothing, Merging::Tcp, Merging::TcpAndUdp].map(Merger::new).into();
}

libfuzzer_sys::fuzz_target!(init: seeds::write("offload", examples()), |input: &[u8]| match input {
    [0..=2, script @ ..] => check_merge(input[0].into(), script),
    [3, packet @ ..] => check_probe(packet),
    [kind, narrowing, frame @ ..] => {
        let mut frame = frame.to_vec();
        if kind & REPAIR != 0 && frame.len() > HEADER_LEN {
            wire::repair(&mut frame[HEADER_LEN..]);
        }
        let mtu = 516.max(1420 - 4 * usize::from(*narrowing));
        check_split(&frame, mtu);
        check_long(&frame, Limits { mtu, long: Some(70 * usize::from(kind & !REPAIR)) });
    }
    _ => {}
});

fn examples() -> Vec<Vec<u8>> {
    let node = "198.18.0.2:40000".parse().unwrap();
    let server = "192.0.2.1:443".parse().unwrap();
    let tcp =
        |len: usize, flags: u8| wire::tcp(node, server, u32::MAX - 99, 7, flags, &vec![9; len]);
    let udp = wire::udp(node, server, b"datagram");
    let frame = |flags: u8, gso: u8, size: u16, checksum_at: u16, packet: &[u8]| {
        [
            &[REPAIR | 127, 200, flags, gso][..],
            [40, size, 20, checksum_at]
                .map(u16::to_ne_bytes)
                .as_flattened(),
            packet,
        ]
        .concat()
    };
    vec![
        frame(1, GSO_TCP, 100, 16, &tcp(350, ACK | PSH | FIN | CWR)),
        frame(1, GSO_TCP, 540, 16, &tcp(3000, ACK | PSH)),
        [
            vec![1],
            wire::step(REPAIR | 2, &marked(tcp(2048, ACK), 512)),
            wire::step(0, &udp),
        ]
        .concat(),
        frame(0, 0, 0, 0, &tcp(700, ACK)),
        frame(1, 0, 0, 6, &udp),
        [vec![3], Probe::Receipt { of_len: 8921 }.encode()].concat(),
        [
            vec![3],
            Probe::Ask {
                len: 3820,
                mtu: 1420,
            }
            .encode(),
        ]
        .concat(),
        [
            vec![2],
            wire::step(REPAIR | 3, &tcp(30, ACK)),
            wire::step(REPAIR | 70, &udp),
            wire::step(0, &udp),
        ]
        .concat(),
        [
            vec![1],
            wire::step(REPAIR | 50, &tcp(1380, ACK)),
            wire::step(0, &tcp(5, ACK | PSH)),
        ]
        .concat(),
    ]
}

fn check_split(frame: &[u8], mtu: usize) {
    let limits = Limits { mtu, long: None };
    let mut copy = frame.to_vec();
    let mut packets = Vec::new();
    within_memory(0, || split(&mut copy, limits, |_| {}));
    split(&mut frame.to_vec(), limits, |packet| {
        packets.push(packet.to_vec())
    });
    let Some((header, packet)) = frame.split_at_checked(HEADER_LEN) else {
        return assert!(packets.is_empty());
    };
    let [_, size, start, offset] = numbers(header);
    let needs_checksum = header[0] & 1 != 0;
    let tcp_headers_len = headers_len(packet).filter(|_| packet[9] == TCP);

    match (header[1], tcp_headers_len, &packets[..]) {
        (GSO_TCP, Some(headers_len), _) if size > 0 => {
            assert_cut(packet, size.min(mtu - headers_len), &packets)
        }
        (0, Some(headers_len), [_, _, ..]) => {
            let (ip, tcp) = packet.split_at(wire::ip_len(packet).unwrap());
            assert!(
                needs_checksum || wire::transport_sum(ip, tcp) == 0xffff,
                "damage was hidden"
            );
            assert_cut(packet, mtu - headers_len, &packets);
        }
        (0, _, _) if !needs_checksum => assert_eq!(packets, [packet]),
        (0, _, _) if start + offset + 2 <= packet.len() => {
            let mut finished = packet.to_vec();
            let checksum = !wire::sum(&packet[start..]);
            put(
                &mut finished,
                start + offset,
                if checksum == 0 { 0xffff } else { checksum },
            );
            assert_eq!(packets, [finished]);
        }
        _ => assert!(packets.is_empty(), "a malformed frame gave a packet"),
    }
}

/// An answer is as long as what it answers, so a probe must not claim more than its own length.
fn check_probe(packet: &[u8]) {
    if let Some(probe) = Probe::parse(packet) {
        assert!(probe.encode().len() <= packet.len() && packet[12..20] == [0; 8]);
        assert_eq!(Probe::parse(&probe.encode()), Some(probe));
    }
}

/// Long packets stand for the very segments that would have been sent without them.
fn check_long(frame: &[u8], limits: Limits) {
    let [plain, long] = [
        Limits {
            long: None,
            ..limits
        },
        limits,
    ]
    .map(|limits| {
        let mut packets = Vec::new();
        split(&mut frame.to_vec(), limits, |packet| {
            packets.push(packet.to_vec())
        });
        packets
    });
    if long == plain {
        return;
    }
    let mut rest = &plain[..];
    for packet in &long {
        assert!(packet.len() <= limits.long.unwrap().max(limits.mtu) && wire::is_sound(packet));
        match unmarked(packet) {
            Some((whole, size)) => {
                let count = (whole.len() - headers_len(&whole).unwrap()).div_ceil(size);
                assert_cut(&whole, size, rest.split_off(..count).unwrap());
            }
            None => assert_eq!(rest.split_off_first().unwrap(), packet),
        }
    }
    assert!(rest.is_empty(), "segments were lost");
}

fn marked(mut packet: Vec<u8>, segment_size: u16) -> Vec<u8> {
    packet[6] |= RESERVED;
    put(&mut packet, 38, segment_size);
    packet
}

/// A long packet without its marks, and the size of its segments. `None` for any other packet.
fn unmarked(packet: &[u8]) -> Option<(Vec<u8>, usize)> {
    let headers_len = headers_len(packet).filter(|_| packet[0] == 0x45 && packet[9] == TCP)?;
    let size = usize::from(word(packet, 38));
    let is_long = word(packet, 6) & 0xbfff == 0x8000
        && packet[33] & !PSH == ACK
        && (512..packet.len() - headers_len).contains(&size)
        && wire::is_sound(packet);
    is_long.then(|| {
        let mut whole = marked(packet.to_vec(), 0);
        whole[6] &= !RESERVED;
        (whole, size)
    })
}

/// What a packet stands for: its segments if it is a long one, and otherwise itself.
fn segments_of(packet: &[u8]) -> Vec<Vec<u8>> {
    let Some((whole, size)) = unmarked(packet) else {
        return vec![packet.to_vec()];
    };
    let (headers, payload) = whole.split_at(headers_len(&whole).unwrap());
    let segment = |(index, part): (usize, &[u8])| {
        let mut segment = [headers, part].concat();
        advance(&mut segment, index, index * size);
        if (index + 1) * size < payload.len() {
            segment[33] &= !PSH;
        }
        wire::repair(&mut segment);
        segment
    };
    payload.chunks(size).enumerate().map(segment).collect()
}

fn check_merge(merging: usize, script: &[u8]) {
    let packets = packets_of(script);
    let mut frames = Vec::<Vec<u8>>::new();
    let mut deliver = |slices: &[IoSlice<'_>]| {
        frames.push(slices.iter().map(|it| &**it).collect::<Vec<_>>().concat())
    };
    MERGERS.with_borrow_mut(|mergers| {
        let merger = &mut mergers[merging];
        for packet in &packets {
            assert!(
                merger.slot().len() > usize::from(u16::MAX),
                "there is no room for a datagram"
            );
            merger.slot()[..packet.len()].copy_from_slice(packet);
            merger.commit(packet.len(), &mut deliver);
        }
        merger.flush(&mut deliver);
    });

    // With nothing merged, a long packet is passed on as it is.
    let packets: Vec<_> = if merging == 0 {
        packets
    } else {
        packets
            .iter()
            .flat_map(|packet| segments_of(packet))
            .collect()
    };
    let mut rest = &packets[..];
    for frame in &frames {
        let (header, packet) = frame.split_at(HEADER_LEN);
        if header == [0; HEADER_LEN] {
            assert_eq!(rest.split_off_first().unwrap(), packet);
            continue;
        }
        let [headers_len, size, start, offset] = numbers(header);
        let ip = &packet[..20];
        let (gso, checksum_at, needed) = if ip[9] == TCP {
            (GSO_TCP, 16, 1)
        } else {
            (GSO_UDP, 6, 2)
        };
        assert!(merging >= needed, "the device does not take this merged");
        assert_eq!(
            (&header[..2], start, offset),
            (&[1, gso][..], 20, checksum_at)
        );
        assert_eq!(Some(headers_len), self::headers_len(packet));
        assert_eq!(
            (usize::from(word(ip, 2)), wire::sum(ip)),
            (packet.len(), 0xffff)
        );
        assert_eq!(
            word(packet, start + offset),
            wire::sum(&wire::pseudo_header(ip, packet.len() - 20))
        );
        let count = (packet.len() - headers_len).div_ceil(size);
        assert!(
            (2..=if size < 512 || gso == GSO_UDP {
                64
            } else {
                128
            })
                .contains(&count)
        );
        assert_cut(packet, size, rest.split_off(..count).unwrap());
    }
    assert!(rest.is_empty(), "packets were lost");
}

/// Each step's packet, and those that would follow it in a stream.
fn packets_of(script: &[u8]) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for (action, packet) in wire::steps(script).take(8) {
        let headers_len = headers_len(packet);
        for index in 0..=headers_len.map_or(0, |_| usize::from(action & !REPAIR)) {
            let mut packet = packet.to_vec();
            let len = packet.len();
            if let Some(headers_len) = headers_len {
                advance(&mut packet, index, index * (len - headers_len));
            }
            if action & REPAIR != 0 {
                wire::repair(&mut packet);
            } else if len >= 20 {
                // WireGuard cuts a packet to the length that it states.
                put(&mut packet, 2, len as u16);
            }
            packets.push(packet);
        }
    }
    packets
}

/// Asserts that `segments` are sound, and are `whole` cut to `size`.
fn assert_cut(whole: &[u8], size: usize, segments: &[Vec<u8>]) {
    let (headers, payload) = whole.split_at(headers_len(whole).unwrap());
    assert_eq!(segments.len(), payload.len().div_ceil(size));
    for (index, (part, segment)) in payload.chunks(size).zip(segments).enumerate() {
        let mut expected = [headers, part].concat();
        advance(&mut expected, index, index * size);
        if whole[9] == TCP {
            let flags = &mut expected[wire::ip_len(whole).unwrap() + 13];
            *flags &= if index == 0 { !0 } else { !CWR }
                & if index + 1 == segments.len() {
                    !0
                } else {
                    !(FIN | PSH)
                };
        }
        // The id of a packet that may not be fragmented means nothing.
        if whole[6] & 0x40 != 0 {
            put(&mut expected, 4, word(segment, 4));
        }
        assert!(wire::is_sound(segment));
        // A checksum of zero has two spellings.
        let mut segment = segment.clone();
        wire::repair(&mut expected);
        wire::repair(&mut segment);
        assert_eq!(segment, expected);
    }
}

fn advance(packet: &mut [u8], packets: usize, bytes: usize) {
    put(packet, 4, word(packet, 4).wrapping_add(packets as u16));
    if packet[9] == TCP {
        let at = wire::ip_len(packet).unwrap() + 4;
        let seq = packet[at..].first_chunk_mut().unwrap();
        *seq = u32::from_be_bytes(*seq)
            .wrapping_add(bytes as u32)
            .to_be_bytes();
    }
}

/// The length of the headers of TCP or UDP over IPv4.
fn headers_len(packet: &[u8]) -> Option<usize> {
    let (ip, transport) = packet.split_at(wire::ip_len(packet).filter(|_| packet[0] >> 4 == 4)?);
    match ip[9] {
        TCP => etherparse::TcpHeaderSlice::from_slice(transport)
            .ok()
            .map(|tcp| ip.len() + tcp.slice().len()),
        UDP if transport.len() >= 8 => Some(ip.len() + 8),
        _ => None,
    }
}

/// The headers' length, the segments' size, where the checksum starts, and where in that it goes.
fn numbers(header: &[u8]) -> [usize; 4] {
    [2, 4, 6, 8].map(|at| u16::from_ne_bytes([header[at], header[at + 1]]).into())
}
