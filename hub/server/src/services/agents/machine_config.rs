//! Releases a node's first machine config, which holds its cluster's keys.

use std::net::{IpAddr, Ipv4Addr};

use postern_cluster::Role;
use postern_model::{Actor, AuditAction, DepartureCause, NodeRecord, NodeState};
use postern_planner::Goal;
use secrecy::SecretString;

use super::Agents;
use super::identify::{AuthMethod, CheckedIdentity, NodeIdentity};
use crate::base::error::{Error, Result};

impl Agents {
    /// Only an approved node's enrolment key gets a config, and only until the node's credential is first used.
    pub async fn machine_config(
        &self,
        address: IpAddr,
        identity: Option<NodeIdentity>,
    ) -> Result<SecretString> {
        let checked = self.check_identity(identity, "", address)?;
        self.queue.run(|| self.release(checked, address)).await
    }

    async fn release(&self, identity: CheckedIdentity, address: IpAddr) -> Result<SecretString> {
        let (seen, mut node) = self.find_node(identity, address).await?;
        if seen.method == AuthMethod::Credential {
            return Err(denied(
                &node,
                "a node's credential brings back its tunnel, and never a config",
            ));
        }
        check_may_have_config(&node)?;
        let mut tx = self.store.read().await?;
        let cluster = tx.cluster(&node.cluster).await?;
        let control_planes = tx.control_planes(&node.cluster).await?;
        drop(tx);
        let mut applied = Goal::new(&cluster, &control_planes).map(|goal| goal.config_for(&node));
        node.progress.config.clone_from(&applied);
        let detour = detour(&node, &control_planes);
        let is_temporary = !detour.is_empty();
        let config = self
            .renderer
            .render(cluster, node.clone(), detour)
            .await?
            .map_err(|why| denied(&node, &why))?;

        // Rendering is too slow to hold the writer for, so the node is checked again.
        let mut tx = self.store.write().await?;
        let mut node = seen.check(tx.node(&seen.id).await?)?;
        check_may_have_config(&node)?;
        // Talos may have taken an earlier config. It is then not known which the node has, and a rollout mends that.
        // A rollout takes a detour out again, too.
        if is_temporary || (node.progress.config.is_some() && node.progress.config != applied) {
            applied
                .iter_mut()
                .for_each(|applied| applied.inputs.clear());
        }
        node.progress.config = applied;
        node.progress.configured_in = self.presence.boot_id(&node.id);
        tx.save_progress_of(&[&node]).await?;
        tx.audit(
            &Actor::Node(Some(address)),
            AuditAction::ConfigReleased,
            &node.id,
            &format!("to {address}"),
        );
        tx.commit().await?;
        Ok(config)
    }
}

/// The control planes by which a new one must find etcd, if the load balancer leads to none.
///
/// A group takes an instance out of its balancer before the terminate hook, and puts one in only after the launch hook.
fn detour(node: &NodeRecord, control_planes: &[NodeRecord]) -> Vec<Ipv4Addr> {
    let members = control_planes
        .iter()
        .filter(|it| it.state == NodeState::Configured && it.progress.was_healthy);
    let cause = |it: &NodeRecord| {
        it.progress
            .departure
            .as_ref()
            .map(|departure| departure.cause)
    };
    let is_balanced = |it: &NodeRecord| cause(it) < Some(DepartureCause::Terminating);
    if node.role != Role::ControlPlane || members.clone().any(is_balanced) {
        return Vec::new();
    }
    let alive = members.filter(|it| cause(it) != Some(DepartureCause::Dead));
    alive
        .filter_map(|it| Some(it.instance.as_ref()?.private_address))
        .collect()
}

/// Why an approved node must wait for its config, if it must.
pub(super) fn why_no_config(
    NodeRecord { role, progress, .. }: &NodeRecord,
) -> Option<&'static str> {
    match progress.departure {
        Some(_) => Some("it is leaving"),
        None => {
            (*role == Role::ControlPlane && !progress.may_join).then_some("etcd cannot take it yet")
        }
    }
}

fn check_may_have_config(node: &NodeRecord) -> Result<()> {
    if node.state != NodeState::Approved {
        return Err(denied(
            node,
            &format!("it is {} ({})", node.state, node.reason),
        ));
    }
    why_no_config(node).map_or(Ok(()), |why| Err(denied(node, why)))
}

fn denied(node: &NodeRecord, why: &str) -> Error {
    Error::Denied(format!("node {} gets no config: {why}", node.name))
}
