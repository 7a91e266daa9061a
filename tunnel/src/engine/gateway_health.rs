//! How a node judges a gateway, with no help from the hub.

use std::time::{Duration, Instant};

/// A gateway is probed once a packet to it has gone unanswered for this long.
const PROBE_AFTER: Duration = Duration::from_millis(200);
/// A gateway counts as silent after this long and `TRIES` tries. Both are needed, so that a node which was itself
/// paused does not blame its gateway.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(900);
const TRIES: u8 = 3;
/// A gateway that has failed must then be healthy for this long, so that a flapping gateway gets no new flows.
const PROBATION: Duration = Duration::from_secs(15);
/// A gateway counts as dead after being silent for this long while another was not. When a node's own link comes back,
/// each gateway is retried within half of this time.
const GIVE_UP_AFTER: Duration = Duration::from_secs(8);

/// A gateway's state, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthState {
    Good,
    OnProbation,
    /// The gateway answers, and says that new flows should go elsewhere.
    Unready,
    Silent,
}

#[derive(Default)]
pub struct GatewayHealth {
    unanswered_since: Option<Instant>,
    tries: u8,
    is_silent: bool,
    is_unready: bool,
    failed_at: Option<Instant>,
    /// Since when the gateway has been silent while another was not.
    silent_alone_since: Option<Instant>,
    was_dead: bool,
    /// Whether the gateway may have restarted since `take_flows_lost` last reported that.
    may_have_restarted: bool,
}

impl GatewayHealth {
    pub fn note_sent(&mut self, now: Instant) {
        self.unanswered_since.get_or_insert(now);
    }

    /// Notes a message that a live gateway must answer: a probe or a handshake.
    pub fn note_try(&mut self, now: Instant) {
        self.note_sent(now);
        self.tries = self.tries.saturating_add(1);
    }

    pub fn note_heard(&mut self) {
        self.may_have_restarted |= self.is_silent;
        self.unanswered_since = None;
        self.tries = 0;
        self.is_silent = false;
        self.silent_alone_since = None;
    }

    /// Notes a handshake from the gateway, which initiates one with each node after a restart.
    pub fn note_initiation(&mut self) {
        self.may_have_restarted = true;
    }

    /// Returns true once for each time that the gateway may have lost the node's connections.
    pub fn take_flows_lost(&mut self, now: Instant) -> bool {
        let is_dead = self.is_dead(now);
        let has_just_died = is_dead && !self.was_dead;
        self.was_dead = is_dead;
        std::mem::take(&mut self.may_have_restarted) || has_just_died
    }

    pub fn is_silent(&self) -> bool {
        self.is_silent
    }

    pub fn note_readiness(&mut self, is_ready: bool) {
        self.is_unready = !is_ready;
    }

    /// Returns whether the gateway should be probed.
    pub fn tick(&mut self, now: Instant) -> bool {
        let waited = self
            .unanswered_since
            .map_or(Duration::ZERO, |since| now - since);
        self.is_silent |= waited >= SILENCE_TIMEOUT && self.tries >= TRIES;
        if self.is_silent || self.is_unready {
            self.failed_at = Some(now);
        }
        waited >= PROBE_AFTER
    }

    /// Returns whether the gateway has just become silent while another gateway is not.
    pub fn compare(&mut self, now: Instant, best: HealthState) -> bool {
        let since = self.silent_alone_since.take();
        self.silent_alone_since =
            (self.is_silent && best != HealthState::Silent).then(|| since.unwrap_or(now));
        since.is_none() && self.silent_alone_since.is_some()
    }

    /// Whether the gateway's open connections should be given up. Moving a connection resets it, so a short outage must
    /// not count.
    pub fn is_dead(&self, now: Instant) -> bool {
        self.silent_alone_since
            .is_some_and(|since| now - since >= GIVE_UP_AFTER)
    }

    pub fn state(&self, now: Instant) -> HealthState {
        match self.failed_at {
            _ if self.is_silent => HealthState::Silent,
            _ if self.is_unready => HealthState::Unready,
            Some(at) if now - at < PROBATION => HealthState::OnProbation,
            _ => HealthState::Good,
        }
    }
}
