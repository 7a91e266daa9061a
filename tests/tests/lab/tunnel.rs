//! The tunnel against a stock WireGuard, without its offloads, on several threads, and over narrow and wide paths.

use std::fs;

use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::internet::{self, OTHER};
use postern_lab::{Host, Output, RESOLVER, lab_test, on_router, sandbox, wait_until, wireguard};

use crate::{HOSTS, assert_downloads, assert_has, assert_slow_download_completes, one_host};

#[track_caller]
fn assert_moves_each_way(host: &Host, len: u64) {
    assert_downloads(host, len);
    let echo = format!(
        "https://files.example.com/bytes/{len} -o file; curl -sS -T file https://files.example.com/sha256; rm file"
    );
    assert_eq!(host.curl(&echo).ok(), internet::digest(len));
}

fn packets_delivered(host: &Host, device: &str) -> u64 {
    let link: serde_json::Value =
        serde_json::from_str(&host.sh(&format!("ip -json -stats link show {device}")).ok())
            .unwrap();
    link[0]["stats64"]["rx"]["packets"].as_u64().unwrap()
}

#[test]
fn wireguard_go_set_up_from_peers_add_moves_256_mib_each_way_under_the_policy() {
    lab_test(&["nft", "wg", "wg-quick", "wireguard-go"], |lab| {
        lab.start(HOSTS);
        let host = lab.machine();
        let (private, public) = wireguard::key_pair(&host);
        let add = format!("peers add laptop --cluster site --pool hosts --public-key {public}");
        let file = lab.cli(&add).ok();
        assert_eq!(lab.cli(&add).ok(), file);
        assert_has(
            &lab.cli(&add.replace("laptop", "twin")).stderr,
            "node laptop has this name or key",
        );

        fs::write(
            host.path("wg0.conf"),
            file.replace("# PrivateKey = ...", &format!("PrivateKey = {private}")),
        )
        .unwrap();
        sandbox::write_script(
            &host.path("bin/resolvconf"),
            &format!("#!/bin/sh\ncat > {}\n", host.path("resolv.conf").display()),
        );
        // wg-quick would take the kernel's WireGuard where there is one.
        sandbox::write_script(
            &host.path("bin/ip"),
            "#!/bin/sh\ncase $* in *'type wireguard') exit 1; esac\nPATH=${PATH#*:} exec ip \"$@\"\n",
        );
        host.sh("PATH=$PWD/bin:$PATH wg-quick up ./wg0.conf > wg-quick.log 2>&1")
            .ok();
        assert_has(
            &host.sh("cat /etc/resolv.conf; ls /run/wireguard").ok(),
            &format!("nameserver {RESOLVER}\nwg0.sock"),
        );

        lab.wait_for_node("laptop", "approved");
        for end in [&host, &lab.gateway_host] {
            end.sh("ip link set eth0 gso_max_segs 1").ok();
        }
        on_router(&count_longer_than(1500));
        assert_moves_each_way(&host, 256 << 20);
        assert_eq!(
            counted(&on_router("nft list table ip sizes")),
            0,
            "a stock peer was sent a long packet"
        );
        assert_denied(
            &host,
            &format!("-k https://{OTHER}/"),
            Denial::Connect,
            Evidence::FlowRecord(lab, "no-grant"),
        );
    });
}

#[test]
fn with_offloads_refused_at_either_end_the_same_bytes_arrive() {
    lab_test(&[], |lab| {
        const LEN: u64 = 32 << 20;
        let lab_program = sandbox::lab_program().display().to_string();
        let (fast, _agent) = one_host(lab, &[]);
        let slow = lab.machine();
        let agent = slow.start(
            "agent",
            &mut lab.agent_command(&slow, "site", "hosts", &[&lab_program, "refuse-offloads"]),
        );
        agent.wait_for_log(" is up at ");
        for host in [&fast, &slow] {
            assert_moves_each_way(host, LEN);
        }
        let segments = 2 * LEN / 1380;
        assert!(
            packets_delivered(&fast, "postern0") < segments / 2
                && packets_delivered(&slow, "postern0") > segments
        );
        assert_eq!(
            ["TUN", "UDP"].map(|kind| agent
                .log()
                .matches(&format!("refuses {kind} offloads"))
                .count()),
            [1, 1]
        );

        lab.gateway.take().unwrap().terminate();
        let mut command = lab.gateway_host.command(lab_program);
        lab.start_gateway_as(
            command
                .arg("refuse-offloads")
                .arg(sandbox::postern())
                .args(lab.gateway_arguments()),
        );
        assert_has(&lab.gateway.as_ref().unwrap().log(), "refuses TUN offloads");
        for host in [&fast, &slow] {
            wait_until("the node has a new session", || {
                host.curl("https://files.example.com/").succeeded()
            });
            assert_moves_each_way(host, LEN);
        }
    });
}

pub fn status(host: &Host) -> serde_json::Value {
    let status = host
        .sh(&format!(
            "POSTERN_STATE_DIR=agent {} status -o json",
            sandbox::agent().display()
        ))
        .ok();
    serde_json::from_str(&status).unwrap()
}

#[test]
fn a_path_narrower_than_the_tunnel_is_slow_and_not_dead() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        for end in [&host, &lab.gateway_host] {
            end.sh("ip link set eth0 mtu 1300").ok();
        }
        assert_moves_each_way(&host, 8 << 20);
    });
}

