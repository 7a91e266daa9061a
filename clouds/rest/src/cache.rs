//! Answers that callers share, so that a thousand nodes who ask at once cost one request.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_cloud::Result;

const FAILURES_KEPT: Duration = Duration::from_secs(2);
/// A stranger may choose a key. Past this many, the cache starts again.
const MOST_KEYS: usize = 1024;

/// An answer, with the time when it was asked for.
type Entry<V> = Arc<tokio::sync::Mutex<Option<(Instant, Result<V>)>>>;

pub struct Cache<K, V>(Mutex<HashMap<K, Entry<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    /// The last answer if it is younger than its `life`, and otherwise that of `fetch`.
    pub async fn get(
        &self,
        key: K,
        life: impl Fn(&V) -> Duration,
        fetch: impl Future<Output = Result<V>>,
    ) -> Result<V> {
        let called_at = Instant::now();
        let entry = {
            let mut entries = self.0.lock();
            if entries.len() >= MOST_KEYS && !entries.contains_key(&key) {
                entries.clear();
            }
            entries.entry(key).or_default().clone()
        };
        let mut entry = entry.lock().await;
        if let Some((asked_at, answer)) = &*entry
            && called_at < *asked_at + answer.as_ref().map_or(FAILURES_KEPT, life)
        {
            return answer.clone();
        }
        let asked_at = Instant::now();
        entry.insert((asked_at, fetch.await)).1.clone()
    }

    pub fn forget(&self, key: &K) {
        self.0.lock().remove(key);
    }
}
