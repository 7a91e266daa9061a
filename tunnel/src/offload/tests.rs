//! Splitting and merging, against packets and checksums that etherparse builds.

use std::io::IoSlice;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, TcpOptionElement};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::checksum;

const LONG: Limits = Limits {
    mtu: 1420,
    long: Some(8921),
};

#[derive(Clone, Debug)]
struct Burst {
    port: u16,
    id: u16,
    seq: u32,
    timestamps: bool,
    push: bool,
    segment_size: usize,
    payload: Vec<u8>,
}

impl Burst {
    fn packet(&self, index: usize, payload: &[u8], push: bool) -> Vec<u8> {
        let mut ip =
            Ipv4Header::new(0, 64, IpNumber::TCP, [198, 18, 0, 2], [192, 0, 2, 1]).unwrap();
        ip.identification = self.id.wrapping_add(index as u16);
        let seq = self.seq.wrapping_add((index * self.segment_size) as u32);
        let mut tcp = PacketBuilder::ip(IpHeaders::Ipv4(ip, Default::default()))
            .tcp(self.port, 443, seq, 512)
            .ack(7);
        if push {
            tcp = tcp.psh();
        }
        if self.timestamps {
            tcp = tcp.options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
        }
        let mut packet = Vec::new();
        tcp.write(&mut packet, payload).unwrap();
        packet
    }

    /// What the kernel hands over with offloads off.
    fn segments(&self) -> Vec<Vec<u8>> {
        let chunks = self.payload.chunks(self.segment_size);
        let last = chunks.len() - 1;
        chunks
            .enumerate()
            .map(|(index, chunk)| self.packet(index, chunk, self.push && index == last))
            .collect()
    }

    /// What the kernel hands over with offloads on.
    fn frame(&self) -> Vec<u8> {
        let mut packet = self.packet(0, &self.payload, self.push);
        leave_checksum_to_device(&mut packet, TCP_CHECKSUM);
        let header = Header {
            flags: NEEDS_CHECKSUM,
            gso_type: GSO_TCPV4,
            headers_len: (packet.len() - self.payload.len()) as u16,
            segment_size: self.segment_size as u16,
            checksum_start: 20,
            checksum_offset: TCP_CHECKSUM as u16,
        };
        [&header.encode()[..], &packet].concat()
    }
}

fn leave_checksum_to_device(packet: &mut [u8], offset: usize) {
    let partial = checksum::fold(checksum::pseudo_header(packet, packet.len() - 20));
    put(packet, 20 + offset, &partial.to_ne_bytes());
}

fn burst() -> impl Strategy<Value = Burst> {
    let near_wrap = prop_oneof![any::<u32>(), u32::MAX - 3000..];
    (
        1..3u16,
        any::<u16>(),
        near_wrap,
        any::<[bool; 2]>(),
        1..1400usize,
        1..65_000usize,
        any::<u8>(),
    )
        .prop_map(
            |(port, id, seq, [timestamps, push], segment_size, len, salt)| {
                let payload = (0..len.min(segment_size * 100))
                    .map(|i| (i % 251) as u8 ^ salt)
                    .collect();
                Burst {
                    port,
                    id,
                    seq,
                    timestamps,
                    push,
                    segment_size,
                    payload,
                }
            },
        )
}

fn split_all(frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    split_to(1500, frames)
}

fn split_to(mtu: usize, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    split_within(Limits { mtu, long: None }, frames)
}

fn split_within(limits: Limits, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    for mut frame in frames {
        split(&mut frame, limits, |packet| packets.push(packet.to_vec()));
    }
    packets
}

