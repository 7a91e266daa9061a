//! The flow log, and the way from an open cluster to a closed one.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::process::Command;

use postern_lab::internet::{ECHO_PORT, FILES, GATEWAY_OUTSIDE, OTHER, REGISTRIES};
use postern_lab::{Host, Process, RESOLVER, eventually, lab_test, sandbox, wait_until};
use serde_json::{Value, json};

use crate::{HOSTS, assert_downloads, assert_has, hosts_with, one_host, wait_for_reset};

#[test]
fn a_flow_is_logged_at_the_hub_and_in_a_file_and_can_be_filtered_and_followed() {
    lab_test(&["dig"], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        lab.start_gateway(&["--flow-log", "flows.jsonl"]);
        let ((host, _agent), (other, _other)) = (
            lab.join_host("site", "hosts"),
            lab.join_host("site", "hosts"),
        );
        let follow = |format: &str| {
            Process::start(
                Command::new(sandbox::postern())
                    .args(["flows", "--follow", "--denied", "-o", format]),
                host.path(&format!("{format}.log")),
            )
        };
        let (text, lines) = (follow("text"), follow("json"));

        assert_downloads(&host, 1_000_000);
        other.sh(r"dig '\027[2J.example.net'").ok();
        let flow = eventually("the flow has ended", || {
            lab.list("flows")
                .into_iter()
                .find(|flow| flow["verdict"] == "allowed" && flow["open"] == false)
        });
        let node = lab
            .list("nodes list")
            .into_iter()
            .find(|node| node["address"] == host.address.to_string())
            .unwrap();
        let expected = json!({
            "cluster": "site", "node": node["name"], "host": "files.example.com", "address": FILES, "port": 443, "protocol": "tls",
            "rule": "{host: files.example.com}", "count": 1,
        });
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&flow[field], value));
        assert!((1_000_000..1_200_000).contains(&flow["bytes_received"].as_u64().unwrap()));
        assert!((300..5000).contains(&flow["bytes_sent"].as_u64().unwrap()));
        assert!(flow["started_at"].as_str().unwrap() <= flow["last_at"].as_str().unwrap());

        [&text, &lines]
            .into_iter()
            .for_each(|follower| follower.wait_for_log("2J.example.net"));
        assert!(!text.log().contains(['\x1b']) && !text.log().contains("files.example.com"));
        assert_eq!(
            serde_json::from_str::<Value>(&lines.log()).unwrap(),
            lab.list("flows --denied")[0]
        );
        assert_eq!(
            lab.list(&format!(
                "flows --cluster site --node {}",
                node["id"].as_str().unwrap()
            )),
            std::slice::from_ref(&flow)
        );
        assert_eq!(
            (lab.list("flows").len(), lab.list("flows --limit 1").len()),
            (2, 1)
        );
        wait_until("they are too old for a filter", || {
            lab.list("flows --since 1s").is_empty()
        });

        let file = std::fs::read_to_string(lab.gateway_host.path("flows.jsonl")).unwrap();
        assert!(
            file.lines()
                .any(|line| serde_json::from_str::<Value>(line).unwrap() == flow),
            "{file}"
        );
    });
}

#[test]
fn the_file_is_rotated_as_logrotate_does_it_and_a_download_that_a_policy_cuts_stays_allowed() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        lab.start_gateway(&["--flow-log", "flows.jsonl"]);
        let (host, _agent) = lab.join_host("site", "hosts");
        let mut download = host.start_slow_download(300, "");
        let lines =
            |file: &str| std::fs::read_to_string(lab.gateway_host.path(file)).unwrap_or_default();
        wait_until("its first record is written", || {
            lines("flows.jsonl").ends_with('\n')
        });
        lab.gateway_host.sh("mv flows.jsonl flows.jsonl.1").ok();
        [&lab.gateway, &lab.hub]
            .into_iter()
            .flatten()
            .for_each(Process::hang_up);

        lab.apply(HOSTS.split_once("egress:").unwrap().0).ok();
        wait_for_reset(&mut download);
        let last: Value = eventually("its last is in the new file", || {
            serde_json::from_str(&lines("flows.jsonl")).ok()
        });
        let expected = json!({"verdict": "allowed", "rule": "{host: files.example.com}", "ended_by": "policy", "open": false});
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(&last[field], value));
        wait_until("the hub shows it", || {
            lab.cli("flows")
                .ok()
                .contains("{host: files.example.com}; ended by policy")
        });
        assert!(lab.gateway.as_mut().unwrap().is_running());
    });
}

