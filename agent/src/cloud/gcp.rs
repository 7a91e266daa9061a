//! Compute Engine. The agent proves itself with an identity token, for which the instance needs a service account.

use std::time::Duration;

use anyhow::Context;
use http::Method;
use postern_proto::enrolment::gcp_audience;
use postern_proto::v1::SignedProof;

use super::metadata::{Metadata, poll};

/// The notice is of 30 seconds.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn prove(service: Metadata, binding: &str) -> anyhow::Result<SignedProof> {
    // It is like `projects/123/zones/europe-west1-b`.
    let zone = read(service, "zone").await?;
    let (region, _) = zone
        .rsplit('/')
        .next()
        .and_then(|zone| zone.rsplit_once('-'))
        .context("the instance has no zone")?;
    let path = format!(
        "service-accounts/default/identity?format=full&audience={}",
        gcp_audience(binding)
    );
    let document = read(service, &path)
        .await
        .context("the instance needs a service account")?;
    Ok(SignedProof {
        region: region.into(),
        document,
    })
}

/// Returns once Compute Engine has begun to take this instance away.
pub async fn spot_notice(service: Metadata) {
    if poll(POLL_INTERVAL, async || {
        read(service, "scheduling/preemptible").await.ok()
    })
    .await
        != "TRUE"
    {
        return std::future::pending().await;
    }
    poll(POLL_INTERVAL, async || {
        read(service, "preempted")
            .await
            .ok()
            .filter(|it| it == "TRUE")
    })
    .await;
}

async fn read(service: Metadata, path: &str) -> anyhow::Result<String> {
    service
        .ask(
            Method::GET,
            &format!("/computeMetadata/v1/instance/{path}"),
            ("metadata-flavor", "Google"),
            "",
        )
        .await
}
