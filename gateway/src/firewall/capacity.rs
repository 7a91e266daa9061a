//! Which flows give way when the gateway as a whole runs short of room.
//!
//! A thread can end only its own nodes' flows. So room is made ahead of need, at each tick, by marks that all threads
//! share: the fuller the table, the dearer the flows that go.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a node gives up, the cheapest first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evictable {
    Closed,
    Idle,
    /// Its idlest flow, even if that is in use.
    Any,
}

#[derive(Clone, Copy, Debug)]
pub struct FlowLimits {
    pub per_node: usize,
    pub in_all: usize,
}

/// Above `mark`, in sixteenths of the limit, such flows are ended.
pub struct Stage {
    mark: usize,
    pub evictable: Evictable,
    only_past_share: bool,
}

pub const STAGES: [Stage; 4] = [
    Stage { mark: 12, evictable: Evictable::Closed, only_past_share: false },
    Stage { mark: 13, evictable: Evictable::Idle, only_past_share: true },
    Stage { mark: 15, evictable: Evictable::Idle, only_past_share: false },
    Stage { mark: 15, evictable: Evictable::Any, only_past_share: true },
];
/// The room above this mark is kept for nodes that are within their share.
const RESERVE_MARK: usize = 14;

/// Closed flows also go above this many. Each holds one of the 64,512 ports by which a server can be reached.
const MOST_WITH_CLOSED_ONES: usize = 16_384;

/// Counted on every thread together.
pub struct Capacity {
    limits: FlowLimits,
    pub flows: AtomicUsize,
    pub nodes: AtomicUsize,
}

impl Capacity {
    pub fn new(limits: FlowLimits) -> Self {
        Self { limits, flows: 0.into(), nodes: 0.into() }
    }

    /// Whether a node that has `held` flows may open another, and end none.
    pub fn admits(&self, held: usize) -> bool {
        let limit = if self.is_past_share(held + 1) { self.mark(RESERVE_MARK) } else { self.limits.in_all };
        held < self.limits.per_node && self.flows.load(Relaxed) < limit
    }

    pub fn has_reached(&self, stage: &Stage) -> bool {
        let most = if stage.evictable == Evictable::Closed { MOST_WITH_CLOSED_ONES } else { usize::MAX };
        self.flows.load(Relaxed) > self.mark(stage.mark).min(most)
    }

    /// Whether a node that has `held` flows must give one up.
    pub fn takes_from(&self, held: usize, stage: &Stage) -> bool {
        self.has_reached(stage) && (!stage.only_past_share || self.is_past_share(held))
    }

    fn is_past_share(&self, held: usize) -> bool {
        held > self.limits.in_all / self.nodes.load(Relaxed).max(1)
    }

    fn mark(&self, sixteenths: usize) -> usize {
        (self.limits.in_all as u128 * sixteenths as u128).div_ceil(16) as usize
    }
}
