//! The names of registries, repositories and images, in one spelling, and patterns over repositories.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::HostName;

const DOCKER_HUB: &str = "docker.io";
/// Where Docker Hub's API is.
const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";
const LONGEST_PATH: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Registry {
    /// A name or an IPv4 address.
    host: String,
    port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Repository {
    pub registry: Registry,
    path: String,
}

/// A repository in whose path `*` stands for one part, and `**` for one or more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RepositoryPattern(Repository);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RepositoryError {
    #[error("a registry is a host name or an IPv4 address with an optional port, and no wildcard")]
    Registry,
    #[error(
        "each part of a path is lower-case letters and digits, with `.`, `_` or `-` between them"
    )]
    Path,
    #[error("a path is over the limit of 255 characters")]
    TooLong,
    #[error("`*` and `**` stand for whole parts of a path, as in ghcr.io/acme/*")]
    Wildcard,
    #[error("a rule is for every tag of a repository; leave the tag or the digest out")]
    Tag,
    #[error("a registry needs a path after it; for all of its repositories, write {0}/**")]
    NoPath(String),
}

impl Registry {
    /// Whether it is on the node itself.
    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|it: Ipv4Addr| it.is_loopback())
    }

    /// The host and the port that its API is at.
    pub fn server(&self) -> (&str, u16) {
        match self.host.as_str() {
            DOCKER_HUB => (DOCKER_HUB_SERVER, self.port),
            host => (host, self.port),
        }
    }
}

impl FromStr for Registry {
    type Err = RepositoryError;

    fn from_str(text: &str) -> Result<Self, RepositoryError> {
        let (host, port) = text.split_once(':').unwrap_or((text, "443"));
        let port = port
            .parse()
            .ok()
            .filter(|port| *port > 0)
            .ok_or(RepositoryError::Registry)?;
        let host = match host.parse::<Ipv4Addr>() {
            Ok(address) => address.to_string(),
            Err(_) => HostName::from_wire(host.as_bytes())
                .or(Err(RepositoryError::Registry))?
                .into(),
        };
        let is_docker_hub = [DOCKER_HUB_SERVER, "index.docker.io"].contains(&host.as_str());
        Ok(Self {
            host: if is_docker_hub {
                DOCKER_HUB.into()
            } else {
                host
            },
            port,
        })
    }
}

impl Repository {
    pub fn new(registry: Registry, path: &str) -> Result<Self, RepositoryError> {
        Self::with_parts(registry, path, check_part)
    }

    /// The repository of an image as a pod names it, with or without a tag or a digest.
    pub fn of_image(image: &str) -> Result<Self, RepositoryError> {
        let (registry, rest) = split_registry(image)?;
        Self::new(registry, rest.split([':', '@']).next().unwrap_or(rest))
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    fn with_parts(
        registry: Registry,
        path: &str,
        check: fn(&str) -> Result<(), RepositoryError>,
    ) -> Result<Self, RepositoryError> {
        let is_official = registry.host == DOCKER_HUB && !path.contains('/') && path != "**";
        let path = if is_official {
            format!("library/{path}")
        } else {
            path.into()
        };
        if path.len() > LONGEST_PATH {
            return Err(RepositoryError::TooLong);
        }
        path.split('/').try_for_each(check)?;
        Ok(Self { registry, path })
    }
}

impl RepositoryPattern {
    pub fn matches(&self, repository: &Repository) -> bool {
        if self.0.registry != repository.registry {
            return false;
        }
        let parts: Vec<&str> = repository.path.split('/').collect();
        // Entry `n` says whether the pattern so far can stand for exactly the first `n` parts.
        let mut ends = vec![false; parts.len() + 1];
        ends[0] = true;
        for wanted in self.0.path.split('/') {
            let mut next = vec![false; ends.len()];
            for (n, part) in parts.iter().enumerate() {
                next[n + 1] = match wanted {
                    "**" => ends[n] || next[n],
                    _ => ends[n] && (wanted == "*" || wanted == *part),
                };
            }
            ends = next;
        }
        ends[parts.len()]
    }
}

impl FromStr for RepositoryPattern {
    type Err = RepositoryError;

