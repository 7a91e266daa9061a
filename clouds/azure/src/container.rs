//! A container of Blob Storage, as a bucket.

use std::io::{Read, Write};
use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_cloud::{Bucket, Error, Result, async_trait};
use postern_os::clock::Timestamp;
use postern_os::random::new_id;
use postern_rest::{Call, Client, Method, Patience, Reply, escape, next_piece};
use roxmltree::{Document, Node};
use serde_json::{Value, json};

use crate::credentials::{Credentials, STORAGE};

pub const API_VERSION: &str = "2023-11-03";
const BLOCK: usize = 16 << 20;
const PAGE_LIMIT: usize = 32 << 20;

pub struct Container {
    account: String,
    name: String,
    client: Client,
}

impl Container {
    pub fn new(credentials: &Credentials, account: &str, name: &str) -> Result<Self> {
        // The account's name becomes a part of a host's, which gets the caller's token.
        let is_plain = |text: &str, more: &str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || more.contains(c))
        };
        if !is_plain(account, "") || !is_plain(name, "-") {
            return Err(Error::Refused(format!(
                "{account}/{name} is not a storage account and one of its containers"
            )));
        }
        Ok(Self {
            account: account.into(),
            name: name.into(),
            client: credentials.client(STORAGE, Patience::Persistent),
        })
    }

    /// Whether the caller's role lets it in yet.
    pub async fn admits(&self) -> Result<bool> {
        match self
            .client
            .send(self.call(
                "list",
                Method::GET,
                "",
                "?restype=container&comp=list&maxresults=1",
            ))
            .await
        {
            Err(refusal) if refusal.status == Some(403) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }

    fn call(&self, verb: &str, method: Method, key: &str, query: &str) -> Call {
        let Self { account, name, .. } = self;
        let path: String = key
            .split_terminator('/')
            .map(|part| format!("/{}", escape(part)))
            .collect();
        let url = format!("https://{account}.blob.core.windows.net/{name}{path}{query}");
        Call::new(format!("{verb} {}", self.url()), method, url).header("x-ms-version", API_VERSION)
    }

    async fn properties(&self, key: &str) -> Result<Option<Reply>> {
        self.client
            .send_if_found(self.call("read", Method::HEAD, key, ""))
            .await
    }
}

#[async_trait]
impl Bucket for Container {
    fn url(&self) -> String {
        format!("az://{}/{}", self.account, self.name)
    }

    fn backend(&self, key: &str) -> Value {
        json!({"azurerm": {"storage_account_name": self.account, "container_name": self.name, "key": key, "use_azuread_auth": true}})
    }

    /// The lock is an endless lease on the state itself.
    async fn locked_at(&self, key: &str) -> Result<Option<Timestamp>> {
        let locked = self
            .properties(key)
            .await?
            .filter(|reply| reply.header("x-ms-lease-status") == Some("locked"));
        Ok(locked.as_ref().map(last_modified))
    }

    async fn unlock(&self, key: &str) -> Result<()> {
        let call = self.call("end a lease in", Method::PUT, key, "?comp=lease");
        self.client
            .send(
                call.header("x-ms-lease-action", "break")
                    .header("x-ms-lease-break-period", 0),
            )
            .await?;
        Ok(())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let mut blobs = Vec::new();
        let mut marker = String::new();
        loop {
            let query = format!(
                "?restype=container&comp=list&prefix={}{marker}",
                escape(prefix)
            );
            let page = self
                .client
                .send(self.call("list", Method::GET, "", &query))
                .await?
                .bytes(PAGE_LIMIT)
                .await?;
            let page = String::from_utf8_lossy(&page);
            let page = Document::parse(&page).map_err(|_| {
                Error::Unavailable(format!("the list of {} is not XML", self.url()))
            })?;
            for blob in page.descendants().filter(|node| node.has_tag_name("Blob")) {
                blobs.push((
                    field(blob, "Name").to_owned(),
                    field(blob, "Content-Length").parse().unwrap_or_default(),
                ));
            }
            match field(page.root(), "NextMarker") {
                "" => return Ok(blobs),
                next => marker = format!("&marker={}", escape(next)),
            }
        }
    }

    async fn written_at(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self.properties(key).await?.as_ref().map(last_modified))
    }

    async fn read(&self, key: &str, into: &mut (dyn Write + Send)) -> Result<bool> {
        let Some(reply) = self
            .client
            .send_if_found(self.call("read", Method::GET, key, ""))
            .await?
        else {
            return Ok(false);
        };
        reply.copy(into, usize::MAX).await?;
        Ok(true)
    }

    async fn write(&self, key: &str, source: &mut (dyn Read + Send)) -> Result<()> {
        // Two uploads of one key must not mix their blocks.
        let upload = new_id();
        let mut blocks = String::new();
        for number in 0_u32.. {
            let block = next_piece(source, BLOCK)?;
            if block.is_empty() {
                break;
            }
            let id = BASE64_STANDARD.encode(format!("{upload}{number:08}"));
            let query = format!("?comp=block&blockid={}", escape(&id));
            self.client
                .send(self.call("write to", Method::PUT, key, &query).body(block))
                .await?;
            blocks += &format!("<Latest>{id}</Latest>");
        }
        let list =
            format!(r#"<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>"#);
        self.client
            .send(
                self.call("write to", Method::PUT, key, "?comp=blocklist")
                    .body(list.into()),
            )
            .await?;
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.client
            .send_if_found(self.call("delete from", Method::DELETE, key, ""))
            .await
            .map(drop)
    }

    /// An account with soft delete keeps the blob for that long all the same.
    async fn purge(&self, key: &str) -> Result<()> {
        self.delete(key).await
    }
}

fn field<'a>(within: Node<'a, '_>, name: &str) -> &'a str {
    within
        .descendants()
        .find(|node| node.has_tag_name(name))
        .and_then(|node| node.text())
        .unwrap_or_default()
}

fn last_modified(reply: &Reply) -> Timestamp {
    let time = reply
        .header("last-modified")
        .and_then(|text| httpdate::parse_http_date(text).ok());
    let since = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Timestamp(since.unwrap_or_default().as_secs() as i64)
}
