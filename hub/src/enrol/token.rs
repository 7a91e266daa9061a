//! Enrolment by a join token, and the way back for a machine that has lost its key.

use super::Applicant;
use crate::Core;
use crate::error::{Error, Result};
use crate::keys::hash;
use crate::store::{NodeProgress, NodeRecord, State, TokenRecord, Tx};

impl Core {
    pub(super) async fn enrol_by_token(&self, applicant: Applicant, token: &str) -> Result<String> {
        let mut tx = self.store.write().await?;
        if let Some(known) = tx.node_with_enrolment_key(&applicant.key).await? {
            return Ok(known.id);
        }
        let (token, mut earlier) = match self.failed_install(&mut tx, &applicant, token).await? {
            Some((token, node)) => (token, Some(node)),
            None => (crate::ops::use_token(&mut tx, token).await?, None),
        };
        let denied = |why: &str| Error::Denied(format!("join token {} is for {why}", token.id));
        let (cluster, pool) = token.pool.as_ref().ok_or_else(|| denied("a gateway, not a node"))?;
        let cluster = tx.cluster(cluster).await?;
        let pool = cluster.spec.pool(pool).ok_or_else(|| denied("a pool that is gone"))?;

        let mut node = NodeRecord::new(&cluster.spec.name, pool);
        if let Some(name) = &token.node {
            node.name = pool.node(name).ok_or_else(|| denied("a node that is gone from the file"))?.name.clone();
            earlier = tx.node_named(&node.cluster, name).await?;
        }
        match earlier {
            Some(earlier) if earlier.state == State::Gone => tx.forget_node(&earlier).await?,
            Some(earlier) if self.may_begin_again(&earlier) => node = begin_again(earlier),
            Some(NodeRecord { name, state, .. }) => {
                let is =
                    if matches!(state, State::Rejected | State::Revoked) { state.to_string() } else { "in use".into() };
                return Err(denied(&format!(
                    "node {name}, which is {is}; `postern nodes remove {name}` frees the name"
                )));
            }
            None => {}
        }
        node.token_id = Some(token.id.clone());
        self.add_node(tx, node, pool, applicant, &format!("by join token {}", token.id)).await
    }

    /// A machine whose install failed boots again with no key, and with the token that it has already spent.
    async fn failed_install(
        &self,
        tx: &mut Tx,
        applicant: &Applicant,
        token: &str,
    ) -> Result<Option<(TokenRecord, NodeRecord)>> {
        let is_spent = |token: &TokenRecord| matches!(token.fault(postern_os::clock::now()), Some("used" | "expired"));
        let Some(token) = tx.token_with(&hash(token)).await?.filter(is_spent) else { return Ok(None) };
        let mut nodes = tx.nodes_of_token(&token.id).await?;
        nodes.retain(|node| node.address == Some(applicant.address));
        let may_be_it = |node: &NodeRecord| node.role != postern_cluster::Role::Host && self.may_begin_again(node);
        Ok(nodes.pop().filter(|node| nodes.is_empty() && may_be_it(node)).map(|node| (token, node)))
    }

    /// One that has been healthy may only be rebooting, and would be cut off for good.
    fn may_begin_again(&self, node: &NodeRecord) -> bool {
        matches!(node.state, State::Pending | State::Approved | State::Configured)
            && node.progress.departure.is_none()
            && !node.progress.was_healthy
            && self.presence.agents.get(&node.id).is_none()
    }
}

/// The same record, with nothing left that the earlier key or credential could use.
fn begin_again(node: NodeRecord) -> NodeRecord {
    let (generation, progress) = (node.generation + 1, NodeProgress::default());
    NodeRecord { state: State::Pending, generation, wireguard_key: None, tunnel_address: None, progress, ..node }
}
