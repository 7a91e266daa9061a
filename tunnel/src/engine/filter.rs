//! The hook by which the gateway decides what passes.

use std::time::Instant;

/// Sees every IPv4 packet in the clear, on its peer's thread. It must not block.
pub trait Filter: Send + 'static {
    /// Whether a packet that a peer sent, from its own address, may go on.
    fn admit_from_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool;

    /// Whether a packet may go to a peer. The packet may be many TCP segments in one, with its checksum unfinished.
    fn admit_to_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool;

    /// Called a few times a second, and after each change to the engine.
    fn tick(&mut self, _now: Instant, _injected: &mut Injected) {}
}

/// Packets that a filter creates, such as resets. They are not filtered.
#[derive(Debug, Default)]
pub struct Injected {
    pub to_peers: Vec<Vec<u8>>,
    pub to_host: Vec<Vec<u8>>,
}

pub struct Unfiltered;

impl Filter for Unfiltered {
    fn admit_from_peer(&mut self, _: &[u8], _: Instant, _: &mut Injected) -> bool {
        true
    }

    fn admit_to_peer(&mut self, _: &[u8], _: Instant, _: &mut Injected) -> bool {
        true
    }
}
