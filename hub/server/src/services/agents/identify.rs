//! Finds out which node is calling. A hub that was restored from a backup also takes back the nodes that it missed.

use std::borrow::Borrow;
use std::net::IpAddr;

use postern_cluster::Role;
use postern_model::{
    Actor, Alert, AlertKind, AuditAction, ClusterName, ClusterRecord, NodeId, NodeRecord, NodeState,
};
use postern_planner::Goal;
use postern_store::{ReadTx, Setting};

use super::Agents;
use crate::base::error::{Error, Result};
use crate::base::keys::Purpose;
use crate::shared::node_auth::KeyProof;
use crate::shared::signed_claims::SignedClaims;

/// What a caller shows, to say that it is a node.
pub enum NodeIdentity {
    Key(KeyProof),
    Credential(String),
}

/// An identity whose signature is good. The store has not been asked yet.
pub enum CheckedIdentity {
    Key {
        key: [u8; 32],
        voucher: Option<Box<SignedClaims>>,
    },
    Credential(Box<SignedClaims>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum AuthMethod {
    EnrolmentKey,
    Credential,
}

/// A caller that has shown which node it is.
pub struct Authenticated {
    pub id: NodeId,
    pub cluster: ClusterName,
    pub method: AuthMethod,
    generation: i64,
}

impl Authenticated {
    /// Takes the node as it is now, and gives it back if what the caller showed is still good.
    pub fn check<N: Borrow<NodeRecord>>(&self, node: Option<N>) -> Result<N> {
        let node = node.filter(|node| node.borrow().generation == self.generation);
        let node = node.ok_or_else(|| Error::NotFound("the hub has forgotten this node".into()))?;
        let NodeRecord { name, state, .. } = node.borrow();
        if *state == NodeState::Configured && self.method == AuthMethod::EnrolmentKey {
            return Err(Error::Denied(format!(
                "node {name} is configured, so its enrolment key is no longer good"
            )));
        }
        Ok(node)
    }
}

impl Agents {
    /// This comes before any queue, in which a challenge could expire.
    pub(super) fn check_identity(
        &self,
        identity: Option<NodeIdentity>,
        voucher: &str,
        address: IpAddr,
    ) -> Result<CheckedIdentity> {
        match identity {
            None => Err(Error::Unauthenticated("the caller gave no identity".into())),
            Some(NodeIdentity::Key(proof)) => {
                let key = self.auth.check_key(&proof, address)?;
                let voucher = SignedClaims::verify(&self.keys, Purpose::Voucher, voucher);
                let voucher = voucher
                    .filter(|claims| claims.key == Some(hex::encode(key)))
                    .map(Box::new);
                Ok(CheckedIdentity::Key { key, voucher })
            }
            Some(NodeIdentity::Credential(credential)) => {
                self.auth.count_attempt(address)?;
                let claims = SignedClaims::verify(&self.keys, Purpose::Credential, &credential);
                Ok(CheckedIdentity::Credential(
                    claims.ok_or_else(unknown_credential)?.into(),
                ))
            }
        }
    }

    pub(super) async fn find_node(
        &self,
        identity: CheckedIdentity,
        address: IpAddr,
    ) -> Result<(Authenticated, NodeRecord)> {
        let (node, method) = match identity {
            CheckedIdentity::Key { key, voucher } => {
                let mut node = self
                    .store
                    .read()
                    .await?
                    .node_with_enrolment_key(&key)
                    .await?;
                if let Some(claims) = voucher
                    && node
                        .as_ref()
                        .is_none_or(|node| node.state == NodeState::Pending && node.id == claims.id)
                {
                    node = self.take_back(*claims, address).await?.or(node);
                }
                (
                    node.ok_or_else(|| Error::NotFound("this key has not enrolled".into()))?,
                    AuthMethod::EnrolmentKey,
                )
            }
            CheckedIdentity::Credential(claims) => {
                let known = self.store.read().await?.node(&claims.id).await?;
                let node = match known.filter(|node| {
                    node.generation == claims.generation && node.state != NodeState::Pending
                }) {
                    None => self.take_back(*claims, address).await?,
                    known => known,
                };
                (node.ok_or_else(unknown_credential)?, AuthMethod::Credential)
            }
        };
        if let Some(own) = node
            .address
            .filter(|own| node.instance.is_some() && *own != address)
        {
            return Err(Error::Denied(format!(
                "node {} may call only from {own}, where it enrolled",
                node.name
            )));
        }
        let seen = Authenticated {
            id: node.id.clone(),
            cluster: node.cluster.clone(),
            method,
            generation: node.generation,
        };
        let node = seen.check(Some(node))?;
        Ok((seen, node))
    }

    /// Makes the record that the backup lacked. A hub that was not restored never does: it has forgotten on purpose.
    async fn take_back(&self, claims: SignedClaims, from: IpAddr) -> Result<Option<NodeRecord>> {
        let mut tx = self.store.write().await?;
        let is_in_place = claims.instance.is_none() || claims.address == Some(from);
        if !is_in_place || !is_newer_than_the_backup(&mut tx, &claims).await? {
            return Ok(None);
        }
        let Some(cluster) = tx.find_cluster(&claims.cluster).await? else {
            return Ok(None);
        };
        let Some(pool) = cluster
            .spec
            .pool(&claims.pool)
            .filter(|pool| pool.role == claims.role)
        else {
            return Ok(None);
        };
        if let Some(earlier) = tx
            .node_named(&cluster.name, &claims.name)
            .await?
            .filter(|other| other.id != claims.id)
        {
            if earlier.created_at >= claims.created_at {
                return Ok(None);
            }
            tx.forget_node(&earlier).await?;
        }

        let mut node = NodeRecord {
            id: claims.id,
            generation: claims.generation,
            name: claims.name,
            address: claims.address,
            instance: claims.instance,
            enrolment_key: claims.key.and_then(|key| hex::FromHex::from_hex(key).ok()),
            state: NodeState::Approved,
            reason: "it joined after the hub's backup was taken".into(),
            ..NodeRecord::new(&cluster.name, pool, claims.created_at)
        };
        node.tunnel_address = Some(match claims.tunnel_address {
            Some(own) if !tx.is_tunnel_address_taken(own).await? => own,
            _ => tx.next_tunnel_address(self.tunnel_range).await?,
        });
        assume_configured(&cluster, &mut node);
        node.progress.is_from_backup = true;
        tx.save_node(&node).await?;
        tx.audit(
            &Actor::Node(Some(from)),
            AuditAction::TakenBack,
            &node.id,
            &node.reason,
        );
        let message = format!(
            "node {} joined after the hub's backup, and is taken back; revoke it if it had been",
            node.name
        );
        tx.raise(
            &Alert::new(AlertKind::NodeTakenBack, &cluster.name, &node.id),
            &message,
        )
        .await?;
        tx.commit().await?;
        Ok(Some(node))
    }
}

/// Whether the hub was restored lately, from a backup that was taken before these claims were signed.
async fn is_newer_than_the_backup(tx: &mut ReadTx, claims: &SignedClaims) -> Result<bool> {
    let takes_back = tx
        .time_setting(Setting::TakesBackUntil)
        .await?
        .is_some_and(|until| tx.now() < until);
    let Some(backed_up_at) = tx
        .time_setting(Setting::RestoredFrom)
        .await?
        .filter(|_| takes_back)
    else {
        return Ok(false);
    };
    Ok(match tx.node(&claims.id).await? {
        Some(known) if known.state.is_final() || known.progress.departure.is_some() => false,
        // In the backup the node may still be pending, or be an earlier attempt at its install.
        Some(known) => {
            known.generation < claims.generation
                || (known.generation == claims.generation && known.state == NodeState::Pending)
        }
        None => claims.created_at >= backed_up_at && !tx.was_node_forgotten(&claims.id).await?,
    })
}

/// What the node runs is not known, and the file may be older than that. So it gets no config until the file changes.
pub(super) fn assume_configured(cluster: &ClusterRecord, node: &mut NodeRecord) {
    node.progress.config = Goal::new(cluster, [])
        .filter(|_| node.role != Role::Host)
        .map(|goal| goal.config_for(node));
    node.progress.may_join = true;
    node.progress.was_healthy = true;
}

fn unknown_credential() -> Error {
    Error::Unauthenticated(
        "the credential is no node's; if the node was forgotten, reset the machine".into(),
    )
}
