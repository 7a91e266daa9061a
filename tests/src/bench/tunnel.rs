//! Node → tunnel → gateway with masquerade → server, through Postern and through wireguard-go.

use serde_json::Value;

use crate::internet::FILES;
use crate::{Host, Lab, Process, wireguard_go};

pub const PORT: u16 = 5201;
const SECONDS: u32 = 3;

pub fn compare(lab: &mut Lab, node: &Host, rounds: usize) {
    let server = &lab.internet.host;
    let server = server.start("iperf3", server.command("iperf3").args(["--server", "--forceflush"]));
    server.wait_for_log("listening");
    let (peer, _ends) = wireguard_go_path(lab);
    for (direction, flag) in [("Download", "--reverse"), ("Upload", "")] {
        let mut sides = [node, &peer].map(|host| move || gigabits(host, flag));
        let [ours, theirs] = &mut sides;
        let title = format!("{direction}, one TCP stream (cubic), with policy enforced");
        super::compare(&title, "Gbit/s", "1.5 or more", rounds, [("Postern", ours), ("wireguard-go", theirs)]);
    }
}

/// A second node and a second gateway, wired like the first, with wireguard-go at both ends.
fn wireguard_go_path(lab: &mut Lab) -> (Host, [Process; 2]) {
    let (node, gateway) = (lab.machine(), Host::new("wggateway", [10, 10, 0, 12].into()).plug_in());
    let ((node_private, node_public), (private, public)) =
        (wireguard_go::key_pair(&node), wireguard_go::key_pair(&gateway));
    let config = format!(
        "[Interface]\nPrivateKey={private}\nListenPort=51820\n[Peer]\nPublicKey={node_public}\nAllowedIPs=100.64.0.2"
    );
    let far_end = wireguard_go::start(&gateway, &config, "100.64.0.1/24");
    let endpoint = gateway.address;
    let config = format!(
        "[Interface]\nPrivateKey={node_private}\n[Peer]\nPublicKey={public}\nEndpoint={endpoint}:51820\nAllowedIPs=0.0.0.0/0"
    );
    let near_end = wireguard_go::start(&node, &config, "100.64.0.2/24");

    gateway
        .sh(&format!(
            "ip link add eth1 type veth peer name eth1 netns internet
             ip address add 192.0.2.1/24 dev eth1; ip link set eth1 up
             ip -n internet address add 192.0.2.254/24 dev eth1; ip -n internet link set eth1 up
             ip route add {FILES} via 192.0.2.254; echo 1 > /proc/sys/net/ipv4/ip_forward
             nft 'table ip nat {{ chain out {{ type nat hook postrouting priority 100; oifname eth1 masquerade; }}; }}'"
        ))
        .ok();
    node.sh(&format!("ip route add {FILES} dev {}", node.name)).ok();
    (node, [near_end, far_end])
}

fn gigabits(host: &Host, flag: &str) -> f64 {
    // The server takes a moment to listen again after a run.
    let report = crate::eventually("iperf3 has run", || {
        let run = host.sh(&format!("iperf3 --client {FILES} --time {SECONDS} --congestion cubic --json {flag}"));
        serde_json::from_str::<Value>(&run.stdout).ok().filter(|report| report["error"].is_null())
    });
    report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e9
}
