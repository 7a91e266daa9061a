//! A bucket of Cloud Storage.

use std::io::{Read, Write};
use std::sync::Arc;

use postern_cloud::{Error, Result, async_trait};
use postern_os::clock::Timestamp;
use postern_rest::{Call, Client, Method, escape, next_piece, timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::compute::list;

const API: &str = "https://storage.googleapis.com/storage/v1";
const UPLOADS: &str = "https://storage.googleapis.com/upload/storage/v1";
/// A multiple of 256 KiB, as every piece but the last must be.
const PIECE: usize = 16 << 20;
const OLD_VERSION_DAYS: u32 = 90;

pub struct Bucket {
    pub name: String,
    pub client: Arc<Client>,
}

/// The API gives its 64-bit numbers as text.
#[derive(Deserialize)]
struct Object {
    name: String,
    size: String,
    generation: String,
    updated: String,
}

impl Bucket {
    /// Postern's own bucket in a region, which is made if need be.
    pub async fn of_region(client: Arc<Client>, project: &str, region: &str) -> Result<Self> {
        let name = format!("postern-{project}-{region}");
        // Anyone can guess the name and make it first. So it is looked for among the project's own.
        let url = format!("{API}/b?project={project}&prefix={name}");
        let own: Vec<Value> = list(
            &client,
            "list the project's buckets",
            Method::GET,
            &url,
            "items",
        )
        .await?;
        if own.iter().all(|bucket| bucket["name"] != *name) {
            let settings = json!({
                "name": name,
                "location": region,
                "iamConfiguration": {"uniformBucketLevelAccess": {"enabled": true}, "publicAccessPrevention": "enforced"},
                "versioning": {"enabled": true},
                "lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": {"daysSinceNoncurrentTime": OLD_VERSION_DAYS}}]},
            });
            let call = Call::new(
                format!("make the bucket {name}"),
                Method::POST,
                format!("{API}/b?project={project}"),
            );
            client.send(call.json(&settings)).await?;
        }
        Ok(Self { name, client })
    }

    fn url_of(&self, key: &str) -> String {
        format!("{API}/b/{}/o/{}", escape(&self.name), escape(key))
    }

    fn what(&self, verb: &str) -> String {
        format!("{verb} gs://{}", self.name)
    }

    async fn find(&self, key: &str) -> Result<Option<Object>> {
        self.client
            .find(Call::get(self.what("read"), self.url_of(key)))
            .await
    }

    async fn delete_at(&self, url: String) -> Result<()> {
        self.client
            .send_if_found(Call::new(self.what("delete from"), Method::DELETE, url))
            .await
            .map(drop)
    }
}

/// The `gcs` backend keeps a state and its lock in a folder.
fn folder_of(state: &str) -> &str {
    state.trim_end_matches(".tfstate")
}

#[async_trait]
impl postern_cloud::Bucket for Bucket {
    fn url(&self) -> String {
        format!("gs://{}", self.name)
    }

    fn backend(&self, key: &str) -> Value {
        json!({"gcs": {"bucket": self.name, "prefix": folder_of(key)}})
    }

    async fn locked_at(&self, key: &str) -> Result<Option<Timestamp>> {
        self.written_at(&format!("{}/default.tflock", folder_of(key)))
            .await
    }

    async fn unlock(&self, key: &str) -> Result<()> {
        self.delete(&format!("{}/default.tflock", folder_of(key)))
            .await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let url = format!("{API}/b/{}/o?prefix={}", escape(&self.name), escape(prefix));
        let objects: Vec<Object> =
            list(&self.client, &self.what("list"), Method::GET, &url, "items").await?;
        Ok(objects
            .into_iter()
            .map(|object| (object.name, object.size.parse().unwrap_or_default()))
            .collect())
    }

    async fn written_at(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self
            .find(key)
            .await?
            .map(|object| timestamp(&object.updated).unwrap_or_default()))
    }

    async fn read(&self, key: &str, into: &mut (dyn Write + Send)) -> Result<bool> {
        let call = Call::get(self.what("read"), self.url_of(key) + "?alt=media");
        let Some(reply) = self.client.send_if_found(call).await? else {
            return Ok(false);
        };
        reply.copy(into, usize::MAX).await?;
        Ok(true)
    }

    async fn write(&self, key: &str, source: &mut (dyn Read + Send)) -> Result<()> {
        let what = self.what("write to");
        let failed = |why: &str| Error::Unavailable(format!("cannot {what}: {why}"));
        let url = format!(
            "{UPLOADS}/b/{}/o?uploadType=resumable&name={}",
            escape(&self.name),
            escape(key)
        );
        let started = self
            .client
            .send(Call::new(&what, Method::POST, url))
            .await?;
        let session = started
            .header("location")
            .filter(|url| url.starts_with(UPLOADS));
        let session = session.ok_or_else(|| failed("no upload was started"))?;
        let mut sent = 0;
        loop {
            let piece = next_piece(source, PIECE)?;
            let end = sent + piece.len();
            let is_last = piece.len() < PIECE;
            let range = match piece.len() {
                0 => format!("bytes */{end}"),
                _ if is_last => format!("bytes {sent}-{}/{end}", end - 1),
                _ => format!("bytes {sent}-{}/*", end - 1),
            };
            let reply = self
                .client
                .send(
                    Call::new(&what, Method::PUT, session)
                        .header("content-range", range)
                        .body(piece),
                )
                .await?;
            if is_last {
                return (reply.status() < 300)
                    .then_some(())
                    .ok_or_else(|| failed("a part of the upload was lost"));
            }
            sent = end;
        }
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.delete_at(self.url_of(key)).await
    }

    async fn purge(&self, key: &str) -> Result<()> {
        match self.find(key).await? {
            Some(object) => {
                self.delete_at(format!(
                    "{}?generation={}",
                    self.url_of(key),
                    object.generation
                ))
                .await
            }
            None => Ok(()),
        }
    }
}
