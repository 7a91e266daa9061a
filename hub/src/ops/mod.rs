//! What operators and gateways ask of the hub, apart from how they ask it.

mod apply;
mod clusters;
mod egress;
mod fit;
mod gateways;
mod hubs;
mod nodes;
mod peers;
mod removal;
mod tokens;
mod users;

pub use egress::rule_for;
pub use gateways::{Told, gateways_for};
pub use tokens::use_token;

use crate::error::{Error, Result};

/// The one of `items` that `wanted` names, wholly or by a prefix. An earlier name of an item outranks a later one.
fn pick<'a, T>(items: &'a [T], what: &str, wanted: &str, names: impl Fn(&'a T) -> Vec<&'a str>) -> Result<&'a T> {
    let matching = |test: &dyn Fn(&[&str]) -> bool| items.iter().filter(|item| test(&names(item))).collect::<Vec<_>>();
    let by_id = matching(&|names| names[0] == wanted);
    let by_name = matching(&|names| names.contains(&wanted));
    let by_prefix = matching(&|names| !wanted.is_empty() && names.iter().any(|name| name.starts_with(wanted)));
    match [by_id, by_name, by_prefix].into_iter().find(|found| !found.is_empty()).as_deref() {
        Some([only]) => Ok(only),
        Some(several) => {
            let ids: Vec<&str> = several.iter().take(5).map(|item| names(item)[0]).collect();
            Err(Error::Conflict(format!(
                "{wanted:?} fits {} {what}s; name one by its id: {}",
                several.len(),
                ids.join(", ")
            )))
        }
        None => Err(Error::NotFound(format!("there is no {what} {wanted:?}; `postern {what}s list` shows them"))),
    }
}

fn pool_of<'a>(cluster: &'a postern_cluster::Cluster, name: &str) -> Result<&'a postern_cluster::Pool> {
    cluster.pool_or_advice(name).map_err(Error::NotFound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_outranks_a_name_and_a_name_a_prefix_and_a_tie_is_an_error() {
        let items = [["abc", "web"], ["abd", "abc"], ["xyz", "web2"]];
        let picked = |wanted| pick(&items, "node", wanted, |names| names.to_vec()).map(|names| names[0]);
        assert_eq!(["abc", "web", "x", "abd"].map(|wanted| picked(wanted).unwrap()), ["abc", "abc", "xyz", "abd"]);
        assert!(matches!(picked("ab"), Err(Error::Conflict(_))));
        assert!(matches!(picked(""), Err(Error::NotFound(_))));
    }
}
