//! Where the machine's egress should go, by the agent's own settings and by what the hub has said.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use ipnet::IpNet;
use postern_os::environment::ALL_DIRECT;
use postern_proto::v1::{Assignment, TunnelSettings};
use postern_tunnel::PublicKey;
use postern_tunnel::net::node::Layout;
use prost::Message;

#[derive(Clone, Debug, PartialEq)]
pub enum WayOut {
    /// Nothing is known, so the network stays as it is.
    Untouched,
    /// The cluster bypasses the gateway.
    Open,
    /// Only the tunnel leads out. It leads nowhere if the settings have no gateway, and traffic is refused if they have
    /// no address.
    Tunnel(TunnelSettings),
}

pub type Gateway = (PublicKey, SocketAddr);

impl WayOut {
    pub fn closed() -> Self {
        Self::Tunnel(TunnelSettings::default())
    }

    /// Reads a value of `POSTERN_DIRECT`: the ranges that stay reachable, or that all do.
    pub fn parse(direct: &str) -> anyhow::Result<Self> {
        if direct.eq_ignore_ascii_case(ALL_DIRECT) {
            return Ok(Self::Open);
        }
        Ok(Self::Tunnel(TunnelSettings {
            direct: ranges(direct)?,
            ..TunnelSettings::default()
        }))
    }

    /// A file that is damaged still shows that the machine was not open.
    pub fn decode(saved: &[u8]) -> Self {
        let settings = TunnelSettings::decode(saved)
            .ok()
            .filter(|settings| read(settings).is_some());
        settings.map_or_else(Self::closed, Self::Tunnel)
    }

    pub fn follow(&mut self, assignment: &Assignment) {
        if assignment.is_admitted() {
            *self = assignment.tunnel.clone().map_or(Self::Open, Self::Tunnel);
        } else if self.admitted().is_some() {
            self.cut_off();
        } else if let Ok(until_admitted) = Self::parse(&assignment.direct) {
            *self = until_admitted;
        }
    }

    /// Drops the gateways. The routes stay, so that the node's traffic takes no other way.
    pub fn cut_off(&mut self) {
        if let Self::Tunnel(settings) = self {
            settings.gateways.clear();
        }
    }

    /// The settings, if they are those of a node that is or was admitted.
    pub fn admitted(&self) -> Option<&TunnelSettings> {
        match self {
            Self::Tunnel(settings) if !settings.address.is_empty() => Some(settings),
            _ => None,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Untouched => "untouched",
            Self::Open => "open",
            Self::Tunnel(settings) if settings.gateways.is_empty() => "closed",
            Self::Tunnel(_) => "tunnel",
        }
    }
}

/// Checks a list of ranges with commas.
pub fn ranges(list: &str) -> anyhow::Result<Vec<String>> {
    let range = |text: &str| {
        let range = text
            .trim()
            .parse::<IpNet>()
            .with_context(|| format!("{text:?} is not a range"))?;
        Ok(range.to_string())
    };
    list.split(',').map(range).collect()
}

/// Parses tunnel settings, or returns `None` if they are invalid.
pub fn read(settings: &TunnelSettings) -> Option<(Layout, Vec<Gateway>)> {
    let address = Some(&settings.address).filter(|address| !address.is_empty());
    let address: Option<Ipv4Addr> = address.map(|address| address.parse()).transpose().ok()?;
    let direct = settings
        .direct
        .iter()
        .map(|range| range.parse().ok())
        .collect::<Option<_>>()?;
    let gateways = (settings.gateways.iter()).map(|gateway| {
        Some((
            PublicKey(gateway.public_key[..].try_into().ok()?),
            gateway.endpoint.parse().ok()?,
        ))
    });
    let nodes = settings
        .nodes
        .iter()
        .map(|range| range.parse().ok())
        .collect::<Option<_>>()?;
    Some((
        Layout {
            address,
            direct,
            nodes,
        },
        gateways.collect::<Option<_>>()?,
    ))
}

#[cfg(test)]
mod tests {
    use postern_proto::v1::GatewayEndpoint;

    use super::*;

    fn after(mut way_out: WayOut, state: &str, direct: &str) -> WayOut {
        way_out.follow(&Assignment {
            state: state.into(),
            direct: direct.into(),
            ..Assignment::default()
        });
        way_out
    }

    #[test]
    fn a_node_that_is_not_admitted_is_as_the_hub_says_and_stays_as_it_was_if_the_hub_says_nothing()
    {
        let own_ranges = WayOut::parse("10.20.0.0/16, 10.96.0.0/12").unwrap();
        for state in ["pending", "rejected", "revoked"] {
            assert_eq!(
                after(WayOut::Untouched, state, "10.20.0.0/16,10.96.0.0/12"),
                own_ranges
            );
            assert_eq!(after(WayOut::closed(), state, "all"), WayOut::Open);
            assert_eq!(after(WayOut::closed(), state, ""), WayOut::closed());
            assert_eq!(after(WayOut::Untouched, state, ""), WayOut::Untouched);
        }
    }

    #[test]
    fn a_revoked_node_keeps_its_routes_and_loses_its_gateways() {
        let cut_off = TunnelSettings {
            address: "198.18.0.2".into(),
            ..TunnelSettings::default()
        };
        let admitted = TunnelSettings {
            gateways: vec![GatewayEndpoint::default()],
            ..cut_off.clone()
        };
        assert_eq!(
            after(WayOut::Tunnel(admitted), "revoked", "all"),
            WayOut::Tunnel(cut_off)
        );
    }

    #[test]
    fn a_damaged_file_leaves_the_way_out_closed() {
        for saved in [&b""[..], b"\xff\xff", b"\x0a\x03198"] {
            assert_eq!(WayOut::decode(saved), WayOut::closed());
        }
    }
}
