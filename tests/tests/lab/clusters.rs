//! What the tests of whole clusters share.

use std::fs;
use std::time::Duration;

use postern_lab::aws::Launch;
use postern_lab::clouds::ScalingGroup;
use postern_lab::talos::{Hold, TalosNode};
use postern_lab::{DIR, Lab, Output, wait_until, within};

use crate::AWS;

pub const KUBERNETES: [&str; 5] = [
    "talosctl",
    "kubectl",
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
];

/// Copies a folder of `examples/` to where the CLI runs, and returns its cluster file.
pub fn example(name: &str) -> String {
    let from = format!("{}/../examples/{name}/.", env!("CARGO_MANIFEST_DIR"));
    Output::of(std::process::Command::new("cp").args(["-r", &from, DIR])).ok();
    fs::read_to_string(format!("{DIR}/cluster.yaml")).unwrap()
}

pub fn write(name: &str, text: impl AsRef<[u8]>) {
    fs::write(format!("{DIR}/{name}"), text).unwrap();
}

/// The AWS example, with no person in the way of its control planes.
pub fn unattended() -> String {
    AWS.replace("asg: prod-control", "asg: prod-control\n    approval: auto")
}

pub fn control_planes(lab: &mut Lab, count: usize) -> Vec<TalosNode> {
    lab.scale_up("prod", "control", &Launch::group("prod-control"), count)
}

/// A Bootstrap call to any of them blocks, even one that comes while the next is still booting.
pub fn held_control_planes(lab: &mut Lab, count: usize) -> Vec<TalosNode> {
    let boot = |_| {
        let node = control_planes(lab, 1).remove(0);
        node.status().holds_bootstrap = Some(Hold::Before);
        node
    };
    (0..count).map(boot).collect()
}

/// Boots a named node of the Proxmox example from its nocloud volume.
pub fn boot_named(lab: &Lab, name: &str) -> TalosNode {
    let pool = format!(
        "--cluster home --pool {}",
        if name.starts_with("control") {
            "control"
        } else {
            "workers"
        }
    );
    let token = lab.token(&format!("{pool} --node {name}"));
    lab.cli(&format!(
        "user-data {pool} --token {token} --nocloud seeds/{name}"
    ))
    .ok();
    lab.boot_nocloud(name, format!("seeds/{name}").as_ref())
}

/// Waits until `postern health` says all of these at once.
#[track_caller]
pub fn wait_for_health(lab: &Lab, cluster: &str, parts: &[&str]) -> String {
    let mut last = String::new();
    within(
        Duration::from_secs(240),
        &format!("the health says {parts:?}"),
        || {
            let report = lab.cli(&format!("health {cluster}")).stdout;
            // Seen only if the test fails.
            if std::mem::replace(&mut last, report.clone()) != report {
                eprintln!("{report}");
            }
            parts
                .iter()
                .all(|part| report.contains(part))
                .then_some(report)
        },
    )
}

#[track_caller]
pub fn wait_for_output(text: &str, run: impl Fn() -> Output) {
    wait_until(&format!("a command says {text:?}"), || {
        run().stdout.contains(text)
    });
}

/// All of them are in one etcd, which one Bootstrap call started.
#[track_caller]
pub fn assert_one_cluster(control_planes: &[TalosNode]) {
    let id = |node: &TalosNode| node.status().etcd_cluster_id;
    wait_until("each is in an etcd", || {
        control_planes.iter().all(|node| id(node).is_some())
    });
    assert!(
        control_planes
            .iter()
            .all(|node| id(node) == id(&control_planes[0]))
    );
    assert_eq!(
        control_planes
            .iter()
            .map(|node| node.status().bootstraps)
            .sum::<usize>(),
        1
    );
}

pub fn kubectl(lab: &Lab, arguments: &str) -> Output {
    lab.cli(&format!("connect prod -- kubectl {arguments}"))
}

/// Approves the control planes that the group has launched, once it has `count`.
pub fn approve_first(lab: &Lab, group: &(impl ScalingGroup + ?Sized), count: usize) {
    wait_until("they are launched", || group.nodes().len() == count);
    for node in group.nodes() {
        lab.wait_for_node(&node.id, "pending");
        lab.cli(&format!("nodes approve {}", node.id)).ok();
    }
}

/// Waits until all is well but for a CNI, with so many nodes. The hub, the gateway and Kubernetes then know just those.
#[track_caller]
pub fn assert_settles(lab: &Lab, groups: &[&(impl ScalingGroup + ?Sized)], count: usize) {
    let [nodes, instances] = [
        format!("ok   {count} of {count} configured"),
        format!("ok   {count} of {count} instances"),
    ];
    wait_for_health(
        lab,
        "prod",
        &[
            &nodes,
            &instances,
            "etcd        ok",
            "kubernetes  ok",
            "rollout     ok",
        ],
    );
    let sorted = |mut names: Vec<String>| (names.sort(), names).1;
    wait_until("the others are terminated", || {
        groups
            .iter()
            .map(|group| group.nodes().len())
            .sum::<usize>()
            == count
    });
    let running = sorted(
        groups
            .iter()
            .flat_map(|group| group.nodes())
            .map(|node| node.id.clone())
            .collect(),
    );
    assert_eq!(
        sorted(
            lab.list("nodes list")
                .iter()
                .map(|node| node["name"].as_str().unwrap().into())
                .collect()
        ),
        running
    );
    let in_kubernetes = || {
        kubectl(lab, "get nodes -o name")
            .stdout
            .lines()
            .map(|line| line.replace("node/", ""))
            .collect()
    };
    wait_until("Kubernetes has just those", || {
        sorted(in_kubernetes()) == running
    });
    assert!(
        lab.list("nodes list --gone")
            .iter()
            .all(|node| node["tunnel_address"].is_null())
    );
    wait_until("the gateway has just those", || {
        lab.list("gateways list")[0]["nodes"] == count
    });
}
