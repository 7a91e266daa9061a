//! Changing a running cluster of three control planes and three workers, with real etcd and API servers.

use postern_lab::talos::{NodeEvent, TalosNode};
use postern_lab::{Lab, Output, lab_test, wait_until};

use crate::assert_has;
use crate::clusters::*;

const NAMES: [&str; 6] = [
    "control01",
    "control02",
    "control03",
    "worker01",
    "worker02",
    "worker03",
];

/// The Proxmox example with fewer workers, and with Talos's own CNI and proxy. Returns its file.
fn start(lab: &mut Lab) -> (String, Vec<TalosNode>) {
    let file = example("proxmox")
        .replace("[patches/no-cni.yaml]", "[]")
        .replace("v1.34.3", "v1.33.5");
    let (kept, rest) = file.split_once("      - {name: worker04").unwrap();
    let file = format!(
        "{kept}rollout: {{settle: 1s, workers: 2}}\negress:{}",
        rest.split_once("egress:").unwrap().1
    );
    lab.real_control_planes();
    lab.start(&file);
    // One by one, so that the order of their records is that of their names.
    let nodes = NAMES.map(|name| (boot_named(lab, name), lab.wait_for_node(name, "configured")).0);
    lab.cli("health home --wait 5m").ok();
    (file, nodes.into())
}

fn with_patch(file: &str, patch: &str) -> String {
    file.replace("patches: []", &format!("patches: [{patch}]"))
}

fn roll_out(lab: &Lab, file: &str) -> Output {
    write("cluster.yaml", file);
    lab.cli("apply -f cluster.yaml --wait 8m --yes")
}

/// The nodes that began a change since `seen`, in order. At no time were too many of them between that and health.
#[track_caller]
fn order_since(lab: &Lab, seen: usize, begins: NodeEvent) -> Vec<String> {
    let (mut order, mut down) = (Vec::new(), Vec::new());
    let journal = lab.journal().split_off(seen);
    for (name, happening) in &journal {
        match happening {
            NodeEvent::Rebooted => down.push(name),
            NodeEvent::Healthy => down.retain(|other| *other != name),
            _ => {}
        }
        if *happening == begins {
            order.push(name.clone());
            assert!(
                down.iter()
                    .all(|other| *other == name || other.starts_with("worker")),
                "{journal:?}"
            );
        }
        assert!(down.len() <= 2, "{journal:?}");
    }
    order
}

/// The last two workers go together, in either order.
#[track_caller]
fn assert_in_order(mut order: Vec<String>, expected: &[&str]) {
    let last_two = order.len().saturating_sub(2);
    order[last_two..].sort();
    assert_eq!(order, expected);
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_patch_a_manifest_and_new_versions_roll_out_in_order() {
    lab_test(&KUBERNETES, |lab| {
        let (file, nodes) = start(lab);
        let kubectl = |lab: &Lab, arguments: &str| {
            lab.cli(&format!("connect home -- kubectl {arguments}"))
                .ok()
        };

        // It takes a reboot, and the hub dies in the middle.
        let (file, seen) = (
            with_patch(&file, "{machine: {env: {PROXY_PASSWORD: hunter2}}}"),
            lab.journal().len(),
        );
        let diff = lab.apply(&file).ok();
        assert_has(&diff, "PROXY_PASSWORD");
        assert_has(&diff, "6 nodes will change");
        assert!(
            !diff.contains("hunter2") && !diff.contains("LS0t"),
            "{diff}"
        );
        wait_until("the second has begun", || {
            order_since(lab, seen, NodeEvent::Applied).len() == 2
        });
        lab.kill_hub();
        lab.start_hub();
        lab.cli("health home --wait 8m").ok();
        let mut order = order_since(lab, seen, NodeEvent::Applied);
        // A call whose answer was lost is made again.
        order.dedup();
        assert_in_order(order, &NAMES);
        assert!(nodes.iter().all(|node| node.status().boots == 3));

        // The agent's own settings change with no reboot.
        let file = file.replace("network:\n", "network:\n  direct: [192.168.9.0/24]\n");
        assert_has(&roll_out(lab, &file).ok(), "6 nodes will change");
        for status in nodes.iter().map(TalosNode::status) {
            assert_has(
                &status.config.as_ref().unwrap().text,
                "POSTERN_DIRECT=10.20.8.0/24,10.96.0.0/12,10.244.0.0/16,192.168.9.0/24",
            );
            assert_eq!(status.boots, 3);
        }

        let seen = lab.journal().len();
        assert_has(
            &lab.apply(&file.replace("talos: v1.12.6", "talos: v1.13.1"))
                .stderr,
            "name one that has v1.13.1",
        );
        let file = file.replace("v1.12.6", "v1.13.1");
        roll_out(lab, &file).ok();
        assert_in_order(order_since(lab, seen, NodeEvent::Upgraded), &NAMES);
        assert!(nodes.iter().all(|node| node.status().version == "v1.13.1"));

        // Every API server moves before any kubelet does.
        let seen = lab.journal().len();
        assert_has(
            &lab.apply(&file.replace("v1.33.5", "v1.35.0")).stderr,
            "one minor version at a time",
        );
        let file = file.replace("v1.33.5", "v1.34.3");
        roll_out(lab, &file).ok();
        let order = order_since(lab, seen, NodeEvent::Applied);
        assert_in_order(order, &[&NAMES[..3], &NAMES].concat());
        assert_eq!(kubectl(lab, "get nodes").matches("v1.34.3").count(), 6);
        assert_has(
            &kubectl(lab, "get daemonsets --all-namespaces -o wide"),
            "kube-proxy:v1.34.3",
        );

        let manifest = |data: &str| {
            format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: notes}}, data: {data}}}")
        };
        for data in [r#"{"a":"1","b":"2"}"#, r#"{"a":"3"}"#] {
            let seen = lab.journal().len();
            write("manifests/notes.yaml", manifest(data));
            roll_out(lab, &file).ok();
            assert_eq!(
                kubectl(lab, "get configmap notes -o jsonpath={.data}"),
                data
            );
            assert_eq!(order_since(lab, seen, NodeEvent::Applied), NAMES[..3]);
        }
        assert_one_cluster(&nodes[..3]);
    });
}

