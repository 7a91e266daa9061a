//! Every cluster's grants, and the line that stands for one in a file or between gateways: cluster, address, name, end.
//!
//! Grants are kept by the cluster's name. A sibling may tell of a cluster's grants before the hub tells of the cluster.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use ahash::AHashMap;
use postern_os::clock::now;
use postern_policy::{Grants, HostName, Sweep, Timestamp};

use crate::lock;

/// A renewal is saved and shared only this often, so a grant that is read back from a file gets this much longer.
pub const RENEWAL_SLACK: Timestamp = 900;

pub struct GrantStore {
    /// The most grants that each cluster may have.
    limit: usize,
    clusters: Mutex<AHashMap<String, Arc<Mutex<Grants>>>>,
}

impl GrantStore {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            clusters: Mutex::default(),
        }
    }

    pub fn of(&self, cluster: &str) -> Arc<Mutex<Grants>> {
        lock(&self.clusters)
            .entry(cluster.into())
            .or_insert_with(|| Mutex::new(Grants::new(self.limit)).into())
            .clone()
    }

    pub fn forget(&self, cluster: &str) {
        lock(&self.clusters).remove(cluster);
    }

    /// Grants `addresses` under `name`, and returns the lines to save and share. The firewall honours them at once.
    pub fn grant(
        &self,
        cluster: &str,
        name: &HostName,
        addresses: &[Ipv4Addr],
        end: Timestamp,
    ) -> String {
        let grants = self.of(cluster);
        let mut grants = lock(&grants);
        let is_news = |address: &&Ipv4Addr| {
            grants
                .insert(**address, name, end)
                .is_none_or(|old| old / RENEWAL_SLACK < end / RENEWAL_SLACK)
        };
        addresses
            .iter()
            .filter(is_news)
            .map(|address| line(cluster, *address, name, end))
            .collect()
    }

    /// The lines of every grant that has not ended, those that end first at the top. Grants that have ended are dropped.
    ///
    /// Packet threads need a cluster's lock to judge a flow, so it is held for only a few grants at a time.
    pub fn lines(&self) -> String {
        let clusters = lock(&self.clusters).clone();
        let mut lines = Vec::new();
        for (cluster, grants) in clusters {
            let mut sweep = Sweep::default();
            for part in std::iter::from_fn(|| lock(&grants).sweep_some(&mut sweep, now())) {
                lines.extend(
                    part.iter()
                        .map(|(address, name, end)| (*end, line(&cluster, *address, name, *end))),
                );
            }
        }
        lines.sort_by_key(|(end, _)| *end);
        lines.into_iter().map(|(_, line)| line).collect()
    }
}

fn line(cluster: &str, address: Ipv4Addr, name: &HostName, end: Timestamp) -> String {
    format!("{cluster} {address} {name} {end}\n")
}

pub fn parse(line: &str) -> Option<(&str, Ipv4Addr, HostName, Timestamp)> {
    let [cluster, address, name, end] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some((
        cluster,
        address.parse().ok()?,
        name.parse().ok()?,
        end.parse().ok()?,
    ))
}
