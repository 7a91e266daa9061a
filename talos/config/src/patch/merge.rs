//! Strategic merge: maps merge, lists grow, and an empty value changes nothing.

use std::collections::HashMap;

use super::TEXT_MAPS;
use crate::yaml::{Entry, Error, Node, Value};

/// The fields that a patch replaces whole, by their parent's key and their own.
const REPLACED: [(&str, &str); 5] = [
    ("network", "podSubnets"),
    ("network", "serviceSubnets"),
    ("apiServer", "auditPolicy"),
    ("", "ingress"),
    ("portSelector", "ports"),
];

/// How the names of the fields end that hold one of Go's durations.
const DURATIONS: [&str; 4] = ["Interval", "Lifetime", "Timeout", "timeout"];

/// The limit on a keyed list's length, since each item of a list that merges by key is compared with every other.
const KEYED_ITEMS: usize = 1000;
const INDEX_THRESHOLD: usize = 16;

/// Merges `right` into `left`, which stands under `key`, which stands under `parent`.
pub fn merge(left: &mut Node, right: &Node, parent: &str, key: &str) -> Result<(), Error> {
    // From Talos 1.13 an argument is one value or a list of them, and either replaces the other.
    let is_replaced = left.is_null() || REPLACED.contains(&(parent, key)) || parent == "extraArgs";
    match (&mut left.value, &right.value) {
        _ if changes_nothing(right, parent, key) => {}
        (Value::Scalar { .. }, Value::Scalar { .. }) => *left = right.clone(),
        _ if is_replaced => *left = right.clone(),
        (Value::Map(entries), Value::Map(more)) => {
            let places = places(entries, more);
            more.iter()
                .zip(places)
                .try_for_each(|(entry, place)| merge_entry(entries, place, entry, key))?
        }
        (Value::List(items), Value::List(more)) => more
            .iter()
            .try_for_each(|item| merge_item(items, item, key))?,
        (Value::Map(_), _) => return Err(right.error(format!("`{key}` takes keys and values"))),
        (Value::List(_), _) => return Err(right.error(format!("`{key}` takes a list"))),
        (Value::Scalar { .. }, _) => return Err(right.error(format!("`{key}` takes one value"))),
    }
    Ok(())
}

/// Where each key of `wanted` is among `entries`. Both may have a hundred thousand keys.
pub fn places(entries: &[Entry], wanted: &[Entry]) -> Vec<Option<usize>> {
    if wanted.len() < INDEX_THRESHOLD {
        return wanted
            .iter()
            .map(|entry| entries.iter().position(|found| found.key == entry.key))
            .collect();
    }
    let index: HashMap<&str, usize> = entries.iter().map(|entry| &*entry.key).zip(0..).collect();
    wanted
        .iter()
        .map(|entry| index.get(&*entry.key).copied())
        .collect()
}

/// Whether `node` is one of Go's zero values other than `false`, which a merge skips.
fn changes_nothing(node: &Node, parent: &str, key: &str) -> bool {
    let Value::Scalar { text, quoted } = &node.value else {
        return node.entries().is_ok_and(<[_]>::is_empty);
    };
    let is_duration = DURATIONS.iter().any(|ending| key.ends_with(ending));
    let is_no_time = text.starts_with('0') && text.chars().all(|c| "0.hmnsu".contains(c));
    let is_zero = (text == "0" && !quoted) || (is_duration && is_no_time);
    node.is_null() || text.is_empty() || (is_zero && !TEXT_MAPS.contains(&parent))
}

fn merge_entry(
    entries: &mut Vec<Entry>,
    place: Option<usize>,
    entry: &Entry,
    parent: &str,
) -> Result<(), Error> {
    match (place, &entry.node.value) {
        (Some(at), _) => return merge(&mut entries[at].node, &entry.node, parent, &entry.key),
        // The items of a keyed list also merge with each other.
        (None, Value::List(_)) if !item_keys(&entry.key).is_empty() => {
            let mut node = Node {
                value: Value::List(Vec::new()),
                line: entry.node.line,
            };
            merge(&mut node, &entry.node, parent, &entry.key)?;
            entries.push(Entry {
                key: entry.key.clone(),
                line: entry.line,
                node,
            });
        }
        (None, _) => entries.push(entry.clone()),
    }
    Ok(())
}

fn merge_item(items: &mut Vec<Node>, item: &Node, list: &str) -> Result<(), Error> {
    let spelt = |item: &Node, key: &str| item.get(key).map(canonical);
    let key = item_keys(list).iter().find(|key| item.get(key).is_some());
    if key.is_some() && items.len() >= KEYED_ITEMS {
        return Err(item.error(format!("`{list}` is over the limit of {KEYED_ITEMS} items")));
    }
    match key.and_then(|key| {
        items
            .iter_mut()
            .find(|found| spelt(found, key) == spelt(item, key))
    }) {
        Some(same) => merge(same, item, list, "item")?,
        None => items.push(item.clone()),
    }
    Ok(())
}

/// What makes two items of a list the same item: the first of these keys that the new one has.
fn item_keys(list: &str) -> &'static [&'static str] {
    match list {
        "interfaces" => &["interface", "deviceSelector"],
        "vlans" => &["vlanId"],
        "admissionControl" => &["name"],
        "configFiles" => &["mountPath"],
        _ => &[],
    }
}

/// Returns the same text for the same value, whatever its quoting and the order of its keys.
pub fn canonical(node: &Node) -> String {
    match &node.value {
        Value::Scalar { text, .. } => format!("{text:?}"),
        Value::List(items) => format!("[{}]", items.iter().map(canonical).collect::<String>()),
        Value::Map(entries) => {
            let mut fields: Vec<String> = entries
                .iter()
                .map(|e| format!("{:?}: {}", e.key, canonical(&e.node)))
                .collect();
            fields.sort();
            format!("{{{}}}", fields.concat())
        }
    }
}
