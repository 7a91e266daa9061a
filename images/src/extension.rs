//! The extension as an OCI image. It holds no time, owner or path of the machine that made it, so it is reproducible.

use std::io::{self, Write};
use std::path::Path;
use std::{fmt, fs};

use flate2::Compression;
use flate2::write::GzEncoder;
use postern_talos::config::SERVICE;
use postern_talos::yaml;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::{Arch, Binary, Error, sha256};

const SERVICE_FILE: &str = include_str!("../extension/postern.yaml");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const TITLE: &str = "org.opencontainers.image.title";

pub struct Extension {
    arch: Arch,
    pub(crate) layer: Blob,
    pub(crate) config: Blob,
    pub(crate) manifest: Blob,
}

pub(crate) struct Blob {
    pub media_type: &'static str,
    pub bytes: Vec<u8>,
}

impl Extension {
    pub fn new(agent: &Path, arch: Arch) -> Result<Self, Error> {
        let invalid =
            |why: fmt::Arguments<'_>| Err(Error::Invalid(format!("{}: {why}", agent.display())));
        let binary = Binary::read(agent)?;
        if binary.arch != arch {
            return invalid(format_args!(
                "it is for {0} and not for {arch}; for an {0} image pass --arch {0}",
                binary.arch
            ));
        }
        if !binary.is_static {
            return invalid(format_args!(
                "it is not static, and its container has no libc; `./dev build` makes one that is"
            ));
        }
        let packed = archive(&binary.bytes).and_then(|archive| {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
            gzip.write_all(&archive)?;
            Ok((sha256(&archive), gzip.finish()?))
        });
        let (unpacked_hash, bytes) =
            packed.map_err(|cause| Error::Failed(format!("cannot pack the agent: {cause}")))?;

        let layer = Blob {
            media_type: "application/vnd.oci.image.layer.v1.tar+gzip",
            bytes,
        };
        let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{unpacked_hash}")]});
        let config = json!({"architecture": arch.to_string(), "os": "linux", "config": {}, "rootfs": rootfs});
        let config = Blob {
            media_type: "application/vnd.oci.image.config.v1+json",
            bytes: config.to_string().into(),
        };
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({
            "schemaVersion": 2, "mediaType": media_type, "config": config.descriptor(), "layers": [layer.descriptor()],
        });
        Ok(Self {
            arch,
            layer,
            config,
            manifest: Blob {
                media_type,
                bytes: manifest.to_string().into(),
            },
        })
    }

    pub fn digest(&self) -> String {
        self.manifest.digest()
    }

    /// Writes an OCI image layout with the tag `latest`. `dir` must be empty, or hold a layout that Postern wrote.
    pub fn write(&self, dir: &Path) -> Result<(), Error> {
        let index = fs::read(dir.join("index.json"))
            .ok()
            .and_then(|text| serde_json::from_slice::<Value>(&text).ok());
        let is_ours = index.is_some_and(|index| {
            index["annotations"][TITLE] == SERVICE && index["manifests"][1].is_null()
        });
        if !is_ours
            && dir
                .read_dir()
                .is_ok_and(|mut entries| entries.next().is_some())
        {
            return Err(Error::Invalid(format!(
                "{} holds other files; name a new or empty folder",
                dir.display()
            )));
        }
        let mut entry = self.manifest.descriptor();
        // The imager skips an image that names no platform.
        entry["platform"] = json!({"architecture": self.arch.to_string(), "os": "linux"});
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        let index =
            json!({"schemaVersion": 2, "manifests": [entry], "annotations": {TITLE: SERVICE}});

        let write = || {
            let blobs = dir.join("blobs/sha256");
            if blobs.exists() {
                fs::remove_dir_all(&blobs)?;
            }
            fs::create_dir_all(dir)?;
            fs::write(dir.join("index.json"), index.to_string())?;
            fs::write(
                dir.join("oci-layout"),
                json!({"imageLayoutVersion": "1.0.0"}).to_string(),
            )?;
            fs::create_dir_all(&blobs)?;
            let all = [&self.layer, &self.config, &self.manifest];
            all.into_iter()
                .try_for_each(|blob| fs::write(blobs.join(sha256(&blob.bytes)), &blob.bytes))
        };
        write().map_err(|cause: io::Error| {
            Error::Failed(format!("cannot write {}: {cause}", dir.display()))
        })
    }
}

impl Blob {
    pub fn digest(&self) -> String {
        format!("sha256:{}", sha256(&self.bytes))
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest(), "size": self.bytes.len()})
    }
}

fn archive(agent: &[u8]) -> io::Result<Vec<u8>> {
    let metadata = json!({
        "name": SERVICE,
        "version": VERSION,
        "author": "Postern",
        "description": "Enrols the node with a Postern hub, and holds its tunnel",
        "compatibility": {"talos": {"version": ">= v1.11.0"}},
    });
    let manifest = yaml::emit(&[json!({"version": "v1alpha1", "metadata": metadata}).into()]);
    let files = [
        ("manifest.yaml".into(), 0o644, manifest.as_bytes()),
        (
            format!("rootfs/usr/local/etc/containers/{SERVICE}.yaml"),
            0o644,
            SERVICE_FILE.as_bytes(),
        ),
        (
            format!("rootfs/usr/local/lib/containers/{SERVICE}/postern-agent"),
            0o755,
            agent,
        ),
    ];

    let mut archive = Builder::new(Vec::new());
    let mut add = |path: &Path, kind: EntryType, mode: u32, bytes: &[u8]| {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(bytes.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, bytes)
    };
    let folders: std::collections::BTreeSet<&Path> = files
        .iter()
        .flat_map(|(path, ..)| Path::new(path).ancestors().skip(1))
        .collect();
    for folder in folders
        .into_iter()
        .filter(|folder| *folder != Path::new(""))
    {
        add(folder, EntryType::Directory, 0o755, &[])?;
    }
    files.iter().try_for_each(|(path, mode, bytes)| {
        add(Path::new(path), EntryType::Regular, *mode, bytes)
    })?;
    archive.into_inner()
}
