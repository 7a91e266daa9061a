//! Takes each backup as it falls due. The stored backups say when that is, so a restart changes nothing.

use std::collections::HashMap;
use std::time::Duration;

use postern_model::{Actor, ClusterName, Timestamp};
use postern_store::ReadTx;
use tokio::time::sleep;

use super::Backups;
use crate::base::error::Result;

const BETWEEN_LOOKS: Duration = Duration::from_secs(2);
const SECONDS_AFTER_A_FAILURE: i64 = 5 * 60;
/// A rollout is waiting for this one.
const SECONDS_AFTER_A_FAILURE_BEFORE_AN_UPGRADE: i64 = 30;

/// When one thing is to be backed up.
#[derive(Clone, Copy)]
enum Due {
    Every(i64),
    Now,
}

/// What the schedule remembers of one series.
#[derive(Clone, Copy, Default)]
struct Memory {
    /// When the latest backup was taken. Unset until they have been listed.
    latest: Option<Timestamp>,
    failed_at: Option<Timestamp>,
}

impl Backups {
    pub async fn follow_schedules(&self) {
        let mut known: HashMap<Option<ClusterName>, Memory> = HashMap::new();
        loop {
            sleep(BETWEEN_LOOKS).await;
            let all = self
                .schedules()
                .await
                .inspect_err(|cause| tracing::error!("no backup is taken: {cause}"));
            for (cluster, due) in all.unwrap_or_default() {
                self.take_if_due(
                    cluster.as_ref(),
                    due,
                    known.entry(cluster.clone()).or_default(),
                )
                .await;
            }
        }
    }

    async fn take_if_due(&self, cluster: Option<&ClusterName>, due: Due, memory: &mut Memory) {
        let pause = match due {
            Due::Every(every) => every.min(SECONDS_AFTER_A_FAILURE),
            Due::Now => SECONDS_AFTER_A_FAILURE_BEFORE_AN_UPGRADE,
        };
        // A time that lies ahead was noted while the clock was wrong, and holds nothing up.
        let is_within = |time: Option<Timestamp>, seconds: i64| {
            time.is_some_and(|time| (0..seconds).contains(&(self.clock.now() - time)))
        };
        if is_within(memory.failed_at, pause) {
            return;
        }
        if let Due::Every(every) = due {
            if is_within(memory.latest, every) {
                return;
            }
            // The very first backup waits a little, so that it is of something.
            let first = self.clock.now() - every + pause;
            memory.latest = self
                .note_latest_stored(cluster)
                .await
                .or(memory.latest)
                .or(Some(first));
            if is_within(memory.latest, every) {
                return;
            }
        }
        match self.take_and_record(&Actor::Hub, cluster).await {
            Ok(backup) => {
                *memory = Memory {
                    latest: Some(backup.created_at),
                    failed_at: None,
                }
            }
            Err(_) => memory.failed_at = Some(self.clock.now()),
        }
    }

    /// When the latest stored backup was taken, by this hub or another.
    async fn note_latest_stored(&self, cluster: Option<&ClusterName>) -> Option<Timestamp> {
        let at = self
            .list(&Actor::Hub, cluster)
            .await
            .ok()?
            .first()?
            .created_at;
        let note = async {
            let mut tx = self.store.write().await?;
            tx.note_latest_backup(cluster, at).await?;
            tx.commit().await
        };
        let _ = note.await;
        Some(at)
    }

    /// Each cluster is read by itself, so that a damaged one holds no other backup up.
    async fn schedules(&self) -> Result<Vec<(Option<ClusterName>, Due)>> {
        let mut all = Vec::from_iter(self.schedule.every.map(|every| (None, Due::Every(every))));
        let mut tx = self.store.read().await?;
        for name in tx.cluster_names().await? {
            // If the cluster cannot be read, the attempt fails and raises the alert.
            let due = schedule_of(&mut tx, &name).await.unwrap_or(Some(Due::Now));
            all.extend(due.map(|due| (Some(name), due)));
        }
        Ok(all)
    }
}

async fn schedule_of(tx: &mut ReadTx, name: &ClusterName) -> Result<Option<Due>> {
    let every = tx.cluster(name).await?.spec.backups.every;
    let progress = tx.progress(name).await?;
    let has_etcd = progress.formation.is_done() && !tx.control_planes(name).await?.is_empty();
    Ok(progress
        .backup_due
        .map(|_| Due::Now)
        .or(every.map(Due::Every))
        .filter(|_| has_etcd))
}
