//! JSON Patch (RFC 6902), on nodes, so that scalars stay as they were typed.

use super::draft::Draft;
use super::merge::canonical;
use crate::yaml::{Allowance, DEPTH_LIMIT, Error, Node, SIZE_LIMIT, Value, too_deep};

#[derive(Clone, Copy)]
enum Op {
    Add,
    Remove,
    Replace,
    Move,
    Copy,
    Test,
}

const OPS: [(&str, Op); 6] = [
    ("add", Op::Add),
    ("remove", Op::Remove),
    ("replace", Op::Replace),
    ("move", Op::Move),
    ("copy", Op::Copy),
    ("test", Op::Test),
];

pub fn apply(operations: &[Node], root: &mut Node) -> Result<(), Error> {
    // Copying a part into itself doubles it.
    let mut left = Allowance(SIZE_LIMIT);
    operations
        .first()
        .map_or(Ok(()), |first| left.charge(root, 0, first.line))?;
    let mut draft = Draft::Whole(root.clone());
    operations
        .iter()
        .try_for_each(|operation| apply_one(operation, &mut draft, &mut left))?;
    *root = draft.to_node();
    Ok(())
}

/// Whether an operation takes away what is at `keys`, or a part of it.
pub fn removes(operations: &[Node], keys: &[String]) -> bool {
    let taken = |operation: &Node| match operation.get("op")?.choice(&OPS).ok()? {
        Op::Remove => Pointer::parse(operation.get("path")?).ok(),
        Op::Move => Pointer::parse(operation.get("from")?).ok(),
        _ => None,
    };
    let mut pointers = operations.iter().filter_map(taken);
    pointers.any(|it| [it.parents, vec![it.last]].concat().starts_with(keys))
}

fn apply_one(operation: &Node, root: &mut Draft, left: &mut Allowance) -> Result<(), Error> {
    operation.only_keys(&["op", "path", "from", "value"])?;
    let pointer = |key: &str| operation.required(key).and_then(Pointer::parse);
    let value = || {
        let entry = operation
            .entries()?
            .iter()
            .find(|entry| entry.key == "value");
        entry
            .map(|entry| entry.node.clone())
            .ok_or_else(|| operation.error("`value` is missing"))
    };
    let path = pointer("path")?;
    // Each operation could otherwise nest the config deeper than the last.
    let fitting = |node: Node| match path.parents.len() + 1 + depth(&node) {
        ..=DEPTH_LIMIT => Ok(node),
        _ => Err(too_deep(operation.line)),
    };
    match operation.required("op")?.choice(&OPS)? {
        Op::Add => path.add(root, fitting(value()?)?),
        Op::Remove => path.remove(root).map(drop),
        Op::Replace => path.replace(root, fitting(value()?)?),
        // What `move` and `copy` bring has no line in this patch, and an error about it needs one.
        Op::Move => {
            let moved = pointer("from")?.remove(root)?.to_node();
            path.add(root, fitting(moved)?.on_line(operation.line))
        }
        Op::Copy => {
            let copied = pointer("from")?.find(root)?.to_node();
            left.charge(&copied, 0, operation.line)?;
            path.add(root, fitting(copied)?.on_line(operation.line))
        }
        Op::Test if canonical(&path.find(root)?.to_node()) == canonical(&value()?) => Ok(()),
        Op::Test => Err(operation.error("the test fails: the config has another value there")),
    }
}

struct Pointer {
    parents: Vec<String>,
    last: String,
    absent: Error,
}

impl Pointer {
    fn parse(node: &Node) -> Result<Self, Error> {
        let text = node.text()?;
        let steps = text.strip_prefix('/').ok_or_else(|| {
            node.error(format!("{text:?} is not a path like /machine/install/disk"))
        })?;
        let mut parents: Vec<String> = steps
            .split('/')
            .map(|step| step.replace("~1", "/").replace("~0", "~"))
            .collect();
        let last = parents.pop().unwrap_or_default();
        let absent = node.error(format!("the config has no place {text:?}"));
        Ok(Self {
            parents,
            last,
            absent,
        })
    }

