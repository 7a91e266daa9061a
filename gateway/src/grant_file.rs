//! Keeps grants across a restart. Resolving the names again would not do: a CDN answers differently each time.
//!
//! The file has a line for each: cluster, address, name, end. Lines are appended, and now and then it is rewritten.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use postern_policy::{Grants, HostName, Timestamp};
use postern_proto::StateDir;
use postern_proto::text::now;

use crate::lock;
use crate::roster::Cluster;

const NAME: &str = "grants";
/// A renewal is written only this often, so a grant that is read back gets this much longer.
const SLACK: Timestamp = 900;
const REWRITE_INTERVAL: Duration = Duration::from_secs(600);
const REWRITE_LINES: usize = 100_000;

pub struct GrantFile {
    dir: Arc<StateDir>,
    tail: Mutex<Tail>,
}

struct Tail {
    file: File,
    opened: Instant,
    lines: usize,
}

impl GrantFile {
    /// Opens the file, and returns the grants in it by cluster.
    pub fn open(dir: Arc<StateDir>, limit: usize) -> io::Result<(Self, AHashMap<String, Grants>)> {
        let mut clusters: AHashMap<String, Grants> = AHashMap::new();
        let text = dir.read(NAME)?.unwrap_or_default();
        // A crash can leave half a line.
        for (cluster, address, name, end) in String::from_utf8_lossy(&text).lines().filter_map(parse) {
            let end = end.saturating_add(SLACK);
            if end > now() {
                clusters.entry(cluster.into()).or_insert_with(|| Grants::new(limit)).insert(address, &name, end);
            }
        }
        let mut tail = Tail::open(&dir)?;
        tail.file.write_all(b"\n")?;
        Ok((Self { dir, tail: Mutex::new(tail) }, clusters))
    }

    /// Grants `addresses` under `name`. When this returns, the firewall honours them, and so will the next process.
    ///
    /// Returns the lines that were news.
    pub fn grant(&self, cluster: &Cluster, name: &HostName, addresses: &[Ipv4Addr], end: Timestamp) -> String {
        let mut grants = lock(&cluster.grants);
        let is_news =
            |address: &&Ipv4Addr| grants.insert(**address, name, end).is_none_or(|old| old / SLACK < end / SLACK);
        let lines: Vec<String> = addresses.iter().filter(is_news).map(|a| line(&cluster.name, *a, name, end)).collect();
        drop(grants);
        let news = lines.concat();
        if !news.is_empty() {
            let mut tail = lock(&self.tail);
            // With a full disk egress goes on. The rewrite is then due, and its failure is reported.
            let written = tail.file.write_all(news.as_bytes());
            tail.lines += if written.is_ok() { lines.len() } else { REWRITE_LINES };
        }
        news
    }

    pub fn is_due(&self) -> bool {
        let tail = lock(&self.tail);
        tail.lines >= REWRITE_LINES || tail.opened.elapsed() >= REWRITE_INTERVAL
    }

    /// Drops the grants that have ended, and writes the rest afresh.
    pub fn rewrite(&self, clusters: &[Arc<Cluster>]) -> io::Result<()> {
        let mut tail = lock(&self.tail);
        self.dir.write(NAME, lines_of(clusters).as_bytes())?;
        *tail = Tail::open(&self.dir)?;
        Ok(())
    }
}

impl Tail {
    fn open(dir: &StateDir) -> io::Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(dir.join(NAME))?;
        Ok(Self { file, opened: Instant::now(), lines: 0 })
    }
}

/// Every grant that has not ended. Those that have are dropped.
pub fn lines_of(clusters: &[Arc<Cluster>]) -> String {
    let mut text = String::new();
    for cluster in clusters {
        let mut grants = lock(&cluster.grants);
        grants.sweep(now());
        let copy: Vec<_> = grants.iter().map(|(address, name, end)| (address, name.clone(), end)).collect();
        drop(grants);
        text.extend(copy.iter().map(|(address, name, end)| line(&cluster.name, *address, name, *end)));
    }
    text
}

fn line(cluster: &str, address: Ipv4Addr, name: &HostName, end: Timestamp) -> String {
    format!("{cluster} {address} {name} {end}\n")
}

pub fn parse(line: &str) -> Option<(&str, Ipv4Addr, HostName, Timestamp)> {
    let [cluster, address, name, end] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some((cluster, address.parse().ok()?, name.parse().ok()?, end.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use postern_policy::{Egress, Policy};

    use super::*;

    #[test]
    fn grants_outlive_a_crash_in_the_middle_of_a_line_and_a_rewrite() {
        let root = tempfile::tempdir().unwrap();
        let dir = Arc::new(StateDir::open(root.path()).unwrap());
        dir.write(NAME, b"prod 192.0.2.9 ended.test 5\nprod 192.0.2.8 ha").unwrap();
        let (name, address) = ("a.test".parse().unwrap(), Ipv4Addr::new(192, 0, 2, 1));
        let grants = Arc::new(Mutex::new(Grants::new(9)));
        let cluster = Arc::new(Cluster { name: "prod".into(), policy: Policy::new(Egress::default(), 0), grants });

        let (file, _) = GrantFile::open(dir.clone(), 9).unwrap();
        file.grant(&cluster, &name, &[address], now() + 30);
        for _ in 0..2 {
            let (_, loaded) = GrantFile::open(dir.clone(), 9).unwrap();
            assert_eq!(loaded["prod"].iter().map(|grant| (grant.0, grant.1)).collect::<Vec<_>>(), [(address, &name)]);
            file.rewrite(std::slice::from_ref(&cluster)).unwrap();
        }
    }
}
