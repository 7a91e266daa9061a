//! Parses bytes into nodes, with anchors and `<<` expanded, within bounds.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::{Entry, Error, Node, Value};

/// The size limit for a file, both as written and with its aliases expanded.
pub const SIZE_LIMIT: usize = 16 << 20;
pub const DEPTH_LIMIT: usize = 64;
/// What a copied node counts for besides its text, so that a million empty lists are not free.
const NODE_SIZE: usize = 8;
const MISINDENTED: &str = "not valid YAML: invalid indentation";
/// More than any key of a file within the depth limit is usually indented.
const MARGIN: usize = 2 * DEPTH_LIMIT;
/// How many bytes may be parsed again for lines that are indented too little.
const REREAD_LIMIT: usize = 2 * SIZE_LIMIT;

/// How many more bytes copies of nodes may take.
pub struct Allowance(pub usize);

/// The text of a file, or a fault that names the line at which it stops being text.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    postern_os::decode_text(bytes).map_err(|cause| {
        Error::new(
            cause.line,
            "this line is neither UTF-8 nor UTF-16; save the file as UTF-8",
        )
    })
}

/// What becomes of a key that a map has twice.
#[derive(Clone, Copy, PartialEq)]
enum RepeatedKey {
    Refused,
    LastWins,
}

/// Every document that is not empty.
pub fn parse(text: &str) -> Result<Vec<Node>, Error> {
    parse_within(text, &mut Allowance::beside(text)?, RepeatedKey::Refused)
}

/// Parses Kubernetes objects. Charts often render a key twice, and as in kubectl the last one counts.
pub fn parse_manifest(text: &str) -> Result<Vec<Node>, Error> {
    parse_manifest_within(text, &mut Allowance::beside(text)?)
}

/// Parses one of several manifests that share the size limit. The caller counts the file's own text.
pub fn parse_manifest_within(text: &str, left: &mut Allowance) -> Result<Vec<Node>, Error> {
    parse_within(text, left, RepeatedKey::LastWins)
}

fn parse_within(
    text: &str,
    left: &mut Allowance,
    repeated: RepeatedKey,
) -> Result<Vec<Node>, Error> {
    // A no-break space that was pasted from a web page cannot be seen, and the parser trips over it only a line later.
    let has_hard_space =
        |line: &str| line.trim_start_matches(' ').starts_with('\u{a0}') || line.contains(":\u{a0}");
    as_go_reads_it(text, left, repeated).map_err(|fault| {
        match text.lines().take(fault.line).position(has_hard_space) {
            Some(index) => Error::new(
                index + 1,
                "this line has a no-break space (U+00A0) where YAML needs a plain one",
            ),
            None => fault,
        }
    })
}

/// Go's parser, which Talos and kubectl use, takes any indentation between brackets or quotes, and ours follows the
/// specification. Indentation means nothing there, so each line that is refused for it is indented and read again.
fn as_go_reads_it(
    text: &str,
    left: &mut Allowance,
    repeated: RepeatedKey,
) -> Result<Vec<Node>, Error> {
    let allowance = left.0;
    let first_fault = match documents(text, left, repeated) {
        Err(fault) if fault.message.contains(MISINDENTED) => fault,
        outcome => return outcome,
    };
    let margin = " ".repeat(MARGIN);
    let mut lines: Vec<String> = text.split_inclusive('\n').map(str::to_owned).collect();
    let mut fault = first_fault.clone();
    let mut read = 0;
    while fault.message.contains(MISINDENTED) && read < REREAD_LIMIT {
        // For text in quotes, the parser names the line on which the text starts.
        let first = fault.line - usize::from(!fault.message.ends_with("quoted scalar"));
        let reach = if first == fault.line { usize::MAX } else { 1 };
        let mut candidates = lines.iter_mut().skip(first).take(reach);
        let Some(line) = candidates.find(|line| !line.starts_with(&margin)) else {
            break;
        };
        line.insert_str(0, &margin);
        let indented = lines.concat();
        read += indented.len();
        left.0 = allowance;
        match documents(&indented, left, repeated) {
            Ok(documents) => return Ok(documents),
            Err(next) => fault = next,
        }
    }
    // A bracket or a quote that is never closed is best shown where the indentation first went wrong.
    Err(first_fault)
}

fn documents(text: &str, left: &mut Allowance, repeated: RepeatedKey) -> Result<Vec<Node>, Error> {
    // The parser takes a NUL for the end of the file, and would drop the rest in silence.
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        return Err(Error::new(
            line + 1,
            "this line holds a NUL character; is this a text file?",
        ));
    }
    let mut loader = Loader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        left,
        repeated,
    };
    let mut documents = Vec::new();
    loop {
        match loader.next()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::DocumentStart(_), _) => {
                if let Some(node) = loader.node(0)?
                    && !node.is_null()
                {
                    documents.push(node);
                }
            }
            _ => {}
        }
    }
}

pub fn parse_one(text: &str) -> Result<Node, Error> {
    let mut documents = parse(text)?.into_iter();
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only),
        (None, _) => Err(Error::new(1, "the file is empty")),
        (_, Some(second)) => {
            Err(second.error("a second document starts here, and this file takes one"))
        }
    }
}

