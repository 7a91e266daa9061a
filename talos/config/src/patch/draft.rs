//! A document under a run of JSON operations. There may be a hundred thousand operations, so none searches a map key by
//! key.

use std::collections::{HashMap, VecDeque};

use crate::yaml::{Entry, Node, Value};

pub enum Draft {
    /// A node that no operation has stepped into.
    Whole(Node),
    List {
        line: usize,
        items: VecDeque<Draft>,
    },
    Map {
        line: usize,
        fields: HashMap<String, Field>,
        next_rank: usize,
    },
}

pub struct Field {
    /// Fields are written out in this order.
    rank: usize,
    line: usize,
    value: Draft,
}

impl Draft {
    pub fn child(&mut self, step: &str) -> Option<&mut Self> {
        match self.opened() {
            Self::List { items, .. } => items.get_mut(step.parse().ok()?),
            Self::Map { fields, .. } => fields.get_mut(step).map(|field| &mut field.value),
            Self::Whole(_) => None,
        }
    }

    /// A key goes last in its map, on `line`. Gives `None` if there is no such place.
    pub fn add(&mut self, step: &str, line: usize, node: Node) -> Option<()> {
        let value = Self::Whole(node);
        match self.opened() {
            Self::List { items, .. } if step == "-" => items.push_back(value),
            Self::List { items, .. } => items.insert(
                step.parse().ok().filter(|index| *index <= items.len())?,
                value,
            ),
            Self::Map {
                fields, next_rank, ..
            } => {
                fields.insert(
                    step.into(),
                    Field {
                        rank: *next_rank,
                        line,
                        value,
                    },
                );
                *next_rank += 1;
            }
            Self::Whole(_) => return None,
        }
        Some(())
    }

    pub fn remove(&mut self, step: &str) -> Option<Self> {
        match self.opened() {
            Self::List { items, .. } => items.remove(step.parse().ok()?),
            Self::Map { fields, .. } => fields.remove(step).map(|field| field.value),
            Self::Whole(_) => None,
        }
    }

    pub fn to_node(&self) -> Node {
        match self {
            Self::Whole(node) => node.clone(),
            Self::List { line, items } => Node {
                value: Value::List(items.iter().map(Self::to_node).collect()),
                line: *line,
            },
            Self::Map { line, fields, .. } => {
                let mut fields: Vec<_> = fields.iter().collect();
                fields.sort_unstable_by_key(|(_, field)| field.rank);
                let entry = |(key, field): (&String, &Field)| Entry {
                    key: key.clone(),
                    line: field.line,
                    node: field.value.to_node(),
                };
                Node {
                    value: Value::Map(fields.into_iter().map(entry).collect()),
                    line: *line,
                }
            }
        }
    }

    /// Opens a list or a map for editing. Only a scalar is still whole after this.
    fn opened(&mut self) -> &mut Self {
        match self {
            Self::Whole(Node {
                value: Value::List(items),
                line,
            }) => {
                *self = Self::List {
                    line: *line,
                    items: items.drain(..).map(Self::Whole).collect(),
                }
            }
            Self::Whole(Node {
                value: Value::Map(entries),
                line,
            }) => {
                let field = |(rank, Entry { key, line, node })| {
                    (
                        key,
                        Field {
                            rank,
                            line,
                            value: Self::Whole(node),
                        },
                    )
                };
                let next_rank = entries.len();
                *self = Self::Map {
                    line: *line,
                    fields: entries.drain(..).enumerate().map(field).collect(),
                    next_rank,
                }
            }
            _ => {}
        }
        self
    }
}
