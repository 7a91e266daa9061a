//! The URLs, the paging and the long operations of Azure Resource Manager.

use std::time::Duration;

use postern_cloud::{Error, Result};
use postern_rest::{Call, Client, Method, last_part, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

const ORIGIN: &str = "https://management.azure.com/";
const PAUSE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60 * 60);

/// The version of the API for each kind of resource, the more particular first.
const VERSIONS: [(&str, &str); 10] = [
    ("/microsoft.authorization/", "2022-04-01"),
    ("/networkinterfaces", "2018-10-01"),
    ("/microsoft.compute/disks/", "2024-03-02"),
    ("/microsoft.compute/galleries/", "2024-03-03"),
    ("/microsoft.compute/skus", "2021-07-01"),
    ("/microsoft.compute/", "2024-07-01"),
    ("/microsoft.network/", "2024-05-01"),
    ("/microsoft.storage/", "2023-05-01"),
    ("/resourcegroups/", "2021-04-01"),
    ("", "2022-12-01"),
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    value: Vec<T>,
    next_link: Option<String>,
}

/// The URL of a resource whose id is `path`.
pub fn url(path: &str) -> String {
    let kinds = path.to_lowercase();
    let (_, version) = VERSIONS
        .into_iter()
        .find(|(kind, _)| kinds.contains(kind))
        .unwrap_or_default();
    format!(
        "{ORIGIN}{}?api-version={version}",
        path.trim_start_matches('/')
    )
}

pub fn group_id(subscription: &str, resource_group: &str) -> String {
    format!("/subscriptions/{subscription}/resourceGroups/{resource_group}")
}

/// What every page of a listing has, or an error: never only some pages.
pub async fn list<T: DeserializeOwned>(client: &Client, what: &str, url: String) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut next = Some(url);
    while let Some(url) = next {
        let page: Page<T> = client.json(Call::get(what, on_the_same_host(url)?)).await?;
        items.extend(page.value);
        next = page.next_link.filter(|link| !link.is_empty());
    }
    Ok(items)
}

/// The caller's token goes wherever a link leads.
fn on_the_same_host(link: String) -> Result<String> {
    let link = link.replacen("management.azure.com:443/", "management.azure.com/", 1);
    match link.starts_with(ORIGIN) {
        true => Ok(link),
        false => Err(Error::Unavailable(
            "Azure gave a link to another host".into(),
        )),
    }
}

/// `None` if there is no such resource.
pub async fn find(client: &Client, id: &str) -> Result<Option<Value>> {
    client
        .find(Call::get(format!("read {}", last_part(id)), url(id)))
        .await
}

/// Makes a resource unless it is there, and returns it once it is ready.
pub async fn ensure(client: &Client, id: &str, settings: &Value) -> Result<Value> {
    let what = format!("make {}", last_part(id));
    let mut found = find(client, id).await?;
    if found
        .as_ref()
        .is_none_or(|it| it["properties"]["provisioningState"] == "Failed")
    {
        client
            .send(Call::new(&what, Method::PUT, url(id)).json(settings))
            .await?;
        found = find(client, id).await?;
    }
    let deadline = Instant::now() + LONGEST_WAIT;
    while Instant::now() < deadline {
        if let Some(resource) = found {
            match text(&resource["properties"]["provisioningState"]) {
                "" | "Succeeded" => return Ok(resource),
                state @ ("Failed" | "Canceled") => {
                    return Err(Error::Unavailable(format!(
                        "cannot {what}: it is {state}, and the activity log says why"
                    )));
                }
                _ => {}
            }
        }
        sleep(PAUSE).await;
        found = find(client, id).await?;
    }
    Err(Error::Unavailable(format!("cannot {what} within an hour")))
}

/// Has a resource do something, and returns the result once there is one. It is null if the action has none.
pub async fn act(client: &Client, id: &str, action: &str, body: &Value) -> Result<Value> {
    let what = format!("{action} of {}", last_part(id));
    let mut reply = client
        .send(Call::new(&what, Method::POST, url(&format!("{id}/{action}"))).json(body))
        .await?;
    let link = reply.header("location").unwrap_or_default().to_owned();
    while reply.status() == 202 {
        sleep(PAUSE).await;
        reply = client
            .send(Call::get(&what, on_the_same_host(link.clone())?))
            .await?;
    }
    Ok(reply.json().await.unwrap_or_default())
}

#[cfg(test)]
#[test]
fn a_link_is_followed_only_on_the_same_host() {
    assert!(on_the_same_host("https://management.azure.com:443/next".into()).is_ok());
    for link in [
        "http://management.azure.com/a",
        "https://management.azure.com.example.net/a",
        "https://management.azure.com@example.net/",
    ] {
        assert!(on_the_same_host(link.into()).is_err(), "{link}");
    }
}
