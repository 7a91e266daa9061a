//! The `pools` section.

use std::collections::BTreeMap;

use postern_cloud::{Facts, Provider};
use postern_policy::HostName;
use postern_talos::marks::{TAINT_EFFECTS, taint_parts};
use postern_talos::yaml::{Entry, Error, Node, nearest};

use super::{cloud, list, name, named, word};
use crate::{Approval, Pool, Role};

const TALOS_KEYS: [&str; 7] = [
    "labels",
    "taints",
    "installDisk",
    "patches",
    "nodes",
    "interface",
    "vip",
];

pub fn read(section: &Node, cloud: Option<Provider>) -> Result<Vec<Pool>, Error> {
    let mut pools: Vec<Pool> = Vec::new();
    for node in section.items() {
        let pool = pool(node, cloud)?;
        if pools.iter().any(|other| other.name == pool.name) {
            return Err(node.error(format!("there is already a pool named {}", pool.name)));
        }
        if let Some((group, (provider, at))) = pool.group.as_ref().zip(group_of(node))
            && let Some(other) = pools.iter().find(|other| {
                other
                    .group
                    .iter()
                    .any(|it| provider.is_same_group(it, group))
            })
        {
            return Err(at.error(format!(
                "the group {group:?} already belongs to pool {}",
                other.name
            )));
        }
        pools.push(pool);
    }
    if pools.is_empty() {
        Err(section.error("a cluster needs at least one pool"))
    } else {
        Ok(pools)
    }
}

/// The group that a pool names, and the cloud whose key it uses for that.
pub fn group_of(pool: &Node) -> Option<(Provider, &Node)> {
    Provider::ALL
        .into_iter()
        .find_map(|provider| Some((provider, pool.get(provider.facts().group_key)?)))
}

fn pool(node: &Node, cloud: Option<Provider>) -> Result<Pool, Error> {
    node.only_keys(
        &[
            &["name", "role", "asg", "mig", "vmss", "approval"][..],
            &TALOS_KEYS,
        ]
        .concat(),
    )?;
    let role = node.required("role")?.choice(&Role::NAMES)?;
    let first_of = |keys: &[&'static str]| {
        keys.iter()
            .find_map(|key| Some((*key, list(node, key).first()?)))
    };
    if let Some((key, at)) = first_of(&TALOS_KEYS).filter(|_| role == Role::Host) {
        return Err(at.error(format!(
            "a host pool gets no Talos config, so it takes no `{key}`"
        )));
    }
    if let Some((key, at)) = first_of(&["nodes", "vip"]).filter(|_| group_of(node).is_some()) {
        return Err(at.error(format!(
            "`{key}` is for machines of your own, and this pool has a scaling group"
        )));
    }
    if let Some(at) = node.get("vip").filter(|_| role != Role::ControlPlane) {
        return Err(at.error("only control planes can share a `vip`"));
    }
    let interface = interface(node)?;
    if let Some(at) = node.get("vip").filter(|_| interface.is_none()) {
        return Err(at.error("a `vip` needs the pool's `interface`, like eth0"));
    }
    let nodes = list(node, "nodes")
        .iter()
        .map(|node| named::read(node, interface.is_some()));
    Ok(Pool {
        name: name(node.required("name")?)?,
        role,
        group: group(node, cloud)?,
        approval: node
            .get("approval")
            .map_or(Ok(Approval::Manual), |node| node.choice(&Approval::NAMES))?,
        labels: labels(node)?,
        taints: map_of(node, "taints", taint)?,
        install_disk: install_disk(node)?,
        patches: Vec::new(),
        vip: node
            .get("vip")
            .map(|node| node.parse("an IPv4 address"))
            .transpose()?,
        nodes: nodes.collect::<Result<_, _>>()?,
        interface,
    })
}

pub fn labels(owner: &Node) -> Result<BTreeMap<String, String>, Error> {
    map_of(owner, "labels", label)
}

fn map_of(
    owner: &Node,
    key: &str,
    read: fn(&Entry) -> Result<(String, String), Error>,
) -> Result<BTreeMap<String, String>, Error> {
    let entries = owner.get(key).map(Node::entries).transpose()?;
    entries.unwrap_or_default().iter().map(read).collect()
}

/// A taint's key and value are spelt like a label's.
fn taint(entry: &Entry) -> Result<(String, String), Error> {
    let text = entry.node.text()?;
    let (value, effect) = taint_parts(text);
    if !TAINT_EFFECTS.contains(&effect) {
        return Err(entry.node.error(format!(
            "{text:?} is not a taint like \"true:NoSchedule\"; {}",
            nearest(effect, &TAINT_EFFECTS)
        )));
    }
    let as_label = Entry {
        node: Node::from(serde_json::json!(value)).on_line(entry.line),
        ..entry.clone()
    };
    label(&as_label).map(|(key, _)| (key, text.into()))
}

pub fn install_disk(owner: &Node) -> Result<Option<String>, Error> {
    owner
        .get("installDisk")
        .map(|node| word(node, "a disk like /dev/vda"))
        .transpose()
}

/// Reads `interface`. The name also goes into a kernel argument, where a colon would end it.
pub fn interface(owner: &Node) -> Result<Option<String>, Error> {
    let Some(node) = owner.get("interface") else {
        return Ok(None);
    };
    let name = node.text()?;
    match (1..=15).contains(&name.len())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    {
        true => Ok(Some(name.into())),
        false => Err(node.error(format!("{name:?} is not the name of a link, like eth0"))),
    }
}

fn group(pool: &Node, cloud: Option<Provider>) -> Result<Option<String>, Error> {
    for other in Provider::ALL
        .into_iter()
        .filter(|provider| Some(*provider) != cloud)
    {
        let Facts {
            key,
            group_key,
            account_noun,
            ..
        } = other.facts();
        if let Some(at) = pool.get(group_key) {
            return Err(at.error(match cloud {
                None => format!("a pool with `{group_key}` needs the `{key}` section, with `{account_noun}` and `region`"),
                Some(own) => format!("a pool on {own} names its group with `{}`", own.facts().group_key),
            }));
        }
    }
    group_of(pool)
        .map(|(provider, at)| cloud::group(at, provider))
        .transpose()
}

/// Kubernetes' rules for labels, which Talos would otherwise apply only at boot.
fn label(Entry { key, line, node }: &Entry) -> Result<(String, String), Error> {
    let is_word = |text: &str| {
        text.len() <= 63
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && text.trim_matches(['-', '_', '.']) == text
    };
    let is_domain = |text: &str| {
        !text.contains('_')
            && text
                .parse::<HostName>()
                .is_ok_and(|name| name.as_str() == text)
    };
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key.as_str()), |(prefix, name)| (Some(prefix), name));
    if name.is_empty() || !is_word(name) || !prefix.is_none_or(is_domain) {
        return Err(Error::new(
            *line,
            format!("{key:?} is not a Kubernetes label key, like tier or example.com/tier"),
        ));
    }
    match if node.is_null() { "" } else { node.text()? } {
        value if is_word(value) => Ok((key.clone(), value.into())),
        value => Err(node.error(format!(
            "{value:?} is not a label value: up to 63 letters, digits and inner `-_.`"
        ))),
    }
}
