//! Stands in for the kubelet: its service, its Node, and a control plane's mirror pods.

use postern_talos::yaml::{Entry, Node};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::https::{JSON, Server};
use super::images::{self, Pulls};
use super::system::{HEALTHY, Phase, System};
use super::{Config, kubelet_api, kubernetes};

const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10";

pub fn run(system: &Arc<System>) {
    let mut pulls = Pulls::default();
    while system.tick() {
        if system.is_broken() {
            system.report(
                "kubelet",
                Phase::Failed,
                "Failed to start: the test broke this node",
            );
        } else if pulls.prepare(
            system,
            "kubelet",
            &[
                PAUSE_IMAGE,
                system.config().text_at("machine.kubelet.image"),
            ],
        ) {
            system.report("kubelet", HEALTHY, "Health check successful");
            let flaps = system.status().flaps;
            if flaps && system.pause(Duration::from_millis(700)) {
                let log =
                    json!({"ts": 1.7e12, "msg": "command failed", "err": "no \"cpuset\" cgroup"})
                        .to_string();
                let event = format!(
                    "Error running Containerd(kubelet), going to restart forever: task \"kubelet\" failed: exit code 1 (last log {log:?})"
                );
                system.report("kubelet", Phase::Waiting, event);
            }
        }
    }
}

/// Registers the node. It writes only what has changed and sends no heartbeat, since no controller would miss one.
pub fn register(system: &Arc<System>) {
    kubelet_api::serve(system);
    let (mut written, mut has_cilium) = (Vec::new(), false);
    let mut marked_by = Arc::default();
    while system.pause(Duration::from_millis(500)) {
        let (config, api_server) = (system.config(), system.state().api_server.clone());
        let runs = system.phase("kubelet") == Some(HEALTHY)
            && images::has(system, config.text_at("machine.kubelet.image"));
        if !runs || (config.is_control_plane() && api_server.is_none()) {
            continue;
        }
        let api = || {
            if api_server.is_some() {
                kubernetes::on_loopback(system)
            } else {
                kubernetes::at_endpoint(system)
            }
        };
        let needs_cilium = config.text_at("cluster.network.cni.name") == "none";
        if needs_cilium && !has_cilium {
            let found = api().get("/apis/apps/v1/daemonsets?fieldSelector=metadata.name%3Dcilium");
            has_cilium = found.is_ok_and(|list| list["items"][0].is_object());
        }
        let has_cni = if needs_cilium {
            has_cilium
        } else {
            system.has_default_route()
        };
        let mut wanted = vec![("nodes", node(system, &config, has_cni))];
        if written.is_empty() {
            // A kubelet's taints count only when it makes its Node.
            let mut new = wanted[0].1.clone();
            new["spec"]["taints"] = first_taints(&config);
            let _ = api().call("POST", "/api/v1/nodes", JSON, &new.to_string());
        }
        if let Some(image) = &api_server {
            let starts = config
                .at("cluster.controllerManager.extraArgs.no-such-flag")
                .is_none();
            let controller = (
                "kube-controller-manager",
                config.text_at("cluster.controllerManager.image"),
                starts,
            );
            let pods = [("kube-apiserver", image.as_str(), true), controller];
            wanted.extend(pods.map(|pod| ("namespaces/kube-system/pods", mirror_pod(system, pod))));
        }
        if wanted != written
            && wanted
                .iter()
                .all(|(path, object)| write(&api(), path, object).is_ok())
        {
            written = wanted;
        }
        if !written.is_empty()
            && !Arc::ptr_eq(&marked_by, &config)
            && mark(system, &config, api()).is_ok()
        {
            marked_by = config;
        }
        if needs_cilium && !has_cilium {
            system.pause(Duration::from_secs(1));
        }
    }
}

/// Writes the config's labels and taints in one update, as Talos does. A worker does so as its kubelet.
fn mark(system: &System, config: &Config, api: Server<'_>) -> Result<(), String> {
    let entries = |path| {
        config
            .at(path)
            .and_then(|map| map.entries().ok())
            .unwrap_or_default()
            .iter()
    };
    let text = |entry: &Entry| entry.node.text().unwrap_or_default().to_owned();
    let name = system.hostname();
    let labels: Value = entries("machine.nodeLabels")
        .map(|it| (it.key.clone(), text(it)))
        .collect();
    let mut node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}});
    let taint = |entry: &Entry| {
        let text = text(entry);
        let (value, effect) = text.split_once(':').unwrap_or(("", &text));
        json!({"key": entry.key, "value": value, "effect": effect})
    };
    if entries("machine.nodeTaints").len() > 0 {
        node["spec"]["taints"] = entries("machine.nodeTaints").map(taint).collect();
    }
    let api = Server {
        as_node: (!config.is_control_plane()).then(|| name.clone()),
        ..api
    };
    let path = format!("/api/v1/nodes/{name}?fieldManager=talos&force=true");
    api.call(
        "PATCH",
        &path,
        "application/apply-patch+yaml",
        &node.to_string(),
    )
    .map(drop)
}

fn first_taints(config: &Config) -> Value {
    let taint = |it: &Node| json!({"key": it.text_at("key"), "value": it.text_at("value"), "effect": it.text_at("effect")});
    config
        .items_at("machine.kubelet.extraConfig.registerWithTaints")
        .iter()
        .map(taint)
        .collect()
}

fn write(api: &Server<'_>, collection: &str, object: &Value) -> Result<(), String> {
    let name = object["metadata"]["name"].as_str().unwrap();
    ["", "/status"].iter().try_for_each(|part| {
        let path = format!("/api/v1/{collection}/{name}{part}?fieldManager=kubelet&force=true");
        api.call(
            "PATCH",
            &path,
            "application/apply-patch+yaml",
            &object.to_string(),
        )
        .map(drop)
    })
}

fn node(system: &System, config: &Config, has_cni: bool) -> Value {
    let name = system.hostname();
    let mut labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
    if config.is_control_plane() {
        labels["node-role.kubernetes.io/control-plane"] = json!("");
    }
    let (status, reason, message) = match has_cni {
        true => ("True", "KubeletReady", "kubelet is posting ready status"),
        false => (
            "False",
            "KubeletNotReady",
            "container runtime network not ready: cni plugin not initialized",
        ),
    };
    let os = format!("Talos ({})", system.status().version);
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": config.text_at("machine.kubelet.extraConfig.providerID")},
        "status": {
            "addresses": [{"type": "InternalIP", "address": system.host.address}, {"type": "Hostname", "address": name}],
            "conditions": [{"type": "Ready", "status": status, "reason": reason, "message": message}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_api::PORT}},
            "nodeInfo": {"kubeletVersion": images::tag(config.text_at("machine.kubelet.image")), "osImage": os},
        },
    })
}

fn mirror_pod(system: &System, (name, image, is_ready): (&str, &str, bool)) -> Value {
    let node = system.hostname();
    let container = json!({"name": name, "image": image, "ready": is_ready, "restartCount": 0, "state": {"running": {}}});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("{name}-{node}"),
            "namespace": "kube-system",
            "labels": {"k8s-app": name, "component": name, "tier": "control-plane"},
            "annotations": {"kubernetes.io/config.mirror": "stand-in"},
        },
        "spec": {"nodeName": node, "hostNetwork": true, "containers": [{"name": name, "image": image}]},
        "status": {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}],
            "containerStatuses": [container],
        },
    })
}
