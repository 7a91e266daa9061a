//! What a saved plan would do, from `tofu show -json`.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use crate::Resources;

#[derive(Debug, Default, Deserialize)]
pub struct Plan {
    #[serde(default)]
    resource_changes: Vec<Change>,
}

#[derive(Debug, Deserialize)]
pub struct Change {
    pub address: String,
    #[serde(rename = "type")]
    pub kind: String,
    change: Detail,
}

#[derive(Debug, Deserialize)]
struct Detail {
    actions: Vec<String>,
    before: Value,
    #[serde(default)]
    after: Value,
}

impl Plan {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.resource_changes
            .iter()
            .filter(|change| !change.does("no-op") && !change.does("read"))
    }

    /// Whether it makes or changes anything that launches instances.
    pub fn launches(&self) -> bool {
        let launches = |it: &Change| {
            it.is_group()
                || Resources::with_type(&it.kind)
                    .templates
                    .contains(&it.kind.as_str())
        };
        self.changes()
            .any(|change| launches(change) && !change.change.after.is_null())
    }

    /// Whether it makes a group of this name that it has not had.
    pub fn adds_group(&self, name: &str) -> bool {
        let is_new = |it: &Change| it.is_group() && it.change.before.is_null();
        self.changes()
            .any(|change| is_new(change) && change.change.after["name"] == name)
    }

    /// What it would delete, for good or to make anew, of the network that the nodes are in and of `control_groups`.
    pub fn uproots(&self, control_groups: &[String]) -> Vec<String> {
        let is_vital = |change: &&Change| match change.is_group() {
            true => control_groups
                .iter()
                .any(|name| change.change.before["name"] == **name),
            false => Resources::with_type(&change.kind)
                .node_network
                .iter()
                .any(|start| change.address.starts_with(start)),
        };
        self.changes()
            .filter(|change| change.deletes())
            .filter(is_vital)
            .map(|change| change.address.clone())
            .collect()
    }
}

impl Change {
    pub fn creates(&self) -> bool {
        self.does("create")
    }

    pub fn deletes(&self) -> bool {
        self.does("delete")
    }

    /// Whether it deletes what an edge's clusters rest on.
    pub fn harms_an_edge(&self) -> bool {
        self.deletes()
            && Resources::with_type(&self.kind)
                .persistent
                .contains(&self.kind.as_str())
    }

    fn is_group(&self) -> bool {
        self.kind == Resources::with_type(&self.kind).group
    }

    fn does(&self, action: &str) -> bool {
        self.change.actions.iter().any(|own| own == action)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match (self.deletes(), self.creates()) {
            (true, true) => "-/+",
            (true, false) => "-",
            (false, true) => "+",
            (false, false) => "~",
        };
        write!(f, "{sign} {}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_loss_of_the_nodes_network_or_of_the_control_planes_uproots_a_cluster() {
        let change = |address: &str, name: &str, actions: &[&str]| json!({"address": address, "type": address.split('.').next(), "change": {"actions": actions, "before": {"name": name}}});
        let plan: Plan = serde_json::from_value(json!({"resource_changes": [
            change("aws_vpc.this", "", &["update"]),
            change("aws_subnet.nodes[\"a\"]", "", &["delete"]),
            change("aws_subnet.nat[\"a\"]", "", &["delete"]),
            change("aws_autoscaling_group.one", "control", &["create", "delete"]),
            change("aws_autoscaling_group.other", "workers", &["delete", "create"]),
            change("aws_lb.endpoint", "", &["no-op"]),
        ]}))
        .unwrap();
        assert_eq!(
            plan.uproots(&["control".into()]),
            ["aws_subnet.nodes[\"a\"]", "aws_autoscaling_group.one"]
        );
        assert_eq!(plan.changes().count(), 5);
    }
}
