//! Tells a gateway which pod is on which node.

use std::sync::Arc;
use std::time::Duration;

use postern_model::{ClusterName, GatewayId};
use tokio::sync::broadcast::error::TryRecvError;

use super::Gateways;
use crate::base::error::{Error, Result};
use crate::shared::node_api::{PlacedPod, PodEvent};
use crate::shared::outbox::Outbox;
use crate::shared::placements::News;

/// Each update wakes the gateway's packet threads, so a crowd of pods is sent together.
const BETWEEN_UPDATES: Duration = Duration::from_millis(20);

pub struct PodUpdate {
    pub cluster: ClusterName,
    /// Whether `placed` is all of the cluster's pods.
    pub is_complete: bool,
    pub placed: Vec<Arc<PlacedPod>>,
    pub removed_uids: Vec<String>,
}

impl Gateways {
    /// Runs until the gateway leaves, or is removed.
    pub async fn send_pods(&self, id: &GatewayId, outbox: Outbox<PodUpdate>) -> Result<()> {
        let (mut events, mut news) = self.placements.subscribe();
        loop {
            if self
                .fleet
                .read()
                .await?
                .gateways()
                .iter()
                .all(|gateway| gateway.id != *id)
            {
                return Err(Error::Unauthenticated("this gateway was removed".into()));
            }
            for update in together(std::mem::take(&mut events)) {
                outbox.send(update).await;
            }
            tokio::time::sleep(BETWEEN_UPDATES).await;
            let mut next = news.recv().await.or(Err(TryRecvError::Closed));
            while let Ok(event) = next {
                events.push(event);
                next = news.try_recv();
            }
            if !matches!(next, Err(TryRecvError::Empty)) {
                (events, news) = self.placements.subscribe();
            }
        }
    }
}

/// A UID is never used again, so the order within an update does not matter.
fn together(events: Vec<News>) -> Vec<PodUpdate> {
    let mut updates: Vec<PodUpdate> = Vec::new();
    for (cluster, event) in events {
        let is_complete = matches!(event, PodEvent::All(_));
        let mut update = updates
            .pop_if(|last| last.cluster == cluster && !is_complete)
            .unwrap_or(PodUpdate {
                cluster,
                is_complete,
                placed: Vec::new(),
                removed_uids: Vec::new(),
            });
        match event {
            PodEvent::All(pods) => update.placed = pods,
            PodEvent::Placed(pod) => update.placed.push(pod),
            PodEvent::Deleted(uid) => update.removed_uids.push(uid),
        }
        updates.push(update);
    }
    updates
}
