//! Checks what a cluster file cannot know by itself: whether it fits this hub, and the nodes that there are.
//!
//! Nothing here does I/O.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};
use postern_cloud::Provider;
use postern_cluster::{CloudSection, Cluster, Role, Talos, overlap};
use postern_model::{AppliedConfig, ClusterRecord, NodeRecord, NodeState};
use postern_planner::oldest_api_server;
use postern_policy::{Mode, Rule, Scope, scope};

use crate::base::error::{Error, Result};

/// No error names another cluster, since the caller and the audit trail's readers may not know of it.
pub fn check_on_hub(
    spec: &Cluster,
    tunnel: Ipv4Net,
    clusters: &[Arc<ClusterRecord>],
) -> Result<()> {
    let mut direct = spec
        .pools
        .iter()
        .flat_map(|pool| spec.direct_ranges(pool.role));
    if let Some(range) = direct.find(|range| overlap(*range, tunnel)) {
        return Err(Error::Conflict(format!(
            "{range} stays off the tunnel, and overlaps the tunnel's own range {tunnel}"
        )));
    }
    for other in clusters.iter().map(|other| &other.spec) {
        let is_theirs = |group: &&String| {
            other
                .pools
                .iter()
                .flat_map(|pool| &pool.group)
                .any(|theirs| spec.provider().is_same_group(theirs, group))
        };
        let shared = spec
            .pools
            .iter()
            .filter_map(|pool| pool.group.as_ref())
            .find(is_theirs);
        if let Some(group) =
            shared.filter(|_| other.name != spec.name && place(other) == place(spec))
        {
            return Err(Error::Conflict(format!(
                "the group {group:?} already belongs to another cluster"
            )));
        }
        // The edge can have only one route to an address.
        let own = spec
            .infra
            .as_ref()
            .map(|infra| infra.range)
            .filter(|_| other.name != spec.name);
        if let Some(own) = own.filter(|own| other.network.nodes.iter().any(|it| overlap(*own, *it)))
        {
            return Err(Error::Conflict(format!(
                "`infra.range` {own} overlaps the nodes' range of another cluster"
            )));
        }
    }
    Ok(())
}

/// Gateways let no cluster reach any cluster's `network.nodes`. So a range there can close what another cluster needs.
pub fn check_harms_no_other(
    old: Option<&Cluster>,
    new: &Cluster,
    clusters: &[Arc<ClusterRecord>],
) -> Result<()> {
    let is_new = |range: &&Ipv4Net| {
        old.is_none_or(|old| !old.network.nodes.iter().any(|it| it.contains(*range)))
    };
    let others = clusters.iter().filter(|other| other.spec.name != new.name);
    let reached: Vec<Ipv4Net> = others
        .flat_map(|other| &other.spec.egress.allow)
        .filter_map(Rule::range)
        .collect();
    let may_be_needed = |range: &&Ipv4Net| {
        !matches!(scope(**range), Scope::Private(_))
            || reached
                .iter()
                .any(|it| overlap(*it, **range) && scope(*it) != Scope::Public)
    };
    match new.network.nodes.iter().filter(is_new).find(may_be_needed) {
        Some(range) => Err(Error::Denied(format!(
            "{range} in `network.nodes` would be closed to every other cluster, so adding it takes a role for all clusters"
        ))),
        None => Ok(()),
    }
}

/// `made` is the last file, if the hub has made infrastructure for it.
pub fn check_on_infra(
    made: Option<&Cluster>,
    new: &Cluster,
    nodes: &[NodeRecord],
) -> Result<(), String> {
    let Some(old) = made else { return Ok(()) };
    let range = |spec: &Cluster| spec.infra.as_ref().map(|infra| infra.range);
    let egress = |spec: &Cluster| spec.infra.as_ref().map(|infra| infra.egress);
    let zones = |spec: &Cluster| spec.infra.as_ref().map(|infra| infra.zones.len());
    let loses_a_zone = old
        .infra
        .iter()
        .zip(&new.infra)
        .any(|(old, new)| old.zones.iter().any(|zone| !new.zones.contains(zone)));
    let what = match range(new) {
        None => "`infra` must stay while there is infrastructure",
        _ if place(old) != place(new) => {
            "the account and the region cannot change while there is infrastructure"
        }
        // Their configs would change at once, to a network that they are not in.
        _ if range(old) != range(new) && !nodes.is_empty() => {
            "`infra.range` cannot change while there are nodes"
        }
        // AWS deletes no subnet and no internet gateway that an instance uses, and the apply would stop half way.
        _ if loses_a_zone && !nodes.is_empty() => {
            "a zone cannot be taken away while there are nodes"
        }
        // A managed instance group's zones are fixed, so the provider would replace each group.
        _ if new.provider() == Provider::Gcp && zones(old) != zones(new) && !nodes.is_empty() => {
            "on GCP, `infra.zones` cannot change while there are nodes"
        }
        _ if egress(old) != egress(new) && !nodes.is_empty() => {
            "`infra.egress` cannot change while there are nodes"
        }
        _ => return Ok(()),
    };
    Err(format!(
        "{what}; `postern infra destroy {}` first",
        old.name
    ))
}

