//! `apply` and `clusters`.

use clap::{Args, Subcommand};
use postern_proto::text::time;
use postern_proto::v1::{
    ApplyClusterReply, ApplyClusterRequest, Cluster, ClusterName, Flow, ListClustersRequest, Pool,
};
use serde_json::json;

use super::ClusterFile;
use super::flows::destination;
use crate::failure::Outcome;
use crate::output::{Column, fields, lines, note, or_dash, print, table};
use crate::{Global, files, talosctl};

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    file: ClusterFile,
    /// Change nothing, and also list the last day's flows that the file would deny
    #[arg(long)]
    dry_run: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the clusters
    List,
    /// Show a cluster and its pools
    Show { cluster: String },
    /// Print a cluster's file as it was applied
    Get { cluster: String },
    /// Delete a cluster that has no nodes, and its secrets
    Delete { cluster: String },
    /// Print a cluster's secrets, as talosctl's secrets.yaml
    ExportSecrets { cluster: String },
}

const CLUSTERS: &[Column<Cluster>] = &[
    ("NAME", |cluster| cluster.name.clone()),
    ("TALOS", |cluster| or_dash(&cluster.talos)),
    ("KUBERNETES", |cluster| or_dash(&cluster.kubernetes)),
    ("EGRESS", |cluster| cluster.egress_mode.clone()),
    ("NODES", |cluster| cluster.pools.iter().map(|pool| pool.nodes).sum::<u32>().to_string()),
    ("PENDING", |cluster| cluster.pools.iter().map(|pool| pool.pending).sum::<u32>().to_string()),
];

const POOLS: &[Column<Pool>] = &[
    ("POOL", |pool| pool.name.clone()),
    ("ROLE", |pool| pool.role.clone()),
    ("ASG", |pool| or_dash(&pool.asg)),
    ("APPROVAL", |pool| pool.approval.clone()),
    ("NODES", |pool| pool.nodes.to_string()),
    ("PENDING", |pool| pool.pending.to_string()),
];

const BROKEN: &[Column<Flow>] = &[
    ("DESTINATION", destination),
    ("PROTOCOL", |flow| flow.protocol.clone()),
    ("FLOWS", |flow| flow.count.to_string()),
    ("LAST", |flow| time(flow.last_at)),
    ("REASON", |flow| flow.reason.clone()),
];

impl Apply {
    pub async fn run(self, global: &Global) -> Outcome {
        let files::Bundle { cluster, text, files } = files::bundle(&self.file.file)?;
        let unchecked = talosctl::validate(&cluster)?;
        let request =
            ApplyClusterRequest { file_name: self.file.file.display().to_string(), text, files, dry_run: self.dry_run };
        let mut reply = global.hub().await?.apply_cluster(request).await?.into_inner();
        reply.warnings.extend(unchecked);
        reply.warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
        global.show(&reply, || self.describe(&reply))
    }

    fn describe(&self, reply: &ApplyClusterReply) -> String {
        let outcome = match (reply.changes.is_empty(), reply.created, self.dry_run) {
            (true, ..) => "is unchanged",
            (_, true, true) => "would be created",
            (_, true, false) => "is created",
            (_, false, true) => "would be changed",
            (_, false, false) => "is changed",
        };
        let mut text = lines(&reply.changes) + &lines([format!("cluster {} {outcome}", reply.cluster)]);
        if !reply.broken_flows.is_empty() {
            text += "\nThese passed in the last day, and would be denied:\n";
            text += &table(&reply.broken_flows, BROKEN);
        }
        text
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::List => {
                let clusters = hub.list_clusters(ListClustersRequest {}).await?.into_inner().clusters;
                global.list(&clusters, CLUSTERS, "There is no cluster; `postern apply -f FILE` makes one.")
            }
            Self::Show { cluster: name } => {
                let cluster = hub.get_cluster(ClusterName { name }).await?.into_inner().cluster.unwrap_or_default();
                global.show(&cluster, || describe(&cluster))
            }
            Self::Get { cluster: name } => {
                let text = hub.get_cluster(ClusterName { name }).await?.into_inner().text;
                global.show(&json!({"file": text}), || text.clone())
            }
            Self::Delete { cluster: name } => {
                global.confirm(&format!("delete cluster {name} and its secrets for good"))?;
                hub.delete_cluster(ClusterName { name: name.clone() }).await?;
                global.show(&json!({"name": name}), || lines([format!("cluster {name} is deleted")]))
            }
            Self::ExportSecrets { cluster: name } => {
                print(&hub.export_secrets(ClusterName { name }).await?.into_inner().yaml)
            }
        }
    }
}

fn describe(cluster: &Cluster) -> String {
    let summary = fields([
        ("name", Some(cluster.name.clone())),
        ("talos", cluster.talos.clone()),
        ("kubernetes", cluster.kubernetes.clone()),
        ("endpoint", cluster.endpoint.clone()),
        ("egress", Some(cluster.egress_mode.clone())),
        ("applied", Some(time(cluster.updated_at))),
    ]);
    let temporary =
        cluster.temporary_rules.iter().map(|rule| format!("{} is allowed until {}", rule.rule, time(rule.expires_at)));
    let parts = [summary, table(&cluster.pools, POOLS), lines(temporary)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}
