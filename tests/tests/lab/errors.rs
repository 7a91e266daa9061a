//! What a user is told when something is wrong, and that nothing has changed then.

use std::net::{TcpListener, UdpSocket};

use postern_lab::denial::with_name_at;
use postern_lab::internet::FILES;
use postern_lab::{GATEWAY, HUB, Output, lab_test, sandbox, wait_until};

use crate::{AWS, HOSTS, assert_downloads, assert_has, network_state, one_host};

#[track_caller]
fn assert_one_error(output: &Output, code: i32, message: &str) {
    assert_eq!(
        (
            output.code,
            output.stderr.lines().count(),
            output.stdout.as_str()
        ),
        (Some(code), 1, ""),
        "{output:?}"
    );
    assert!(output.stderr.starts_with("error: "));
    assert_has(&output.stderr, message);
}

#[test]
fn an_invalid_cluster_file_gives_one_error_and_changes_nothing() {
    lab_test(&[], |lab| {
        let (_host, _agent) = one_host(lab, &[]);
        lab.apply(AWS).ok();
        let before = lab.json("clusters list");
        for (file, code, message) in [
            (
                HOSTS.replace("approval", "aproval"),
                2,
                "cluster.yaml:6: unknown key \"aproval\"; did you mean `approval`?",
            ),
            (HOSTS.replace("pools:", "pools: ["), 2, "not valid YAML"),
            (
                HOSTS.replace("name: hosts", "name: others"),
                1,
                "pool hosts must stay, with role host, while it has nodes",
            ),
            (
                HOSTS.replace("10.20.0.0/16", "198.18.0.0/24"),
                1,
                "overlaps the tunnel's own range",
            ),
            (
                AWS.replace("name: prod", "name: twin"),
                1,
                "the group \"prod-control\" already belongs to another cluster",
            ),
        ] {
            assert_one_error(&lab.apply(&file), code, message);
        }
        assert_one_error(
            &lab.cli("clusters delete site --yes"),
            1,
            "still has nodes (1)",
        );
        assert_eq!(lab.json("clusters list"), before);
        assert_eq!(lab.cli("clusters get site").ok(), HOSTS);
        assert_has(&lab.apply(HOSTS).ok(), "cluster site is unchanged");
        lab.cli("clusters delete prod --yes").ok();
        assert_eq!(lab.list("clusters list").len(), 1);
    });
}

#[test]
fn an_unreachable_hub_gives_one_error_and_changes_nothing() {
    lab_test(&["nft"], |lab| {
        lab.start_hub();
        let (arguments, before) = (lab.gateway_arguments(), network_state(&lab.gateway_host));
        assert_eq!(lab.hub.take().unwrap().terminate(), Some(0));

        assert_one_error(
            &lab.apply(HOSTS),
            1,
            "cannot reach the hub at 10.10.0.10:8443: Connection refused",
        );
        let gateway = Output::of(lab.gateway_host.command(sandbox::postern()).args(arguments));
        assert_one_error(
            &gateway,
            1,
            "cannot reach the hub at 10.10.0.10:7443: Connection refused",
        );
        assert!(
            !lab.gateway_host.path("data").exists() && network_state(&lab.gateway_host) == before
        );
        lab.start_hub();
        assert!(lab.list("clusters list").is_empty());
    });
}

#[test]
fn a_port_in_use_gives_one_error_and_changes_nothing() {
    lab_test(&["nft"], |lab| {
        let host = &lab.gateway_host;
        let before = network_state(host);
        let run = |command: &str| {
            host.sh(&format!(
                "{} {command} --data-dir data --advertise {GATEWAY}",
                sandbox::postern().display()
            ))
        };
        let gateway = format!(
            "gateway --hub {HUB}:7443 --hub-pin sha256:{} --token x",
            "0".repeat(64)
        );
        for (address, flag) in [
            ("0.0.0.0:7443", "--node-listen"),
            ("127.0.0.1:8443", "--operator-listen"),
        ] {
            let _taken = host.inside(|| TcpListener::bind(address).unwrap());
            for command in ["hub", "serve"] {
                assert_one_error(
                    &run(command),
                    1,
                    &format!("cannot listen on TCP {address} ({flag}): Address already in use"),
                );
            }
        }
        let _taken = host.inside(|| UdpSocket::bind("0.0.0.0:51820").unwrap());
        for command in [&gateway, "serve"] {
            assert_one_error(
                &run(command),
                1,
                "UDP 0.0.0.0:51820 (--wireguard-listen): Address already in use",
            );
        }
        assert!(!host.path("data").exists() && network_state(host) == before);
    });
}

