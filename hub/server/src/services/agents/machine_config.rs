//! Releases a node's first machine config, which holds its cluster's keys.

use std::net::IpAddr;

use postern_cluster::Role;
use postern_model::{Actor, AuditAction, NodeRecord, NodeState};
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
        let config = self
            .renderer
            .render(cluster, node.clone())
            .await?
            .map_err(|why| denied(&node, &why))?;

        // Rendering is too slow to hold the writer for, so the node is checked again.
        let mut tx = self.store.write().await?;
        let mut node = seen.check(tx.node(&seen.id).await?)?;
        check_may_have_config(&node)?;
        // Talos may have taken an earlier config. It is then not known which the node has, and a rollout mends that.
        if node.progress.config.is_some() && node.progress.config != applied {
            applied
                .iter_mut()
                .for_each(|applied| applied.inputs.clear());
        }
        node.progress.config = applied;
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
