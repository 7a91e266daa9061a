//! Which names a cluster has resolved to which addresses.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use hashlink::LinkedHashMap;

use crate::{HostName, Timestamp};

/// Clients keep an answer long past its TTL, so a grant lasts at least this long from its last use.
const SHORTEST_LIFE: Timestamp = 3600;

type Key = (Ipv4Addr, HostName);

#[derive(Debug)]
pub struct Grants {
    limit: usize,
    /// When each ends, the one that was idle longest first.
    ends: LinkedHashMap<Key, Timestamp>,
    by_address: BTreeSet<Key>,
}

impl Grants {
    pub fn new(limit: usize) -> Self {
        Self { limit, ends: LinkedHashMap::new(), by_address: BTreeSet::new() }
    }

    /// When a grant for an answer with this TTL ends.
    pub fn end_for(ttl: u32, now: Timestamp) -> Timestamp {
        now + SHORTEST_LIFE.max(ttl.into())
    }

    /// Makes a grant last until `end` at least, and returns when it ended before.
    pub fn insert(&mut self, address: Ipv4Addr, name: &HostName, end: Timestamp) -> Option<Timestamp> {
        let key = (address, name.clone());
        if let Some(known) = self.ends.to_back(&key) {
            return Some(std::mem::replace(known, end.max(*known)));
        }
        if self.ends.len() >= self.limit
            && let Some((idlest, _)) = self.ends.pop_front()
        {
            self.by_address.remove(&idlest);
        }
        self.by_address.insert(key.clone());
        self.ends.insert(key, end);
        None
    }

    /// Notes that a flow used a grant, which renews it.
    pub fn renew(&mut self, address: Ipv4Addr, name: &HostName, now: Timestamp) {
        if let Some(end) = self.ends.to_back(&(address, name.clone())) {
            *end = Self::end_for(0, now).max(*end);
        }
    }

    pub fn holds(&self, address: Ipv4Addr, name: &HostName, now: Timestamp) -> bool {
        self.ends.get(&(address, name.clone())).is_some_and(|end| now < *end)
    }

    pub fn names(&self, address: Ipv4Addr, now: Timestamp) -> impl Iterator<Item = &HostName> {
        let keys = self.by_address.range((address, HostName::least())..).take_while(move |key| key.0 == address);
        keys.filter(move |key| self.ends.get(*key).is_some_and(|end| now < *end)).map(|key| &key.1)
    }

    /// Frees the grants that have ended.
    pub fn sweep(&mut self, now: Timestamp) {
        self.ends.retain(|key, end| now < *end || !self.by_address.remove(key));
    }

    /// Idlest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Ipv4Addr, &HostName, Timestamp)> {
        self.ends.iter().map(|((address, name), end)| (*address, name, *end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn name(text: &str) -> HostName {
        text.parse().unwrap()
    }

    #[test]
    fn a_grant_lasts_its_ttl_or_an_hour_whichever_is_longer_and_use_renews_it() {
        let (mut grants, short, long) = (Grants::new(10), name("short.test"), name("long.test"));
        grants.insert(ADDRESS, &short, Grants::end_for(5, 0));
        grants.insert(ADDRESS, &long, Grants::end_for(5000, 0));
        assert!(grants.holds(ADDRESS, &short, 3599) && !grants.holds(ADDRESS, &short, 3600));
        assert_eq!(grants.names(ADDRESS, 4999).collect::<Vec<_>>(), [&long]);

        grants.renew(ADDRESS, &short, 3000);
        grants.sweep(6599);
        assert_eq!(grants.iter().collect::<Vec<_>>(), [(ADDRESS, &short, 6600)]);
    }

    #[test]
    fn a_name_with_endless_addresses_is_capped_by_the_cluster_and_idle_grants_go_first() {
        let (mut grants, endless, busy) = (Grants::new(1000), name("endless.test"), name("busy.test"));
        grants.insert(ADDRESS, &busy, 100);
        for number in 0..5000 {
            grants.insert(number.into(), &endless, 100);
            grants.renew(ADDRESS, &busy, 0);
        }
        assert_eq!((grants.ends.len(), grants.by_address.len()), (1000, 1000));
        assert!(grants.holds(ADDRESS, &busy, 0));
        assert!((4001..5000).all(|number: u32| grants.holds(number.into(), &endless, 0)));
        assert_eq!(grants.names(4000.into(), 0).count(), 0);
    }
}
