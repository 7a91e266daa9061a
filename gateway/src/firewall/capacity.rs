//! Decides which flows are evicted when the gateway's flow table is nearly full.
//!
//! A thread can end only its own nodes' flows. So flows are evicted ahead of need, at each tick, by thresholds that all
//! threads share. The fuller the table, the more valuable the flows that are evicted.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The kinds of flow that can be evicted, the least valuable first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evictable {
    Closed,
    Idle,
    /// The node's idlest flow, even if that is in use.
    Any,
}

#[derive(Clone, Copy, Debug)]
pub struct FlowLimits {
    pub per_node: usize,
    pub in_all: usize,
}

/// A stage of eviction. Above `mark`, in sixteenths of the limit, flows of the `evictable` kind are ended.
pub struct Stage {
    mark: usize,
    pub evictable: Evictable,
    only_past_share: bool,
}

pub const STAGES: [Stage; 4] = [
    Stage {
        mark: 12,
        evictable: Evictable::Closed,
        only_past_share: false,
    },
    Stage {
        mark: 13,
        evictable: Evictable::Idle,
        only_past_share: true,
    },
    Stage {
        mark: 15,
        evictable: Evictable::Idle,
        only_past_share: false,
    },
    Stage {
        mark: 15,
        evictable: Evictable::Any,
        only_past_share: true,
    },
];
/// The room above this mark is kept for nodes that are within their share.
const RESERVE_MARK: usize = 14;

/// Closed flows are also evicted when there are more flows than this. Each holds one of the 64,512 ports by which a
/// server can be reached.
const MAX_FLOWS_WITH_CLOSED: usize = 16_384;

/// The limits on flows, and the counts of flows and nodes across all threads.
pub struct Capacity {
    limits: FlowLimits,
    pub flows: AtomicUsize,
    pub nodes: AtomicUsize,
}

impl Capacity {
    pub fn new(limits: FlowLimits) -> Self {
        Self {
            limits,
            flows: 0.into(),
            nodes: 0.into(),
        }
    }

    /// Whether a node that has `held` flows may open another without evicting one.
    pub fn admits(&self, held: usize) -> bool {
        let limit = if self.is_past_share(held + 1) {
            self.mark(RESERVE_MARK)
        } else {
            self.limits.in_all
        };
        held < self.limits.per_node && self.flows.load(Relaxed) < limit
    }

    pub fn has_reached(&self, stage: &Stage) -> bool {
        let most = if stage.evictable == Evictable::Closed {
            MAX_FLOWS_WITH_CLOSED
        } else {
            usize::MAX
        };
        self.flows.load(Relaxed) > self.mark(stage.mark).min(most)
    }

    /// Whether a node that has `held` flows must evict one.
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
