//! Writes the flow log to a file as JSON lines, on a thread of its own, so that a slow disk holds up nothing else.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::log::Reader;
use crate::warning::Warning;

const STANDARD_OUTPUT: &str = "-";

pub struct FlowFile {
    path: PathBuf,
    file: Option<File>,
    /// Whether the last write failed, and may have left half a line.
    is_torn: bool,
}

impl FlowFile {
    /// A wrong path is an error. A full disk is not, since the gateway must forward all the same.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut file = Self {
            path: path.into(),
            file: None,
            is_torn: false,
        };
        match file.append("") {
            Err(cause)
                if !matches!(
                    cause.kind(),
                    ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                ) =>
            {
                Err(cause).with_context(|| format!("cannot open the flow log {}", path.display()))
            }
            _ => Ok(file),
        }
    }

    pub fn follow(mut self, mut reader: Reader) -> Warning {
        let warning = Warning::default();
        let ours = warning.clone();
        std::thread::spawn(move || {
            let mut records = Vec::new();
            let mut reported = 0;
            while let count @ 1.. = reader.records.blocking_recv_many(&mut records, 1024) {
                let lines = records
                    .drain(..)
                    .filter_map(|record| serde_json::to_string(&record).ok());
                let failure = self
                    .append(&lines.map(|line| line + "\n").collect::<String>())
                    .err();
                if failure.is_some() {
                    reader.losses.add(count as u64);
                } else if reader.records.is_empty() && reader.losses.total() > reported {
                    reported = reader.losses.total();
                    tracing::warn!(
                        "{reported} records in all are missing from the flow log's file"
                    );
                }
                let path = self.path.display();
                ours.set(failure.map(|cause| {
                    format!("cannot write the flow log {path}, so records are lost: {cause}")
                }));
            }
        });
        warning
    }

    fn append(&mut self, lines: &str) -> io::Result<()> {
        if self.path == Path::new(STANDARD_OUTPUT) {
            return io::stdout().write_all(lines.as_bytes());
        }
        let mut file = match self.file.take() {
            Some(file) if self.is_still_at_its_path(&file) => file,
            rotated => {
                self.is_torn &= rotated.is_none();
                OpenOptions::new()
                    .append(true)
                    .create(true)
                    .mode(0o640)
                    .open(&self.path)?
            }
        };
        let start = if self.is_torn { "\n" } else { "" };
        let length_before = file.metadata()?.len();
        let written = file.write_all([start, lines].concat().as_bytes());
        self.is_torn = written.is_err() && (self.is_torn || file.metadata()?.len() > length_before);
        self.file = Some(file);
        written
    }

    fn is_still_at_its_path(&self, file: &File) -> bool {
        let identity =
            |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
        identity(file.metadata()) == identity(fs::metadata(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_follow_the_path_through_a_rename_a_removal_and_a_truncation() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("flows");
        let rotated = root.path().join("flows.1");
        let read = |path: &Path| fs::read_to_string(path).unwrap();
        let mut file = FlowFile::open(&path).unwrap();
        file.append("one\n").unwrap();
        fs::rename(&path, &rotated).unwrap();
        file.append("two\n").unwrap();
        assert_eq!([read(&rotated), read(&path)], ["one\n", "two\n"]);
        fs::remove_file(&path).unwrap();
        file.append("three\n").unwrap();
        assert_eq!(read(&path), "three\n");
        fs::write(&path, "").unwrap();
        file.append("four\n").unwrap();
        assert_eq!(read(&path), "four\n");
    }
}
