//! A subscription's machine sizes, images and quotas.

use std::collections::{BTreeSet, HashMap};

use postern_cloud::{Result, async_trait};
use postern_rest::{Inventory, MachineType, Quota, escape, items, text};
use serde_json::Value;

use crate::{ResourceGroup, arm, scale_sets};

#[async_trait]
impl Inventory for ResourceGroup {
    async fn machine_types(
        &self,
        names: &BTreeSet<&str>,
        _: &[String],
    ) -> Result<HashMap<String, MachineType>> {
        let filter = format!(
            "&$filter={}",
            escape(&format!("location eq '{}'", self.region))
        );
        let all = self
            .list(
                "list machine sizes",
                "providers/Microsoft.Compute/skus",
                &filter,
            )
            .await?;
        let describe = |name: &&str| {
            let sku = all.iter().find(|it| {
                it["resourceType"] == "virtualMachines"
                    && text(&it["name"]).eq_ignore_ascii_case(name)
            })?;
            let capability = |name: &str| {
                items(&sku["capabilities"])
                    .find(|it| it["name"] == name)
                    .map(|it| text(&it["value"]))
            };
            // A size that a region has may still be closed to this subscription.
            let is_open = |zone: &&Value| {
                items(&sku["restrictions"]).all(|it| {
                    it["type"] == "Zone"
                        && items(&it["restrictionInfo"]["zones"]).all(|closed| closed != *zone)
                })
            };
            let zones = items(&sku["locationInfo"][0]["zones"]).filter(is_open);
            let machine_type = MachineType {
                family: text(&sku["family"]).to_lowercase(),
                vcpus: capability("vCPUs")?.parse().ok()?,
                is_arm: capability("CpuArchitectureType") == Some("Arm64"),
                zones: zones
                    .map(|zone| format!("{}-{}", self.region, text(zone)))
                    .collect(),
            };
            Some((name.to_string(), machine_type))
        };
        Ok(names.iter().filter_map(describe).collect())
    }

    /// A version has the architecture of the gallery image that it is of.
    async fn is_for_arm(&self, image: &str) -> Result<Option<bool>> {
        if arm::find(&self.client, image).await?.is_none() {
            return Ok(None);
        }
        let definition = arm::find(
            &self.client,
            image.split("/versions/").next().unwrap_or(image),
        )
        .await?;
        Ok(definition.map(|it| it["properties"]["architecture"] == "Arm64"))
    }

    async fn quotas(&self) -> Result<HashMap<String, Quota>> {
        let path = format!(
            "providers/Microsoft.Compute/locations/{}/usages",
            self.region
        );
        let number = |value: &Value| value.as_u64().unwrap_or_default() as u32;
        let quota = |it: &Value| {
            (
                text(&it["name"]["value"]).to_lowercase(),
                Quota {
                    limit: number(&it["limit"]),
                    used: number(&it["currentValue"]),
                },
            )
        };
        Ok(self
            .list("list quotas", &path, "")
            .await?
            .iter()
            .map(quota)
            .collect())
    }

    fn quotas_for(
        &self,
        machine_type: &MachineType,
        is_spot: bool,
        _: &HashMap<String, Quota>,
    ) -> Vec<String> {
        match is_spot {
            true => vec!["lowprioritycores".into()],
            false => vec!["cores".into(), machine_type.family.clone()],
        }
    }

    async fn size_of(&self, group: &str) -> Result<Option<u32>> {
        let id = format!(
            "{}/providers/Microsoft.Compute/virtualMachineScaleSets/{group}",
            self.id()
        );
        Ok(scale_sets::read(&self.client, &id)
            .await?
            .map(|set| set.capacity() as u32))
    }
}
