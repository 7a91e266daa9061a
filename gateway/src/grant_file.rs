//! Keeps grants across a restart. Resolving the names again would not do: a CDN answers differently each time.
//!
//! Lines are appended, and now and then the file is rewritten. A thread does both, so no look-up waits for the disk.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use postern_os::StateDir;
use postern_os::clock::now;
use tokio::sync::oneshot;

use crate::grant_store::{self, GrantStore, RENEWAL_SLACK};
use crate::warning::Warning;

const NAME: &str = "grants";
const REWRITE_INTERVAL: Duration = Duration::from_secs(600);
const REWRITE_AFTER_BYTES: usize = 8 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How many look-ups' lines wait for the disk. Lines past that limit are left to the next rewrite.
const QUEUE_LEN: usize = 16_384;

pub struct GrantFile {
    commands: mpsc::SyncSender<Command>,
    has_overflowed: Arc<AtomicBool>,
    pub warning: Warning,
}

enum Command {
    Append(String),
    Finish(oneshot::Sender<()>),
}

struct Writer {
    dir: Arc<StateDir>,
    store: Arc<GrantStore>,
    has_overflowed: Arc<AtomicBool>,
    warning: Warning,
    next_rewrite: Instant,
    appended: usize,
}

impl GrantFile {
    /// Reads the file into `store`, and starts the thread that keeps the file up to date.
    pub fn open(dir: Arc<StateDir>, store: Arc<GrantStore>) -> io::Result<Self> {
        let text = dir.read(NAME)?.unwrap_or_default();
        // A crash can leave half a line.
        for (cluster, address, name, end) in String::from_utf8_lossy(&text)
            .lines()
            .filter_map(grant_store::parse)
        {
            let end = end.saturating_add(RENEWAL_SLACK);
            if end > now() {
                store.grant(cluster, &name, &[address], end);
            }
        }
        let (commands, incoming) = mpsc::sync_channel(QUEUE_LEN);
        let file = Self {
            commands,
            has_overflowed: Arc::default(),
            warning: Warning::default(),
        };
        let writer = Writer {
            dir,
            store,
            has_overflowed: file.has_overflowed.clone(),
            warning: file.warning.clone(),
            next_rewrite: Instant::now(),
            appended: 0,
        };
        std::thread::Builder::new()
            .name("grants".into())
            .spawn(move || writer.run(&incoming))?;
        Ok(file)
    }

    pub fn append(&self, lines: &str) {
        if !lines.is_empty()
            && self
                .commands
                .try_send(Command::Append(lines.into()))
                .is_err()
        {
            self.has_overflowed.store(true, Ordering::Relaxed);
        }
    }

    /// Writes the file for the last time, with the renewals that use has brought.
    pub async fn finish(&self) {
        let (done, finished) = oneshot::channel();
        let _ = self.commands.send(Command::Finish(done));
        let _ = finished.await;
    }
}

impl Writer {
    fn run(mut self, commands: &mpsc::Receiver<Command>) {
        loop {
            let is_failing = self.warning.get().is_some();
            let is_untidy =
                self.appended > REWRITE_AFTER_BYTES || self.has_overflowed.load(Ordering::Relaxed);
            if Instant::now() >= self.next_rewrite || (is_untidy && !is_failing) {
                self.rewrite();
            }
            match commands.recv_timeout(self.next_rewrite.saturating_duration_since(Instant::now()))
            {
                // After a failure only a whole new file will do.
                Ok(Command::Append(lines)) if self.warning.get().is_none() => self.append(&lines),
                Ok(Command::Append(_)) | Err(mpsc::RecvTimeoutError::Timeout) => {}
                Ok(Command::Finish(_done)) => return self.rewrite(),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn append(&mut self, lines: &str) {
        let file = OpenOptions::new().append(true).open(self.dir.join(NAME));
        self.appended += lines.len();
        if file
            .and_then(|mut file| file.write_all(lines.as_bytes()))
            .is_err()
        {
            self.rewrite();
        }
    }

    /// Drops the grants that have ended, and writes the rest afresh.
    fn rewrite(&mut self) {
        self.has_overflowed.store(false, Ordering::Relaxed);
        let failure = self.dir.write(NAME, self.store.lines().as_bytes()).err();
        self.appended = 0;
        self.next_rewrite = Instant::now()
            + if failure.is_some() {
                RETRY_INTERVAL
            } else {
                REWRITE_INTERVAL
            };
        self.warning
            .set(failure.map(|cause| format!("cannot save the grants: {cause}")));
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::lock;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

    fn open(dir: &Arc<StateDir>) -> (GrantFile, Arc<GrantStore>) {
        let store = Arc::new(GrantStore::new(9));
        (GrantFile::open(dir.clone(), store.clone()).unwrap(), store)
    }

    fn granted(store: &GrantStore) -> Vec<(Ipv4Addr, String)> {
        lock(&store.of("prod"))
            .iter()
            .map(|(address, name, _)| (address, name.to_string()))
            .collect()
    }

    fn wait_until(condition: impl Fn() -> bool) {
        let began = Instant::now();
        while !condition() {
            assert!(began.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[tokio::test]
    async fn grants_outlive_a_crash_in_the_middle_of_a_line_and_a_rewrite() {
        let root = tempfile::tempdir().unwrap();
        let dir = Arc::new(StateDir::open(root.path()).unwrap());
        dir.write(NAME, b"prod 192.0.2.9 ended.test 5\nprod 192.0.2.8 ha")
            .unwrap();
        let (crashing, store) = open(&dir);
        wait_until(|| dir.read(NAME).unwrap().unwrap().is_empty());
        crashing.append(&store.grant("prod", &"a.test".parse().unwrap(), &[ADDRESS], now() + 30));
        wait_until(|| !dir.read(NAME).unwrap().unwrap().is_empty());
        for _ in 0..2 {
            let (file, store) = open(&dir);
            assert_eq!(granted(&store), [(ADDRESS, "a.test".into())]);
            file.finish().await;
        }
    }

    #[test]
    fn grants_are_made_while_nothing_can_be_written_and_are_saved_once_it_can() {
        let root = tempfile::tempdir().unwrap();
        let dir = Arc::new(StateDir::open(root.path()).unwrap());
        // No draft can be made where a folder has its name.
        std::fs::create_dir(dir.join(".grants.new")).unwrap();
        let (file, store) = open(&dir);
        file.append(&store.grant("prod", &"a.test".parse().unwrap(), &[ADDRESS], now() + 30));
        assert_eq!(granted(&store), [(ADDRESS, "a.test".into())]);
        wait_until(|| {
            file.warning
                .get()
                .is_some_and(|it| it.contains(dir.join(NAME).to_str().unwrap()))
        });

        std::fs::remove_dir(dir.join(".grants.new")).unwrap();
        wait_until(|| file.warning.get().is_none());
        assert!(
            dir.read(NAME)
                .unwrap()
                .unwrap()
                .starts_with(b"prod 192.0.2.1 a.test ")
        );
    }
}
