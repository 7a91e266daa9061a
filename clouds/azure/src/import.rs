//! From a fixed VHD to a gallery image. Each step first looks for its result, so a second run goes on where the first
//! ended.

use std::io::Read;

use postern_cloud::{Disk, Error, Result};
use postern_rest::{Call, Method, next_piece, text};
use serde_json::json;

use crate::container::API_VERSION;
use crate::{ResourceGroup, arm};

/// The most that one call writes.
const PAGES: usize = 4 << 20;
const ACCESS_SECONDS: u32 = 24 * 60 * 60;

/// Returns the id of the image's version. Unlike a plain image, one in a gallery can be for arm64.
pub async fn import(group: &ResourceGroup, disk: Disk<'_>) -> Result<String> {
    let ResourceGroup { client, region, .. } = group;
    let Disk { name, progress, .. } = disk;
    let compute = format!("{}/providers/Microsoft.Compute", group.id());
    let disk_id = format!("{compute}/disks/{name}");
    let gallery = format!("{compute}/galleries/postern");
    let image = format!("{gallery}/images/{name}");
    let version = format!("{image}/versions/1.0.0");
    let architecture = if disk.is_arm { "Arm64" } else { "x64" };

    group.ensure().await?;
    if arm::find(client, &version).await?.is_none() {
        let settings = json!({"location": region, "sku": {"name": "Standard_LRS"}, "properties": {
            "osType": "Linux",
            "hyperVGeneration": "V2",
            "supportedCapabilities": {"architecture": architecture},
            "creationData": {"createOption": "Upload", "uploadSizeBytes": disk.length},
        }});
        if arm::ensure(client, &disk_id, &settings).await?["properties"]["diskState"]
            != "Unattached"
        {
            progress(&format!("uploading to the disk {name}"));
            upload(group, &disk_id, disk.contents).await?;
        }
        progress(&format!("making the image {name}"));
        arm::ensure(client, &gallery, &json!({"location": region})).await?;
        let settings = json!({"location": region, "properties": {
            "osType": "Linux",
            "osState": "Generalized",
            "hyperVGeneration": "V2",
            "architecture": architecture,
            "features": [{"name": "DiskControllerTypes", "value": "SCSI, NVMe"}],
            "identifier": {"publisher": "postern", "offer": "talos", "sku": name},
        }});
        arm::ensure(client, &image, &settings).await?;
    }
    let settings = json!({"location": region, "properties": {"storageProfile": {"osDiskImage": {"source": {"id": disk_id}}}}});
    arm::ensure(client, &version, &settings).await?;
    client
        .send_if_found(Call::new(
            "delete the uploaded disk",
            Method::DELETE,
            arm::url(&disk_id),
        ))
        .await?;
    Ok(version)
}

/// Pages of zeros, which are most of a disk, need not be sent.
async fn upload(group: &ResourceGroup, disk: &str, contents: &mut (dyn Read + Send)) -> Result<()> {
    let client = &group.client;
    let access = arm::act(
        client,
        disk,
        "beginGetAccess",
        &json!({"access": "Write", "durationInSeconds": ACCESS_SECONDS}),
    )
    .await?;
    let url = Some(text(&access["accessSAS"])).filter(|url| url.starts_with("https://"));
    let url = url.ok_or(Error::Unavailable(
        "Azure gave no URL to upload the disk to".into(),
    ))?;
    let zeros = vec![0; PAGES];
    for start in (0_u64..).step_by(PAGES) {
        let pages = next_piece(contents, PAGES)?;
        if pages.is_empty() {
            break;
        }
        if pages != zeros[..pages.len()] {
            let call = Call::new("upload the disk", Method::PUT, format!("{url}&comp=page"))
                .header("x-ms-version", API_VERSION)
                .header("x-ms-page-write", "update")
                .header(
                    "x-ms-range",
                    format!("bytes={start}-{}", start + pages.len() as u64 - 1),
                );
            client.http.send(&call.body(pages), None).await?;
        }
    }
    arm::act(client, disk, "endGetAccess", &json!({}))
        .await
        .map(drop)
}
