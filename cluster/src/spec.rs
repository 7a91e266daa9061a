//! A cluster as its file describes it. The hub stores this as JSON, so a change here needs a default or a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_cloud::Provider;
use postern_policy::{ImageRule, Mode, Rule};
use postern_talos::Version;
use postern_talos::boot::Link;
use postern_talos::config::{POD_SUBNET, SERVICE_SUBNET};
use postern_talos::yaml::nearest;
use serde::{Deserialize, Serialize};

use crate::Infra;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub name: String,
    /// The Talos settings, present if there are Talos pools.
    pub talos: Option<Talos>,
    pub network: Network,
    #[serde(alias = "aws")]
    pub cloud: Option<CloudSection>,
    pub pools: Vec<Pool>,
    pub egress: EgressSection,
    #[serde(default)]
    pub rollout: RolloutSettings,
    #[serde(default)]
    pub infra: Option<Infra>,
    #[serde(default)]
    pub backups: Backups,
    /// Whether pods can trade their service account's token for a role in the cloud.
    #[serde(default)]
    pub workload_identity: bool,
}

/// How fast a change reaches the nodes that are running.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutSettings {
    /// How many workers may be changing at once.
    pub workers: usize,
    /// Seconds that a changed node must stay healthy.
    pub settle: i64,
    /// Seconds that a changed node has to settle, and that a new instance has to enrol.
    pub timeout: i64,
    /// Seconds that the pods of a node which leaves have to go.
    pub drain: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Talos {
    pub version: Version,
    pub kubernetes: Version,
    /// A name, or an IPv4 address.
    pub endpoint_host: String,
    /// The port, if the file gives one. The URL is the issuer of tokens, so adding `:443` would change the issuer.
    pub endpoint_port: Option<u16>,
    pub endpoint_addresses: Vec<Ipv4Addr>,
    pub install_image: Option<String>,
    #[serde(default)]
    pub patches: Vec<Included>,
    #[serde(default)]
    pub manifests: Vec<Included>,
    /// The ranges of pods and services, as they are after patches.
    #[serde(default = "default_subnets")]
    pub subnets: Vec<Ipv4Net>,
    /// The names in `${secret:NAME}`. Unset if no config has that syntax, in which case nothing is filled in.
    #[serde(default)]
    pub secrets: Option<BTreeSet<String>>,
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
pub struct CloudSection {
    #[serde(default)]
    pub provider: Provider,
    /// An AWS account, a GCP project or an Azure subscription.
    pub account: String,
    pub region: String,
    #[serde(default)]
    pub resource_group: Option<String>,
    /// The identity that the hub takes on to see instances and groups: `aws.role`, or another cloud's `identity`.
    #[serde(default)]
    pub role: Option<String>,
}

/// The schedule of etcd backups.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backups {
    /// Seconds between backups. If unset, backups are taken only on request.
    pub every: Option<i64>,
    pub keep: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    pub role: Role,
    /// The scaling group whose instances are the pool's nodes.
    #[serde(alias = "asg")]
    pub group: Option<String>,
    pub approval: Approval,
    pub labels: BTreeMap<String, String>,
    /// Each is `VALUE:EFFECT`, or an effect alone.
    #[serde(default)]
    pub taints: BTreeMap<String, String>,
    pub install_disk: Option<String>,
    #[serde(default)]
    pub patches: Vec<Included>,
    pub interface: Option<String>,
    pub vip: Option<Ipv4Addr>,
    #[serde(default)]
    pub nodes: Vec<NamedNode>,
}

/// A machine that the file names. What it sets comes on top of its pool's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedNode {
    pub name: String,
    /// The address, with the length of its subnet. Without an address the node uses DHCP.
    pub address: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub interface: Option<String>,
    pub install_disk: Option<String>,
    pub labels: BTreeMap<String, String>,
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
    /// The presets' names, with `talos` among them where it applies.
    pub presets: Vec<String>,
    pub allow: Vec<Rule>,
    /// Unset if the file was last applied by a release that had no mirror.
    #[serde(default)]
    pub images: Option<Vec<ImageRule>>,
}

