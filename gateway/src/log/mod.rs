//! The flow log. Writing to it never waits: a reader that falls behind loses records, and they are counted.

mod tallies;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use postern_os::clock::now;
use postern_proto::v1::Flow;
pub use tallies::{Outcome, Tallies};
use tokio::sync::mpsc;

use crate::roster::Member;

/// A rule can list any number of ports and sources, and the hub has a limit on a record.
pub const LONGEST_RULE: usize = 400;
/// How many records wait for each reader.
const BUFFER: usize = 32_768;
/// Past this many records in a second, a node leaves the last quarter of a buffer to the others.
const SHARE: u32 = 500;

#[derive(Clone)]
pub struct FlowLog {
    /// The next record id. It starts at random, so that ids differ across gateways and restarts.
    next_id: Arc<AtomicU64>,
    /// The id of this gateway, for each record.
    pub gateway: Option<String>,
    readers: Vec<(mpsc::Sender<Flow>, Losses)>,
}

pub struct Reader {
    pub records: mpsc::Receiver<Flow>,
    pub losses: Losses,
}

/// How many records a reader has lost. Clones share the count.
#[derive(Clone, Default)]
pub struct Losses(Arc<AtomicU64>);

impl Default for FlowLog {
    fn default() -> Self {
        Self {
            next_id: Arc::new(fastrand::u64(..).into()),
            gateway: None,
            readers: Vec::new(),
        }
    }
}

impl FlowLog {
    pub fn add_reader(&mut self) -> Reader {
        let (sender, records) = mpsc::channel(BUFFER);
        let losses = Losses::default();
        self.readers.push((sender, losses.clone()));
        Reader { records, losses }
    }

    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn write(&self, member: &Member, record: &Flow) {
        let is_past_share = member.recent_records.fetch_add(1, Ordering::Relaxed) >= SHARE;
        for (reader, losses) in &self.readers {
            match reader
                .try_reserve()
                .ok()
                .filter(|_| !is_past_share || reader.capacity() >= BUFFER / 4)
            {
                Some(room) => room.send(Flow {
                    gateway: self.gateway.clone(),
                    ..record.clone()
                }),
                None => losses.add(1),
            }
        }
    }
}

impl Losses {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A record of something that `member` did just now, to fill in.
pub fn record(id: u64, member: &Member) -> Flow {
    Flow {
        id: format!("{id:016x}"),
        cluster: member.cluster.clone(),
        node: member.name.clone(),
        node_id: member.id.clone(),
        pool: member.pool.get().cloned(),
        count: 1,
        started_at: now(),
        last_at: now(),
        ..Flow::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_falls_behind_loses_the_busiest_nodes_records_and_they_are_counted() {
        let mut log = FlowLog::default();
        let slow = log.add_reader();
        let mut quick = log.add_reader();
        let [busy, quiet] =
            ["busy", "quiet"].map(|name| Member::new(name, name, "c", [198, 18, 0, 2].into()));
        for member in std::iter::repeat_n(&busy, BUFFER).chain([&quiet]) {
            log.write(member, &record(0, member));
            quick.records.try_recv().unwrap();
        }
        assert_eq!(
            (
                slow.records.len(),
                slow.losses.total(),
                quick.losses.total()
            ),
            (BUFFER / 4 * 3 + 1, BUFFER as u64 / 4, 0)
        );
    }
}
