//! A project's machine types, images and quotas.

use std::collections::{BTreeSet, HashMap};

use postern_cloud::{Result, async_trait};
use postern_rest::{Call, Inventory, MachineType, Quota, items, text};
use serde_json::Value;

use crate::{Project, compute, groups};

/// Families with no quota of their own in a region.
const PLAIN_FAMILIES: [&str; 4] = ["E2", "F1", "G1", "N1"];
const SPOT_QUOTA: &str = "PREEMPTIBLE_CPUS";

impl Project {
    async fn find(&self, what: &str, path: &str) -> Result<Option<Value>> {
        self.client.find(Call::get(what, compute::url(path))).await
    }
}

#[async_trait]
impl Inventory for Project {
    async fn machine_types(
        &self,
        names: &BTreeSet<&str>,
        zones: &[String],
    ) -> Result<HashMap<String, MachineType>> {
        let mut types = HashMap::new();
        for name in names {
            for zone in zones {
                let path = format!("projects/{}/zones/{zone}/machineTypes/{name}", self.id);
                let Some(found) = self.find("read a machine type", &path).await? else {
                    continue;
                };
                let machine_type = types
                    .entry(name.to_string())
                    .or_insert_with(|| MachineType {
                        family: name.split('-').next().unwrap_or_default().to_uppercase(),
                        vcpus: found["guestCpus"].as_u64().unwrap_or_default() as u32,
                        is_arm: found["architecture"] == "ARM64",
                        zones: Vec::new(),
                    });
                machine_type.zones.push(zone.clone());
            }
        }
        Ok(types)
    }

    async fn is_for_arm(&self, image: &str) -> Result<Option<bool>> {
        Ok(self
            .find("read an image", image)
            .await?
            .map(|image| image["architecture"] == "ARM64"))
    }

    async fn quotas(&self) -> Result<HashMap<String, Quota>> {
        let number = |value: &Value| value.as_f64().unwrap_or_default() as u32;
        let quota = |it: &Value| {
            (
                text(&it["metric"]).into(),
                Quota {
                    limit: number(&it["limit"]),
                    used: number(&it["usage"]),
                },
            )
        };
        Ok(items(&self.read_region().await?["quotas"])
            .map(quota)
            .collect())
    }

    /// Spot instances use the ordinary quota, unless the project has been given one for them.
    fn quotas_for(
        &self,
        MachineType { family, .. }: &MachineType,
        is_spot: bool,
        all: &HashMap<String, Quota>,
    ) -> Vec<String> {
        if is_spot && all.get(SPOT_QUOTA).is_some_and(|quota| quota.limit > 0) {
            vec![SPOT_QUOTA.into()]
        } else if PLAIN_FAMILIES.contains(&family.as_str()) {
            vec!["CPUS".into()]
        } else {
            vec![format!("{family}_CPUS")]
        }
    }

    async fn size_of(&self, group: &str) -> Result<Option<u32>> {
        let found = self
            .find(
                "read a managed instance group",
                &groups::path(&self.id, &self.region, group),
            )
            .await?;
        Ok(found.map(|group| group["targetSize"].as_u64().unwrap_or_default() as u32))
    }
}
