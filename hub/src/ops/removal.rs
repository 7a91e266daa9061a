//! Putting nodes in line to leave. The reconciler does the rest.

use postern_os::clock::now;
use postern_proto::v1::Decision;

use crate::Core;
use crate::error::{Error, Result};
use crate::reconcile::depart;
use crate::store::{Actor, Cause, Departure, NodeRecord, State, Tx};

/// Of EC2's two minutes.
const SECONDS_AFTER_SPOT_NOTICE: i64 = 90;
const SECONDS_GONE_ARE_KEPT: i64 = 7 * 24 * 60 * 60;

impl Core {
    /// For `Remove`, `Replace` and `Keep`.
    pub(super) async fn queue(
        &self,
        tx: &mut Tx,
        node: &mut NodeRecord,
        decision: Decision,
        actor: &Actor,
        why: String,
    ) -> Result<()> {
        let cause = match decision {
            _ if node.progress.departure.is_some() && decision != Decision::Keep => return Ok(()),
            Decision::Remove => Some(Cause::Remove),
            Decision::Replace => Some(Cause::Replace),
            _ => None,
        };
        self.check_removal(tx, node, cause).await?;
        tx.audit(actor, if cause.is_some() { "in line to leave" } else { "kept" }, &node.id, &why).await?;
        node.progress.removal = cause.map(|cause| (cause, why));
        tx.save_node_progress(node).await
    }

    /// A node's word is enough, since it can only ever be about itself.
    pub async fn note_spot_notice(&self, id: &str) -> Result<()> {
        let mut tx = self.store.write().await?;
        let is_news = |node: &NodeRecord| {
            node.instance.is_some()
                && node.state.is_admitted()
                && node.progress.departure.as_ref().is_none_or(|it| it.cause < Cause::Spot)
        };
        let Some(record) = tx.node(id).await?.filter(is_news) else { return Ok(()) };
        let (mut node, mut progress) = (record.clone(), tx.progress(&record.cluster).await?);
        let drain = tx.cluster(&record.cluster).await?.spec.rollout.drain.min(SECONDS_AFTER_SPOT_NOTICE);
        let departure = Departure::new(Cause::Spot, "its agent reports a Spot notice".into(), now(), drain);
        if let Some((action, detail)) =
            depart(&record, &departure, record.progress.departure.is_none(), &mut progress, &mut node.progress)
        {
            tx.audit(&Actor::new("node", node.address), action, id, &detail).await?;
        }
        tx.save_progress(&node.cluster, &progress).await?;
        tx.save_node_progress(&node).await?;
        tx.commit().await
    }

    pub async fn prune(&self) -> Result<()> {
        let mut tx = self.store.write().await?;
        for node in tx.gone_nodes(None).await? {
            if node.progress.departure.as_ref().is_none_or(|departure| now() - departure.since > SECONDS_GONE_ARE_KEPT)
            {
                tx.forget_node(&node).await?;
            }
        }
        tx.prune_alerts().await?;
        tx.commit().await
    }

    /// Refuses now what could never be done.
    async fn check_removal(&self, tx: &mut Tx, node: &NodeRecord, cause: Option<Cause>) -> Result<()> {
        let (name, others) = (&node.name, tx.nodes(Some(&node.cluster)).await?);
        let group = node.instance.as_ref().and_then(|instance| self.clouds.group(&node.cluster, &instance.group));
        let is_removed = |other: &&NodeRecord| {
            other.pool == node.pool && other.id != node.id && matches!(other.progress.removal, Some((Cause::Remove, _)))
        };
        let stays = |other: &&NodeRecord| {
            other.role == node.role && other.id != node.id && other.state == State::Configured && !is_removed(other)
        };
        let is_last = node.role == postern_cluster::Role::ControlPlane
            && node.state == State::Configured
            && !others.iter().any(|other| stays(&other));
        let why = match cause {
            None if node.progress.departure.is_some() => format!("node {name} has begun to leave, and cannot be kept"),
            Some(Cause::Replace) if node.instance.is_none() => {
                format!(
                    "node {name} is in no group that could launch another; `postern nodes remove` it, and join a new one"
                )
            }
            Some(_) if is_last => format!("node {name} is the last control plane; add another first"),
            Some(Cause::Remove)
                if group.is_some_and(|group| group.desired <= group.min + others.iter().filter(is_removed).count()) =>
            {
                format!(
                    "without {name} its group would be below its minimum; lower that, or `postern nodes replace` it"
                )
            }
            _ => return Ok(()),
        };
        Err(Error::Conflict(why))
    }
}
