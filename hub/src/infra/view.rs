//! Infrastructure, runs and their output, as operators see them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

use postern_cluster::Cluster;
use postern_infra::Module;
use postern_proto::v1::{self, InfraOutput, InfraRun, InfraRunId, ListInfraRunsReply};
use serde_json::Value;
use tonic::Streaming;

use super::OUTPUTS_KEPT;
use crate::Core;
use crate::error::{Error, Result};
use crate::store::{Actor, RunEnd, RunRecord, Tx};

const PAUSE: Duration = Duration::from_millis(200);
const PAGE: u64 = 256 << 10;

/// Reads a run's output as it grows.
pub struct Follower<'a> {
    core: &'a Core,
    id: InfraRunId,
    output: Option<BufReader<File>>,
    /// The start of a line whose end is not written yet.
    unfinished: Vec<u8>,
    /// For a run that another hub made.
    elsewhere: Option<Streaming<InfraOutput>>,
}

impl Core {
    pub async fn infra_view(&self, tx: &mut Tx, spec: &Cluster) -> Result<Option<v1::Infra>> {
        if spec.infra.is_none() {
            return Ok(None);
        }
        let (infra, last_run) = (tx.infra(&spec.name).await?, tx.runs(&spec.name, 1).await?.pop());
        let (applied, wanted) = (infra.applied.as_ref(), self.infra_variables(spec).ok());
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Ok(Some(v1::Infra {
            module_version: applied.map(|applied| applied.module.version),
            latest_module_version: Module::CLUSTER_VERSION,
            file_changed: applied.is_some_and(|applied| Some(&applied.variables) != wanted.as_ref()),
            drift: infra.drift,
            checked_at: infra.checked_at,
            outputs: infra.outputs.into_iter().map(|(name, value)| (name, text(value))).collect(),
            last_run: last_run.as_ref().map(run),
        }))
    }

    pub async fn list_infra_runs(&self, actor: &Actor, cluster: &str) -> Result<ListInfraRunsReply> {
        let mut tx = self.store.read().await?;
        tx.cluster(cluster).await?;
        let runs = tx.runs(cluster, OUTPUTS_KEPT).await?.iter().map(run).collect();
        Ok(ListInfraRunsReply {
            runs,
            plan: tx.infra(cluster).await?.plan.map(|plan| plan.run),
            user: actor.name.clone(),
        })
    }

    pub fn follow_infra_run(&self, id: InfraRunId) -> Follower<'_> {
        Follower { core: self, id, output: None, unfinished: Vec::new(), elsewhere: None }
    }
}

impl Follower<'_> {
    /// Waits for more lines, or for the end.
    pub async fn next(&mut self) -> Result<InfraOutput> {
        let InfraRunId { cluster, number } = self.id.clone();
        loop {
            if let Some(pages) = &mut self.elsewhere {
                let page = pages.message().await.map_err(Error::of_other_hub)?;
                return page.ok_or_else(|| Error::TryAgain("the hub that has this run has stopped".into()));
            }
            // Before the output is read, so that a run which has ended has printed all.
            let record = self.core.store.read().await?.run(&cluster, number).await?;
            let record = record.ok_or_else(|| Error::NotFound(format!("there is no run {number} of {cluster:?}")))?;
            if let Some(hub) = self.core.other_hub(record.hub) {
                if !self.core.hubs.is_running(hub) {
                    let why = format!("Its output is at the hub {hub}, which is not running");
                    return match record.end {
                        Some(_) => Ok(InfraOutput { lines: vec![format!("({why}.)")], ended: Some(run(&record)) }),
                        None => Err(Error::TryAgain(format!("run {number} has not ended. {why}"))),
                    };
                }
                let pages = self.core.call_hub(hub).await?.follow_infra_run(self.id.clone()).await;
                self.elsewhere = Some(pages.map_err(Error::of_other_hub)?.into_inner());
                continue;
            }
            let Some(output) = self
                .output
                .take()
                .or_else(|| File::open(self.core.infra.output_path(&cluster, number)).ok().map(BufReader::new))
            else {
                return Ok(InfraOutput {
                    lines: vec!["(Its output is no longer kept.)".into()],
                    ended: Some(run(&record)),
                });
            };
            let (mut page, mut lines) = (self.output.insert(output).take(PAGE), Vec::new());
            while page.read_until(b'\n', &mut self.unfinished).map_err(anyhow::Error::from)? > 0 {
                if self.unfinished.ends_with(b"\n") || record.end.is_some() || self.unfinished.len() as u64 > PAGE {
                    lines.push(String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).trim_end().to_owned());
                }
            }
            let ended = record.end.as_ref().filter(|_| page.limit() > 0).map(|_| run(&record));
            if !lines.is_empty() || ended.is_some() {
                return Ok(InfraOutput { lines, ended });
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

pub fn run(record: &RunRecord) -> InfraRun {
    let state = match &record.end {
        None => "running",
        Some(RunEnd { was_interrupted: true, .. }) => "interrupted",
        Some(RunEnd { error: Some(_), .. }) => "failed",
        Some(_) => "succeeded",
    };
    InfraRun {
        number: record.number,
        kind: record.kind.name().into(),
        user: record.user.clone(),
        state: state.into(),
        started_at: record.started_at,
        ended_at: record.end.as_ref().map_or(0, |end| end.at),
        error: record.end.as_ref().and_then(|end| end.error.clone()),
        changes: record.changes.clone(),
        replaces: record.replaces.clone(),
    }
}
