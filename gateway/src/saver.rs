//! Writes the latest value to a file in the background, so that the main loop never waits for a disk.

use std::sync::Arc;
use std::time::Duration;

use postern_os::StateDir;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinHandle};

use crate::warning::Warning;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Saver<T> {
    latest: watch::Sender<Option<T>>,
    task: JoinHandle<()>,
    pub warning: Warning,
}

pub struct SavedFile<T> {
    pub name: &'static str,
    pub encode: fn(&T) -> Vec<u8>,
    /// Whether an outdated file is worse than none.
    pub must_be_current: bool,
    /// The warning to show while the file cannot be written.
    pub warning: &'static str,
}

impl<T: PartialEq + Send + Sync + 'static> Saver<T> {
    pub fn start(dir: Arc<StateDir>, file: SavedFile<T>) -> Self {
        let (latest, mut changes) = watch::channel(None);
        let file = Arc::new(file);
        let warning = Warning::default();
        let ours = warning.clone();
        let task = tokio::spawn(async move {
            loop {
                let is_last = tokio::select! {
                    changed = changes.changed() => changed.is_err(),
                    () = tokio::time::sleep(RETRY_INTERVAL), if ours.get().is_some() => false,
                };
                if is_last && ours.get().is_none() {
                    return;
                }
                let Some(bytes) = changes.borrow_and_update().as_ref().map(file.encode) else {
                    continue;
                };
                let dir = dir.clone();
                let file = file.clone();
                ours.set(
                    tokio::task::spawn_blocking(move || file.write(&dir, &bytes).err())
                        .await
                        .ok()
                        .flatten(),
                );
                if is_last {
                    return;
                }
            }
        });
        Self {
            latest,
            task,
            warning,
        }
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

impl<T> SavedFile<T> {
    fn write(&self, dir: &StateDir, bytes: &[u8]) -> Result<(), String> {
        let saved = if self.must_be_current {
            dir.write_or_remove(self.name, bytes)
        } else {
            dir.write(self.name, bytes)
        };
        saved.map_err(|cause| format!("{}: {cause}", self.warning))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn until(condition: impl Fn() -> bool) {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    #[tokio::test]
    async fn a_failed_save_removes_the_outdated_file_is_shown_and_is_tried_until_it_works() {
        let root = tempfile::tempdir().unwrap();
        let dir = Arc::new(StateDir::open(root.path()).unwrap());
        dir.write("state", b"old").unwrap();
        // No draft can be made where a folder has its name.
        std::fs::create_dir(dir.join(".state.new")).unwrap();
        let file = SavedFile {
            name: "state",
            encode: Vec::clone,
            must_be_current: true,
            warning: "cannot save",
        };
        let saver = Saver::start(dir.clone(), file);

        let story = async {
            saver.save(b"new".into());
            until(|| saver.warning.get().is_some()).await;
            assert!(
                saver
                    .warning
                    .get()
                    .unwrap()
                    .starts_with(&format!("cannot save: {}", dir.join("state").display()))
            );
            assert_eq!(dir.read("state").unwrap(), None);

            std::fs::remove_dir(dir.join(".state.new")).unwrap();
            until(|| saver.warning.get().is_none()).await;
            assert_eq!(dir.read("state").unwrap().unwrap(), b"new");
        };
        tokio::time::timeout(Duration::from_secs(60), story)
            .await
            .unwrap();
    }
}
