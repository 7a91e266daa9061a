//! `flows`.

use clap::Args;
use postern_os::clock::now;
use postern_os::text::{size, time};
use postern_proto::v1::{Flow, ListFlowsReply, ListFlowsRequest};
use tonic::Streaming;

use super::moment;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, Format, lines, note, or_dash, print};

#[derive(Args)]
pub struct Flows {
    /// Show only this cluster's traffic
    #[arg(long)]
    cluster: Option<String>,
    /// Show only this node's traffic
    #[arg(long)]
    node: Option<String>,
    /// Show only denied traffic, including what passed only because of `mode: observe`
    #[arg(long)]
    denied: bool,
    /// Show only traffic to this host name or address
    #[arg(long, value_parser = host)]
    host: Option<String>,
    /// Show only traffic from pods of this namespace
    #[arg(long)]
    namespace: Option<String>,
    /// Show only traffic from pods of this name
    #[arg(long)]
    pod: Option<String>,
    /// Where to begin: how long ago, such as 2h or 7d, or an RFC 3339 time [default: an hour before the end]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<i64>,
    /// Where to end, in the same form [default: now]
    #[arg(long, value_name = "TIME", value_parser = moment, conflicts_with = "follow")]
    until: Option<i64>,
    /// Show at most this many of the newest records; 0 shows all
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    limit: u32,
    /// Keep printing new records as they arrive. With `-o json`, each line is one JSON object
    #[arg(short, long)]
    follow: bool,
}

const FLOWS: &[Column<Flow>] = &[
    ("TIME", |flow| time(flow.last_at)),
    ("NODE", |flow| flow.node.clone()),
    ("POD", |flow| or_dash(&flow.pod_title())),
    ("VERDICT", |flow| flow.outcome().into()),
    ("PROTOCOL", |flow| flow.protocol.clone()),
    ("DESTINATION", Flow::destination),
    ("TIMES", |flow| flow.count.to_string()),
    ("SENT", |flow| size(flow.bytes_sent)),
    ("RECEIVED", |flow| size(flow.bytes_received)),
    ("WHY", Flow::why),
];
/// With `--limit 0`, more records than this are printed as they come.
const LARGEST_TABLE: usize = 10_000;
/// The column widths for a row that is printed before the later ones have been seen.
const WIDTHS: [usize; 10] = [20, 20, 30, 10, 8, 44, 5, 9, 9, 0];

impl Flows {
    pub async fn run(self, global: &Global) -> Outcome {
        let Self {
            limit,
            follow,
            until,
            ..
        } = self;
        let since = self
            .since
            .unwrap_or(until.unwrap_or(now()).saturating_sub(3600));
        if until.is_some_and(|until| until < since) {
            return Err(Failure::Invalid("--until is before --since".into()));
        }
        let request = ListFlowsRequest {
            cluster: self.cluster,
            node: self.node,
            denied: self.denied,
            host: self.host,
            namespace: self.namespace,
            pod: self.pod,
            since_seconds: now().saturating_sub(since).max(0).unsigned_abs(),
            since: Some(since),
            until,
            limit,
            follow,
        };
        let mut pages = global.hub().await?.list_flows(request).await?.into_inner();
        if follow {
            return stream(pages, global.output).await;
        }
        let mut flows = Vec::new();
        while let Some(page) = pages.message().await? {
            flows.extend(page.flows);
            if limit == 0 && flows.len() > LARGEST_TABLE {
                return stream_rest(flows, pages, global.output).await;
            }
        }
        if limit > 0 && flows.len() >= limit as usize {
            note(&format!(
                "These are the latest {limit}; --limit 0 shows all."
            ));
        }
        global.list(
            &flows,
            FLOWS,
            "No such flow in that time; --since looks further back.",
        )
    }
}

/// In the spelling that the log has.
fn host(text: &str) -> Result<String, postern_policy::NameError> {
    match text.parse::<postern_policy::HostName>() {
        Err(postern_policy::NameError::Address) => Ok(text.into()),
        name => name.map(Into::into),
    }
}

/// Prints each record as it comes, on a line of its own.
async fn stream(mut pages: Streaming<ListFlowsReply>, format: Format) -> Outcome {
    if format == Format::Text {
        print_heading()?;
    }
    while let Some(page) = pages.message().await? {
        match format {
            Format::Text => print_rows(&page.flows)?,
            Format::Json => print(&(json_lines(&page.flows, "\n")? + "\n"))?,
        }
    }
    Ok(())
}

/// Prints a list that is too long to hold in memory. As JSON it is still one array.
async fn stream_rest(
    first: Vec<Flow>,
    mut pages: Streaming<ListFlowsReply>,
    format: Format,
) -> Outcome {
    match format {
        Format::Text => print_heading().and_then(|()| print_rows(&first))?,
        Format::Json => print(&format!("[\n{}", json_lines(&first, ",\n")?))?,
    }
    while let Some(page) = pages.message().await? {
        match format {
            Format::Text => print_rows(&page.flows)?,
            Format::Json => print(&format!(",\n{}", json_lines(&page.flows, ",\n")?))?,
        }
    }
    print(if format == Format::Json { "\n]\n" } else { "" })
}

fn json_lines(flows: &[Flow], separator: &str) -> anyhow::Result<String> {
    Ok(flows
        .iter()
        .map(serde_json::to_string)
        .collect::<Result<Vec<_>, _>>()?
        .join(separator))
}

fn print_heading() -> Outcome {
    print(&lines([row(FLOWS
        .iter()
        .map(|(heading, _)| heading.to_string()))]))
}

fn print_rows(flows: &[Flow]) -> Outcome {
    print(&lines(
        flows
            .iter()
            .map(|flow| row(FLOWS.iter().map(|(_, cell)| cell(flow)))),
    ))
}

fn row(cells: impl Iterator<Item = String>) -> String {
    cells
        .zip(WIDTHS)
        .map(|(cell, width)| format!("{cell:width$}"))
        .collect::<Vec<_>>()
        .join("  ")
}
