//! Azure. The agent proves itself with an attested document, which needs no identity.

use std::net::Ipv4Addr;
use std::time::Duration;

use http::Method;
use postern_proto::enrolment::azure_nonce;
use postern_proto::v1::SignedProof;
use serde::Deserialize;

use super::Notice;
use super::metadata::{Metadata, poll};

/// The host's own services, such as DHCP and the one that Talos reports to. Unlike the metadata, it is not link-local.
pub const WIRE_SERVER: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);
const HEADER: (&str, &str) = ("metadata", "true");
const EVENTS: &str = "/metadata/scheduledevents?api-version=2020-07-01";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The first call turns events on, which may take two minutes.
const EVENTS_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(Deserialize)]
struct Attested {
    signature: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Schedule {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Event {
    event_id: String,
    event_type: String,
    resources: Vec<String>,
}

pub async fn prove(service: Metadata, binding: &str) -> anyhow::Result<SignedProof> {
    let region = about_itself(service, "location").await?.to_lowercase();
    let path = format!(
        "/metadata/attested/document?api-version=2021-02-01&nonce={}",
        azure_nonce(binding)
    );
    let Attested { signature } =
        serde_json::from_str(&service.ask(Method::GET, &path, HEADER, "").await?)?;
    Ok(SignedProof {
        region,
        document: signature,
    })
}

/// Returns once Azure says that it will take this machine away. A machine sees its neighbours' events too.
pub async fn notice(service: Metadata) -> (Notice, Event) {
    let name = poll(POLL_INTERVAL, async || {
        about_itself(service, "name").await.ok()
    })
    .await;
    let as_notice = |event: Event| match &*event.event_type {
        _ if !event
            .resources
            .iter()
            .any(|it| it.eq_ignore_ascii_case(&name)) =>
        {
            None
        }
        "Preempt" => Some((Notice::Spot, event)),
        "Terminate" => Some((Notice::Terminate, event)),
        _ => None,
    };
    let look = async || {
        let reply = service
            .with_timeout(EVENTS_TIMEOUT)
            .ask(Method::GET, EVENTS, HEADER, "")
            .await
            .ok()?;
        serde_json::from_str::<Schedule>(&reply)
            .ok()?
            .events
            .into_iter()
            .find_map(as_notice)
    };
    poll(POLL_INTERVAL, look).await
}

/// Lets Azure go ahead, unless that would also take a machine that may not be ready.
pub async fn release(service: Metadata, event: &Event) {
    if event.resources.len() == 1 {
        let body = serde_json::json!({"StartRequests": [{"EventId": event.event_id}]}).to_string();
        poll(POLL_INTERVAL, async || {
            service.ask(Method::POST, EVENTS, HEADER, &body).await.ok()
        })
        .await;
    }
}

async fn about_itself(service: Metadata, field: &str) -> anyhow::Result<String> {
    let path = format!("/metadata/instance/compute/{field}?api-version=2021-02-01&format=text");
    service.ask(Method::GET, &path, HEADER, "").await
}
