//! No part needs to write in order to forward, and what could not be written is never taken for current.

use postern_lab::denial::{Denial, Evidence, assert_denied, wait_until_denied};
use postern_lab::disk::Disk;
use postern_lab::internet::OTHER;
use postern_lab::pair::Pair;
use postern_lab::{Lab, lab_test, wait_until};

use crate::gateways::{FILES, wait_until_through};
use crate::{HOSTS, assert_downloads, assert_has, hosts_with, one_host};

fn problem(lab: &Lab) -> String {
    lab.list("gateways list")[0]["problem"]
        .as_str()
        .unwrap_or_default()
        .into()
}

#[test]
fn a_rule_that_was_removed_while_the_disk_was_full_never_comes_back() {
    lab_test(&[], |lab| {
        let disk = Disk::mount(&lab.gateway_host.path("data"));
        let (node, _agent) = one_host(lab, &[&format!("{{cidr: {OTHER}, ports: 80}}")]);
        let url = format!("http://{OTHER}/");
        let snapshot = lab.gateway_host.path("data/snapshot.pb");
        let is_saved = |text: &str| {
            String::from_utf8_lossy(&std::fs::read(&snapshot).unwrap_or_default()).contains(text)
        };
        wait_until("it is saved", || {
            is_saved("hosts-") && node.curl(&url).succeeded()
        });

        // Larger than the room that the old file gives back.
        let rules: Vec<String> = (0..500)
            .map(|number| format!("host: n{number}.example"))
            .collect();
        disk.fill();
        lab.apply(&hosts_with(
            &rules.iter().map(String::as_str).collect::<Vec<_>>(),
        ))
        .ok();
        wait_until_denied(
            &node,
            &url,
            Denial::Connect,
            Evidence::FlowRecord(lab, "no-grant"),
        );
        wait_until("the failure is shown", || {
            problem(lab).contains("snapshot.pb: No space left")
        });
        assert_eq!(lab.gateway_host.readiness(), "ok\n");

        lab.gateway.take().unwrap().kill();
        lab.kill_hub();
        disk.free();
        let (gateway, is_closed) = (
            lab.launch_gateway(),
            "nothing passes until the hub sends them",
        );
        gateway.wait_for_log(is_closed);
        assert_denied(
            &node,
            &url,
            Denial::Dropped,
            Evidence::Log(gateway, is_closed),
        );

        disk.fill();
        lab.start_hub();
        wait_until("it serves with nothing saved", || {
            node.curl("https://files.example.com/").succeeded()
        });
        disk.free();
        wait_until("the save is tried again", || {
            is_saved("n499.example") && problem(lab).is_empty()
        });
    });
}

#[test]
fn on_full_disks_a_gateway_and_an_agent_restart_and_forward_with_the_hub_down() {
    lab_test(&[], |lab| {
        let node = lab.machine();
        let disks =
            [lab.gateway_host.path("data"), node.path("agent")].map(|folder| Disk::mount(&folder));
        lab.start(&hosts_with(&["host: \"*.wild.example.com\""]));
        let mut command = lab.agent_command(&node, "site", "hosts", &[]);
        let mut agent = node.start("agent", &mut command);
        agent.wait_for_log(" is up at ");
        assert_downloads(&node, 1000);
        lab.kill_hub();

        for round in 0..2 {
            disks.iter().for_each(Disk::fill);
            assert_eq!(
                [lab.gateway.take().unwrap().terminate(), agent.terminate()],
                [Some(0); 2]
            );
            disks.iter().for_each(Disk::fill);
            lab.start_gateway(&["--flow-log", "data/flows.json"]);
            agent = node.start("agent", &mut command);
            agent.wait_for_log("the tunnel is up");
            node.curl(&format!("https://n{round}.wild.example.com/"))
                .ok();
            lab.gateway
                .as_ref()
                .unwrap()
                .wait_for_log("cannot write the flow log data/flows.json");
        }
        let metrics = lab.gateway_host.curl("http://127.0.0.1:9464/metrics").ok();
        assert!(!metrics.contains(r#"lost_records_total{to="file"} 0"#));
        assert_has(&metrics, r#"postern_gateway_lost_records_total{to="file"}"#);
    });
}

#[test]
fn an_agent_on_a_full_disk_follows_a_drain_and_saves_that_once_there_is_room() {
    lab_test(&["nft"], |lab| {
        lab.start(HOSTS);
        let (pair, node) = (Pair::start(lab), lab.machine());
        let disk = Disk::mount(&node.path("agent"));
        let agent = node.start("agent", &mut lab.agent_command(&node, "site", "hosts", &[]));
        agent.wait_for_log(" is up at ");
        assert_downloads(&node, 1000);
        let (preferred, saved) = (pair.preferred(lab), || {
            std::fs::read(node.path("agent/tunnel.pb")).unwrap()
        });
        let before = saved();

        disk.fill();
        lab.cli(&format!("gateways drain {}", pair.0[preferred].id()))
            .ok();
        agent.wait_for_log("tunnel.pb: No space left");
        wait_until_through(1 - preferred, &node, FILES);
        disk.free();
        wait_until("it is saved", || saved() != before);
    });
}

#[test]
fn records_that_the_hub_cannot_store_are_counted_as_dropped() {
    lab_test(&[], |lab| {
        let disk = Disk::mount(&lab.hub_host.path("data"));
        let (node, _agent) = one_host(lab, &[]);
        disk.fill();
        wait_until("some are counted", || {
            assert_downloads(&node, 1);
            lab.list("gateways list")[0]["dropped_records"] != 0
        });
    });
}
