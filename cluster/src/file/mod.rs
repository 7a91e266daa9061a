//! Reads a cluster file. Whatever is wrong with it is refused with its line.

mod clashes;
mod cloud;
mod configs;
mod egress;
mod included;
mod infra;
mod named;
#[cfg(test)]
mod ordinary_patches;
mod pools;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;
use std::num::NonZeroUsize;

use ipnet::Ipv4Net;
use postern_policy::HostName;
use postern_talos::Version;
use postern_talos::yaml::{self, Error, Node};

use self::included::Includer;
pub use self::included::Loader;
use crate::{Backups, Cluster, EgressSection, Network, Role, RolloutSettings, Talos};

const TALOS_KEYS: [&str; 9] = [
    "talos",
    "kubernetes",
    "endpoint",
    "endpointAddresses",
    "installImage",
    "patches",
    "manifests",
    "backups",
    "workloadIdentity",
];

/// Reads a file that names no other.
pub fn read(text: &str) -> Result<Cluster, Error> {
    read_with(text, &mut |path| {
        Err(format!("there is no file {path:?} here"))
    })
}

pub fn read_with(text: &str, load: &mut Loader<'_>) -> Result<Cluster, Error> {
    let mut root = yaml::parse_one(text)?;
    let keys = [
        &TALOS_KEYS[..],
        &[
            "name", "network", "aws", "gcp", "azure", "pools", "egress", "infra", "rollout",
        ],
    ]
    .concat();
    root.only_keys(&keys)?;

    let name = name(root.required("name")?)?;
    let cloud = cloud::read(&root)?;
    let section = root.get("infra").cloned();
    let infra = section
        .as_ref()
        .map(|section| infra::expand(&mut root, section, &name, cloud.as_ref()))
        .transpose()?;
    let pools = pools::read(
        root.required("pools")?,
        cloud.as_ref().map(|it| it.provider),
    )?;
    let network = root
        .get("network")
        .map(network)
        .transpose()?
        .unwrap_or_default();
    let talos = if pools.iter().any(|pool| pool.role != Role::Host) {
        if network.nodes.is_empty() {
            return Err(root
                .get("network")
                .unwrap_or(&root)
                .error("Talos pools need `network.nodes`: where they live"));
        }
        Some(talos(&root)?)
    } else if let Some((key, node)) = TALOS_KEYS
        .iter()
        .find_map(|key| Some((key, list(&root, key).first()?)))
    {
        return Err(node.error(format!(
            "`{key}` is for clusters with a controlplane or worker pool, and this has none"
        )));
    } else {
        None
    };

    let rollout = root
        .get("rollout")
        .map(rollout_settings)
        .transpose()?
        .unwrap_or_default();
    let backups = root
        .get("backups")
        .map(backups)
        .transpose()?
        .unwrap_or_default();
    let switch = root.get("workloadIdentity");
    let workload_identity = switch.map(Node::boolean).transpose()?.unwrap_or_default();
    if let Some(switch) = switch.filter(|_| workload_identity && cloud.is_none()) {
        return Err(switch.error("`workloadIdentity` needs an `aws`, `gcp` or `azure` section, which names the account that trusts the cluster"));
    }
    let mut cluster = Cluster {
        name,
        talos,
        network,
        cloud,
        pools,
        egress: EgressSection::default(),
        rollout,
        infra,
        backups,
        workload_identity,
    };
    named::check_together(&cluster, list(&root, "pools"))?;
    cluster.egress = egress::read(root.get("egress"), &cluster)?;
    configs::add_to(&mut cluster, &root, &mut Includer::new(load, text.len()))?;
    egress::check_ranges(root.get("egress"), &cluster)?;
    if let Some((infra, section)) = cluster.infra.as_ref().zip(section) {
        infra::check(&cluster, infra, &section)?;
    }
    Ok(cluster)
}

/// Names of clusters, pools and peers become host names and arguments, so they are DNS labels.
pub fn check_name(name: &str) -> Result<(), String> {
    let plain = name
        .chars()
        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if plain && (1..=48).contains(&name.len()) && !name.starts_with('-') && !name.ends_with('-') {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a name: use up to 48 of a-z, 0-9 and inner hyphens"
    ))
}

fn name(node: &Node) -> Result<String, Error> {
    let name = node.text()?;
    check_name(name)
        .map(|()| name.to_owned())
        .map_err(|message| node.error(message))
}

fn list<'a>(map: &'a Node, key: &str) -> &'a [Node] {
    map.get(key).map_or(&[], Node::items)
}

/// A value with no space or control character in it.
fn word(node: &Node, what: &str) -> Result<String, Error> {
    match node.text()? {
        text if !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic()) => Ok(text.into()),
        text => Err(node.error(format!("{text:?} is not {what}"))),
    }
}

