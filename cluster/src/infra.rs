//! What the hub is to make in its cloud for a cluster. Whatever is unset here is left to the module's own default.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_cloud::Provider;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Infra {
    /// The availability zones in order, each with its region.
    pub zones: Vec<String>,
    pub range: Ipv4Net,
    pub image: String,
    pub egress: WayOut,
    /// The groups, by the name of each pool that gets a scaling group.
    pub groups: BTreeMap<String, Group>,
    /// Maps a public port to a node port.
    pub ingress: BTreeMap<u16, u16>,
    /// Maps a direct range to a transit gateway or a peering connection.
    pub routes: BTreeMap<Ipv4Net, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WayOut {
    Tunnel,
    Nat,
    Public,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The fewest instances, and the most.
    pub size: Option<(u32, u32)>,
    pub instance_types: Option<Vec<String>>,
    pub spot: bool,
    /// The disk size in GiB.
    pub disk_size: Option<u32>,
    pub image: Option<String>,
}

impl Infra {
    /// The zones that a range has room for.
    pub const ZONE_LETTERS: &str = "abcdefg";

    /// The name that the module gives a pool's scaling group.
    pub fn group_name(provider: Provider, cluster: &str, pool: &str) -> String {
        match provider {
            Provider::Aws => format!("postern.{cluster}.{pool}"),
            // It becomes the start of host names.
            Provider::Gcp | Provider::Azure => format!("postern-{cluster}-{pool}"),
        }
    }

    /// The endpoint's addresses, as the module places them: the tenth of the range, or on AWS of each zone's eighth.
    pub fn endpoint_addresses(&self, provider: Provider) -> Vec<Ipv4Addr> {
        if provider != Provider::Aws {
            return vec![(self.range.network().to_bits() + 10).into()];
        }
        let eighth = 1 << (29 - self.range.prefix_len());
        let slots = self
            .zones
            .iter()
            .filter_map(|zone| Self::ZONE_LETTERS.find(zone.chars().last()?));
        slots
            .map(|slot| (self.range.network().to_bits() + slot as u32 * eighth + 10).into())
            .collect()
    }

    pub(crate) fn settings(&self) -> Vec<String> {
        let mut lines = vec![
            format!("image {}", self.image),
            format!("egress {}", self.egress),
        ];
        lines.extend(self.zones.iter().map(|zone| format!("zone {zone}")));
        for (
            pool,
            Group {
                size,
                instance_types,
                spot,
                disk_size,
                image,
            },
        ) in &self.groups
        {
            let parts = [
                size.map(|(min, max)| {
                    if min == max {
                        format!("size {min}")
                    } else {
                        format!("size {min} to {max}")
                    }
                }),
                instance_types
                    .as_ref()
                    .map(|types| format!("instanceTypes {}", types.join(", "))),
                spot.then(|| "spot".into()),
                disk_size.map(|size| format!("diskSize {size} GiB")),
                image.as_ref().map(|image| format!("image {image}")),
            ];
            lines.extend(
                parts
                    .into_iter()
                    .flatten()
                    .map(|part| format!("pool {pool}: {part}")),
            );
        }
        lines.extend(
            self.ingress
                .iter()
                .map(|(port, node_port)| format!("ingress from port {port} to {node_port}")),
        );
        lines.extend(
            self.routes
                .iter()
                .map(|(range, target)| format!("route to {range} by {target}")),
        );
        lines
            .into_iter()
            .map(|line| format!("infra: {line}"))
            .collect()
    }
}

impl WayOut {
    pub const NAMES: [(&str, Self); 3] = [
        ("tunnel", Self::Tunnel),
        ("nat", Self::Nat),
        ("public", Self::Public),
    ];
}

impl fmt::Display for WayOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].0)
    }
}
