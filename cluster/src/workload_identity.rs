//! Where a cluster's service-account keys are published, so that its cloud can verify its pods' tokens.

use postern_os::hash::sha256_hex;
use postern_talos::Secrets;

use crate::Cluster;

impl Cluster {
    /// The `iss` of service accounts' tokens, if the file has `workloadIdentity`.
    ///
    /// It is a bucket whose name follows from the cluster's id. So nobody can guess the name and take it first, and a new
    /// cluster of the same name is another issuer.
    pub fn issuer_url(&self, secrets: &Secrets) -> Option<String> {
        let (account, region) = self
            .aws
            .as_ref()
            .filter(|_| self.workload_identity)?
            .place();
        let id = &sha256_hex(secrets.cluster_id())[..16];
        let domain = if region.starts_with("cn-") {
            "amazonaws.com.cn"
        } else {
            "amazonaws.com"
        };
        Some(format!(
            "https://postern-{account}-oidc-{id}.s3.{region}.{domain}"
        ))
    }
}
