//! Makes a crowd of agents queue. Without it each call would wait behind all the others, until every one timed out.

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::base::error::{Error, Result};

/// A little less than an agent waits for an answer.
pub const QUEUE_TIMEOUT: Duration = Duration::from_secs(100);
/// For the work of one call, once it is that call's turn.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Calls get their turns in the order in which they came.
pub struct AdmissionQueue(Semaphore);

impl AdmissionQueue {
    pub fn new(calls_at_once: usize) -> Self {
        Self(Semaphore::new(calls_at_once))
    }

    /// `work` makes its future only when its turn has come, so a call takes little memory while it waits.
    pub async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F,
    ) -> Result<T> {
        let busy = |_| Error::TryAgain("the hub is busy with other nodes".into());
        let _turn = timeout(QUEUE_TIMEOUT, self.0.acquire())
            .await
            .map_err(busy)?;
        timeout(CALL_TIMEOUT, Box::pin(work()))
            .await
            .map_err(|_| too_slow())?
    }
}

pub fn too_slow() -> Error {
    Error::TryAgain(format!(
        "the call was over the limit of {} s",
        CALL_TIMEOUT.as_secs()
    ))
}
