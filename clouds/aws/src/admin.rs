//! An [`Account`] in an administrator's hands.

use postern_cloud::{Admin, Disk, Finding, GroupName, Network, Result, async_trait};
use secrecy::SecretString;
use serde_json::{Value, json};

use crate::Account;
use crate::import::Import;

#[async_trait]
impl Admin for Account {
    fn id(&self) -> &str {
        &self.id
    }

    async fn networks(&self) -> Result<Vec<Network>> {
        Account::networks(self).await
    }

    async fn peers_of(&self, network: &str) -> Result<Vec<String>> {
        Account::peers_of(self, network).await
    }

    fn check_secret_name(&self, name: &str) -> std::result::Result<(), String> {
        match name.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "secretsmanager", region, _, "secret", _] if region == self.region => Ok(()),
            _ => Err(format!("the ARN of a secret in {}", self.region)),
        }
    }

    async fn secret(&self, name: &str) -> Result<Option<SecretString>> {
        Account::secret(self, name).await
    }

    async fn prepare_edge(&self, variables: &mut Value, is_new: bool) -> Result<()> {
        let name = variables["name"].as_str().unwrap_or_default();
        // IAM's names hold for every region, so another region's edge may have the plain ones.
        if is_new && self.has_role(&format!("{name}-hub")).await? {
            variables["iam_name"] = json!(format!("{name}-{}", self.region));
        }
        self.bucket().await?.tidy_by_rule().await
    }

    /// The boundary of the nodes' roles is part of the edge, and holds for the clusters that it has already.
    async fn check_edge_change(&self, variables: &Value, network: &str) -> Result<Option<Finding>> {
        let name = variables["iam_name"]
            .as_str()
            .or(variables["name"].as_str());
        self.check_volumes(&format!("{}-infra", name.unwrap_or_default()), network)
            .await
    }

    async fn launch_failures(&self, groups: &[GroupName]) -> Result<Vec<String>> {
        Account::launch_failures(self, groups).await
    }

    async fn import(&self, disk: Disk<'_>) -> Result<String> {
        let import = Import {
            account: self,
            name: disk.name,
            is_arm: disk.is_arm,
            progress: disk.progress,
        };
        import.run(disk.contents).await
    }
}
