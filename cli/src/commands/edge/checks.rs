//! Looks at the account before an edge is made or changed.

use postern_cloud::heed;
use postern_infra::edge_needs;
use serde_json::{Value, json};

use super::{Changes, Edge, strings};
use crate::failure::{Failure, Outcome};
use crate::output::note;

/// How many zones a new edge is in, unless it is told. With two, egress outlives the loss of either.
pub const USUAL_ZONES: usize = 2;

impl Edge<'_> {
    /// Chooses what is fixed once an edge exists.
    pub(super) async fn first_variables(&self, zone: Option<&String>) -> Outcome<Value> {
        let account = self.workspace.tofu.account;
        let mut zones = account.zones().await?;
        zones.sort_by_key(|it| (Some(it) != zone, it.clone()));
        zones.truncate(USUAL_ZONES);
        let mut variables = json!({"name": self.name, "zones": zones});
        // IAM's names hold for every region, so another region's edge may have the plain ones.
        if account.has_role(&format!("{}-hub", self.name)).await? {
            variables["iam_name"] = json!(format!("{}-{}", self.name, account.region));
        }
        Ok(variables)
    }

    pub(super) async fn check(
        &self,
        variables: &Value,
        changes: &Changes,
        is_new: bool,
    ) -> Outcome {
        super::settings::check_together(variables).map_err(Failure::Invalid)?;
        let account = self.workspace.tofu.account;
        for arn in changes
            .settings
            .iter()
            .filter_map(|setting| setting.secret())
        {
            let missing = || {
                Failure::Invalid(format!(
                    "the secret {arn} has no value in {}",
                    account.region
                ))
            };
            account.secret(arn).await?.ok_or_else(missing)?;
        }
        let mut zones = strings(&variables["zones"]);
        zones.extend(variables["zone"].as_str());
        zones.sort_by_key(|zone| (variables["zone"] != *zone, *zone));
        zones.dedup();
        let mut zones: Vec<String> = zones.into_iter().map(Into::into).collect();
        if zones.is_empty() {
            zones.extend(account.zones().await?.into_iter().min());
        }
        if zones.len() == 1 {
            note(
                "warning: the edge is in one zone, and all egress would be lost with it; --zones adds another",
            );
        }
        Ok(heed(
            &account.check(&edge_needs(variables, zones, is_new)).await,
            note,
        )?)
    }

    /// The boundary of the nodes' roles is part of the edge, and holds for the clusters that it has already.
    pub(super) async fn check_volumes(&self, variables: &Value, network: &str) -> Outcome {
        let role = format!(
            "{}-infra",
            variables["iam_name"].as_str().unwrap_or(self.name)
        );
        let finding = self
            .workspace
            .tofu
            .account
            .check_volumes(&role, network)
            .await?;
        Ok(heed(finding.as_slice(), note)?)
    }
}
