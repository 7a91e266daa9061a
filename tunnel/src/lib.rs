//! WireGuard over a TUN device, and the routes and firewall around it.
//!
//! [`Engine`] turns packets into datagrams and back, and does no I/O. [`Tunnel`] runs one for each [`Shard`] of the
//! peers, on a thread of its own between a [`Tun`] and a [`Socket`].
//! The agent and the gateway differ only in their peers and their [`Filter`].

mod checksum;
mod engine;
mod error;
mod key;
pub mod net;
mod offload;
mod run;
mod segment;
mod shard;
mod tun;
mod udp;

pub use engine::{
    Engine, Filter, Injected, Label, Labelling, LastEndpoints, Opening, Peer, PeerStats, Unfiltered,
};
pub use error::Error;
pub use key::{PrivateKey, PublicKey};
pub use run::Tunnel;
pub use shard::{MAX_THREADS, Shard};
pub use tun::Tun;
pub use udp::{Socket, enlarge_buffers};

/// The types needed to run an [`Engine`] on other I/O than a [`Tunnel`]'s.
pub mod drive {
    pub use crate::engine::{HandshakeGate, Identity, Initiation, Path, PeerInitiation, Wire};
    pub use crate::offload::{HEADER_LEN, Merging};
    pub use crate::run::TICK;
}

/// What the fuzz targets need to split, merge and read packets without a TUN device.
pub mod fuzzing {
    pub use crate::engine::Probe;
    pub use crate::offload::{HEADER_LEN, Limits, Merger, Merging, split};
}

/// The tunnel's MTU: 1500, less WireGuard's framing inside IPv6. A larger one would not help, since the internet's is
/// 1500. Where a path is wider, a packet in the tunnel holds several segments.
pub const MTU: u16 = 1420;
