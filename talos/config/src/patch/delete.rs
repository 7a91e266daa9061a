//! `$patch: delete`.

use super::TEXT_MAPS;
use super::merge::places;
use crate::yaml::{Entry, Error, Node, Value, closest};

const MARK: &str = "$patch";

pub fn is_marked(node: &Node) -> bool {
    node.get(MARK)
        .is_some_and(|value| value.text() == Ok("delete"))
}

/// Deletes from `config` what the map `patch` marks, and takes the marks out of `patch`. Both stand under `key`.
///
/// Returns whether marks were all that `patch` held.
pub fn take_out(patch: &mut Node, mut config: Option<&mut Node>, key: &str) -> Result<bool, Error> {
    let Value::Map(entries) = &mut patch.value else {
        return Ok(false);
    };
    let all = entries.len();
    let mut kept = Vec::new();
    let places = places(
        config
            .as_deref()
            .and_then(|config| config.entries().ok())
            .unwrap_or_default(),
        entries,
    );
    for (mut entry, place) in std::mem::take(entries).into_iter().zip(places) {
        let is_spent = if entry.key == MARK {
            return Err(entry.node.error("`$patch` takes only `delete`"));
        } else if is_marked(&entry.node) {
            delete_key(config.as_deref_mut(), &entry, key).map(|()| true)?
        } else {
            let theirs = config
                .as_deref_mut()
                .zip(place)
                .and_then(|(map, place)| value_near(map, place, &entry.key));
            match &mut entry.node.value {
                Value::List(items) => take_out_items(items, theirs)?,
                _ => take_out(&mut entry.node, theirs, &entry.key)?,
            }
        };
        if !is_spent {
            kept.push(entry);
        }
    }
    *entries = kept;
    Ok(all > 0 && entries.is_empty())
}

/// The value of a key that was at `place`, before others in front of it may have been deleted.
fn value_near<'a>(map: &'a mut Node, place: usize, key: &str) -> Option<&'a mut Node> {
    let Value::Map(entries) = &mut map.value else {
        return None;
    };
    let entry = entries
        .iter_mut()
        .take(place + 1)
        .rev()
        .find(|entry| entry.key == key)?;
    Some(&mut entry.node).filter(|node| !node.is_null())
}

fn delete_key(map: Option<&mut Node>, entry: &Entry, parent: &str) -> Result<(), Error> {
    let absent = || {
        Error::new(
            entry.line,
            format!("there is no {:?} under `{parent}` to delete", entry.key),
        )
    };
    let Some(Node {
        value: Value::Map(entries),
        ..
    }) = map
    else {
        // To Go, `registries` is always there. Any other section that is not set has no fields.
        return if parent == "registries" {
            Ok(())
        } else {
            Err(absent())
        };
    };
    if entries
        .extract_if(.., |found| found.key == entry.key)
        .count()
        > 0
    {
        return Ok(());
    }
    // A field that is not set is still there to Go, and deleting it changes nothing. A map's key is not.
    let is_map = TEXT_MAPS.contains(&parent) || ["mirrors", "config"].contains(&parent);
    let siblings: Vec<&str> = entries.iter().map(|sibling| sibling.key.as_str()).collect();
    // Once the mark is taken out, talosctl can no longer see a typo in the key.
    let typo_of =
        closest(&entry.key, &siblings).filter(|meant| meant.len().abs_diff(entry.key.len()) <= 1);
    match typo_of.filter(|_| !["machine", "cluster"].contains(&parent)) {
        Some(meant) => Err(Error::new(
            entry.line,
            format!("{}; did you mean `{meant}`?", absent().message),
        )),
        None if is_map => Err(absent()),
        None => Ok(()),
    }
}

/// A marked item deletes the first item that has the same value for its first other key.
fn take_out_items(items: &mut Vec<Node>, mut list: Option<&mut Node>) -> Result<bool, Error> {
    let marked: Vec<Node> = items.extract_if(.., |item| is_marked(item)).collect();
    if let Some(line) = items.iter().find_map(line_of_a_mark) {
        return Err(Error::new(
            line,
            "`$patch: delete` can delete an item of a list, and nothing inside one",
        ));
    }
    for item in &marked {
        let selector = item.entries()?.iter().find(|entry| entry.key != MARK);
        let Entry { key, node, .. } =
            selector.ok_or_else(|| item.error("give a key that says which item to delete"))?;
        let value = node.text()?;
        let absent = || {
            item.error(format!(
                "there is no item whose {key:?} is {value:?} to delete"
            ))
        };
        let Some(Node {
            value: Value::List(theirs),
            ..
        }) = list.as_deref_mut()
        else {
            return Err(absent());
        };
        let position = theirs.iter().position(|found| {
            found
                .get(key)
                .is_some_and(|found| found.text() == Ok(value))
        });
        theirs.remove(position.ok_or_else(absent)?);
    }
    Ok(!marked.is_empty() && items.is_empty())
}

pub fn line_of_a_mark(node: &Node) -> Option<usize> {
    match &node.value {
        Value::Scalar { .. } => None,
        Value::List(items) => items.iter().find_map(line_of_a_mark),
        Value::Map(entries) => entries.iter().find_map(|e| {
            (e.key == MARK)
                .then_some(e.line)
                .or_else(|| line_of_a_mark(&e.node))
        }),
    }
}
