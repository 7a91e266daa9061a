//! Builds the command that runs Talos's imager, and the profile that the imager reads from standard input.

use std::path::Path;
use std::str::FromStr;

use postern_talos::{Version, yaml};
use serde_json::json;

use crate::{Arch, Error};

/// Where the extension is in the imager's container.
const EXTENSION: &str = "/postern-extension";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Aws,
    Gcp,
    Azure,
    Nocloud,
    Metal,
    Installer,
}

pub struct Build {
    pub kind: Kind,
    pub talos: Version,
    pub arch: Arch,
    /// The platform that an installer installs. Other kinds are their own.
    pub platform: Option<Kind>,
    pub kernel_arguments: Vec<String>,
    /// Whether to build an ISO instead of a disk image.
    pub iso: bool,
    /// The image references of the extensions to include besides Postern's own.
    pub extensions: Vec<String>,
    /// The registry that holds Sidero's images.
    pub registry: String,
}

impl Kind {
    const NAMES: [(&str, Self); 6] = [
        ("aws", Self::Aws),
        ("gcp", Self::Gcp),
        ("azure", Self::Azure),
        ("nocloud", Self::Nocloud),
        ("metal", Self::Metal),
        ("installer", Self::Installer),
    ];

    /// The names of the official extensions that this kind of image always includes.
    pub fn extensions(self) -> &'static [&'static str] {
        if self == Self::Aws {
            &["ecr-credential-provider"]
        } else {
            &[]
        }
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found = Self::NAMES.into_iter().find(|(name, _)| *name == text);
        found
            .map(|(_, kind)| kind)
            .ok_or("give aws, gcp, azure, nocloud, metal or installer")
    }
}

impl Build {
    pub fn check(&self) -> Result<(), Error> {
        self.talos
            .check_talos()
            .map_err(|cause| Error::Invalid(format!("{cause}, not {}", self.talos)))?;
        match (self.kind, self.platform) {
            (Kind::Installer, None | Some(Kind::Installer)) => {
                return Err(Error::Invalid(
                    "pass --platform with the kind of image that the nodes boot, such as nocloud on Proxmox; \
                     an installer for another platform can rename a node's links and cut it off"
                        .into(),
                ));
            }
            (Kind::Installer, _) | (_, None) => {}
            (_, Some(_)) => return Err(Error::Invalid("--platform is for an installer".into())),
        }
        match self.iso && !matches!(self.kind, Kind::Nocloud | Kind::Metal) {
            true => Err(Error::Invalid("--iso is for nocloud and metal".into())),
            false => Ok(()),
        }
    }

    pub fn profile(&self) -> String {
        let others = self
            .extensions
            .iter()
            .map(|image| json!({"imageRef": image}));
        let extensions: Vec<_> = [json!({"ociPath": EXTENSION})]
            .into_iter()
            .chain(others)
            .collect();
        let installer = format!("{}/siderolabs/installer-base:{}", self.registry, self.talos);
        let mut profile = json!({
            "baseProfileName": self.kind.name(),
            "arch": self.arch.to_string(),
            "input": {"baseInstaller": {"imageRef": installer}, "systemExtensions": extensions},
        });
        if let Some(platform) = self.platform {
            profile["platform"] = json!(platform.name());
        }
        if !self.kernel_arguments.is_empty() {
            profile["customization"] = json!({"extraKernelArgs": self.kernel_arguments});
        }
        if self.iso {
            profile["output"] = json!({"kind": "iso", "outFormat": "raw"});
        }
        yaml::emit(&[profile.into()])
    }

    /// The arguments for docker or podman. Both paths must be absolute.
    pub fn arguments(&self, extension: &Path, output: &Path) -> Result<Vec<String>, Error> {
        let mount = |folder: &Path, inside: &str| match folder
            .to_str()
            .filter(|text| !text.contains(':'))
        {
            Some(text) => Ok(format!("--volume={text}:{inside}")),
            None => Err(Error::Invalid(format!(
                "a container cannot mount {folder:?}; name a folder with no colon"
            ))),
        };
        let mut arguments: Vec<String> = ["run", "--rm", "--interactive"].map(Into::into).into();
        // The imager partitions a disk image through a loop device.
        if !self.iso && self.kind != Kind::Installer {
            arguments.extend(["--privileged", "--volume=/dev:/dev"].map(Into::into));
        }
        arguments.extend([
            mount(extension, &format!("{EXTENSION}:ro"))?,
            mount(output, "/out")?,
        ]);
        arguments.extend([
            format!("{}/siderolabs/imager:{}", self.registry, self.talos),
            "-".into(),
        ]);
        Ok(arguments)
    }

    /// The name of the file that the imager writes.
    pub fn file_name(&self) -> String {
        let ending = match self.kind {
            Kind::Installer => "tar",
            Kind::Gcp => "raw.tar.gz",
            Kind::Azure => "vhd.zst",
            _ if self.iso => "iso",
            _ => "raw.zst",
        };
        format!("{}-{}.{ending}", self.kind.name(), self.arch)
    }
}