#[test]
fn a_path_of_1280_bytes_that_drops_fragments_and_sends_no_icmp_carries_bulk_each_way() {
    lab_test(&["nft"], |lab| {
        const SECONDS: u64 = 10;
        let (host, _agent) = one_host(lab, &[]);
        // So that the router sees datagrams one by one, as it would behind a real card.
        for end in [&host, &lab.gateway_host] {
            end.sh("ip link set eth0 gso_max_segs 1").ok();
        }
        let download = host.start_slow_download(SECONDS, "");
        let rules = "ip protocol udp ip length > 1280 drop; ip frag-off & 0x3fff != 0 drop";
        on_router(&format!(
            "nft 'table ip narrow {{ chain every {{ type filter hook prerouting priority -500; {rules}; }}; }}'"
        ));
        assert_slow_download_completes(&host, download, SECONDS);
        assert_moves_each_way(&host, 64 << 20);
        assert_eq!(status(&host)["path_mtu"], 1220);

        on_router("nft delete table ip narrow");
        wait_until("the full MTU is back", || {
            assert_downloads(&host, 100_000);
            status(&host)["path_mtu"] == 1420
        });
    });
}

/// Counts the IP packets longer than `len` that a namespace takes in.
fn count_longer_than(len: u16) -> String {
    format!(
        "nft 'table ip sizes {{ chain every {{ type filter hook prerouting priority -600; ip length > {len} counter; }}; }}'"
    )
}

fn counted(table: &str) -> u64 {
    table
        .split("packets ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn long_packets_cross_a_clouds_path_and_leave_it_as_segments_and_a_download_outlasts_its_narrowing()
{
    lab_test(&["nft"], |lab| {
        const LEN: u64 = 256 << 20;
        let (host, _agent) = one_host(lab, &[]);
        let pod = host.add_pod();
        // So that each namespace takes in packets as they would be on a wire.
        for end in [&host, &lab.gateway_host] {
            end.sh("for link in $(ls /proc/sys/net/ipv4/conf | grep -E '^(eth|cni)'); do ip link set $link gso_max_segs 1 gso_max_size 1420; done").ok();
        }
        let ends = [&pod, &lab.internet.host];
        ends.iter()
            .for_each(|end| _ = end.sh(&count_longer_than(1420)).ok());
        on_router(&count_longer_than(8000));
        let long_packets = || counted(&on_router("nft list table ip sizes"));
        wait_until("a pod's traffic has crossed in long packets", || {
            let before = long_packets();
            assert_moves_each_way(&pod, 32 << 20);
            long_packets() - before > 1000 && status(&host)["long_packet_mtu"] == 8921
        });
        assert_eq!(
            ends.map(|end| counted(&end.sh("nft list table ip sizes").ok())),
            [0, 0]
        );

        let fetch =
            format!("curl -sS --limit-rate 30M https://files.example.com/bytes/{LEN} | sha256sum");
        let (before, mut download) = (
            long_packets(),
            host.start("download", host.command("sh").args(["-c", &fetch])),
        );
        wait_until("it comes in long packets", || long_packets() - before > 500);
        let rules = "ip protocol udp ip length > 1280 drop; ip frag-off & 0x3fff != 0 drop";
        on_router(&format!(
            "nft 'table ip narrow {{ chain every {{ type filter hook prerouting priority -500; {rules}; }}; }}'"
        ));
        assert!(download.is_running());
        download.finish();
        assert_has(&download.log(), &internet::digest(LEN));
        wait_until("the agent shows the narrow path", || {
            let status = status(&host);
            status["path_mtu"] == 1220 && status["long_packet_mtu"].is_null()
        });
    });
}

#[test]
fn each_thread_serves_its_own_nodes_and_without_cap_bpf_one_serves_all() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(HOSTS).ok();
        lab.start_gateway(&["--threads", "3"]);
        let nodes = [(); 3].map(|()| lab.join_host("site", "hosts"));
        let threads = || {
            lab.gateway
                .as_ref()
                .unwrap()
                .bytes_read_by_threads("tunnel-")
        };
        // A user namespace has no CAP_BPF.
        if !sandbox::is_in_user_namespace() {
            let mut busiest = Vec::new();
            for (host, _) in &nodes {
                let before = threads();
                assert_moves_each_way(host, 4 << 20);
                let read: Vec<u64> = threads()
                    .iter()
                    .zip(before)
                    .map(|(after, before)| after - before)
                    .collect();
                busiest.extend((0..read.len()).filter(|thread| read[*thread] > 1 << 20));
            }
            busiest.sort();
            assert_eq!(busiest, [0, 1, 2]);
        }

        let mut second = lab.gateway_host.command(sandbox::postern());
        let second = Output::of(
            second
                .args(lab.gateway_arguments())
                .args(["--wireguard-listen", "0.0.0.0:51821"]),
        );
        assert_has(&second.stderr, "another process holds it");

        lab.gateway.take().unwrap().terminate();
        let mut command = lab.gateway_host.command("setpriv");
        command
            .args(["--bounding-set", "-bpf,-sys_admin"])
            .arg(sandbox::postern());
        lab.start_gateway_as(
            command
                .args(lab.gateway_arguments())
                .args(["--threads", "3"]),
        );
        let gateway = lab.gateway.as_ref().unwrap();
        // Some kernels let anyone load such a program.
        let is_refused = fs::read_to_string("/proc/sys/kernel/unprivileged_bpf_disabled")
            .unwrap()
            .trim()
            != "0";
        assert_eq!(gateway.log().contains("more need CAP_BPF"), is_refused);
        for _ in 0..2 {
            let (host, _agent) = lab.join_host("site", "hosts");
            assert_moves_each_way(&host, 1 << 20);
        }
    });
}
