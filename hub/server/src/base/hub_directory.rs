//! Which hubs there are, how they are reached, and whether this hub hears from the others.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use postern_cluster::HubAddress;
use postern_model::{HubRecord, Timestamp};
use postern_os::clock::Clock;
use postern_proto::{HUB_NAME, Pin};

pub struct HubDirectory {
    /// This hub, with no lease.
    pub own: HubRecord,
    pin: Pin,
    clock: Arc<dyn Clock>,
    others: Mutex<Others>,
}

#[derive(Default)]
struct Others {
    /// Every other hub in the store, running or not.
    known: Vec<HubRecord>,
    /// For each that runs, whether this hub hears from it, or why not.
    links: HashMap<SocketAddr, Result<(), String>>,
    watched_since: Timestamp,
}

impl HubDirectory {
    pub fn new(
        address: SocketAddr,
        operator_address: String,
        pin: Pin,
        clock: Arc<dyn Clock>,
    ) -> Self {
        let own = HubRecord {
            address,
            operator_address,
            version: env!("CARGO_PKG_VERSION").into(),
            lease: None,
        };
        let others = Others {
            watched_since: clock.now(),
            ..Others::default()
        };
        Self {
            own,
            pin,
            clock,
            others: others.into(),
        }
    }

    /// This hub and the others, in the order of their addresses.
    pub fn all(&self) -> Vec<HubRecord> {
        let mut all = self.others.lock().known.clone();
        all.push(self.own.clone());
        all.sort_by_key(|hub| hub.address);
        all
    }

    /// How a node or a gateway reaches every hub.
    pub fn address(&self) -> HubAddress {
        self.address_of(&self.all().iter().map(|hub| hub.address).collect::<Vec<_>>())
    }

    pub fn address_of(&self, hubs: &[SocketAddr]) -> HubAddress {
        let addresses: Vec<String> = hubs.iter().map(ToString::to_string).collect();
        HubAddress {
            addresses: addresses.join(","),
            pin: self.pin.to_string(),
        }
    }

    /// Each hub's `HOST:PORT`, with commas, for users' configs.
    pub fn operator_addresses(&self) -> String {
        let all: BTreeSet<String> = self
            .all()
            .into_iter()
            .map(|hub| hub.operator_address)
            .collect();
        Vec::from_iter(all).join(",")
    }

    /// What this hub's port for operators may be called. talosctl has no pin, and checks the name that it dials.
    pub fn operator_names(&self) -> Vec<String> {
        let host = self
            .own
            .operator_address
            .rsplit_once(':')
            .map_or("", |(host, _)| host.trim_matches(['[', ']']));
        let mut names = vec![HUB_NAME.to_owned()];
        for name in [
            &host.to_ascii_lowercase(),
            &self.own.address.ip().to_string(),
            "localhost",
            "127.0.0.1",
            "::1",
        ] {
            if name.is_ascii() && !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
        names
    }

    pub fn is_running(&self, hub: SocketAddr) -> bool {
        self.others
            .lock()
            .known
            .iter()
            .any(|known| known.address == hub && known.lease.is_some())
    }

    /// Why this hub does not hear from another that runs, if it does not.
    pub fn trouble_with(&self, hub: SocketAddr) -> Option<String> {
        self.others
            .lock()
            .links
            .get(&hub)
            .map_or(Some("it has not answered yet".into()), |link| {
                link.clone().err()
            })
    }

    /// Since when this hub would have heard of every agent that is connected.
    pub fn watched_since(&self) -> Timestamp {
        let others = self.others.lock();
        let is_heard = |hub: &HubRecord| others.links.get(&hub.address).is_some_and(Result::is_ok);
        let hears_all = others
            .known
            .iter()
            .filter(|hub| hub.lease.is_some())
            .all(is_heard);
        let now = self.clock.now();
        if hears_all {
            others.watched_since.min(now)
        } else {
            now
        }
    }

    /// Notes that an agent may be missed until `seconds` from now.
    pub fn restart_watch(&self, seconds: i64) {
        let mut others = self.others.lock();
        others.watched_since = others.watched_since.max(self.clock.now() + seconds);
    }

    /// Takes the store's list.
    pub fn set_hubs(&self, mut hubs: Vec<HubRecord>) {
        hubs.retain(|hub| hub.address != self.own.address);
        self.others.lock().known = hubs;
    }

    pub fn set_link(&self, hub: SocketAddr, link: Result<(), String>) {
        self.others.lock().links.insert(hub, link);
    }

    pub fn remove_link(&self, hub: SocketAddr) {
        self.others.lock().links.remove(&hub);
    }
}
