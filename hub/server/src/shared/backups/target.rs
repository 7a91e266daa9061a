//! Where backups are kept: in a folder, or in a bucket.
//!
//! Each is the file `FOLDER/TIME-OWNER.backup`, and its name is all that is known of it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::{Context, bail, ensure};
use postern_cloud::{Bucket, Clouds, Provider};
use postern_model::Timestamp;
use postern_os::clock::Clock;
use tokio::task::block_in_place;

const ENDING: &str = ".backup";
const SECONDS_CLOCKS_MAY_DIFFER: i64 = 5 * 60;

#[derive(Clone, Debug)]
pub enum BackupTarget {
    Folder(PathBuf),
    /// A bucket that the hub's own identity may use. One of S3 is in the region that `AWS_REGION` names.
    Bucket {
        provider: Provider,
        bucket: String,
        prefix: String,
    },
}

impl BackupTarget {
    /// Where a hub with this data folder keeps its backups, unless it is told otherwise.
    pub fn default_for(data_dir: &Path) -> io::Result<Self> {
        Ok(Self::Folder(std::path::absolute(data_dir.join("backups"))?))
    }
}

pub struct BackupFiles {
    pub target: BackupTarget,
    pub clouds: Clouds,
    pub clock: Arc<dyn Clock>,
}

pub struct Backup {
    pub id: String,
    pub created_at: Timestamp,
    pub bytes: u64,
    /// A path, or the URL of a bucket's object.
    pub location: String,
}

/// The backups of one thing.
pub struct Series {
    pub folder: String,
    /// Tells them from those of an earlier hub or cluster in the same folder, which are left alone. Unset for anyone's.
    owner: Option<String>,
}

impl Series {
    pub fn of_hub(owner: Option<String>) -> Self {
        Self {
            folder: "hub".into(),
            owner,
        }
    }

    pub fn of_cluster(name: &str, owner: Option<String>) -> Self {
        Self {
            folder: format!("clusters/{name}"),
            owner,
        }
    }
}

impl FromStr for BackupTarget {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let Some((scheme, rest)) = text.split_once("://") else {
            return Ok(Self::Folder(std::path::absolute(text)?));
        };
        let advice = "give a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://ACCOUNT/CONTAINER/PREFIX";
        let provider = Provider::ALL
            .into_iter()
            .find(|it| it.facts().bucket_scheme == scheme)
            .context(advice)?;
        let parts: Vec<&str> = rest.split('/').collect();
        let (bucket, prefix) = parts
            .split_at_checked(provider.facts().bucket_name_parts)
            .context(advice)?;
        ensure!(!bucket.contains(&""), advice);
        Ok(Self::Bucket {
            provider,
            bucket: bucket.join("/"),
            prefix: prefix.join("/").trim_matches('/').into(),
        })
    }
}

impl BackupFiles {
    /// Newest first. A backup that is dated ahead was taken while a clock was wrong, and counts as the oldest.
    pub async fn list(&self, series: &Series) -> anyhow::Result<Vec<Backup>> {
        let folder = self.path(series, "");
        let files = match self.bucket().await? {
            Some(bucket) => {
                let objects = bucket.list(&folder).await?.into_iter();
                objects
                    .filter_map(|(key, size)| Some((key.strip_prefix(&folder)?.to_owned(), size)))
                    .collect()
            }
            None => list_folder(&folder).with_context(|| format!("cannot read {folder}"))?,
        };
        let describe = |(name, bytes): &(String, u64)| {
            self.describe(series, name.strip_suffix(ENDING)?, *bytes)
        };
        let mut backups: Vec<Backup> = files.iter().filter_map(describe).collect();
        backups
            .sort_by_cached_key(|backup| (self.is_dated_ahead(backup), Reverse(backup.id.clone())));
        Ok(backups)
    }

    /// By its id, or as `latest`.
    pub async fn find(&self, series: &Series, id: &str) -> anyhow::Result<Backup> {
        let all = self.list(series).await?;
        let folder = self.location(series, "");
        let owners = all
            .iter()
            .map(|backup| backup.id.rsplit('-').next())
            .collect::<BTreeSet<_>>()
            .len();
        // A hub that lost its folder and started anew has backed up an empty store.
        ensure!(
            id != "latest" || owners <= 1,
            "{folder} holds backups of {owners} owners, which an id's ending tells apart; name one"
        );
        if let Some(Backup { id: ahead, .. }) = all
            .iter()
            .find(|backup| id == "latest" && self.is_dated_ahead(backup))
        {
            bail!(
                "backup {ahead} is dated ahead of this machine's clock, so the latest is not known; name one"
            );
        }
        let found = all
            .into_iter()
            .find(|backup| backup.id == id || id == "latest");
        found.with_context(|| {
            format!("there is no backup {id:?} in {folder}; `postern backups list` shows them")
        })
    }