/// Returns warnings, or why the file is refused.
pub fn check_on_nodes(
    old: Option<&Cluster>,
    new: &Cluster,
    nodes: &[NodeRecord],
) -> Result<Vec<String>, String> {
    let Some(old) = old else {
        return Ok(Vec::new());
    };
    for NodeRecord {
        name, pool, role, ..
    } in nodes
    {
        let Some(kept) = new.pool(pool).filter(|kept| kept.role == *role) else {
            return Err(format!(
                "pool {pool} must stay, with role {role}, while it has nodes such as {name}; `postern nodes remove` them first"
            ));
        };
        let was_named = old.pool(pool).is_some_and(|old| old.node(name).is_some());
        if was_named && kept.node(name).is_none() {
            return Err(format!(
                "node {name} must stay in pool {pool} while it has a record; `postern nodes forget {name}` first"
            ));
        }
        if !was_named && new.named_node(name).is_some() {
            return Err(format!("the name {name} is taken by a node of pool {pool}"));
        }
    }
    if let Some(instance) = nodes
        .iter()
        .flat_map(|node| &node.instance)
        .find(|it| it.provider != new.provider())
    {
        return Err(format!(
            "the `{}` section must stay while the cluster has instances there",
            instance.provider.facts().key
        ));
    }
    check_network(old, new, nodes)?;
    let configured = || {
        nodes
            .iter()
            .filter(|node| node.state == NodeState::Configured)
    };
    if (old.egress.mode == Mode::Bypass) != (new.egress.mode == Mode::Bypass)
        && configured().next().is_some()
    {
        let why = "their configs name a resolver";
        return Err(format!(
            "`egress.mode` cannot change to or from `bypass` while there are configured nodes: {why}"
        ));
    }
    let Some((was, talos)) = old.talos.as_ref().zip(new.talos.as_ref()) else {
        return Ok(Vec::new());
    };

    if let Some(oldest) =
        oldest_api_server(nodes).filter(|oldest| talos.kubernetes.minor < oldest.minor)
    {
        return Err(format!(
            "every control plane has Kubernetes {oldest}, and there is no way back to {}",
            talos.kubernetes
        ));
    }
    for node in nodes.iter().filter(|node| node.state.is_admitted()) {
        node.progress
            .configs()
            .try_for_each(|has| check_kubernetes(node, has, talos))?;
        if let Some(has) = node
            .progress
            .config
            .as_ref()
            .filter(|_| node.instance.is_none())
        {
            check_upgrade(node, has, talos)?;
        }
    }

    let mut warnings = Vec::new();
    if let count @ 1.. = configured()
        .filter(|node| node.instance.is_some() && was.version != talos.version)
        .count()
    {
        warnings.push(format!(
            "{count} instances keep their Talos until they are replaced by ones with a new image"
        ));
    }
    if configured().next().is_some() && was.endpoint_url() != talos.endpoint_url() {
        warnings.push(
            "service account tokens name the endpoint, so pods need a restart once it has changed"
                .into(),
        );
    }
    if configured().next().is_some() && old.workload_identity && !new.workload_identity {
        warnings.push("service account tokens name the issuer of `workloadIdentity`, so pods need a restart once that is off".into());
    }
    if configured().next().is_some() && was.subnets != talos.subnets {
        warnings.push(
            "the ranges of pods or services change, and Kubernetes does not move those that exist"
                .into(),
        );
    }
    Ok(warnings)
}

