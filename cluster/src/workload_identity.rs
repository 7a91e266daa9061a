//! Where a cluster's service-account keys are published, so that its cloud can verify its pods' tokens.

use postern_cloud::Provider;
use postern_os::hash::sha256_hex;
use postern_talos::Secrets;

use crate::{CloudSection, Cluster};

impl Cluster {
    /// The `iss` of service accounts' tokens, if the file has `workloadIdentity`.
    ///
    /// Its name follows from the cluster's id. So nobody can guess the name and take it first, and a new cluster of the
    /// same name is another issuer.
    pub fn issuer_url(&self, secrets: &Secrets) -> Option<String> {
        let CloudSection {
            provider,
            account,
            region,
            ..
        } = self.cloud.as_ref().filter(|_| self.workload_identity)?;
        let id = &sha256_hex(secrets.cluster_id())[..16];
        Some(match provider {
            Provider::Aws => {
                let domain = if region.starts_with("cn-") {
                    "amazonaws.com.cn"
                } else {
                    "amazonaws.com"
                };
                format!("https://postern-{account}-oidc-{id}.s3.{region}.{domain}")
            }
            // GCP is handed the keys, and fetches nothing.
            Provider::Gcp => format!("https://postern-{id}.invalid"),
            Provider::Azure => format!("https://postern{id}.blob.core.windows.net/oidc"),
        })
    }
}
