//! Blobs. One download writes a file, and every client that wants the blob reads that file as it grows.
//!
//! A reply's last byte is held back until the whole blob matches its digest, so no reply with wrong bytes ever ends.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use http::Method;
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking};

use crate::cache::{Cache, Key};
use crate::upstream::{ANSWER_TIMEOUT, Upstream, in_time};
use crate::{Digest, Error, Permit, Pull, unavailable};

const CHUNK: u64 = 128 << 10;

pub struct Blobs {
    cache: Arc<Cache>,
    upstream: Arc<Upstream>,
    downloads: Mutex<HashMap<Key, Weak<Download>>>,
}

/// A blob that one client is to be sent.
pub struct Blob {
    pub len: u64,
    wanted: Wanted,
    download: Arc<Download>,
}

#[derive(Clone)]
struct Wanted {
    upstream: Arc<Upstream>,
    permit: Arc<dyn Permit>,
    pull: Pull,
    digest: Digest,
}

/// It is given up when its last client has left.
struct Download {
    progress: watch::Receiver<Progress>,
    _task: JoinSet<()>,
}

#[derive(Clone)]
enum Progress {
    Asking,
    Writing {
        file: Arc<File>,
        len: u64,
        written: u64,
    },
    Verified {
        file: Arc<File>,
        len: u64,
    },
    /// There is no room on the disk, so each client needs a fetch of its own.
    Uncached {
        len: u64,
        /// How many bytes were read before the disk filled up, and their digest. Some have been sent, so the second
        /// fetch must begin with the same.
        before: Option<(u64, Digest)>,
    },
    Failed(Error),
}

/// A registry's answer, which is hashed as it is read.
struct Fetch {
    body: Incoming,
    len: u64,
    hash: Context,
    digest: Digest,
}

pub type Sender = mpsc::Sender<Result<Bytes, Error>>;

impl Blobs {
    pub fn new(cache: Arc<Cache>, upstream: Arc<Upstream>) -> Self {
        Self {
            cache,
            upstream,
            downloads: Mutex::default(),
        }
    }

    pub async fn open(
        &self,
        permit: Arc<dyn Permit>,
        pull: Pull,
        digest: Digest,
    ) -> Result<Blob, Error> {
        let wanted = Wanted {
            upstream: self.upstream.clone(),
            permit,
            pull,
            digest,
        };
        let download = self.download(&wanted);
        let mut progress = download.progress.clone();
        let answered = progress
            .wait_for(|it| !matches!(it, Progress::Asking))
            .await;
        let len = match &*answered.map_err(unavailable)? {
            Progress::Writing { len, .. }
            | Progress::Verified { len, .. }
            | Progress::Uncached { len, .. } => *len,
            Progress::Failed(failure) => return Err(failure.clone()),
            Progress::Asking => 0,
        };
        Ok(Blob {
            len,
            wanted,
            download,
        })
    }

    /// The download that is under way, one that is already over for a cached blob, or a new one.
    fn download(&self, wanted: &Wanted) -> Arc<Download> {
        let key = Key::new(&*wanted.permit, &wanted.pull);
        let mut downloads = self.downloads.lock();
        downloads.retain(|_, download| download.strong_count() > 0);
        let is_of_use = |it: &Arc<Download>| {
            !matches!(
                *it.progress.borrow(),
                Progress::Failed(_) | Progress::Uncached { .. }
            )
        };
        if let Some(shared) = downloads
            .get(&key)
            .and_then(Weak::upgrade)
            .filter(is_of_use)
        {
            return shared;
        }
        let cached = self.cache.get(&key).and_then(|file| {
            Some(Progress::Verified {
                len: file.metadata().ok()?.len(),
                file: file.into(),
            })
        });
        let (sender, progress) = watch::channel(cached.clone().unwrap_or(Progress::Asking));
        let mut task = JoinSet::new();
        if cached.is_none() {
            let (cache, wanted, key) = (self.cache.clone(), wanted.clone(), key.clone());
            task.spawn(async move {
                let end = write(&cache, &wanted, key, &sender).await;
                sender.send_replace(end.unwrap_or_else(Progress::Failed));
            });
        }
        let download = Arc::new(Download {
            progress,
            _task: task,
        });
        downloads.insert(key, Arc::downgrade(&download));
        download
    }
}

