//! Revocations, restarts, reboots and kills.

use std::io::{Read, Write};
use std::net::TcpStream;

use postern_lab::aws::Launch;
use postern_lab::denial::{Denial, Evidence, assert_denied, wait_until_denied, with_name_at};
use postern_lab::internet::{ECHO_PORT, FILES};
use postern_lab::{RESOLVER, lab_test, wait_until};

use crate::{
    AWS, HOSTS, assert_downloads, assert_has, assert_slow_download_completes, one_host,
    wait_for_reset, worker,
};

#[test]
fn revoking_a_node_ends_its_traffic_for_good() {
    lab_test(&[], |lab| {
        lab.start(&format!(
            "{AWS}    - {{cidr: {FILES}, ports: [{ECHO_PORT}]}}\n"
        ));
        let (node, bystander) = (worker(lab), worker(lab));
        let mut idle = node
            .host
            .inside(|| TcpStream::connect((FILES, ECHO_PORT)).unwrap());
        idle.write_all(b"?")
            .and_then(|()| idle.read_exact(&mut [0]))
            .unwrap();
        let _busy = node.host.start_slow_download(300, "");
        let mut goes_on = bystander.host.start_slow_download(20, "");
        assert_eq!(
            lab.cli(&format!("nodes revoke {}", node.id)).code,
            Some(2),
            "it asks first"
        );

        let revoked = lab.cli(&format!("nodes revoke {} --yes", node.id));
        let open = || {
            lab.internet
                .host
                .sh("ss -Htn state established '( sport = :443 or sport = :7 )'")
                .ok()
                .lines()
                .count()
        };
        wait_until("only one connection is open at the server", || open() == 1);
        assert!(
            goes_on.is_running(),
            "the open connection must be the bystander's"
        );
        let received = || node.host.path("slow").metadata().unwrap().len();
        assert_has(
            &revoked.stderr,
            "tokens and keys in a node's config stay good",
        );
        node.wait_for_console("is revoked, and has no tunnel");
        let before = received();

        // The routes stay, so its traffic finds no other way.
        assert_has(
            &node.host.sh(&format!("ip route get {FILES}")).ok(),
            "dev postern0",
        );
        assert_slow_download_completes(&bystander.host, goes_on, 20);
        assert_eq!(received(), before);
        node.reboot();
        wait_until("it has called again", || {
            node.console().matches("is revoked").count() == 2
        });
        assert_eq!(node.host.sh("ip -4 address show postern0").ok(), "");
    });
}

#[test]
fn the_gateway_enforces_a_revocation_that_the_node_never_hears_of() {
    lab_test(&[], |lab| {
        let (host, agent) = one_host(lab, &[]);
        let mut download = host.start_slow_download(300, "");
        lab.hub_host
            .sh(&format!("ip route add blackhole {}", host.address))
            .ok();
        lab.cli("nodes revoke hosts --yes").ok();
        wait_for_reset(&mut download);
        let (bystander, _other) = lab.join_host("site", "hosts");
        let request = with_name_at("files.example.com", FILES);
        assert_denied(
            &host,
            &request,
            Denial::Dropped,
            Evidence::Control(&bystander, "https://files.example.com/"),
        );
        assert!(!agent.log().contains("revoked"));
    });
}

#[test]
fn a_download_survives_the_agents_restart_at_config_time_and_the_tunnel_returns_after_a_reboot() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        lab.wait_for_node(&node.id, "pending");
        node.status().stalled = true;
        lab.cli(&format!("nodes approve {}", node.id)).ok();
        node.wait_for_console("waiting for Talos to take the config");
        node.host.set_resolver(RESOLVER);
        let pod = node.host.add_pod();
        let mut downloads = [&node.host, &pod].map(|host| (host, host.start_slow_download(10, "")));

        node.status().stalled = false;
        let address = lab.wait_for_node(&node.id, "configured")["tunnel_address"].clone();
        assert!(
            node.status().agent_starts == 2
                && downloads
                    .iter_mut()
                    .all(|(_, download)| download.is_running())
        );
        downloads
            .into_iter()
            .for_each(|(host, download)| assert_slow_download_completes(host, download, 10));

        let calls = lab.aws.cloud().identity_calls;
        node.reboot();
        node.wait_until_healthy();
        assert_downloads(&node.host, 1 << 20);
        assert_eq!(
            lab.wait_for_node(&node.id, "configured")["tunnel_address"],
            address
        );
        assert_eq!(
            lab.aws.cloud().identity_calls,
            calls,
            "it came back by its credential"
        );
    });
}