#[test]
fn a_gateway_or_an_agent_that_lacks_a_capability_names_it() {
    lab_test(&["nft"], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        let before = network_state(&lab.gateway_host);
        for (dropped, named) in [
            ("-net_admin", "lacks CAP_NET_ADMIN"),
            ("-net_bind_service", "lacks CAP_NET_BIND_SERVICE"),
        ] {
            let mut command = lab.gateway_host.command("setpriv");
            let output = Output::of(
                command
                    .args(["--bounding-set", dropped])
                    .arg(sandbox::postern())
                    .args(lab.gateway_arguments()),
            );
            assert_eq!(output.code, Some(1));
            assert_has(output.stderr.lines().last().unwrap(), named);
            assert_eq!(network_state(&lab.gateway_host), before);
        }
        let host = lab.machine();
        let mut command = lab.agent_command(
            &host,
            "site",
            "hosts",
            &["setpriv", "--bounding-set", "-net_admin"],
        );
        host.start("agent", &mut command)
            .wait_for_log("lacks CAP_NET_ADMIN");
    });
}

#[test]
fn a_gateway_behind_a_firewall_that_drops_forwarding_names_it() {
    lab_test(&["nft"], |lab| {
        // What Docker leaves.
        lab.gateway_host
            .sh("nft 'table ip filter { chain FORWARD { type filter hook forward priority 0; policy drop; }; }'")
            .ok();
        lab.start_hub();
        lab.apply(HOSTS).ok();
        lab.launch_gateway();
        let (host, _agent) = lab.join_host("site", "hosts");
        let problem = || {
            lab.list("gateways list")[0]["problem"]
                .as_str()
                .unwrap_or_default()
                .to_owned()
        };
        lab.gateway.as_ref().unwrap().wait_for_log(
            "another firewall drops forwarded packets (chain FORWARD of table filter)",
        );
        wait_until("the operator sees it", || problem().contains("DOCKER-USER"));

        lab.gateway_host
            .sh("for way in iifname oifname; do nft add rule ip filter FORWARD $way postern-gw0 accept; done")
            .ok();
        assert_downloads(&host, 1000);
        wait_until("the problem is gone", || problem().is_empty());

        // What firewalld leaves: it accepts by default, and its last rule does not.
        lab.gateway_host.sh("nft 'delete table ip filter; table inet fw { chain late { type filter hook forward priority 10; reject; }; }'").ok();
        wait_until("it is seen from the traffic", || {
            // curl is refused (7) or times out (28), depending on whether the firewall's ICMP error reaches the node.
            let code = host.curl(&with_name_at("files.example.com", FILES)).code;
            matches!(code, Some(7 | 28)) && problem().contains("chain late of table fw")
        });
    });
}

#[test]
fn a_hub_refuses_a_store_whose_key_is_missing_or_wrong_and_can_replace_a_lost_admin_file() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        let host = lab.hub_host.clone();
        let hub = format!(
            "{} hub --data-dir data --advertise {HUB} --operator-listen 0.0.0.0:8443",
            sandbox::postern().display()
        );
        assert_one_error(
            &host.sh(&format!(
                "{} --node-listen 127.0.0.1:1",
                hub.replace("8443", "2")
            )),
            1,
            "another Postern process",
        );
        lab.hub.take().unwrap().terminate();

        host.sh(
            "mv data/secrets.key kept.key; cp data/admin.yaml old.yaml; printf %064d 1 > wrong.key",
        )
        .ok();
        assert_one_error(&host.sh(&hub), 1, "secrets.key is missing");
        assert_one_error(
            &host.sh(&format!("{hub} --secrets-key-file wrong.key")),
            1,
            "not the key that this store was made with",
        );
        assert_one_error(
            &host.sh(&format!(
                "{hub} --secrets-key-file kept.key --tunnel-range 100.64.0.0/16"
            )),
            1,
            "cannot change",
        );
        let running = host.start(
            "hub",
            host.command("sh").args([
                "-c",
                &format!("exec {hub} --secrets-key-file kept.key --new-admin"),
            ]),
        );
        running.wait_for_log("the hub is ready");
        assert_eq!(lab.list("clusters list").len(), 1);
        assert_one_error(
            &lab.cli("clusters list --config hub/old.yaml"),
            1,
            "does not know this user's token",
        );
    });
}
