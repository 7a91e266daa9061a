//! Several gateways: failing over, sharing grants, draining and spreading.

use std::time::Duration;

use postern_lab::internet::OTHER;
use postern_lab::pair::{Fault, Pair};
use postern_lab::{Host, Lab, Process, eventually, lab_test, wait_until};

use crate::{assert_has, assert_slow_download_completes, hosts_with};

const FILES: &str = "files.example.com";

/// With a node that has resolved the files' name, and which gateway that node prefers.
fn start(lab: &mut Lab) -> (Pair, Host, Process, usize) {
    lab.start(&hosts_with(&["host: \"*.wild.example.com\""]));
    let pair = Pair::start(lab);
    let (node, agent) = lab.join_host("site", "hosts");
    node.sh(&format!("getent ahostsv4 {FILES}")).ok();
    let preferred = eventually("it connects", || connect(&node, FILES));
    (pair, node, agent, preferred)
}

fn connect(node: &Host, name: &str) -> Option<usize> {
    Pair::connect(node, name, Duration::from_secs(2))
}

fn wait_until_through(gateway: usize, node: &Host, name: &str) {
    wait_until(&format!("{name} is reached through gateway {gateway}"), || connect(node, name) == Some(gateway));
}

#[test]
fn with_the_hub_down_a_node_leaves_a_killed_a_cut_off_and_a_stranded_gateway_and_comes_back() {
    lab_test(&["nft"], |lab| {
        let (mut pair, node, _agent, preferred) = start(lab);
        lab.kill_hub();
        for fault in [Fault::Kill, Fault::Partition, Fault::Uplink] {
            let [before, during] =
                ["before", "during"].map(|when| format!("{when}-{fault:?}.wild.example.com").to_lowercase());
            node.sh(&format!("getent ahostsv4 {before}")).ok();
            pair.0[preferred].suffer(fault);
            wait_until_through(1 - preferred, &node, &before);
            assert_eq!(connect(&node, "unresolved.wild.example.com"), None);
            assert_eq!(node.curl(&format!("-k https://{OTHER}/")).code, Some(7));

            node.sh(&format!("getent ahostsv4 {during}")).ok();
            if let Fault::Uplink = fault {
                pair.0[preferred].process.wait_for_log("it has lost its way out");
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
        let id = |index: usize| pair.0[index].host.sh("cat data/gateway.id").ok().trim().to_owned();
        let listed = || lab.list("gateways list").into_iter().find(|it| it["id"] == id(preferred)).unwrap();
        let download = node.start_slow_download(SECONDS, "");
        wait_until("its flow is counted", || listed()["open_flows"] != 0);

        lab.cli(&format!("gateways drain {}", id(preferred))).ok();
        assert_has(&lab.cli(&format!("gateways drain {}", id(1 - preferred))).stderr, "its nodes could not move");
        wait_until_through(1 - preferred, &node, FILES);
        assert_slow_download_completes(&node, download, SECONDS);
        wait_until("it is empty", || listed()["open_flows"] == 0 && listed()["draining"] == true);

        lab.cli(&format!("gateways drain {} --undo", id(preferred))).ok();
        wait_until_through(preferred, &node, FILES);
        assert_has(&lab.cli("audit").ok(), "gateway drained");

        // A gateway that is removed is cut off from the others' grants too.
        lab.cli(&format!("gateways remove {} --yes", id(preferred))).ok();
        wait_until_through(1 - preferred, &node, FILES);
        let sockets = || pair.0[1 - preferred].host.sh("ss -Htn state established | grep :51820 || true").ok();
        wait_until("they share nothing", || sockets().is_empty());
    });
}
