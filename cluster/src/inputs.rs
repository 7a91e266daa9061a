//! A short hash of all that the file puts into a node's config, so that the hub can tell which nodes are behind.
//!
//! The hash is taken from the file and not from the rendered config. A release of Postern that renders a little
//! differently must not set off a rollout that nobody asked for, so what goes into it changes only for a setting that
//! every node must get.

use std::collections::HashMap;

use postern_os::hash::fingerprint;
use serde_json::{Value, json};

use crate::{CloudSection, Cluster, Included, Role, SecretValues};

/// The hashes, by pool and by the node's name if the file has it. The Kubernetes version is left out: it moves in its
/// own steps.
pub struct Inputs(HashMap<(String, Option<String>), String>);

impl Inputs {
    pub fn new(cluster: &Cluster, secrets: &SecretValues) -> Self {
        // `POSTERN_DIRECT` closes a node from its boot, so nodes that 0.2.0 configured must get it too.
        Self::with_added_settings(cluster, secrets, &[json!(cluster.direct_setting())])
    }

    /// Hashes what 0.2.0 hashed, followed by `added`: the settings that every node has had to get since then.
    fn with_added_settings(cluster: &Cluster, secrets: &SecretValues, added: &[Value]) -> Self {
        let Some(talos) = &cluster.talos else {
            return Self(HashMap::new());
        };
        let hash = |value: Value| fingerprint(value.to_string().as_bytes());
        let texts = |patches: &[Included]| {
            json!(patches.iter().map(|patch| &patch.text).collect::<Vec<_>>())
        };
        let original = [
            json!(talos.endpoint_url()),
            json!(talos.endpoint_addresses),
            json!(cluster.network.nodes),
            texts(&talos.patches),
        ];
        let shared = hash(json!([&original[..], added].concat()));
        let manifests = hash(json!(
            talos
                .manifests
                .iter()
                .map(|file| [&file.name, &file.text])
                .collect::<Vec<_>>()
        ));

        let each = cluster.machines().map(|(pool, node)| {
            let mut inputs = json!([
                shared,
                (pool.role == Role::ControlPlane).then_some(&manifests),
                pool.group
                    .is_none()
                    .then_some((&talos.version, &talos.install_image)),
                [
                    json!(pool.labels),
                    json!(pool.install_disk),
                    texts(&pool.patches)
                ],
                pool.link(node).map(|link| json!([
                    link.interface,
                    link.address,
                    link.gateway,
                    link.vip
                ])),
                node.map(|node| [
                    json!(node.labels),
                    json!(node.install_disk),
                    texts(&node.patches)
                ]),
            ]);
            // A file that uses none of these keeps the hash that it had before they were known.
            if !pool.taints.is_empty() {
                inputs = json!([inputs, pool.taints]);
            }
            if pool.group.is_none() && !cluster.pins_time_server(pool) {
                inputs = json!([inputs, "any time server"]);
            }
            let is_control_plane = pool.role == Role::ControlPlane;
            if is_control_plane && cluster.workload_identity {
                inputs = json!([
                    inputs,
                    "workload identity",
                    cluster.cloud.as_ref().map(CloudSection::place)
                ]);
            }
            let versions = secrets.versions_of(|name| cluster.names_secret(pool, node, name));
            let mut inputs = hash(inputs);
            if !versions.is_empty() {
                inputs = format!("{inputs}+{}", hash(json!(versions)));
            }

            (
                (pool.name.clone(), node.map(|node| node.name.clone())),
                inputs,
            )
        });
        Self(each.collect())
    }

    /// The part of a node's hash that stands for its secrets' values, if its config has any.
    pub fn secrets_in(hash: &str) -> Option<&str> {
        hash.split(['+', ' ']).nth(1).filter(|_| hash.contains('+'))
    }

    /// The hash for a node, or an empty string for a machine that gets no config.
    pub fn of(&self, pool: &str, node: &str) -> &str {
        let find = |node: Option<&str>| self.0.get(&(pool.to_owned(), node.map(str::to_owned)));
        find(Some(node))
            .or_else(|| find(None))
            .map_or("", String::as_str)
    }
}

/// If one of these strings changes, upgrading the hub rolls out every user's cluster. Fix the code, not the string.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::read_with;

    const ON_AWS: &str = "
