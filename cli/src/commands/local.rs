//! `validate` and `render`, which need no hub.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::Args;
use postern_cluster::{HubAddress, Identity};
use postern_talos::Secrets;
use postern_talos::config::{Instance, Shape};
use secrecy::ExposeSecret;
use serde_json::json;

use super::ClusterFile;
use crate::failure::{Failure, Outcome};
use crate::output::{note, print};
use crate::{Global, files};

#[derive(Args)]
pub struct Validate {
    #[command(flatten)]
    file: ClusterFile,
}

#[derive(Args)]
pub struct Render {
    #[command(flatten)]
    file: ClusterFile,
    /// The pool's name
    #[arg(long)]
    pool: String,
    /// From `postern clusters export-secrets` or `talosctl gen secrets`
    #[arg(long, value_name = "FILE")]
    secrets: PathBuf,
}

impl Validate {
    pub fn run(self, global: &Global) -> Outcome {
        let cluster = files::cluster(&self.file.file)?;
        let (warnings, settings) = (cluster.warnings(), cluster.settings());
        warnings.iter().for_each(|warning| note(&format!("warning: {warning}")));
        let report = json!({"cluster": cluster.name, "settings": settings, "warnings": warnings});
        global.show(&report, || format!("cluster {} is valid\n", cluster.name))
    }
}

impl Render {
    pub fn run(self) -> Outcome {
        let cluster = files::cluster(&self.file.file)?;
        let pool = cluster.pool_or_advice(&self.pool).map_err(Failure::Invalid)?;
        let (_, secrets) = files::read(&self.secrets, Secrets::from_yaml)?;

        let region = pool.asg.as_ref().and(cluster.aws.as_ref()).map(|aws| aws.region.as_str());
        let (zone, name) = (format!("{}a", region.unwrap_or_default()), format!("{}-000000000000", pool.name));
        let instance = region.map(|region| Instance { id: "i-00000000000000000", region, zone: &zone });
        let node =
            Identity { name: instance.map_or(&name, |instance| instance.id), credential: &"stand-in".into(), instance };
        let hub = HubAddress { addresses: "192.0.2.1:7443".into(), pin: format!("sha256:{}", "0".repeat(64)) };

        let config = cluster.talos.as_ref().and_then(|talos| {
            cluster.machine_config(pool, &node, &secrets, Shape::of(&talos.version), &hub, Ipv4Addr::new(198, 18, 0, 1))
        });
        let no_config = || Failure::Invalid(format!("pool {} is a host pool, which gets no machine config", pool.name));
        print(config.ok_or_else(no_config)?.expose_secret())
    }
}
