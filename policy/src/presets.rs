//! Named sets of rules for well-known services. Their hosts are data, in `presets.json`.

use std::fmt;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::{PortRange, Protocol, RepositoryPattern, Rule, Target};

/// The preset that Talos pools get unasked.
pub const TALOS: &str = "talos";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    pub purpose: String,
    /// What else the preset lets a cluster do.
    pub risk: String,
    /// The section of the cluster file whose account and region the hosts are made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cloud: Option<String>,
    pub entries: Vec<Entry>,
    #[serde(default)]
    pub images: Vec<RepositoryPattern>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// A host, in which `{region}`, `{account}` and `{domain}` are the cluster's own.
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub when: Vec<Condition>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Condition {
    /// Some Talos pool is in no scaling group.
    OffCloud,
    /// Talos is 1.N or newer.
    TalosFrom(u32),
    Regions(Vec<String>),
}

/// What presets need to know of a cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    pub talos_minor: Option<u32>,
    pub off_cloud: bool,
    pub cloud: Option<Place<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    /// The key of its section in the cluster file.
    pub cloud: &'a str,
    pub account: &'a str,
    pub region: &'a str,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the preset `{preset}` needs the cluster's account and region; add the `{cloud}` section")]
pub struct NeedsCloud {
    preset: String,
    cloud: String,
}

pub fn all() -> &'static [Preset] {
    static PRESETS: LazyLock<Vec<Preset>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("presets.json")).expect("a test reads the presets")
    });
    &PRESETS
}

pub fn named(name: &str) -> Option<&'static Preset> {
    all().iter().find(|preset| preset.name == name)
}

/// The domain of AWS's APIs in a region.
fn aws_domain(region: &str) -> &'static str {
    match region.split('-').next() {
        Some("cn") => "amazonaws.com.cn",
        Some("eusc") => "amazonaws.eu",
        _ => "amazonaws.com",
    }
}

impl Preset {
    pub fn rules(&self, mut context: Context<'_>) -> Result<Vec<Rule>, NeedsCloud> {
        context.cloud.take_if(|place| {
            self.cloud
                .as_ref()
                .is_some_and(|cloud| cloud != place.cloud)
        });
        let rule = |entry: &Entry| {
            let rule = entry.rule(context).ok_or_else(|| NeedsCloud {
                preset: self.name.clone(),
                cloud: self.cloud.clone().unwrap_or_default(),
            })?;
            Ok(Rule {
                preset: Some(self.name.clone()),
                ..rule
            })
        };
        let holds = |entry: &&Entry| entry.when.iter().all(|condition| condition.holds(context));
        self.entries.iter().filter(holds).map(rule).collect()
    }
}

impl Entry {
    fn rule(&self, context: Context<'_>) -> Option<Rule> {
        let host = match context.cloud {
            Some(Place {
                account, region, ..
            }) => self
                .host
                .replace("{account}", account)
                .replace("{region}", region)
                .replace("{domain}", aws_domain(region)),
            None => self.host.clone(),
        };
        let ports = self
            .port
            .iter()
            .map(|&port| PortRange(port, port))
            .collect();
        Rule::new(Target::Host(host.parse().ok()?), ports, self.protocol).ok()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))?;
        self.protocol
            .iter()
            .try_for_each(|protocol| write!(f, " over {protocol}"))?;
        self.when.iter().try_for_each(|condition| match condition {
            Condition::OffCloud => write!(f, ", off a cloud"),
            Condition::TalosFrom(minor) => write!(f, ", from Talos 1.{minor}"),
            Condition::Regions(regions) if regions.len() > 3 => {
                write!(f, ", in {} regions", regions.len())
            }
            Condition::Regions(regions) => write!(f, ", in {}", regions.join(", ")),
        })
    }
}

impl Condition {
    fn holds(&self, context: Context<'_>) -> bool {
        match self {
            Self::OffCloud => context.off_cloud,
            Self::TalosFrom(first) => context.talos_minor.is_some_and(|minor| minor >= *first),
            Self::Regions(regions) => context
                .cloud
                .is_some_and(|ours| regions.iter().any(|region| region == ours.region)),
        }
    }
}
