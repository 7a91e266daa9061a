//! Writes nodes as YAML text.

use super::{Node, Value};

/// YAML looks only 1,024 characters ahead for a colon, so a longer key is marked with `?`.
const LONGEST_BARE_KEY: usize = 1000;

pub fn emit(documents: &[Node]) -> String {
    emit_within(documents, usize::MAX).unwrap_or_default()
}

/// Gives up as soon as the text is over `limit`. Indenting can make the text many times as long as what was read.
pub fn emit_within(documents: &[Node], limit: usize) -> Option<String> {
    let mut out = String::new();
    for (index, document) in documents.iter().enumerate() {
        out += if index == 0 { "" } else { "---\n" };
        write(document, 0, limit, &mut out)?;
    }
    Some(out)
}

/// Writes `node` from where the line now ends, and its later lines at `indent`.
fn write(node: &Node, indent: usize, limit: usize, out: &mut String) -> Option<()> {
    let margin = |index: usize| " ".repeat(if index == 0 { 0 } else { indent });
    match &node.value {
        Value::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                *out += &format!("{}- ", margin(index));
                write(item, indent + 2, limit, out)?;
            }
        }
        Value::Map(entries) if !entries.is_empty() => {
            for (index, entry) in entries.iter().enumerate() {
                *out += &match string(&entry.key) {
                    key if key.len() <= LONGEST_BARE_KEY => format!("{}{key}:", margin(index)),
                    key => format!("{}? {key}\n{}:", margin(index), " ".repeat(indent)),
                };
                *out += &if is_block(&entry.node) {
                    format!("\n{}", " ".repeat(indent + 2))
                } else {
                    " ".into()
                };
                write(&entry.node, indent + 2, limit, out)?;
            }
        }
        Value::List(_) => *out += "[]\n",
        Value::Map(_) => *out += "{}\n",
        Value::Scalar {
            text,
            quoted: false,
        } if can_stay_bare(text) => *out += &format!("{text}\n"),
        Value::Scalar { text, .. } => *out += &format!("{}\n", string(text)),
    }
    (out.len() <= limit).then_some(())
}

/// Not all that was bare between brackets means the same outside them.
fn can_stay_bare(text: &str) -> bool {
    let first_word = text.split(' ').next().unwrap_or_default();
    // Go's parser also breaks lines at U+2028 and its like, and would read keys into what we took for one value.
    text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && !text.starts_with(|c| "|>%@`!&*#,[]{}'\"".contains(c))
        && !["-", "?", "---", "..."].contains(&first_word)
        && !text.ends_with(':')
        && !text.contains(": ")
        && !text.contains(" #")
}

fn is_block(node: &Node) -> bool {
    match &node.value {
        Value::Scalar { .. } => false,
        Value::List(items) => !items.is_empty(),
        Value::Map(entries) => !entries.is_empty(),
    }
}

/// Spells `text` so that every reader of YAML 1.1 or 1.2 takes it for this very string.
fn string(text: &str) -> String {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-./:@=+".contains(c))
        && !text.ends_with(':')
        && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if plain {
        return text.into();
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        ' '..='~' => c.into(),
        _ => format!("\\U{:08x}", u32::from(c)),
    });
    format!("\"{}\"", escaped.collect::<String>())
}
