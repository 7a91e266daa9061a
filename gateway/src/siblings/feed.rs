//! The sending side of grant sharing: it makes a grant, and waits until its followers have it.

use std::io;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::maybe_done;
use postern_os::clock::now;
use postern_policy::{Grants, HostName, Timestamp};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::{HEARTBEAT, SIBLING_IO_TIMEOUT};
use crate::grant_file::GrantFile;
use crate::grant_store::GrantStore;
use crate::lock;

/// The longest that a DNS answer is held back.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(250);
/// Use renews a grant only where it is used, so all grants are sent again this often.
const REFRESH: Duration = Duration::from_secs(600);
/// A follower that falls further behind must start again.
const UNSENT_LIMIT: usize = 4 << 20;
const PIECE: usize = 64 << 10;

pub struct Feed {
    pub store: Arc<GrantStore>,
    pub file: GrantFile,
    followers: Mutex<Vec<Arc<Follower>>>,
}

struct Follower {
    unsent: Mutex<String>,
    has_news: Notify,
    progress: watch::Sender<Progress>,
}

/// How far a follower has got, in bytes of grant lines.
#[derive(Clone, Copy)]
struct Progress {
    queued: usize,
    confirmed: usize,
    /// Whether DNS answers go without waiting for the follower, because it is catching up, has not answered in time, or
    /// is gone.
    is_behind: bool,
}

impl Feed {
    pub fn new(store: Arc<GrantStore>, file: GrantFile) -> Self {
        Self {
            store,
            file,
            followers: Mutex::default(),
        }
    }

    /// Grants `addresses` under `name` at this gateway alone, and returns the lines to share.
    pub(super) fn grant_here(
        &self,
        cluster: &str,
        name: &HostName,
        addresses: &[Ipv4Addr],
        end: Timestamp,
    ) -> String {
        let new_grants = self.store.grant(cluster, name, addresses, end);
        self.file.append(&new_grants);
        new_grants
    }

    /// Grants `addresses` under `name`, here and at every gateway that is keeping up.
    pub async fn grant(&self, cluster: &str, name: &HostName, addresses: &[Ipv4Addr], ttl: u32) {
        self.grant_by(sleep, cluster, name, addresses, ttl).await;
    }

    /// Like [`Self::grant`], with the timer handed in.
    pub(super) async fn grant_by<T: Future>(
        &self,
        timer: impl FnOnce(Duration) -> T,
        cluster: &str,
        name: &HostName,
        addresses: &[Ipv4Addr],
        ttl: u32,
    ) {
        let followers: Vec<_> = {
            // The lock is held while the grant is made and queued, so that a look-up which finds the grant made also
            // finds it queued.
            let followers = lock(&self.followers);
            let new_grants = self.grant_here(cluster, name, addresses, Grants::end_for(ttl, now()));
            followers
                .iter()
                .map(|follower| (follower.queue(&new_grants), follower.clone()))
                .collect()
        };
        let mut deadline = pin!(maybe_done(timer(CONFIRM_TIMEOUT)));
        for (queued, follower) in followers {
            let mut progress = follower.progress.subscribe();
            let has_it = progress.wait_for(|it| it.is_behind || it.confirmed >= queued);
            let is_late =
                tokio::select! { biased; _ = has_it => false, () = &mut deadline => true };
            if is_late {
                follower.progress.send_modify(|it| it.is_behind = true);
            }
        }
    }

    pub async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let progress = watch::Sender::new(Progress {
            queued: 0,
            confirmed: 0,
            is_behind: true,
        });
        let follower = Arc::new(Follower {
            unsent: Mutex::default(),
            has_news: Notify::new(),
            progress,
        });
        lock(&self.followers).push(follower.clone());
        let _guard = FollowerGuard(self, follower.clone());

        let mut refresh_at = Instant::now();
        loop {
            let new_grants = std::mem::take(&mut *lock(&follower.unsent));
            if new_grants.len() > UNSENT_LIMIT {
                return Ok(());
            }
            let mut batch = String::new();
            if Instant::now() >= refresh_at {
                refresh_at += REFRESH;
                batch = self.store.lines();
            }
            batch += &new_grants;
            batch.push('\n');
            for piece in batch.as_bytes().chunks(PIECE) {
                timeout(SIBLING_IO_TIMEOUT, stream.write_all(piece)).await??;
            }
            timeout(SIBLING_IO_TIMEOUT, stream.flush()).await??;
            timeout(SIBLING_IO_TIMEOUT, stream.read_u8()).await??;
            follower.progress.send_modify(|it| {
                it.confirmed += new_grants.len();
                it.is_behind = false;
            });
            let _ = timeout(HEARTBEAT, follower.has_news.notified()).await;
        }
    }
}

impl Follower {
    /// Queues `lines`, and returns how many bytes the follower must confirm to have them and all earlier ones.
    fn queue(&self, lines: &str) -> usize {
        let mut unsent = lock(&self.unsent);
        if !lines.is_empty() && unsent.len() <= UNSENT_LIMIT {
            unsent.push_str(lines);
            self.progress.send_modify(|it| it.queued += lines.len());
            self.has_news.notify_one();
        }
        self.progress.borrow().queued
    }
}

struct FollowerGuard<'a>(&'a Feed, Arc<Follower>);

impl Drop for FollowerGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.followers).retain(|follower| !Arc::ptr_eq(follower, &self.1));
        self.1.progress.send_modify(|it| it.is_behind = true);
    }
}
