//! Reads what a client asks for. This is the only code that looks at a client's bytes, beside the HTTP parser.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use http::Method;
use postern_policy::{Repository, RepositoryError};

const LONGEST_TARGET: usize = 1024;
const LONGEST_TAG: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// A client's check that this is a registry.
    Ping,
    Pull(Pull),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pull {
    pub repository: Repository,
    pub object: Object,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Tag(String),
    Manifest(Digest),
    Blob(Digest),
}

/// A SHA-256 digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BadRequest {
    #[error("the mirror takes no push; pushing needs a host rule for the registry")]
    Push,
    #[error("the mirror serves only /v2/REGISTRY/REPOSITORY/manifests/… and …/blobs/…")]
    Unsupported,
    #[error("the path and the query are over the limit of 1,024 bytes")]
    TooLong,
    #[error(transparent)]
    Repository(#[from] RepositoryError),
    #[error(
        "a tag is up to 128 letters, digits, `_`, `.` and `-`, and a digest is `sha256:` with 64 hexadecimal digits"
    )]
    Reference,
}

impl Request {
    /// `target` is a path with its query. The registry is in the query as `ns`, or else the first part of the path.
    pub fn parse(method: &Method, target: &str) -> Result<Self, BadRequest> {
        if method != Method::GET && method != Method::HEAD {
            return Err(BadRequest::Push);
        }
        if target.len() > LONGEST_TARGET {
            return Err(BadRequest::TooLong);
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        if ["/v2", "/v2/"].contains(&path) {
            return Ok(Self::Ping);
        }
        let parts = path
            .strip_prefix("/v2/")
            .map(|rest| rest.rsplitn(3, '/').collect::<Vec<_>>());
        let (name, object) = match parts.as_deref() {
            Some(&[digest, "blobs", name]) => (name, Object::Blob(digest.parse()?)),
            Some(&[digest, "manifests", name]) if digest.contains(':') => {
                (name, Object::Manifest(digest.parse()?))
            }
            Some(&[tag, "manifests", name]) => (name, Object::tag(tag)?),
            _ => return Err(BadRequest::Unsupported),
        };
        let repository = match form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "ns")
        {
            Some((_, registry)) => Repository::new(registry.parse()?, name)?,
            None => {
                let (registry, path) = name.split_once('/').ok_or(BadRequest::Unsupported)?;
                Repository::new(registry.parse()?, path)?
            }
        };
        Ok(Self::Pull(Pull { repository, object }))
    }
}

impl Pull {
    /// Where a node fetches it by itself. As in containerd, a registry on loopback needs no TLS.
    pub(crate) fn url_for_node(&self) -> String {
        let registry = &self.repository.registry;
        if registry.is_loopback() && registry.server().1 != 443 {
            self.url().replacen("https", "http", 1)
        } else {
            self.url()
        }
    }

    /// Where its registry has it.
    pub fn url(&self) -> String {
        let (host, port) = self.repository.registry.server();
        let port = if port == 443 {
            String::new()
        } else {
            format!(":{port}")
        };
        let object = match &self.object {
            Object::Tag(tag) => format!("manifests/{tag}"),
            Object::Manifest(digest) => format!("manifests/{digest}"),
            Object::Blob(digest) => format!("blobs/{digest}"),
        };
        format!(
            "https://{host}{port}/v2/{}/{object}",
            self.repository.path()
        )
    }
}

/// As a pod would name it.
impl fmt::Display for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.object {
            Object::Tag(tag) => write!(f, "{}:{tag}", self.repository),
            Object::Manifest(digest) | Object::Blob(digest) => {
                write!(f, "{}@{digest}", self.repository)
            }
        }
    }
}

impl Object {
    fn tag(text: &str) -> Result<Self, BadRequest> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_valid = text.len() <= LONGEST_TAG
            && text.starts_with(is_word)
            && text.chars().all(|c| is_word(c) || ".-".contains(c));
        is_valid
            .then(|| Self::Tag(text.into()))
            .ok_or(BadRequest::Reference)
    }
}

