//! An operator's decision on one node or many.

use std::collections::HashMap;

use postern_model::{
    Actor, AuditAction, ClusterName, DepartureCause, Formation, NodeEvent, NodeId, NodeKind,
    NodeRecord, NodeState, Permission,
};
use postern_os::hash::fingerprint;
use postern_os::text::sanitize;
use postern_store::{ReadTx, WriteTx};

use super::removal::Line;
use super::{NodeView, Nodes};
use crate::base::error::{Error, Result};
use crate::shared::approval::approve;
use crate::shared::attempt::Attempt;
use crate::shared::pick::pick_pool;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Decision {
    Approve,
    Reject,
    Revoke,
    Forget,
    /// This and the next put nodes in line to leave. They go one at a time, with a check of health between.
    Remove,
    Replace,
    /// Takes nodes out of that line again.
    Keep,
}

pub struct DecideRequest {
    pub decision: Decision,
    /// Each is an id, a name or a prefix. It may end with `/` and the fingerprint that the operator looked at.
    pub nodes: Vec<String>,
    /// Every node of this pool is meant too.
    pub pool: Option<(ClusterName, String)>,
    pub reason: String,
}

impl Decision {
    fn action(self) -> AuditAction {
        match self {
            Self::Approve => AuditAction::Approved,
            Self::Reject => AuditAction::Rejected,
            Self::Revoke => AuditAction::Revoked,
            Self::Forget => AuditAction::Forgotten,
            Self::Remove | Self::Replace => AuditAction::InLineToLeave,
            Self::Keep => AuditAction::Kept,
        }
    }
}

impl Nodes {
    /// Changes every named node, or none. To repeat a decision changes nothing.
    pub async fn decide(&self, actor: &Actor, request: DecideRequest) -> Result<Vec<NodeView>> {
        let mut named: Vec<String> = request
            .nodes
            .iter()
            .map(|it| it.split('/').next().unwrap_or(it).into())
            .collect();
        named.extend(
            request
                .pool
                .iter()
                .map(|(cluster, pool)| format!("pool {pool} of cluster {cluster}")),
        );
        let subject = match (&named[..], &request.pool) {
            ([only], None) => only.clone(),
            (_, Some((cluster, _))) => cluster.to_string(),
            (several, None) => format!("{} nodes", several.len()),
        };
        let attempt =
            Attempt::new(&self.store, actor, request.decision.action(), &subject).asking_for(named);
        let nodes = attempt.run(self.carry_out(actor, request)).await?;
        self.views(actor, nodes.into_iter().map(Into::into).collect())
            .await
    }

    async fn carry_out(&self, actor: &Actor, request: DecideRequest) -> Result<Vec<NodeRecord>> {
        actor.require_somewhere(Permission::DecideOnNodes)?;
        let decision = request.decision;
        let permission = match decision {
            Decision::Approve | Decision::Reject | Decision::Revoke => Permission::DecideOnNodes,
            _ => Permission::RemoveNodes,
        };
        actor.require_somewhere(permission)?;
        if let Some((cluster, _)) = &request.pool {
            actor.require_in(permission, cluster)?;
        }
        if decision == Decision::Remove && !self.coordination.leads() {
            let clusters: Vec<_> = self
                .fleet
                .read()
                .await?
                .clusters()
                .map(|cluster| cluster.record.clone())
                .collect();
            self.cloud.refresh(&clusters).await;
        }
        let mut named = Vec::new();
        for wanted in &request.nodes {
            let (name, fingerprint) = wanted.split_once('/').unwrap_or((wanted, ""));
            let node = self.find(actor, name, decision == Decision::Forget).await?;
            actor.require_in(permission, &node.cluster)?;
            named.push((node.id.clone(), fingerprint));
        }

        let mut tx = self.store.write().await?;
        let mut nodes = read_nodes(&mut tx, &named, request.pool.as_ref()).await?;
        let note = sanitize(&request.reason)
            .map(|note| format!(": {note}"))
            .unwrap_or_default();
        let by_whom = format!("by {}{note}", actor.name());
        let mut line = Line::new(&self.cloud);
        let why = format!("`nodes {decision}` {by_whom}");
        for node in &mut nodes {
            match decision {
                Decision::Approve => self.approve(&mut tx, node, actor, &by_whom).await?,
                Decision::Reject | Decision::Revoke => {
                    cut_off(&mut tx, node, decision, actor, &by_whom).await?
                }
                Decision::Forget => self.forget(&mut tx, node, actor, &by_whom).await?,
                Decision::Remove => {
                    line.enter(&mut tx, node, DepartureCause::Remove, actor, &why)
                        .await?
                }
                Decision::Replace => {
                    line.enter(&mut tx, node, DepartureCause::Replace, actor, &why)
                        .await?
                }
                Decision::Keep => Line::leave(&mut tx, node, actor, &why)?,
            }
        }
        if matches!(
            decision,
            Decision::Remove | Decision::Replace | Decision::Keep
        ) {
            tx.save_progress_of(&Vec::from_iter(&nodes)).await?;
        }
        tx.commit().await?;
        let first_names: Vec<&str> = nodes
            .iter()
            .take(10)
            .map(|node| node.name.as_str())
            .collect();
        tracing::info!(nodes = first_names.join(" "), count = nodes.len(), by = actor.name(), %decision, "decided");
        Ok(nodes)
    }

