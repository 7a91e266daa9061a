//! Replaces an edge's instances a zone at a time, so that the other zones carry the traffic meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use postern_infra::{Plan, Resources};

use super::{Edge, Outputs, check_persistent_resources, instances};
use crate::failure::Outcome;
use crate::output::note;

impl Edge<'_> {
    /// Applies `plan`, which must be the workspace's saved plan.
    ///
    /// No zone is changed while an instance that needs no change is down. So a release that fails to start takes down
    /// only one zone, however often the command is run.
    pub(super) async fn roll_out(&self, plan: &Plan, before: &Outputs, wait: u64) -> Outcome {
        let Resources {
            instance,
            with_instance,
            prerequisites,
            ..
        } = Resources::of(self.provider);
        let known = instances(before);
        let zones = zones_to_start(plan, instance);
        let has_spare = known
            .keys()
            .filter(|name| name.starts_with("gateway"))
            .count()
            > 1;
        let replaces = plan
            .changes()
            .any(|it| it.deletes() && it.address.starts_with(instance));
        if replaces
            && plan.changes().any(|it| {
                prerequisites
                    .iter()
                    .any(|kind| it.address.starts_with(kind))
            })
        {
            let targets = Vec::from_iter(prerequisites.iter().map(ToString::to_string));
            check_persistent_resources(&self.workspace.plan_only(&targets).await?)?;
            self.workspace.apply().await?;
            check_persistent_resources(&self.workspace.plan(false).await?)?;
        }
        if wait == 0 || !has_spare || !replaces {
            return Ok(self.workspace.apply().await?);
        }
        for (done, names) in zones.iter().enumerate() {
            let mut unchanged = known.clone();
            unchanged.retain(|name, _| zones[done..].iter().all(|names| !names.contains(name)));
            let title = Vec::from_iter(names.iter().copied()).join(" and ");
            // If every hub is still to be replaced, none may be answering, and this run may be the repair. Do
            // not wait then.
            if unchanged.keys().any(|name| name.starts_with("hub")) {
                note(&format!(
                    "Waiting for the other zones before {title}. With --wait 0s all are replaced at once."
                ));
                self.wait_until_ready(before, &unchanged, wait).await?;
            }
            note(&format!("Starting a new {title}"));
            // Each is targeted by name, or OpenTofu would change it for every instance.
            let addresses = |name| {
                with_instance
                    .iter()
                    .chain([instance])
                    .map(move |kind| format!("{kind}[\"{name}\"]"))
            };
            // The last zone has no targets, so its step applies all the remaining changes.
            let targets: Vec<_> = names
                .iter()
                .filter(|_| done + 1 < zones.len())
                .flat_map(addresses)
                .collect();
            check_persistent_resources(&self.workspace.plan_only(&targets).await?)?;
            self.workspace.apply().await?;
        }
        Ok(())
    }
}

/// The instances that `plan` starts, by zone. The edge's first zone comes first, since its hub sets up the database.
fn zones_to_start<'a>(plan: &'a Plan, instance: &str) -> Vec<BTreeSet<&'a str>> {
    let mut zones = BTreeMap::<_, BTreeSet<_>>::new();
    for change in plan.changes().filter(|change| change.creates()) {
        if let Some(name) = change
            .address
            .strip_prefix(instance)
            .and_then(|key| key.split('"').nth(1))
        {
            zones
                .entry(name.split_once('-').map(|(_, letter)| letter))
                .or_default()
                .insert(name);
        }
    }
    zones.into_values().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn instances_that_are_made_or_replaced_are_grouped_by_zone_with_the_first_in_front() {
        let change = |kind: &str, name: &str, actions: &[&str]| {
            let change = json!({"actions": actions, "before": null});
            json!({"address": format!("{kind}.this[\"{name}\"]"), "type": kind, "change": change})
        };
        let plan = json!({"resource_changes": [
            change("aws_autoscaling_group", "gateway-a", &["delete", "create"]),
            change("aws_autoscaling_group", "gateway-c", &["update"]),
            change("aws_autoscaling_group", "hub", &["delete", "create"]),
            change("aws_autoscaling_group", "hub-a", &["create"]),
            change("aws_launch_template", "hub-c", &["create"]),
        ]});
        let plan = serde_json::from_value(plan).unwrap();
        assert_eq!(
            zones_to_start(&plan, "aws_autoscaling_group.this"),
            [
                BTreeSet::from(["hub"]),
                BTreeSet::from(["gateway-a", "hub-a"])
            ]
        );
    }
}
