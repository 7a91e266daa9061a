//! Replaces an edge's instances a zone at a time, so that the other zones carry the traffic meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use postern_infra::Plan;

use super::{Edge, Outputs, instances, keeps_what_lasts};
use crate::failure::Outcome;
use crate::output::note;

const GROUP: &str = "aws_autoscaling_group.this";
/// What the module has one of for each instance. OpenTofu would take along every one of a kind that is not named.
const OF_AN_INSTANCE: [&str; 3] = ["terraform_data.release", "aws_launch_template.this", GROUP];
/// These come before any instance goes: an account's quota may refuse an address, and the caller must be let in to wait.
const BEFOREHAND: [&str; 3] = ["aws_eip.this", "aws_ebs_volume.data", "aws_vpc_security_group_ingress_rule.operators"];
/// OpenTofu takes no targets that leave out either end of a `moved` block.
const MOVED: [&str; 2] = ["aws_vpc_security_group_ingress_rule.gateway", "aws_vpc_security_group_ingress_rule.hub"];

impl Edge<'_> {
    /// Applies `plan`, which is the saved one. No zone is touched while an instance that needs no change is down, so a
    /// release that does not start costs one zone's gateway, however often this is run.
    pub(super) async fn roll_out(&self, plan: &Plan, before: &Outputs, wait: u64) -> Outcome {
        let (known, zones) = (instances(before), zones_to_start(plan));
        let has_spare = known.keys().filter(|name| name.starts_with("gateway")).count() > 1;
        let replaces = plan.changes().any(|it| it.deletes() && it.address.starts_with(GROUP));
        if replaces && plan.changes().any(|it| BEFOREHAND.iter().any(|kind| it.address.starts_with(kind))) {
            let targets = Vec::from_iter(BEFOREHAND.into_iter().chain(MOVED).map(String::from));
            keeps_what_lasts(&self.workspace.plan_only(&targets).await?)?;
            self.workspace.apply().await?;
            keeps_what_lasts(&self.workspace.plan(false).await?)?;
        }
        if wait == 0 || !has_spare || !replaces {
            return Ok(self.workspace.apply().await?);
        }
        for (done, names) in zones.iter().enumerate() {
            let mut settled = known.clone();
            settled.retain(|name, _| zones[done..].iter().all(|names| !names.contains(name)));
            let title = Vec::from_iter(names.iter().copied()).join(" and ");
            // With no hub among them there may be none to ask: this run may be what mends it.
            if settled.keys().any(|name| name.starts_with("hub")) {
                note(&format!("Waiting for the other zones before {title}. With --wait 0s all are replaced at once."));
                self.connect(before, &settled, wait).await?;
            }
            note(&format!("Starting a new {title}"));
            let addresses = |name| OF_AN_INSTANCE.map(|kind| format!("{kind}[\"{name}\"]"));
            // The last step is all that is left.
            let targets: Vec<_> = names.iter().filter(|_| done + 1 < zones.len()).flat_map(addresses).collect();
            keeps_what_lasts(&self.workspace.plan_only(&targets).await?)?;
            self.workspace.apply().await?;
        }
        Ok(())
    }
}

/// The instances that `plan` starts, by zone. The first zone comes first, since the others need what its hub does.
fn zones_to_start(plan: &Plan) -> Vec<BTreeSet<&str>> {
    let mut zones = BTreeMap::<_, BTreeSet<_>>::new();
    for change in plan.changes().filter(|change| change.creates()) {
        if let Some(name) = change.address.strip_prefix(GROUP).and_then(|key| key.split('"').nth(1)) {
            zones.entry(name.split_once('-').map(|(_, letter)| letter)).or_default().insert(name);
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
        assert_eq!(zones_to_start(&plan), [BTreeSet::from(["hub"]), BTreeSet::from(["gateway-a", "hub-a"])]);
    }
}
