//! YAML with each scalar kept as it was typed, and with line numbers.
//!
//! A usual YAML value turns `1.10` into 1.1, `007` into 7 and `no` into false before anyone has said what the field is.
//! Here the reader of a field decides.

mod edit;
mod emit;
mod parse;
mod read;
#[cfg(test)]
mod tests;

pub use emit::{emit, emit_within};
pub use parse::{
    Allowance, SIZE_LIMIT, decode, parse, parse_manifest, parse_manifest_within, parse_one,
};
pub(crate) use parse::{DEPTH_LIMIT, too_deep};
pub use read::{closest, nearest};

#[derive(Clone, Debug)]
pub struct Node {
    pub value: Value,
    /// The node's line, or zero in a node that came from no file.
    pub line: usize,
}

#[derive(Clone, Debug)]
pub enum Value {
    /// Unless `quoted`, the text may also be a number, a boolean or null.
    Scalar {
        text: String,
        quoted: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    /// The file that the error is in, if that is not the one being read.
    pub file: Option<String>,
    pub line: usize,
    pub message: String,
}

impl Error {
    pub fn new(line: usize, message: impl Into<String>) -> Self {
        Self {
            file: None,
            line,
            message: message.into(),
        }
    }

    pub fn within(self, file: &str) -> Self {
        Self {
            file: Some(file.into()),
            ..self
        }
    }

    /// The error as editors and terminals link it: `FILE:LINE: message`.
    pub fn in_file(&self, file: impl std::fmt::Display) -> String {
        format!(
            "{}:{}: {}",
            self.file.clone().unwrap_or(file.to_string()),
            self.line,
            self.message
        )
    }
}

impl Node {
    /// This node, with every part of it on one line of another file.
    pub fn on_line(self, line: usize) -> Self {
        let value = match self.value {
            Value::List(items) => {
                Value::List(items.into_iter().map(|item| item.on_line(line)).collect())
            }
            Value::Map(entries) => Value::Map(
                entries
                    .into_iter()
                    .map(|e| Entry {
                        line,
                        node: e.node.on_line(line),
                        ..e
                    })
                    .collect(),
            ),
            scalar => scalar,
        };
        Self { value, line }
    }
}

impl From<serde_json::Value> for Node {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let value = match json {
            Json::String(text) => Value::Scalar { text, quoted: true },
            Json::Array(items) => Value::List(items.into_iter().map(Self::from).collect()),
            Json::Object(map) => Value::Map(
                map.into_iter()
                    .map(|(key, json)| Entry {
                        key,
                        line: 0,
                        node: json.into(),
                    })
                    .collect(),
            ),
            other => Value::Scalar {
                text: other.to_string(),
                quoted: false,
            },
        };
        Self { value, line: 0 }
    }
}
