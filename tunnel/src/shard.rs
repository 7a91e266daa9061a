//! Which thread has which peer.
//!
//! The kernel applies the same two rules, so each packet reaches its peer's thread with no hand-over, and in order.

use std::net::Ipv4Addr;

use nix::libc::{self, sock_filter};

pub const MAX_THREADS: usize = 64;

/// One thread's share of the peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub(crate) index: usize,
    pub(crate) count: usize,
}

impl Shard {
    pub const ALL: Self = Self { index: 0, count: 1 };

    /// Whether this shard owns a node. It goes by the low half of the address, since the kernel takes 16 bits of a
    /// steering program's answer.
    pub fn has(self, node: Ipv4Addr) -> bool {
        usize::from(node.to_bits() as u16) % self.count == self.index
    }

    /// Whether this shard owns a peer index. It goes by the top byte of the 24 bits that every datagram for a peer
    /// carries.
    pub(crate) fn has_index(self, peer: u32) -> bool {
        (peer >> 16) as usize % self.count == self.index
    }
}

/// [`Shard::has`] for a packet's destination, in eBPF. The TUN device takes the remainder itself.
pub(crate) const QUEUE_STEERING_PROGRAM: [[u8; 8]; 3] = {
    const R6_FROM_R1: u8 = if cfg!(target_endian = "little") {
        0x16
    } else {
        0x61
    };
    let [a, b, c, d] = 18_u32.to_ne_bytes();
    [
        [0xbf, R6_FROM_R1, 0, 0, 0, 0, 0, 0], // a load finds its packet in r6
        [0x28, 0, 0, 0, a, b, c, d],          // load the two bytes at 18
        [0x95, 0, 0, 0, 0, 0, 0, 0],          // return them
    ]
};

/// [`Shard::has_index`] for a datagram's receiver, in classic BPF. An initiation has none, and may go anywhere.
pub(crate) fn socket_of_a_datagram(count: usize) -> [sock_filter; 7] {
    const HANDSHAKE_RESPONSE: u32 = 2;
    let step = |code: u32, k: u32| sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    let load = |at: u32| step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, at);
    [
        load(0),
        sock_filter {
            jf: 2,
            ..step(libc::BPF_JMP | libc::BPF_JEQ, HANDSHAKE_RESPONSE)
        },
        load(11),
        step(libc::BPF_JMP | libc::BPF_JA, 1),
        load(7),
        step(libc::BPF_ALU | libc::BPF_MOD, count as u32),
        step(libc::BPF_RET | libc::BPF_A, 0),
    ]
}
