//! End-to-end tests: the shipped binaries and real client programs, each test in a lab of its own.

mod access;
mod alerts;
mod archive;
mod aws_account;
mod backups;
mod caller;
mod changes;
mod closed_nodes;
mod clouds;
mod clusters;
mod cnis;
mod conntrack;
mod console;
mod console_on_call;
mod demo;
mod dns;
mod doctor;
mod edge_zones;
mod egress;
mod errors;
mod faults;
mod first_boot;
mod floods;
mod flow_log;
mod formation;
mod full_disks;
mod gateways;
mod groups;
mod health;
mod hosts;
mod hubs;
mod iam;
mod images;
mod infra_runs;
mod install;
mod join;
mod keepalive;
mod leaks;
mod limits;
mod mirror;
mod modules;
mod monitoring;
mod named_nodes;
mod patches;
mod roles;
mod rollouts;
mod sandbox;
mod secrets;
mod self_tests;
mod sources;
mod sso;
mod stand_in;
mod stored;
mod talosctl;
mod trust;
mod tunnel;
mod virtual_machines;
mod workload_identity;

use postern_lab::aws::Launch;
use postern_lab::talos::TalosNode;
use postern_lab::{Host, Lab, Process, internet, wait_until};

const AWS: &str = include_str!("../../../examples/aws.yaml");
const HOSTS: &str = include_str!("../../../examples/hosts.yaml");

/// A worker of the AWS example that has joined and pulled its images.
fn worker(lab: &mut Lab) -> TalosNode {
    let node = lab
        .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
        .remove(0);
    lab.wait_for_node(&node.id, "configured");
    node.wait_until_healthy();
    node
}

/// The hosts example, with these rules beside the one that it has.
fn hosts_with(rules: &[&str]) -> String {
    rules.iter().fold(HOSTS.to_owned(), |file, rule| {
        format!("{file}    - {rule}\n")
    })
}

/// Starts a lab with the hosts example and one machine in it.
fn one_host(lab: &mut Lab, rules: &[&str]) -> (Host, Process) {
    lab.start(&hosts_with(rules));
    lab.join_host("site", "hosts")
}

#[track_caller]
fn assert_downloads(host: &Host, len: u64) {
    let hash = host.curl(&format!(
        "https://files.example.com/bytes/{len} | sha256sum"
    ));
    assert!(hash.stdout.starts_with(&internet::digest(len)), "{hash:?}");
}

#[track_caller]
fn assert_slow_download_completes(host: &Host, mut download: Process, seconds: u64) {
    assert_eq!(download.finish(), Some(0), "{}", download.log());
    assert!(
        host.sh("sha256sum slow")
            .ok()
            .starts_with(&internet::slow_digest(seconds))
    );
}

/// Waits until a slow download has ended, and asserts that its connection was reset.
#[track_caller]
fn wait_for_reset(download: &mut Process) {
    wait_until("the download has ended", || !download.is_running());
    assert_has(&download.log(), "reset by peer");
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// What a machine's routing and firewall are, to compare before and after.
fn network_state(host: &Host) -> String {
    let routes =
        "ip -4 route show table all; ip -6 route show table all | grep -v -e fe80 -e ff00 || true";
    let settings =
        "cd /proc/sys/net/ipv4; cat ip_forward conf/*/forwarding conf/eth0/src_valid_mark";
    host.sh(&format!(
        "ls /proc/sys/net/ipv4/conf; ip -4 rule; ip -6 rule; {routes}; nft --stateless list ruleset; {settings}"
    ))
    .ok()
}
