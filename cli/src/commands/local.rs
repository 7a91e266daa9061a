//! `validate` and `render`, which need no hub.

use std::path::PathBuf;

use clap::Args;
use postern_talos::Secrets;
use secrecy::ExposeSecret;
use serde_json::json;

use super::ClusterFile;
use crate::failure::{Failure, Outcome};
use crate::output::{make_private, note, print};
use crate::{Global, files, talosctl};

#[derive(Args)]
pub struct Validate {
    #[command(flatten)]
    file: ClusterFile,
}

#[derive(Args)]
pub struct Render {
    #[command(flatten)]
    file: ClusterFile,
    /// The name of the pool whose config to print
    #[arg(long)]
    pool: String,
    /// Print the config of this node, which the cluster file lists under the pool
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The cluster's secrets, from `postern clusters export-secrets` or `talosctl gen secrets`
    #[arg(long, value_name = "FILE")]
    secrets: PathBuf,
}

impl Validate {
    pub fn run(self, global: &Global) -> Outcome {
        let cluster = files::cluster(&self.file.file)?;
        let (warnings, settings) = (cluster.warnings(), cluster.settings());
        if let Some(why) = talosctl::validate(&cluster)? {
            return Err(Failure::Failed(why));
        }
        warnings
            .iter()
            .for_each(|warning| note(&format!("warning: {warning}")));
        let report = json!({"cluster": cluster.name, "settings": settings, "warnings": warnings});
        global.show(&report, || format!("cluster {} is valid\n", cluster.name))
    }
}

impl Render {
    pub fn run(self) -> Outcome {
        let cluster = files::cluster(&self.file.file)?;
        let pool = cluster
            .pool_or_advice(&self.pool)
            .map_err(Failure::Invalid)?;
        let node = self
            .node
            .map(|name| pool.node_or_advice(&name))
            .transpose()
            .map_err(Failure::Invalid)?;
        let (_, secrets) = files::read(&self.secrets, Secrets::from_yaml)?;
        make_private()?;
        print(
            cluster
                .example_config_of(pool, node, &secrets, None)
                .map_err(Failure::Invalid)?
                .expose_secret(),
        )
    }
}
