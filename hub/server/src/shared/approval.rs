//! Approves a node, for an operator or for a rule.

use postern_model::{Actor, NodeEvent, NodeRecord, TunnelRange};
use postern_store::WriteTx;

use crate::base::error::Result;

/// Gives the node its tunnel address. The node also fills a vacancy in its pool, if there is one.
pub async fn approve(
    tx: &mut WriteTx,
    node: &mut NodeRecord,
    range: TunnelRange,
    actor: &Actor,
    reason: String,
) -> Result<()> {
    let action = node.apply(NodeEvent::Approve, reason)?;
    node.tunnel_address = Some(tx.next_tunnel_address(range).await?);
    let mut progress = tx.progress(&node.cluster).await?;
    if let Some(filled) = progress
        .vacancies
        .iter()
        .position(|vacancy| vacancy.pool == node.pool)
    {
        progress.vacancies.remove(filled);
        tx.save_progress(&node.cluster, &progress).await?;
    }
    tx.audit(actor, action, &node.id, &node.reason);
    Ok(tx.save_node(node).await?)
}
