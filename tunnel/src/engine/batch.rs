//! Gathers datagrams into runs that the kernel sends in one call (GSO). A run has one path, and every datagram but the
//! last has the same size.

use super::{Path, Wire};

/// The largest UDP payload, and the most segments that every kernel accepts in one send.
const MAX_BYTES: usize = 65_507;
const MAX_DATAGRAMS: usize = 64;

pub struct Batch {
    buffer: Box<[u8]>,
    path: Option<Path>,
    stride: usize,
    len: usize,
}

impl Default for Batch {
    fn default() -> Self {
        // boringtun panics on a short buffer. This leaves room for any packet or handshake after a full run.
        Self {
            buffer: vec![0; 2 << 16].into(),
            path: None,
            stride: 0,
            len: 0,
        }
    }
}

impl Batch {
    /// Adds a datagram of `size` bytes, which `write` makes in place.
    ///
    /// With no session WireGuard makes a handshake or nothing instead, so `write` returns the length that it wrote.
    pub fn push(
        &mut self,
        path: Path,
        size: usize,
        wire: &mut impl Wire,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) {
        let fits = self.path == Some(path)
            && size <= self.stride
            && self.len.is_multiple_of(self.stride)
            && self.len + size <= MAX_BYTES.min(self.stride * MAX_DATAGRAMS);
        if !fits {
            self.flush(wire);
            self.path = Some(path);
            self.stride = size;
        }
        let slot = &mut self.buffer[self.len..];
        match write(slot) {
            0 => {}
            written if written == size => self.len += size,
            written => wire.send(path, &slot[..written], written),
        }
    }

    pub fn flush(&mut self, wire: &mut impl Wire) {
        if let Some(path) = self.path.take().filter(|_| self.len > 0) {
            wire.send(path, &self.buffer[..self.len], self.stride);
        }
        self.len = 0;
    }
}
