//! A Talos node's way in, and where its packets go afterwards.

use std::process::Command;

use postern_lab::aws::Launch;
use postern_lab::denial::{Denial, Evidence, assert_denied, with_name_at};
use postern_lab::internet::{self, FILES, GATEWAY_OUTSIDE, OTHER};
use postern_lab::talos::TalosNode;
use postern_lab::{
    DIR, GATEWAY, HUB, Host, Output, Process, lab_test, sandbox, wait_until, wireguard,
};

use crate::dns::assert_no_dns_reply;
use crate::{AWS, assert_downloads, assert_has, worker};

#[test]
fn a_group_joins_and_nothing_but_wireguard_and_the_hubs_tls_leaves_its_network() {
    lab_test(&["dig", "tcpdump"], |lab| {
        lab.start(AWS);
        let host = lab.machine();
        let direct = format!("-k https://{FILES}/");
        assert_denied(
            &host,
            &direct,
            Denial::Unreachable,
            Evidence::Control(&lab.gateway_host, &direct),
        );

        let tcpdump = |arguments: &[&str]| {
            let mut command = Command::new(sandbox::lab_program());
            command
                .args(["ignore-setgroups", "tcpdump", "-Z", "root", "-n"])
                .args(arguments)
                .current_dir(DIR);
            command
        };
        let mut listen = tcpdump(&[
            "-U",
            "--immediate-mode",
            "-s",
            "96",
            "-i",
            &host.port(),
            "-w",
            "link.pcap",
        ]);
        let mut capture = Process::start(&mut listen, host.path("tcpdump.log"));
        capture.wait_for_log("listening on");
        let id = lab.aws.launch(host.address, &Launch::group("prod-control"));
        let control = TalosNode::boot(
            &id,
            host,
            &lab.cli("user-data --cluster prod --pool control").ok(),
        );

        let pending = lab.wait_for_node(&id, "pending");
        let fingerprint = pending["fingerprint"].as_str().unwrap();
        control.wait_for_console(&format!(
            "fingerprint {fingerprint}; run: postern nodes approve {id}"
        ));
        assert_downloads(&worker(lab).host, 1 << 20);
        assert!(control.status().config.is_none());

        lab.cli(&format!("nodes approve {}", &id[..6])).ok();
        lab.wait_for_node(&id, "configured");
        control.wait_until_healthy();
        assert_has(
            &control.status().config.as_ref().unwrap().text,
            "type: controlplane",
        );
        wait_until("the enrolment key is gone", || {
            !control.host.path("run/postern/enrolment.key").exists()
        });

        for from in [&control.host, &control.host.add_pod()] {
            assert_eq!(
                from.sh("dig +short files.example.com").ok().trim(),
                FILES.to_string()
            );
            assert_eq!(
                from.curl("https://files.example.com/").ok(),
                GATEWAY_OUTSIDE.to_string()
            );
            assert_downloads(from, 16 << 20);
            assert_has(&from.sh("dig other.example.net").ok(), "status: NXDOMAIN");
            let request = with_name_at("other.example.net", OTHER);
            assert_denied(
                from,
                &request,
                Denial::Connect,
                Evidence::FlowRecord(lab, "no-grant"),
            );
            assert_no_dns_reply(from, &format!("@{} files.example.com", internet::DNS));
        }
        wait_until(
            "both queries to the outside resolver are logged as denied",
            || {
                let flows = lab.list("flows --denied");
                let queries = flows
                    .iter()
                    .filter(|flow| flow["port"] == 53 && flow["code"] == "no-grant");
                queries
                    .map(|flow| flow["count"].as_u64().unwrap())
                    .sum::<u64>()
                    >= 2
            },
        );
        assert_eq!(
            control.host.sh("dig +short api.prod.internal").ok().trim(),
            "10.20.0.10"
        );

        capture.terminate();
        let seen = |filter: &str| Output::of(&mut tcpdump(&["-r", "link.pcap", filter])).ok();
        let (wireguard, tls) = (
            format!("(host {GATEWAY} and udp port 51820)"),
            format!("(host {HUB} and tcp port 7443)"),
        );
        assert!(seen(&wireguard).lines().count() > 100 && seen(&tls).lines().count() > 10);
        assert_eq!(
            seen(&format!(
                "ip and not (src net 10.20.0.0/16 and dst net 10.20.0.0/16) and not {wireguard} and not {tls}"
            )),
            ""
        );
        assert_eq!(
            seen("ip6 and not (dst net ff02::/16 or dst net fe80::/10)"),
            ""
        );
    });
}

