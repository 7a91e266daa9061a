//! Writes the latest of what it is given to a file, apart from the loop that must not wait for a disk.

use std::sync::Arc;

use postern_proto::StateDir;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinHandle};

pub struct Saver<T> {
    latest: watch::Sender<Option<T>>,
    task: JoinHandle<()>,
}

impl<T: PartialEq + Send + Sync + 'static> Saver<T> {
    /// `complaint` opens the log line of a write that has failed.
    pub fn start(dir: Arc<StateDir>, name: &'static str, encode: fn(&T) -> Vec<u8>, complaint: &'static str) -> Self {
        let (latest, mut changes) = watch::channel(None);
        let task = tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                let Some(bytes) = changes.borrow_and_update().as_ref().map(encode) else { continue };
                let dir = dir.clone();
                if let Ok(Err(cause)) = tokio::task::spawn_blocking(move || dir.write(name, &bytes)).await {
                    tracing::error!("{complaint}: {cause}");
                }
            }
        });
        Self { latest, task }
    }

    pub fn save(&self, value: T) {
        self.latest.send_replace(Some(value));
    }

    pub fn save_if_changed(&self, value: T) {
        if self.latest.borrow().as_ref() != Some(&value) {
            self.save(value);
        }
    }

    /// Waits for the last write.
    pub async fn finish(self) -> Result<(), JoinError> {
        drop(self.latest);
        self.task.await
    }
}
