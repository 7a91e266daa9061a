//! How a gateway that has restarted gets its nodes back: it sends a handshake to each node's last endpoint.
//!
//! An idle node would not notice the restart for minutes. Busy nodes all retry at once, and most of their handshakes
//! are dropped. The gateway's own handshakes go at a rate that it can handle, and any WireGuard answers them.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

pub const TRIES: u8 = 6;
/// Long enough for a slow answer, which the next handshake would invalidate.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Where a node was last heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LastEndpoints {
    /// The node's address in the tunnel.
    pub node: Ipv4Addr,
    pub remote: SocketAddr,
    /// Which of the gateway's addresses the node sent to.
    pub local: Option<IpAddr>,
}

/// Pending handshakes in the order in which they are due, so every node has its first try before any has its second.
#[derive(Default)]
pub struct ReconnectQueue(VecDeque<Reconnect>);

pub struct Reconnect {
    pub index: u32,
    due: Option<Instant>,
    tries: u8,
}

impl ReconnectQueue {
    pub fn add(&mut self, index: u32) {
        self.0.push_front(Reconnect {
            index,
            due: None,
            tries: 0,
        });
    }

    pub fn has_due(&self, now: Instant) -> bool {
        self.0
            .front()
            .is_some_and(|reconnect| reconnect.due.is_none_or(|due| now >= due))
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Reconnect> {
        if self.has_due(now) {
            self.0.pop_front()
        } else {
            None
        }
    }

    pub fn note_try(&mut self, Reconnect { index, tries, .. }: Reconnect, now: Instant) {
        if tries + 1 < TRIES {
            self.0.push_back(Reconnect {
                index,
                due: Some(now + RETRY_INTERVAL),
                tries: tries + 1,
            });
        }
    }
}
