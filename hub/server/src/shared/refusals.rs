//! The calls that were turned away, for the operator to read.
//!
//! Anyone can cause one, so they are counted in memory and written together. A flood costs one small write a second.

use std::collections::HashMap;
use std::net::IpAddr;

use parking_lot::Mutex;
use postern_os::text::printable;
use postern_store::{LONGEST_REFUSAL, Store};

use crate::base::error::{Error, Result};

const KINDS_IN_A_WRITE: usize = 100;

pub struct Refusals {
    store: Store,
    unwritten: Mutex<HashMap<(IpAddr, String), u32>>,
}

impl Refusals {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            unwritten: Mutex::default(),
        }
    }

    /// Notes `error` if it is a refusal, and gives it back.
    pub fn note(&self, address: IpAddr, error: Error) -> Error {
        if !matches!(error, Error::NotFound(_) | Error::Internal(_)) {
            let kind = (
                address,
                printable(&error.to_string())
                    .chars()
                    .take(LONGEST_REFUSAL)
                    .collect(),
            );
            let mut counts = self.unwritten.lock();
            if counts.len() < KINDS_IN_A_WRITE || counts.contains_key(&kind) {
                *counts.entry(kind).or_default() += 1;
            }
        }
        error
    }

    pub async fn flush(&self) -> Result<()> {
        if self.unwritten.lock().is_empty() {
            return Ok(());
        }
        let mut tx = self.store.write().await?;
        let counts = std::mem::take(&mut *self.unwritten.lock());
        for ((address, reason), count) in counts {
            if tx.count_refusal(address, &reason, count).await? {
                tracing::warn!(%address, "refused: {reason}");
            }
        }
        tx.prune_refusals().await?;
        Ok(tx.commit().await?)
    }
}
