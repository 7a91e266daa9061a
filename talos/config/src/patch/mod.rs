//! Config patches, as talosctl applies them.
//!
//! talosctl merges Go structs, and we merge YAML with no schema. So a field's type is known here only where it decides
//! the outcome, and a misspelt key is caught only directly under `machine` and `cluster`.

mod delete;
mod draft;
mod guard;
mod json;
mod merge;

use std::collections::HashMap;

pub(crate) use self::merge::canonical;
use crate::yaml::{Error, Node, Value};

/// A strategic merge patch of one document or several, or a list of JSON 6902 operations.
#[derive(Clone, Copy)]
pub struct Patch<'a>(pub &'a [Node]);

/// Maps from text to text. In them `0` is text like any other, and a key that is absent cannot be deleted.
const TEXT_MAPS: [&str; 8] = [
    "env",
    "extraArgs",
    "extraManifestHeaders",
    "nodeAnnotations",
    "nodeLabels",
    "nodeTaints",
    "sysctls",
    "sysfs",
];

impl Patch<'_> {
    /// Applies the patch as talosctl would. An error's line is the patch's.
    pub fn apply(self, config: &mut Vec<Node>) -> Result<(), Error> {
        if let [
            document @ Node {
                value: Value::List(operations),
                ..
            },
        ] = self.0
        {
            let main = config.iter_mut().find(|found| id(found) == MAIN);
            json::apply(
                operations,
                main.ok_or_else(|| document.error("there is no v1alpha1 document to patch"))?,
            )?;
        } else {
            let mut places = places_of(config);
            self.0
                .iter()
                .try_for_each(|document| merge_document(document, config, &mut places))?;
        }
        config
            .iter()
            .filter(|found| id(found) == MAIN)
            .try_for_each(guard::check_keys)
    }

    /// Like [`Self::apply`], but refuses a change to what makes the machine this cluster's and this hub's.
    pub fn apply_guarded(self, config: &mut Vec<Node>) -> Result<(), Error> {
        let before = guard::fixed_parts(config);
        let had_roles = guard::has_roles(config);
        self.apply(config)?;
        guard::check_values(had_roles, config, self.0)?;
        guard::check_unchanged(&before, config, self.0)
    }

    /// Whether the patch deletes this very field of `v1alpha1`, or a part of it.
    pub(crate) fn deletes(self, keys: &[String]) -> bool {
        self.0.iter().any(|document| match &document.value {
            Value::List(operations) => json::removes(operations, keys),
            _ => {
                let field = keys.iter().try_fold(document, |node, key| node.get(key));
                field.and_then(delete::line_of_a_mark).is_some()
            }
        })
    }
}

/// A document's `apiVersion`, `kind` and `name`.
type Id<'a> = [Option<&'a str>; 3];

/// The id of the `v1alpha1` document, which has none of the three keys.
const MAIN: Id<'static> = [None; 3];

fn id(document: &Node) -> Id<'_> {
    ["apiVersion", "kind", "name"].map(|key| document.get(key)?.text().ok())
}

/// Where the first document with each id is.
type Places = HashMap<[Option<String>; 3], usize>;

fn places_of(config: &[Node]) -> Places {
    config
        .iter()
        .enumerate()
        .rev()
        .map(|(place, document)| (owned_id(document), place))
        .collect()
}

fn owned_id(document: &Node) -> [Option<String>; 3] {
    id(document).map(|part| part.map(str::to_owned))
}

fn merge_document(
    document: &Node,
    config: &mut Vec<Node>,
    places: &mut Places,
) -> Result<(), Error> {
    document.entries()?;
    match id(document) {
        MAIN => guard::check_keys(document)?,
        [Some(_), Some(_), _] => {}
        _ => {
            return Err(document.error(
                "a document other than `machine` and `cluster` needs `apiVersion` and `kind`",
            ));
        }
    }
    let position = places.get(&owned_id(document)).copied();
    if delete::is_marked(document) {
        let at = position.ok_or_else(|| document.error("there is no such document to delete"))?;
        config.remove(at);
        places.retain(|_, place| *place != at);
        places
            .values_mut()
            .filter(|place| **place > at)
            .for_each(|place| *place -= 1);
        let wanted = id(document);
        if let Some(duplicate) = config.iter().position(|found| id(found) == wanted) {
            places.insert(owned_id(document), duplicate);
        }
        return Ok(());
    }
    // Deletions come first, so a patch can take an item out of a list and put another in its place.
    let mut rest = document.clone();
    if delete::line_of_a_mark(document).is_some() {
        delete::take_out(&mut rest, position.map(|at| &mut config[at]), "")?;
    }
    match position {
        Some(at) => merge::merge(&mut config[at], &rest, "", ""),
        None => {
            places.insert(owned_id(&rest), config.len());
            config.push(rest);
            Ok(())
        }
    }
}
