//! A hub's record, and the range that it gives tunnel addresses from.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;

#[derive(Clone, Debug, PartialEq)]
pub struct HubRecord {
    /// Where nodes, gateways and other hubs reach it.
    pub address: SocketAddr,
    pub operator_address: String,
    pub version: String,
    /// The id of its lease, while it runs.
    pub lease: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TunnelRange(pub Ipv4Net);

impl TunnelRange {
    /// The first address of the range, at which every gateway answers DNS.
    pub fn resolver(self) -> Ipv4Addr {
        (self.0.network().to_bits() + 1).into()
    }
}