/// A range, or one address as a range.
fn range(node: &Node) -> Result<Ipv4Net, Error> {
    let text = node.text()?;
    match text
        .parse()
        .or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from))
    {
        Ok(range) if range == Ipv4Net::trunc(&range) => Ok(range),
        Ok(range) => Err(node.error(format!(
            "{range} is ambiguous; write {} or {}/32",
            range.trunc(),
            range.addr()
        ))),
        Err(_) => Err(node.error(format!("{text:?} is not an IPv4 range like 10.20.0.0/16"))),
    }
}

fn network(node: &Node) -> Result<Network, Error> {
    node.only_keys(&["nodes", "direct"])?;
    let ranges = |key: &str| list(node, key).iter().map(range).collect::<Result<_, _>>();
    Ok(Network {
        nodes: ranges("nodes")?,
        direct: ranges("direct")?,
    })
}

fn rollout_settings(node: &Node) -> Result<RolloutSettings, Error> {
    node.only_keys(&["workers", "settle", "timeout", "drain"])?;
    let seconds = |key: &str, usual: i64| node.get(key).map_or(Ok(usual), |at| seconds(at, key));
    let usual = RolloutSettings::default();
    let workers = node
        .get("workers")
        .map(|at| at.parse::<NonZeroUsize>("a number of workers"))
        .transpose()?;
    let settle = seconds("settle", usual.settle)?;
    let timeout = seconds("timeout", usual.timeout)?;
    let skips_drains = node.text_at("drain") == Some("0s");
    match settle < timeout {
        true => Ok(RolloutSettings {
            workers: workers.map_or(usual.workers, usize::from),
            settle,
            timeout,
            drain: if skips_drains {
                0
            } else {
                seconds("drain", usual.drain)?
            },
        }),
        false => Err(node.error(format!(
            "`timeout` ({timeout}s) must be longer than `settle` ({settle}s)"
        ))),
    }
}

fn backups(node: &Node) -> Result<Backups, Error> {
    node.only_keys(&["every", "keep"])?;
    let usual = Backups::default();
    let keep = node
        .get("keep")
        .map(|at| at.parse::<NonZeroUsize>("a number of backups"));
    let every = match node.get("every") {
        Some(at) if at.text()?.eq_ignore_ascii_case("never") => None,
        Some(at) => Some(seconds(at, "every")?),
        None => usual.every,
    };
    Ok(Backups {
        every,
        keep: keep.transpose()?.map_or(usual.keep, usize::from),
    })
}

fn seconds(node: &Node, key: &str) -> Result<i64, Error> {
    let time = humantime::parse_duration(node.text()?)
        .ok()
        .filter(|time| (1..=86_400).contains(&time.as_secs()));
    time.map(|time| time.as_secs() as i64)
        .ok_or_else(|| node.error(format!("`{key}` is a time from 1s to 24h")))
}

fn talos(root: &Node) -> Result<Talos, Error> {
    let talos_node = root.required("talos")?;
    let kubernetes_node = root.required("kubernetes")?;
    let version: Version = talos_node.parse("a Talos version")?;
    version
        .check_talos()
        .map_err(|cause| talos_node.error(format!("{cause}, not {version}")))?;
    let kubernetes: Version = kubernetes_node.parse("a Kubernetes version")?;
    kubernetes
        .check_kubernetes_on(&version)
        .map_err(|cause| kubernetes_node.error(format!("{cause}, not {kubernetes}")))?;

    let (endpoint_host, endpoint_port) = endpoint(root.required("endpoint")?)?;
    let addresses = list(root, "endpointAddresses");
    if let (Some(first), Ok(address)) = (addresses.first(), endpoint_host.parse::<Ipv4Addr>()) {
        return Err(first.error(format!(
            "`endpointAddresses` are for a name, and the endpoint is the address {address}"
        )));
    }
    Ok(Talos {
        version,
        kubernetes,
        endpoint_host,
        endpoint_port,
        endpoint_addresses: addresses
            .iter()
            .map(|node| node.parse("an IPv4 address"))
            .collect::<Result<_, _>>()?,
        install_image: root
            .get("installImage")
            .map(|node| word(node, "an image reference"))
            .transpose()?,
        patches: Vec::new(),
        manifests: Vec::new(),
        subnets: Vec::new(),
        secrets: None,
    })
}

fn endpoint(node: &Node) -> Result<(String, Option<u16>), Error> {
    let text = node.text()?;
    let parse = || {
        let (_, authority) = text
            .split_once("://")
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("https"))?;
        let authority = authority.trim_end_matches('/');
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port > 0)?)),
            None => (authority, None),
        };
        let address = host
            .parse::<Ipv4Addr>()
            .ok()
            .map(|address| address.to_string());
        let host = address.or_else(|| host.parse::<HostName>().ok().map(String::from))?;
        Some((host, port))
    };
    parse().ok_or_else(|| {
        node.error(format!(
            "{text:?} is not an endpoint like https://api.prod.internal:6443"
        ))
    })
}