/// A Talos node that is outside `network.nodes` has no address for its kubelet or its etcd, and no route to the others.
fn check_network(old: &Cluster, new: &Cluster, nodes: &[NodeRecord]) -> Result<(), String> {
    let running = running_talos(nodes);
    let mut cut_off = running
        .filter(|node| address_in(new, node).is_none())
        .filter_map(|node| Some((node, address_in(old, node)?)));
    let Some((NodeRecord { name, .. }, address)) = cut_off.next() else {
        return Ok(());
    };
    let others = Some(cut_off.count())
        .filter(|more| *more > 0)
        .map(|more| format!(" and {more} more"))
        .unwrap_or_default();
    Err(format!(
        "`network.nodes` would no longer hold node {name} at {address}{others}, and that would cut them off; \
         keep their range until they have moved or left"
    ))
}

/// The hub cannot see the DHCP address of a node behind NAT. Returns the words that follow "this would".
pub fn unseen_cut_off(old: &Cluster, new: &Cluster, nodes: &[NodeRecord]) -> Option<String> {
    let lost = old
        .network
        .nodes
        .iter()
        .find(|range| !new.network.nodes.iter().any(|kept| kept.contains(*range)))?;
    let NodeRecord { name, .. } =
        running_talos(nodes).find(|node| address_in(old, node).is_none())?;
    Some(format!(
        "cut off any node in the part of {lost} that goes, and the hub does not know where {name} is"
    ))
}

fn running_talos(nodes: &[NodeRecord]) -> impl Iterator<Item = &NodeRecord> {
    nodes
        .iter()
        .filter(|node| node.role != Role::Host && node.state.is_admitted())
}

/// The node's address, if that is within `network.nodes`.
fn address_in(spec: &Cluster, node: &NodeRecord) -> Option<IpAddr> {
    let address = node.addresses(spec).next();
    address.filter(|address| {
        spec.network
            .nodes
            .iter()
            .any(|range| IpNet::from(*range).contains(address))
    })
}

fn place(spec: &Cluster) -> Option<impl PartialEq> {
    spec.cloud.as_ref().map(CloudSection::place)
}

fn check_kubernetes(node: &NodeRecord, has: &AppliedConfig, talos: &Talos) -> Result<(), String> {
    let next = has.kubelet.minor + 1;
    if talos.kubernetes.minor > next {
        return Err(format!(
            "Kubernetes goes one minor version at a time, and node {} has {}; let a v1.{next} roll out first",
            node.name, has.kubelet,
        ));
    }
    Ok(())
}

