//! What must hold of any YAML that was read, and of any refusal.

use postern_talos::yaml::{self, Error, Node, Value};

use crate::MIB;

/// The memory limit for reading one short file. Its aliases may come to 16 MiB, and a node takes many times its text.
pub const MEMORY: usize = 256 * MIB;

/// Asserts that the documents mean the same once they are written and read again, and returns them as read.
pub fn written_and_read(documents: &[Node]) -> Vec<Node> {
    let text = yaml::emit(documents);
    if text.len() > yaml::SIZE_LIMIT {
        return documents.to_vec();
    }
    let again =
        yaml::parse(&text).unwrap_or_else(|fault| panic!("{fault}, in what we wrote:\n{text}"));
    assert!(
        all(documents, &again, is_same),
        "this is read as something else:\n{text}"
    );
    assert!(
        text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')),
        "not every parser reads this alike"
    );
    again
}

/// Whether two nodes have the same keys in the same order and the same texts, of the same type to a reader that guesses
/// types.
pub fn is_same(one: &Node, other: &Node) -> bool {
    match (&one.value, &other.value) {
        (
            Value::Scalar { text, quoted },
            Value::Scalar {
                text: theirs,
                quoted: theirs_is_quoted,
            },
        ) => text == theirs && (quoted == theirs_is_quoted || !is_typed(text)),
        (Value::List(items), Value::List(theirs)) => all(items, theirs, is_same),
        (Value::Map(entries), Value::Map(theirs)) => all(entries, theirs, |entry, theirs| {
            entry.key == theirs.key && is_same(&entry.node, &theirs.node)
        }),
        _ => false,
    }
}

pub fn all<T>(these: &[T], those: &[T], holds: impl Fn(&T, &T) -> bool) -> bool {
    these.len() == those.len()
        && these
            .iter()
            .zip(those)
            .all(|(this, that)| holds(this, that))
}

/// The node as JSON, in which every scalar but null is a string.
pub fn as_json(node: &Node) -> serde_json::Value {
    match &node.value {
        _ if node.is_null() => serde_json::Value::Null,
        Value::Scalar { text, .. } => text.as_str().into(),
        Value::List(items) => items.iter().map(as_json).collect(),
        Value::Map(entries) => entries
            .iter()
            .map(|entry| (&entry.key, as_json(&entry.node)))
            .collect(),
    }
}

pub fn assert_names_a_line(fault: &Error, text: &str) {
    // The parser puts the end of a file on a line of its own.
    assert!(
        (1..=text.split('\n').count() + 1).contains(&fault.line),
        "the file has no such line: {fault}"
    );
}

/// Whether `text` is something other than a string when it has no quotes.
fn is_typed(text: &str) -> bool {
    let words = [
        "", "~", "null", "true", "false", "yes", "no", "on", "off", "y", "n",
    ];
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
        || (text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
            && text.parse::<f64>().is_ok())
}
