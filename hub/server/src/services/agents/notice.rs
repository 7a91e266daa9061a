//! A cloud's notice that it will take an instance away, as the instance's agent relays it.

use postern_model::{Actor, Departure, DepartureCause, NodeId, NodeRecord};
use postern_planner::begin_departure;

use super::Agents;
use crate::base::error::Result;

/// Of the five minutes that are the shortest terminate notice.
const TERMINATE_DRAIN_SECONDS: i64 = 4 * 60;

#[derive(Clone, Copy)]
pub enum Notice {
    Spot,
    /// Someone has asked for the instance to be deleted.
    Terminate,
}

impl Agents {
    /// A node's word is enough, since it can only ever be about itself.
    pub(super) async fn heed(&self, id: &NodeId, notice: Notice) -> Result<()> {
        let (cause, why) = match notice {
            Notice::Spot => (DepartureCause::Spot, "its agent reports a Spot notice"),
            Notice::Terminate => (
                DepartureCause::Terminating,
                "its agent reports a terminate notice",
            ),
        };
        let is_news = |node: &NodeRecord| {
            // A listing may have shown the deletion first, and cannot tell how long there is.
            let is_known = |it: &Departure| it.cause > cause;
            node.instance.is_some()
                && node.state.is_admitted()
                && !node.progress.departure.as_ref().is_some_and(is_known)
        };
        let mut tx = self.store.write().await?;
        let Some(record) = tx.node(id).await?.filter(is_news) else {
            return Ok(());
        };
        let mut node = record.clone();
        let mut progress = tx.progress(&node.cluster).await?;
        let cluster = tx.cluster(&node.cluster).await?;
        let seconds = match notice {
            Notice::Spot => cluster.spec.provider().facts().spot_drain_seconds,
            Notice::Terminate => TERMINATE_DRAIN_SECONDS,
        };
        let departure = Departure::new(
            cause,
            why.into(),
            tx.now(),
            cluster.spec.rollout.drain.min(seconds),
        );
        let earlier = record.progress.departure.as_ref();
        let event = begin_departure(
            &record,
            &departure,
            earlier.is_none(),
            &mut progress,
            &mut node.progress,
        );
        if let Some(event) = event.filter(|_| earlier.is_none_or(|it| it.cause < cause)) {
            tx.audit(&Actor::Node(node.address), event.action, id, &event.detail);
        }
        tx.save_progress(&node.cluster, &progress).await?;
        tx.save_progress_of(&[&node]).await?;
        Ok(tx.commit().await?)
    }
}
