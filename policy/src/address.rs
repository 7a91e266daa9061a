//! Which addresses are the internet's.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Public,
    /// A private address is reached only by a CIDR rule that lies inside this range.
    Private(Ipv4Net),
    /// A forbidden address is never reached, by any rule or in any mode.
    Forbidden,
}

/// Ranges that a gateway keeps from every cluster: the tunnel's, its own addresses, and where any cluster's nodes live.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OffLimits(Vec<Ipv4Net>);

impl OffLimits {
    pub fn new(ranges: &[Ipv4Net]) -> Self {
        Self(Ipv4Net::aggregate(&ranges.to_vec()))
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        let at_or_after = self.0.partition_point(|range| range.broadcast() < address);
        self.0
            .get(at_or_after)
            .is_some_and(|range| range.contains(&address))
    }
}

/// Where tunnel addresses come from, unless the hub is told otherwise.
pub const USUAL_TUNNEL_RANGE: Ipv4Net = range([198, 18, 0, 0], 15);

const fn range(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(
        Ipv4Addr::new(octets[0], octets[1], octets[2], octets[3]),
        prefix,
    )
}

const FORBIDDEN: [Ipv4Net; 7] = [
    range([0, 0, 0, 0], 8),
    range([127, 0, 0, 0], 8),
    // Link-local, which holds the metadata service of most clouds.
    range([169, 254, 0, 0], 16),
    // Azure's host services and Alibaba's metadata lie outside link-local.
    range([168, 63, 129, 16], 32),
    range([100, 100, 100, 200], 32),
    // Protocol assignments, among them Oracle's old metadata address.
    range([192, 0, 0, 0], 24),
    // Multicast, reserved and broadcast.
    range([224, 0, 0, 0], 3),
];

const PRIVATE: [Ipv4Net; 5] = [
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    range([172, 16, 0, 0], 12),
    range([192, 168, 0, 0], 16),
    range([198, 18, 0, 0], 15),
];

/// The scope of a range that lies wholly in one, and otherwise `Public`: it opens only its public part.
pub fn scope(addresses: impl Into<Ipv4Net>) -> Scope {
    let addresses = addresses.into();
    if FORBIDDEN.iter().any(|range| range.contains(&addresses)) {
        return Scope::Forbidden;
    }
    PRIVATE
        .into_iter()
        .find(|range| range.contains(&addresses))
        .map_or(Scope::Public, Scope::Private)
}
