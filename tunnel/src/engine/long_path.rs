//! Whether the path between a node and its gateway carries [long packets](crate::offload), and how long.
//!
//! An end sends them only on a lease of under a second, from the last long probe that crossed both ways. So a path that
//! narrows, or a peer that stops taking them, loses packets for no longer. A node renews the lease only while it moves
//! enough for the probes to be cheap beside that.

use std::time::{Duration, Instant};

/// What the tunnel leaves of the MTUs of AWS, of GCP, and of Azure's accelerated networking.
pub const LENGTHS: [u16; 3] = [8921, 8816, 3820];

/// It outlasts one lost probe.
const LEASE: Duration = Duration::from_millis(650);
/// A little less than a tick.
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// The bytes between two ticks that make a probe worth its cost: 8 Mbit/s.
const BULK: u64 = 256 << 10;
/// After this many lost probes in a row the path is taken to be narrow, and is tried again only now and then.
const MISSES: u8 = 3;
const NARROW_PROBE_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct LongPath {
    /// The length that last crossed, and when.
    proof: Option<(u16, Instant)>,
    /// These and the rest are a node's alone: when it last looked, and how many bytes it had moved by then.
    looked: Option<(Instant, u64)>,
    had_bulk: bool,
    is_unanswered: bool,
    /// Whether the last probe was sent under a lease.
    was_leased: bool,
    misses: u8,
}

#[derive(Default)]
pub struct Round {
    pub lengths_to_try: &'static [u16],
    /// Whether a probe was lost while long packets were in use. The path may have narrowed for all packets.
    pub is_in_doubt: bool,
}

impl LongPath {
    /// The longest packet that may be sent now.
    pub fn lease(&self, now: Instant) -> Option<u16> {
        self.proof
            .filter(|(_, at)| now - *at < LEASE)
            .map(|(len, _)| len)
    }

    /// What the path carried when it was last tried.
    pub fn last_known(&self) -> Option<u16> {
        self.proof.map(|(len, _)| len).filter(|_| self.misses == 0)
    }

    /// Notes that a probe has crossed both ways, and returns whether that renews the lease.
    pub fn note_proof(&mut self, len: u16, now: Instant) -> bool {
        let renews = LENGTHS.contains(&len) && self.lease(now) <= Some(len);
        if renews {
            self.proof = Some((len, now));
            self.is_unanswered = false;
            self.misses = 0;
        }
        renews
    }

    /// Whether bulk has begun since the last look. It is then probed for at once, as many downloads end within a tick.
    pub fn has_new_bulk(&self, bytes: u64) -> bool {
        !self.had_bulk && !self.is_unanswered && self.misses < MISSES && self.has_bulk(bytes)
    }

    fn has_bulk(&self, bytes: u64) -> bool {
        self.looked
            .is_some_and(|(_, earlier)| bytes - earlier >= BULK)
    }

    /// What a node is to do now. `bytes` is all that it has sent to this gateway and received from it.
    pub fn next(&mut self, now: Instant, bytes: u64) -> Round {
        let interval = if self.misses < MISSES {
            PROBE_INTERVAL
        } else {
            NARROW_PROBE_INTERVAL
        };
        if self.looked.is_some_and(|(at, _)| now - at < interval) && !self.has_new_bulk(bytes) {
            return Round::default();
        }
        let has_bulk = self.has_bulk(bytes);
        let earlier = self.looked.replace((now, bytes));
        // Bulk that has just stopped may have been stopped by the path.
        let is_wanted =
            std::mem::replace(&mut self.had_bulk, has_bulk) || has_bulk || earlier.is_none();
        let was_lost = std::mem::replace(&mut self.is_unanswered, is_wanted);
        self.misses = self.misses.saturating_add(was_lost.into());

        let lease = self.lease(now);
        let was_leased = std::mem::replace(&mut self.was_leased, lease.is_some());
        let no_shorter = LENGTHS.partition_point(|len| Some(*len) >= lease);
        Round {
            lengths_to_try: if is_wanted {
                &LENGTHS[..no_shorter]
            } else {
                &[]
            },
            is_in_doubt: was_lost && was_leased && self.misses == 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(250);

    /// A path whose probes have been answered at `len` through two ticks of bulk. Returns it, the time and its bytes.
    fn leased(len: u16) -> (LongPath, Instant, u64) {
        let (mut path, mut now) = (LongPath::default(), Instant::now());
        for tick in 0..3 {
            now += TICK;
            path.next(now, tick * BULK);
            path.note_proof(len, now);
        }
        (path, now, 2 * BULK)
    }

    #[test]
    fn a_download_that_stops_dead_casts_doubt_once_however_late_the_ticks_come() {
        for delay in [Duration::ZERO, Duration::from_millis(200)] {
            let (mut path, now, bytes) = leased(8921);
            let doubts =
                [1, 2, 3, 4].map(|tick| path.next(now + delay + TICK * tick, bytes).is_in_doubt);
            assert_eq!(doubts, [false, true, false, false]);
        }
    }

    #[test]
    fn a_lease_moves_up_and_ends_with_the_bulk_that_renews_it() {
        let (mut path, now, bytes) = leased(3820);
        assert_eq!(path.next(now + TICK, bytes + BULK).lengths_to_try, LENGTHS);
        assert!(path.note_proof(8816, now + TICK) && !path.note_proof(3820, now + TICK));
        assert_eq!(
            path.next(now + TICK * 2, bytes + BULK).lengths_to_try,
            [8921, 8816]
        );
        path.note_proof(8816, now + TICK * 2);
        assert!(
            path.next(now + TICK * 3, bytes + BULK)
                .lengths_to_try
                .is_empty()
        );
        assert_eq!(
            (path.lease(now + TICK * 5), path.last_known()),
            (None, Some(8816))
        );
    }
}
