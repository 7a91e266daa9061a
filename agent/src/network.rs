//! Keeps the tunnel and the routes as they are wanted, whether or not the hub is there, and with or without a disk.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::Context;
use ipnet::IpNet;
use postern_os::StateDir;
use postern_proto::Backoff;
use postern_proto::v1::TunnelSettings;
use postern_tunnel::net::metadata;
use postern_tunnel::net::node::{self, Deletions, Layout};
use postern_tunnel::{PeerStats, PrivateKey, Socket, Tun, Tunnel};
use prost::Message;

use crate::cloud::Cloud;
use crate::pods::{Asker, Labeller};
use crate::settings::Settings;
use crate::state::{Shared, TUNNEL_SETTINGS, WIREGUARD_KEY};
use crate::way_out::{self, WayOut};

/// The links whose `src_valid_mark` the agent turned on, a line each.
const CHANGED_LINKS: &str = "changed-links";
/// What is missing is put back at each step. The whole set-up is repeated this often, to undo what was changed and not
/// removed.
const RENEW_INTERVAL: Duration = Duration::from_secs(60);
/// The least time between steps, so that a program which keeps deleting the rules does not keep a core busy.
const MIN_STEP_INTERVAL: Duration = Duration::from_millis(10);
/// A gateway refuses a key whose clock has gone back, as it may have since the last start. A new key cures that.
const NEW_KEY_AFTER: Duration = Duration::from_secs(20);

pub struct Network<'a> {
    settings: &'a Settings,
    dir: &'a StateDir,
    state: &'a Shared,
    deletions: Deletions,
    pods: Asker<'a>,
    /// The running tunnel, and whether its socket is IPv4.
    tunnel: Option<(Tunnel<Labeller>, bool)>,
    applied: Option<(WayOut, Instant)>,
    layout: Option<Layout>,
    is_unsaved: bool,
    /// Whether the gateway has ever answered this process, or the key is new.
    key_is_good: bool,
    calling_since: Option<Instant>,
}

/// Undoes all that the agent has set up. Its keys stay, so that it can come back as the same node.
pub fn take_down(dir: &StateDir) -> anyhow::Result<()> {
    metadata::unguard()?;
    remove_tunnel(dir)
}

fn remove_tunnel(dir: &StateDir) -> anyhow::Result<()> {
    node::tear_down()?;
    node::set_src_valid_mark(&changed_links(dir)?, false)?;
    dir.remove(CHANGED_LINKS)?;
    Ok(dir.remove(TUNNEL_SETTINGS)?)
}

impl<'a> Network<'a> {
    /// Takes the first step, so that egress which should be closed is closed when this returns. A failure to close it
    /// shows in the state.
    pub async fn start(
        settings: &'a Settings,
        dir: &'a StateDir,
        state: &'a Shared,
    ) -> anyhow::Result<Self> {
        let mut network = Self {
            settings,
            dir,
            state,
            deletions: Deletions::watch()?,
            pods: Asker::new(&settings.cri_socket),
            tunnel: None,
            applied: None,
            layout: None,
            is_unsaved: false,
            key_is_good: false,
            calling_since: None,
        };
        network.step().await;
        Ok(network)
    }

    pub async fn keep_up(mut self) -> Infallible {
        let mut backoff = Backoff::default();
        let mut changes = self.state.subscribe();
        loop {
            let wanted = self.step().await;
            let pause = match &self.state.borrow().tunnel {
                Ok(Some(PeerStats {
                    since_handshake: None,
                    ..
                })) => Duration::from_millis(50),
                Ok(_) => Duration::from_secs(1),
                Err(_) => backoff.next_pause(),
            };
            let next_step = async {
                tokio::time::sleep(MIN_STEP_INTERVAL).await;
                tokio::select! {
                    () = tokio::time::sleep(pause) => {}
                    () = self.deletions.next() => {}
                    _ = changes.wait_for(|state| state.wanted != wanted) => {}
                }
            };
            match &self.tunnel {
                Some((tunnel, _)) => self.pods.answer_until(tunnel, next_step).await,
                None => next_step.await,
            }
        }
    }

    /// Does what is due, notes how the gateway is answering, and returns what it worked toward.
    async fn step(&mut self) -> WayOut {
        let wanted = self.state.borrow().wanted.clone();
        let guarded = self.guard_metadata(&wanted);
        let outcome = guarded
            .and(self.reconcile(&wanted).await)
            .map_err(|cause| format!("{cause:#}"));
        self.state.send_modify(|state| state.tunnel = outcome);
        wanted
    }

    /// This holds with or without a tunnel. With none, pods may still use the platform's resolver.
    fn guard_metadata(&self, wanted: &WayOut) -> anyhow::Result<()> {
        match &self
            .settings
            .cloud()
            .map(Cloud::closed_to_pods)
            .unwrap_or_default()[..]
        {
            [] => Ok(()),
            servers => Ok(metadata::guard(
                servers,
                !matches!(wanted, WayOut::Tunnel(_)),
            )?),
        }
    }

