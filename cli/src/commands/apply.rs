//! `apply`.

use std::path::PathBuf;

use clap::Args;
use postern_os::text::time;
use postern_proto::v1::{ApplyClusterReply, ApplyClusterRequest, Flow};
use postern_talos::Secrets;

use super::{ClusterFile, health, seconds};
use crate::failure::{Failure, Outcome};
use crate::output::{Column, lines, note, table};
use crate::{Global, files, talosctl};

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    file: ClusterFile,
    /// Only show what would change, and which connections of the last day the new rules would deny
    #[arg(long)]
    dry_run: bool,
    /// Import a running cluster from its talosctl secrets.yaml. The hub adds nodes to it and never bootstraps it
    #[arg(long, value_name = "FILE")]
    secrets: Option<PathBuf>,
    /// Bootstrap a new cluster from --secrets. Use this only if no cluster has ever run with those secrets
    #[arg(long, requires = "secrets")]
    new: bool,
    /// Wait up to this long for the change to reach every node, and fail if it does not
    #[arg(long, value_name = "TIME", value_parser = seconds, conflicts_with = "dry_run")]
    wait: Option<u64>,
}

const BROKEN_FLOWS: &[Column<Flow>] = &[
    ("DESTINATION", Flow::destination),
    ("PROTOCOL", |flow| flow.protocol.clone()),
    ("FLOWS", |flow| flow.count.to_string()),
    ("LAST", |flow| time(flow.last_at)),
    ("REASON", |flow| flow.reason.clone()),
];

impl Apply {
    pub async fn run(self, global: &Global) -> Outcome {
        let files::Bundle { cluster, text, files } = files::bundle(&self.file.file)?;
        let secrets = self.secrets.as_ref().map(|path| files::read(path, Secrets::from_yaml)).transpose()?;
        let unchecked = talosctl::validate(&cluster)?;
        let request = ApplyClusterRequest {
            file_name: self.file.file.display().to_string(),
            text,
            files,
            dry_run: self.dry_run,
            secrets: secrets.map(|(text, _)| text),
            new: self.new,
        };
        let mut reply = global.hub().await?.apply_cluster(request).await?.into_inner();
        reply.warnings.extend(unchecked);
        reply.warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
        global.show(&reply, || self.describe(&reply))?;

        let Some(seconds) = self.wait else { return Ok(()) };
        let health = health::wait_for(global, &cluster.name, seconds, |check| check.name == "rollout").await?;
        health
            .checks
            .iter()
            .filter(|check| check.name == "rollout")
            .flat_map(health::describe)
            .for_each(|line| note(&line));
        health.healthy.then_some(()).ok_or(Failure::No)
    }

    fn describe(&self, reply: &ApplyClusterReply) -> String {
        let outcome = match (reply.changes.is_empty(), reply.created, self.dry_run) {
            (true, ..) => "is unchanged",
            (_, true, true) => "would be created",
            (_, true, false) => "is created",
            (_, false, true) => "would be changed",
            (_, false, false) => "is changed",
        };
        let mut text = lines(&reply.changes);
        if !reply.config_changes.is_empty() {
            text += &format!("\nIn the machine configs:\n{}\n", lines(&reply.config_changes));
        }
        text += &lines([format!("cluster {} {outcome}", reply.cluster)]);
        let nodes =
            if reply.nodes_to_change == 1 { "1 node".into() } else { format!("{} nodes", reply.nodes_to_change) };
        match (reply.nodes_to_change, self.dry_run, self.wait) {
            (0, ..) => {}
            (_, true, _) => text += &format!("{nodes} would change\n"),
            (_, false, Some(_)) => text += &format!("{nodes} will change\n"),
            (_, false, None) => {
                text += &format!("{nodes} will change; `postern health {} --wait 1h` follows that\n", reply.cluster)
            }
        }
        if reply.infra_is_due && !self.dry_run {
            text += &format!("`postern infra apply {}` shows what that means for AWS, and does it\n", reply.cluster);
        }
        if !reply.broken_flows.is_empty() {
            text += "\nThese passed in the last day, and would be denied:\n";
            text += &table(&reply.broken_flows, BROKEN_FLOWS);
        }
        text
    }
}
