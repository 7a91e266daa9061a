//! The two programs that an edge's instances run.

use std::path::Path;

use postern_images::{Binary, sha256};
use serde_json::{Value, json};

use super::{Changes, Edge};
use crate::failure::{Failure, Outcome};
use crate::output::note;

/// OpenTofu's main package is under this path.
const OPENTOFU_GO_MODULE: &str = "github.com/opentofu/opentofu/";

type Programs = [(&'static str, Binary); 2];

/// Both are for one architecture.
pub fn read(changes: &Changes, own_tofu: &Path) -> Outcome<Programs> {
    let read = |path: &Path, flag: &str| {
        Binary::read(path)
            .map_err(|cause| Failure::Invalid(format!("{cause}; pass one with {flag}")))
    };
    let postern = read(
        &changes
            .binary
            .clone()
            .map_or_else(std::env::current_exe, Ok)?,
        "--binary",
    )?;
    let tofu = read(
        changes.hub_tofu.as_deref().unwrap_or(own_tofu),
        "--hub-tofu",
    )?;
    // The `tofu` on PATH may be only the launcher of a snap or of a version manager.
    if !tofu
        .go_package()
        .is_some_and(|package| package.starts_with(OPENTOFU_GO_MODULE))
    {
        return Err(Failure::Invalid(
            "the hub needs OpenTofu itself, and that is another program; pass --hub-tofu".into(),
        ));
    }
    if tofu.arch != postern.arch {
        return Err(Failure::Invalid(format!(
            "postern is for {}, and OpenTofu for {}; pass --hub-tofu",
            postern.arch, tofu.arch
        )));
    }
    Ok([("postern", postern), ("tofu", tofu)])
}

impl Edge<'_> {
    pub(super) async fn upload_programs(
        &self,
        variables: &mut Value,
        programs: Programs,
    ) -> Outcome {
        for (name, Binary { bytes, .. }) in programs {
            let sha256 = sha256(&bytes);
            let key = format!("programs/{name}-{sha256}");
            if self.bucket.written_at(&key).await?.is_none() {
                note(&format!("Uploading {name}, {} MiB", bytes.len() >> 20));
                self.bucket.write(&key, &mut &bytes[..]).await?;
            }
            variables["programs"][name] =
                json!({"url": format!("{}/{key}", self.bucket.url()), "sha256": sha256});
        }
        Ok(())
    }
}
