//! `clusters`.

use std::path::PathBuf;

use clap::Subcommand;
use postern_os::text::time;
use postern_proto::v1::{
    Cluster, ClusterName, GetRevisionRequest, ListClustersRequest, Pool, Revision,
};
use serde_json::json;

use super::infra;
use crate::failure::Outcome;
use crate::output::{Column, fields, lines, make_private, or_dash, print, table};
use crate::{Global, revision};

#[derive(Subcommand)]
pub enum Command {
    /// List the clusters
    List,
    /// Show a cluster and its pools
    Show {
        /// The name of the cluster
        cluster: String,
    },
    /// List the revisions of a cluster: one for each time that changed files were applied
    History {
        /// The name of the cluster
        cluster: String,
    },
    /// Print a cluster file that was applied, or write it to a folder with its patches and manifests
    Get {
        /// The name of the cluster
        cluster: String,
        /// The revision's number, from `postern clusters history` [default: the latest]
        #[arg(long, value_name = "N")]
        revision: Option<u32>,
        /// Write the files into this new or empty folder, ready for `postern apply`
        #[arg(long = "output", value_name = "DIR")]
        dir: Option<PathBuf>,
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
    ("NODES", |cluster| {
        cluster
            .pools
            .iter()
            .map(|pool| pool.nodes)
            .sum::<u32>()
            .to_string()
    }),
    ("PENDING", |cluster| {
        cluster
            .pools
            .iter()
            .map(|pool| pool.pending)
            .sum::<u32>()
            .to_string()
    }),
    ("INFRA", |cluster| {
        or_dash(&cluster.infra.as_ref().map(infra::summary))
    }),
];

const REVISIONS: &[Column<Revision>] = &[
    ("REVISION", |revision| revision.number.to_string()),
    ("APPLIED", |revision| time(revision.at)),
    ("BY", |revision| or_dash(&revision.user)),
    ("CHANGES", |revision| {
        or_dash(&revision.user.as_ref().map(|_| revision.changes))
    }),
];

const POOLS: &[Column<Pool>] = &[
    ("POOL", |pool| pool.name.clone()),
    ("ROLE", |pool| pool.role.clone()),
    ("GROUP", |pool| or_dash(&pool.group)),
    ("APPROVAL", |pool| pool.approval.clone()),
    ("NODES", |pool| pool.nodes.to_string()),
    ("PENDING", |pool| pool.pending.to_string()),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::List => {
                let clusters = hub
                    .list_clusters(ListClustersRequest {})
                    .await?
                    .into_inner()
                    .clusters;
                global.list(
                    &clusters,
                    CLUSTERS,
                    "There is no cluster; `postern apply -f FILE` makes one.",
                )
            }
            Self::Show { cluster: name } => {
                let cluster = hub
                    .get_cluster(ClusterName { name })
                    .await?
                    .into_inner()
                    .cluster
                    .unwrap_or_default();
                global.show(&cluster, || describe(&cluster))
            }
            Self::History { cluster: name } => global.list(
                &hub.list_revisions(ClusterName { name })
                    .await?
                    .into_inner()
                    .revisions,
                REVISIONS,
                "",
            ),
            Self::Get {
                cluster,
                revision: number,
                dir,
            } => {
                let files = hub
                    .get_revision(GetRevisionRequest { cluster, number })
                    .await?
                    .into_inner();
                let Some(dir) = dir else {
                    make_private()?;
                    return global.show(&json!({"file": files.text}), || files.text.clone());
                };
                let path = revision::write(&dir, files)?.display().to_string();
                global.show(&json!({"path": path}), || lines([&path]))
            }
            Self::Delete { cluster: name } => {
                global.confirm(&format!("delete cluster {name} and its secrets for good"))?;
                hub.delete_cluster(ClusterName { name: name.clone() })
                    .await?;
                global.show(&json!({"name": name}), || {
                    lines([format!("cluster {name} is deleted")])
                })
            }
            Self::ExportSecrets { cluster: name } => {
                make_private()?;
                print(
                    &hub.export_secrets(ClusterName { name })
                        .await?
                        .into_inner()
                        .yaml,
                )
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
        (
            "drift checked",
            cluster
                .infra
                .as_ref()
                .filter(|infra| infra.checked_at > 0)
                .map(|it| time(it.checked_at)),
        ),
    ]);
    let temporary = cluster
        .temporary_rules
        .iter()
        .map(super::egress::describe_temporary);
    let outputs = cluster
        .infra
        .iter()
        .flat_map(|infra| &infra.outputs)
        .map(|(name, value)| format!("{name} = {value}"));
    let parts = [
        summary,
        table(&cluster.pools, POOLS),
        lines(outputs),
        lines(temporary),
    ];
    parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}
