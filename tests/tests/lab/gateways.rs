//! Several gateways: failing over, sharing grants, draining and spreading; restarts, and the soak.

use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied, with_name_at};
use postern_lab::internet::{self, OTHER};
use postern_lab::pair::{Fault, Pair};
use postern_lab::{
    Host, Lab, Process, RESOLVER, lab_test, on_router, soak, wait_until, wireguard, within,
};

use crate::{
    assert_downloads, assert_has, assert_slow_download_completes, hosts_with, one_host,
    wait_for_reset,
};

pub const FILES: &str = "files.example.com";

/// Starts two gateways and a node that has resolved [`FILES`]. The number is the gateway that the node prefers.
pub fn start(lab: &mut Lab) -> (Pair, Host, Process, usize) {
    lab.start(&hosts_with(&["host: \"*.wild.example.com\""]));
    let pair = Pair::start(lab);
    let (node, agent) = lab.join_host("site", "hosts");
    node.sh(&format!("getent ahostsv4 {FILES}")).ok();
    let preferred = pair.preferred(lab);
    wait_until_through(preferred, &node, FILES);
    (pair, node, agent, preferred)
}

fn connect(node: &Host, name: &str) -> Option<usize> {
    Pair::connect(node, name, Duration::from_secs(2))
}

pub fn wait_until_through(gateway: usize, node: &Host, name: &str) {
    wait_until(
        &format!("{name} is reached through gateway {gateway}"),
        || connect(node, name) == Some(gateway),
    );
}

#[test]
fn with_the_hub_down_a_node_leaves_a_killed_a_cut_off_and_a_stranded_gateway_and_comes_back() {
    lab_test(&["nft"], |lab| {
        let (mut pair, node, _agent, preferred) = start(lab);
        lab.kill_hub();
        for fault in [Fault::Kill, Fault::Partition, Fault::Uplink] {
            let [before, during] = ["before", "during"]
                .map(|when| format!("{when}-{fault:?}.wild.example.com").to_lowercase());
            node.sh(&format!("getent ahostsv4 {before}")).ok();
            pair.0[preferred].inject(fault);
            wait_until_through(1 - preferred, &node, &before);
            let resolved = with_name_at(&before, internet::FILES);
            let unresolved = with_name_at("unresolved.wild.example.com", internet::FILES);
            let control = Evidence::Control(&node, &resolved);
            assert_denied(&node, &unresolved, Denial::Hello, control);
            assert_denied(
                &node,
                &format!("-k https://{OTHER}/"),
                Denial::Connect,
                control,
            );

            node.sh(&format!("getent ahostsv4 {during}")).ok();
            if let Fault::Uplink = fault {
                pair.0[preferred]
                    .process
                    .wait_for_log("it has lost its way out");
            }
            pair.0[preferred].recover(fault);
            wait_until_through(preferred, &node, &during);
        }
    });
}

#[test]
fn a_drained_gateway_finishes_its_download_and_gets_nothing_new_until_that_is_undone() {
    lab_test(&[], |lab| {
        const SECONDS: u64 = 15;
        let (pair, node, _agent, preferred) = start(lab);
        let id = |index: usize| pair.0[index].id();
        let listed = || {
            lab.list("gateways list")
                .into_iter()
                .find(|it| it["id"] == id(preferred))
                .unwrap()
        };
        let download = node.start_slow_download(SECONDS, "");
        wait_until("its flow is counted", || listed()["open_flows"] != 0);

        lab.cli(&format!("gateways drain {}", id(preferred))).ok();
        assert_has(
            &lab.cli(&format!("gateways drain {}", id(1 - preferred)))
                .stderr,
            "its nodes could not move",
        );
        wait_until_through(1 - preferred, &node, FILES);
        assert_slow_download_completes(&node, download, SECONDS);
        wait_until("it is empty", || {
            listed()["open_flows"] == 0 && listed()["draining"] == true
        });

        lab.cli(&format!("gateways drain {} --undo", id(preferred)))
            .ok();
        wait_until_through(preferred, &node, FILES);
        assert_has(&lab.cli("audit").ok(), "gateway drained");

        // A gateway that is removed is cut off from the others' grants too.
        lab.cli(&format!("gateways remove {} --yes", id(preferred)))
            .ok();
        wait_until_through(1 - preferred, &node, FILES);
        let sockets = || {
            pair.0[1 - preferred]
                .host
                .sh("ss -Htn state established | grep :51820 || true")
                .ok()
        };
        wait_until("they share nothing", || sockets().is_empty());
    });
}

