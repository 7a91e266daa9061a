//! Counts one node's repeated denials and failures together, so that a retry loop is one record a minute.

use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_os::clock::now;
use postern_proto::v1::Flow;

use super::FlowLog;
use crate::roster::Member;

const WINDOW: Duration = Duration::from_secs(60);
/// Past this many kinds in a window, the rest are counted by their outcome alone.
const KINDS: usize = 1024;

const LANES: usize = 3;

pub struct Tallies<K> {
    tallies: AHashMap<(Outcome, Option<K>), Tally>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Denied,
    /// Denied, and let through by `mode: observe`.
    Observed,
    /// Allowed by the policy, but the look-up failed all the same.
    Failed,
}

struct Tally {
    record: Flow,
    began: Instant,
    written: u64,
    /// The events in each lane. The record's count is the highest.
    lanes: [u64; LANES],
}

impl<K> Default for Tallies<K> {
    fn default() -> Self {
        Self {
            tallies: AHashMap::new(),
        }
    }
}

impl<K: Eq + std::hash::Hash> Tallies<K> {
    /// Counts one more event of a kind. The first event in a window is described by `describe`.
    pub fn count(
        &mut self,
        event: (Outcome, K),
        member: &Member,
        at: Instant,
        log: &FlowLog,
        describe: impl FnOnce(&mut Flow),
    ) {
        self.count_in_lane(0, event, member, at, log, describe);
    }

    /// The same for events that come side by side, one in each lane, and together are one attempt.
    pub fn count_in_lane(
        &mut self,
        lane: usize,
        (outcome, kind): (Outcome, K),
        member: &Member,
        at: Instant,
        log: &FlowLog,
        describe: impl FnOnce(&mut Flow),
    ) {
        let key = (outcome, Some(kind));
        let key = if self.tallies.len() < KINDS || self.tallies.contains_key(&key) {
            key
        } else {
            (outcome, None)
        };
        let tally = self.tallies.entry(key).or_insert_with_key(|(_, kind)| {
            let mut record = Flow {
                verdict: if outcome == Outcome::Failed {
                    "allowed"
                } else {
                    "denied"
                }
                .into(),
                observed: outcome == Outcome::Observed,
                count: 0,
                ..super::record(log.new_id(), member)
            };
            match kind {
                Some(_) => describe(&mut record),
                None => {
                    let what = if outcome == Outcome::Failed {
                        "failed look-ups"
                    } else {
                        "denials"
                    };
                    record.protocol = "other".into();
                    record.code = Some(Flow::TOO_MANY_KINDS.into());
                    record.reason = format!(
                        "further {what}, past the limit of {KINDS} kinds a minute for a node"
                    );
                }
            }
            Tally {
                record,
                began: at,
                written: 0,
                lanes: [0; LANES],
            }
        });
        tally.lanes[lane] += 1;
        tally.record.count = tally.record.count.max(tally.lanes[lane]);
        tally.record.last_at = now();
    }

    /// Writes the counts that have grown, and forgets the windows that are over.
    pub fn flush(&mut self, member: &Member, at: Instant, log: &FlowLog) {
        self.tallies.retain(|_, tally| {
            if std::mem::replace(&mut tally.written, tally.record.count) != tally.record.count {
                log.write(member, &tally.record);
            }
            at - tally.began < WINDOW
        });
        if self.tallies.is_empty() {
            self.tallies.shrink_to_fit();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tallies.is_empty()
    }
}
