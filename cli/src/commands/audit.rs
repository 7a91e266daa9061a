//! `audit`.

use clap::Args;
use postern_os::clock::now;
use postern_os::text::time;
use postern_proto::v1::{AuditRecord, ListAuditRequest};

use super::seconds;
use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, note, or_dash};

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
        } = self;
        let since = since.map_or(0, |seconds| now().saturating_sub_unsigned(seconds));
        let mut request = ListAuditRequest {
            actor,
            action,
            subject,
            since,
            before: None,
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
        global.list(&records, RECORDS, "No record matches.")
    }
}
