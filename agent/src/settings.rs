//! The agent's settings, which all come from its environment.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, bail};
use postern_proto::Pin;
use secrecy::SecretString;

use crate::cloud::{Cloud, Metadata, Platform};
use crate::way_out::{self, WayOut};

pub const DEFAULT_STATE_DIR: &str = "/run/postern";
const DEFAULT_CRI_SOCKET: &str = "/run/containerd/containerd.sock";

pub struct Settings {
    pub hubs: Vec<SocketAddr>,
    pub pin: Pin,
    /// How the machine proves itself to enrol. Without a proof, only a key that has already enrolled gets in.
    pub proof: Option<Proof>,
    pub credential: Option<SecretString>,
    /// Where egress goes until the hub says otherwise.
    pub way_out: WayOut,
    pub state_dir: PathBuf,
    /// The socket of the container runtime, if the machine has one.
    pub cri_socket: PathBuf,
}

pub enum Proof {
    Cloud(Cloud),
    Token(SecretString),
}

impl Settings {
    pub fn from_environment() -> anyhow::Result<Self> {
        let required = |name: &str| {
            variable(name)
                .with_context(|| format!("{name} is not set; `postern user-data` prints it"))
        };
        let hub = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .with_context(|| format!("POSTERN_HUB: {text:?} is not IP:PORT"))
        };
        let proof = match (
            variable("POSTERN_PLATFORM")
                .map(|name| name.to_lowercase())
                .as_deref(),
            variable("POSTERN_TOKEN"),
        ) {
            (None, token) => token.map(|token| Proof::Token(token.into())),
            (Some(platform), None) => Some(Proof::Cloud(cloud(platform)?)),
            (Some(_), Some(_)) => bail!("set POSTERN_PLATFORM or POSTERN_TOKEN, not both"),
        };
        let credential = variable("POSTERN_CREDENTIAL");
        let mut way_out = match variable("POSTERN_DIRECT") {
            Some(direct) => WayOut::parse(&direct).context("POSTERN_DIRECT")?,
            // A Talos node with no config needs only the hub. A node with a config would lose its cluster.
            None if credential.is_none() && variable("POSTERN_OS").as_deref() == Some("talos") => {
                WayOut::closed()
            }
            None => WayOut::Untouched,
        };
        if let (WayOut::Tunnel(own), Some(nodes)) = (&mut way_out, variable("POSTERN_NODES")) {
            own.nodes = way_out::ranges(&nodes).context("POSTERN_NODES")?;
        }
        Ok(Self {
            hubs: required("POSTERN_HUB")?
                .split(',')
                .map(hub)
                .collect::<Result<_, _>>()?,
            pin: required("POSTERN_HUB_PIN")?
                .parse()
                .context("POSTERN_HUB_PIN")?,
            proof,
            credential: credential.map(Into::into),
            way_out,
            cri_socket: variable("POSTERN_CRI_SOCKET")
                .unwrap_or(DEFAULT_CRI_SOCKET.into())
                .into(),
            state_dir: state_dir().unwrap_or(DEFAULT_STATE_DIR.into()),
        })
    }

    pub fn cloud(&self) -> Option<Cloud> {
        match self.proof {
            Some(Proof::Cloud(cloud)) => Some(cloud),
            _ => None,
        }
    }

    /// The hubs and the platform's own servers, which the agent reaches with no tunnel.
    pub fn direct_servers(&self) -> impl Iterator<Item = IpAddr> {
        self.hubs
            .iter()
            .map(SocketAddr::ip)
            .chain(self.cloud().into_iter().flat_map(Cloud::servers))
    }
}

pub fn state_dir() -> Option<PathBuf> {
    variable("POSTERN_STATE_DIR").map(Into::into)
}

/// A variable's value. It is trimmed, since an environment file saved with CRLF leaves a `\r` on each value.
fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// The variable that gives the metadata service another address is the one that the cloud's own libraries read.
fn cloud(platform: &str) -> anyhow::Result<Cloud> {
    let (platform, name) = match platform {
        "aws" => (Platform::Aws, "AWS_EC2_METADATA_SERVICE_ENDPOINT"),
        "gcp" => (Platform::Gcp, "GCE_METADATA_HOST"),
        "azure" => (Platform::Azure, "AZURE_POD_IDENTITY_AUTHORITY_HOST"),
        other => bail!(
            "POSTERN_PLATFORM: {other:?} is unknown; off aws, gcp and azure leave it unset, and set POSTERN_TOKEN"
        ),
    };
    let url = variable(name).unwrap_or("http://169.254.169.254".into());
    let authority = url
        .strip_prefix("http://")
        .unwrap_or(&url)
        .trim_end_matches('/');
    let address = authority
        .parse()
        .or_else(|_| format!("{authority}:80").parse());
    let address = address
        .ok()
        .with_context(|| format!("{name}: {url:?} is not http://IP[:PORT]"))?;
    Ok(Cloud {
        platform,
        metadata: Metadata::at(address),
    })
}
