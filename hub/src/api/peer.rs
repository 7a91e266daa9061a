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
    /// Set once it has shown who it is: to the users and hubs that have called on it, if any.
    known: watch::Sender<Option<BTreeSet<Caller>>>,
    /// What has been audited of its calls to a cluster.
    noted: Arc<Mutex<BTreeSet<[String; 3]>>>,
    /// The connection to an API server that its last request went over.
    pub upstream: Arc<Mutex<Option<Upstream>>>,
}

/// One whose connection must not outlast its right to call.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    /// By the hash of its token.
    User(String),
    /// By its term.
    Hub(String),
}

pub struct Upstream {
    /// The cluster, and the hash of the user whose certificate it has.
    pub owner: (String, String),
    pub opened: Instant,
    pub sender: SendRequest<Body>,
}

impl Caller {
    pub async fn is_still_one(&self, core: &Core) -> Result<bool> {
        let mut tx = core.store.read().await?;
        Ok(match self {
            Self::User(hash) => tx.user_with(hash).await?.is_some(),
            Self::Hub(term) => tx.hubs().await?.iter().any(|hub| hub.term.as_ref() == Some(term)),
        })
    }
}

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        Self { address, known: watch::Sender::default(), noted: Arc::default(), upstream: Arc::default() }
    }

    /// Notes that the caller has shown who it is, so that its connection may stay.
    pub fn welcome(&self, user: Option<&UserRecord>) {
        self.welcome_as(user.map(|user| Caller::User(user.hash.clone())));
    }

    pub fn welcome_as(&self, caller: Option<Caller>) {
        self.known.send_if_modified(|known| {
            let callers = known.get_or_insert_default();
            caller.is_some_and(|caller| callers.insert(caller))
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

    /// Ready when a stranger has stayed for as long as enrolling can take, or when a caller is no longer one.
    pub async fn must_go(&self, core: &Core) {
        let overstays = async {
            tokio::time::sleep(PATIENCE * 3).await;
            if self.known.borrow().is_some() {
                std::future::pending().await
            }
        };
        let is_revoked = async {
            let [mut users, mut hubs] = [Topic::Users, Topic::Hubs].map(|topic| core.store.subscribe(topic));
            let mut known = self.known.subscribe();
            loop {
                let callers = known.borrow_and_update().clone().unwrap_or_default();
                for caller in callers {
                    if !caller.is_still_one(core).await.unwrap_or(false) {
                        return;
                    }
                }
                tokio::select! { _ = known.changed() => {}, _ = users.changed() => {}, _ = hubs.changed() => {} }
            }
        };
        tokio::select! { () = overstays => {}, () = is_revoked => {} }
    }
}
