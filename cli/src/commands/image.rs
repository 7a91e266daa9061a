//! `image extension` and `image build`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use anyhow::Context;
use clap::{Args, Subcommand};
use postern_images::{Arch, Catalogue, Extension, Kind, name_of};
use postern_talos::Version;
use serde_json::json;

use crate::failure::{Failure, Outcome};
use crate::output::{lines, note};
use crate::{Global, files};

#[derive(Subcommand)]
pub enum Command {
    /// Package the agent as a Talos system extension (an OCI image), and print its digest. Docker is not needed
    Extension {
        #[command(flatten)]
        agent: Agent,
        /// The folder to write the extension to, as an OCI image layout
        #[arg(long = "output", value_name = "DIR", required_unless_present = "push")]
        dir: Option<PathBuf>,
        /// Push the extension to a registry under this image name, with the credentials from `docker login` or
        /// `podman login`
        #[arg(long, value_name = "IMAGE")]
        push: Option<String>,
    },
    /// Build a disk image, an ISO or an installer, by running Talos's imager in docker or podman
    Build(Build),
    /// Turn the disk of `postern image build` into an image in its cloud, and print its id. It is safe to run again
    #[cfg(feature = "clouds")]
    #[command(visible_alias = "ami")]
    Upload(super::upload::Upload),
}

#[derive(Args)]
pub struct Agent {
    /// The path of a statically linked postern-agent binary
    #[arg(long, value_name = "BINARY")]
    agent: PathBuf,
    /// The image's architecture: amd64 or arm64
    #[arg(long, default_value = "amd64")]
    arch: Arch,
}

#[derive(Args)]
pub struct Build {
    /// The kind of image: aws, gcp, azure, nocloud (for Proxmox), metal or installer
    kind: Kind,
    /// The version of Talos, such as v1.12.6
    #[arg(long, value_name = "VERSION")]
    talos: Version,
    #[command(flatten)]
    agent: Agent,
    /// The folder to write the image to
    #[arg(long = "output", value_name = "DIR", default_value = "out")]
    dir: PathBuf,
    /// Add an extension, by its official name (such as iscsi-tools) or as an image. Repeat the flag for several
    #[arg(long = "extension", value_name = "NAME")]
    extensions: Vec<String>,
    /// For an installer, the kind of image that its nodes boot: aws, gcp, azure, nocloud or metal
    #[arg(long, value_name = "KIND")]
    platform: Option<Kind>,
    /// Add kernel arguments, such as the output of `postern user-data --metal`. Repeat the flag, or separate them
    /// with spaces
    #[arg(
        long = "kernel-arg",
        value_name = "ARGUMENT",
        allow_hyphen_values = true
    )]
    kernel_arguments: Vec<String>,
    /// Build an ISO that installs Talos to disk, instead of a disk image
    #[arg(long)]
    iso: bool,
    /// The container engine that runs the imager [default: docker if it is installed, otherwise podman]
    #[arg(long, value_parser = ENGINES)]
    engine: Option<String>,
    /// The registry to pull Talos's images from, if you use a mirror of ghcr.io
    #[arg(long, value_name = "HOST", default_value = "ghcr.io")]
    registry: String,
    /// Write the extension, then print the imager's command and profile without running it
    #[arg(long)]
    dry_run: bool,
}

const ENGINES: [&str; 2] = ["docker", "podman"];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::Extension { agent, dir, push } => {
                let (extension, mut image) = (Extension::new(&agent.agent, agent.arch)?, None);
                dir.iter().try_for_each(|dir| extension.write(dir))?;
                if let Some(to) = push {
                    image = Some(postern_images::push(&extension, &to).await?);
                }
                let result = json!({"digest": extension.digest(), "image": image});
                global.show(&result, || lines([image.unwrap_or(extension.digest())]))
            }
            Self::Build(build) => build.run(global).await,
            #[cfg(feature = "clouds")]
            Self::Upload(upload) => upload.run(global).await,
        }
    }
}

