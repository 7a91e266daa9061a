//! What the clients of GCP and Azure share: calls with a bearer token, a cache of answers, and the checks of an account.

mod cache;
mod call;
mod client;
mod http;
mod inventory;

use std::io::Read;

pub use cache::Cache;
pub use call::{Call, CallError, Method, Reply};
pub use client::{Client, Token, TokenSource, ask_program};
pub use http::{Http, Patience};
pub use inventory::{Inventory, MachineType, Quota, check_account};
use postern_cloud::{Error, Result};
use postern_os::clock::Timestamp;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// The next piece of an upload. It is shorter than `length` only at the end.
pub fn next_piece(source: &mut (dyn Read + Send), length: usize) -> Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(length);
    let outcome = source.take(length as u64).read_to_end(&mut piece);
    outcome
        .map_err(|cause| Error::Refused(format!("cannot read what is to be uploaded: {cause}")))?;
    Ok(piece)
}

/// Reads a time in the format of RFC 3339.
pub fn timestamp(text: &str) -> Option<Timestamp> {
    Some(Timestamp(
        OffsetDateTime::parse(text, &Rfc3339).ok()?.unix_timestamp(),
    ))
}

/// The last part of a resource's URL or id, which is its name.
pub fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `text` as one part of a URL's path, or as a value in its query.
pub fn escape(text: &str) -> String {
    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes())).replace('+', "%20")
}

/// The items of a JSON list. A cloud leaves an empty list out.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A JSON value as text, or else nothing.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