#[test]
fn a_rollout_stops_at_a_failing_node_with_quorum_intact_and_goes_on_once_that_is_mended() {
    lab_test(&KUBERNETES, |lab| {
        let (file, nodes) = start(lab);
        let (patch, broke) = (
            with_patch(&file, "{machine: {sysctls: {bad: luck}}}"),
            "the test broke this node",
        );
        for (change, breaks_on, begins) in [
            (&patch, "bad: luck", NodeEvent::Applied),
            (
                &file.replace("v1.33.5", "v1.34.3"),
                "kube-apiserver:v1.34.3",
                NodeEvent::Applied,
            ),
            (
                &file.replace("v1.12.6", "v1.12.7"),
                "installer:v1.12.7",
                NodeEvent::Upgraded,
            ),
        ] {
            let seen = lab.journal().len();
            nodes[1].status().breaks_on = Some(breaks_on);
            let outcome = roll_out(lab, change);
            assert_eq!(outcome.code, Some(1), "{outcome:?}");
            assert_has(&outcome.stderr, "stopped at control02");
            assert_has(&outcome.stderr, broke);
            assert_has(&lab.cli("nodes show control02").ok(), broke);
            wait_for_health(
                lab,
                "home",
                &[
                    "2 of 3 members healthy, with quorum",
                    "stopped at control02",
                ],
            );
            wait_for_output("created", || {
                lab.cli(&format!(
                    "connect home -- kubectl create namespace after-{seen}"
                ))
            });
            assert_eq!(order_since(lab, seen, begins), NAMES[..2]);

            // The way back starts at the node that is down.
            let seen = lab.journal().len();
            let outcome = roll_out(lab, &file);
            assert_has(&outcome.stderr, "the rollout had stopped at control02");
            outcome.ok();
            assert_eq!(order_since(lab, seen, begins), ["control02", "control01"]);
            lab.cli("health home --wait 2m").ok();
        }

        // Nothing gives up here, so only the time tells.
        let hasty = file.replace("settle: 1s", "settle: 5s, timeout: 10s");
        let bad_flag = with_patch(
            &hasty,
            "{cluster: {controllerManager: {extraArgs: {no-such-flag: a}}}}",
        );
        assert_eq!(roll_out(lab, &bad_flag).code, Some(1));
        wait_for_health(
            lab,
            "home",
            &[
                "stopped at control01",
                "its kube-controller-manager is not ready",
            ],
        );
        roll_out(lab, &file).ok();

        let path = "manifests/storage.yaml";
        let storage = std::fs::read_to_string(format!("{}/{path}", postern_lab::DIR)).unwrap();
        write(
            path,
            storage.replace("kubernetes.io/no-provisioner", "example.com/other"),
        );
        let outcome = roll_out(lab, &file.replace("settle: 1s", "settle: 1s, timeout: 20s")).stderr;
        assert_has(&outcome, "stopped at the manifests");
        assert_has(
            &outcome,
            "StorageClass/local: Kubernetes refused the object",
        );
        write(path, storage);
        roll_out(lab, &file).ok();

        nodes[0].status().refuses = Some("bad: luck");
        let seen = lab.journal().len();
        assert_has(
            &roll_out(lab, &patch).stderr,
            "control01: Talos refused the config",
        );
        assert_eq!(lab.journal().len(), seen);
    });
}
