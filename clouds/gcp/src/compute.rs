//! The URLs and the paging of Compute Engine's API.

use postern_cloud::{Error, Result};
use postern_rest::{Call, Client, Method, escape};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The URL of a resource whose path starts with `projects/`.
pub fn url(path: &str) -> String {
    format!("https://compute.googleapis.com/compute/v1/{path}")
}

/// The path of a resource that a reply names by its URL.
pub fn path_of(url: &str) -> &str {
    url.find("projects/").map_or(url, |start| &url[start..])
}

/// What every page of a listing has under `field`, or an error: never only some pages. Cloud Storage pages alike.
pub async fn list<T: DeserializeOwned>(
    client: &Client,
    what: &str,
    method: Method,
    url: &str,
    field: &str,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut next = url.to_owned();
    loop {
        let mut page: Value = client.json(Call::new(what, method.clone(), next)).await?;
        let found = page.get_mut(field).map(Value::take).unwrap_or_default();
        let found: Option<Vec<T>> = serde_json::from_value(found)
            .map_err(|cause| Error::Unavailable(format!("cannot {what}: {cause}")))?;
        items.extend(found.into_iter().flatten());
        let Some(token) = page["nextPageToken"].as_str() else {
            return Ok(items);
        };
        let joint = if url.contains('?') { '&' } else { '?' };
        next = format!("{url}{joint}pageToken={}", escape(token));
    }
}

/// Makes a call that starts an operation. A refusal may come as an operation that has already failed.
pub async fn start(client: &Client, what: &str, path: &str, body: &Value) -> Result<Value> {
    let operation = client
        .json(Call::new(what, Method::POST, url(path)).json(body))
        .await?;
    check(what, operation)
}

/// Returns once the operation has succeeded.
pub async fn wait_for(client: &Client, what: &str, mut operation: Value) -> Result<()> {
    while operation["status"] != "DONE" {
        // This call answers when the operation has ended, or after two minutes.
        let path = format!(
            "{}/wait",
            path_of(operation["selfLink"].as_str().unwrap_or_default())
        );
        operation = check(
            what,
            client
                .json(Call::new(what, Method::POST, url(&path)))
                .await?,
        )?;
    }
    Ok(())
}

fn check(what: &str, operation: Value) -> Result<Value> {
    match operation["error"]["errors"][0]["message"].as_str() {
        Some(why) => Err(Error::Unavailable(format!("cannot {what}: {why}"))),
        None => Ok(operation),
    }
}
