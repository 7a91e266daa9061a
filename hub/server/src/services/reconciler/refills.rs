//! Has groups launch the instances that they lack, where they do not by themselves.

use std::collections::HashMap;

use postern_cloud::GroupName;
use postern_model::{Actor, AuditAction, Timestamp, cloud_scope};
use postern_planner::{World, due_refills, finished_refills};

use crate::base::coordination::Coordination;
use crate::base::error::Result;
use crate::shared::cloud_cache::CloudCache;

/// A scale set takes four changes a minute.
const SECONDS_BETWEEN_CALLS: i64 = 20;

/// When each group that still lacks instances was last asked.
#[derive(Default)]
pub struct Refills(HashMap<GroupName, Timestamp>);

impl Refills {
    pub async fn carry_out(
        &mut self,
        coordination: &Coordination,
        cloud: &CloudCache,
        world: &World,
    ) -> Result<()> {
        let cluster = &world.cluster.name;
        let Some(scope) = cloud_scope(&world.cluster.spec) else {
            return Ok(());
        };
        let due = due_refills(world);
        self.0.retain(|name, at| {
            world.now - *at < SECONDS_BETWEEN_CALLS || due.iter().any(|(other, _)| *other == name)
        });
        for (group, size) in due {
            match self.0.get(group) {
                Some(at) if world.now - *at < SECONDS_BETWEEN_CALLS => continue,
                Some(_) => {}
                None => {
                    let mut tx = coordination.write_as_leader().await?;
                    tx.audit(
                        &Actor::Hub,
                        AuditAction::GroupRefilled,
                        cluster,
                        &format!("{group} is asked for {size} instances"),
                    );
                    tx.commit().await?;
                }
            }
            self.0.insert(group.clone(), world.now);
            if let Err(cause) = cloud
                .clouds
                .get(scope.provider)?
                .refill(&scope, group, size)
                .await
            {
                tracing::warn!(%group, %cluster, "{cause}");
            }
        }
        for group in finished_refills(world) {
            let mut tx = coordination.write_as_leader().await?;
            let mut progress = tx.progress(cluster).await?;
            // A step of this very pass may have added to it.
            if progress.refills.remove(group).as_ref() == world.progress.refills.get(group) {
                tx.save_progress(cluster, &progress).await?;
                tx.commit().await?;
            }
        }
        Ok(())
    }
}
