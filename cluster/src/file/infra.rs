//! The `infra` section, and the rest of the file that follows from it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_cloud::Provider;
use postern_policy::{Mode, Scope, scope};
use postern_talos::yaml::{Entry, Error, Node, Value, nearest};
use serde_json::json;

use super::{cloud, list, range};
use crate::{CloudSection, Cluster, Group, Infra, Role, WayOut, overlap};

const DEFAULT_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 20, 0, 0), 16);

/// Off AWS, the names of instances and of other resources start with a group's, and end at 63.
const LONGEST_GROUP_NAME: usize = 48;

/// Reads `section`, and writes into `root` what follows from it, as if the file had said so there.
pub fn expand(
    root: &mut Node,
    section: &Node,
    cluster: &str,
    cloud: Option<&CloudSection>,
) -> Result<Infra, Error> {
    section.only_keys(&[
        "zones",
        "range",
        "image",
        "instanceTypes",
        "pools",
        "egress",
        "ingress",
        "routes",
    ])?;
    let cloud =
        cloud.ok_or_else(|| section.error("`infra` needs an `aws`, `gcp` or `azure` section"))?;
    if let Some(routes) = section
        .get("routes")
        .filter(|_| cloud.provider != Provider::Aws)
    {
        return Err(routes.error("`routes` is for AWS; peer the cluster's network yourself, and keep the range in `network.direct`"));
    }
    for path in ["endpoint", "endpointAddresses", "network.nodes"] {
        if let Some(node) = root.at(path) {
            return Err(node.error(format!("`{path}` follows from `infra`; leave it out")));
        }
    }
    let default_pools = json!([
        {"name": "control", "role": "controlplane", "approval": "replacements"},
        {"name": "workers", "role": "worker", "approval": "auto"},
    ]);
    fill(root, "pools", default_pools, section.line)?;
    let infra = Infra {
        zones: zones(section.required("zones")?, cloud)?,
        range: section.get("range").map_or(Ok(DEFAULT_RANGE), vpc_range)?,
        image: cloud::image(section.required("image")?, cloud)?,
        egress: section
            .get("egress")
            .map_or(Ok(WayOut::Tunnel), |node| node.choice(&WayOut::NAMES))?,
        groups: groups(root, section, cluster, cloud)?,
        ingress: entries(section, "ingress")?
            .iter()
            .map(ingress)
            .collect::<Result<_, _>>()?,
        routes: entries(section, "routes")?
            .iter()
            .map(route)
            .collect::<Result<_, _>>()?,
    };

    let line = section.get("range").unwrap_or(section).line;
    fill(
        root,
        "endpoint",
        json!(format!("https://api.{cluster}.internal:6443")),
        line,
    )?;
    fill(
        root,
        "endpointAddresses",
        json!(infra.endpoint_addresses(cloud.provider)),
        line,
    )?;
    fill(
        fill(root, "network", json!({}), line)?,
        "nodes",
        json!(infra.range),
        line,
    )?;
    if infra.egress != WayOut::Tunnel {
        fill(
            fill(root, "egress", json!({}), line)?,
            "mode",
            json!("bypass"),
            line,
        )?;
    }
    Ok(infra)
}

/// Checks what can be told only once the whole file has been read.
pub fn check(cluster: &Cluster, infra: &Infra, section: &Node) -> Result<(), Error> {
    let at = |key: &str| section.get(key).unwrap_or(section);
    if (infra.egress == WayOut::Tunnel) == (cluster.egress.mode == Mode::Bypass) {
        let why = "`egress.mode` is `bypass` if and only if `infra.egress` is `nat` or `public`";
        return Err(at("egress").error(why));
    }
    let subnets = cluster
        .talos
        .iter()
        .flat_map(|talos| &talos.subnets)
        .map(|range| (range, "for pods or services"));
    let direct = cluster
        .network
        .direct
        .iter()
        .map(|range| (range, "in `network.direct`"));
    if let Some((other, whose)) = subnets
        .chain(direct)
        .find(|(other, _)| overlap(infra.range, **other))
    {
        return Err(at("range").error(format!(
            "the range {} overlaps {other}, which is {whose}",
            infra.range
        )));
    }
    match infra
        .routes
        .keys()
        .find(|range| !cluster.network.direct.contains(range))
    {
        Some(range) => Err(at("routes").error(format!(
            "{range} has a route, so it must be in `network.direct` too"
        ))),
        None => Ok(()),
    }
}

/// The value of `key` in `map`, which is `value` unless it has one.
fn fill<'a>(
    map: &'a mut Node,
    key: &str,
    value: serde_json::Value,
    line: usize,
) -> Result<&'a mut Node, Error> {
    map.entries()?;
    if map.get(key).is_none()
        && let Value::Map(entries) = &mut map.value
    {
        entries.retain(|entry| entry.key != key);
        entries.push(Entry {
            key: key.into(),
            line,
            node: Node::from(value).on_line(line),
        });
    }
    map.get_mut(key)
        .ok_or_else(|| Error::new(line, format!("`{key}` is missing")))
}

