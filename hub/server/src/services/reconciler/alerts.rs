//! Raises the alerts that a pass over a cluster finds cause for.

use std::collections::HashSet;

use postern_model::{Alert, AlertKind, DepartureCause, NodeState, Timestamp};
use postern_planner::{Node, World, quorum_risk};

use crate::base::coordination::Coordination;
use crate::base::error::Result;
use crate::shared::policies::registry_denied;

/// Most replacements are approved sooner.
const SECONDS_PENDING: i64 = 10;
/// Longer than a reboot takes.
const SECONDS_AT_RISK: i64 = 5 * 60;

#[derive(Default)]
pub struct RaisedAlerts {
    /// Those that the last pass found, which need not be stored again.
    raised: HashSet<Alert>,
    at_risk_since: Option<Timestamp>,
    /// Until etcd has been seen to be safe, an alert from before a restart may still be open.
    is_known_safe: bool,
}

impl RaisedAlerts {
    /// `has_asked` is whether the nodes were asked in this pass.
    pub async fn raise(
        &mut self,
        coordination: &Coordination,
        world: &World,
        has_asked: bool,
    ) -> Result<()> {
        let mut alerts: Vec<(Alert, String)> = world
            .nodes
            .iter()
            .flat_map(|node| about_node(world, node))
            .collect();
        let quorum = Alert::new(AlertKind::QuorumAtRisk, &world.cluster.name, "");
        let mut is_safe_again = false;
        if has_asked {
            let risk = quorum_risk(world);
            is_safe_again = risk.is_none() && !self.is_known_safe;
            self.is_known_safe = risk.is_none();
            self.at_risk_since = risk.as_ref().and(self.at_risk_since.or(Some(world.now)));
            alerts.extend(
                risk.filter(|_| self.is_risk_lasting(world))
                    .map(|why| (quorum.clone(), why)),
            );
        }

        let all = alerts.iter().map(|(alert, _)| alert.clone()).collect();
        alerts.retain(|(alert, _)| !self.raised.contains(alert));
        if is_safe_again || !alerts.is_empty() {
            let mut tx = coordination.write_as_leader().await?;
            for (alert, message) in &alerts {
                tx.raise(alert, message).await?;
            }
            if is_safe_again {
                tx.resolve(&quorum).await?;
            }
            tx.commit().await?;
        }
        self.raised = all;
        Ok(())
    }

    fn is_risk_lasting(&self, world: &World) -> bool {
        let is_dead = |node: &Node| {
            node.record
                .progress
                .departure
                .as_ref()
                .is_some_and(|it| it.cause == DepartureCause::Dead)
        };
        world.etcd_candidates().any(is_dead)
            || self
                .at_risk_since
                .is_some_and(|since| world.now - since >= SECONDS_AT_RISK)
    }
}

fn about_node(
    world: &World,
    Node {
        record,
        seen,
        denied,
        ..
    }: &Node,
) -> Vec<(Alert, String)> {
    let cluster = &world.cluster.name;
    if record.state == NodeState::Pending && world.now - record.created_at >= SECONDS_PENDING {
        let alert = Alert::new(
            AlertKind::NodePending,
            cluster,
            &format!("{}/{}", record.id, record.generation),
        );
        return vec![(
            alert,
            format!("node {} waits for approval: {}", record.name, record.reason),
        )];
    }
    let event = seen
        .as_ref()
        .ok()
        .and_then(|seen| seen.trouble.as_ref())
        .map_or("", |trouble| &trouble.event);
    let pulled_from = denied.iter().filter(|host| event.contains(*host));
    pulled_from
        .map(|name| match name.split_once('/') {
            Some((registry, _)) => registry_denied(cluster, registry, &record.name, Some(name)),
            None => registry_denied(cluster, name, &record.name, None),
        })
        .collect()
}