fn merge_all(enabled: bool, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    let mut deliver = |slices: &[IoSlice<'_>]| {
        frames.push(slices.iter().flat_map(|s| s.iter().copied()).collect())
    };
    let mut merger = Merger::new(if enabled {
        Merging::TcpAndUdp
    } else {
        Merging::Nothing
    });
    for packet in packets {
        assert!(merger.slot().len() > usize::from(u16::MAX));
        put(merger.slot(), 0, packet);
        merger.commit(packet.len(), &mut deliver);
    }
    merger.flush(&mut deliver);
    frames
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn splitting_gives_the_packets_that_no_offload_would(burst in burst()) {
        prop_assert_eq!(split_all([burst.frame()]), burst.segments());
    }

    #[test]
    fn on_a_narrow_path_segments_are_what_a_smaller_mss_would_give(burst in burst(), mtu in 516..1420usize) {
        let segment_size = burst.segment_size.min(mtu - burst.packet(0, &[], false).len());
        prop_assert_eq!(split_to(mtu, [burst.frame()]), Burst { segment_size, ..burst }.segments());
    }

    /// The last split does what the far end's kernel would.
    #[test]
    fn on_any_path_long_packets_come_out_as_the_segments_that_went_in(
        bursts in vec(burst(), 1..4), mtu in 516..=1420usize, long in 0..=9000usize,
    ) {
        let frames = || bursts.iter().map(Burst::frame);
        let packets = split_within(Limits { mtu, long: Some(long) }, frames());
        prop_assert!(packets.iter().all(|packet| packet.len() <= mtu.max(long)));
        prop_assert_eq!(split_all(merge_all(true, &packets)), split_to(mtu, frames()));
    }

    #[test]
    fn a_damaged_long_packet_gets_no_new_checksum_and_a_lost_one_leaves_only_its_gap(
        burst in burst(), which in any::<prop::sample::Index>(), byte in any::<prop::sample::Index>(),
    ) {
        let mut packets = split_within(LONG, [burst.frame()]);
        let which = which.index(packets.len());
        let [before, after] = [&packets[..which], &packets[which + 1..]].map(|run| split_all(merge_all(true, run)));
        *byte.get_mut(&mut packets[which]) ^= 0x04;
        let mut frames = merge_all(true, &packets);
        let damaged = [&[0; HEADER_LEN][..], &packets[which]].concat();
        prop_assert_eq!(frames.extract_if(.., |frame| *frame == damaged).count(), 1);
        prop_assert_eq!(split_all(frames), [before, after].concat());
    }

    #[test]
    fn a_single_segment_is_cut_too_unless_it_is_corrupt(burst in burst(), mtu in 516..1300usize) {
        let burst = Burst { payload: vec![7; 1360], segment_size: mtu - burst.packet(0, &[], false).len(), ..burst };
        let mut frame = [&[0; HEADER_LEN][..], &burst.packet(0, &burst.payload, burst.push)].concat();
        prop_assert_eq!(split_to(mtu, [frame.clone()]), burst.segments());
        frame[500] ^= 1;
        prop_assert_eq!(split_to(mtu, [frame.clone()]), [&frame[HEADER_LEN..]]);
    }

    #[test]
    fn merging_gives_the_frame_that_the_kernel_would(burst in burst()) {
        let segments = burst.segments();
        prop_assume!((2..=64).contains(&segments.len()));
        prop_assert_eq!(merge_all(true, &segments), [burst.frame()]);
    }

    /// The bytes that are damaged here are under a checksum, so a merge that hid the damage would show.
    #[test]
    fn offloads_on_and_off_deliver_the_same_bytes_through_loss_reordering_and_damage(
        bursts in vec(burst(), 1..4),
        mishaps in vec((0..3, any::<prop::sample::Index>(), any::<prop::sample::Index>()), 0..6),
    ) {
        let mut packets: Vec<_> = bursts.iter().flat_map(Burst::segments).collect();
        for (kind, a, b) in mishaps {
            let first = a.index(packets.len());
            let second = b.index(packets.len());
            match kind {
                0 if packets.len() > 1 => drop(packets.remove(first)),
                1 => packets.swap(first, second),
                _ => *b.get_mut(&mut packets[first]) ^= 0x04,
            }
        }
        prop_assert_eq!(merge_all(false, &packets).len(), packets.len());
        prop_assert_eq!(&split_all(merge_all(false, &packets)), &packets);
        prop_assert_eq!(&split_all(merge_all(true, &packets)), &packets);
    }

    #[test]
    fn a_checksum_left_to_the_device_is_completed(payload in vec(any::<u8>(), 0..1400)) {
        let mut expected = Vec::new();
        PacketBuilder::ipv4([198, 18, 0, 2], [192, 0, 2, 1], 64).udp(5, 53).write(&mut expected, &payload).unwrap();
        let mut packet = expected.clone();
        leave_checksum_to_device(&mut packet, 6);
        let header = Header { flags: NEEDS_CHECKSUM, checksum_start: 20, checksum_offset: 6, ..Header::default() };
        prop_assert_eq!(split_all([[&header.encode()[..], &packet].concat()]), [expected]);
    }

    #[test]
    fn a_malformed_frame_never_yields_more_than_it_held(
        burst in burst(),
        len in 0..200usize,
        noise in vec((0..50usize, any::<u8>()), 0..4),
    ) {
        let mut frame = burst.frame();
        noise.into_iter().for_each(|(at, byte)| frame[at] = byte);
        frame.truncate(len);
        prop_assert!(split_all([frame]).iter().all(|packet| packet.len() + HEADER_LEN <= len));
    }
}

