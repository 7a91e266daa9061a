//! `clusters`.

use clap::Subcommand;
use postern_os::text::time;
use postern_proto::v1::{Cluster, ClusterName, ListClustersRequest, Pool};
use serde_json::json;

use super::infra;
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, fields, lines, or_dash, print, table};

#[derive(Subcommand)]
pub enum Command {
    /// List the clusters
    List,
    /// Show a cluster and its pools
    Show {
        /// The name of the cluster
        cluster: String,
    },
    /// Print the cluster file that was last applied
    Get {
        /// The name of the cluster
        cluster: String,
    },
    /// Delete a cluster and its secrets. It must have no nodes and no infrastructure left
    Delete {
        /// The name of the cluster
        cluster: String,
    },
    /// Print a cluster's secrets in the format of talosctl's secrets.yaml
    ExportSecrets {
        /// The name of the cluster
        cluster: String,
    },
}

const CLUSTERS: &[Column<Cluster>] = &[
    ("NAME", |cluster| cluster.name.clone()),
    ("TALOS", |cluster| or_dash(&cluster.talos)),
    ("KUBERNETES", |cluster| or_dash(&cluster.kubernetes)),
    ("EGRESS", |cluster| cluster.egress_mode.clone()),
    ("NODES", |cluster| cluster.pools.iter().map(|pool| pool.nodes).sum::<u32>().to_string()),
    ("PENDING", |cluster| cluster.pools.iter().map(|pool| pool.pending).sum::<u32>().to_string()),
    ("INFRA", |cluster| or_dash(&cluster.infra.as_ref().map(infra::summary))),
];

const POOLS: &[Column<Pool>] = &[
    ("POOL", |pool| pool.name.clone()),
    ("ROLE", |pool| pool.role.clone()),
    ("ASG", |pool| or_dash(&pool.asg)),
    ("APPROVAL", |pool| pool.approval.clone()),
    ("NODES", |pool| pool.nodes.to_string()),
    ("PENDING", |pool| pool.pending.to_string()),
];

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
                if text.is_empty() {
                    return Err(Failure::Failed(
                        "only an admin may see the file, since a patch in it may hold a secret".into(),
                    ));
                }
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
        ("infra", cluster.infra.as_ref().map(infra::summary)),
        ("drift checked", cluster.infra.as_ref().filter(|infra| infra.checked_at > 0).map(|it| time(it.checked_at))),
    ]);
    let temporary =
        cluster.temporary_rules.iter().map(|rule| format!("{} is allowed until {}", rule.rule, time(rule.expires_at)));
    let outputs =
        cluster.infra.iter().flat_map(|infra| &infra.outputs).map(|(name, value)| format!("{name} = {value}"));
    let parts = [summary, table(&cluster.pools, POOLS), lines(outputs), lines(temporary)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}
