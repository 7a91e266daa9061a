//! Host names and patterns over them, in one spelling: ASCII, lower case, no final dot.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostName(Arc<str>);

/// A name in which `*` matches within one label, and a leading `**.` matches one label or more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern(String);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("it has an empty label")]
    EmptyLabel,
    #[error("it is longer than DNS allows: 63 characters a label, and 253 in all")]
    TooLong,
    #[error("a host name cannot hold {0:?}")]
    Character(char),
    #[error("it is not a valid international name")]
    International,
    #[error("it is an address, not a name")]
    Address,
    #[error("a label may hold one `*`, and `**` stands only at the start, as in `**.example.com`")]
    Wildcard,
}

impl HostName {
    /// The name in a DNS question or a ClientHello. Only its case and a final dot are normalised.
    pub fn from_wire(bytes: &[u8]) -> Result<Self, NameError> {
        let name =
            String::from_utf8_lossy(bytes.strip_suffix(b".").unwrap_or(bytes)).to_ascii_lowercase();
        check(&name, false)?;
        Ok(Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl HostPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the pattern starts with `**.`, and the labels after that.
    pub(crate) fn parts(&self) -> (bool, &str) {
        self.0
            .strip_prefix("**.")
            .map_or((false, &self.0), |rest| (true, rest))
    }

    /// The public suffix that a wildcard ranges over, if one does: there anyone can register a name that matches.
    pub fn public_suffix(&self) -> Option<&str> {
        let after_wildcard = &self.0[self.0.rfind('*')?..];
        let Some((_, parent)) = after_wildcard.split_once('.') else {
            return Some(".");
        };
        // The list has rules like `*.compute.amazonaws.com`, so ask about a name that matches, not its parent.
        let sample = format!("a.{parent}");
        let is_public = psl::suffix(sample.as_bytes())
            .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= parent.len());
        // The list does not hold every parent of a suffix. A wildcard past the first label can reach through those.
        let is_deep = self.parts().0 || self.0.split('.').skip(1).any(|label| label.contains('*'));
        let reaches_public =
            is_deep && SHARED_PARENTS.iter().any(|shared| sample.ends_with(shared));
        (is_public || reaches_public).then_some(parent)
    }
}

const SHARED_PARENTS: [&str; 4] = [
    ".amazonaws.com",
    ".amazonaws.com.cn",
    ".windows.net",
    ".azure.com",
];

impl FromStr for HostName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Self::from_wire(to_ascii(text)?.as_bytes())
    }
}

impl FromStr for HostPattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let ascii = to_ascii(text)?;
        let pattern = Self(ascii.strip_suffix('.').unwrap_or(&ascii).to_owned());
        check(pattern.parts().1, true)?;
        Ok(pattern)
    }
}

impl From<&HostName> for HostPattern {
    fn from(name: &HostName) -> Self {
        Self(name.as_str().into())
    }
}

fn to_ascii(text: &str) -> Result<String, NameError> {
    let text = text.trim();
    if text.is_ascii() {
        return Ok(text.to_ascii_lowercase());
    }
    let ascii = idna::domain_to_ascii(text).map_err(|_| NameError::International)?;
    // Punycode moves letters about, so a `*` inside such a label would not mean what it seems to.
    match ascii
        .split('.')
        .any(|label| label.starts_with("xn--") && label.contains('*'))
    {
        true => Err(NameError::International),
        false => Ok(ascii),
    }
}

fn check(name: &str, wildcards: bool) -> Result<(), NameError> {
    if name.parse::<IpAddr>().is_ok() {
        return Err(NameError::Address);
    }
    let allowed = |c: char| {
        c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.') || (wildcards && c == '*')
    };
    if let Some(c) = name.chars().find(|c| !allowed(*c)) {
        return Err(NameError::Character(c));
    }
    name.split('.').try_for_each(|label| match label.len() {
        0 => Err(NameError::EmptyLabel),
        len if len > 63 || name.len() > 253 => Err(NameError::TooLong),
        _ if label.matches('*').count() > 1 => Err(NameError::Wildcard),
        _ => Ok(()),
    })
}

macro_rules! as_text {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(text: String) -> Result<Self, NameError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.to_string()
            }
        }
    )*};
}

as_text!(HostName, HostPattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_name_is_the_same_name() {
        for text in [
            "*.bücher.example",
            "*.BÜCHER.Example.",
            " *.xn--bcher-kva.example ",
        ] {
            assert_eq!(
                text.parse::<HostPattern>().unwrap().as_str(),
                "*.xn--bcher-kva.example"
            );
        }
        assert_eq!(
            HostName::from_wire(b"Example.COM.").unwrap().as_str(),
            "example.com"
        );
    }

    #[test]
    fn what_is_no_pattern_is_refused_with_its_fault() {
        for (text, fault) in [
            ("", NameError::EmptyLabel),
            ("a..b", NameError::EmptyLabel),
            ("a.**.b", NameError::Wildcard),
            ("a*b*.c", NameError::Wildcard),
            ("bü*.example", NameError::International),
            ("a b.c", NameError::Character(' ')),
            ("192.0.2.1", NameError::Address),
            (&"a".repeat(64), NameError::TooLong),
        ] {
            assert_eq!(text.parse::<HostPattern>(), Err(fault), "{text}");
        }
    }

    #[test]
    fn a_name_from_the_wire_is_never_mapped_to_another() {
        for bytes in [
            "ｅxample.com".as_bytes(),
            b"*.example.com",
            b"example.com\0.evil.test",
            b"example.com..",
        ] {
            assert!(HostName::from_wire(bytes).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn a_wildcard_over_a_public_suffix_is_noticed() {
        let suffix = |text: &str| {
            text.parse::<HostPattern>()
                .unwrap()
                .public_suffix()
                .map(str::to_owned)
        };
        for (text, expected) in [
            ("*.com", "com"),
            ("**.co.uk", "co.uk"),
            ("*.s3.amazonaws.com", "s3.amazonaws.com"),
            ("acme-*.github.io", "github.io"),
            ("api.*.com", "com"),
            ("**.amazonaws.com", "amazonaws.com"),
            ("**.eu-west-1.amazonaws.com", "eu-west-1.amazonaws.com"),
            ("*.s3.*.amazonaws.com", "amazonaws.com"),
            ("example.*", "."),
        ] {
            assert_eq!(suffix(text).as_deref(), Some(expected), "{text}");
        }
        for text in [
            "*.example.com",
            "**.acme.co.uk",
            "s3.amazonaws.com",
            "*-docker.pkg.dev",
            "*.internal",
        ] {
            assert_eq!(suffix(text), None, "{text}");
        }
    }
}
