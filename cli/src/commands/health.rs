//! `health`.

use std::time::{Duration, Instant};

use clap::Args;
use postern_proto::v1::{Check, ClusterName, Health};

use super::seconds;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{lines, note};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a check is printed again when its problems change but its summary does not.
const REPRINT_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Command {
    /// The name of the cluster
    cluster: String,
    /// Wait up to this long for the cluster to be healthy, and show its progress
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    wait: Option<u64>,
    /// Do not require nodes to be Ready, which they cannot be until a network plugin (CNI) is installed
    #[arg(long)]
    no_cni: bool,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let is_required = |check: &Check| !(self.no_cni && check.name == "ready");
        let health = wait_for(global, &self.cluster, self.wait.unwrap_or(0), is_required).await?;
        global.show(&health, || lines(health.checks.iter().flat_map(describe)))?;
        health.healthy.then_some(()).ok_or(Failure::No)
    }
}

/// Polls until the required checks pass, a rollout stops or the time is up, and returns the cluster's health.
pub async fn wait_for(
    global: &Global,
    cluster: &str,
    seconds: u64,
    is_required: impl Fn(&Check) -> bool,
) -> Outcome<Health> {
    let (began, mut hub) = (Instant::now(), global.hub().await?);
    let (mut printed, mut printed_at) = (Vec::<Check>::new(), began);
    loop {
        let has_timed_out = || began.elapsed().as_secs() >= seconds;
        match hub
            .get_health(ClusterName {
                name: cluster.into(),
            })
            .await
            .map(tonic::Response::into_inner)
        {
            Ok(mut health) => {
                health.healthy = health
                    .checks
                    .iter()
                    .all(|check| check.ok || !is_required(check));
                if health.healthy || health.stopped || has_timed_out() {
                    return Ok(health);
                }
                let should_print =
                    |check: &&Check| match printed.iter().find(|old| old.name == check.name) {
                        Some(old) if old.summary == check.summary => {
                            old != *check && printed_at.elapsed() > REPRINT_INTERVAL
                        }
                        _ => is_required(check),
                    };
                for check in health
                    .checks
                    .iter()
                    .filter(|check| is_required(check))
                    .filter(should_print)
                    .collect::<Vec<_>>()
                {
                    let first = check
                        .problems
                        .first()
                        .map(|problem| format!(" ({problem})"))
                        .unwrap_or_default();
                    note(&format!(
                        "{:>4}s  {}: {}{first}",
                        began.elapsed().as_secs(),
                        check.name,
                        check.summary
                    ));
                    printed.retain(|old| old.name != check.name);
                    printed.push(check.clone());
                    printed_at = Instant::now();
                }
            }
            // The connection broke. A restarted hub resumes its work, so reconnect and keep waiting.
            Err(status) if std::error::Error::source(&status).is_some() && !has_timed_out() => {
                hub = global.hub().await.unwrap_or(hub);
            }
            Err(status) => return Err(status.into()),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub fn describe(check: &Check) -> Vec<String> {
    let heading = format!(
        "{:<11} {:<4} {}",
        check.name,
        if check.ok { "ok" } else { "NO" },
        check.summary
    );
    let warnings = check
        .warnings
        .iter()
        .map(|warning| format!("warning: {warning}"));
    let details = check
        .problems
        .iter()
        .cloned()
        .chain(warnings)
        .map(|line| format!("{:19}{line}", ""));
    [heading].into_iter().chain(details).collect()
}
