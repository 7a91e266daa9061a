//! The etcd service: it waits for a bootstrap or a cluster to join, starts etcd, and checks its health.

mod client;
mod pretend;

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use client::Client;

use super::images::Pulls;
use super::pki::Authority;
use super::system::{HEALTHY, Phase, System};
use super::world;

pub const CLIENT_PORT: u16 = 2379;
pub const SNAPSHOT: &str = "etcd.snapshot";
const DATA: &str = "var/lib/etcd";
const DEFAULT_IMAGE: &str = "registry.k8s.io/etcd:v3.6.8";
/// Talos checks so seldom that it rarely sees an election.
const TOLERANCE: Duration = Duration::from_secs(8);

enum Start {
    /// A new cluster, or whichever its data is of.
    Alone,
    /// The node joins a cluster. The list has the name and the peer URL of each member.
    Joining(Vec<String>),
}

pub fn run(system: &Arc<System>) {
    let (client, mut pulls) = (Client::of(system), Pulls::default());
    let (mut last_healthy, mut next_call) = (None::<Instant>, Instant::now());
    while system.tick() {
        if system.state().has_left_etcd {
            system.stop("etcd");
            system.report("etcd", Phase::Finished, "Service finished successfully");
            world::release_vip(system);
            let _ = fs::remove_dir_all(system.host.path(DATA));
            return;
        }
        if system.is_broken() {
            system.stop("etcd");
            system.report(
                "etcd",
                Phase::Failed,
                "Failed to start: the test broke this node",
            );
            world::release_vip(system);
            continue;
        }
        let is_running = matches!(system.phase("etcd"), Some(Phase::Running(_)));
        if is_running && (system.runs("etcd") || !world::is_real()) {
            if Instant::now() < next_call {
                continue;
            }
            match check(system, &client) {
                Ok(()) => {
                    (last_healthy, next_call) = (
                        Some(Instant::now()),
                        Instant::now() + Duration::from_secs(2),
                    );
                    system.report("etcd", HEALTHY, "Health check successful");
                    world::claim_vip(system);
                }
                Err(_) if last_healthy.is_some_and(|last| last.elapsed() < TOLERANCE) => {}
                Err(why) => system.report(
                    "etcd",
                    Phase::Running(Some(false)),
                    format!("Health check failed: {why}"),
                ),
            }
            continue;
        }
        if is_running {
            system.report(
                "etcd",
                Phase::Waiting,
                "Error running etcd, going to restart",
            );
            world::release_vip(system);
            system.pause(Duration::from_secs(2));
        }
        let config = system.config();
        let image = Some(config.text_at("cluster.etcd.image")).filter(|image| !image.is_empty());
        if !pulls.prepare(system, "etcd", &[image.unwrap_or(DEFAULT_IMAGE)]) {
            continue;
        }
        system.report("etcd", Phase::Preparing, "Running pre state");
        let is_asked_to_bootstrap = system.state().is_asked_to_bootstrap;
        let how = if is_asked_to_bootstrap || !data(system).is_empty() {
            Start::Alone
        } else if Instant::now() < next_call {
            continue;
        } else if let Some(members) = if world::is_real() {
            client.join()
        } else {
            pretend::join(system)
        } {
            Start::Joining(members)
        } else {
            next_call = Instant::now() + Duration::from_secs(1);
            continue;
        };
        if world::is_real() {
            start(system, how)
        } else {
            pretend::start(system)
        }
        system.report("etcd", Phase::Running(None), "Started task etcd");
        (last_healthy, next_call) = (None, Instant::now());
    }
}

/// Removes this node from etcd. The node stays out until its next boot.
pub fn leave(system: &System) -> Result<(), String> {
    let (client, own) = (Client::of(system), system.host.address);
    let id = client.status(own)?.0.member_id;
    // The member may stop before it has answered.
    if let Err(why) = client.remove(own, id) {
        client
            .members_by_endpoint()
            .filter(|members| members.iter().all(|member| member.id != id))
            .ok_or(why)?;
    }
    system.state().has_left_etcd = true;
    Ok(())
}

/// The names in its data directory.
pub fn data(system: &System) -> Vec<String> {
    let entries = fs::read_dir(system.host.path(DATA))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect()
}

fn peer_url(system: &System) -> String {
    format!("https://{}:2380", system.host.address)
}

fn check(system: &System, client: &Client<'_>) -> Result<(), String> {
    let (status, cluster_id) = client.status(system.host.address)?;
    system.status().etcd_cluster_id = Some(cluster_id);
    if status.is_learner {
        client.promote(status.member_id)?;
    }
    client.has_quorum(system.host.address)
}

fn start(system: &System, how: Start) {
    let (name, address, peer_url) = (system.hostname(), system.host.address, peer_url(system));
    let authority = Authority::of(&system.config(), "cluster.etcd.ca");
    let identity = authority.issue(
        "etcd",
        &[address.to_string(), "127.0.0.1".into(), "localhost".into()],
    );
    let (state, members) = match how {
        Start::Alone => ("new", format!("{name}={peer_url}")),
        Start::Joining(members) => ("existing", members.join(",")),
    };
    if std::mem::take(&mut system.state().recovers) {
        let flags = format!(
            "--name={name} --data-dir={DATA} --initial-cluster={members} --initial-advertise-peer-urls={peer_url}"
        );
        system
            .host
            .sh(&format!("etcdctl snapshot restore {SNAPSHOT} {flags}"))
            .ok();
    }
    let mut flags = format!(
        "--name={name} --data-dir={DATA} --initial-cluster={members} --initial-cluster-state={state} \
         --listen-client-urls=https://0.0.0.0:{CLIENT_PORT} --advertise-client-urls=https://{address}:{CLIENT_PORT} \
         --listen-peer-urls=https://0.0.0.0:2380 --initial-advertise-peer-urls={peer_url} \
         --heartbeat-interval=250 --election-timeout=2500 --unsafe-no-fsync --log-level=error"
    );
    let ca = system.write("etcd-ca.crt", authority.pem());
    let (certificate, key) = (
        system.write("etcd.crt", identity.certificate),
        system.write("etcd.key", identity.key),
    );
    for side in ["-", "--peer"] {
        flags += &format!(
            " {side}-client-cert-auth {side}-trusted-ca-file={ca} {side}-cert-file={certificate} {side}-key-file={key}"
        );
    }
    system.start("etcd", system.host.command("etcd").args(flags.split(' ')));
}
