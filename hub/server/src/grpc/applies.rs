//! What an apply did, and the files that were applied, as messages.

use postern_model::{Bundle, IncludedFile, Revision};
use postern_proto::v1;

use super::messages::temporary_rule;
use crate::services::clusters::{Applied, NodePreview};

pub fn revision(
    Revision {
        number,
        at,
        user,
        changes,
    }: Revision,
) -> v1::Revision {
    v1::Revision {
        number,
        at: at.0,
        user,
        changes,
    }
}

pub fn bundle(Bundle { text, files }: Bundle) -> v1::GetRevisionReply {
    let file = |IncludedFile { path, name, text }| v1::IncludedFile { path, name, text };
    v1::GetRevisionReply {
        text,
        is_whole: files.is_some(),
        files: files.into_iter().flatten().map(file).collect(),
    }
}

impl From<Applied> for v1::ApplyClusterReply {
    fn from(applied: Applied) -> Self {
        Self {
            cluster: applied.cluster.into(),
            created: applied.created,
            changed: !applied.changes.is_empty()
                || !applied.nodes.is_empty()
                || !applied.irreversible.is_empty(),
            differences: applied
                .changes
                .iter()
                .map(|line| difference(line))
                .collect(),
            config_differences: applied
                .config_changes
                .iter()
                .map(|line| config_difference(line))
                .collect(),
            changes: applied.changes,
            config_changes: applied.config_changes,
            warnings: applied.warnings,
            broken_flows: applied.broken_flows,
            nodes_to_change: applied.nodes.len() as u32,
            nodes: applied.nodes.into_iter().map(node_change).collect(),
            left_behind: applied.left_behind,
            irreversible: applied.irreversible,
            infra_is_due: applied.infra_is_due,
            revision: applied.revision,
            temporary_rules: applied.temporary_rules.iter().map(temporary_rule).collect(),
        }
    }
}

fn node_change(
    NodePreview {
        record,
        talos,
        kubernetes,
        reboots,
        ..
    }: NodePreview,
) -> v1::NodeChange {
    let [talos, kubernetes] = [talos, kubernetes].map(|version| Some(version?.to_string()));
    v1::NodeChange {
        name: record.name,
        pool: record.pool,
        talos,
        kubernetes,
        reboots,
    }
}

/// Takes apart a line of the form `SIGN SUBJECT: VALUE`. A manifest's has no colon.
fn difference(line: &str) -> v1::Difference {
    let (sign, rest) = line.split_once(' ').unwrap_or_default();
    let action = match sign {
        "+" => "add",
        "-" => "remove",
        _ => "change",
    };
    let (subject, value) = rest
        .split_once(": ")
        .or(rest.split_once(' '))
        .unwrap_or((rest, ""));
    v1::Difference {
        action: action.into(),
        subject: subject.into(),
        field: None,
        value: value.into(),
    }
}

/// The same for `SIGN MACHINES: FIELD: VALUE`.
fn config_difference(line: &str) -> v1::Difference {
    let outer = difference(line);
    let (field, value) = outer.value.split_once(": ").unwrap_or((&outer.value, ""));
    v1::Difference {
        field: Some(field.into()),
        value: value.into(),
        ..outer.clone()
    }
}
