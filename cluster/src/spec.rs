//! A cluster as its file describes it. The hub stores this as JSON, so a change here needs a default or a migration.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_policy::presets::{self, Context};
use postern_policy::{Egress, Endpoint, Mode, Rule};
use postern_talos::Version;
use postern_talos::config::{POD_SUBNET, SERVICE_SUBNET};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    /// Present if there are Talos pools.
    pub talos: Option<Talos>,
    pub network: Network,
    pub aws: Option<Aws>,
    pub pools: Vec<Pool>,
    pub egress: EgressSection,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Talos {
    pub version: Version,
    pub kubernetes: Version,
    /// A name, or an IPv4 address.
    pub endpoint_host: String,
    pub endpoint_port: u16,
    pub endpoint_addresses: Vec<Ipv4Addr>,
    pub install_image: Option<String>,
    #[serde(default)]
    pub patches: Vec<Included>,
    #[serde(default)]
    pub manifests: Vec<Included>,
    /// The ranges of pods and services, as they are after patches.
    #[serde(default = "usual_subnets")]
    pub subnets: Vec<Ipv4Net>,
}

/// A patch or a manifest.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Included {
    pub name: String,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub nodes: Vec<Ipv4Net>,
    pub direct: Vec<Ipv4Net>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Aws {
    pub account: String,
    pub region: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub role: Role,
    pub asg: Option<String>,
    pub approval: Approval,
    pub labels: BTreeMap<String, String>,
    pub install_disk: Option<String>,
    #[serde(default)]
    pub patches: Vec<Included>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    ControlPlane,
    Worker,
    /// A plain Linux machine or a stock WireGuard peer. It gets the tunnel and no config.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    Manual,
    Auto,
    Replacements,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EgressSection {
    pub mode: Mode,
    /// With `talos` among them where it applies.
    pub presets: Vec<String>,
    pub allow: Vec<Rule>,
}

impl Cluster {
    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// The pool, or an error that names the nearest.
    pub fn pool_or_advice(&self, name: &str) -> Result<&Pool, String> {
        self.pool(name).ok_or_else(|| {
            let names: Vec<&str> = self.pools.iter().map(|pool| pool.name.as_str()).collect();
            format!("cluster {} has no pool {name:?}; {}", self.name, postern_talos::yaml::nearest(name, &names))
        })
    }

    /// The ranges that a node of `role` reaches without the tunnel.
    pub fn direct_ranges(&self, role: Role) -> Vec<Ipv4Net> {
        let mut ranges = [&self.network.nodes[..], &self.network.direct].concat();
        if let Some(talos) = self.talos.as_ref().filter(|_| role != Role::Host) {
            ranges.extend(&talos.subnets);
            // The cluster must start with every gateway down.
            let endpoint = talos.endpoint_addresses.iter().copied().chain(talos.endpoint_host.parse().ok());
            ranges.extend(endpoint.map(Ipv4Net::from));
        }
        Ipv4Net::aggregate(&ranges)
    }

    /// The policy, with this release's presets spelt out.
    pub fn policy(&self) -> Egress {
        let presets = self.egress.presets.iter().filter_map(|name| presets::named(name));
        let preset_rules = presets.flat_map(|preset| preset.rules(self.preset_context()).unwrap_or_default());
        let endpoint = self.talos.as_ref().and_then(|talos| {
            Some(Endpoint { name: talos.endpoint_host.parse().ok()?, addresses: talos.endpoint_addresses.clone() })
        });
        Egress {
            mode: self.egress.mode,
            rules: self.egress.allow.iter().cloned().chain(preset_rules).collect(),
            nodes: self.network.nodes.clone(),
            direct: self.network.direct.clone(),
            endpoint,
        }
    }

    pub fn preset_context(&self) -> Context<'_> {
        Context {
            talos_minor: self.talos.as_ref().map(|talos| talos.version.minor),
            off_aws: self.pools.iter().any(|pool| pool.role != Role::Host && pool.asg.is_none()),
            aws: self.aws.as_ref().map(|aws| (aws.account.as_str(), aws.region.as_str())),
        }
    }

    /// What is valid and yet probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for pool in &self.pools {
            if pool.install_disk.is_some() && self.talos.as_ref().is_some_and(|talos| talos.install_image.is_none()) {
                let name = &pool.name;
                warnings
                    .push(format!("pool {name} installs to disk with no `installImage`; a stock image has no agent"));
            }
        }
        warnings
    }
}

/// Those of pods and of services, with no patch.
pub(crate) fn usual_subnets() -> Vec<Ipv4Net> {
    vec![POD_SUBNET, SERVICE_SUBNET]
}

/// The text may hold a secret, so a hash stands for it.
impl fmt::Debug for Included {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, &postern_proto::enrolment::fingerprint(self.text.as_bytes())[..9])
    }
}

impl Talos {
    pub fn endpoint_url(&self) -> String {
        format!("https://{}:{}", self.endpoint_host, self.endpoint_port)
    }
}

impl Role {
    pub const NAMES: [(&str, Self); 3] =
        [("controlplane", Self::ControlPlane), ("worker", Self::Worker), ("host", Self::Host)];
}

impl Approval {
    pub const NAMES: [(&str, Self); 3] =
        [("manual", Self::Manual), ("auto", Self::Auto), ("replacements", Self::Replacements)];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}

impl fmt::Display for Approval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}