impl Cluster {
    /// With no cloud's section, the file has nothing that depends on this.
    pub fn provider(&self) -> Provider {
        self.cloud
            .as_ref()
            .map(|cloud| cloud.provider)
            .unwrap_or_default()
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    /// The pool, or an error that names the nearest.
    pub fn pool_or_advice(&self, name: &str) -> Result<&Pool, String> {
        self.pool(name).ok_or_else(|| {
            let names: Vec<&str> = self.pools.iter().map(|pool| pool.name.as_str()).collect();
            format!(
                "cluster {} has no pool {name:?}; {}",
                self.name,
                nearest(name, &names)
            )
        })
    }

    pub fn named_node(&self, name: &str) -> Option<(&Pool, &NamedNode)> {
        self.pools
            .iter()
            .find_map(|pool| Some((pool, pool.node(name)?)))
    }

    /// Every different config: that of each Talos pool, and that of each named node.
    pub fn machines(&self) -> impl Iterator<Item = (&Pool, Option<&NamedNode>)> {
        let pools = self.pools.iter().filter(|pool| pool.role != Role::Host);
        pools.flat_map(|pool| {
            [None]
                .into_iter()
                .chain(pool.nodes.iter().map(Some))
                .map(move |node| (pool, node))
        })
    }

    /// The ranges that a node of `role` reaches without the tunnel.
    pub fn direct_ranges(&self, role: Role) -> Vec<Ipv4Net> {
        let mut ranges = [&self.network.nodes[..], &self.network.direct].concat();
        if let Some(talos) = self.talos.as_ref().filter(|_| role != Role::Host) {
            ranges.extend(&talos.subnets);
            // The cluster must start with every gateway down.
            let endpoint = talos
                .endpoint_addresses
                .iter()
                .copied()
                .chain(talos.endpoint_host.parse().ok());
            ranges.extend(endpoint.map(Ipv4Net::from));
        }
        Ipv4Net::aggregate(&ranges)
    }

    /// The nodes' ranges, less those of pods and services that lie inside them.
    pub fn node_ranges(&self) -> Vec<Ipv4Net> {
        let subnets = self.talos.as_ref().map_or(&[][..], |talos| &talos.subnets);
        let mut undecided = self.network.nodes.clone();
        let mut ranges = Vec::new();
        while let Some(range) = undecided.pop() {
            match subnets.iter().find(|subnet| overlap(range, **subnet)) {
                None => ranges.push(range),
                Some(subnet) if subnet.contains(&range) => {}
                Some(_) => {
                    undecided.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten())
                }
            }
        }
        Ipv4Net::aggregate(&ranges)
    }

    /// Says why no rule can open `range`, if it lies among the cluster's own pods or services.
    pub fn check_range(&self, range: Ipv4Net) -> Result<(), String> {
        match self
            .talos
            .iter()
            .flat_map(|talos| &talos.subnets)
            .find(|taken| taken.contains(&range))
        {
            Some(taken) => Err(format!(
                "{range} lies in {taken}, which is for the cluster's pods or services, so its packets never leave \
                 the cluster; a patch of `cluster.network` can move those"
            )),
            None => Ok(()),
        }
    }
}

pub fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// The ranges of pods and of services, with no patch.
pub(crate) fn default_subnets() -> Vec<Ipv4Net> {
    vec![POD_SUBNET, SERVICE_SUBNET]
}

/// The text may hold a secret, so a hash stands for it.
impl fmt::Debug for Included {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({})",
            self.name,
            &postern_os::hash::fingerprint(self.text.as_bytes())[..9]
        )
    }
}

impl Default for RolloutSettings {
    /// Kubernetes takes 50 s to see that a kubelet has gone silent.
    fn default() -> Self {
        Self {
            workers: 3,
            settle: 90,
            timeout: 15 * 60,
            drain: 10 * 60,
        }
    }
}

impl Default for Backups {
    fn default() -> Self {
        Self {
            every: Some(6 * 60 * 60),
            keep: 28,
        }
    }
}

impl CloudSection {
    /// All that tells one place from another.
    pub fn place(&self) -> (Provider, &str, &str, Option<&str>) {
        (
            self.provider,
            &self.account,
            &self.region,
            self.resource_group.as_deref(),
        )
    }
}

impl Pool {
    pub fn node(&self, name: &str) -> Option<&NamedNode> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// The named node, or an error that names the nearest.
    pub fn node_or_advice(&self, name: &str) -> Result<&NamedNode, String> {
        self.node(name).ok_or_else(|| {
            let names: Vec<&str> = self.nodes.iter().map(|node| node.name.as_str()).collect();
            let advice = if names.is_empty() {
                "it has no `nodes`".into()
            } else {
                nearest(name, &names)
            };
            format!("pool {} names no node {name:?}; {advice}", self.name)
        })
    }

    /// How the node's network is set up, unless that is left to Talos.
    pub fn link<'a>(&'a self, node: Option<&'a NamedNode>) -> Option<Link<'a>> {
        let (address, gateway) = node.map_or((None, None), |node| (node.address, node.gateway));
        let interface = node
            .and_then(|node| node.interface.as_ref())
            .or(self.interface.as_ref())?;
        (address.is_some() || self.vip.is_some()).then_some(Link {
            interface,
            address,
            gateway,
            vip: self.vip,
        })
    }

    /// How a message names the pool, or one of its nodes.
    pub fn title(&self, node: Option<&NamedNode>) -> String {
        node.map_or_else(
            || format!("pool {}", self.name),
            |node| format!("node {}", node.name),
        )
    }
}

impl Talos {
    pub fn endpoint_url(&self) -> String {
        let port = self
            .endpoint_port
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
        format!("https://{}{port}", self.endpoint_host)
    }
}

impl Role {
    pub const NAMES: [(&str, Self); 3] = [
        ("controlplane", Self::ControlPlane),
        ("worker", Self::Worker),
        ("host", Self::Host),
    ];
}

impl Approval {
    pub const NAMES: [(&str, Self); 3] = [
        ("manual", Self::Manual),
        ("auto", Self::Auto),
        ("replacements", Self::Replacements),
    ];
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
