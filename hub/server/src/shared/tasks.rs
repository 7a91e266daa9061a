//! Background tasks, each with a name and the result of its last run.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::error::Result;

/// For each task, whether its last run failed.
#[derive(Default)]
pub struct Tasks(Mutex<BTreeMap<&'static str, bool>>);

/// Takes a task off the list when it stops, as when its hub stops leading.
struct Listed<'a>(&'a Tasks, &'static str);

impl Tasks {
    /// Runs `work` now, and again `seconds` after each run has ended.
    pub async fn every<F>(
        &self,
        seconds: u64,
        name: &'static str,
        work: impl Fn() -> F,
    ) -> Infallible
    where
        F: Future<Output = Result<()>>,
    {
        let _listed = Listed(self, name);
        loop {
            let outcome = work().await;
            self.0.lock().insert(name, outcome.is_err());
            if let Err(cause) = outcome {
                tracing::error!(task = name, "{cause}");
            }
            tokio::time::sleep(Duration::from_secs(seconds)).await;
        }
    }

    pub fn last_results(&self) -> BTreeMap<&'static str, bool> {
        self.0.lock().clone()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(self.1);
    }
}