#[test]
fn a_pod_with_a_jumbo_mtu_has_its_segments_clamped_to_the_tunnel() {
    lab_test(&["nft"], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        let pod = node.host.add_pod();
        // With no ICMP to fall back on, only the clamp lets the upload through.
        pod.sh("nft 'table ip t { chain in { type filter hook input priority 0; ip protocol icmp drop; }; }'").ok();
        let uploaded = pod.curl(
            "https://files.example.com/bytes/4000000 | curl -sS --max-time 30 -T - https://files.example.com/sha256",
        );
        assert_eq!(uploaded.ok(), internet::digest(4_000_000));
        assert_has(
            &node.host.sh("nft list table inet postern").ok(),
            "maxseg size set 1380",
        );
    });
}

#[test]
fn a_client_outside_the_cluster_gets_replies_from_a_node_and_from_a_pod() {
    lab_test(&["nft"], |lab| {
        lab.start(AWS);
        let office = Host::new("office", [10, 99, 0, 5].into()).plug_in();
        for rp_filter in [0, 1, 2] {
            let host = lab.machine();
            host.sh(&format!(
                "echo {rp_filter} > /proc/sys/net/ipv4/conf/all/rp_filter"
            ))
            .ok();
            let id = lab.aws.launch(host.address, &Launch::group("prod-workers"));
            let node = TalosNode::boot(
                &id,
                host,
                &lab.cli("user-data --cluster prod --pool workers").ok(),
            );
            node.wait_until_healthy();
            let (pod, address) = (node.host.add_pod(), node.host.address);
            [&node.host, &pod]
                .into_iter()
                .for_each(|host| internet::serve_plain(host, 8080));
            let node_port = format!("tcp dport 30080 dnat to {}:8080", pod.address);
            node.host
                .sh(&format!(
                    "nft 'table ip kube {{ chain pre {{ type nat hook prerouting priority -100; {node_port}; }}; }}'"
                ))
                .ok();
            Output::of(Command::new("ip").args([
                "route",
                "add",
                &pod.address.to_string(),
                "via",
                &address.to_string(),
            ]))
            .ok();

            for target in [
                format!("{address}:8080"),
                format!("{address}:30080"),
                format!("{}:8080", pod.address),
            ] {
                assert_eq!(
                    office.curl(&format!("http://{target}/")).ok(),
                    "10.99.0.5",
                    "rp_filter {rp_filter}, {target}"
                );
            }
            assert_downloads(&pod, 100_000);
        }
    });
}

#[test]
fn whoever_holds_the_gateways_key_can_open_no_connection_to_a_node_or_a_pod() {
    lab_test(&["nft", "wg", "wireguard-go"], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        let pod = node.host.add_pod();
        [&node.host, &pod]
            .into_iter()
            .for_each(|host| internet::serve_plain(host, 8080));
        let gateway = lab.gateway_host.clone();
        let in_tunnel = "http://198.18.0.2:8080/";
        assert_denied(
            &gateway,
            in_tunnel,
            Denial::Dropped,
            Evidence::Control(&node.host, in_tunnel),
        );

        // With no Postern on the gateway's side, only the agent is left to refuse.
        assert_eq!(lab.gateway.take().unwrap().terminate(), Some(0));
        let base64 = |path| {
            base64::Engine::encode(
                &base64::prelude::BASE64_STANDARD,
                hex::decode(std::fs::read_to_string(path).unwrap().trim()).unwrap(),
            )
        };
        let node_key = gateway
            .sh(&format!(
                "echo {} | wg pubkey",
                base64(node.host.path("run/postern/wireguard.key"))
            ))
            .ok();
        let key = base64(gateway.path("data/wireguard.key"));
        let config = format!(
            "[Interface]\nPrivateKey={key}\nListenPort=51820\n[Peer]\nPublicKey={node_key}AllowedIPs=0.0.0.0/0"
        );
        let _impostor = wireguard::start(Some("wireguard-go"), &gateway, &config, "198.18.0.1/15");
        gateway.sh("ip rule add ipproto tcp dport 8080 table 9; ip route add default dev gateway table 9").ok();
        internet::serve_plain(&gateway, 8081);
        let to_impostor = "http://198.18.0.1:8081/";
        wait_until("the node has a session with the impostor", || {
            node.host.curl(to_impostor).succeeded()
        });

        let addresses = [[198, 18, 0, 2].into(), node.host.address, pod.address];
        let urls = addresses.map(|address| format!("http://{address}:8080/"));
        for url in &urls {
            assert_denied(
                &gateway,
                url,
                Denial::Dropped,
                Evidence::Control(&node.host, to_impostor),
            );
        }
        // Without the agent's table they are open. The agent puts the table back each second, so this may need retries.
        for url in &urls {
            wait_until(&format!("{url} is open without the agent's table"), || {
                node.host.sh("nft delete table inet postern");
                gateway
                    .curl(&format!("--connect-timeout 2 {url}"))
                    .succeeded()
            });
        }
    });
}