    async fn reconcile(&mut self, wanted: &WayOut) -> anyhow::Result<Option<PeerStats>> {
        // The value is taken, so that after any failure the whole set-up is done again.
        let applied = self
            .applied
            .take()
            .filter(|(applied, at)| applied == wanted && at.elapsed() < RENEW_INTERVAL);
        match (wanted, &self.layout) {
            (WayOut::Tunnel(_), Some(layout)) if applied.is_some() => {
                if layout.mend()? {
                    tracing::warn!(
                        "another program removed the tunnel's routes or firewall; they are back now"
                    );
                }
            }
            (WayOut::Tunnel(settings), _) => self.set_up(settings).await?,
            (WayOut::Open, _) if node::is_set_up() || self.dir.read(TUNNEL_SETTINGS)?.is_some() => {
                self.tunnel = None;
                self.layout = None;
                remove_tunnel(self.dir)?;
            }
            (WayOut::Open | WayOut::Untouched, _) => {}
        }
        if let WayOut::Tunnel(settings) = wanted
            && (applied.is_none() || self.is_unsaved)
        {
            self.save(settings);
        }
        let stats = match &self.tunnel {
            Some((tunnel, _)) => tunnel.with(|engine| engine.gateway(Instant::now())).await,
            None => Ok(Vec::new()),
        };
        let stats = stats.inspect_err(|_| self.tunnel = None)?.pop().flatten();
        self.applied = applied.or_else(|| Some((wanted.clone(), Instant::now())));
        self.consider_new_key(stats)?;
        Ok(stats)
    }

    async fn set_up(&mut self, settings: &TunnelSettings) -> anyhow::Result<()> {
        let (mut layout, mut gateways) =
            way_out::read(settings).context("the hub sent tunnel settings that make no sense")?;
        let ends = self
            .settings
            .direct_servers()
            .chain(gateways.iter().map(|(_, endpoint)| endpoint.ip()));
        layout.direct.extend(ends.map(IpNet::from));

        let ipv4 = gateways
            .first()
            .is_none_or(|(_, endpoint)| endpoint.is_ipv4());
        gateways.retain(|(_, endpoint)| endpoint.is_ipv4() == ipv4);
        let tunnel = match self
            .tunnel
            .take()
            .filter(|(_, is_ipv4)| *is_ipv4 == ipv4 && node::is_set_up())
        {
            Some((running, _)) => running,
            None => self.start_tunnel(ipv4)?,
        };
        let (tunnel, _) = self.tunnel.insert((tunnel, ipv4));
        self.layout.insert(layout).set_up()?;
        if let links @ [_, ..] = &node::links_that_ignore_marks()[..] {
            let noted = [&changed_links(self.dir)?, links].concat().join("\n");
            if let Err(cause) = self.dir.write(CHANGED_LINKS, noted.as_bytes()) {
                tracing::warn!("`postern-agent down` will leave src_valid_mark on: {cause}");
            }
            node::set_src_valid_mark(links, true)?;
        }
        let resolver = settings.resolver.parse().ok();
        let told = tunnel
            .with(move |engine| {
                engine.filter.resolver = resolver;
                engine.set_gateways(&gateways)
            })
            .await;
        Ok(told.map(drop).inspect_err(|_| self.tunnel = None)?)
    }

    /// An older file stays if this fails. It still keeps the machine closed, which no file would not.
    fn save(&mut self, settings: &TunnelSettings) {
        // What the agent's own settings say is not saved, or a correction of those would have no effect.
        let saved = match &self.settings.way_out {
            WayOut::Tunnel(own) if own == settings => self.dir.remove(TUNNEL_SETTINGS),
            _ => self.dir.write(TUNNEL_SETTINGS, &settings.encode_to_vec()),
        };
        if let (Err(cause), false) = (&saved, self.is_unsaved) {
            tracing::error!(
                "cannot save the tunnel's settings, so a restart would begin with older ones: {cause}"
            );
        }
        self.is_unsaved = saved.is_err();
    }

    fn start_tunnel(&mut self, ipv4: bool) -> anyhow::Result<Tunnel<Labeller>> {
        let any: IpAddr = if ipv4 {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = Socket::bind((any, 0).into()).context("cannot open a UDP socket")?;
        let tun = Tun::open(node::DEVICE)?;
        tun.persist()?;
        Ok(Tunnel::start(
            vec![(tun, socket)],
            self.state.borrow().wireguard_key.clone(),
            || self.pods.labeller(),
        )?)
    }

    /// Replaces the WireGuard key if no gateway has answered it for too long, but only while the hub is there to pass
    /// the new key on.
    fn consider_new_key(&mut self, gateway: Option<PeerStats>) -> anyhow::Result<()> {
        self.key_is_good |= gateway.is_some_and(|gateway| gateway.since_handshake.is_some());
        if self.key_is_good || gateway.is_none() || self.state.borrow().hub.is_err() {
            self.calling_since = None;
        } else if self
            .calling_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            > NEW_KEY_AFTER
        {
            let key = PrivateKey::from_bytes(self.dir.renew_key(WIREGUARD_KEY)?);
            self.state.send_modify(|state| state.wireguard_key = key);
            self.tunnel = None;
            self.applied = None;
            self.key_is_good = true;
        }
        Ok(())
    }
}

fn changed_links(dir: &StateDir) -> anyhow::Result<Vec<String>> {
    Ok(
        String::from_utf8_lossy(&dir.read(CHANGED_LINKS)?.unwrap_or_default())
            .lines()
            .map(str::to_owned)
            .collect(),
    )
}
