//! Postern's one storage account in a resource group: for OpenTofu's state, and an edge's programs and backups.

use std::time::Duration;

use postern_cloud::{Bucket, Error, Result};
use postern_os::hash::sha256_hex;
use postern_rest::{Call, Method};
use serde_json::json;

use crate::container::Container;
use crate::credentials::claim;
use crate::{ResourceGroup, arm};

const DAYS_DELETED_ARE_KEPT: u32 = 30;
/// Storage Blob Data Contributor. To own an account gives no right to its blobs.
const BLOB_ROLE: &str = "ba92f5b4-2d11-453d-a403-e96b0029c9fe";
/// A new role takes minutes to work.
const ROLE_ATTEMPTS: usize = 120;
const PAUSE: Duration = Duration::from_secs(5);

impl ResourceGroup {
    /// Names of accounts are global. One that someone else has taken is in no group of ours, and so is never used.
    pub(crate) fn storage_account(&self) -> String {
        format!("postern{}", &sha256_hex(&self.id())[..16])
    }

    /// Makes the account and the container if need be.
    pub(crate) async fn container(&self, name: &str) -> Result<Container> {
        let account = format!(
            "{}/providers/Microsoft.Storage/storageAccounts/{}",
            self.id(),
            self.storage_account()
        );
        let service = format!("{account}/blobServices/default");
        let id = format!("{service}/containers/{name}");
        // The container comes last, so that it shows the rest to be done.
        if arm::find(&self.client, &id).await?.is_none() {
            let settings = json!({
                "location": self.region,
                "kind": "StorageV2",
                "sku": {"name": "Standard_ZRS"},
                "properties": {"allowBlobPublicAccess": false, "allowSharedKeyAccess": false, "minimumTlsVersion": "TLS1_2"},
            });
            arm::ensure(&self.client, &account, &settings).await?;
            let retention = json!({"enabled": true, "days": DAYS_DELETED_ARE_KEPT});
            let settings = json!({"properties": {"deleteRetentionPolicy": retention, "containerDeleteRetentionPolicy": retention}});
            self.client
                .send(
                    Call::new("turn soft delete on", Method::PUT, arm::url(&service))
                        .json(&settings),
                )
                .await?;
            arm::ensure(
                &self.client,
                &id,
                &json!({"properties": {"publicAccess": "None"}}),
            )
            .await?;
        }
        let container = Container::new(&self.credentials, &self.storage_account(), name)?;
        if !container.admits().await? {
            self.let_the_caller_into(&account, &container).await?;
        }
        Ok(container)
    }

    async fn let_the_caller_into(&self, account: &str, container: &Container) -> Result<()> {
        let caller = claim(&self.client.token().await?, "oid");
        let hash = sha256_hex(&format!("{account} {caller}"));
        let name = [
            &hash[..8],
            &hash[8..12],
            &hash[12..16],
            &hash[16..20],
            &hash[20..32],
        ]
        .join("-");
        let role = format!(
            "/subscriptions/{}/providers/Microsoft.Authorization/roleDefinitions/{BLOB_ROLE}",
            self.subscription
        );
        let url = arm::url(&format!(
            "{account}/providers/Microsoft.Authorization/roleAssignments/{name}"
        ));
        let call = Call::new(
            format!("get access to {}", container.url()),
            Method::PUT,
            url,
        );
        match self
            .client
            .send(
                call.json(
                    &json!({"properties": {"roleDefinitionId": role, "principalId": caller}}),
                ),
            )
            .await
        {
            // It has the role under another name.
            Err(refusal) if refusal.status != Some(409) => return Err(refusal.into()),
            _ => {}
        }
        for _ in 0..ROLE_ATTEMPTS {
            if container.admits().await? {
                return Ok(());
            }
            tokio::time::sleep(PAUSE).await;
        }
        Err(Error::Unavailable(format!(
            "the role for {} does not work yet; run this again",
            container.url()
        )))
    }
}
