//! What a new file no longer puts into Kubernetes. Neither Talos nor the hub ever deletes an object.

use postern_talos::additions::find;
use std::collections::BTreeSet;

use postern_talos::Secrets;
use postern_talos::config::Shape;
use postern_talos::yaml::{self, Node};

use crate::{Cluster, Role};

impl Cluster {
    /// The objects and add-ons of `old` that this file does not have.
    pub fn left_behind_by(&self, old: &Self, shape: Option<Shape>) -> Vec<String> {
        old.kubernetes_objects(shape)
            .difference(&self.kubernetes_objects(shape))
            .cloned()
            .collect()
    }

    fn kubernetes_objects(&self, shape: Option<Shape>) -> BTreeSet<String> {
        let control_planes = self
            .machines()
            .filter(|(pool, _)| pool.role == Role::ControlPlane);
        let configs = control_planes.filter_map(|(pool, node)| {
            self.example_documents(pool, node, &Secrets::stand_in(), shape)
                .ok()
        });
        configs.flat_map(|config| objects_in(&config)).collect()
    }
}

/// What a control plane with this config creates.
fn objects_in(config: &[Node]) -> Vec<String> {
    let Some(section) = find(config, None).and_then(|main| main.get("cluster")) else {
        return Vec::new();
    };
    let mut objects = Vec::new();
    for manifest in section.get("inlineManifests").map_or(&[][..], Node::items) {
        let documents = yaml::parse_manifest(manifest.text_at("contents").unwrap_or_default())
            .unwrap_or_default();
        objects.extend(documents.iter().map(title));
    }
    let is_off = |path: &str, kind: &str| {
        let enabled = find(config, Some(kind)).and_then(|document| document.get("enabled"));
        section
            .at(path)
            .is_some_and(|switch| switch.boolean() == Ok(true))
            || enabled.is_some_and(|switch| switch.boolean() == Ok(false))
    };
    let add_ons = [
        (
            "flannel",
            section
                .text_at("network.cni.name")
                .is_none_or(|name| name == "flannel"),
        ),
        ("kube-proxy", !is_off("proxy.disabled", "KubeProxyConfig")),
        ("CoreDNS", !is_off("coreDNS.disabled", "KubeCoreDNSConfig")),
    ];
    objects.extend(
        add_ons
            .into_iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(name, _)| format!("Talos's {name}")),
    );
    objects
}

/// An object's kind and name, like `Secret kube-system/token`.
pub(crate) fn title(object: &Node) -> String {
    let name = ["metadata.namespace", "metadata.name"]
        .into_iter()
        .filter_map(|key| object.text_at(key));
    format!(
        "{} {}",
        object.text_at("kind").unwrap_or_default(),
        name.collect::<Vec<_>>().join("/")
    )
}

#[cfg(test)]
#[test]
fn an_object_that_moves_to_another_manifest_is_not_left_behind_and_an_add_on_that_is_turned_off_is()
{
    let cluster = |manifests: &str, patch: &str| {
        let file = format!(
            "{{name: c, talos: v1.12.6, kubernetes: v1.34.3, endpoint: 'https://10.0.0.1', manifests: [{manifests}],
               network: {{nodes: [10.0.0.0/16]}}, patches: [{patch}], pools: [{{name: p, role: controlplane}}]}}"
        );
        let mut load = |name: &str| {
            let text = format!(
                "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {}, namespace: n}}}}",
                &name[..1]
            );
            Ok(vec![crate::Included {
                name: name.into(),
                text,
            }])
        };
        crate::read_with(&file, &mut load).unwrap()
    };
    let old = cluster("a1.yaml, b1.yaml", "");
    let new = cluster("a2.yaml", "{cluster: {proxy: {disabled: true}}}");
    assert_eq!(
        new.left_behind_by(&old, None),
        ["ConfigMap n/b", "Talos's kube-proxy"]
    );
}
