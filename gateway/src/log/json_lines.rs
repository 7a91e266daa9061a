//! Writes the flow log to a file, on a thread of its own, so that a slow disk holds up nothing else.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;

use super::Reader;

pub struct JsonLines(Box<dyn Write + Send>);

impl JsonLines {
    /// `-` is standard output. A file is appended to, so it can be rotated by copying and truncating.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self(Box::new(io::stdout())));
        }
        let file = OpenOptions::new().append(true).create(true).mode(0o640).open(path);
        Ok(Self(Box::new(file.with_context(|| format!("cannot open the flow log {}", path.display()))?)))
    }

    pub fn follow(mut self, mut reader: Reader) {
        std::thread::spawn(move || {
            let (mut records, mut dropped, mut failing) = (Vec::new(), 0, false);
            while reader.records.blocking_recv_many(&mut records, 1024) > 0 {
                let lines = records.drain(..).filter_map(|record| serde_json::to_string(&record).ok());
                let text: String = lines.map(|line| line + "\n").collect();
                let result = self.0.write_all(text.as_bytes()).and_then(|()| self.0.flush());
                if let (false, Err(cause)) = (std::mem::replace(&mut failing, result.is_err()), result) {
                    tracing::error!("cannot write the flow log, so records are lost: {cause}");
                }
                if reader.records.is_empty() && reader.dropped() > dropped {
                    dropped = reader.dropped();
                    tracing::warn!("the flow log's file fell behind; {dropped} records were dropped in all");
                }
            }
        });
    }
}