#[test]
fn udp_is_merged_while_it_is_one_flow_of_one_size_and_sound() {
    let datagram = |port: u16, payload: &[u8]| {
        let mut packet = Vec::new();
        PacketBuilder::ipv4([198, 18, 0, 2], [192, 0, 2, 1], 64)
            .udp(port, 53)
            .write(&mut packet, payload)
            .unwrap();
        packet
    };
    let mut corrupt = datagram(6, b"ghi");
    corrupt[29] ^= 1;
    let rest = [
        datagram(5, b"j"),
        datagram(5, b"kl"),
        datagram(6, b"mno"),
        corrupt,
        datagram(6, b""),
        datagram(6, b""),
    ];
    let frames = merge_all(
        true,
        &[
            &[b"abc", b"def", &b"gh"[..]].map(|it| datagram(5, it))[..],
            &rest,
        ]
        .concat(),
    );

    let mut merged = datagram(5, b"abcdefgh");
    leave_checksum_to_device(&mut merged, 6);
    let header = Header {
        flags: NEEDS_CHECKSUM,
        gso_type: 5,
        headers_len: 28,
        segment_size: 3,
        checksum_start: 20,
        checksum_offset: 6,
    };
    assert_eq!(frames[0], [&header.encode()[..], &merged].concat());
    assert_eq!(
        frames[1..],
        rest.map(|packet| [&[0; HEADER_LEN][..], &packet].concat())
    );
}

fn full_burst(segment_size: usize, segments: usize) -> Burst {
    Burst {
        port: 1,
        id: 0,
        seq: 0,
        timestamps: true,
        push: false,
        segment_size,
        payload: vec![7; segment_size * segments],
    }
}

/// A frame of full segments from the first node.
pub fn full_frame(segments: usize) -> Vec<u8> {
    full_burst(1368, segments).frame()
}

#[test]
fn six_full_segments_share_a_packet_and_the_kernel_gets_one_frame_again() {
    let burst = full_burst(1368, 47);
    let packets = split_within(LONG, [burst.frame()]);
    assert_eq!(packets.len(), 8);
    assert_eq!(merge_all(true, &packets), [burst.frame()]);
}

#[test]
fn a_peer_cannot_have_a_long_packet_cut_into_crumbs() {
    for (claimed, pieces) in [(0, 1), (1, 1), (511, 1), (512, 16), (8192, 1), (65_535, 1)] {
        let burst = full_burst(8192, 1);
        let mut packet = burst.packet(0, &burst.payload, false);
        long::mark(&mut packet, claimed);
        let (ip, tcp) = packet.split_at_mut(IP);
        checksum::fill(ip, IP_CHECKSUM, 0);
        checksum::fill(tcp, TCP_CHECKSUM, checksum::pseudo_header(ip, tcp.len()));
        assert_eq!(
            split_to(9000, merge_all(true, &[packet])).len(),
            pieces,
            "{claimed}"
        );
    }
}