    fn parent<'a>(&self, root: &'a mut Draft) -> Result<&'a mut Draft, Error> {
        self.parents
            .iter()
            .try_fold(root, |parent, step| parent.child(step))
            .ok_or_else(|| self.absent.clone())
    }

    fn find<'a>(&self, root: &'a mut Draft) -> Result<&'a mut Draft, Error> {
        self.parent(root)?
            .child(&self.last)
            .ok_or_else(|| self.absent.clone())
    }

    fn add(&self, root: &mut Draft, node: Node) -> Result<(), Error> {
        self.parent(root)?
            .add(&self.last, self.absent.line, node)
            .ok_or_else(|| self.absent.clone())
    }

    /// talosctl also replaces a key that a map does not have.
    fn replace(&self, root: &mut Draft, node: Node) -> Result<(), Error> {
        let parent = self.parent(root)?;
        if let Some(old) = parent.child(&self.last) {
            *old = Draft::Whole(node);
            return Ok(());
        }
        match parent {
            Draft::Map { .. } => self.add(root, node),
            _ => Err(self.absent.clone()),
        }
    }

    fn remove(&self, root: &mut Draft) -> Result<Draft, Error> {
        self.parent(root)?
            .remove(&self.last)
            .ok_or_else(|| self.absent.clone())
    }
}

fn depth(node: &Node) -> usize {
    match &node.value {
        Value::Scalar { .. } => 0,
        Value::List(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Map(entries) => {
            1 + entries
                .iter()
                .map(|entry| depth(&entry.node))
                .max()
                .unwrap_or(0)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml::{emit, parse_one};

    fn patched(document: &str, operations: &str) -> Result<String, Error> {
        let mut root = parse_one(document).unwrap();
        apply(parse_one(operations).unwrap().items(), &mut root).map(|()| emit(&[root]))
    }

    /// Another order would be another config, which a hub would roll out.
    #[test]
    fn an_added_key_goes_last_and_all_others_keep_their_order() {
        let before = "{z: 1, y: {q: 1, p: 2, o: 3}, x: [a, b], w: 4}";
        for (operations, after) in [
            (
                "[{op: add, path: /z, value: 007}]",
                "{y: {q: 1, p: 2, o: 3}, x: [a, b], w: 4, z: 007}",
            ),
            (
                "[{op: replace, path: /y/q, value: 'no'}]",
                "{z: 1, y: {q: 'no', p: 2, o: 3}, x: [a, b], w: 4}",
            ),
            (
                "[{op: remove, path: /y/q}, {op: add, path: /y/a, value: 4}]",
                "{z: 1, y: {p: 2, o: 3, a: 4}, x: [a, b], w: 4}",
            ),
            (
                "[{op: remove, path: /y/p}, {op: move, from: /y, path: /x/1}]",
                "{z: 1, x: [a, {q: 1, o: 3}, b], w: 4}",
            ),
            (
                "[{op: copy, from: /x, path: /x/-}, {op: remove, path: /x/0}]",
                "{z: 1, y: {q: 1, p: 2, o: 3}, x: [b, [a, b]], w: 4}",
            ),
            (
                "[{op: test, path: /y/p, value: 2}, {op: test, path: /y, value: {o: 3, p: 2, q: 1}}]",
                before,
            ),
        ] {
            assert_eq!(
                patched(before, operations),
                Ok(emit(&[parse_one(after).unwrap()])),
                "{operations}"
            );
        }
        for (op, path) in [
            ("add", "/x/3"),
            ("add", "/z/a"),
            ("remove", "/x/2"),
            ("remove", "/v"),
            ("replace", "/x/-"),
        ] {
            let fault =
                patched(before, &format!("[{{op: {op}, path: {path}, value: 1}}]")).unwrap_err();
            assert_eq!(fault.message, format!("the config has no place {path:?}"));
        }
    }
}