    fn from_str(text: &str) -> Result<Self, RepositoryError> {
        let text = text.trim();
        if !text.contains('/')
            && text
                .split(':')
                .next()
                .is_some_and(|host| host.contains('.'))
        {
            return Err(RepositoryError::NoPath(
                text.parse::<Registry>()?.to_string(),
            ));
        }
        let (registry, path) = split_registry(text)?;
        // With no registry before it, it would pass for all registries and mean only Docker Hub.
        if text.starts_with('*') {
            return Err(RepositoryError::Registry);
        }
        let check = |part: &str| match part {
            "*" | "**" => Ok(()),
            _ if part.contains([':', '@']) => Err(RepositoryError::Tag),
            _ if part.contains('*') => Err(RepositoryError::Wildcard),
            _ => check_part(part),
        };
        Repository::with_parts(registry, path, check).map(Self)
    }
}

/// The first part of an image's name is a registry only if it looks like a host.
fn split_registry(name: &str) -> Result<(Registry, &str), RepositoryError> {
    let named = name
        .split_once('/')
        .filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost");
    let (registry, rest) = named.unwrap_or((DOCKER_HUB, name));
    Ok((registry.parse()?, rest))
}

fn check_part(part: &str) -> Result<(), RepositoryError> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_valid = part.starts_with(is_plain)
        && part.ends_with(is_plain)
        && part.chars().all(|c| is_plain(c) || "._-".contains(c))
        && !part.contains("..");
    is_valid.then_some(()).ok_or(RepositoryError::Path)
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            443 => f.write_str(&self.host),
            port => write!(f, "{}:{port}", self.host),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A bare name would be read back as the start of a path on Docker Hub.
        match self.registry.to_string() {
            bare if !bare.contains(['.', ':']) => write!(f, "{bare}:443/{}", self.path),
            registry => write!(f, "{registry}/{}", self.path),
        }
    }
}

impl fmt::Display for RepositoryPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Repository> for RepositoryPattern {
    fn from(repository: Repository) -> Self {
        Self(repository)
    }
}

impl TryFrom<String> for RepositoryPattern {
    type Error = RepositoryError;

    fn try_from(text: String) -> Result<Self, RepositoryError> {
        text.parse()
    }
}

impl From<RepositoryPattern> for String {
    fn from(pattern: RepositoryPattern) -> Self {
        pattern.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_image_has_the_same_repository() {
        for image in [
            "busybox",
            "busybox:1",
            "library/busybox@sha256:0",
            "docker.io/busybox",
            "Index.Docker.io:443/library/busybox:1",
        ] {
            assert_eq!(
                Repository::of_image(image).unwrap().to_string(),
                "docker.io/library/busybox",
                "{image}"
            );
        }
    }

    #[test]
    fn one_star_is_one_part_and_two_are_one_or_more() {
        for (pattern, image, is_match) in [
            ("ghcr.io/acme/*", "ghcr.io/acme/app", true),
            ("ghcr.io/acme/*", "ghcr.io/acme/app/db", false),
            ("ghcr.io/acme/*", "ghcr.io/acme-evil/app", false),
            ("ghcr.io/acme/**", "ghcr.io/acme/app/db", true),
            ("ghcr.io/acme/**", "ghcr.io/acme", false),
            ("ghcr.io/**/db", "ghcr.io/a/db/db", true),
            ("ghcr.io/**/db", "ghcr.io/a/db/c", false),
            ("ghcr.io/**", "ghcr.io:5000/a", false),
            ("docker.io/*", "busybox", true),
            ("docker.io/*", "acme/app", false),
            ("docker.io/**", "acme/app", true),
        ] {
            let pattern: RepositoryPattern = pattern.parse().unwrap();
            assert_eq!(
                pattern.matches(&Repository::of_image(image).unwrap()),
                is_match,
                "{pattern} {image}"
            );
        }
    }

    #[test]
    fn what_is_no_pattern_is_refused_with_its_fault() {
        for (text, fault) in [
            ("quay.io", RepositoryError::NoPath("quay.io".into())),
            ("*.example.com/a", RepositoryError::Registry),
            ("**", RepositoryError::Registry),
            ("quay.io/a:1", RepositoryError::Tag),
            ("quay.io/a-*", RepositoryError::Wildcard),
            ("quay.io/a/../b", RepositoryError::Path),
            ("quay.io/Acme", RepositoryError::Path),
            ("quay.io/a/", RepositoryError::Path),
        ] {
            assert_eq!(text.parse::<RepositoryPattern>(), Err(fault), "{text}");
        }
    }
}
