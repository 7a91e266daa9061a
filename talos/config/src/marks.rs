//! The labels and taints that a worker may not put on its own Node, so that the hub must.
//!
//! Talos writes a worker's labels, taints and cordon in one update, as its kubelet. Kubernetes refuses the whole
//! update for one reserved label, or for any change to the taints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::additions::{Patched, find_mut};
use crate::yaml::{Node, Value};

/// The labels in Kubernetes's own domains that a kubelet may set.
const KUBELET_LABELS: [&str; 10] = [
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];
pub const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeMarks {
    pub labels: BTreeMap<String, String>,
    /// Each is `VALUE:EFFECT`, or an effect alone.
    pub taints: BTreeMap<String, String>,
}

impl NodeMarks {
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.taints.is_empty()
    }
}

/// A taint's value, which may be empty, and its effect.
pub fn taint_parts(taint: &str) -> (&str, &str) {
    taint.split_once(':').unwrap_or(("", taint))
}

impl Patched {
    /// Takes the marks out of a worker's config. The kubelet still registers with the taints, so that no pod gets
    /// onto a new node before the hub has seen it.
    pub fn take_marks(&mut self) -> NodeMarks {
        let mut marks = NodeMarks::default();
        for (kind, labels, taints) in [
            (None, "machine.nodeLabels", "machine.nodeTaints"),
            (Some("KubeNodeConfig"), "labels", "taints"),
        ] {
            if let Some(document) = find_mut(&mut self.documents, kind) {
                marks
                    .labels
                    .extend(take_entries(document, labels, is_reserved));
                marks
                    .taints
                    .extend(take_entries(document, taints, |_| true));
            }
        }
        if !marks.taints.is_empty() {
            self.register_with(&marks.taints);
        }
        marks
    }

    fn register_with(&mut self, taints: &BTreeMap<String, String>) -> Option<()> {
        let (kind, path) = match find_mut(&mut self.documents, Some("KubeletConfig")) {
            Some(_) => (Some("KubeletConfig"), "config.registerWithTaints"),
            None => (None, "machine.kubelet.extraConfig.registerWithTaints"),
        };
        let document = find_mut(&mut self.documents, kind)?;
        let mut items: Vec<Node> = document
            .take(path)
            .iter()
            .flat_map(Node::items)
            .cloned()
            .collect();
        items.retain(|item| {
            item.text_at("key")
                .is_none_or(|key| !taints.contains_key(key))
        });
        for (key, taint) in taints {
            let (value, effect) = taint_parts(taint);
            items.push(json!({"key": key, "value": value, "effect": effect}).into());
        }
        let value = Value::List(items);
        document.fill(path, Node { value, line: 0 });
        Some(())
    }
}

fn take_entries(
    document: &mut Node,
    path: &str,
    is_taken: fn(&str) -> bool,
) -> Vec<(String, String)> {
    let map = path
        .split('.')
        .try_fold(document, |node, key| node.get_mut(key));
    let Some(Value::Map(entries)) = map.map(|map| &mut map.value) else {
        return Vec::new();
    };
    let text = |node: &Node| {
        node.text()
            .ok()
            .filter(|_| !node.is_null())
            .unwrap_or_default()
            .to_owned()
    };
    entries
        .extract_if(.., |entry| is_taken(&entry.key))
        .map(|entry| (entry.key, text(&entry.node)))
        .collect()
}

/// Whether the admission plugin `NodeRestriction` keeps a kubelet from setting this label.
fn is_reserved(key: &str) -> bool {
    let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
    let is_under = |domain: &str| format!(".{prefix}").ends_with(&format!(".{domain}"));
    (is_under("kubernetes.io") || is_under("k8s.io"))
        && !is_under("kubelet.kubernetes.io")
        && !is_under("node.kubernetes.io")
        && !KUBELET_LABELS.contains(&key)
}

#[cfg(test)]
#[test]
fn only_what_node_restriction_refuses_is_reserved() {
    for key in [
        "node-role.kubernetes.io/worker",
        "node-restriction.kubernetes.io/a",
        "k8s.io/a",
    ] {
        assert!(is_reserved(key), "{key}");
    }
    for key in [
        "tier",
        "notk8s.io/a",
        "node.kubernetes.io/instance-type",
        "topology.kubernetes.io/zone",
    ] {
        assert!(!is_reserved(key), "{key}");
    }
}