fn entries<'a>(section: &'a Node, key: &str) -> Result<&'a [Entry], Error> {
    section.get(key).map_or(Ok(&[]), Node::entries)
}

fn zones(node: &Node, cloud: &CloudSection) -> Result<Vec<String>, Error> {
    let mut zones = BTreeSet::new();
    for item in node.items() {
        if let Some(zone) = zones.replace(cloud::zone(item, cloud)?) {
            return Err(item.error(format!("zone {zone} is named twice")));
        }
    }
    if zones.is_empty() {
        Err(node.error("`zones` is empty; three are usual"))
    } else {
        Ok(zones.into_iter().collect())
    }
}

fn vpc_range(node: &Node) -> Result<Ipv4Net, Error> {
    match range(node)? {
        range
            if (16..=20).contains(&range.prefix_len())
                && matches!(scope(range), Scope::Private(_)) =>
        {
            Ok(range)
        }
        range => Err(node.error(format!("{range} is not a private range from /16 to /20"))),
    }
}

/// Gives a scaling group to each Talos pool that has no machines of its own.
fn groups(
    root: &mut Node,
    section: &Node,
    cluster: &str,
    cloud: &CloudSection,
) -> Result<BTreeMap<String, Group>, Error> {
    let provider = cloud.provider;
    let group_key = provider.facts().group_key;
    let default_types = section
        .get("instanceTypes")
        .map(|node| instance_types(node, provider))
        .transpose()?;
    let mut groups = BTreeMap::new();
    let mut roles = BTreeMap::new();
    let pools = match root.get_mut("pools") {
        Some(Node {
            value: Value::List(pools),
            ..
        }) => &mut pools[..],
        one => one.map(std::slice::from_mut).unwrap_or_default(),
    };
    for pool in pools {
        let name = super::name(pool.required("name")?)?;
        let role = pool.required("role")?.choice(&Role::NAMES)?;
        if role != Role::Host && pool.get(group_key).is_none() && list(pool, "nodes").is_empty() {
            let group = Infra::group_name(provider, cluster, &name);
            if provider != Provider::Aws && group.len() > LONGEST_GROUP_NAME {
                return Err(pool.error(format!("the group {group} has over {LONGEST_GROUP_NAME} characters; shorten the cluster's name or the pool's")));
            }
            fill(pool, group_key, json!(group), pool.line)?;
            groups.insert(
                name.clone(),
                Group {
                    instance_types: default_types.clone(),
                    ..Group::default()
                },
            );
            roles.insert(name, role);
        }
    }
    if roles
        .values()
        .filter(|role| **role == Role::ControlPlane)
        .count()
        != 1
    {
        return Err(section.error(format!(
            "`infra` needs exactly one controlplane pool that has no `{group_key}` and no `nodes`"
        )));
    }
    for Entry { key, line, node } in entries(section, "pools")? {
        let Some(role) = roles.get(key) else {
            let names: Vec<&str> = roles.keys().map(String::as_str).collect();
            return Err(Error::new(
                *line,
                format!("no pool {key:?} gets a group; {}", nearest(key, &names)),
            ));
        };
        if !node.is_null() {
            groups.insert(
                key.clone(),
                group(node, *role, default_types.clone(), cloud)?,
            );
        }
    }
    Ok(groups)
}

fn group(
    node: &Node,
    role: Role,
    default_types: Option<Vec<String>>,
    cloud: &CloudSection,
) -> Result<Group, Error> {
    node.only_keys(&["size", "instanceTypes", "spot", "diskSize", "image"])?;
    let disk_size = |node: &Node| {
        let number = node
            .text()?
            .trim_end_matches(['G', 'i', 'B', ' '])
            .parse()
            .ok();
        number
            .filter(|size| (20..=16_384).contains(size))
            .ok_or_else(|| node.error("`diskSize` is from 20 to 16384, in GiB"))
    };
    let group = Group {
        size: node.get("size").map(size).transpose()?,
        instance_types: node
            .get("instanceTypes")
            .map(|node| instance_types(node, cloud.provider))
            .transpose()?
            .or(default_types),
        spot: node.get("spot").map_or(Ok(false), Node::boolean)?,
        disk_size: node.get("diskSize").map(disk_size).transpose()?,
        image: node
            .get("image")
            .map(|node| cloud::image(node, cloud))
            .transpose()?,
    };
    match group {
        _ if role != Role::ControlPlane => Ok(group),
        Group { spot: true, .. } => Err(node
            .required("spot")?
            .error("control planes cannot be Spot instances")),
        Group {
            size: Some((min, max)),
            ..
        } if min != max || ![1, 3, 5, 7].contains(&min) => {
            let why = "there are 1, 3, 5 or 7 control planes: an even number survives no more failures than one fewer";
            Err(node.required("size")?.error(why))
        }
        _ => Ok(group),
    }
}

fn size(node: &Node) -> Result<(u32, u32), Error> {
    if node.text().is_ok() {
        return node
            .parse("a number, or {min: 2, max: 10}")
            .map(|size| (size, size));
    }
    node.only_keys(&["min", "max"])?;
    let min = node.required("min")?.parse("a number")?;
    let max = node.required("max")?.parse("a number")?;
    if min <= max {
        Ok((min, max))
    } else {
        Err(node.error("`min` is above `max`"))
    }
}

