//! Reads a run's output as it grows.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use postern_model::{Actor, Permission, RunRecord};

use super::InfraRuns;
use crate::base::error::{Error, Result};
use crate::shared::outbox::{self, Outbox};
use crate::shared::peer_hubs::{RunId, RunOutput};

const PAUSE: Duration = Duration::from_millis(200);
const PAGE: u64 = 256 << 10;

impl InfraRuns {
    /// All that a run has printed, and then what it prints until it ends.
    pub fn follow(
        self: &Arc<Self>,
        actor: &Actor,
        id: RunId,
    ) -> Result<impl Stream<Item = Result<RunOutput>> + use<>> {
        actor.require_in(Permission::Read, &id.cluster)?;
        let service = self.clone();
        Ok(outbox::stream(|pages| async move {
            let run = service.record_of(&id).await?;
            match service.other_hub(run.hub) {
                Some(hub) => service.follow_at(hub, &id, run, &pages).await,
                None => service.follow_here(&id, run, &pages).await,
            }
        }))
    }

    async fn follow_at(
        &self,
        hub: SocketAddr,
        id: &RunId,
        run: RunRecord,
        pages: &Outbox<RunOutput>,
    ) -> Result<()> {
        if !self.hubs.is_running(hub) {
            let why = format!("Its output is at the hub {hub}, which is not running");
            if run.end.is_none() {
                return Err(Error::TryAgain(format!(
                    "run {} has not ended. {why}",
                    id.number
                )));
            }
            pages
                .send(RunOutput {
                    lines: vec![format!("({why}.)")],
                    ended: Some(run),
                })
                .await;
            return Ok(());
        }
        let mut theirs = self.peers.follow_run(hub, id).await?;
        while let Some(page) = theirs.next().await.transpose()? {
            let is_last = page.ended.is_some();
            pages.send(page).await;
            if is_last {
                return Ok(());
            }
        }
        Err(Error::TryAgain(
            "the hub that has this run has stopped".into(),
        ))
    }

    /// `run` is always read before the output, so a run that has ended has printed all.
    async fn follow_here(
        &self,
        id: &RunId,
        mut run: RunRecord,
        pages: &Outbox<RunOutput>,
    ) -> Result<()> {
        let Ok(file) = File::open(self.setup.output_path(&id.cluster, id.number)) else {
            pages
                .send(RunOutput {
                    lines: vec!["(Its output is no longer kept.)".into()],
                    ended: Some(run),
                })
                .await;
            return Ok(());
        };
        let mut output = BufReader::new(file);
        let mut unfinished_line = Vec::new();
        loop {
            let mut page = output.by_ref().take(PAGE);
            let mut lines = Vec::new();
            while page
                .read_until(b'\n', &mut unfinished_line)
                .map_err(anyhow::Error::from)?
                > 0
            {
                if unfinished_line.ends_with(b"\n")
                    || run.end.is_some()
                    || unfinished_line.len() as u64 > PAGE
                {
                    lines.push(
                        String::from_utf8_lossy(&std::mem::take(&mut unfinished_line))
                            .trim_end()
                            .to_owned(),
                    );
                }
            }
            if run.end.is_some() && page.limit() > 0 {
                pages
                    .send(RunOutput {
                        lines,
                        ended: Some(run),
                    })
                    .await;
                return Ok(());
            } else if lines.is_empty() {
                tokio::time::sleep(PAUSE).await;
            } else {
                pages.send(RunOutput { lines, ended: None }).await;
            }
            run = self.record_of(id).await?;
        }
    }

    async fn record_of(&self, RunId { cluster, number }: &RunId) -> Result<RunRecord> {
        let record = self.store.read().await?.run(cluster, *number).await?;
        record.ok_or_else(|| {
            Error::NotFound(format!(
                "there is no run {number} of {:?}",
                cluster.as_str()
            ))
        })
    }
}
