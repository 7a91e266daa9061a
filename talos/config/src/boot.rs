//! How user-data and a static address reach a machine that has no cloud and no DHCP.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::Ipv4Net;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use crate::yaml::{self, Node};

/// The link that a node's own address is on.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub interface: &'a str,
    /// The address, with the length of its subnet. Without an address the link uses DHCP.
    pub address: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    /// A virtual IP, held by one control plane at a time.
    pub vip: Option<Ipv4Addr>,
}

impl Link<'_> {
    /// An item of `machine.network.interfaces`.
    pub(crate) fn in_config(&self) -> Value {
        let mut link = json!({"interface": self.interface, "dhcp": self.address.is_none()});
        if let Some(address) = self.address {
            link["addresses"] = json!([address]);
        }
        if let Some(gateway) = self.gateway {
            link["routes"] = json!([{"network": "0.0.0.0/0", "gateway": gateway}]);
        }
        if let Some(vip) = self.vip {
            link["vip"] = json!({"ip": vip});
        }
        link
    }

    /// nocloud's `network-config`, if the address is static.
    pub fn network_config(&self) -> Option<String> {
        let mut link = json!({"addresses": [self.address?]});
        if let Some(gateway) = self.gateway {
            link["gateway4"] = json!(gateway);
        }
        Some(yaml::emit(&[Node::from(
            json!({"version": 2, "ethernets": {self.interface: link}}),
        )]))
    }
}

/// nocloud's `meta-data`.
pub fn meta_data(instance_id: &str, hostname: Option<&str>) -> String {
    let mut document = json!({"instance-id": instance_id});
    if let Some(hostname) = hostname {
        document["local-hostname"] = json!(hostname);
    }
    yaml::emit(&[Node::from(document)])
}

/// The kernel arguments for the metal platform, which has no user-data.
pub fn kernel_arguments(user_data: &str, hostname: Option<&str>, link: Option<Link<'_>>) -> String {
    let packed = BASE64_STANDARD.encode(compress_to_vec(
        user_data.as_bytes(),
        CompressionLevel::Fastest,
    ));
    let mut arguments = format!("talos.config.inline={packed}");
    if let Some(Link {
        interface,
        address: Some(address),
        gateway,
        ..
    }) = link
    {
        let gateway = gateway.map(|ip| ip.to_string()).unwrap_or_default();
        let hostname = hostname.unwrap_or_default();
        arguments += &format!(
            " ip={}::{gateway}:{}:{hostname}:{interface}:off",
            address.addr(),
            address.netmask()
        );
    }
    arguments
}
