//! `image upload`.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Mutex;

use clap::Args;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use postern_cloud::{Disk, Provider};
use postern_images::{Arch, sha256};
use ruzstd::decoding::StreamingDecoder;
use serde_json::json;

use super::place::Place;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{lines, note};

/// A GPT disk has this signature at the start of its second sector.
const GPT_SIGNATURE: &[u8] = b"EFI PART";
const SECTOR_SIZE: usize = 512;
const GZIP_SIGNATURE: &[u8] = &[0x1f, 0x8b];
/// A fixed VHD is whole mebibytes, and then a footer of one sector.
const VHD_UNIT: u64 = 1 << 20;

#[derive(Args)]
pub struct Upload {
    /// What `postern image build` wrote, such as out/gcp-amd64.raw.tar.gz. Its name says which cloud it is for
    file: PathBuf,
    #[command(flatten)]
    place: Place,
    /// The image's architecture: amd64 or arm64 [default: taken from the file's name]
    #[arg(long)]
    arch: Option<Arch>,
}

impl Upload {
    pub async fn run(mut self, global: &Global) -> Outcome {
        let invalid = |why: &dyn std::fmt::Display| {
            Failure::Invalid(format!("{}: {why}", self.file.display()))
        };
        let file_name = self.file.file_name().unwrap_or_default().to_string_lossy();
        let words = || file_name.split(['-', '.']);
        let arch = self
            .arch
            .or_else(|| words().find_map(|word| word.parse().ok()));
        let arch =
            arch.ok_or_else(|| invalid(&"its name does not say amd64 or arm64; pass --arch"))?;
        let named: Option<Provider> = words().find_map(|word| word.parse().ok());
        let provider = *self.place.cloud.get_or_insert(named.unwrap_or_default());
        if let Some(named) = named.filter(|named| *named != provider) {
            return Err(invalid(&format!(
                "it is for {named}, and would not boot on {provider}"
            )));
        }
        let packed = std::fs::read(&self.file).map_err(|cause| invalid(&cause))?;
        let length = check(&packed, provider).map_err(|why| invalid(&why))?;

        let style = ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left")
            .map_err(anyhow::Error::from)?;
        let bar = ProgressBar::hidden().with_style(style);
        bar.set_length(packed.len() as u64);
        let mut contents: Box<dyn Read + Send> = match provider {
            Provider::Gcp => Box::new(bar.wrap_read(&packed[..])),
            _ => Box::new(
                StreamingDecoder::new(bar.wrap_read(&packed[..]))
                    .map_err(|cause| invalid(&cause))?,
            ),
        };
        let last = Mutex::new(String::new());
        let progress = |step: &str| {
            if last
                .lock()
                .is_ok_and(|mut last| std::mem::replace(&mut *last, step.into()) != step)
            {
                bar.suspend(|| note(step));
                match step.starts_with("uploading") {
                    true => bar.set_draw_target(ProgressDrawTarget::stderr()),
                    false if !bar.is_hidden() => bar.finish_and_clear(),
                    false => {}
                }
            }
        };
        let name = format!("postern-{arch}-{}", &sha256(&packed)[..16]);
        let disk = Disk {
            name: &name,
            is_arm: arch == Arch::Arm64,
            contents: &mut contents,
            length,
            progress: &progress,
        };
        let id = self.place.open().await?.import(disk).await?;
        global.show(&json!({"id": id, "name": name}), || lines([&id]))
    }
}

/// Checks that the file is what the imager writes for this cloud. Returns its length unpacked, where the cloud needs that.
fn check(packed: &[u8], provider: Provider) -> Result<Option<u64>, String> {
    let not_one = || {
        format!(
            "it is not a disk image; `postern image build {}` makes one",
            provider.facts().key
        )
    };
    if provider == Provider::Gcp {
        return packed
            .starts_with(GZIP_SIGNATURE)
            .then_some(None)
            .ok_or_else(not_one);
    }
    let mut disk = StreamingDecoder::new(packed).map_err(|_| "it is not compressed with zstd")?;
    let mut start = [0; SECTOR_SIZE + GPT_SIGNATURE.len()];
    if disk.read_exact(&mut start).is_err() || start[SECTOR_SIZE..] != *GPT_SIGNATURE {
        return Err(not_one());
    }
    if provider == Provider::Aws {
        return Ok(None);
    }
    let length = std::io::copy(&mut start.chain(disk), &mut std::io::sink())
        .map_err(|cause| format!("it is damaged: {cause}"))?;
    (length % VHD_UNIT == SECTOR_SIZE as u64)
        .then_some(Some(length))
        .ok_or_else(not_one)
}
