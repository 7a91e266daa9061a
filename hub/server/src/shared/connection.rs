//! The other end of a connection, and how long it may stay.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use postern_store::Topic;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::shared::admission::{CALL_TIMEOUT, QUEUE_TIMEOUT};
use crate::shared::auth::{Auth, Caller};

/// How long a stranger may stay. That is enough to enrol, apart from any wait in a queue.
const TIME_TO_ENROL: Duration = Duration::from_secs(30);
/// No change is announced when a token expires or a session lapses, so users are also checked this often.
const BETWEEN_CHECKS: Duration = Duration::from_secs(10);
const TIME_FOR_AN_ANSWER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ConnectionGuard {
    pub address: IpAddr,
    /// Set once the other end has shown who it is. It then holds the users and hubs that have called on it.
    callers: watch::Sender<Option<BTreeSet<Caller>>>,
    /// Each call that the hub is working on, or has queued, holds a receiver.
    calls: Arc<watch::Sender<()>>,
}

impl ConnectionGuard {
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            callers: watch::Sender::default(),
            calls: Arc::default(),
        }
    }

    /// Lets the connection stay, since an agent or a gateway has shown who it is.
    pub fn admit(&self) {
        self.callers.send_if_modified(|callers| {
            callers.get_or_insert_default();
            false
        });
    }

    /// Lets the connection stay for as long as `caller` may call.
    pub fn admit_as(&self, caller: Caller) {
        self.callers
            .send_if_modified(|callers| callers.get_or_insert_default().insert(caller));
    }

    /// Runs a stranger's call. The connection is not closed while that waits for its turn.
    pub async fn during<T>(&self, call: impl Future<Output = T>) -> T {
        let _call = self.calls.subscribe();
        call.await
    }

    /// Ready when a stranger has stayed too long, or when a caller's right has ended.
    pub async fn must_close(&self, auth: &Auth) {
        tokio::select! { () = self.overstays() => {}, () = self.loses_a_caller(auth) => {} }
    }

    async fn overstays(&self) {
        sleep(TIME_TO_ENROL).await;
        let _ = timeout(QUEUE_TIMEOUT + CALL_TIMEOUT, self.calls.closed()).await;
        if self.callers.borrow().is_some() {
            std::future::pending().await
        }
    }

    async fn loses_a_caller(&self, auth: &Auth) {
        let mut callers = self.callers.subscribe();
        // An agent's connection waits here for ever, so no change to users or hubs wakes it.
        drop(
            callers
                .wait_for(|callers| callers.iter().flatten().next().is_some())
                .await,
        );
        let [mut users, mut hubs] =
            [Topic::Users, Topic::Hubs].map(|topic| auth.store.changes().subscribe(topic));
        loop {
            let current = callers.borrow_and_update().clone().unwrap_or_default();
            let has_a_user = current
                .iter()
                .any(|caller| matches!(caller, Caller::User { .. }));
            for caller in current {
                if !Box::pin(auth.is_still_valid(&caller))
                    .await
                    .unwrap_or(false)
                {
                    // The caller may have ended that right themselves, and be waiting for the answer. A new call is refused anyway.
                    return sleep(TIME_FOR_AN_ANSWER).await;
                }
            }
            tokio::select! {
                _ = callers.changed() => {}
                _ = users.changed() => {}
                _ = hubs.changed() => {}
                () = sleep(BETWEEN_CHECKS), if has_a_user => {}
            }
        }
    }
}