fn instance_types(node: &Node, provider: Provider) -> Result<Vec<String>, Error> {
    match node.items() {
        [] => Err(node.error("`instanceTypes` is empty")),
        [_, second, ..] if provider != Provider::Aws => {
            Err(second.error(format!("a group on {provider} has one instance type")))
        }
        items => items
            .iter()
            .map(|item| cloud::instance_type(item, provider))
            .collect(),
    }
}

fn ingress(Entry { key, line, node }: &Entry) -> Result<(u16, u16), Error> {
    let port = key
        .parse()
        .ok()
        .filter(|port| *port > 0)
        .ok_or_else(|| Error::new(*line, format!("{key:?} is not a port")))?;
    match node.parse("a node port")? {
        node_port @ 30_000..=32_767 => Ok((port, node_port)),
        other => Err(node.error(format!(
            "{other} is not a node port, which is from 30000 to 32767"
        ))),
    }
}

fn route(Entry { key, line, node }: &Entry) -> Result<(Ipv4Net, String), Error> {
    Ok((
        range(&Node::from(json!(key)).on_line(*line))?,
        cloud::aws_id(node, &["tgw-", "pcx-"])?,
    ))
}

#[cfg(test)]
mod tests {
    use crate::read;

    const FILE: &str = "name: prod
talos: v1.12.6
kubernetes: v1.34.3
aws: {account: 111122223333, region: eu-west-1}
infra:
  zones: [c, eu-west-1a]
  image: ami-0123456789abcdef0
  range: 10.30.0.0/16
  pools: {control: {size: 3}}
";

    #[test]
    fn the_endpoint_the_groups_and_the_nodes_range_follow_from_it() {
        let lines = read(FILE).unwrap().settings();
        for line in [
            "endpoint: https://api.prod.internal:6443",
            "endpointAddresses: 10.30.0.10",
            "endpointAddresses: 10.30.64.10",
            "network.nodes: 10.30.0.0/16",
            "pool control: controlplane, approval replacements, asg postern.prod.control",
            "pool workers: worker, approval auto, asg postern.prod.workers",
            "egress.mode: enforce",
        ] {
            assert!(
                lines.iter().any(|found| found == line),
                "{line}: {lines:#?}"
            );
        }
        assert!(
            read(&format!("{FILE}  egress: nat"))
                .unwrap()
                .settings()
                .contains(&"egress.mode: bypass".into())
        );
    }

    #[test]
    fn a_mistake_in_it_is_refused_with_its_line() {
        for (from, to, message) in [
            (
                "size: 3",
                "size: 2",
                "line 9: there are 1, 3, 5 or 7 control planes",
            ),
            (
                "size: 3",
                "size: {min: 1, max: 3}",
                "line 9: there are 1, 3, 5 or 7",
            ),
            (
                "size: 3",
                "spot: true",
                "line 9: control planes cannot be Spot",
            ),
            (
                "size: 3",
                "instanceTypes: '${file(\"a\")}.large'",
                "is not an instance type",
            ),
            (
                "control:",
                "contorl:",
                "line 9: no pool \"contorl\" gets a group; did you mean `control`?",
            ),
            (
                "eu-west-1a",
                "us-east-1a",
                "line 6: \"us-east-1a\" is not a zone of eu-west-1",
            ),
            ("eu-west-1a", "C", "line 6: zone eu-west-1c is named twice"),
            (
                "10.30.0.0/16",
                "10.30.0.0/24",
                "line 8: 10.30.0.0/24 is not a private range from /16 to /20",
            ),
            (
                "10.30.0.0/16",
                "10.100.0.0/16",
                "line 8: nodes cannot live in 10.100.0.0/16",
            ),
            (
                "infra:",
                "network: {direct: 10.30.5.0/24}\ninfra:",
                "line 9: the range 10.30.0.0/16 overlaps 10.30.5.0/24",
            ),
            (
                "infra:",
                "network: {direct: 0.0.0.0/0}\ninfra:",
                "overlaps 0.0.0.0/0",
            ),
            (
                "infra:",
                "endpoint: https://a.example\ninfra:",
                "line 5: `endpoint` follows from `infra`",
            ),
            (
                "infra:",
                "egress: {mode: bypass}\ninfra:",
                "`egress.mode` is `bypass` if and only if",
            ),
            (
                "infra:",
                "pools: {name: a, role: worker}\ninfra:",
                "exactly one controlplane pool",
            ),
            (
                "  range:",
                "  ingress: {443: 8443}\n  range:",
                "line 8: 8443 is not a node port",
            ),
            (
                "  range:",
                "  routes: {10.50.0.0/24: tgw-01234567}\n  range:",
                "must be in `network.direct` too",
            ),
            (
                "ami-0123456789abcdef0",
                "talos",
                "line 7: \"talos\" is not an id like ami-",
            ),
        ] {
            let error = read(&FILE.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(message), "{to}: {error}");
        }
    }
}
