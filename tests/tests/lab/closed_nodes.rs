//! Talos nodes behind a router that leads out: closed from the agent's start, whatever the hub says or fails to.

use std::process::Command;

use postern_lab::aws::Launch;
use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::internet::{DNS, OTHER, serve_plain};
use postern_lab::talos::TalosNode;
use postern_lab::{DIR, GATEWAY, HUB, Host, Lab, lab_test, wait_until};

use crate::{AWS, assert_downloads, assert_has, worker};

/// Returns a machine in another of the cluster's subnets, which serves HTTP.
fn start(lab: &mut Lab, cluster: &str) -> Host {
    lab.let_the_router_out();
    lab.start(cluster);
    let member = lab.machine();
    serve_plain(&member, 80);
    member
}

/// Makes the node try to get out, and returns the packets that it sends past the tunnel, the hub and its cluster.
fn strays(node: &TalosNode, member: &Host) -> Vec<String> {
    let host = &node.host;
    let filter = format!(
        "ip and not dst net 10.20.0.0/16 and not (dst host {HUB} and tcp dst port 7443) \
         and not (dst host {GATEWAY} and udp dst port 51820) or (dst host {} and tcp dst port 80)",
        member.address
    );
    let mut tcpdump = host.command("tcpdump");
    let capture = host.start(
        "capture",
        tcpdump.args([
            "-i",
            "eth0",
            "-Z",
            "root",
            "-ln",
            "--immediate-mode",
            &filter,
        ]),
    );
    capture.wait_for_log("listening on");
    host.curl(&format!("--connect-timeout 5 http://{OTHER}/"));
    host.sh(&format!("dig +tries=1 +time=3 @{DNS} other.example.net"));

    host.curl(&format!("http://{}/", member.address)).ok();
    let to_member = format!("> {}.80:", member.address);
    capture.wait_for_log(&to_member);
    capture
        .log()
        .lines()
        .filter(|line| line.contains(" IP ") && !line.contains(&to_member))
        .map(Into::into)
        .collect()
}

#[track_caller]
fn assert_closed(node: &TalosNode, member: &Host) {
    assert_eq!(strays(node, member), [""; 0]);
}

/// Asserts that `host` itself rejects a request to a server that `member`, which has no agent, reaches.
#[track_caller]
fn assert_rejected_locally(host: &Host, member: &Host) {
    let url = format!("http://{OTHER}/");
    assert_denied(
        host,
        &url,
        Denial::OneOf(&[Denial::Unreachable, Denial::Connect]),
        Evidence::Control(member, &url),
    );
}

/// The node pings a denied server all through its boot. No ping may leave once its agent has called the hub.
fn reboot_until(node: &TalosNode, said: &str) {
    let (host, before) = (&node.host, node.console().matches(said).count());
    node.power_off();
    let filter = format!(
        "src host {} and (icmp or (tcp dst port 7443 and tcp[tcpflags] == tcp-syn))",
        host.address
    );
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args([
        "-i",
        "any",
        "-Q",
        "in",
        "-Z",
        "root",
        "-ln",
        "--immediate-mode",
        &filter,
    ]);
    let capture = host.start("boot-capture", &mut tcpdump);
    capture.wait_for_log("listening on");
    let pings = format!(
        "while :; do {DIR}/enter {} ping -q -c 50 -i 0.002 -W 0.01 {OTHER}; done",
        host.name
    );
    let _pings = host.start("boot-pings", Command::new("sh").args(["-c", &pings]));
    node.power_on();
    wait_until(said, || node.console().matches(said).count() > before);

    let (to_hub, marker) = (
        format!("> {HUB}.7443:"),
        format!("> {HUB}: ICMP echo request"),
    );
    capture.wait_for_log(&to_hub);
    host.sh(&format!("ping -c 20 -i 0.01 -W 0.1 {OTHER}"));
    host.sh(&format!("ping -c 1 {HUB}")).ok();
    capture.wait_for_log(&marker);
    let log = capture.log();
    let since_the_agents_start = log.split_once(&to_hub).unwrap().1;
    assert!(
        !since_the_agents_start.contains(&format!("> {OTHER}:")),
        "{log}"
    );
}

fn control_plane(lab: &mut Lab) -> TalosNode {
    lab.scale_up("prod", "control", &Launch::group("prod-control"), 1)
        .remove(0)
}

