//! Counts one node's repeated denials together, so that a retry loop is one record a minute.

use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_proto::text::now;
use postern_proto::v1::Flow;

use super::FlowLog;
use crate::roster::Member;

const WINDOW: Duration = Duration::from_secs(60);
/// Past this many kinds of denial in a window, the rest are counted as one kind.
const KINDS: usize = 1024;

pub struct Denials<K> {
    tallies: AHashMap<Option<K>, Tally>,
}

struct Tally {
    record: Flow,
    began: Instant,
    written: u64,
}

impl<K> Default for Denials<K> {
    fn default() -> Self {
        Self { tallies: AHashMap::new() }
    }
}

impl<K: Eq + std::hash::Hash> Denials<K> {
    /// Counts a denial of `kind`. The first in a window is described by `describe`.
    pub fn count(&mut self, kind: K, member: &Member, at: Instant, log: &FlowLog, describe: impl FnOnce(&mut Flow)) {
        let kind = Some(kind);
        let kind = if self.tallies.len() < KINDS || self.tallies.contains_key(&kind) { kind } else { None };
        let tally = self.tallies.entry(kind).or_insert_with_key(|kind| {
            let mut record = Flow { verdict: "denied".into(), count: 0, ..super::record(log.new_id(), member) };
            match kind {
                Some(_) => describe(&mut record),
                None => {
                    record.protocol = "other".into();
                    record.reason = format!("further denials, past the limit of {KINDS} kinds a minute for a node");
                }
            }
            Tally { record, began: at, written: 0 }
        });
        tally.record.count += 1;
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
