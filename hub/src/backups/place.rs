//! Where backups are kept: a folder, or S3. Each is `FOLDER/TIME-OWNER.backup`, and its name is all that is known of it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, ensure};
use postern_aws::{Account, Bucket};
use postern_os::text::time;
use postern_proto::Pin;
use postern_proto::v1::Backup;
use tokio::task::block_in_place;

const ENDING: &str = ".backup";

#[derive(Clone, Debug)]
pub enum Place {
    Folder(PathBuf),
    /// Of the hub's own account, in the region that `AWS_REGION` names.
    S3 {
        bucket: String,
        prefix: String,
    },
}

/// The backups of one thing.
pub struct Series {
    pub folder: String,
    /// Tells them from those of an earlier hub or cluster in the same folder, which are left alone. Unset for anyone's.
    pub owner: Option<String>,
}

impl Series {
    pub fn of_hub(pin: Option<&Pin>) -> Self {
        Self { folder: "hub".into(), owner: pin.map(|pin| pin.to_string()["sha256:".len()..][..8].into()) }
    }
}

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let Some(rest) = text.strip_prefix("s3://") else {
            ensure!(!text.contains("://"), "give a folder, or s3://BUCKET/PREFIX");
            return Ok(Self::Folder(std::path::absolute(text)?));
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(!bucket.is_empty(), "give a bucket after s3://");
        Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.trim_matches('/').into() })
    }
}

impl Place {
    /// Newest first.
    pub async fn list(&self, series: &Series) -> anyhow::Result<Vec<Backup>> {
        let folder = self.path(series, "");
        let files = match (self.bucket().await?, fs::read_dir(&folder)) {
            (Some(bucket), _) => bucket
                .list(&folder)
                .await?
                .into_iter()
                .map(|(key, size)| (key[folder.len()..].to_owned(), size))
                .collect(),
            (None, Err(cause)) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            (None, entries) => {
                let file =
                    |entry: fs::DirEntry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?.len()));
                entries.with_context(|| format!("cannot read {folder}"))?.flatten().filter_map(file).collect()
            }
        };
        let mut backups: Vec<Backup> = files
            .iter()
            .filter_map(|(name, bytes)| self.describe(series, name.strip_suffix(ENDING)?, *bytes))
            .collect();
        backups.sort_by(|one, other| other.id.cmp(&one.id));
        Ok(backups)
    }

    /// By its id, or as `latest`.
    pub async fn find(&self, series: &Series, id: &str) -> anyhow::Result<Backup> {
        let all = self.list(series).await?;
        let owners: BTreeSet<_> = all.iter().map(|backup| backup.id.rsplit('-').next()).collect();
        // A hub that lost its folder and started anew has backed up an empty store.
        ensure!(
            id != "latest" || owners.len() <= 1,
            "{} holds backups of {} owners, which an id's ending tells apart; name one",
            self.location(series, ""),
            owners.len()
        );
        let found = all.into_iter().find(|backup| backup.id == id || id == "latest");
        found.with_context(|| {
            format!("there is no backup {id:?} in {}; `postern backups list` shows them", self.location(series, ""))
        })
    }

    /// It appears whole or not at all.
    pub async fn add(&self, series: &Series, taken_at: i64, mut file: File) -> anyhow::Result<Backup> {
        let id = format!("{}-{}", time(taken_at).replace(['-', ':'], ""), series.owner.as_deref().unwrap_or_default());
        let (path, bytes) = (self.path(series, &id), file.metadata()?.len());
        match self.bucket().await? {
            Some(bucket) => bucket.write(&path, file).await?,
            None => {
                let folder = self.path(series, "");
                let write = || {
                    fs::create_dir_all(&folder)?;
                    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
                    io::copy(&mut file, &mut draft)?;
                    draft.as_file().sync_all()?;
                    draft.persist(&path)?;
                    File::open(&folder)?.sync_all()
                };
                block_in_place(write).with_context(|| format!("cannot write {path}"))?;
            }
        }
        self.describe(series, &id, bytes).context("the backup has no name")
    }

    pub async fn fetch(&self, series: &Series, id: &str, scratch: &Path) -> anyhow::Result<File> {
        let path = self.path(series, id);
        let Some(bucket) = self.bucket().await? else {
            return File::open(&path).with_context(|| format!("cannot read {path}"));
        };
        let mut file = tempfile::tempfile_in(scratch)?;
        ensure!(bucket.read(&path, &mut file).await?, "{} is gone", self.location(series, id));
        Ok(file.rewind().map(|()| file)?)
    }

    pub async fn delete(&self, series: &Series, id: &str) -> anyhow::Result<()> {
        let path = self.path(series, id);
        match self.bucket().await? {
            // A bucket with versions would keep it otherwise.
            Some(bucket) => {
                Ok(bucket.delete(&path, bucket.find(&path).await?.and_then(|object| object.version)).await?)
            }
            None => fs::remove_file(&path).with_context(|| format!("cannot delete {path}")),
        }
    }

    fn describe(&self, series: &Series, id: &str, bytes: u64) -> Option<Backup> {
        let (at, owner) = id.split_once('-').filter(|(at, _)| at.len() == 16 && at.is_ascii())?;
        let at = format!("{}-{}-{}:{}:{}", &at[..4], &at[4..6], &at[6..11], &at[11..13], &at[13..]);
        let created_at =
            humantime::parse_rfc3339(&at).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs() as i64;
        let is_of_it = series.owner.as_deref().is_none_or(|own| own == owner);
        is_of_it.then(|| Backup { id: id.into(), created_at, bytes, location: self.location(series, id) })
    }

    /// A file's path or an object's key. With no `id`, that of the folder.
    fn path(&self, series: &Series, id: &str) -> String {
        let name = format!("{}/{id}{}", series.folder, if id.is_empty() { "" } else { ENDING });
        match self {
            Self::Folder(folder) => format!("{}/{name}", folder.display()),
            Self::S3 { prefix, .. } => format!("{prefix}/{name}").trim_start_matches('/').into(),
        }
    }

    fn location(&self, series: &Series, id: &str) -> String {
        match self {
            Self::Folder(_) => self.path(series, id),
            Self::S3 { bucket, .. } => format!("s3://{bucket}/{}", self.path(series, id)),
        }
    }

    async fn bucket(&self) -> anyhow::Result<Option<Bucket>> {
        let Self::S3 { bucket, .. } = self else { return Ok(None) };
        let region = std::env::var("AWS_REGION").context("set AWS_REGION to the region of the backups' bucket")?;
        Ok(Some(Account::of_caller(&region).await?.bucket_named(bucket)))
    }
}