#[test]
fn explain_says_what_it_judged_and_no_rule_is_taken_for_a_gateways_own_address() {
    lab_test(&[], |lab| {
        lab.start(&hosts_with(&[
            "{host: a.example, ports: 8443, protocol: tls}",
            "{cidr: 0.0.0.0/0, ports: 80}",
        ]));
        let explain =
            |destination: &str| lab.cli(&format!("egress explain --cluster site {destination}"));
        assert_has(
            &explain("a.example:8443").ok(),
            "Judged as tls to a.example, port 8443.",
        );
        assert_has(
            &explain("ftp://a.example/").stdout,
            "{host: a.example, ports: [21]}",
        );
        assert_has(
            &explain("192.0.2.53:53 --protocol udp").stdout,
            "Through an outside resolver",
        );
        explain(&format!("http://{OTHER}/")).ok();
        wait_until("the hub knows the gateway's addresses", || {
            explain(&format!("http://{GATEWAY_OUTSIDE}/")).code == Some(1)
        });

        for address in [RESOLVER, GATEWAY_OUTSIDE] {
            assert_has(
                &lab.apply(&hosts_with(&[&format!("cidr: {address}/32")]))
                    .stderr,
                "a gateway's own address",
            );
            assert_has(
                &lab.cli(&format!("egress allow --cluster site {address} --for 1h"))
                    .stderr,
                "a gateway's own address",
            );
        }
    });
}

fn workload(host: &Host) {
    for url in [
        "https://quay.io/",
        "https://cdn02.quay.io/",
        "https://a.wild.example.com:8443/",
        "http://other.example.net/",
        "https://files.example.com/",
    ] {
        host.curl(url).ok();
    }
    // With no name in the hello; and with a name that was never looked up.
    host.curl(&format!("-k https://{OTHER}/")).ok();
    host.curl(&format!(
        "--resolve pinned.example.org:8443:{REGISTRIES} https://pinned.example.org:8443/"
    ))
    .ok();

    let mut tcp = host
        .inside(|| TcpStream::connect((FILES, ECHO_PORT)))
        .unwrap();
    tcp.write_all(b"?")
        .and_then(|()| tcp.read_exact(&mut [0]))
        .unwrap();
    let udp = host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    udp.connect((OTHER, ECHO_PORT))
        .and_then(|()| udp.send(b"?"))
        .and_then(|_| udp.recv(&mut [0]))
        .unwrap();
}

#[test]
fn a_workload_run_under_observe_has_no_denial_under_enforce_with_the_suggested_rules() {
    lab_test(&[], |lab| {
        ["quay.io", "cdn02.quay.io"]
            .into_iter()
            .for_each(|name| lab.internet.zone.point(name, &[REGISTRIES]));
        let closed = HOSTS.split_once("egress:").unwrap().0;
        lab.start(&format!("{closed}egress: {{mode: observe}}"));
        let (host, _agent) = lab.join_host("site", "hosts");
        workload(&host);
        let connections = |flows: Vec<Value>| {
            flows
                .iter()
                .filter(|flow| flow["protocol"] != "dns")
                .count()
        };
        wait_until("every flow is logged", || {
            connections(lab.list("flows --denied")) == 9
        });
        assert!(
            lab.list("flows")
                .iter()
                .all(|flow| flow["observed"] == true)
        );
        assert_has(&lab.cli("flows").ok(), "would deny");

        std::fs::write(host.path("closed.yaml"), closed).unwrap();
        let dry_run = format!("apply --dry-run -f {}", host.path("closed.yaml").display());
        assert_eq!(
            lab.json(&dry_run)["broken_flows"].as_array().unwrap().len(),
            9
        );
        let suggestion = lab.cli("egress suggest --cluster site").ok();
        assert_has(&suggestion, "presets: [quay.io]");
        std::fs::write(host.path("closed.yaml"), format!("{closed}{suggestion}")).unwrap();
        assert_eq!(lab.json(&dry_run)["broken_flows"], json!([]));

        // A new cluster, so that no grant is left from the first run.
        lab.apply(&format!("{closed}{suggestion}").replace("name: site", "name: closed"))
            .ok();
        let (fresh, _other) = lab.join_host("closed", "hosts");
        workload(&fresh);
        wait_until("every flow is logged", || {
            connections(lab.list("flows --cluster closed")) == 9
        });
        assert_eq!(
            lab.list("flows --cluster closed --denied"),
            [] as [Value; 0]
        );
    });
}

#[test]
fn a_dry_run_lists_the_recent_flows_that_a_file_would_break_and_changes_nothing() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &["host: other.example.net"]);
        for url in [
            "https://files.example.com/",
            "https://other.example.net/",
            "https://other.example.net/",
        ] {
            host.curl(url).ok();
        }
        wait_until("they are logged", || lab.list("flows").len() == 3);
        std::fs::write(host.path("new.yaml"), HOSTS).unwrap();
        let dry_run = format!("apply --dry-run -f {}", host.path("new.yaml").display());
        let broken = lab.json(&dry_run)["broken_flows"].clone();
        assert_eq!(
            (
                broken.as_array().unwrap().len(),
                &broken[0]["host"],
                &broken[0]["count"]
            ),
            (1, &json!("other.example.net"), &json!(2))
        );
        assert_has(
            &lab.cli(&dry_run).ok(),
            "- egress.allow: {host: other.example.net}\ncluster site would be changed\n\nThese passed",
        );
        assert_eq!(
            lab.cli("clusters get site").ok(),
            hosts_with(&["host: other.example.net"])
        );
    });
}