#[test]
fn a_node_is_closed_while_it_is_pending_once_it_is_rejected_and_while_no_hub_has_ever_answered() {
    lab_test(&["dig", "ping", "tcpdump"], |lab| {
        let member = start(lab, AWS);
        let node = control_plane(lab);
        node.wait_for_console("waiting for approval");
        assert_closed(&node, &member);

        lab.cli(&format!("nodes reject {} --yes", node.id)).ok();
        node.wait_for_console("is rejected");
        assert_closed(&node, &member);

        lab.kill_hub();
        reboot_until(&node, "waiting for the hub: connecting");
        assert_closed(&node, &member);
    });
}

#[test]
fn a_node_is_closed_after_a_reboot_with_the_hub_down_and_after_one_that_follows_its_revocation() {
    lab_test(&["dig", "ping", "tcpdump"], |lab| {
        let member = start(lab, AWS);
        let node = worker(lab);
        lab.kill_hub();
        reboot_until(&node, "waiting for the hub: connecting");
        assert_closed(&node, &member);

        lab.start_hub();
        node.wait_until_healthy();
        assert_downloads(&node.host, 1000);
        assert_closed(&node, &member);

        lab.cli(&format!("nodes revoke {} --yes", node.id)).ok();
        node.wait_for_console("is revoked");
        reboot_until(&node, "is revoked");
        assert_closed(&node, &member);
    });
}

#[test]
fn user_data_that_names_no_ranges_closes_a_node_too_and_lets_it_join() {
    lab_test(&["dig", "ping", "tcpdump"], |lab| {
        let member = start(lab, AWS);
        let user_data = lab.cli("user-data --cluster prod --pool control").ok();
        let older: String = user_data
            .split_inclusive('\n')
            .filter(|line| !line.contains("POSTERN_DIRECT"))
            .collect();
        lab.kill_hub();
        let host = lab.machine();
        let node = TalosNode::boot(
            &lab.aws.launch(host.address, &Launch::group("prod-control")),
            host,
            &older,
        );
        node.wait_for_console("waiting for the hub");
        assert_rejected_locally(&node.host, &member);

        lab.start_hub();
        node.wait_for_console("waiting for approval");
        wait_until("the hub has told it its cluster's ranges", || {
            node.host
                .curl(&format!("http://{}/", member.address))
                .succeeded()
        });
        assert_closed(&node, &member);
        lab.cli(&format!("nodes approve {}", node.id)).ok();
        lab.wait_for_node(&node.id, "configured");
    });
}

#[test]
fn a_cluster_that_bypasses_the_gateway_and_a_plain_host_that_was_never_admitted_stay_open() {
    lab_test(&["dig", "ping", "tcpdump"], |lab| {
        let member = start(lab, &AWS.replace("egress:\n", "egress:\n  mode: bypass\n"));
        let node = control_plane(lab);
        node.wait_for_console("waiting for approval");
        assert_has(&strays(&node, &member).concat(), &format!("> {OTHER}.80:"));

        lab.apply("{name: site, pools: {name: hosts, role: host, approval: manual}}")
            .ok();
        let host = lab.machine();
        let agent = host.start("agent", &mut lab.agent_command(&host, "site", "hosts", &[]));
        agent.wait_for_log("waiting for approval");
        host.curl(&format!("http://{OTHER}/")).ok();
    });
}

#[test]
fn a_plain_host_that_was_closed_by_a_slip_in_its_settings_opens_once_they_are_corrected() {
    lab_test(&[], |lab| {
        let member = start(
            lab,
            "{name: site, pools: {name: hosts, role: host, approval: manual}}",
        );
        let host = lab.machine();
        let mut agent = lab.agent_command(&host, "site", "hosts", &[]);
        let mistaken = host.start(
            "agent-mistaken",
            agent.env("POSTERN_DIRECT", "192.0.2.0/24"),
        );
        mistaken.wait_for_log("waiting for approval");
        assert_rejected_locally(&host, &member);
        drop(mistaken);

        let corrected = host.start("agent-corrected", agent.env("POSTERN_DIRECT", "all"));
        corrected.wait_for_log("waiting for approval");
        host.curl(&format!("http://{OTHER}/")).ok();
    });
}
