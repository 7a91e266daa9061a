//! Takes values out of nodes, with errors that name the line and the fix.

use std::fmt::Display;
use std::str::FromStr;

use super::{Entry, Error, Node, Value};

impl Node {
    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::new(self.line, message)
    }

    pub fn is_null(&self) -> bool {
        const SPELLINGS: [&str; 5] = ["", "~", "null", "Null", "NULL"];
        matches!(&self.value, Value::Scalar { text, quoted: false } if SPELLINGS.contains(&text.as_str()))
    }

    /// The value of a key, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().ok()?.iter().find(|entry| entry.key == key)?;
        Some(&entry.node).filter(|node| !node.is_null())
    }

    /// The value at a path of keys, like `metadata.name`.
    pub fn at(&self, path: &str) -> Option<&Node> {
        path.split('.').try_fold(self, |node, key| node.get(key))
    }

    pub fn text_at(&self, path: &str) -> Option<&str> {
        self.at(path)?.text().ok()
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Value::Map(entries) = &mut self.value else {
            return None;
        };
        entries
            .iter_mut()
            .find(|entry| entry.key == key)
            .map(|entry| &mut entry.node)
            .filter(|node| !node.is_null())
    }

    pub fn required(&self, key: &str) -> Result<&Node, Error> {
        self.entries()?;
        self.get(key)
            .ok_or_else(|| self.error(format!("`{key}` is missing")))
    }

    pub fn entries(&self) -> Result<&[Entry], Error> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => Err(self.error("expected keys and values here, like `key: value`")),
        }
    }

    /// Refuses a map that has a key outside `known`.
    pub fn only_keys(&self, known: &[&str]) -> Result<&Self, Error> {
        match self
            .entries()?
            .iter()
            .find(|entry| !known.contains(&entry.key.as_str()))
        {
            Some(Entry { key, line, .. }) => Err(Error::new(
                *line,
                format!("unknown key {key:?}; {}", nearest(key, known)),
            )),
            None => Ok(self),
        }
    }

    /// The items of a list. One value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn text(&self) -> Result<&str, Error> {
        match &self.value {
            Value::Scalar { text, .. } => Ok(text.trim()),
            _ => Err(self.error("expected one value here, not a list or a map")),
        }
    }

    /// `what` names the kind of value, as in "a port".
    pub fn parse<T: FromStr<Err: Display>>(&self, what: &str) -> Result<T, Error> {
        let text = self.text()?;
        text.parse()
            .map_err(|cause| self.error(format!("{text:?} is not {what}: {cause}")))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let text = self.text()?;
        choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text))
            .map(|(_, value)| *value)
            .ok_or_else(|| {
                let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
                self.error(format!("unknown value {text:?}; {}", nearest(text, &names)))
            })
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.choice(&[
            ("true", true),
            ("false", false),
            ("yes", true),
            ("no", false),
            ("on", true),
            ("off", false),
        ])
    }
}

/// Advice for a misspelt word: the one that it is close to, or else all that it could be.
pub fn nearest(word: &str, known: &[&str]) -> String {
    closest(word, known).map_or_else(
        || format!("expected one of {}", known.join(", ")),
        |best| format!("did you mean `{best}`?"),
    )
}

/// The known word that `word` looks like a typo of.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let distance = |known: &&str| strsim::damerau_levenshtein(&word, &known.to_lowercase());
    known
        .iter()
        .copied()
        .min_by_key(distance)
        .filter(|best| distance(best) <= 1 + best.len() / 3)
}