impl BadRequest {
    /// A word for the flow log that programs can rely on.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Push => "push",
            _ => "bad-request",
        }
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        ring::digest::digest(&ring::digest::SHA256, bytes).into()
    }

    pub(crate) fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl From<ring::digest::Digest> for Digest {
    fn from(digest: ring::digest::Digest) -> Self {
        Self(*digest.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

impl FromStr for Digest {
    type Err = BadRequest;

    fn from_str(text: &str) -> Result<Self, BadRequest> {
        let mut bytes = [0; 32];
        let digits = text.strip_prefix("sha256:").ok_or(BadRequest::Reference)?;
        hex::decode_to_slice(digits, &mut bytes).or(Err(BadRequest::Reference))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

/// The bytes of `len` that a `Range` header asks for, which are none if it lies past the end.
///
/// Returns `None` for a header that is to be ignored: one that is malformed, or has several ranges.
pub fn byte_range(header: &str, len: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    Some(match (first, last) {
        ("", count) => len.saturating_sub(count.parse().ok()?)..len,
        (first, "") => len.min(first.parse().ok()?)..len,
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| len.min(first)..len.min(last.saturating_add(1)))?
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(target: &str) -> Result<String, BadRequest> {
        match Request::parse(&Method::GET, target)? {
            Request::Pull(pull) => Ok(pull.url()),
            Request::Ping => Ok("ping".into()),
        }
    }

    #[test]
    fn both_forms_of_a_pull_lead_to_the_same_place_and_carry_nothing_else_there() {
        for target in [
            "/v2/library/a/manifests/1?ns=docker.io&secret=1",
            "/v2/docker.io/a/manifests/1?secret=1",
        ] {
            assert_eq!(
                url(target).unwrap(),
                "https://registry-1.docker.io/v2/library/a/manifests/1"
            );
        }
        assert_eq!(
            url("/v2/a/manifests/1?ns=r.example%3A5000").unwrap(),
            "https://r.example:5000/v2/a/manifests/1"
        );
    }

    #[test]
    fn what_is_no_pull_is_refused_with_its_fault() {
        let path = BadRequest::Repository(RepositoryError::Path);
        for (target, fault) in [
            ("/v2/r.example/a/../b/manifests/1", path.clone()),
            ("/v2/r.example/a/%2e%2e/b/manifests/1", path.clone()),
            ("/v2/r.example/a//b/manifests/1", path),
            (
                "/v2/a/manifests/1?ns=me@r.example",
                RepositoryError::Registry.into(),
            ),
            (
                "/v2/a/manifests/1?ns=r.example%2Fb",
                RepositoryError::Registry.into(),
            ),
            ("/v2/r.example/a/manifests/..", BadRequest::Reference),
            ("/v2/r.example/a/blobs/uploads", BadRequest::Reference),
            ("/v2/r.example/a/blobs/sha256:00", BadRequest::Reference),
            ("/v2/r.example/a/tags/list", BadRequest::Unsupported),
            ("/v2/_catalog", BadRequest::Unsupported),
            (
                &format!("/v2/r.example/{}/manifests/1", "a".repeat(256)),
                RepositoryError::TooLong.into(),
            ),
            (&"/".repeat(1025), BadRequest::TooLong),
        ] {
            assert_eq!(url(target), Err(fault), "{target}");
        }
        assert_eq!(
            Request::parse(&Method::PUT, "/v2/r.example/a/manifests/1"),
            Err(BadRequest::Push)
        );
    }

    #[test]
    fn a_range_never_passes_the_end() {
        for (header, range) in [
            ("bytes=2-4", Some(2..5)),
            ("bytes=2-", Some(2..10)),
            ("bytes=-3", Some(7..10)),
            ("bytes=2-18446744073709551615", Some(2..10)),
            ("bytes=10-", Some(10..10)),
            ("bytes=4-2", None),
            ("bytes=0-1,3-4", None),
        ] {
            assert_eq!(byte_range(header, 10), range, "{header}");
        }
    }
}
