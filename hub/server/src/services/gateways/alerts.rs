//! Raises an alert for each gateway that stays lost, and resolves it when that gateway is back or removed.

use std::collections::HashMap;

use postern_model::{Alert, AlertKind, GatewayId, GatewayRecord, Timestamp};

use super::Gateways;
use crate::base::error::Result;

/// Longer than a gateway takes to restart, or to find another hub.
const SECONDS_LOST: i64 = 30;

/// What the leader last saw of each gateway.
pub type Sightings = HashMap<GatewayId, Sighting>;

#[derive(Clone, Copy, PartialEq)]
pub enum Sighting {
    Serving,
    LostSince(Timestamp),
    Reported,
}

impl Gateways {
    /// This is for the leader.
    pub async fn alert_on_lost(&self) -> Result<()> {
        let now = self.clock.now();
        let gateways = self.fleet.read().await?.gateways().to_vec();
        for gateway in gateways {
            let trouble = self.trouble_with(&gateway);
            let before = self.sightings.lock().get(&gateway.id).copied();
            let sighting = match (&trouble, before) {
                (None, _) => Sighting::Serving,
                (Some(_), None | Some(Sighting::Serving)) => Sighting::LostSince(now),
                (Some(_), Some(Sighting::LostSince(since))) if now - since < SECONDS_LOST => {
                    Sighting::LostSince(since)
                }
                (Some(_), _) => Sighting::Reported,
            };
            if before != Some(sighting) && !matches!(sighting, Sighting::LostSince(_)) {
                let mut tx = self.store.write().await?;
                match &trouble {
                    Some(message) => tx.raise(&gateway_lost(&gateway.id), message).await?,
                    None => tx.resolve(&gateway_lost(&gateway.id)).await?,
                }
                tx.commit().await?;
            }
            self.sightings.lock().insert(gateway.id, sighting);
        }
        Ok(())
    }

    /// A gateway that is drained, or whose place another has taken, is not missed.
    fn trouble_with(&self, gateway: &GatewayRecord) -> Option<String> {
        let endpoint = gateway.endpoint.filter(|_| gateway.drained_at.is_none())?;
        let why = match self.presence.gateways.get(&gateway.id) {
            Some(status) if status.is_ready => return None,
            Some(status) => status
                .problem
                .clone()
                .unwrap_or("it is still starting".into()),
            None => "it is not connected".into(),
        };
        Some(format!(
            "gateway {} at {endpoint} is lost: {why}",
            gateway.id
        ))
    }
}

pub fn gateway_lost(id: &GatewayId) -> Alert {
    Alert {
        kind: AlertKind::GatewayLost,
        cluster: None,
        subject: id.to_string(),
    }
}
