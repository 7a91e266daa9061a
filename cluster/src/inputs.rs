//! A short name for all that the file puts into a node's config, so that the hub can tell which nodes are behind.
//!
//! It is taken from the file and not from the rendered config. A release of Postern that renders a little differently
//! must not set off a rollout that nobody asked for, so what goes into it changes only for a setting that
//! every node must get.

use std::collections::HashMap;

use postern_os::hash::fingerprint;
use serde_json::{Value, json};

use crate::{Cluster, Included, Role};

/// By pool, and by the node's name if the file has it. The Kubernetes version is left out: it moves in its own steps.
pub struct Inputs(HashMap<(String, Option<String>), String>);

impl Inputs {
    pub fn new(cluster: &Cluster) -> Self {
        let Some(talos) = &cluster.talos else { return Self(HashMap::new()) };
        let hash = |value: Value| fingerprint(value.to_string().as_bytes());
        let texts = |patches: &[Included]| json!(patches.iter().map(|patch| &patch.text).collect::<Vec<_>>());
        let shared = hash(json!([
            talos.endpoint_url(),
            talos.endpoint_addresses,
            cluster.network.nodes,
            texts(&talos.patches),
            cluster.direct_setting(),
        ]));
        let manifests = hash(json!(talos.manifests.iter().map(|file| [&file.name, &file.text]).collect::<Vec<_>>()));

        let each = cluster.machines().map(|(pool, node)| {
            let inputs = json!([
                shared,
                (pool.role == Role::ControlPlane).then_some(&manifests),
                pool.asg.is_none().then_some((&talos.version, &talos.install_image)),
                [json!(pool.labels), json!(pool.install_disk), texts(&pool.patches)],
                pool.link(node).map(|link| json!([link.interface, link.address, link.gateway, link.vip])),
                node.map(|node| [json!(node.labels), json!(node.install_disk), texts(&node.patches)]),
            ]);
            ((pool.name.clone(), node.map(|node| node.name.clone())), hash(inputs))
        });
        Self(each.collect())
    }

    /// Empty for a machine that gets no config.
    pub fn of(&self, pool: &str, node: &str) -> &str {
        let find = |node: Option<&str>| self.0.get(&(pool.to_owned(), node.map(str::to_owned)));
        find(Some(node)).or_else(|| find(None)).map_or("", String::as_str)
    }
}
