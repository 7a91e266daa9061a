//! What a patch may not do: misspell a section, or change what makes the machine this cluster's and this hub's.

use super::merge::canonical;
use super::{MAIN, id};
use crate::config::SERVICE;
use crate::yaml::{Error, Node};

const TOP: &str = "version debug persist machine cluster";
const MACHINE: &str = "type token ca acceptedCAs certSANs controlPlane kubelet pods network disks install files env \
    time sysctls sysfs registries systemDiskEncryption features udev logging kernel seccompProfiles \
    baseRuntimeSpecOverrides nodeLabels nodeAnnotations nodeTaints";
const CLUSTER: &str = "id secret controlPlane clusterName network token aescbcEncryptionSecret \
    secretboxEncryptionSecret ca acceptedCAs aggregatorCA serviceAccount apiServer controllerManager proxy scheduler \
    discovery etcd coreDNS externalCloudProvider extraManifests extraManifestHeaders inlineManifests adminKubeconfig \
    allowSchedulingOnMasters allowSchedulingOnControlPlanes";

const FIXED: &str = "version machine.type machine.token machine.ca machine.acceptedCAs cluster.id cluster.secret \
    cluster.clusterName cluster.controlPlane.endpoint cluster.token cluster.ca cluster.acceptedCAs \
    cluster.aggregatorCA cluster.serviceAccount cluster.aescbcEncryptionSecret cluster.secretboxEncryptionSecret \
    cluster.etcd.ca";
const RBAC: &str = "machine.features.rbac";
const AGENT: &str = "the agent's ExtensionServiceConfig";

/// Checks the keys of a `v1alpha1` document, and those of its two sections.
pub fn check_keys(document: &Node) -> Result<(), Error> {
    for (section, known) in [
        (Some(document), TOP),
        (document.get("machine"), MACHINE),
        (document.get("cluster"), CLUSTER),
    ] {
        let known: Vec<&str> = known.split_whitespace().chain(["$patch"]).collect();
        if let Some(section) = section {
            section.only_keys(&known)?;
        }
    }
    Ok(())
}

/// Talos would refuse an unknown CNI too, but cannot say where it was written.
pub fn check_values(had_roles: bool, config: &[Node], patch: &[Node]) -> Result<(), Error> {
    if had_roles && !has_roles(config) {
        let line = find(patch, RBAC)
            .or(patch.first())
            .map_or(1, |node| node.line);
        return Err(Error::new(
            line,
            format!("without {RBAC} every user would be an admin of Talos"),
        ));
    }
    let cni = find(patch, "cluster.network.cni.name")
        .filter(|name| name.text().is_ok_and(|text| !text.is_empty()));
    cni.map_or(Ok(()), |name| {
        name.choice(&[("flannel", ()), ("custom", ()), ("none", ())])
    })
}

/// Whether the config turns on RBAC. After 1.11 Talos has roles whatever a config says, and no base config says
/// anything.
pub fn has_roles(config: &[Node]) -> bool {
    find(config, RBAC).is_some_and(|rbac| rbac.boolean() == Ok(true))
}

/// Each part that may not change, by its name, with its value.
pub fn fixed_parts(config: &[Node]) -> Vec<(&'static str, Option<String>)> {
    let is_set = |node: &&Node| node.text() != Ok("");
    let names = FIXED.split_whitespace().chain([AGENT]);
    names
        .map(|name| (name, find(config, name).filter(is_set).map(canonical)))
        .collect()
}

pub fn check_unchanged(
    before: &[(&str, Option<String>)],
    config: &[Node],
    patch: &[Node],
) -> Result<(), Error> {
    let after = fixed_parts(config);
    let Some(((name, _), _)) = before
        .iter()
        .zip(&after)
        .find(|(before, after)| before.1 != after.1)
    else {
        return Ok(());
    };
    let line = find(patch, name)
        .or(patch.first())
        .map_or(1, |node| node.line);
    Err(Error::new(
        line,
        format!("a patch may not change {name}, which comes from the cluster file and the hub"),
    ))
}

fn find<'a>(documents: &'a [Node], name: &str) -> Option<&'a Node> {
    if name == AGENT {
        return documents
            .iter()
            .find(|document| id(document)[1..] == [Some("ExtensionServiceConfig"), Some(SERVICE)]);
    }
    let mut mains = documents.iter().filter(|document| id(document) == MAIN);
    mains.find_map(|main| main.at(name))
}
