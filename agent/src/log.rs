//! The agent's log: on standard error, and the latest of it in its folder, since Talos has no shell to read it from.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

use postern_os::StateDir;
use postern_os::clock::now;
use postern_os::text::time;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The size limit of each of the two log files.
const SIZE: u64 = 32 << 10;

#[derive(Clone)]
pub struct Log {
    newer: PathBuf,
    older: PathBuf,
}

impl Log {
    pub fn start(dir: &StateDir) -> Self {
        let log = Self {
            newer: dir.join("agent.log"),
            older: dir.join("agent.log.1"),
        };
        let writer = log.clone();
        // Talos and systemd both add the time.
        let format = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
        let ours = Targets::new().with_target("postern", Level::INFO);
        tracing_subscriber::registry()
            .with(format.with_target(false).without_time())
            .with(ours)
            .init();
        log
    }

    pub fn recent(&self) -> Vec<u8> {
        [&self.older, &self.newer]
            .into_iter()
            .flat_map(fs::read)
            .flatten()
            .collect()
    }

    fn keep(&self, line: &[u8]) -> io::Result<()> {
        if self.newer.metadata().is_ok_and(|file| file.len() > SIZE) {
            fs::rename(&self.newer, &self.older)?;
        }
        let line = [time(now()).as_bytes(), b" ", line].concat();
        OpenOptions::new()
            .append(true)
            .create(true)
            .open(&self.newer)?
            .write_all(&line)
    }
}

/// Each write is one whole line.
impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A full disk must not silence the console.
        let _ = self.keep(line);
        io::stderr().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_lines_are_kept_in_order_and_within_a_bound() {
        let dir = tempfile::tempdir().unwrap();
        let log = Log {
            newer: dir.path().join("new"),
            older: dir.path().join("old"),
        };
        (0..10_000).for_each(|number| log.keep(format!("{number}\n").as_bytes()).unwrap());
        let recent = String::from_utf8(log.recent()).unwrap();
        let numbers: Vec<u32> = recent
            .lines()
            .map(|line| line.split_once(' ').unwrap().1.parse().unwrap())
            .collect();
        assert_eq!(numbers, (numbers[0]..10_000).collect::<Vec<_>>());
        assert!((SIZE..2 * SIZE + 100).contains(&(recent.len() as u64)));
    }
}
