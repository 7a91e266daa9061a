//! Writes what a release leaves on disk, for every later release to open.

use std::path::Path;

use crate::aws::Launch;
use crate::host::sh;
use crate::{DIR, Lab, demo, sandbox, wait_until};

const HOSTS: &str = include_str!("../../examples/hosts.yaml");
/// The commands whose answers every later release must repeat. A later release may add fields.
const QUESTIONS: [&str; 7] = [
    "clusters list",
    "nodes list",
    "tokens list",
    "users list",
    "gateways list",
    "audit",
    "flows --since 100years",
];

pub fn write(file: &Path) {
    sandbox::prepare_inside();
    let mut lab = Lab::new();
    lab.start(demo::CLUSTER);
    lab.apply(HOSTS).ok();
    let worker = lab
        .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
        .remove(0);
    let waiting = lab
        .scale_up("prod", "control", &Launch::group("prod-control"), 1)
        .remove(0);
    lab.wait_for_node(&worker.id, "configured");
    lab.wait_for_node(&waiting.id, "pending");
    lab.cli("users create deploy --role operator").ok();
    let (host, mut agent) = lab.join_host("site", "hosts");
    host.curl("https://files.example.com/").ok();
    wait_until("the flow is stored", || {
        lab.cli("flows").ok().contains("files.example.com")
    });

    agent.terminate();
    lab.gateway.take().unwrap().terminate();
    lab.cli("backups create --hub").ok();
    sh(&format!(
        "mkdir {DIR}/answers; cp -r {} {DIR}/agent",
        host.path("agent").display()
    ));
    let asked = QUESTIONS.map(|it| format!("{it} -o json")).into_iter();
    for question in
        asked.chain(["clusters get prod", "clusters export-secrets prod"].map(String::from))
    {
        std::fs::write(format!("{DIR}/answers/{question}"), lab.cli(&question).ok()).unwrap();
    }
    lab.hub.take().unwrap().terminate();
    let tar = [
        "-czf",
        file.to_str().unwrap(),
        "-C",
        DIR,
        "--exclude=*.sock",
        "hub/data",
        "gateway/data",
        "agent",
        "answers",
    ];
    crate::Output::of(std::process::Command::new("tar").args(tar)).ok();
}
