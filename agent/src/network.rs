//! Keeps the tunnel and the routes as the hub last wanted them, whether or not the hub is there.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Context;
use ipnet::IpNet;
use postern_proto::v1::TunnelSettings;
use postern_proto::{Backoff, StateDir};
use postern_tunnel::net::node;
use postern_tunnel::{PeerStats, PrivateKey, PublicKey, Socket, Tun, Tunnel, Unfiltered};
use prost::Message;

use crate::settings::Settings;
use crate::state::{Shared, TUNNEL_SETTINGS, WIREGUARD_KEY};

/// The links whose `src_valid_mark` the agent turned on, a line each.
const CHANGED_LINKS: &str = "changed-links";
/// The set-up is repeated this often, since other programs flush rules that are not theirs.
const REPAIR_INTERVAL: Duration = Duration::from_secs(60);
/// A gateway refuses a key whose clock has gone back, as it may have since the last start. A new key cures that.
const NEW_KEY_AFTER: Duration = Duration::from_secs(20);

struct Network<'a> {
    settings: &'a Settings,
    dir: &'a StateDir,
    state: &'a Shared,
    /// With whether its socket is IPv4.
    tunnel: Option<(Tunnel<Unfiltered>, bool)>,
    applied: Option<(Option<TunnelSettings>, Instant)>,
    /// Whether the gateway has ever answered this process, or the key is new.
    key_is_good: bool,
    calling_since: Option<Instant>,
}

pub async fn keep_up(settings: &Settings, dir: &StateDir, state: &Shared) -> Infallible {
    let mut network =
        Network { settings, dir, state, tunnel: None, applied: None, key_is_good: false, calling_since: None };
    let (mut backoff, mut changes) = (Backoff::default(), state.subscribe());
    loop {
        let wanted = state.borrow().wanted.clone();
        let outcome = network.step(&wanted).await.map_err(|cause| format!("{cause:#}"));
        let pause = match &outcome {
            Ok(Some(PeerStats { since_handshake: None, .. })) => Duration::from_millis(50),
            Ok(_) => Duration::from_secs(1),
            Err(_) => backoff.next_pause(),
        };
        state.send_modify(|state| state.tunnel = outcome);
        let _ = tokio::time::timeout(pause, changes.wait_for(|state| state.wanted != wanted)).await;
    }
}

/// Undoes all that the agent has set up. Its keys stay, so that it can come back as the same node.
pub async fn take_down(dir: &StateDir) -> anyhow::Result<()> {
    node::tear_down().await?;
    node::heed_marks(&changed_links(dir)?, false).await?;
    dir.remove(CHANGED_LINKS)?;
    Ok(dir.remove(TUNNEL_SETTINGS)?)
}

impl Network<'_> {
    /// Does what is due, and says how the gateway is answering.
    async fn step(&mut self, wanted: &Option<TunnelSettings>) -> anyhow::Result<Option<PeerStats>> {
        if !self.applied.as_ref().is_some_and(|(applied, at)| applied == wanted && at.elapsed() < REPAIR_INTERVAL) {
            self.applied = None;
            match wanted {
                Some(wanted) => self.set_up(wanted).await?,
                None if self.dir.read(TUNNEL_SETTINGS)?.is_some() => {
                    self.tunnel = None;
                    take_down(self.dir).await?;
                }
                None => {}
            }
            self.applied = Some((wanted.clone(), Instant::now()));
        }
        let Some((tunnel, _)) = &self.tunnel else { return Ok(None) };
        let stats = tunnel.with(|engine| engine.gateway(Instant::now())).await;
        let stats = stats.inspect_err(|_| (self.tunnel, self.applied) = (None, None))?.pop().flatten();
        self.consider_new_key(stats)?;
        Ok(stats)
    }

    async fn set_up(&mut self, wanted: &TunnelSettings) -> anyhow::Result<()> {
        let (address, mut gateways, mut direct) =
            parse(wanted).context("the hub sent tunnel settings that make no sense")?;
        let ends = self.settings.hubs.iter().chain(gateways.iter().map(|(_, endpoint)| endpoint));
        direct.extend(ends.map(|end| IpNet::from(end.ip())));
        let saved = wanted.encode_to_vec();
        if self.dir.read(TUNNEL_SETTINGS)?.as_ref() != Some(&saved) {
            self.dir.write(TUNNEL_SETTINGS, &saved)?;
        }

        let ipv4 = gateways.first().is_none_or(|(_, endpoint)| endpoint.is_ipv4());
        gateways.retain(|(_, endpoint)| endpoint.is_ipv4() == ipv4);
        let tunnel = match self.tunnel.take().filter(|(_, is_ipv4)| *is_ipv4 == ipv4) {
            Some((running, _)) => running,
            None => self.start(ipv4)?,
        };
        let (tunnel, _) = self.tunnel.insert((tunnel, ipv4));
        node::set_up(address, &direct).await?;
        if let links @ [_, ..] = &node::links_that_ignore_marks()[..] {
            self.dir.write(CHANGED_LINKS, [&changed_links(self.dir)?, links].concat().join("\n").as_bytes())?;
            node::heed_marks(links, true).await?;
        }
        Ok(tunnel.with(move |engine| engine.set_gateways(&gateways)).await.map(drop)?)
    }

    fn start(&self, ipv4: bool) -> anyhow::Result<Tunnel<Unfiltered>> {
        let any: IpAddr = if ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Socket::bind((any, 0).into()).context("cannot open a UDP socket")?;
        let tun = Tun::open(node::DEVICE)?;
        tun.persist()?;
        Ok(Tunnel::start(vec![(tun, socket)], self.state.borrow().wireguard_key.clone(), || Unfiltered)?)
    }

    /// Only while the hub is there to pass the new key on.
    fn consider_new_key(&mut self, gateway: Option<PeerStats>) -> anyhow::Result<()> {
        self.key_is_good |= gateway.is_some_and(|gateway| gateway.since_handshake.is_some());
        if self.key_is_good || gateway.is_none() || self.state.borrow().hub.is_err() {
            self.calling_since = None;
        } else if self.calling_since.get_or_insert_with(Instant::now).elapsed() > NEW_KEY_AFTER {
            let key = PrivateKey::from_bytes(self.dir.renew_key(WIREGUARD_KEY)?);
            self.state.send_modify(|state| state.wireguard_key = key);
            (self.tunnel, self.applied, self.key_is_good) = (None, None, true);
        }
        Ok(())
    }
}

type Gateway = (PublicKey, SocketAddr);

fn parse(wanted: &TunnelSettings) -> Option<(Ipv4Addr, Vec<Gateway>, Vec<IpNet>)> {
    let gateways = (wanted.gateways.iter())
        .map(|gateway| Some((PublicKey(gateway.public_key[..].try_into().ok()?), gateway.endpoint.parse().ok()?)));
    let direct = wanted.direct.iter().map(|range| range.parse().ok());
    Some((wanted.address.parse().ok()?, gateways.collect::<Option<_>>()?, direct.collect::<Option<_>>()?))
}

fn changed_links(dir: &StateDir) -> anyhow::Result<Vec<String>> {
    Ok(String::from_utf8_lossy(&dir.read(CHANGED_LINKS)?.unwrap_or_default()).lines().map(str::to_owned).collect())
}
