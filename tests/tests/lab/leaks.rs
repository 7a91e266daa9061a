//! Nothing but the tunnel passes, whatever other programs do to the kernel's rules.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::internet::{ECHO_PORT, FILES, OTHER};
use postern_lab::intruders::Intruders;
use postern_lab::{Lab, lab_test, wait_until, within};
use postern_tunnel::net::node::Deletions;
use tokio::time::timeout;

use crate::{HOSTS, assert_downloads, network_state, one_host};

#[test]
fn a_gateway_is_no_router_through_any_order_of_flushes_crashes_and_restarts() {
    lab_test(&["nft"], |lab| {
        let site = lab.gateway_host.clone();
        // As netplan and VPNs add them.
        site.sh("ip rule add priority 100 lookup main").ok();
        let before = network_state(&site);
        lab.internet.watch_for_leaks();
        let intruders = Intruders::start([lab.neighbour_of(&site)]);
        let (node, _agent) = one_host(
            lab,
            &[&format!(
                "{{cidr: {FILES}, ports: {ECHO_PORT}, protocol: udp}}"
            )],
        );
        let new_udp_flow = || {
            node.inside(|| {
                UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.send_to(b"?", (FILES, ECHO_PORT))
            })
        };
        for step in
            "flush kill flush start flush rules kill start kill flush start stop flush start"
                .split(' ')
        {
            match step {
                "flush" => drop(site.sh("nft flush ruleset").ok()),
                "rules" => {
                    site.sh("ip rule delete priority 5 || true").ok();
                    lab.gateway
                        .as_ref()
                        .unwrap()
                        .wait_for_log("another program undid forwarding");
                }
                "kill" => lab.gateway.take().unwrap().kill(),
                "stop" => assert_eq!(lab.gateway.take().unwrap().terminate(), Some(0)),
                _ => {
                    lab.start_gateway(&[]);
                    wait_until("the node is back", || {
                        node.curl("https://files.example.com/").succeeded()
                    });
                }
            }
            new_udp_flow().unwrap();
            intruders.persist();
            assert_eq!(lab.internet.leaked_packets(), 0, "after {step}");
        }
        assert_eq!(
            (
                lab.gateway.take().unwrap().terminate(),
                network_state(&site)
            ),
            (Some(0), before)
        );

        site.sh("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
        wait_until("plain forwarding does let them out", || {
            lab.internet.leaked_packets() > 0
        });
    });
}

#[test]
fn a_host_that_its_administrator_has_made_a_router_stays_one_and_one_that_an_older_gateway_left_so_does_not()
 {
    lab_test(&["nft"], |lab| {
        let site = lab.gateway_host.clone();
        lab.internet.watch_for_leaks();
        let intruders = Intruders::start([lab.neighbour_of(&site)]);
        let is_a_router = |lab: &Lab| {
            let before = lab.internet.leaked_packets();
            intruders.persist();
            lab.internet.leaked_packets() > before
        };
        lab.start(HOSTS);
        lab.gateway.take().unwrap().kill();
        site.sh("echo 1 > /proc/sys/net/ipv4/ip_forward").ok();
        lab.start_gateway(&[]);
        assert!(is_a_router(lab));
        let uplink = site.sh("ip route show default | cut -d ' ' -f 5").ok();
        let setting = format!("net/ipv4/conf/{}/forwarding", uplink.trim());
        site.sh(&format!("echo 0 > /proc/sys/{setting}")).ok();
        wait_until("the gateway says why", || {
            site.readiness().contains(&setting.replace('/', "."))
        });
        site.sh(&format!("echo 1 > /proc/sys/{setting}")).ok();

        lab.gateway.take().unwrap().kill();
        let chain = "chain forward-nothing-else { type filter hook forward priority 0; drop; }";
        site.sh(&format!("nft 'table inet postern-gateway {{ {chain}; }}'"))
            .ok();
        lab.start_gateway(&[]);
        assert!(!is_a_router(lab));
        assert_downloads(&lab.join_host("site", "hosts").0, 1000);
    });
}

#[test]
fn a_node_with_another_way_out_mends_its_deleted_rules_routes_and_firewall() {
    lab_test(&["nft"], |lab| {
        lab.let_the_router_out();
        let (node, agent) = one_host(lab, &[]);
        let state = || network_state(&node);
        let whole = state();
        for (damage, round) in [
            "ip rule delete priority 32610",
            "ip route flush table 7443",
            "ip link set postern0 down",
            "ip address flush dev postern0 scope global",
            "nft flush ruleset",
        ]
        .into_iter()
        .zip(1..)
        {
            node.sh(damage).ok();
            // Far less than the minute after which the whole set-up is repeated.
            within(Duration::from_secs(20), damage, || {
                (state() == whole).then_some(())
            });
            assert!(agent.log().matches("they are back now").count() >= round);
            let control = Evidence::Control(&node, "https://files.example.com/");
            assert_denied(&node, &format!("http://{OTHER}/"), Denial::Connect, control);
            assert_downloads(&node, 1000);
        }
    });
}

#[test]
fn the_kernel_tells_an_agent_of_a_deleted_rule_or_route_and_not_of_a_pods_route() {
    lab_test(&[], |lab| {
        let node = lab.machine();
        for (what, is_told) in [
            ("rule VERB priority 32610 lookup 7443", true),
            ("route VERB blackhole default table 7443", true),
            ("route VERB blackhole 10.244.0.0/24", false),
        ] {
            node.sh(&format!("ip {}", what.replace("VERB", "add"))).ok();
            node.block_on(async {
                let deletions = Deletions::watch().unwrap();
                node.sh(&format!("ip {}", what.replace("VERB", "delete")))
                    .ok();
                let deadline = if is_told {
                    Duration::from_secs(60)
                } else {
                    Duration::from_millis(200)
                };
                assert_eq!(
                    timeout(deadline, deletions.next()).await.is_ok(),
                    is_told,
                    "{what}"
                );
            });
        }
    });
}
