//! Shares grants with the hub's other gateways, so that a name resolved through one connects through any.
//!
//! Each gateway follows every other. A gateway that is followed sends every grant that it has, a line each as in the
//! grants' file, and then each new one. An empty line ends a batch, and the follower answers it with a byte.

mod feed;
mod follow;
#[cfg(test)]
pub mod tests;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use postern_proto::v1::Sibling;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use self::feed::Feed;
pub use self::tls::Key;

/// With no new grants, an empty batch is sent this often, so that a follower can tell when it has been left behind.
const HEARTBEAT: Duration = Duration::from_secs(1);
const SIBLING_IO_TIMEOUT: Duration = Duration::from_secs(3);
/// Nodes can reach the port too. Addresses that belong to no gateway get only this many handshakes at once.
const MAX_UNKNOWN_HANDSHAKES: usize = 64;

/// How many siblings this gateway has yet to catch up with.
#[derive(Clone, Default)]
pub struct PendingSyncs(Arc<AtomicUsize>);

/// Counts as one pending sync until it is dropped.
struct SyncGuard(PendingSyncs);

pub struct Siblings {
    pub key: Key,
    pub listener: TcpListener,
    pub feed: Arc<Feed>,
    pub pending_syncs: PendingSyncs,
}

impl PendingSyncs {
    pub fn is_empty(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }

    fn begin(&self) -> SyncGuard {
        self.0.fetch_add(1, Ordering::Relaxed);
        SyncGuard(self.clone())
    }
}

impl Drop for SyncGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Siblings {
    /// Follows and serves the siblings in `list`. A sync counts as pending from this call on. A new list ends every
    /// connection, including a removed gateway's.
    pub fn keep_up(self, mut list: watch::Receiver<Vec<Sibling>>) -> impl Future<Output = ()> {
        let mut first_sync = Some(self.pending_syncs.begin());
        async move {
            loop {
                let parse = |it: &Sibling| Some((it.endpoint.parse().ok()?, it.key.clone()));
                let siblings: Vec<_> = list.borrow_and_update().iter().filter_map(parse).collect();
                let mut tasks = JoinSet::new();
                for (endpoint, key) in siblings.iter().cloned() {
                    let Ok(tls) = self.key.connector(key) else {
                        continue;
                    };
                    let sync_guard = first_sync.as_ref().map(|_| self.pending_syncs.begin());
                    tasks.spawn(follow::follow(
                        endpoint,
                        tls,
                        self.feed.clone(),
                        self.pending_syncs.clone(),
                        sync_guard,
                    ));
                }
                first_sync.take();
                tokio::select! {
                    () = self.serve(&siblings, &mut tasks) => return,
                    changed = list.changed() => if changed.is_err() { return },
                }
            }
        }
    }

    async fn serve(&self, siblings: &[(SocketAddr, Vec<u8>)], tasks: &mut JoinSet<()>) {
        let Ok(tls) = self
            .key
            .acceptor(siblings.iter().map(|(_, key)| key.clone()).collect())
        else {
            return;
        };
        let unknown_handshakes = Arc::new(Semaphore::new(MAX_UNKNOWN_HANDSHAKES));
        loop {
            while tasks.try_join_next().is_some() {}
            let Ok((stream, from)) = self.listener.accept().await else {
                // The process is most likely out of file descriptors.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let permit = unknown_handshakes.clone().try_acquire_owned().ok();
            if permit.is_some()
                || siblings
                    .iter()
                    .any(|(endpoint, _)| endpoint.ip() == from.ip().to_canonical())
            {
                let _ = stream.set_nodelay(true);
                let handshake = timeout(SIBLING_IO_TIMEOUT, tls.accept(stream));
                let feed = self.feed.clone();
                tasks.spawn(async move {
                    let Ok(Ok(stream)) = handshake.await else {
                        return;
                    };
                    drop(permit);
                    let _ = feed.serve(stream).await;
                });
            }
        }
    }
}
