//! The folder where a hub, a gateway or an agent keeps its keys: private, held by one process, and safe from crashes.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub struct StateDir {
    path: PathBuf,
    directory: File,
}

impl StateDir {
    /// Makes the folder if need be, and holds it until dropped. `ResourceBusy` means that another process does.
    pub fn open(path: &Path) -> io::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let directory = File::open(path)?;
            match directory.try_lock() {
                Ok(()) => Ok(Self {
                    path: path.into(),
                    directory,
                }),
                Err(TryLockError::WouldBlock) => Err(io::Error::new(
                    io::ErrorKind::ResourceBusy,
                    "another Postern process is using this folder",
                )),
                Err(TryLockError::Error(cause)) => Err(cause),
            }
        };
        open().map_err(naming(path))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        absent_as_none(fs::read(self.join(name))).map_err(naming(&self.join(name)))
    }

    /// Writes a file of mode 0600. After a crash it is whole, old or new. One that is right already is left alone.
    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        if fs::read(self.join(name)).is_ok_and(|old| old == contents) {
            return Ok(());
        }
        let draft = self.join(&format!(".{name}.new"));
        let write = || {
            let mut file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            file.write_all(contents)?;
            file.sync_all()?;
            fs::rename(&draft, self.join(name))?;
            self.directory.sync_all()
        };
        // Half a draft would keep a full disk full.
        write()
            .inspect_err(|_| drop(fs::remove_file(&draft)))
            .map_err(naming(&self.join(name)))
    }

    /// The same for a file that must not be read if it is outdated. Removing it takes no room on the disk.
    pub fn write_or_remove(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.write(name, contents)
            .map_err(|cause| match self.remove(name) {
                Ok(()) => cause,
                Err(_) => io::Error::new(
                    cause.kind(),
                    format!("{cause}, and the outdated file cannot be removed"),
                ),
            })
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        let removed = fs::remove_file(self.join(name)).and_then(|()| self.directory.sync_all());
        absent_as_none(removed)
            .map(drop)
            .map_err(naming(&self.join(name)))
    }

    /// The 32-byte key in a file, which is made at random if it is not there.
    pub fn key(&self, name: &str) -> io::Result<[u8; 32]> {
        match self.read(name)? {
            Some(text) => Self::parse_key(&text).map_err(naming(&self.join(name))),
            None => self.renew_key(name),
        }
    }

    pub fn renew_key(&self, name: &str) -> io::Result<[u8; 32]> {
        let key = crate::random::random();
        self.write(name, format!("{}\n", hex::encode(key)).as_bytes())?;
        Ok(key)
    }

    /// Reads what a key file holds.
    pub fn parse_key(text: &[u8]) -> io::Result<[u8; 32]> {
        hex::FromHex::from_hex(text.trim_ascii()).map_err(|_| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                "not a key of 64 hexadecimal digits",
            )
        })
    }
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_is_private_and_lasts_and_a_damaged_one_is_not_replaced() {
        let root = tempfile::tempdir().unwrap();
        let dir = StateDir::open(&root.path().join("state")).unwrap();
        assert_eq!(dir.key("a.key").unwrap(), dir.key("a.key").unwrap());
        assert_eq!(
            fs::metadata(dir.join("a.key"))
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );

        dir.write("a.key", b"oops").unwrap();
        assert!(
            dir.key("a.key")
                .unwrap_err()
                .to_string()
                .contains("a.key: not a key")
        );
        assert_eq!(dir.read("a.key").unwrap().unwrap(), b"oops");
    }

    #[test]
    fn a_folder_has_one_holder_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let first = StateDir::open(root.path()).unwrap();
        assert_eq!(
            StateDir::open(root.path()).unwrap_err().kind(),
            io::ErrorKind::ResourceBusy
        );
        drop(first);
        StateDir::open(root.path()).unwrap();
    }
}
