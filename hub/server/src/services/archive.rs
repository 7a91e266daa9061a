//! Writes every flow record and audit record to `--archive-to`, as compressed JSON lines by hour.
//!
//! The hub notes how far it has got only after a file is stored, so a record may be written twice. The flow log keeps
//! what the archive lacks, up to a limit.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use postern_model::{Alert, AlertKind, AuditFilter, AuditRecord, Diagnostic};
use postern_os::random::new_id;
use postern_os::text::{printable, time};
use postern_store::{FlowStore, Setting, Store};
use serde::Serialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::base::error::Result;
use crate::shared::backups::BackupFiles;

const RECORDS_IN_A_FILE: u32 = 20_000;

pub struct RecordArchive {
    pub store: Store,
    pub flows: Arc<FlowStore>,
    /// Unset if the hub has no archive.
    pub files: Option<BackupFiles>,
}

impl RecordArchive {
    /// Writes all that the archive lacks. The alert is open for as long as that fails.
    pub async fn catch_up(&self) -> Result<()> {
        let Some(files) = &self.files else {
            return Ok(self.flows.note_no_archive().await?);
        };
        self.flows.note_archived(0).await?;
        let outcome = self
            .write_audit(files)
            .await
            .and(self.write_flows(files).await);
        let alert = Alert {
            kind: AlertKind::ArchiveFailed,
            cluster: None,
            subject: String::new(),
        };
        let mut tx = self.store.write().await?;
        match &outcome {
            Ok(()) => tx.resolve(&alert).await.map(drop)?,
            Err(cause) => tx
                .raise(
                    &alert,
                    &printable(&format!("records are not archived: {cause}")),
                )
                .await
                .map(drop)?,
        }
        tx.commit().await?;
        outcome
    }

    async fn write_flows(&self, files: &BackupFiles) -> Result<()> {
        while let Some((flows, last)) = self.flows.unarchived(RECORDS_IN_A_FILE).await? {
            let is_all = flows.len() < RECORDS_IN_A_FILE as usize;
            write(
                files,
                "flows",
                flows.into_iter().map(|flow| (flow.last_at, flow)).collect(),
            )
            .await?;
            self.flows.note_archived(last).await?;
            if is_all {
                break;
            }
        }
        Ok(())
    }

    async fn write_audit(&self, files: &BackupFiles) -> Result<()> {
        loop {
            let records = {
                let mut tx = self.store.read().await?;
                let after = Some(tx.setting(Setting::ArchivedAudit).await?.unwrap_or(0));
                tx.audit_records(&AuditFilter {
                    after,
                    limit: RECORDS_IN_A_FILE,
                    ..AuditFilter::default()
                })
                .await?
            };
            let Some(last) = records.last().map(|record| record.number) else {
                return Ok(());
            };
            write(
                files,
                "audit",
                records
                    .into_iter()
                    .map(|record| (record.at.0, as_json(record)))
                    .collect(),
            )
            .await?;
            let mut tx = self.store.write().await?;
            tx.set_setting(Setting::ArchivedAudit, &last.to_string())
                .await?;
            tx.commit().await?;
        }
    }
}

/// Writes a file for each hour of `records`, which come with their times. No name is ever used twice.
async fn write(
    files: &BackupFiles,
    kind: &'static str,
    records: Vec<(i64, impl Serialize + Send + 'static)>,
) -> Result<()> {
    let compress = move || {
        let mut hours = BTreeMap::new();
        for (at, record) in records {
            let new = || (at, GzEncoder::new(Vec::new(), Compression::fast()));
            let (_, file) = hours.entry(at.div_euclid(3600)).or_insert_with(new);
            file.write_all(format!("{}\n", serde_json::to_string(&record)?).as_bytes())?;
        }
        let named = hours.into_values().map(|(first, file)| {
            let first = time(first);
            let hour = first[..13].replace(['-', 'T'], "/");
            Ok((
                format!(
                    "{kind}/{hour}/{}-{}.jsonl.gz",
                    first.replace(['-', ':'], ""),
                    new_id()
                ),
                file.finish()?,
            ))
        });
        named.collect::<anyhow::Result<Vec<_>>>()
    };
    for (name, bytes) in spawn_blocking(compress).await?? {
        files.put(&name, &bytes).await?;
    }
    Ok(())
}

/// With the fields that `postern audit -o json` prints, and none of what only an admin may read.
fn as_json(record: AuditRecord) -> serde_json::Value {
    json!({
        "number": record.number,
        "at": time(record.at.0),
        "actor": record.actor,
        "address": record.address,
        "action": record.action,
        "subject": record.subject,
        "cluster": record.cluster,
        "detail": Diagnostic::without_secrets(&record.detail),
        "outcome": record.outcome,
    })
}
