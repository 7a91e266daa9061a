//! What the hub signs of a node. A Talos node gets it as its credential, and a plain host as a voucher.
//!
//! It is derived and not stored, so every config of a node holds the same credential. It carries the node's record, so
//! a hub that was restored from an older backup can take back a node that it has never heard of.

use std::net::{IpAddr, Ipv4Addr};

use postern_cluster::Role;
use postern_model::{ClusterName, InstanceRecord, NodeId, NodeRecord, Timestamp};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;
use crate::base::keys::{Keys, Purpose};

/// Nodes hold these for years, so a new field needs a default. The fields' order is part of each node's config.
#[derive(Serialize, Deserialize)]
pub struct SignedClaims {
    pub id: NodeId,
    pub generation: i64,
    /// The enrolment key, in hexadecimal.
    pub key: Option<String>,
    pub name: String,
    pub cluster: ClusterName,
    pub pool: String,
    pub role: Role,
    pub address: Option<IpAddr>,
    pub tunnel_address: Option<Ipv4Addr>,
    pub instance: Option<InstanceRecord>,
    pub created_at: Timestamp,
}

impl SignedClaims {
    pub fn of(node: &NodeRecord) -> Self {
        Self {
            id: node.id.clone(),
            generation: node.generation,
            key: node.enrolment_key.map(hex::encode),
            name: node.name.clone(),
            cluster: node.cluster.clone(),
            pool: node.pool.clone(),
            role: node.role,
            address: node.address,
            tunnel_address: node.tunnel_address,
            instance: node.instance.clone(),
            created_at: node.created_at,
        }
    }

    pub fn sign(&self, keys: &Keys, purpose: Purpose) -> Result<SecretString> {
        Ok(keys.sign(purpose, &serde_json::to_vec(self)?))
    }

    pub fn verify(keys: &Keys, purpose: Purpose, text: &str) -> Option<Self> {
        serde_json::from_slice(&keys.verify(purpose, text)?).ok()
    }
}