name: prod
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://api.prod.internal:6443
endpointAddresses: [10.20.0.10]
network: {nodes: [10.20.0.0/16]}
aws: {account: '111122223333', region: eu-west-1}
pools:
  - {name: control, role: controlplane, asg: prod-control}
  - {name: workers, role: worker, asg: prod-workers, labels: {tier: general}}
";

    const ON_PREMISES: &str = "
name: site
talos: v1.12.6
kubernetes: v1.34.3
endpoint: https://10.20.8.10:6443
installImage: registry.example.com/installer:v1
network: {nodes: [10.20.8.0/24], direct: [10.50.0.0/24]}
patches: [{machine: {sysctls: {vm.swappiness: '10'}}}]
manifests: [manifests/namespace.yaml]
pools:
  - name: control
    role: controlplane
    installDisk: /dev/vda
    interface: eth0
    vip: 10.20.8.10
    nodes:
      - name: one
        address: 10.20.8.21/24
        gateway: 10.20.8.1
        installDisk: /dev/vdb
        labels: {rack: a}
        patches: [{machine: {env: {A: b}}}]
  - {name: workers, role: worker, patches: [{machine: {install: {wipe: true}}}]}
  - {name: hosts, role: host}
";

    const WITH_INFRA: &str = "
name: prod
talos: v1.12.6
kubernetes: v1.34.3
aws: {account: '111122223333', region: eu-west-1}
infra: {zones: [a, b], image: ami-0123456789abcdef0, range: 10.30.0.0/16, egress: nat}
";

    fn cluster(file: &str) -> Cluster {
        let manifest = "{apiVersion: v1, kind: Namespace, metadata: {name: apps}}";
        let mut load = |path: &str| {
            Ok(vec![Included {
                name: path.into(),
                text: manifest.into(),
            }])
        };
        read_with(file, &mut load).unwrap()
    }

    fn inputs(file: &str) -> Inputs {
        Inputs::new(&cluster(file), &SecretValues::default())
    }

    #[test]
    fn without_the_added_settings_the_hashes_are_those_of_0_2_0() {
        for (file, pool, node, hash) in [
            (ON_AWS, "control", "i-0a", "434e-c2d3-5d8a-e519-7e8a"),
            // The worker in tests/fixtures/0.2.0.tar.gz has this hash.
            (ON_AWS, "workers", "i-0b", "426e-dd00-7d60-36f9-f4e2"),
            (
                ON_PREMISES,
                "control",
                "unnamed",
                "038a-f7e4-05b5-fe64-b8d3",
            ),
            (ON_PREMISES, "control", "one", "bd30-e49a-3a54-eb63-781c"),
            (
                ON_PREMISES,
                "workers",
                "unnamed",
                "2ee7-74ce-fd51-d89f-39d9",
            ),
            (WITH_INFRA, "control", "i-0a", "d2c2-2000-cce0-1a23-974f"),
            (WITH_INFRA, "workers", "i-0b", "b1a4-84bc-517d-b539-86b1"),
        ] {
            assert_eq!(
                Inputs::with_added_settings(&cluster(file), &SecretValues::default(), &[])
                    .of(pool, node),
                hash,
                "{pool} {node}"
            );
        }
    }

    #[test]
    fn auto_scaling_groups_keep_their_hashes() {
        let inputs = inputs(ON_AWS);
        assert_eq!(inputs.of("control", "i-0a"), "5aee-3434-c682-2f85-272c");
        assert_eq!(inputs.of("workers", "i-0b"), "1fe4-9624-bbb5-be9f-6816");
    }

    #[test]
    fn named_nodes_with_patches_and_manifests_keep_their_hashes() {
        let inputs = inputs(ON_PREMISES);
        assert_eq!(inputs.of("control", "unnamed"), "3aad-ce1b-db5d-bd0b-05ef");
        assert_eq!(inputs.of("control", "one"), "0a79-c9f7-7193-3d64-8d70");
        assert_eq!(inputs.of("workers", "unnamed"), "56d8-2cf6-a6a3-cc32-e834");
        assert_eq!(inputs.of("hosts", "unnamed"), "");
    }

    #[test]
    fn pools_that_follow_from_infra_and_bypass_the_gateway_keep_their_hashes() {
        let inputs = inputs(WITH_INFRA);
        assert_eq!(inputs.of("control", "i-0a"), "fdb8-3b06-5601-a943-9ef2");
        assert_eq!(inputs.of("workers", "i-0b"), "b536-5f6e-8a01-2deb-6964");
    }
}
