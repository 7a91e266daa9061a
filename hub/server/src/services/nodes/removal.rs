//! Puts nodes in line to leave. The reconciler does the rest.

use std::collections::{HashMap, HashSet};

use postern_cluster::Role;
use postern_model::{
    Actor, AuditAction, ClusterName, DepartureCause, NodeId, NodeRecord, NodeState,
};
use postern_store::{ReadTx, WriteTx};

use super::Nodes;
use crate::base::error::{Error, Result};
use crate::shared::cloud_cache::CloudCache;

const SECONDS_GONE_ARE_KEPT: i64 = 7 * 24 * 60 * 60;

/// The line, during one decision. The caller stores the nodes' progress afterwards, all at once.
pub struct Line<'a> {
    cloud: &'a CloudCache,
    /// By cluster and pool, the nodes that are to be removed and not replaced. A pool is read when it is first needed.
    removals: HashMap<(ClusterName, String), HashSet<NodeId>>,
}

impl<'a> Line<'a> {
    pub fn new(cloud: &'a CloudCache) -> Self {
        Self {
            cloud,
            removals: HashMap::new(),
        }
    }

    /// Refuses now what could never be done.
    pub async fn enter(
        &mut self,
        tx: &mut WriteTx,
        node: &mut NodeRecord,
        cause: DepartureCause,
        actor: &Actor,
        why: &str,
    ) -> Result<()> {
        if node.progress.departure.is_some() {
            return Ok(());
        }
        let name = &node.name;
        if cause == DepartureCause::Replace && node.instance.is_none() {
            return Err(Error::Conflict(format!(
                "node {name} is in no group that could launch another; `postern nodes remove` it, and join a new one"
            )));
        }
        if self.is_last_control_plane(tx, node).await? {
            return Err(Error::Conflict(format!(
                "node {name} is the last control plane; add another first"
            )));
        }
        if cause == DepartureCause::Remove {
            let cloud = self.cloud.last_seen(&node.cluster);
            let removals = self.removals_in_pool_of(tx, node).await?;
            removals.insert(node.id.clone());
            let group = node
                .instance
                .as_ref()
                .and_then(|instance| cloud.group(&instance.group));
            if group.is_some_and(|group| group.desired < group.min + removals.len()) {
                return Err(Error::Conflict(format!(
                    "without {name} its group would be below its minimum; lower that, or `postern nodes replace` it"
                )));
            }
        }
        tx.audit(actor, AuditAction::InLineToLeave, &node.id, why);
        node.progress.removal = Some((cause, why.into()));
        Ok(())
    }

    pub fn leave(tx: &mut WriteTx, node: &mut NodeRecord, actor: &Actor, why: &str) -> Result<()> {
        if node.progress.departure.is_some() {
            return Err(Error::Conflict(format!(
                "node {} has begun to leave, and cannot be kept",
                node.name
            )));
        }
        tx.audit(actor, AuditAction::Kept, &node.id, why);
        node.progress.removal = None;
        Ok(())
    }

    async fn is_last_control_plane(&mut self, tx: &mut ReadTx, node: &NodeRecord) -> Result<bool> {
        if node.role != Role::ControlPlane || node.state != NodeState::Configured {
            return Ok(false);
        }
        let removals = self.removals_in_pool_of(tx, node).await?;
        let stays = |other: &NodeRecord| {
            other.id != node.id
                && other.state == NodeState::Configured
                && !removals.contains(&other.id)
        };
        Ok(!tx.control_planes(&node.cluster).await?.iter().any(stays))
    }

    async fn removals_in_pool_of(
        &mut self,
        tx: &mut ReadTx,
        node: &NodeRecord,
    ) -> Result<&mut HashSet<NodeId>> {
        let pool = (node.cluster.clone(), node.pool.clone());
        if !self.removals.contains_key(&pool) {
            let mut nodes = tx.nodes_of_pool(&node.cluster, &node.pool).await?;
            nodes.retain(|node| matches!(node.progress.removal, Some((DepartureCause::Remove, _))));
            self.removals.insert(
                pool.clone(),
                nodes.into_iter().map(|node| node.id).collect(),
            );
        }
        Ok(self.removals.entry(pool).or_default())
    }
}

impl Nodes {
    /// Forgets the nodes that left a week ago. This is for the leader.
    pub async fn prune_gone(&self) -> Result<()> {
        let mut tx = self.coordination.write_as_leader().await?;
        let oldest = tx.steady_time().await? - SECONDS_GONE_ARE_KEPT;
        for node in tx.gone_nodes().await? {
            if node
                .progress
                .departure
                .as_ref()
                .is_none_or(|departure| departure.since < oldest)
            {
                tx.forget_node(&node).await?;
            }
        }
        Ok(tx.commit().await?)
    }
}
