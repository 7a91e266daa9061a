//! `image ami`.

use std::cell::RefCell;
use std::io::Read;
use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use postern_aws::{Account, Import};
use postern_images::{Arch, sha256};
use ruzstd::decoding::StreamingDecoder;
use serde_json::json;

use super::Region;
use crate::failure::{Failure, Outcome};
use crate::output::{lines, note};
use crate::{Global, files};

/// A GPT disk has this signature at the start of its second sector.
const GPT_SIGNATURE: &[u8] = b"EFI PART";
const SECTOR_SIZE: usize = 512;

#[derive(Args)]
pub struct Ami {
    /// The compressed disk image, such as out/aws-amd64.raw.zst
    file: PathBuf,
    #[command(flatten)]
    region: Region,
    /// The image's architecture: amd64 or arm64 [default: taken from the file's name]
    #[arg(long)]
    arch: Option<Arch>,
}

impl Ami {
    pub async fn run(self, global: &Global) -> Outcome {
        let invalid = |why: &dyn std::fmt::Display| {
            Failure::Invalid(format!("{}: {why}", self.file.display()))
        };
        let file_name = self.file.file_name().unwrap_or_default().to_string_lossy();
        let arch = self.arch.or_else(|| {
            file_name
                .split(['-', '.'])
                .find_map(|word| word.parse().ok())
        });
        let arch =
            arch.ok_or_else(|| invalid(&"its name does not say amd64 or arm64; pass --arch"))?;
        let packed = std::fs::read(&self.file).map_err(|cause| invalid(&cause))?;

        let style = ProgressStyle::with_template("{wide_bar} {percent}%, {eta} left")
            .map_err(anyhow::Error::from)?;
        let bar = ProgressBar::hidden().with_style(style);
        bar.set_length(packed.len() as u64);
        let mut disk = StreamingDecoder::new(bar.wrap_read(&packed[..]))
            .map_err(|_| invalid(&"it is not compressed with zstd"))?;
        let mut start = [0; SECTOR_SIZE + GPT_SIGNATURE.len()];
        if disk.read_exact(&mut start).is_err() || start[SECTOR_SIZE..] != *GPT_SIGNATURE {
            return Err(invalid(
                &"it is not a disk image; `postern image build aws` makes one",
            ));
        }

        let last = RefCell::new(String::new());
        let progress = |step: &str| {
            if last.replace(step.into()) != step {
                bar.suspend(|| note(step));
                match step.starts_with("uploading") {
                    true => bar.set_draw_target(indicatif::ProgressDrawTarget::stderr()),
                    false if !bar.is_hidden() => bar.finish_and_clear(),
                    false => {}
                }
            }
        };
        let (account, name) = (
            Account::of_user(&self.region.region, &files::cache()?).await?,
            format!("postern-{arch}-{}", &sha256(&packed)[..16]),
        );
        let import = Import {
            account: &account,
            name: &name,
            is_arm: arch == Arch::Arm64,
            progress: &progress,
        };
        let id = import.run(start.chain(disk)).await?;
        global.show(&json!({"id": id, "name": name}), || lines([&id]))
    }
}
