//! A control plane's manifests. As Talos does, it creates their objects and never updates one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use postern_talos::yaml::{self, Node, Value};
use serde_json::json;

use super::https::Server;
use super::system::System;
use super::{Config, kubernetes};

/// The objects of each, by Talos's id for it. One that is no YAML is left out.
pub fn of(config: &Config) -> BTreeMap<String, Vec<Node>> {
    let inline = |manifest: &Node| {
        let Value::Scalar { text, .. } = &manifest.get("contents")?.value else {
            return None;
        };
        let objects = yaml::parse(text)
            .ok()?
            .into_iter()
            .filter(|document| document.get("kind").is_some());
        Some((
            format!("99-{}", manifest.text_at("name")?),
            objects.collect(),
        ))
    };
    if !config.is_control_plane() {
        return BTreeMap::new();
    }
    let mut all: BTreeMap<_, _> = config
        .items_at("cluster.inlineManifests")
        .iter()
        .filter_map(inline)
        .collect();
    if config
        .at("cluster.proxy.disabled")
        .is_none_or(|disabled| disabled.boolean() != Ok(true))
    {
        all.insert(
            "10-kube-proxy".into(),
            vec![kube_proxy(config.text_at("cluster.proxy.image"))],
        );
    }
    all
}

/// Creates the manifests' objects, at each boot and for each new config.
pub fn create(system: &Arc<System>) {
    let (mut seen, mut pending) = (Arc::default(), Vec::new());
    while system.tick() {
        if system.state().api_server.is_none() {
            continue;
        }
        let config = system.config();
        if !Arc::ptr_eq(&config, &seen) {
            pending = of(&config).into_values().flatten().collect();
            pending.sort_by_key(|object| {
                !matches!(
                    object.text_at("kind"),
                    Some("Namespace" | "CustomResourceDefinition")
                )
            });
            seen = config;
        }
        if !pending.is_empty() {
            let api = kubernetes::on_loopback(system);
            pending.retain(|object| create_one(&api, object).is_none());
            system.pause(Duration::from_secs(if pending.is_empty() { 0 } else { 2 }));
        }
    }
}

fn create_one(api: &Server<'_>, object: &Node) -> Option<()> {
    let (version, kind) = (object.text_at("apiVersion")?, object.text_at("kind")?);
    let mut path = format!(
        "/{}/{version}",
        if version == "v1" { "api" } else { "apis" }
    );
    let group = api.get(&path).ok()?;
    let is_it = |resource: &&serde_json::Value| {
        resource["kind"] == kind
            && resource["name"]
                .as_str()
                .is_some_and(|name| !name.contains('/'))
    };
    let resource = group["resources"].as_array()?.iter().find(is_it)?;
    if resource["namespaced"] == true {
        path += &format!(
            "/namespaces/{}",
            object.text_at("metadata.namespace").unwrap_or("default")
        );
    }
    path += &format!("/{}", resource["name"].as_str()?);
    if api
        .get(&format!("{path}/{}", object.text_at("metadata.name")?))
        .is_ok()
    {
        return Some(());
    }
    let body = yaml::emit(std::slice::from_ref(object));
    api.call(
        "POST",
        &format!("{path}?fieldManager=talos"),
        "application/yaml",
        &body,
    )
    .ok()
    .map(drop)
}

fn kube_proxy(image: &str) -> Node {
    let labels = json!({"k8s-app": "kube-proxy", "tier": "node"});
    Node::from(json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "kube-proxy", "namespace": "kube-system", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "kube-proxy", "image": image}]}},
        },
    }))
}
