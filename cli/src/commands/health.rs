//! `health`.

use std::time::{Duration, Instant};

use clap::Args;
use postern_proto::v1::{Check, ClusterName, Health};

use super::seconds;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{lines, note};

const PAUSE: Duration = Duration::from_secs(1);
/// While a summary stays the same, how often its problems are told again if they have changed.
const QUIET: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Command {
    cluster: String,
    /// Wait up to this long for the cluster to be healthy, and show its progress
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    wait: Option<u64>,
    /// Do not count on nodes being Ready, which takes a CNI
    #[arg(long)]
    no_cni: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let counts = |check: &Check| !(self.no_cni && check.name == "ready");
        let health = wait_for(global, &self.cluster, self.wait.unwrap_or(0), counts).await?;
        global.show(&health, || lines(health.checks.iter().flat_map(describe)))?;
        health.healthy.then_some(()).ok_or(Failure::No)
    }
}

/// The cluster's health once the checks that count have passed, a rollout has stopped, or the time is up.
pub async fn wait_for(
    global: &Global,
    cluster: &str,
    seconds: u64,
    counts: impl Fn(&Check) -> bool,
) -> Outcome<Health> {
    let (began, mut hub) = (Instant::now(), global.hub().await?);
    let (mut told, mut told_at) = (Vec::<Check>::new(), began);
    loop {
        let is_over = || began.elapsed().as_secs() >= seconds;
        match hub.get_health(ClusterName { name: cluster.into() }).await.map(tonic::Response::into_inner) {
            Ok(mut health) => {
                health.healthy = health.checks.iter().all(|check| check.ok || !counts(check));
                if health.healthy || health.stopped || is_over() {
                    return Ok(health);
                }
                let is_news = |check: &&Check| match told.iter().find(|old| old.name == check.name) {
                    Some(old) if old.summary == check.summary => old != *check && told_at.elapsed() > QUIET,
                    _ => counts(check),
                };
                for check in health.checks.iter().filter(|check| counts(check)).filter(is_news).collect::<Vec<_>>() {
                    let first = check.problems.first().map(|problem| format!(" ({problem})")).unwrap_or_default();
                    note(&format!("{:>4}s  {}: {}{first}", began.elapsed().as_secs(), check.name, check.summary));
                    told.retain(|old| old.name != check.name);
                    told.push(check.clone());
                    told_at = Instant::now();
                }
            }
            // A hub that restarts goes on with what it was doing, and so does this.
            Err(status) if std::error::Error::source(&status).is_some() && !is_over() => {
                hub = global.hub().await.unwrap_or(hub);
            }
            Err(status) => return Err(status.into()),
        }
        tokio::time::sleep(PAUSE).await;
    }
}

pub fn describe(check: &Check) -> Vec<String> {
    let heading = format!("{:<11} {:<4} {}", check.name, if check.ok { "ok" } else { "NO" }, check.summary);
    [heading].into_iter().chain(check.problems.iter().map(|problem| format!("{:19}{problem}", ""))).collect()
}
