//! What flannel and Cilium need of a node's routes. Neither can be had here, so each test asks the kernel as they do.

use postern_lab::on_router as sh;
use postern_lab::{lab_test, wait_until};

use crate::{AWS, assert_downloads, assert_has, worker};

#[test]
fn with_no_router_a_node_has_a_default_route_and_a_route_to_its_services() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        let defaults = || node.host.sh("ip route show default").ok();
        assert_eq!(defaults().lines().count(), 1);

        node.host
            .sh("ip route add 10.10.0.0/24 via 10.20.0.1 onlink dev eth0; ip route delete default")
            .ok();

        wait_until("flannel would find its link", || {
            defaults().starts_with("default dev eth0")
        });
        assert_has(&node.host.sh("ip route get 10.96.0.1").ok(), "dev eth0");
        assert_has(
            &node.host.sh("ip route get 203.0.113.1").ok(),
            "dev postern0",
        );
        assert_downloads(&node.host, 1000);

        node.host
            .sh("ip route add default via 10.20.0.1 onlink dev eth0")
            .ok();
        wait_until("the router's is the only one", || {
            defaults().lines().count() == 1
        });
    });
}

#[test]
fn a_reply_from_bpf_stays_off_the_tunnel_and_neither_a_mark_nor_a_forged_source_does() {
    lab_test(&["nft"], |lab| {
        lab.start(AWS);
        lab.let_the_router_out();
        let node = worker(lab);
        let pod = node.host.add_pod();
        node.host
            .sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
            .ok();
        // As `bpf_fib_lookup` asks: for a packet that came in on a link, and has no mark.
        let route_from = |source: &str| {
            node.host
                .sh(&format!("ip route get 203.0.113.1 from {source} iif cni0"))
                .ok()
        };
        assert_has(&route_from("10.20.0.99"), "dev eth0");
        assert_has(&route_from(&pod.address.to_string()), "dev postern0");

        sh("nft 'add table ip watch; add chain ip watch out { type filter hook prerouting priority 0; };
                 add rule ip watch out iifname net20 ip daddr != 10.0.0.0/8 counter'");
        // Cilium marks each packet of a cluster whose id is 16 so.
        for hook in ["prerouting", "output"] {
            let kind = if hook == "output" { "route" } else { "filter" };
            let chain =
                format!("add chain ip cilium {hook} {{ type {kind} hook {hook} priority -150; }}");
            node.host.sh(&format!("nft 'add table ip cilium; {chain}; add rule ip cilium {hook} meta mark set 0xf10'")).ok();
        }
        assert_downloads(&pod, 1000);
        assert_downloads(&node.host, 1000);
        node.host.sh("nft delete table ip cilium").ok();
        pod.sh("ip address add 10.20.0.99/32 dev eth0").ok();
        pod.curl("--interface 10.20.0.99 --max-time 1 http://203.0.113.1");
        assert_has(&sh("nft list table ip watch"), "packets 0 ");
    });
}
