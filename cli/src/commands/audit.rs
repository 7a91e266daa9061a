//! `audit`.

use clap::Args;
use postern_os::clock::now;
use postern_os::text::time;
use postern_proto::v1::{AuditRecord, ListAuditRequest};

use super::seconds;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, Format, lines, note, or_dash, print};

const BETWEEN_POLLS: std::time::Duration = std::time::Duration::from_millis(500);

#[derive(Args)]
pub struct Command {
    /// Show only actions by this user, or by `hub`, `node` or `gateway`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Show only actions whose name contains this text, such as `approved` or `token`
    #[arg(long, value_name = "TEXT")]
    action: Option<String>,
    /// Show only actions on this node, cluster, token or user
    #[arg(long, value_name = "NAME")]
    subject: Option<String>,
    /// How far back to look, such as 2h or 7d [default: the whole log]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    since: Option<u64>,
    /// Show at most this many of the newest records; 0 shows all
    #[arg(long, value_name = "N", default_value_t = 100)]
    limit: u32,
    /// Keep printing new records as they are written. With `-o json`, each line is one JSON object
    #[arg(short, long)]
    follow: bool,
}

const RECORDS: &[Column<AuditRecord>] = &[
    ("TIME", |record| time(record.at)),
    ("WHO", |record| record.actor.clone()),
    ("FROM", |record| or_dash(&record.address)),
    ("ACTION", |record| record.action.clone()),
    ("OUTCOME", |record| or_dash(&record.outcome)),
    ("SUBJECT", |record| record.subject.clone()),
    ("DETAIL", |record| record.detail.clone()),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let Self {
            actor,
            action,
            subject,
            since,
            limit,
            follow,
        } = self;
        let since = since.map_or(0, |seconds| now().saturating_sub_unsigned(seconds));
        let mut request = ListAuditRequest {
            actor,
            action,
            subject,
            since,
            before: None,
            after: None,
            limit,
        };
        let (mut hub, mut records) = (global.hub().await?, Vec::new());
        while limit == 0 || records.len() < limit as usize {
            request.limit = limit.saturating_sub(records.len() as u32);
            let page = hub.list_audit(request.clone()).await?.into_inner().records;
            let Some(oldest) = page.last() else { break };
            request.before = Some(oldest.number);
            records.extend(page);
        }
        if limit > 0 && records.len() == limit as usize {
            note(&format!(
                "These are the latest {limit}; --limit 0 shows all."
            ));
        }
        records.reverse();
        if !follow {
            return global.list(&records, RECORDS, "No record matches.");
        }
        request = ListAuditRequest {
            before: None,
            after: Some(0),
            limit: 0,
            ..request
        };
        loop {
            for record in &records {
                print(&line(record, global.output)?)?;
                request.after = Some(record.number);
            }
            if records.is_empty() {
                tokio::time::sleep(BETWEEN_POLLS).await;
            }
            records = hub.list_audit(request.clone()).await?.into_inner().records;
            if records
                .first()
                .is_some_and(|first| Some(first.number) <= request.after)
            {
                return Err(Failure::Failed(
                    "the hub is too old for --follow; upgrade it".into(),
                ));
            }
        }
    }
}

fn line(record: &AuditRecord, format: Format) -> anyhow::Result<String> {
    Ok(match format {
        Format::Json => serde_json::to_string(record)? + "\n",
        Format::Text => {
            lines([Vec::from_iter(RECORDS.iter().map(|(_, cell)| cell(record))).join("  ")])
        }
    })
}
