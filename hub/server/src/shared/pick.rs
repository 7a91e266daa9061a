//! Finds the one record that a user means.

use std::sync::Arc;

use postern_cluster::{Cluster, Pool, check_name};
use postern_model::{ClusterName, NodeRecord, UserRole};

use crate::base::error::{Error, Result};

/// The one of `items` that `wanted` names, wholly or by a prefix. An item's first name is its id, which outranks others.
pub fn pick<'a, T, const N: usize>(
    items: impl Iterator<Item = &'a T> + Clone,
    what: &str,
    wanted: &str,
    names: impl Fn(&'a T) -> [&'a str; N],
) -> Result<&'a T> {
    let by_id = |names: [&str; N]| names[0] == wanted;
    let by_name = |names: [&str; N]| names.contains(&wanted);
    let by_prefix =
        |names: [&str; N]| !wanted.is_empty() && names.iter().any(|name| name.starts_with(wanted));
    for matches in [
        &by_id as &dyn Fn([&'a str; N]) -> bool,
        &by_name,
        &by_prefix,
    ] {
        match &Vec::from_iter(items.clone().filter(|item| matches(names(item))))[..] {
            [] => {}
            [only] => return Ok(only),
            several => {
                let ids: Vec<&str> = several.iter().take(5).map(|item| names(item)[0]).collect();
                let count = several.len();
                let advice = format!("name one by its id: {}", ids.join(", "));
                return Err(Error::Conflict(format!(
                    "{wanted:?} fits {count} {what}s; {advice}"
                )));
            }
        }
    }
    Err(Error::NotFound(format!(
        "there is no {what} {wanted:?}; `postern {what}s list` shows them"
    )))
}

/// By its id, its name or its instance's id.
pub fn pick_node<'a>(
    nodes: impl Iterator<Item = &'a Arc<NodeRecord>> + Clone,
    wanted: &str,
) -> Result<Arc<NodeRecord>> {
    pick(nodes, "node", wanted, |node| {
        [
            &node.id,
            &node.name,
            node.instance_id().map_or(&node.name, |id| id),
        ]
    })
    .cloned()
}

pub fn pick_pool<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Pool> {
    cluster.pool_or_advice(name).map_err(Error::NotFound)
}

/// A role, and the one cluster that it is for if it is not for all.
pub fn pick_role(role: &str, cluster: Option<&str>) -> Result<(UserRole, Option<ClusterName>)> {
    let unknown = |_| {
        Error::Invalid(format!(
            "{role:?} is not a role; expected admin, operator, planner or viewer"
        ))
    };
    cluster
        .map(check_name)
        .transpose()
        .map_err(Error::Invalid)?;
    Ok((role.parse().map_err(unknown)?, cluster.map(Into::into)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_outranks_a_name_and_a_name_a_prefix_and_a_tie_is_an_error() {
        let items = [["abc", "web"], ["abd", "abc"], ["xyz", "web2"]];
        let picked =
            |wanted| pick(items.iter(), "node", wanted, |names| *names).map(|names| names[0]);
        assert_eq!(
            ["abc", "web", "x", "abd"].map(|wanted| picked(wanted).unwrap()),
            ["abc", "abc", "xyz", "abd"]
        );
        assert!(matches!(picked("ab"), Err(Error::Conflict(_))));
        assert!(matches!(picked(""), Err(Error::NotFound(_))));
    }
}
