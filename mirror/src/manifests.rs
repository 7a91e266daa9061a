//! Manifests, by tag or by digest. A tag is checked at each pull, and its last manifest stands in during an outage.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use http::Method;
use http::header::CONTENT_TYPE;
use hyper::body::Bytes;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::cache::{Cache, Key};
use crate::upstream::{MANIFEST_TYPES, Upstream, in_time, read_whole};
use crate::{Digest, Error, Object, Permit, Pull, unavailable};

pub const DIGEST_HEADER: &str = "docker-content-digest";
const LARGEST_MANIFEST: usize = 4 << 20;
/// How long a pull waits for the registry before the last manifest stands in, and how long it then goes on doing so.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);
const CHECKS_KEPT: usize = 4096;

#[derive(Clone)]
pub struct Manifest {
    pub media_type: &'static str,
    pub body: Bytes,
}

pub struct Manifests {
    cache: Arc<Cache>,
    upstream: Arc<Upstream>,
    /// Pulls of one manifest take turns, so that a crowd asks the registry once.
    checks: Mutex<LruCache<Key, Arc<tokio::sync::Mutex<Option<Check>>>>>,
}

/// The last time that the registry was asked.
struct Check {
    /// It answers for every pull that came before this.
    good_until: Instant,
    failure: Option<Error>,
}

impl Manifest {
    pub fn digest(&self) -> Digest {
        Digest::of(&self.body)
    }

    /// Its own digest, and for an index those of its manifests.
    pub fn digests(&self) -> Vec<Digest> {
        let json: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let listed = json["manifests"].as_array().into_iter().flatten().take(256);
        listed
            .filter_map(|it| it["digest"].as_str()?.parse().ok())
            .chain([self.digest()])
            .collect()
    }

    fn new(media_type: &[u8], body: Bytes) -> Option<Self> {
        let media_type = MANIFEST_TYPES
            .into_iter()
            .find(|known| media_type.starts_with(known.as_bytes()))?;
        Some(Self { media_type, body })
    }
}

impl Manifests {
    pub fn new(cache: Arc<Cache>, upstream: Arc<Upstream>) -> Self {
        Self {
            cache,
            upstream,
            checks: Mutex::new(LruCache::new(CHECKS_KEPT)),
        }
    }

    pub async fn get(&self, permit: &dyn Permit, pull: &Pull) -> Result<Manifest, Error> {
        let came_at = Instant::now();
        let key = Key::new(permit, pull);
        let turn = {
            let mut checks = self.checks.lock();
            let turn = checks.get(&key).cloned().unwrap_or_default();
            checks.insert(key.clone(), turn.clone());
            turn
        };
        let mut last = turn.lock().await;
        let cached = self.read(key.clone()).await;
        let shared = last.as_ref().filter(|check| came_at <= check.good_until);
        let outcome = match (&pull.object, &cached, shared) {
            (Object::Manifest(digest), Some(cached), _) if cached.digest() == *digest => {
                Ok(cached.clone())
            }
            (
                _,
                _,
                Some(Check {
                    failure: Some(failure),
                    ..
                }),
            ) => Err(failure.clone()),
            (Object::Tag(_), Some(cached), Some(_)) => Ok(cached.clone()),
            _ => {
                let asked_at = Instant::now();
                let outcome = self.fetch(permit, pull, cached.as_ref()).await;
                let good_until = match &outcome {
                    Err(failure) if failure.is_outage() && cached.is_some() => {
                        Instant::now() + OUTAGE_TIMEOUT
                    }
                    Err(failure) if failure.is_outage() => Instant::now(),
                    _ => asked_at,
                };
                *last = Some(Check {
                    good_until,
                    failure: outcome.as_ref().err().cloned(),
                });
                outcome
            }
        };
        match (outcome, cached) {
            (Err(failure), Some(cached))
                if failure.is_outage() && matches!(pull.object, Object::Tag(_)) =>
            {
                Ok(cached)
            }
            // A tag that was deleted or closed must not come back in an outage.
            (Err(failure), Some(_)) => {
                self.cache.remove(&key);
                Err(failure)
            }
            (outcome, _) => outcome,
        }
    }

    async fn fetch(
        &self,
        permit: &dyn Permit,
        pull: &Pull,
        cached: Option<&Manifest>,
    ) -> Result<Manifest, Error> {
        let named = |headers: &http::HeaderMap| {
            headers
                .get(DIGEST_HEADER)?
                .to_str()
                .ok()?
                .parse::<Digest>()
                .ok()
        };
        // Registries do not count a HEAD against their limits.
        if let (Object::Tag(_), Some(cached)) = (&pull.object, cached) {
            let head = in_time(
                OUTAGE_TIMEOUT,
                self.upstream.ask(permit, &Method::HEAD, pull),
            )
            .await?;
            if named(head.headers()) == Some(cached.digest()) {
                return Ok(cached.clone());
            }
        }
        let response = self.upstream.ask(permit, &Method::GET, pull).await?;
        let expected = match pull.object {
            Object::Manifest(digest) => Some(digest),
            _ => named(response.headers()),
        };
        let media_type = response.headers().get(CONTENT_TYPE).cloned();
        let body = read_whole(response, LARGEST_MANIFEST).await?;
        let manifest = media_type.and_then(|it| Manifest::new(it.as_bytes(), body));
        let manifest = manifest.ok_or(unavailable("what it sent is no manifest"))?;
        if expected.is_some_and(|digest| digest != manifest.digest()) {
            return Err(Error::Corrupt);
        }
        let by_digest = Pull {
            object: Object::Manifest(manifest.digest()),
            ..pull.clone()
        };
        let mut keys = vec![Key::new(permit, &by_digest), Key::new(permit, pull)];
        keys.dedup();
        let (cache, stored) = (
            self.cache.clone(),
            [manifest.media_type.as_bytes(), b"\n", &manifest.body].concat(),
        );
        let _ =
            spawn_blocking(move || keys.into_iter().for_each(|key| cache.put(key, &stored))).await;
        Ok(manifest)
    }

    /// A manifest is stored after a line with its media type.
    async fn read(&self, key: Key) -> Option<Manifest> {
        let cache = self.cache.clone();
        let read = move || {
            let mut stored = Vec::new();
            cache.get(&key)?.read_to_end(&mut stored).ok()?;
            let body = stored.split_off(stored.iter().position(|byte| *byte == b'\n')? + 1);
            Manifest::new(&stored, body.into())
        };
        spawn_blocking(read).await.ok()?
    }
}
