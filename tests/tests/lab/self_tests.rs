//! A gateway that is broken mends itself, or says what is wrong and lets its nodes go until it is well again.

use postern_lab::pair::Fault;
use postern_lab::{eventually, lab_test, wait_until};

use crate::gateways::{FILES, start, wait_until_through};
use crate::{HOSTS, assert_downloads, assert_has, one_host};

#[test]
fn a_gateway_mends_its_forwarding_its_device_and_its_route() {
    lab_test(&["nft"], |lab| {
        lab.gateway_host
            .sh("echo 1 > /proc/sys/net/ipv4/ip_forward")
            .ok();
        let (node, _agent) = one_host(lab, &[]);
        for (damage, mended) in [
            ("echo 0 > /proc/sys/net/ipv4/ip_forward", "forwarding"),
            (
                "ip route delete 198.18.0.0/15",
                "the route to the tunnel range",
            ),
            ("ip link set postern-gw0 down", "the tunnel's device"),
            ("ip address flush dev postern-gw0", "the tunnel's device"),
            (
                "echo 0 > /proc/sys/net/ipv4/conf/eth1/forwarding",
                "forwarding",
            ),
        ] {
            lab.gateway_host.sh(damage).ok();
            lab.gateway
                .as_ref()
                .unwrap()
                .wait_for_log(&format!("another program undid {mended}"));
            assert_downloads(&node, 1000);
        }
    });
}

#[test]
fn with_no_node_at_all_a_gateway_finds_each_fault_and_finds_it_gone() {
    lab_test(&["nft"], |lab| {
        lab.start(HOSTS);
        let site = &lab.gateway_host;
        let table = |hook: &str| {
            format!("nft 'table ip fault {{ chain lose {{ type filter hook {hook} drop; }}; }}'")
        };
        for (damage, repair, problem) in [
            (
                table("forward priority 0;"),
                "nft flush ruleset",
                "drops forwarded packets (chain lose of table fault)",
            ),
            (
                table("input priority 0; udp sport 53"),
                "nft flush ruleset",
                "resolver 198.51.100.53:53 does not answer",
            ),
            (
                "ip route delete default".into(),
                "ip route add default via 203.0.113.254",
                "it has no route out",
            ),
        ] {
            site.sh(&damage).ok();
            wait_until(problem, || site.readiness().contains(problem));
            assert_has(&site.curl("http://127.0.0.1:9464/readyz").stderr, "503");
            lab.gateway.as_ref().unwrap().wait_for_log(problem);
            let listed = || lab.list("gateways list").remove(0);
            wait_until("the hub knows", || {
                listed()["ready"] == false && listed()["problem"].to_string().contains(problem)
            });
            site.sh(repair).ok();
            wait_until("it is well", || {
                site.readiness() == "ok\n" && listed()["problem"].is_null()
            });
        }
    });
}

#[test]
fn a_node_leaves_a_gateway_whose_replies_are_dropped_or_whose_upstream_is_silent_and_comes_back() {
    lab_test(&["nft"], |lab| {
        let (mut pair, node, _agent, preferred) = start(lab);
        for fault in [Fault::RepliesDropped, Fault::SilentUpstream] {
            pair.0[preferred].inject(fault);
            wait_until_through(1 - preferred, &node, FILES);
            node.curl(&format!("https://{fault:?}.wild.example.com/"))
                .ok();
            assert_has(
                &pair.0[preferred].host.readiness(),
                "the gateway does not forward",
            );
            pair.0[preferred].recover(fault);
            wait_until_through(preferred, &node, FILES);
        }
    });
}

#[test]
fn a_failed_look_up_of_an_allowed_name_has_a_record_and_shows_in_the_metrics() {
    lab_test(&["nft"], |lab| {
        let (node, _agent) = one_host(lab, &[]);
        let rule = "chain in { type filter hook input priority 0; udp dport 53 reject; }";
        lab.internet
            .host
            .sh(&format!("nft 'table ip fault {{ {rule}; }}'"))
            .ok();
        assert_eq!(node.curl("https://files.example.com/").code, Some(6));
        let record = eventually("it is logged", || lab.list("flows").pop());
        assert_eq!(
            (&record["host"], &record["code"]),
            (&FILES.into(), &"look-up-failed".into())
        );
        assert_has(
            &lab.cli("flows").ok(),
            "the upstream resolver 198.51.100.53:53 cannot be reached",
        );
        let metrics = || lab.gateway_host.curl("http://127.0.0.1:9464/metrics").ok();
        assert_has(
            &metrics(),
            r#"postern_gateway_dns_queries_total{outcome="failed"}"#,
        );
        wait_until("the upstream is shown as down", || {
            metrics().contains(r#"postern_gateway_dns_upstream_up{upstream="198.51.100.53:53"} 0"#)
        });
    });
}
