//! JSON Patch (RFC 6902), on nodes, so that scalars stay as they were typed.

use super::merge::canonical;
use crate::yaml::{Allowance, DEPTH_LIMIT, Entry, Error, Node, SIZE_LIMIT, Value, too_deep};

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
    operations.first().map_or(Ok(()), |first| left.charge(root, 0, first.line))?;
    operations.iter().try_for_each(|operation| apply_one(operation, root, &mut left))
}

fn apply_one(operation: &Node, root: &mut Node, left: &mut Allowance) -> Result<(), Error> {
    operation.only_keys(&["op", "path", "from", "value"])?;
    let pointer = |key: &str| operation.required(key).and_then(Pointer::parse);
    let value = || {
        let entry = operation.entries()?.iter().find(|entry| entry.key == "value");
        entry.map(|entry| entry.node.clone()).ok_or_else(|| operation.error("`value` is missing"))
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
        Op::Replace => fitting(value()?).and_then(|value| path.find(root).map(|old| *old = value)),
        // What these two bring has no line in this patch, and an error about it needs one.
        Op::Move => {
            let moved = pointer("from")?.remove(root)?;
            path.add(root, fitting(moved)?.on_line(operation.line))
        }
        Op::Copy => {
            let copied = left.copy(pointer("from")?.find(root)?, 0, operation.line)?;
            path.add(root, fitting(copied)?.on_line(operation.line))
        }
        Op::Test if canonical(path.find(root)?) == canonical(&value()?) => Ok(()),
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
        let steps = text
            .strip_prefix('/')
            .ok_or_else(|| node.error(format!("{text:?} is not a path like /machine/install/disk")))?;
        let mut parents: Vec<String> =
            steps.split('/').map(|step| step.replace("~1", "/").replace("~0", "~")).collect();
        let (last, absent) =
            (parents.pop().unwrap_or_default(), node.error(format!("the config has no place {text:?}")));
        Ok(Self { parents, last, absent })
    }

    fn parent<'a>(&self, root: &'a mut Node) -> Result<&'a mut Node, Error> {
        self.parents.iter().try_fold(root, |node, step| child(node, step)).ok_or_else(|| self.absent.clone())
    }

    fn find<'a>(&self, root: &'a mut Node) -> Result<&'a mut Node, Error> {
        child(self.parent(root)?, &self.last).ok_or_else(|| self.absent.clone())
    }

    fn add(&self, root: &mut Node, node: Node) -> Result<(), Error> {
        match &mut self.parent(root)?.value {
            Value::Map(entries) => {
                entries.retain(|entry| entry.key != self.last);
                entries.push(Entry { key: self.last.clone(), line: self.absent.line, node });
            }
            Value::List(items) if self.last == "-" => items.push(node),
            Value::List(items) => {
                let index = self.last.parse().ok().filter(|index| *index <= items.len());
                items.insert(index.ok_or_else(|| self.absent.clone())?, node);
            }
            Value::Scalar { .. } => return Err(self.absent.clone()),
        }
        Ok(())
    }

    fn remove(&self, root: &mut Node) -> Result<Node, Error> {
        let removed = match &mut self.parent(root)?.value {
            Value::Map(entries) => {
                entries.extract_if(.., |entry| entry.key == self.last).next().map(|entry| entry.node)
            }
            Value::List(items) => {
                self.last.parse().ok().filter(|index| *index < items.len()).map(|index| items.remove(index))
            }
            Value::Scalar { .. } => None,
        };
        removed.ok_or_else(|| self.absent.clone())
    }
}

fn child<'a>(node: &'a mut Node, step: &str) -> Option<&'a mut Node> {
    match &mut node.value {
        Value::List(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Map(entries) => entries.iter_mut().find(|entry| entry.key == step).map(|entry| &mut entry.node),
        Value::Scalar { .. } => None,
    }
}

fn depth(node: &Node) -> usize {
    match &node.value {
        Value::Scalar { .. } => 0,
        Value::List(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Map(entries) => 1 + entries.iter().map(|entry| depth(&entry.node)).max().unwrap_or(0),
    }
}
