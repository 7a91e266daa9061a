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
    /// With --dry-run, exit with 1 if anything would change
    #[arg(long, requires = "dry_run")]
    exit_code: bool,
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
    ("NAMESPACE", |flow| crate::output::or_dash(&flow.namespace)),
    ("FLOWS", |flow| flow.count.to_string()),
    ("LAST", |flow| time(flow.last_at)),
    ("REASON", |flow| flow.reason.clone()),
];

impl Apply {
    pub async fn run(self, global: &Global) -> Outcome {
        let files::Bundle {
            cluster,
            text,
            files,
        } = files::bundle(&self.file.file)?;
        let secrets = self
            .secrets
            .as_ref()
            .map(|path| files::read(path, Secrets::from_yaml))
            .transpose()?;
        let unchecked = talosctl::validate(&cluster)?;
        let request = ApplyClusterRequest {
            file_name: self.file.file.display().to_string(),
            text,
            files,
            dry_run: self.dry_run,
            secrets: secrets.map(|(text, _)| text),
            new: self.new,
            confirmed: global.yes,
        };
        let mut reply = send(global, request).await?;
        reply.warnings.extend(unchecked);
        reply
            .warnings
            .iter()
            .for_each(|warning| note(&format!("warning: {warning}")));
        global.show(&reply, || {
            describe(&reply, self.dry_run, self.wait.is_some())
        })?;
        if self.exit_code && reply.changed {
            return Err(Failure::No);
        }

        let Some(seconds) = self.wait else {
            return Ok(());
        };
        let health = health::wait_for(global, &cluster.name, seconds, |check| {
            check.name == "rollout"
        })
        .await?;
        health
            .checks
            .iter()
            .filter(|check| check.name == "rollout")
            .flat_map(health::describe)
            .for_each(|line| note(&line));
        health.healthy.then_some(()).ok_or(Failure::No)
    }
}

/// If the hub wants the user's word first, this shows what would happen and asks.
async fn send(global: &Global, request: ApplyClusterRequest) -> Outcome<ApplyClusterReply> {
    let mut hub = global.hub().await?;
    match hub.apply_cluster(request.clone()).await {
        Err(status) if status.code() == tonic::Code::Aborted => {}
        outcome => return Ok(outcome?.into_inner()),
    }
    let preview = hub
        .apply_cluster(ApplyClusterRequest {
            dry_run: true,
            ..request.clone()
        })
        .await?
        .into_inner();
    eprint!("{}", describe(&preview, true, false));
    global.confirm(&preview.irreversible.join(", and "))?;
    Ok(hub
        .apply_cluster(ApplyClusterRequest {
            confirmed: true,
            ..request
        })
        .await?
        .into_inner())
}

fn describe(reply: &ApplyClusterReply, is_dry_run: bool, waits: bool) -> String {
    let cluster = &reply.cluster;
    let outcome = match (reply.changes.is_empty(), reply.created, is_dry_run) {
        (true, ..) => "is unchanged",
        (_, true, true) => "would be created",
        (_, true, false) => "is created",
        (_, false, true) => "would be changed",
        (_, false, false) => "is changed",
    };
    let mut text = lines(&reply.changes);
    if !reply.config_changes.is_empty() {
        text += &format!(
            "\nIn the machine configs:\n{}\n",
            lines(&reply.config_changes)
        );
    }
    text += &lines([format!("cluster {cluster} {outcome}")]);
    let will = if is_dry_run { "would" } else { "will" };
    if !reply.nodes.is_empty() {
        let advice = if is_dry_run || waits {
            String::new()
        } else {
            format!("; `postern health {cluster} --wait 1h` follows that")
        };
        text += &format!("{} {will} change{advice}\n", count(reply.nodes.len()));
    }
    let with = |reboots| {
        Vec::from_iter(
            reply
                .nodes
                .iter()
                .filter(|it| it.reboots == reboots)
                .map(|it| &*it.name),
        )
    };
    let (rebooting, unknown) = (with(Some(true)), with(None));
    if !rebooting.is_empty() {
        text += &lines([format!(
            "{} {will} reboot: {}",
            count(rebooting.len()),
            rebooting.join(", ")
        )]);
    }
    if is_dry_run && !unknown.is_empty() {
        text += &lines([format!(
            "{} could not be asked, and may reboot: {}",
            count(unknown.len()),
            unknown.join(", ")
        )]);
    }
    if is_dry_run {
        text += &lines(
            reply
                .irreversible
                .iter()
                .map(|what| format!("This cannot be undone, and asks first: {what}")),
        );
    }
    if reply.infra_is_due && !is_dry_run {
        text += &format!(
            "`postern infra apply {cluster}` shows what that means for AWS, and does it\n"
        );
    }
    if !reply.left_behind.is_empty() {
        text += &format!(
            "\nThese {will} stay in Kubernetes until you delete them:\n{}",
            lines(&reply.left_behind)
        );
    }
    if is_dry_run && !reply.temporary_rules.is_empty() {
        text += "\nThese temporary rules are in force beside the file:\n";
        text += &lines(
            reply
                .temporary_rules
                .iter()
                .map(super::egress::describe_temporary),
        );
    }
    if !reply.broken_flows.is_empty() {
        text += "\nThese passed in the last day, and would be denied:\n";
        text += &table(&reply.broken_flows, BROKEN_FLOWS);
    }
    text
}

fn count(nodes: usize) -> String {
    if nodes == 1 {
        "1 node".into()
    } else {
        format!("{nodes} nodes")
    }
}
