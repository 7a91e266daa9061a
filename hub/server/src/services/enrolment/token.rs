//! Enrolment by a join token, and the way back for a machine that has lost its key.

use postern_cluster::Role;
use postern_model::{
    NodeEvent, NodeId, NodeRecord, NodeState, TokenPurpose, TokenRecord, TokenState,
};
use postern_os::hash::sha256_hex;
use postern_store::ReadTx;

use super::{Applicant, Enrolment};
use crate::base::error::{Error, Result};
use crate::shared::join_tokens::use_token;

impl Enrolment {
    pub(super) async fn enrol_by_token(&self, applicant: Applicant, token: &str) -> Result<NodeId> {
        let mut tx = self.store.write().await?;
        if let Some(known) = tx.node_with_enrolment_key(&applicant.key).await? {
            return Ok(known.id);
        }
        let (token, mut earlier) =
            match self.find_failed_install(&mut tx, &applicant, token).await? {
                Some((token, node)) => (token, Some(node)),
                None => (use_token(&mut tx, token).await?, None),
            };
        let denied = |why: &str| Error::Denied(format!("join token {} is for {why}", token.id));
        let TokenPurpose::Node {
            cluster,
            pool,
            name,
        } = &token.purpose
        else {
            return Err(denied("a gateway, not a node"));
        };
        let cluster = tx.cluster(cluster).await?;
        let pool = cluster
            .spec
            .pool(pool)
            .ok_or_else(|| denied("a pool that is gone"))?;

        let mut node = NodeRecord::new(&cluster.name, pool, tx.now());
        if let Some(name) = name {
            node.name = pool
                .node(name)
                .ok_or_else(|| denied("a node that is gone from the file"))?
                .name
                .clone();
            earlier = tx.node_named(&node.cluster, name).await?;
        }
        match earlier {
            Some(earlier) if earlier.state == NodeState::Gone => tx.forget_node(&earlier).await?,
            Some(earlier) if self.may_enrol_again(&earlier) => {
                node = earlier;
                node.apply(NodeEvent::EnrolAgain, String::new())?;
            }
            Some(NodeRecord { name, state, .. }) => {
                let is = if state.is_final() {
                    state.into()
                } else {
                    "in use"
                };
                return Err(denied(&format!(
                    "node {name}, which is {is}; `postern nodes remove {name}` frees the name"
                )));
            }
            None => {}
        }
        node.token_id = Some(token.id.clone());
        self.add_node(
            tx,
            node,
            pool,
            applicant,
            &format!("by join token {}", token.id),
        )
        .await
    }

    /// A machine whose install failed boots again with no key, and with the token that it has already spent.
    async fn find_failed_install(
        &self,
        tx: &mut ReadTx,
        applicant: &Applicant,
        token: &str,
    ) -> Result<Option<(TokenRecord, NodeRecord)>> {
        let now = tx.now();
        let is_spent = |token: &TokenRecord| {
            matches!(token.state(now), TokenState::Used | TokenState::Expired)
        };
        let Some(token) = tx
            .token_with_hash(&sha256_hex(token))
            .await?
            .filter(is_spent)
        else {
            return Ok(None);
        };
        let mut nodes = tx.nodes_of_token(&token.id).await?;
        nodes.retain(|node| node.address == Some(applicant.address));
        let Ok([node]) = <[NodeRecord; 1]>::try_from(nodes) else {
            return Ok(None);
        };
        Ok((node.role != Role::Host && self.may_enrol_again(&node)).then_some((token, node)))
    }

    /// A node that has been healthy may only be rebooting, and would be cut off for good.
    fn may_enrol_again(&self, node: &NodeRecord) -> bool {
        !node.state.is_final()
            && node.progress.departure.is_none()
            && !node.progress.was_healthy
            && !self.presence.is_connected(&node.id)
    }
}