#[test]
fn a_restarted_gateway_calls_back_an_idle_agent_and_an_idle_stock_peer() {
    lab_test(&["nft", "wg", "wireguard-go"], |lab| {
        let ((node, _agent), laptop) = (one_host(lab, &[]), lab.machine());
        let (private, public) = wireguard::key_pair(&laptop);
        let file = lab
            .cli(&format!(
                "peers add laptop --cluster site --pool hosts --public-key {public}"
            ))
            .ok();
        let value = |key: &str| {
            file.lines()
                .find_map(|line| line.strip_prefix(&format!("{key} = ")))
                .unwrap()
        };
        let (key, endpoint) = (value("PublicKey"), value("Endpoint"));
        let config = format!(
            "[Interface]\nPrivateKey={private}\n[Peer]\nPublicKey={key}\nEndpoint={endpoint}\nAllowedIPs=0.0.0.0/0"
        );
        let _stock = wireguard::start(Some("wireguard-go"), &laptop, &config, value("Address"));
        laptop
            .sh(&format!(
                "for to in {RESOLVER} 198.51.100.0/24; do ip route add $to dev {}; done",
                laptop.name
            ))
            .ok();
        laptop.set_resolver(RESOLVER);
        [&node, &laptop]
            .iter()
            .for_each(|host| assert_downloads(host, 1000));
        let saved = || {
            std::fs::read_to_string(lab.gateway_host.path("data/whereabouts")).unwrap_or_default()
        };
        wait_until("it has saved where both are", || {
            saved().lines().count() == 2
        });

        // With their own handshakes lost, only the gateway's can bring them back.
        let rule = "udp dport 51820 @th,64,8 1 drop";
        on_router(&format!(
            "nft 'table ip fault {{ chain calls {{ type filter hook forward priority 0; {rule}; }}; }}'"
        ));
        let tunnels = |lab: &Lab| {
            lab.list("nodes list")
                .iter()
                .filter(|node| node["tunnel_up"] == true)
                .count()
        };
        for is_graceful in [false, true] {
            let mut gateway = lab.gateway.take().unwrap();
            if is_graceful {
                _ = gateway.terminate()
            } else {
                gateway.kill()
            }
            wait_until("the hub shows none up", || tunnels(lab) == 0);
            lab.start_gateway(&[]);
            wait_until("the hub shows both up", || tunnels(lab) == 2);
            [&node, &laptop]
                .iter()
                .for_each(|host| assert_downloads(host, 1000));
        }
    });
}

#[test]
fn downloads_are_reset_and_their_records_closed_when_a_killed_gateway_is_back_or_is_given_up() {
    lab_test(&["nft"], |lab| {
        let (mut pair, node, _agent, preferred) = start(lab);
        let open = || {
            lab.list("flows")
                .into_iter()
                .filter(|flow| flow["open"] == true)
                .count()
        };
        let lost = || {
            lab.list("flows")
                .into_iter()
                .filter(|flow| flow["ended_by"] == "gateway-lost")
                .count()
        };
        for (comes_back, round) in [(true, 1), (false, 2)] {
            wait_until_through(preferred, &node, FILES);
            wait_until("no flow is open", || open() == 0);
            let mut download = node.start_slow_download(300, "");
            wait_until("its record is open", || open() == 1);
            pair.0[preferred].inject(Fault::Kill);
            if comes_back {
                pair.0[preferred].recover(Fault::Kill);
            } else {
                wait_until_through(1 - preferred, &node, FILES);
            }
            wait_for_reset(&mut download);
            if !comes_back {
                lab.cli(&format!("gateways remove {} --yes", pair.0[preferred].id()))
                    .ok();
            }
            wait_until("its record is closed", || lost() == round);
        }
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_gateway_takes_policies_of_over_128_mib_in_all() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        lab.gateway.take().unwrap().terminate();
        let long = ["x".repeat(60), "y".repeat(60), "z".repeat(60)].join(".");
        let rules: String = (0..15_000)
            .map(|rule| format!("  - host: n{rule}.{long}.example\n"))
            .collect();
        for cluster in 0..38 {
            lab.apply(&format!(
                "name: c{cluster}\npools: {{name: hosts, role: host}}\negress:\n  allow:\n{rules}"
            ))
            .ok();
        }
        lab.launch_gateway();
        let saved = || {
            lab.gateway_host
                .path("data/snapshot.pb")
                .metadata()
                .unwrap()
                .len()
        };
        within(Duration::from_secs(300), "it has them all", || {
            (saved() > 128 << 20).then_some(())
        });
        assert_downloads(&host, 1000);
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_short_soak_has_no_wrong_byte_and_leaks_no_packet_and_no_descriptor() {
    lab_test(&["nft"], |lab| {
        let outcome = soak::run_in(lab, Duration::from_secs(40));
        assert!(outcome.has_passed(), "{outcome}");
    });
}
