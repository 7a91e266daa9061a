//! The internet, on documentation addresses: a DNS server, web servers and echo servers.

mod dns;
pub mod guarded_registry;
mod images;
mod web;

use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};

pub use dns::Zone;
pub use images::layer_fetches;
pub use web::{CA_FILE, digest, serve_plain, slow_digest, slow_url};
pub(crate) use web::{issue, serve_any_name};

use crate::Host;
use crate::host::sh;

pub const DNS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 53);
/// `files.example.com`, and every name under `wild.example.com`.
pub const FILES: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 10);
/// `other.example.net`.
pub const OTHER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 20);
pub const REGISTRIES: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 30);
/// A private network that only the gateway reaches.
pub const PRIVATE: Ipv4Addr = Ipv4Addr::new(10, 50, 0, 5);
/// The address that the gateway's traffic comes from.
pub const GATEWAY_OUTSIDE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
/// Over TCP and UDP.
pub const ECHO_PORT: u16 = 7;

pub struct Internet {
    pub host: Host,
    pub zone: Zone,
}

impl Internet {
    pub(crate) fn behind(gateway: &Host) -> Self {
        let (host, name) = (
            Host::new("internet", Ipv4Addr::new(203, 0, 113, 254)),
            &gateway.name,
        );
        let outside = host.address;
        sh(&format!(
            "ip -n {name} link add eth1 type veth peer name eth0 netns internet
             ip -n {name} address add {GATEWAY_OUTSIDE}/24 dev eth1; ip -n {name} link set eth1 up
             ip -n {name} route add 10.20.0.0/16 via 10.10.0.1; ip -n {name} route replace default via {outside}
             ip -n internet address add {outside}/24 dev eth0; ip -n internet link set eth0 up
             for address in {DNS} {FILES} {OTHER} {REGISTRIES} {PRIVATE}; do ip -n internet address add $address dev lo; done"
        ));
        web::serve(&host);
        serve_echo(&host);
        Self {
            zone: Zone::serve(&host),
            host,
        }
    }

    /// Starts to count the packets that no lab with the usual rules may let out: those for [`OTHER`], and those that
    /// still have a private or a tunnel address.
    pub fn watch_for_leaks(&self) {
        let rules = format!(
            "ip daddr {OTHER} counter accept; ip saddr {{ 10.0.0.0/8, 198.18.0.0/15 }} counter"
        );
        let chain = format!("chain in {{ type filter hook prerouting priority -500; {rules}; }}");
        self.host
            .sh(&format!("nft 'table ip leaks {{ {chain}; }}'"))
            .ok();
    }

    pub fn leaked_packets(&self) -> usize {
        let listing = self.host.sh("nft list table ip leaks").ok();
        listing
            .split("packets ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap())
            .sum()
    }
}

fn serve_echo(host: &Host) {
    for address in [FILES, OTHER] {
        let udp = host.inside(|| UdpSocket::bind((address, ECHO_PORT)).unwrap());
        std::thread::spawn(move || {
            let mut buffer = [0; 65_536];
            while let Ok((len, from)) = udp.recv_from(&mut buffer) {
                let _ = udp.send_to(&buffer[..len], from);
            }
        });
    }
    let tcp = host.inside(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, ECHO_PORT)).unwrap());
    std::thread::spawn(move || {
        for stream in tcp.incoming().flatten() {
            std::thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
}
