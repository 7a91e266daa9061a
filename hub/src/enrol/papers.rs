//! What the hub signs of a node: its credential, or for a plain host a voucher.
//!
//! Both are derived and not stored, so every config of a node holds the same one. Both carry the node's record, so a
//! hub that was restored from an older backup can take back a node that it has never heard of.

use std::net::{IpAddr, Ipv4Addr};

use postern_cluster::Role;
use postern_os::clock::now;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::Core;
use crate::error::Result;
use crate::reconcile::Goal;
use crate::store::{Actor, Alert, ClusterRecord, InstanceRecord, NodeRecord, State};

/// The setting that holds when the backup was taken that this hub was last restored from.
pub const RESTORED_FROM: &str = "restored_from";
/// After this a node that it does not know is more likely one that was revoked than one that was only off.
pub const TAKES_BACK_UNTIL: &str = "takes_back_until";

#[derive(Clone, Copy)]
pub enum Paper {
    Credential,
    /// It is good only beside the node's enrolment key.
    Voucher,
}

/// Nodes hold these for years, so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub struct Claims {
    pub id: String,
    pub generation: i64,
    pub key: Option<String>,
    name: String,
    cluster: String,
    pool: String,
    role: Role,
    address: Option<IpAddr>,
    tunnel_address: Option<Ipv4Addr>,
    instance: Option<InstanceRecord>,
    created_at: i64,
}

impl Paper {
    fn purpose(self) -> &'static str {
        ["credential", "voucher"][self as usize]
    }
}

impl Core {
    pub(super) fn issue(&self, paper: Paper, node: &NodeRecord) -> Result<SecretString> {
        let NodeRecord {
            id, generation, name, cluster, pool, role, address, tunnel_address, instance, created_at, ..
        } = node.clone();
        let key = node.enrolment_key.map(hex::encode);
        let claims =
            Claims { id, generation, key, name, cluster, pool, role, address, tunnel_address, instance, created_at };
        Ok(self.keys.sign(paper.purpose(), &serde_json::to_vec(&claims).map_err(anyhow::Error::from)?))
    }

    pub(super) fn claims_of(&self, paper: Paper, text: &str) -> Option<Claims> {
        serde_json::from_slice(&self.keys.verify(paper.purpose(), text)?).ok()
    }

    /// Makes the record that the backup lacked. A hub that was not restored never does: it has forgotten on purpose.
    pub(super) async fn take_back(&self, claims: Claims, from: IpAddr) -> Result<Option<NodeRecord>> {
        let mut tx = self.store.write().await?;
        let Claims { id, generation, key, name, cluster, pool, role, address, tunnel_address, instance, created_at } =
            claims;
        let known = tx.node(&id).await?;
        let time = |setting: Option<String>| setting?.parse::<i64>().ok();
        let is_open = time(tx.setting(TAKES_BACK_UNTIL).await?).is_some_and(|until| now() < until);
        let restored_from = time(tx.setting(RESTORED_FROM).await?).filter(|_| is_open);
        // In the backup it may still be pending, or be an earlier attempt at its install.
        let is_news = match &known {
            Some(known) if matches!(known.state, State::Rejected | State::Revoked | State::Gone) => false,
            Some(known) if known.progress.departure.is_some() => false,
            Some(known) => {
                known.generation < generation || (known.generation == generation && known.state == State::Pending)
            }
            None => restored_from.is_some_and(|time| created_at >= time) && !tx.has_forgotten(&id).await?,
        };
        let is_in_place = instance.is_none() || address == Some(from);
        let Some(record) =
            tx.find_cluster(&cluster).await?.filter(|_| is_news && is_in_place && restored_from.is_some())
        else {
            return Ok(None);
        };
        let Some(pool) = record.spec.pool(&pool).filter(|pool| pool.role == role) else { return Ok(None) };
        if let Some(earlier) = tx.node_named(&cluster, &name).await?.filter(|other| other.id != id) {
            if earlier.created_at >= created_at {
                return Ok(None);
            }
            tx.forget_node(&earlier).await?;
        }

        let enrolment_key = key.and_then(|key| hex::FromHex::from_hex(key).ok());
        let (state, reason) = (State::Approved, "it joined after the hub's backup was taken".to_owned());
        let mut node = NodeRecord {
            id,
            generation,
            name,
            address,
            instance,
            created_at,
            enrolment_key,
            state,
            reason,
            ..NodeRecord::new(&cluster, pool)
        };
        node.tunnel_address = Some(match tunnel_address {
            Some(own) if !tx.is_taken(own).await? => own,
            _ => tx.free_tunnel_address(self.tunnel_range).await?,
        });
        assume_configured(&record, &mut node);
        tx.save_node(&node).await?;
        tx.audit(&Actor::new("node", from), "taken back", &node.id, &node.reason).await?;
        let message =
            format!("node {} joined after the hub's backup, and is taken back; revoke it if it had been", node.name);
        tx.raise(&Alert::new("node_taken_back", &cluster, &node.id), &message).await?;
        tx.commit().await.map(|()| Some(node))
    }
}

/// What it runs is not known, and the file may be older than that: it gets no config until the file changes.
pub(super) fn assume_configured(cluster: &ClusterRecord, node: &mut NodeRecord) {
    node.progress.setup = Goal::new(cluster, []).filter(|_| node.role != Role::Host).map(|goal| goal.setup_of(node));
    (node.progress.may_join, node.progress.was_healthy) = (true, true);
}
