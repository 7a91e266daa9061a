//! Changes nodes in place, by paths of keys.

use super::{Entry, Node, Value};

impl Node {
    /// The node at these keys, which is null if it is new. `None` if something on the way is not a map.
    pub fn place_mut(&mut self, keys: &[impl AsRef<str>]) -> Option<&mut Node> {
        keys.iter()
            .try_fold(self, |map, key| map.child_mut(key.as_ref()))
    }

    /// Sets the value at `path`, unless there is one. A map that is there gets the keys that it lacks.
    pub fn fill(&mut self, path: &str, value: Node) {
        if let Some(place) = self.place_mut(&path.split('.').collect::<Vec<_>>()) {
            place.fill_from(value);
        }
    }

    /// Takes out the value at `path`, and each map above it that is then empty.
    pub fn take(&mut self, path: &str) -> Option<Node> {
        let Some((key, rest)) = path.split_once('.') else {
            return self.take_key(path);
        };
        let child = self.get_mut(key)?;
        let taken = child.take(rest)?;
        if child.entries().is_ok_and(<[_]>::is_empty) {
            self.take_key(key);
        }
        Some(taken)
    }

    fn take_key(&mut self, key: &str) -> Option<Node> {
        let Value::Map(entries) = &mut self.value else {
            return None;
        };
        let place = entries.iter().position(|entry| entry.key == key)?;
        Some(entries.remove(place).node).filter(|node| !node.is_null())
    }

    fn fill_from(&mut self, value: Node) {
        if self.is_null() {
            *self = value;
        } else if let Value::Map(more) = value.value {
            for Entry { key, node, .. } in more {
                if let Some(child) = self.child_mut(&key) {
                    child.fill_from(node);
                }
            }
        }
    }

    fn child_mut(&mut self, key: &str) -> Option<&mut Node> {
        if self.is_null() {
            self.value = Value::Map(Vec::new());
        }
        let Value::Map(entries) = &mut self.value else {
            return None;
        };
        let place = entries.iter().position(|entry| entry.key == key);
        let place = place.unwrap_or_else(|| {
            entries.push(Entry {
                key: key.into(),
                line: 0,
                node: serde_json::Value::Null.into(),
            });
            entries.len() - 1
        });
        Some(&mut entries[place].node)
    }
}
