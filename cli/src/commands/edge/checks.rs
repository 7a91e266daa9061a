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
    pub(super) async fn first_variables(&self, zone: Option<&str>) -> Outcome<Value> {
        let zone = zone.map(|zone| self.zone_in_full(zone));
        let mut zones = self.workspace.tofu.account.zones().await?;
        zones.sort_by_key(|it| (Some(it) != zone.as_ref(), it.clone()));
        zones.truncate(USUAL_ZONES);
        Ok(json!({"name": self.name, "zones": zones}))
    }

    pub(super) async fn check(
        &self,
        variables: &Value,
        changes: &Changes,
        is_new: bool,
    ) -> Outcome {
        super::settings::check_together(variables).map_err(Failure::Invalid)?;
        let account = self.workspace.tofu.account;
        for name in changes
            .settings
            .iter()
            .filter_map(|setting| setting.secret())
        {
            account
                .check_secret_name(name)
                .map_err(|form| Failure::Invalid(format!("--set takes {form}")))?;
            let missing =
                || Failure::Invalid(format!("the secret {name} has no value in {}", self.region));
            account.secret(name).await?.ok_or_else(missing)?;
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
            &account
                .check(&edge_needs(self.provider, variables, zones, is_new))
                .await,
            note,
        )?)
    }
}
