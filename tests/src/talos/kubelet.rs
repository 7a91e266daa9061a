//! Stands in for the kubelet: its service, its Node, and a control plane's mirror pods.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::https::Server;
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
        }
    }
}

/// Registers the node. It writes only what has changed and sends no heartbeat, since no controller would miss one.
pub fn register(system: &Arc<System>) {
    kubelet_api::serve(system);
    let (mut written, mut has_cilium) = (Vec::new(), false);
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
        let mut wanted = vec![("nodes", node(system, &config, has_cilium || !needs_cilium))];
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
        if needs_cilium && !has_cilium {
            system.pause(Duration::from_secs(1));
        }
    }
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
    for label in config
        .at("machine.nodeLabels")
        .and_then(|labels| labels.entries().ok())
        .unwrap_or_default()
    {
        labels[&label.key] = json!(label.node.text().unwrap_or_default());
    }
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
