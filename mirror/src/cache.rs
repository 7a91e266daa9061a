//! A folder of files with a bound on their size. The file that has been unused longest goes first.
//!
//! A file gets its name only once it is whole and verified. Any failure here only means that something is not cached.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use hashlink::LinkedHashMap;
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use secrecy::ExposeSecret;
use tempfile::NamedTempFile;

use crate::{Digest, Permit, Pull};

const BLOCK: u64 = 4096;
/// The cache leaves a tenth of its disk free for the gateway's state, and no more than this.
const MOST_LEFT_FREE: u64 = 2 << 30;

/// A file's name. It stands for an object together with who fetched it, from where, and as which user. A digest alone
/// would give a private layer to anyone who knows it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(String);

pub struct Cache {
    dir: PathBuf,
    limit: u64,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    /// The size of each file, the longest unused first.
    files: LinkedHashMap<Key, u64>,
    /// The size of the files and the drafts.
    used: u64,
    /// The size of the drafts. The disk may not have lost that room yet.
    promised: u64,
}

/// A file that is being written. It is deleted unless it is kept.
pub struct Draft {
    file: NamedTempFile,
    room: Room,
}

struct Room(Arc<Cache>, u64);

impl Key {
    pub fn new(permit: &dyn Permit, pull: &Pull) -> Self {
        let user = permit
            .login()
            .and_then(|login| login.expose_secret().split(':').next());
        Self(Digest::of(format!("{:?}", (permit.tenant(), user, pull.url())).as_bytes()).hex())
    }
}

impl Cache {
    /// Takes over the files of an earlier run, and deletes its drafts.
    pub fn open(dir: PathBuf, limit: u64) -> Arc<Self> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            match entry.metadata() {
                Ok(metadata) if !name.starts_with('.') => {
                    found.push((metadata.modified().ok(), name, metadata.len()))
                }
                _ => drop(fs::remove_file(entry.path())),
            }
        }
        found.sort();
        let files: LinkedHashMap<_, _> = found
            .into_iter()
            .map(|(_, name, len)| (Key(name), on_disk(len)))
            .collect();
        let cache = Self {
            dir,
            limit,
            index: Mutex::new(Index {
                used: files.values().sum(),
                files,
                promised: 0,
            }),
        };
        cache.evict_to(&mut cache.index.lock(), limit);
        cache.into()
    }

    pub fn get(&self, key: &Key) -> Option<File> {
        self.index.lock().files.to_back(key)?;
        let file = File::open(self.dir.join(&key.0)).ok()?;
        // So that the order outlives a restart.
        let _ = file.set_modified(SystemTime::now());
        Some(file)
    }

    pub fn put(self: &Arc<Self>, key: Key, bytes: &[u8]) {
        let write = |mut draft: Draft| draft.file.write_all(bytes).and_then(|()| draft.keep(key));
        if let Some(Err(cause)) = self.draft(bytes.len() as u64).map(write) {
            tracing::warn!("cannot cache a manifest: {cause}");
        }
    }

    pub fn remove(&self, key: &Key) {
        let mut index = self.index.lock();
        index.used -= index.files.remove(key).unwrap_or(0);
        let _ = fs::remove_file(self.dir.join(&key.0));
    }

    /// Makes room for a file of `len` bytes, unless it could not fit even in an empty cache.
    pub fn draft(self: &Arc<Self>, len: u64) -> Option<Draft> {
        let size = on_disk(len);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.dir)
            .ok()?;
        let disk = statvfs(&self.dir).ok()?;
        let [total, free] =
            [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
        let room = {
            let mut index = self.index.lock();
            let on_this_disk =
                (index.used - index.promised + free).saturating_sub(MOST_LEFT_FREE.min(total / 10));
            let for_others = self
                .limit
                .min(on_this_disk)
                .checked_sub(size)
                .filter(|rest| *rest >= index.promised)?;
            self.evict_to(&mut index, for_others);
            index.used += size;
            index.promised += size;
            Room(self.clone(), size)
        };
        Some(Draft {
            file: NamedTempFile::new_in(&self.dir).ok()?,
            room,
        })
    }

    fn evict_to(&self, index: &mut Index, size: u64) {
        while index.used > size
            && let Some((key, freed)) = index.files.pop_front()
        {
            index.used -= freed;
            let _ = fs::remove_file(self.dir.join(key.0));
        }
    }
}

impl Draft {
    pub fn file(&self) -> io::Result<File> {
        self.file.as_file().try_clone()
    }

    pub fn keep(self, key: Key) -> io::Result<()> {
        let Room(cache, size) = &self.room;
        self.file.as_file().sync_data()?;
        let mut index = cache.index.lock();
        self.file.persist(cache.dir.join(&key.0))?;
        index.used += size;
        index.used -= index.files.insert(key, *size).unwrap_or(0);
        Ok(())
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut index = self.0.index.lock();
        index.used -= self.1;
        index.promised -= self.1;
    }
}

fn on_disk(len: u64) -> u64 {
    len.max(1).div_ceil(BLOCK).saturating_mul(BLOCK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_file_makes_room_and_what_can_never_fit_evicts_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let key = |name: &str| Key(name.into());
        let names = |cache: &Cache| ["a", "b", "c"].map(|name| cache.get(&key(name)).is_some());
        let cache = Cache::open(dir.path().into(), 2 * BLOCK);
        cache.put(key("a"), b"1");
        cache.put(key("b"), b"2");
        cache.get(&key("a"));
        cache.put(key("c"), b"3");
        assert!(cache.draft(2 * BLOCK + 1).is_none() && cache.draft(u64::MAX).is_none());
        assert_eq!(names(&cache), [true, false, true]);

        fs::write(dir.path().join(".tmp1"), "a draft that a crash left").unwrap();
        assert_eq!(
            names(&Cache::open(dir.path().into(), 2 * BLOCK)),
            [true, false, true]
        );
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
        assert_eq!(names(&Cache::open(dir.path().into(), 0)), [false; 3]);
    }
}