fn check_upgrade(node: &NodeRecord, has: &AppliedConfig, talos: &Talos) -> Result<(), String> {
    let name = &node.name;
    let from = &has.talos;
    let to = &talos.version;
    if from == to {
        Ok(())
    } else if !talos.has_own_installer() {
        Err(format!(
            "node {name} has Talos {from}, and {to} needs an `installImage` of your own; a stock one would remove the agent"
        ))
    } else if talos.install_image == has.installer {
        Err(format!(
            "node {name} has Talos {from} from this very `installImage`; name one that has {to}"
        ))
    } else if from.minor.abs_diff(to.minor) > 1 {
        Err(format!(
            "Talos goes one minor version at a time, and node {name} has {from}"
        ))
    } else {
        let outcome = has.kubelet.check_kubernetes_on(to);
        outcome.map_err(|cause| {
            format!(
                "{cause}, and node {name} has {}; change `kubernetes` first",
                has.kubelet
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use postern_model::Timestamp;
    use postern_planner::Goal;

    use super::*;

    const FILE: &str = "{name: c, talos: v1.12.6, kubernetes: v1.30.1, installImage: 'r.example/i:1', endpoint: 'https://10.0.0.1',
                         network: {nodes: [10.0.0.0/16]}, pools: [{name: p, role: controlplane, nodes: [{name: one}]}]}";

    fn refusal(changes: &[(&str, &str)]) -> Option<String> {
        let old = ClusterRecord::new(
            postern_cluster::read(FILE).unwrap(),
            String::new(),
            Timestamp(0),
        );
        let node = NodeRecord::new(&old.name, &old.spec.pools[0], Timestamp(0));
        let mut node = NodeRecord {
            name: "one".into(),
            address: Some([10, 0, 5, 5].into()),
            state: NodeState::Configured,
            ..node
        };
        node.progress.config = Some(Goal::new(&old, []).unwrap().config_for(&node));
        let new = changes
            .iter()
            .fold(FILE.to_owned(), |file, (from, to)| file.replace(from, to));
        check_on_nodes(
            Some(&old.spec),
            &postern_cluster::read(&new).unwrap(),
            &[node],
        )
        .err()
    }

    #[test]
    fn while_there_are_nodes_no_cloud_loses_a_zone_and_gcp_gains_none() {
        let aws = include_str!("../../../../../examples/aws-infra.yaml")
            .replace("[a, b, c]", "[b, c, d]");
        let gcp = include_str!("../../../../../examples/gcp-infra.yaml");
        for (file, zones, expected) in [
            (&*aws, "[a, b, c, d]", ""),
            (&*aws, "[b, c]", "a zone cannot be taken away"),
            (gcp, "[a, b, c, d]", "`infra.zones` cannot change"),
            (gcp, "[d, c, b]", ""),
        ] {
            let [old, new] = ["[b, c, d]", zones]
                .map(|zones| postern_cluster::read(&file.replace("[b, c, d]", zones)).unwrap());
            let node = NodeRecord::new(&"prod".into(), &old.pools[0], Timestamp(0));
            let refusal = check_on_infra(Some(&old), &new, &[node])
                .err()
                .unwrap_or_default();
            assert!(
                refusal.contains(expected) && refusal.is_empty() == expected.is_empty(),
                "{zones}: {refusal}"
            );
            assert_eq!(check_on_infra(Some(&old), &new, &[]), Ok(()));
        }
    }

    #[test]
    fn a_narrower_network_asks_first_only_if_a_node_is_behind_nat() {
        let spec = |range| postern_cluster::read(&FILE.replace("10.0.0.0/16", range)).unwrap();
        let old = spec("10.0.0.0/16");
        let asks = |range, address: [u8; 4]| {
            let node = NodeRecord::new(&"c".into(), &old.pools[0], Timestamp(0));
            let node = NodeRecord {
                address: Some(address.into()),
                state: NodeState::Configured,
                ..node
            };
            unseen_cut_off(&old, &spec(range), &[node]).is_some()
        };
        assert!(asks("10.0.0.0/20", [192, 0, 2, 1]));
        assert!(!asks("10.0.0.0/15", [192, 0, 2, 1]));
        assert!(!asks("10.0.0.0/20", [10, 0, 5, 5]));
    }

    #[test]
    fn versions_move_one_step_at_a_time_and_talos_only_by_an_image_that_has_the_agent() {
        let (patch, image, kubernetes) = (
            ("v1.12.6", "v1.12.7"),
            ("i:1", "i:2"),
            ("v1.30.1", "v1.31.0"),
        );
        for allowed in [
            &[patch, image][..],
            &[kubernetes],
            &[("v1.30.1", "v1.30.0")],
            &[image],
            &[("0.0/16", "0.0/20")],
        ] {
            assert_eq!(refusal(allowed), None);
        }
        for (changes, why) in [
            (&[patch][..], "from this very `installImage`"),
            (
                &[patch, ("installImage: 'r.example/i:1',", "")],
                "a stock one would remove the agent",
            ),
            (
                &[patch, ("r.example", "ghcr.io/siderolabs")],
                "a stock one would remove the agent",
            ),
            (
                &[("v1.12.6", "v1.13.0"), image, kubernetes],
                "change `kubernetes` first",
            ),
            (&[("v1.30.1", "v1.32.0")], "let a v1.31 roll out first"),
            (
                &[("v1.12.6", "v1.11.0"), image, ("v1.30.1", "v1.29.0")],
                "no way back",
            ),
            (
                &[("0.0/16", "0.0/24")],
                "would no longer hold node one at 10.0.5.5, and",
            ),
            (
                &[("name: one", "name: two")],
                "`postern nodes forget one` first",
            ),
        ] {
            let refusal = refusal(changes).unwrap_or_default();
            assert!(refusal.contains(why), "{changes:?}: {refusal}");
        }
    }
}
