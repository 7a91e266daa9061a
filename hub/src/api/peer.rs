//! The other end of a connection, and how long it may stay.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use hyper::client::conn::http1::SendRequest;
use tokio::sync::{Mutex, watch};

use super::PATIENCE;
use super::gate::Visitor;
use crate::Core;
use crate::error::Result;
use crate::store::{Actor, Topic, UserRecord};

const CALLS_REMEMBERED: usize = 256;

#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// Set once it has shown who it is: to the hashes of the users that have called on it, if any.
    known: watch::Sender<Option<BTreeSet<String>>>,
    /// What has been audited of its calls to a cluster.
    noted: Arc<Mutex<BTreeSet<[String; 3]>>>,
    /// The connection to an API server that its last request went over.
    pub upstream: Arc<Mutex<Option<Upstream>>>,
}

pub struct Upstream {
    /// The cluster, and the hash of the user whose certificate it has.
    pub owner: (String, String),
    pub opened: Instant,
    pub sender: SendRequest<Body>,
}

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        Self { address, known: watch::Sender::default(), noted: Arc::default(), upstream: Arc::default() }
    }

    /// Notes that the caller has shown who it is, so that its connection may stay.
    pub fn welcome(&self, user: Option<&UserRecord>) {
        self.known.send_if_modified(|known| {
            let users = known.get_or_insert_default();
            user.is_some_and(|user| users.insert(user.hash.clone()))
        });
    }

    /// Audits a call before it is passed on to a cluster. One that this connection has made before is not, since some poll.
    pub async fn audit(&self, core: &Core, visitor: &Visitor, action: &str, call: String) -> Result<()> {
        let (key, mut noted) =
            ([&visitor.user.hash, &visitor.cluster.spec.name, &call].map(String::clone), self.noted.lock().await);
        if !noted.contains(&key) {
            let mut tx = core.store.write().await?;
            tx.audit(&Actor::of(&visitor.user, self.address), action, &key[1], &call).await?;
            tx.commit().await?;
            if noted.len() < CALLS_REMEMBERED {
                noted.insert(key);
            }
        }
        Ok(())
    }

    /// Ready when a stranger has stayed for as long as enrolling can take, or when a user that called here is revoked.
    pub async fn must_go(&self, core: &Core) {
        let overstays = async {
            tokio::time::sleep(PATIENCE * 3).await;
            if self.known.borrow().is_some() {
                std::future::pending().await
            }
        };
        let is_revoked = async {
            let (mut known, mut changes) = (self.known.subscribe(), core.store.subscribe(Topic::Users));
            loop {
                let users = known.borrow_and_update().clone().unwrap_or_default();
                for hash in users {
                    if !matches!(async { core.store.read().await?.user_with(&hash).await }.await, Ok(Some(_))) {
                        return;
                    }
                }
                tokio::select! { _ = known.changed() => {}, _ = changes.changed() => {} }
            }
        };
        tokio::select! { () = overstays => {}, () = is_revoked => {} }
    }
}