struct Loader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    left: &'a mut Allowance,
    repeated: RepeatedKey,
}

impl<'a> Loader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), Error> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            // The parser looks ahead in a flow collection, and may meet its own limit before we meet ours.
            Some(Err(fault)) if fault.info() == "recursion limit exceeded" => {
                Err(too_deep(fault.marker().line()))
            }
            Some(Err(fault))
                if ["unknown anchor", "anchor or alias"]
                    .iter()
                    .any(|it| fault.info().contains(it)) =>
            {
                let advice = "text that starts with `*` needs quotes, as in \"*.example.com\"; or else this alias has no anchor";
                Err(Error::new(fault.marker().line(), advice))
            }
            Some(Err(fault)) => Err(Error::new(
                fault.marker().line(),
                format!("not valid YAML: {}", fault.info()),
            )),
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    /// The next node, or `None` at the end of the list or map that holds it.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Error> {
        let (event, line) = self.next()?;
        let (value, anchor) = match event {
            Event::Alias(id) => {
                let node = self
                    .anchors
                    .get(&id)
                    .ok_or_else(|| Error::new(line, "this alias is inside its own anchor"))?;
                return self.left.copy(node, depth, line).map(Some);
            }
            Event::Scalar(text, style, anchor, tag) => {
                let quoted = is_string_tag(tag.as_deref(), line)? || style != ScalarStyle::Plain;
                (
                    Value::Scalar {
                        text: text.into_owned(),
                        quoted,
                    },
                    anchor,
                )
            }
            Event::SequenceStart(anchor, _) => {
                check_depth(depth, line)?;
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Value::List(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => {
                check_depth(depth, line)?;
                (Value::Map(self.entries(depth + 1)?), anchor)
            }
            _ => return Ok(None),
        };
        let node = Node { value, line };
        if anchor != 0 {
            self.anchors
                .insert(anchor, self.left.copy(&node, depth, line)?);
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        let mut merged = Vec::new();
        let mut places = HashMap::new();
        while let Some(Node { value, line }) = self.node(depth)? {
            let Value::Scalar { text: key, quoted } = value else {
                return Err(Error::new(line, "a key must be text"));
            };
            let node = self
                .node(depth)?
                .ok_or_else(|| Error::new(line, "this key has no value"))?;
            if key == "<<" && !quoted {
                node.items()
                    .iter()
                    .try_for_each(|map| map.entries().map(|from| merged.extend_from_slice(from)))?;
                continue;
            }
            match places.get(&key) {
                None => {
                    places.insert(key.clone(), entries.len());
                    entries.push(Entry { key, line, node });
                }
                Some(place) if self.repeated == RepeatedKey::LastWins => {
                    entries[*place] = Entry { key, line, node }
                }
                Some(_) => return Err(Error::new(line, format!("the key {key:?} is given twice"))),
            }
        }
        let mut keys: HashSet<String> = places.into_keys().collect();
        entries.extend(
            merged
                .into_iter()
                .filter(|entry: &Entry| keys.insert(entry.key.clone())),
        );
        Ok(entries)
    }
}

impl Allowance {
    /// What the size limit leaves for a file with this text.
    fn beside(text: &str) -> Result<Self, Error> {
        let left = SIZE_LIMIT.checked_sub(text.len());
        left.map(Self)
            .ok_or_else(|| Error::new(1, "the file is over the limit of 16 MiB"))
    }

    /// A copy for a place that is `depth` deep, and is asked for on `line`.
    pub fn copy(&mut self, node: &Node, depth: usize, line: usize) -> Result<Node, Error> {
        self.charge(node, depth, line).map(|()| node.clone())
    }

    pub fn charge(&mut self, node: &Node, depth: usize, line: usize) -> Result<(), Error> {
        let size = match &node.value {
            Value::Scalar { text, .. } => text.len(),
            Value::List(items) => {
                check_depth(depth, line)?;
                items
                    .iter()
                    .try_for_each(|item| self.charge(item, depth + 1, line))?;
                0
            }
            Value::Map(entries) => {
                check_depth(depth, line)?;
                entries
                    .iter()
                    .try_for_each(|entry| self.charge(&entry.node, depth + 1, line))?;
                entries.iter().map(|entry| entry.key.len()).sum()
            }
        };
        let too_large = || {
            Error::new(
                line,
                "with its aliases and copies expanded this is over the limit of 16 MiB",
            )
        };
        self.0 = self.0.checked_sub(size + NODE_SIZE).ok_or_else(too_large)?;
        Ok(())
    }
}

fn check_depth(depth: usize, line: usize) -> Result<(), Error> {
    (depth < DEPTH_LIMIT)
        .then_some(())
        .ok_or_else(|| too_deep(line))
}

pub fn too_deep(line: usize) -> Error {
    Error::new(line, "nested deeper than the limit of 64")
}

fn is_string_tag(tag: Option<&Tag>, line: usize) -> Result<bool, Error> {
    match tag {
        Some(tag) if !tag.is_yaml_core_schema() || tag.suffix == "binary" => Err(Error::new(
            line,
            format!("unsupported tag {:?}", tag.to_string()),
        )),
        _ => Ok(tag.is_some_and(|tag| tag.suffix == "str")),
    }
}
