//! Says how a cluster is.

use std::sync::Arc;

use postern_model::{Actor, ClusterName, Permission};
use postern_planner::{CheckKind, Health, health};

use crate::base::error::Result;
use crate::shared::observer::{Observer, Purpose};

pub struct HealthChecks {
    pub observer: Arc<Observer>,
}

impl HealthChecks {
    /// This asks the nodes, and takes some seconds if one does not answer.
    pub async fn check(&self, actor: &Actor, cluster: &ClusterName) -> Result<Health> {
        actor.require(Permission::Read)?;
        let mut world = self.observer.load_world(cluster, Purpose::Reporting).await?;
        let remembered = self.observer.observe(&mut world, Purpose::Reporting).await?;
        let mut health = health(&world);
        if let Some(oldest) = remembered.values().flatten().min()
            && let Some(nodes) = health.checks.iter_mut().find(|check| check.kind == CheckKind::Nodes)
        {
            nodes.summary += &format!(" ({} as they were up to {} s ago)", remembered.len(), world.now - *oldest);
        }
        Ok(health)
    }
}
