//! Which names a cluster has resolved to which addresses.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::ops::Bound;

use hashlink::LinkedHashMap;

use crate::{HostName, Timestamp};

/// Clients keep an answer long past its TTL, so a grant lasts at least this long from its last use.
const SHORTEST_LIFE: Timestamp = 3600;
/// The most names that a verdict weighs, so that no verdict takes long, however many names a node has pointed at one
/// address.
const MAX_NAMES_PER_ADDRESS: usize = 64;

const SWEPT_AT_ONCE: usize = 256;

type Key = (Ipv4Addr, HostName);

#[derive(Debug)]
pub struct Grants {
    limit: usize,
    /// The grants, the longest idle first.
    grants: LinkedHashMap<Key, Grant>,
    /// The granted names, by address and then by sequence number.
    names: BTreeMap<(Ipv4Addr, u64), HostName>,
    last_sequence: u64,
}

/// How far a sweep has got.
#[derive(Default)]
pub struct Sweep(Option<(Ipv4Addr, u64)>);

#[derive(Debug)]
struct Grant {
    end: Timestamp,
    /// When the name was last resolved, counted in answers.
    sequence: u64,
}

impl Grants {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            grants: LinkedHashMap::new(),
            names: BTreeMap::new(),
            last_sequence: 0,
        }
    }

    /// When a grant for an answer with this TTL ends.
    pub fn end_for(ttl: u32, now: Timestamp) -> Timestamp {
        now + SHORTEST_LIFE.max(ttl.into())
    }

    /// Makes a grant last until `end` at least, and returns when it ended before.
    pub fn insert(
        &mut self,
        address: Ipv4Addr,
        name: &HostName,
        end: Timestamp,
    ) -> Option<Timestamp> {
        let key = (address, name.clone());
        let before = self.remove(&key);
        if let Some(idlest) = self
            .grants
            .front()
            .map(|(key, _)| key.clone())
            .filter(|_| self.grants.len() >= self.limit)
        {
            self.remove(&idlest);
        }
        self.last_sequence += 1;
        self.names
            .insert((address, self.last_sequence), name.clone());
        self.grants.insert(
            key,
            Grant {
                end: end.max(before.unwrap_or(end)),
                sequence: self.last_sequence,
            },
        );
        before
    }

    /// Notes that a flow used a grant, which renews it.
    pub fn renew(&mut self, address: Ipv4Addr, name: &HostName, now: Timestamp) {
        if let Some(grant) = self.grants.to_back(&(address, name.clone())) {
            grant.end = Self::end_for(0, now).max(grant.end);
        }
    }

    pub fn holds(&self, address: Ipv4Addr, name: &HostName, now: Timestamp) -> bool {
        self.grants
            .get(&(address, name.clone()))
            .is_some_and(|grant| now < grant.end)
    }

    /// The names that were resolved to an address most lately, the latest first. [`Self::holds`] knows them all.
    pub fn names(
        &self,
        address: Ipv4Addr,
        now: Timestamp,
    ) -> impl Iterator<Item = &HostName> + Clone {
        let latest = self
            .names
            .range((address, 0)..=(address, u64::MAX))
            .rev()
            .take(MAX_NAMES_PER_ADDRESS);
        latest
            .map(|(_, name)| name)
            .filter(move |name| self.holds(address, name, now))
    }

    /// Visits a few grants from where `sweep` has got to. Those that have ended are freed, and the others are returned
    /// with their ends. Between two calls the caller can let others at the grants. `None` once all have been visited.
    pub fn sweep_some(
        &mut self,
        sweep: &mut Sweep,
        now: Timestamp,
    ) -> Option<Vec<(Ipv4Addr, HostName, Timestamp)>> {
        let start = sweep.0.map_or(Bound::Unbounded, Bound::Excluded);
        let next = self
            .names
            .range((start, Bound::Unbounded))
            .take(SWEPT_AT_ONCE);
        let next: Vec<_> = next.map(|(place, name)| (*place, name.clone())).collect();
        sweep.0 = Some(next.last()?.0);
        let mut kept = Vec::new();
        for ((address, _), name) in next {
            let key = (address, name);
            match self.grants.get(&key).filter(|grant| now < grant.end) {
                Some(grant) => kept.push((address, key.1, grant.end)),
                None => _ = self.remove(&key),
            }
        }
        Some(kept)
    }

    /// Every grant, the longest idle first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Ipv4Addr, &HostName, Timestamp)> {
        self.grants
            .iter()
            .map(|((address, name), grant)| (*address, name, grant.end))
    }

    fn remove(&mut self, key: &Key) -> Option<Timestamp> {
        let grant = self.grants.remove(key)?;
        self.names.remove(&(key.0, grant.sequence));
        Some(grant.end)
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
        let mut grants = Grants::new(10);
        let short = name("short.test");
        let long = name("long.test");
        grants.insert(ADDRESS, &short, Grants::end_for(5, 0));
        grants.insert(ADDRESS, &long, Grants::end_for(5000, 0));
        assert!(grants.holds(ADDRESS, &short, 3599) && !grants.holds(ADDRESS, &short, 3600));
        assert_eq!(grants.names(ADDRESS, 4999).collect::<Vec<_>>(), [&long]);

        grants.renew(ADDRESS, &short, 3000);
        grants.sweep_some(&mut Sweep::default(), 6599);
        assert_eq!(grants.iter().collect::<Vec<_>>(), [(ADDRESS, &short, 6600)]);
    }

    #[test]
    fn a_sweep_in_parts_misses_no_grant_that_is_renewed_meanwhile() {
        let (mut grants, name) = (Grants::new(2000), name("a.test"));
        for number in 0..1000_u32 {
            grants.insert(number.into(), &name, if number % 2 == 0 { 100 } else { 5 });
        }
        let (mut sweep, mut seen) = (Sweep::default(), Vec::new());
        while let Some(part) = grants.sweep_some(&mut sweep, 10) {
            seen.extend(part.iter().map(|(address, ..)| address.to_bits()));
            if seen.len() < 400 {
                grants.insert(998.into(), &name, 200);
            }
        }
        assert_eq!(seen, Vec::from_iter((0..1000).step_by(2)));
        assert_eq!((grants.grants.len(), grants.names.len()), (500, 500));
    }

    #[test]
    fn a_name_with_endless_addresses_is_capped_by_the_cluster_and_idle_grants_go_first() {
        let mut grants = Grants::new(1000);
        let endless = name("endless.test");
        let busy = name("busy.test");
        grants.insert(ADDRESS, &busy, 100);
        for number in 0..5000 {
            grants.insert(number.into(), &endless, 100);
            grants.renew(ADDRESS, &busy, 0);
        }
        assert_eq!((grants.grants.len(), grants.names.len()), (1000, 1000));
        assert!(grants.holds(ADDRESS, &busy, 0));
        assert!((4001..5000).all(|number: u32| grants.holds(number.into(), &endless, 0)));
        assert_eq!(grants.names(4000.into(), 0).count(), 0);
    }
}
