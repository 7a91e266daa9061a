//! What this hub gives OpenTofu, and where it keeps OpenTofu's files.
//!
//! Each cluster has a folder, with the workspace of its latest plan, a workspace for drift, and each run's output.

use std::fs::{self, File, OpenOptions};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use postern_infra::Edge;
use postern_model::{ClusterName, ClusterRecord};
use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::shared::cluster_secrets::ClusterSecrets;
use crate::shared::issuer_documents::IssuerDocuments;

/// For each cluster.
pub const OUTPUTS_KEPT: u32 = 200;

/// For clusters whose files have an `infra` section.
#[derive(Clone, Debug)]
pub struct InfraSettings {
    pub tofu: PathBuf,
    /// The name of the IAM role or the service account that OpenTofu runs as, in each cluster's account.
    pub role: String,
    /// Holds the edge module's output `edge`, as JSON.
    pub edge_file: Option<PathBuf>,
    /// If set, the hub signs tokens with which it can prove itself to a cloud.
    pub oidc_issuer: Option<String>,
    /// Zero for never.
    pub drift_interval: Duration,
}

pub struct InfraSetup {
    pub settings: InfraSettings,
    pub edge: Option<Edge>,
    dir: PathBuf,
    hubs: Arc<HubDirectory>,
    secrets: Arc<ClusterSecrets>,
}

impl InfraSetup {
    pub fn new(
        settings: &InfraSettings,
        dir: PathBuf,
        hubs: Arc<HubDirectory>,
        secrets: Arc<ClusterSecrets>,
    ) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| {
            let edge = (|| anyhow::Ok(serde_json::from_str(&postern_os::read_text(path)?)?))();
            edge.with_context(|| {
                format!(
                    "cannot read the edge module's output `edge` from {}",
                    path.display()
                )
            })
        };
        let edge = settings.edge_file.as_ref().map(read).transpose()?;
        let mut settings = settings.clone();
        // Each run is in a folder of its own, so a relative path would not find the program.
        if settings.tofu.components().count() > 1 {
            settings.tofu = std::path::absolute(&settings.tofu)?;
        }
        Ok(Self {
            settings,
            edge,
            dir: std::path::absolute(dir)?,
            hubs,
            secrets,
        })
    }

    /// What the cluster module is given for a file. The error says why the file does not fit this hub.
    pub fn variables(&self, cluster: &ClusterRecord) -> Result<Value> {
        let spec = &cluster.spec;
        let user_data = spec
            .machines()
            .next()
            .map(|(pool, _)| spec.user_data(pool, &self.hubs.address(), None));
        let mut variables = postern_infra::cluster_variables(
            spec,
            self.edge.as_ref(),
            &user_data.unwrap_or_default(),
            &self.settings.role,
        )
        .map_err(|why| Error::Conflict(format!("cluster {}: {why}", spec.name)))?;
        if let Some(IssuerDocuments {
            url,
            discovery,
            keys,
        }) = self.issuer_of(cluster)?
        {
            variables["workload_identity"] =
                json!({"issuer": url, "discovery": discovery, "keys": keys});
        }
        Ok(variables)
    }

    /// `None` without `workloadIdentity`, and in the dry run of a new cluster, which has no keys.
    pub fn issuer_of(&self, cluster: &ClusterRecord) -> Result<Option<IssuerDocuments>> {
        if !cluster.spec.workload_identity || cluster.sealed_secrets.is_none() {
            return Ok(None);
        }
        Ok(IssuerDocuments::of_cluster(
            &cluster.spec,
            &self.secrets.of(cluster)?.secrets,
        )?)
    }

    pub fn provider_cache(&self) -> PathBuf {
        self.dir.join("providers")
    }

    pub fn folder(&self, cluster: &ClusterName) -> PathBuf {
        self.dir.join("clusters").join(cluster.as_str())
    }

    pub fn output_path(&self, cluster: &ClusterName, run: u32) -> PathBuf {
        self.folder(cluster).join(format!("{run}.log"))
    }

    /// A later cluster of this name must not inherit the files.
    pub fn remove_files(&self, cluster: &ClusterName) {
        let _ = fs::remove_dir_all(self.folder(cluster));
    }

    /// Makes a run's output file, and locks it. OpenTofu inherits the lock, which so outlives a hub that dies.
    pub fn start_output(&self, cluster: &ClusterName, run: u32) -> Result<File> {
        if File::open(self.output_path(cluster, run - 1))
            .is_ok_and(|earlier| earlier.try_lock().is_err())
        {
            return Err(Error::TryAgain(format!(
                "OpenTofu has outlived the hub that started run {}, and is still at it; try again once it has ended",
                run - 1
            )));
        }
        let _ = fs::remove_file(self.output_path(cluster, run.saturating_sub(OUTPUTS_KEPT)));
        let path = self.output_path(cluster, run);
        let open = || {
            fs::create_dir_all(self.folder(cluster))?;
            let file = OpenOptions::new().append(true).create(true).open(&path)?;
            file.set_len(0)?;
            file.lock().map(|()| file)
        };
        Ok(open().with_context(|| format!("cannot write {}", path.display()))?)
    }
}
