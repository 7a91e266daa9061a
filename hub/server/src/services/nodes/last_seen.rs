//! Notes when each node was last connected. A node that stays connected costs a write only now and then.

use std::collections::HashSet;

use postern_model::{NodeId, Timestamp};

use super::Nodes;
use crate::base::error::Result;

/// If the hub dies and a node never returns, the node's time is too early by this much at most.
const SECONDS_BETWEEN_WRITES: i64 = 5 * 60;

/// The leader's last look.
#[derive(Default)]
pub struct Attendance {
    connected: HashSet<NodeId>,
    at: Timestamp,
    all_written_at: Timestamp,
}

impl Nodes {
    /// This is for the leader.
    pub async fn note_who_is_connected(&self) -> Result<()> {
        let connected: HashSet<NodeId> = {
            let fleet = self.fleet.read().await?;
            fleet
                .nodes(None)
                .filter(|node| self.is_connected(node))
                .map(|node| node.id.clone())
                .collect()
        };
        let now = self.clock.now();
        let mut last = self.attendance.lock().await;
        let writes_all = !(0..SECONDS_BETWEEN_WRITES).contains(&(now - last.all_written_at));
        let gone: Vec<&NodeId> = last.connected.difference(&connected).collect();
        let here: Vec<&NodeId> = connected
            .iter()
            .filter(|id| writes_all || !last.connected.contains(id))
            .collect();
        if gone.len() + here.len() > 0 {
            let mut tx = self.store.write().await?;
            tx.note_seen(&gone, last.at).await?;
            tx.note_seen(&here, now).await?;
            tx.commit().await?;
        }
        *last = Attendance {
            connected,
            at: now,
            all_written_at: if writes_all { now } else { last.all_written_at },
        };
        Ok(())
    }
}