    async fn approve(
        &self,
        tx: &mut WriteTx,
        node: &mut NodeRecord,
        actor: &Actor,
        by_whom: &str,
    ) -> Result<()> {
        actor.require_in(Permission::Approve(NodeKind::of(node)), &node.cluster)?;
        match node.state {
            NodeState::Pending => {
                approve(
                    tx,
                    node,
                    self.tunnel_range,
                    actor,
                    format!("approved {by_whom}"),
                )
                .await
            }
            NodeState::Approved | NodeState::Configured => Ok(()),
            _ => Err(wrong_state(
                node,
                "`postern nodes forget` lets it enrol again, pending",
            )),
        }
    }

    /// To forget the node that was asked to start etcd is to say that it is gone, and another node will be asked.
    async fn forget(
        &self,
        tx: &mut WriteTx,
        node: &NodeRecord,
        actor: &Actor,
        by_whom: &str,
    ) -> Result<()> {
        let formation = tx.progress(&node.cluster).await?.formation;
        let was_asked = matches!(formation, Formation::Chosen(choice) if choice.was_asked && choice.node_id == node.id);
        if was_asked && node.state != NodeState::Pending && self.presence.is_connected(&node.id) {
            return Err(Error::Conflict(format!(
                "node {} may be starting etcd, and a second node would start a second cluster; turn it off for good first",
                node.name
            )));
        }
        tx.audit(
            actor,
            AuditAction::Forgotten,
            &node.id,
            &format!("forgotten {by_whom}"),
        );
        Ok(tx.forget_node(node).await?)
    }
}

/// The nodes as they are stored now, each once, in the order of their names.
async fn read_nodes(
    tx: &mut ReadTx,
    named: &[(NodeId, &str)],
    pool: Option<&(ClusterName, String)>,
) -> Result<Vec<NodeRecord>> {
    let ids: Vec<NodeId> = named.iter().map(|(id, _)| id.clone()).collect();
    let mut nodes = tx.nodes_with_ids(&ids).await?;
    let by_id: HashMap<&NodeId, &NodeRecord> = nodes.iter().map(|node| (&node.id, node)).collect();
    for (id, shown) in named {
        let node = by_id
            .get(id)
            .ok_or_else(|| Error::NotFound(format!("node {id} has just been forgotten")))?;
        // A machine that enrols again keeps its id, and has another key.
        if !shown.is_empty()
            && node
                .enrolment_key
                .is_none_or(|key| fingerprint(&key) != *shown)
        {
            return Err(Error::Conflict(format!(
                "node {} has another key than {shown}; look again",
                node.name
            )));
        }
    }
    if let Some((cluster, pool)) = pool {
        pick_pool(&tx.cluster(cluster).await?.spec, pool)?;
        nodes.extend(
            tx.nodes_of_pool(cluster, pool)
                .await?
                .into_iter()
                .filter(|node| node.progress.departure.is_none()),
        );
    }
    nodes.sort_by_cached_key(|node| (node.name.clone(), node.id.clone()));
    nodes.dedup_by(|one, other| one.id == other.id);
    Ok(nodes)
}

/// Rejects a pending node, or revokes one that was admitted.
async fn cut_off(
    tx: &mut WriteTx,
    node: &mut NodeRecord,
    decision: Decision,
    actor: &Actor,
    by_whom: &str,
) -> Result<()> {
    actor.require_in(Permission::CutOff(NodeKind::of(node)), &node.cluster)?;
    if matches!(node.state, NodeState::Rejected | NodeState::Revoked) {
        return Ok(());
    }
    let (event, verb, advice) = match decision {
        Decision::Reject => (
            NodeEvent::Reject,
            "rejected",
            "`postern nodes revoke` cuts it off",
        ),
        _ => (
            NodeEvent::Revoke,
            "revoked",
            "`postern nodes reject` refuses it",
        ),
    };
    let action = node
        .apply(event, format!("{verb} {by_whom}"))
        .map_err(|_| wrong_state(node, advice))?;
    tx.audit(actor, action, &node.id, &node.reason);
    Ok(tx.save_node(node).await?)
}

fn wrong_state(node: &NodeRecord, advice: &str) -> Error {
    Error::Conflict(format!("node {} is {}; {advice}", node.name, node.state))
}
