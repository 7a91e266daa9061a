//! Remembers the first fragments that passed lately, so that the rest of each datagram can follow.

use std::collections::VecDeque;

use super::flow::Key;
use super::packet::{Datagram, Packet};

const DATAGRAMS: usize = 64;

#[derive(Default)]
pub struct Fragments {
    /// The datagrams whose first fragment has passed, the latest first.
    firsts: VecDeque<(Datagram, Key)>,
    /// How many entries of `firsts` came since the last sweep.
    new: usize,
}

impl Fragments {
    /// Remembers a first fragment. Call this for any packet that has passed as part of a flow.
    pub fn note(&mut self, packet: &Packet<'_>, key: Key) {
        if let Some(datagram) = packet.datagram() {
            self.firsts.truncate(DATAGRAMS - 1);
            self.firsts.push_front((datagram, key));
            self.new += 1;
        }
    }

    /// The flow of the first fragment that `packet` follows.
    pub fn flow_of(&self, packet: &Packet<'_>) -> Option<Key> {
        self.firsts
            .iter()
            .find(|(datagram, _)| Some(*datagram) == packet.datagram())
            .map(|(_, key)| *key)
    }

    /// A datagram's fragments come within microseconds, and an old id must not stay a way out.
    pub fn sweep(&mut self) {
        self.firsts.truncate(std::mem::take(&mut self.new));
    }
}