#[test]
fn killing_the_hub_loses_nothing_that_it_acknowledged_and_egress_goes_on() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        let waiting = lab
            .scale_up("prod", "control", &Launch::group("prod-control"), 1)
            .remove(0);
        lab.wait_for_node(&waiting.id, "pending");
        let (pin, secrets) = (lab.pin(), lab.cli("clusters export-secrets prod").ok());

        // The kill lands among writes.
        let (mut hub, acknowledged) = (lab.hub.take().unwrap(), std::sync::Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while let Ok(token) = serde_json::from_str::<serde_json::Value>(
                    &lab.cli("tokens create --gateway -o json").stdout,
                ) {
                    acknowledged.lock().unwrap().push(token["id"].clone());
                }
            });
            wait_until("some tokens are made", || {
                acknowledged.lock().unwrap().len() >= 5
            });
            lab.cli(&format!("nodes approve {}", waiting.id)).ok();
            hub.kill();
        });

        node.host
            .curl("http://198.18.0.1:5000/v2/registry.k8s.io/etcd/manifests/new")
            .ok();
        assert_downloads(&node.host, 16 << 20);
        let control = Evidence::Control(&node.host, "https://files.example.com/");
        assert_denied(
            &node.host,
            "https://other.example.net/",
            Denial::Lookup,
            control,
        );

        lab.start_hub();
        let stored = lab.list("tokens list");
        assert!(
            acknowledged
                .into_inner()
                .unwrap()
                .iter()
                .all(|id| stored.iter().any(|token| token["id"] == *id))
        );
        assert_eq!(
            (lab.pin(), lab.cli("clusters export-secrets prod").ok()),
            (pin, secrets)
        );
        assert_eq!(lab.cli("clusters get prod").ok(), AWS);
        lab.wait_for_node(&waiting.id, "configured");
        lab.wait_for_node(&node.id, "configured");
    });
}

#[test]
fn with_the_hub_down_an_agent_and_a_killed_gateway_both_come_back_with_peers_policy_and_grants() {
    lab_test(&[], |lab| {
        lab.start(HOSTS);
        let host = lab.machine();
        let mut command = lab.agent_command(&host, "site", "hosts", &[]);
        let mut agent = host.start("agent", &mut command);
        agent.wait_for_log(" is up at ");
        let mut cut = host.start_slow_download(120, "");
        wait_until("the gateway has saved the peer", || {
            lab.gateway_host
                .sh("grep -qa hosts- data/snapshot.pb")
                .succeeded()
        });
        lab.hub.take().unwrap().kill();
        lab.gateway.take().unwrap().kill();
        agent.kill();

        lab.start_gateway(&[]);
        let agent = host.start("agent", &mut command);
        agent.wait_for_log("the tunnel is up; waiting for the hub");
        let asked = lab.internet.zone.queries().len();
        host.curl(&format!(
            "--resolve files.example.com:443:{FILES} https://files.example.com/"
        ))
        .ok();
        assert_eq!(
            lab.internet.zone.queries().len(),
            asked,
            "the grant was loaded, not resolved again"
        );
        let control = Evidence::Control(&host, "https://files.example.com/");
        assert_denied(&host, "https://other.example.net/", Denial::Lookup, control);
        // A connection that the new gateway never judged is reset at the server, not left to hang.
        wait_until("the old connection is gone", || {
            lab.internet
                .host
                .sh("ss -Htn state established sport = :443")
                .ok()
                .is_empty()
        });
        cut.kill();
    });
}

#[test]
fn an_agent_that_starts_before_the_hub_or_a_gateway_says_so_and_waits() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        let host = lab.machine();
        let mut command = lab.agent_command(&host, "site", "hosts", &[]);
        lab.hub.take().unwrap().terminate();
        let agent = host.start("agent", &mut command);
        agent.wait_for_log(
            "waiting for the hub: cannot reach the hub at 10.10.0.10:7443: Connection refused",
        );
        lab.start_hub();
        agent.wait_for_log("waiting for a gateway");
        lab.start_gateway(&[]);
        agent.wait_for_log(" is up at ");
        assert_downloads(&host, 1000);
        assert_eq!(
            agent.log().matches("Connection refused").count(),
            1,
            "a wait is said once"
        );
    });
}

#[test]
fn nodes_move_to_a_gateway_that_takes_the_place_of_a_lost_one() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        let lost = lab.list("gateways list")[0]["id"]
            .as_str()
            .unwrap()
            .to_owned();
        lab.gateway.take().unwrap().kill();
        lab.gateway_host.sh("rm -r data").ok();
        lab.start_gateway(&[]);
        wait_until("the node uses the new gateway", || {
            host.curl("https://files.example.com/").succeeded()
        });
        lab.cli(&format!("gateways remove {lost} --yes")).ok();
        assert_downloads(&host, 1000);

        let serving = lab.list("gateways list")[0]["id"]
            .as_str()
            .unwrap()
            .to_owned();
        lab.cli(&format!("gateways remove {serving} --yes")).ok();
        let is_removed = Evidence::Log(lab.gateway.as_ref().unwrap(), "does not know this gateway");
        wait_until_denied(
            &host,
            &with_name_at("files.example.com", FILES),
            Denial::Dropped,
            is_removed,
        );
    });
}
