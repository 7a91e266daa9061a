//! What to publish so that a cloud trusts the hub's tokens, or those of a cluster's pods.

use postern_cloud::Provider;
use postern_model::{Actor, ClusterName, Permission};

use super::InfraRuns;
use crate::base::error::{Error, Result};
use crate::shared::hub_issuer::SUBJECT;
use crate::shared::issuer_documents::IssuerDocuments;

/// What a cloud must find at an issuer's URL, and what a role's trust policy asks of its tokens.
pub struct PublishedIssuer {
    pub documents: IssuerDocuments,
    pub audience: &'static str,
    pub subject: &'static str,
}

impl InfraRuns {
    /// The hub's own issuer, or with `cluster`, that of its pods.
    pub async fn issuer(
        &self,
        actor: &Actor,
        cluster: Option<&ClusterName>,
    ) -> Result<PublishedIssuer> {
        actor.require_in(Permission::Read, cluster)?;
        let Some(name) = cluster else {
            let unset =
                || Error::Conflict("this hub is no issuer; start it with --oidc-issuer URL".into());
            return Ok(PublishedIssuer {
                documents: self
                    .own_issuer
                    .as_ref()
                    .ok_or_else(unset)?
                    .documents()
                    .await?,
                audience: Provider::default().facts().token_audience,
                subject: SUBJECT,
            });
        };
        let record = self.store.read().await?.cluster(name).await?;
        let unset = || {
            Error::Conflict(format!(
                "the file of cluster {name} has no `workloadIdentity: true`"
            ))
        };
        Ok(PublishedIssuer {
            documents: self.setup.issuer_of(&record)?.ok_or_else(unset)?,
            audience: record.spec.provider().facts().token_audience,
            subject: "system:serviceaccount:NAMESPACE:NAME",
        })
    }
}