#[test]
fn a_group_that_comes_at_once_is_looked_up_in_batches_through_throttling_and_late_visibility() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let user_data = lab.cli("user-data --cluster prod --pool workers").ok();
        (lab.aws.cloud().misses_at_first, lab.aws.cloud().throttle) = (1, 4);
        let hosts: Vec<Host> = (0..12).map(|_| lab.machine()).collect();
        let boot = |host: Host| {
            TalosNode::boot(
                &lab.aws.launch(host.address, &Launch::group("prod-workers")),
                host,
                &user_data,
            )
        };
        let nodes: Vec<TalosNode> = hosts.into_iter().map(boot).collect();

        let addresses = nodes
            .iter()
            .map(|node| lab.wait_for_node(&node.id, "configured")["tunnel_address"].to_string());
        assert_eq!(
            addresses.collect::<std::collections::HashSet<_>>().len(),
            12
        );
        let cloud = lab.aws.cloud();
        assert_eq!(cloud.throttle, 0);
        assert!(
            cloud.lookups.iter().any(|asked| *asked > 2),
            "{:?}",
            cloud.lookups
        );
    });
}

#[test]
fn a_talos_machine_off_aws_joins_by_a_token_and_never_asks_for_metadata() {
    lab_test(&[], |lab| {
        lab.start(&AWS.replace("    asg: prod-workers\n", ""));
        assert_has(
            &lab.cli("user-data --cluster prod --pool workers").stderr,
            "need --token",
        );
        let token = lab.token("--cluster prod --pool workers");
        let user_data = lab
            .cli(&format!(
                "user-data --cluster prod --pool workers --token {token}"
            ))
            .ok();
        let node = TalosNode::boot("", lab.machine(), &user_data);
        node.wait_until_healthy();

        let name = lab.list("nodes list")[0]["name"]
            .as_str()
            .unwrap()
            .to_owned();
        lab.wait_for_node(&name, "configured");
        let config = node.status().config.clone().unwrap().text;
        assert_has(&config, &format!("hostname: {name}"));
        assert!(!config.contains(&token) && !config.contains("providerID"));
        assert_eq!(lab.aws.cloud().metadata_calls, 0);
    });
}

#[test]
fn with_egress_bypassed_a_node_gets_its_config_and_no_tunnel() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(&AWS.replace("egress:", "egress:\n  mode: bypass"))
            .ok();
        let node = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        lab.wait_for_node(&node.id, "configured");
        assert_eq!(node.status().config.as_ref().unwrap().nameserver, None);
        assert!(!node.host.sh("ip link show postern0").succeeded());
    });
}

#[test]
fn a_config_that_talos_refuses_shows_in_nodes_show_and_a_corrected_one_follows() {
    lab_test(&[], |lab| {
        lab.start(&AWS.replace(
            "asg: prod-control",
            "asg: prod-control\n    installDisk: /dev/nope",
        ));
        let node = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        lab.wait_for_node(&node.id, "pending");
        node.status().refuses = Some("/dev/nope");
        lab.cli(&format!("nodes approve {}", node.id)).ok();
        let shown = || lab.cli(&format!("nodes show {}", node.id)).ok();
        wait_until("the operator can read why", || {
            shown().contains("Talos refused the config: configuration validation failed: /dev/nope")
        });

        lab.apply(AWS).ok();
        lab.wait_for_node(&node.id, "configured");
        assert_has(
            &lab.apply(&AWS.replace("egress:", "egress:\n  mode: bypass"))
                .stderr,
            "cannot change to or from `bypass`",
        );
    });
}
