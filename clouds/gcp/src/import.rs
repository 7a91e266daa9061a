//! From the imager's archive to an image. Each step first looks for its result, so a second run goes on where the first
//! ended.

use std::time::Duration;

use postern_cloud::{Bucket, Disk, Error, Result};
use postern_rest::{Call, text};
use serde_json::{Value, json};

use crate::{Project, compute};

const PAUSE: Duration = Duration::from_secs(3);
const FEATURES: [&str; 3] = ["GVNIC", "UEFI_COMPATIBLE", "VIRTIO_SCSI_MULTIQUEUE"];

/// Returns the image's path.
pub async fn import(project: &Project, disk: Disk<'_>) -> Result<String> {
    let Project { client, id, .. } = project;
    let Disk { name, progress, .. } = disk;
    let images = format!("projects/{id}/global/images");
    let image = format!("{images}/{name}");
    let bucket = project.bucket().await?;
    let key = format!("images/{name}.tar.gz");
    loop {
        let found: Option<Value> = client
            .find(Call::get("read an image", compute::url(&image)))
            .await?;
        match found.as_ref().map(|image| text(&image["status"])) {
            Some("READY") => break,
            Some("PENDING") => tokio::time::sleep(PAUSE).await,
            Some(status) => {
                return Err(Error::Refused(format!(
                    "the image {name} is {status}; delete it, and run this again"
                )));
            }
            None => {
                if bucket.written_at(&key).await?.is_none() {
                    progress(&format!("uploading to {}/{key}", bucket.url()));
                    bucket.write(&key, disk.contents).await?;
                }
                progress(&format!("making the image {name}"));
                let settings = json!({
                    "name": name,
                    "architecture": if disk.is_arm { "ARM64" } else { "X86_64" },
                    "guestOsFeatures": FEATURES.map(|feature| json!({"type": feature})),
                    "rawDisk": {"source": format!("https://storage.googleapis.com/{}/{key}", bucket.name)},
                });
                let operation = compute::start(client, "make an image", &images, &settings).await?;
                compute::wait_for(client, "make an image", operation).await?;
                break;
            }
        }
    }
    bucket.purge(&key).await?;
    Ok(image)
}