/// Fetches a blob into the cache, and returns how that ended.
async fn write(
    cache: &Arc<Cache>,
    wanted: &Wanted,
    key: Key,
    progress: &watch::Sender<Progress>,
) -> Result<Progress, Error> {
    let mut fetch = Fetch::start(wanted).await?;
    let len = fetch.len;
    let draft = cache
        .draft(len)
        .and_then(|draft| Some((Arc::new(draft.file().ok()?), draft)));
    let Some((file, draft)) = draft else {
        return Ok(Progress::Uncached { len, before: None });
    };
    let mut written = 0;
    while let Some(chunk) = fetch.next().await? {
        let (to, at) = (file.clone(), written);
        written += chunk.len() as u64;
        if !matches!(
            spawn_blocking(move || to.write_all_at(&chunk, at)).await,
            Ok(Ok(()))
        ) {
            let before = Some((written, fetch.hash.finish().into()));
            return Ok(Progress::Uncached { len, before });
        }
        progress.send_replace(Progress::Writing {
            file: file.clone(),
            len,
            written,
        });
    }
    if let Ok(Err(cause)) = spawn_blocking(move || draft.keep(key)).await {
        tracing::warn!("cannot cache a blob: {cause}");
    }
    Ok(Progress::Verified { file, len })
}

impl Blob {
    /// Sends the bytes of `range`. After a failure the last item is an error, which breaks the client's connection.
    pub async fn send(self, mut range: Range<u64>, to: Sender) {
        let outcome = tokio::select! {
            outcome = self.send_from_file(&mut range, &to) => outcome,
            () = to.closed() => Ok(()),
        };
        if let Err(failure) = outcome {
            self.wanted.permit.note_failure(&failure);
            let _ = to.send(Err(failure)).await;
        }
    }

    async fn send_from_file(&self, range: &mut Range<u64>, to: &Sender) -> Result<(), Error> {
        let mut progress = self.download.progress.clone();
        while !range.is_empty() {
            let now = progress.borrow_and_update().clone();
            let (file, end) = match now {
                Progress::Verified { file, .. } => (file, range.end),
                Progress::Writing { file, written, .. }
                    if range.start < written.min(range.end - 1) =>
                {
                    (file, written.min(range.end - 1))
                }
                Progress::Asking | Progress::Writing { .. } => {
                    progress.changed().await.map_err(unavailable)?;
                    continue;
                }
                Progress::Uncached { before, .. } => {
                    return self.send_from_registry(before, range, to).await;
                }
                Progress::Failed(failure) => return Err(failure),
            };
            let (at, mut chunk) = (range.start, vec![0; CHUNK.min(end - range.start) as usize]);
            let read =
                spawn_blocking(move || file.read_exact_at(&mut chunk, at).map(|()| chunk)).await;
            self.pass_on(
                read.map_err(unavailable)?.map_err(unavailable)?.into(),
                range,
                to,
            )
            .await;
        }
        Ok(())
    }

    async fn send_from_registry(
        &self,
        before: Option<(u64, Digest)>,
        range: &mut Range<u64>,
        to: &Sender,
    ) -> Result<(), Error> {
        let mut fetch = Fetch::start(&self.wanted).await?;
        let (mut position, mut held) = (0, Bytes::new());
        let mut start = Context::new(&SHA256);
        while let Some(chunk) = fetch.next().await? {
            let within =
                |offset: u64| offset.saturating_sub(position).min(chunk.len() as u64) as usize;
            start.update(&chunk[..within(before.map_or(0, |(len, _)| len))]);
            let piece = chunk.slice(within(range.start + held.len() as u64)..within(range.end));
            position += chunk.len() as u64;
            if !piece.is_empty() {
                self.pass_on(std::mem::replace(&mut held, piece), range, to)
                    .await;
            }
        }
        if fetch.len != self.len
            || before.is_some_and(|(_, digest)| digest != start.finish().into())
        {
            return Err(Error::Corrupt);
        }
        self.pass_on(held, range, to).await;
        Ok(())
    }

    async fn pass_on(&self, chunk: Bytes, range: &mut Range<u64>, to: &Sender) {
        let len = chunk.len() as u64;
        range.start += len;
        if len > 0 && to.send(Ok(chunk)).await.is_ok() {
            self.wanted.permit.note_sent(len);
        }
    }
}

impl Fetch {
    async fn start(wanted: &Wanted) -> Result<Self, Error> {
        let body = wanted
            .upstream
            .ask(&*wanted.permit, &Method::GET, &wanted.pull)
            .await?
            .into_body();
        let len = body
            .size_hint()
            .exact()
            .ok_or(unavailable("it does not say how long the blob is"))?;
        Ok(Self {
            body,
            len,
            hash: Context::new(&SHA256),
            digest: wanted.digest,
        })
    }

    /// The end comes only if all that came before it matches the digest.
    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let frame = in_time(ANSWER_TIMEOUT, async {
            self.body.frame().await.transpose().map_err(unavailable)
        })
        .await?;
        match frame.and_then(|frame| frame.into_data().ok()) {
            Some(chunk) => {
                self.hash.update(&chunk);
                Ok(Some(chunk))
            }
            None if Digest::from(self.hash.clone().finish()) == self.digest => Ok(None),
            None => Err(Error::Corrupt),
        }
    }
}
