//! The calls that were turned away, for the operator to read. Anyone can cause one, so they are counted in memory and
//! written together: a flood costs the store a few small writes a second.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;

use postern_os::text::printable;

use crate::error::{Error, Result};
use crate::lock;
use crate::store::{LONGEST_REFUSAL, Store};

const KINDS_IN_A_WRITE: usize = 100;

#[derive(Default)]
pub struct Refusals(Mutex<HashMap<(IpAddr, String), u32>>);

impl Refusals {
    /// Notes `error` if it is a refusal, and gives it back.
    pub fn note(&self, address: IpAddr, error: Error) -> Error {
        if !matches!(error, Error::NotFound(_) | Error::Internal(_)) {
            let kind = (address, printable(&error.to_string()).chars().take(LONGEST_REFUSAL).collect());
            let mut counts = lock(&self.0);
            if counts.len() < KINDS_IN_A_WRITE || counts.contains_key(&kind) {
                *counts.entry(kind).or_default() += 1;
            }
        }
        error
    }

    pub async fn flush(&self, store: &Store) -> Result<()> {
        if lock(&self.0).is_empty() {
            return Ok(());
        }
        let mut tx = store.write().await?;
        let counts = std::mem::take(&mut *lock(&self.0));
        for ((address, reason), count) in counts {
            if tx.count_refusal(address, &reason, count).await? {
                tracing::warn!(%address, "refused: {reason}");
            }
        }
        tx.prune_refusals().await?;
        tx.commit().await
    }
}