    /// The backup appears whole or not at all.
    pub async fn add(
        &self,
        series: &Series,
        taken_at: Timestamp,
        mut file: File,
    ) -> anyhow::Result<Backup> {
        let owner = series.owner.as_deref().unwrap_or_default();
        let id = format!("{}-{owner}", taken_at.to_string().replace(['-', ':'], ""));
        let path = self.path(series, &id);
        let bytes = file.metadata()?.len();
        self.write(&path, &mut file).await?;
        self.describe(series, &id, bytes)
            .context("the backup has no name")
    }

    /// Adds a file that is no backup, under a `name` with folders in it. It appears whole or not at all.
    pub async fn put(&self, name: &str, mut bytes: &[u8]) -> anyhow::Result<()> {
        self.write(&self.path_of(name), &mut bytes).await
    }

    async fn write(&self, path: &str, contents: &mut (dyn Read + Send)) -> anyhow::Result<()> {
        match self.bucket().await? {
            Some(bucket) => Ok(bucket.write(path, contents).await?),
            None => block_in_place(|| write_file(path.as_ref(), contents))
                .with_context(|| format!("cannot write {path}")),
        }
    }

    pub async fn fetch(&self, series: &Series, id: &str, scratch: &Path) -> anyhow::Result<File> {
        let path = self.path(series, id);
        let Some(bucket) = self.bucket().await? else {
            return File::open(&path).with_context(|| format!("cannot read {path}"));
        };
        let mut file = tempfile::tempfile_in(scratch)?;
        ensure!(
            bucket.read(&path, &mut file).await?,
            "{} is gone",
            self.location(series, id)
        );
        file.rewind()?;
        Ok(file)
    }

    pub async fn delete(&self, series: &Series, id: &str) -> anyhow::Result<()> {
        let path = self.path(series, id);
        match self.bucket().await? {
            Some(bucket) => Ok(bucket.purge(&path).await?),
            None => fs::remove_file(&path).with_context(|| format!("cannot delete {path}")),
        }
    }

    fn is_dated_ahead(&self, backup: &Backup) -> bool {
        backup.created_at > self.clock.now() + SECONDS_CLOCKS_MAY_DIFFER
    }

    /// `None` if `id` is not that of one of the series's backups.
    fn describe(&self, series: &Series, id: &str, bytes: u64) -> Option<Backup> {
        let (at, owner) = id
            .split_once('-')
            .filter(|(at, _)| at.len() == 16 && at.is_ascii())?;
        let at = format!(
            "{}-{}-{}:{}:{}",
            &at[..4],
            &at[4..6],
            &at[6..11],
            &at[11..13],
            &at[13..]
        );
        let created_at = Timestamp(
            humantime::parse_rfc3339(&at)
                .ok()?
                .duration_since(UNIX_EPOCH)
                .ok()?
                .as_secs() as i64,
        );
        let is_of_it = series.owner.as_deref().is_none_or(|own| own == owner);
        is_of_it.then(|| Backup {
            id: id.into(),
            created_at,
            bytes,
            location: self.location(series, id),
        })
    }

    /// A file's path or an object's key. With no `id`, that of the folder.
    fn path(&self, series: &Series, id: &str) -> String {
        let name = format!(
            "{}/{id}{}",
            series.folder,
            if id.is_empty() { "" } else { ENDING }
        );
        self.path_of(&name)
    }

    fn path_of(&self, name: &str) -> String {
        match &self.target {
            BackupTarget::Folder(folder) => format!("{}/{name}", folder.display()),
            BackupTarget::Bucket { prefix, .. } => {
                format!("{prefix}/{name}").trim_start_matches('/').into()
            }
        }
    }

    fn location(&self, series: &Series, id: &str) -> String {
        match &self.target {
            BackupTarget::Folder(_) => self.path(series, id),
            BackupTarget::Bucket {
                provider, bucket, ..
            } => format!(
                "{}://{bucket}/{}",
                provider.facts().bucket_scheme,
                self.path(series, id)
            ),
        }
    }

    async fn bucket(&self) -> anyhow::Result<Option<Box<dyn Bucket>>> {
        let BackupTarget::Bucket {
            provider, bucket, ..
        } = &self.target
        else {
            return Ok(None);
        };
        Ok(Some(self.clouds.get(*provider)?.bucket(bucket).await?))
    }
}

/// Each file's name and size.
fn list_folder(folder: &str) -> io::Result<Vec<(String, u64)>> {
    let file = |entry: fs::DirEntry| {
        Some((
            entry.file_name().into_string().ok()?,
            entry.metadata().ok()?.len(),
        ))
    };
    match fs::read_dir(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => Ok(entries?.flatten().filter_map(file).collect()),
    }
}

fn write_file(path: &Path, contents: &mut dyn Read) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(contents, &mut draft)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}
