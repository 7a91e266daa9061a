//! Which node is at each tunnel address, and what its cluster allows.

use std::net::Ipv4Addr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock};

use ahash::AHashMap;
use postern_policy::{Grants, OffLimits, Policy, Source};
use secrecy::SecretString;

#[derive(Debug)]
pub struct Member {
    pub id: String,
    pub name: String,
    pub cluster: String,
    pub address: Ipv4Addr,
    /// It never changes, but a state that 0.2.0 saved lacks it until the hub has been heard.
    pub pool: OnceLock<String>,
    /// How many flow records the node has caused since the firewall's last sweep.
    pub recent_records: AtomicU32,
}

/// A cluster's policy and grants. A new policy makes a new `Cluster` that shares the same grants.
#[derive(Debug)]
pub struct Cluster {
    pub name: String,
    pub policy: Policy,
    pub grants: Arc<Mutex<Grants>>,
}

/// The nodes and clusters, as the resolver and the mirror read them. The firewall is handed each change instead, so that packets
/// never wait for this lock.
#[derive(Default)]
pub struct Roster {
    pub clusters: AHashMap<String, Arc<Cluster>>,
    pub members: AHashMap<Ipv4Addr, Arc<Member>>,
    /// The logins for registries, by cluster and name.
    pub logins: AHashMap<(String, String), SecretString>,
    pub off_limits: OffLimits,
}

impl Member {
    pub fn new(id: &str, name: &str, cluster: &str, address: Ipv4Addr) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            cluster: cluster.into(),
            address,
            pool: OnceLock::new(),
            recent_records: 0.into(),
        }
    }

    /// The node itself, with no pod.
    pub fn source(&self) -> Source<'_> {
        Source {
            pool: self.pool.get().into(),
            ..Source::default()
        }
    }
}

impl Roster {
    pub fn at(&self, address: Ipv4Addr) -> Option<(Arc<Member>, Arc<Cluster>)> {
        let member = self.members.get(&address)?;
        Some((member.clone(), self.clusters.get(&member.cluster)?.clone()))
    }
}