impl Build {
    async fn run(self, global: &Global) -> Outcome {
        let (Self { kind, iso, .. }, Agent { agent, arch }) = (&self, &self.agent);
        let (talos, registry) = (self.talos.clone(), self.registry.clone());
        let mut build = postern_images::Build {
            kind: *kind,
            talos,
            arch: *arch,
            platform: self.platform,
            kernel_arguments: self
                .kernel_arguments
                .iter()
                .flat_map(|it| it.split_whitespace())
                .map(Into::into)
                .collect(),
            iso: *iso,
            extensions: Vec::new(),
            registry,
        };
        build.check()?;
        let (extension, dir) = (
            Extension::new(agent, *arch)?,
            std::path::absolute(&self.dir)?,
        );
        let layout = dir.join(format!("extension-{arch}"));
        let arguments = build.arguments(&layout, &dir)?;
        build.extensions = self.resolve_extensions().await?;
        extension.write(&layout)?;

        let (file, profile) = (self.dir.join(build.file_name()), build.profile());
        let engine = self.engine.as_deref().or(ENGINES
            .into_iter()
            .find(|engine| files::find_program(engine.as_ref()).is_some()));
        if self.dry_run {
            let command: Vec<&str> = [engine.unwrap_or(ENGINES[0])]
                .into_iter()
                .chain(arguments.iter().map(String::as_str))
                .collect();
            let line = command
                .iter()
                .map(|word| quoted(word))
                .collect::<Vec<_>>()
                .join(" ");
            let result = json!({"command": command, "profile": profile, "file": file});
            return global.show(&result, || {
                format!("{line} <<'PROFILE'\n{profile}PROFILE\n")
            });
        }
        let missing = || {
            Failure::Failed(
                "the imager needs docker or podman; --dry-run prints its command".into(),
            )
        };
        run_imager(engine.ok_or_else(missing)?, &arguments, &profile, &file)?;
        global.show(&json!({"file": file}), || {
            lines([file.display().to_string()])
        })
    }

    /// Turns extension names into image references. Each Talos version publishes a list of its official extensions.
    async fn resolve_extensions(&self) -> Outcome<Vec<String>> {
        let is_named = |name: &str| self.extensions.iter().any(|image| name_of(image) == name);
        let defaults = self
            .platform
            .unwrap_or(self.kind)
            .extensions()
            .iter()
            .copied()
            .filter(|name| !is_named(name));
        let wanted: Vec<&str> = defaults
            .chain(
                self.extensions
                    .iter()
                    .map(|it| it.trim_start_matches("siderolabs/")),
            )
            .collect();
        let mut catalogue = None;
        if wanted.iter().any(|name| !name.contains('/')) {
            match Catalogue::fetch(&self.registry, &self.talos).await {
                Ok(found) => catalogue = Some(found),
                Err(cause) if self.dry_run => note(&format!(
                    "warning: {cause}; so the official extensions lack their digests"
                )),
                Err(cause) => return Err(cause.into()),
            }
        }
        let resolve = |name: &str| match &catalogue {
            _ if name.contains('/') => Ok(name.into()),
            Some(catalogue) => Ok(catalogue.find(name)?),
            None => Ok(format!("{}/siderolabs/{name}", self.registry)),
        };
        wanted.into_iter().map(resolve).collect()
    }
}

fn run_imager(engine: &str, arguments: &[String], profile: &str, file: &Path) -> Outcome {
    // Compare modification times, so that a file from an earlier build is not taken for the result.
    let written_at = || file.metadata().and_then(|found| found.modified()).ok();
    let (before, mut command) = (written_at(), process::Command::new(engine));
    let started = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(std::io::stderr())
        .spawn();
    let mut imager = started.with_context(|| format!("cannot run {engine}"))?;
    match imager
        .stdin
        .take()
        .map(|mut input| input.write_all(profile.as_bytes()))
    {
        Some(Err(cause)) if cause.kind() != ErrorKind::BrokenPipe => return Err(cause.into()),
        _ => {}
    }
    match imager.wait()? {
        status if !status.success() => {
            Err(Failure::Failed(format!("the imager ended with {status}")))
        }
        _ if written_at() == before => Err(Failure::Failed(format!(
            "the imager did not write {}",
            file.display()
        ))),
        _ => Ok(()),
    }
}

/// Quotes `word` so that a shell reads it as one argument.
fn quoted(word: &str) -> String {
    match word
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_=/.:".contains(c))
    {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
