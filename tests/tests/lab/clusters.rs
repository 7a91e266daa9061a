//! What the tests of whole clusters share.

use std::fs;
use std::time::Duration;

use postern_lab::aws::Launch;
use postern_lab::talos::TalosNode;
use postern_lab::{DIR, Lab, Output, wait_until, within};

use crate::AWS;

pub const KUBERNETES: [&str; 5] = ["talosctl", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager"];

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

/// Boots a named node of the Proxmox example from its nocloud volume.
pub fn boot_named(lab: &Lab, name: &str) -> TalosNode {
    let pool = format!("--cluster home --pool {}", if name.starts_with("control") { "control" } else { "workers" });
    let token = lab.token(&format!("{pool} --node {name}"));
    lab.cli(&format!("user-data {pool} --token {token} --nocloud seeds/{name}")).ok();
    lab.boot_nocloud(name, format!("seeds/{name}").as_ref())
}

/// Waits until `postern health` says all of these at once.
#[track_caller]
pub fn wait_for_health(lab: &Lab, cluster: &str, parts: &[&str]) -> String {
    let mut last = String::new();
    within(Duration::from_secs(240), &format!("the health says {parts:?}"), || {
        let report = lab.cli(&format!("health {cluster}")).stdout;
        // Seen only if the test fails.
        if std::mem::replace(&mut last, report.clone()) != report {
            eprintln!("{report}");
        }
        parts.iter().all(|part| report.contains(part)).then_some(report)
    })
}

#[track_caller]
pub fn wait_for_output(text: &str, run: impl Fn() -> Output) {
    wait_until(&format!("a command says {text:?}"), || run().stdout.contains(text));
}

/// All of them are in one etcd, which one Bootstrap call started.
#[track_caller]
pub fn assert_one_cluster(control_planes: &[TalosNode]) {
    let id = |node: &TalosNode| node.status().etcd_cluster_id;
    wait_until("each is in an etcd", || control_planes.iter().all(|node| id(node).is_some()));
    assert!(control_planes.iter().all(|node| id(node) == id(&control_planes[0])));
    assert_eq!(control_planes.iter().map(|node| node.status().bootstraps).sum::<usize>(), 1);
}
