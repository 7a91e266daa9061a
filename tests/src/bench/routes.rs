//! Node → tunnel → gateway with masquerade → server, built alike for Postern and for what it is compared with.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::internet::FILES;
use crate::{Host, Lab, Process, on_router, sandbox, wireguard};

pub const POSTERN: &str = "Postern";
pub const GO: &str = "wireguard-go";
pub const GOTATUN: &str = "gotatun";
pub const BORINGTUN: &str = "boringtun-cli";
pub const KERNEL_WIREGUARD: &str = "kernel WireGuard";
pub const NO_TUNNEL: &str = "no tunnel";

pub struct Route {
    pub name: &'static str,
    pub nodes: [Host; 2],
    pub gateway: Host,
    /// The gateway's first, and then the nodes'. The kernel has none.
    pub processes: Vec<Process>,
}

impl Route {
    /// Takes over the lab's gateway. Both nodes are on one of its threads, which is the harder case.
    pub fn postern(lab: &mut Lab) -> Self {
        let threads = lab
            .gateway
            .as_ref()
            .unwrap()
            .bytes_read_by_threads("tunnel-")
            .len();
        let mut joined: Vec<_> = (0..=threads)
            .map(|_| lab.join_host("bench", "hosts"))
            .collect();
        let ((second, other), (first, agent)) = (joined.pop().unwrap(), joined.swap_remove(0));
        let thread_of = |node: &Host| {
            let address: Ipv4Addr = node
                .sh("ip -4 -brief address show postern0 | grep -o '198[0-9.]*'")
                .ok()
                .trim()
                .parse()
                .unwrap();
            usize::from(address.to_bits() as u16) % threads
        };
        assert_eq!(thread_of(&first), thread_of(&second));
        let processes = vec![lab.gateway.take().unwrap(), agent, other];
        Self {
            name: POSTERN,
            nodes: [first, second],
            gateway: lab.gateway_host.clone(),
            processes,
        }
    }

    pub fn others(lab: &mut Lab) -> Vec<Self> {
        let kernel = wireguard::is_in_kernel(&lab.hub_host).then_some(KERNEL_WIREGUARD);
        let installed = [GOTATUN, BORINGTUN]
            .into_iter()
            .filter(|program| sandbox::has_program(program));
        let names = [GO, NO_TUNNEL].into_iter().chain(installed).chain(kernel);
        names.map(|name| Self::other(lab, name)).collect()
    }

    pub fn set_segmentation(&self, is_on: bool) {
        self.ends().for_each(|host| set_segmentation(host, is_on));
    }

    pub fn set_link_mtu(&self, mtu: u16) {
        self.ends().for_each(|host| set_link_mtu(host, mtu));
    }

    /// Sets the MTU of a stock WireGuard's devices.
    pub fn with_mtu(self, mtu: u16) -> Self {
        self.ends().for_each(|host| {
            _ = host
                .sh(&format!("ip link set {} mtu {mtu}", host.name))
                .ok()
        });
        self
    }

    fn ends(&self) -> impl Iterator<Item = &Host> {
        self.nodes.iter().chain([&self.gateway])
    }

    pub fn other(lab: &mut Lab, name: &'static str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let gateway =
            Host::new(&format!("gateway{number}"), [10, 10, 0, 20 + number].into()).plug_in();
        let [near, far] = [1, 2].map(|host| Ipv4Addr::new(192, 0, 2, number * 4 + host));
        let link = format!("to{number}");
        gateway
            .sh(&format!(
                "ip link add eth1 type veth peer name {link} netns internet
                 ip address add {near}/30 dev eth1; ip link set eth1 up
                 ip -n internet address add {far}/30 dev {link}; ip -n internet link set {link} up
                 ip route add {FILES} via {far}; echo 1 > /proc/sys/net/ipv4/ip_forward
                 nft 'table ip nat {{ chain out {{ type nat hook postrouting priority 100; oifname eth1 masquerade; }}; }}'"
            ))
            .ok();
        let mut route = Self {
            name,
            nodes: [lab.machine(), lab.machine()],
            gateway,
            processes: Vec::new(),
        };
        match name {
            NO_TUNNEL => route.forward_plainly(),
            KERNEL_WIREGUARD => route.start_tunnels(None),
            GO => route.start_tunnels(Some("newest-wireguard-go")),
            program => route.start_tunnels(Some(program)),
        }
        route
    }

    fn forward_plainly(&self) {
        on_router(&format!(
            "ip route add {FILES} via {} table 100",
            self.gateway.address
        ));
        self.nodes.iter().for_each(|node| {
            _ = on_router(&format!("ip rule add from {} table 100", node.address))
        });
    }

    fn start_tunnels(&mut self, program: Option<&str>) {
        let ((private, public), endpoint) =
            (wireguard::key_pair(&self.gateway), self.gateway.address);
        let mut config = format!("[Interface]\nPrivateKey={private}\nListenPort=51820\n");
        for (node, number) in self.nodes.iter().zip(2..) {
            let (own, theirs) = wireguard::key_pair(node);
            config += &format!("[Peer]\nPublicKey={theirs}\nAllowedIPs=100.64.0.{number}\n");
            let config = format!(
                "[Interface]\nPrivateKey={own}\n[Peer]\nPublicKey={public}\nEndpoint={endpoint}:51820\nAllowedIPs=0.0.0.0/0"
            );
            self.processes.extend(wireguard::start(
                program,
                node,
                &config,
                &format!("100.64.0.{number}/24"),
            ));
            node.sh(&format!("ip route add {FILES} dev {}", node.name))
                .ok();
        }
        self.processes.splice(
            ..0,
            wireguard::start(program, &self.gateway, &config, "100.64.0.1/24"),
        );
    }
}

/// With segmentation off, the kernel cuts what a host sends into packets of the wire's size, as a real card would.
pub fn set_segmentation(host: &Host, is_on: bool) {
    host.sh(&format!(
        "ip link set eth0 gso_max_segs {}",
        if is_on { 65_535 } else { 1 }
    ))
    .ok();
}

pub fn set_link_mtu(host: &Host, mtu: u16) {
    host.sh(&format!("ip link set eth0 mtu {mtu}")).ok();
}
