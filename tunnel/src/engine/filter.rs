//! The hook by which the gateway decides what passes, and a node says where each flow comes from.

use std::net::Ipv4Addr;
use std::time::Instant;

use super::Label;

/// Sees every IPv4 packet in the clear, on its peer's thread. It must not block.
pub trait Filter: Send + 'static {
    /// Whether a packet that a peer sent, from its own address, may go on.
    fn admit_from_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool;

    /// Whether a packet may go to a peer. The packet may be many TCP segments in one, with its checksum unfinished.
    fn admit_to_peer(&mut self, packet: &[u8], now: Instant, injected: &mut Injected) -> bool;

    /// On a node, the label to send ahead of an admitted `packet`. `frame` is the same with its offload header.
    fn label(&mut self, _packet: &[u8], _frame: &[u8], _now: Instant) -> Labelling {
        Labelling::None
    }

    /// On a gateway, takes a label from the node at this address.
    fn take_label(
        &mut self,
        _node: Ipv4Addr,
        _label: Label,
        _now: Instant,
        _injected: &mut Injected,
    ) {
    }

    /// Called a few times a second, and after each change to the engine.
    fn tick(&mut self, _now: Instant, _injected: &mut Injected) {}
}

pub enum Labelling {
    None,
    Ahead(Label),
    /// The filter has kept the frame, and will put it into [`Injected::labelled`].
    Later,
}

/// Packets that a filter creates, such as resets. They are not filtered.
#[derive(Debug, Default)]
pub struct Injected {
    pub to_peers: Vec<Vec<u8>>,
    pub to_host: Vec<Vec<u8>>,
    /// Frames that waited for their labels.
    pub labelled: Vec<(Label, Vec<u8>)>,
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
