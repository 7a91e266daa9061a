//! Versions of Talos and Kubernetes, and which go together.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const TALOS_MINORS: RangeInclusive<u32> = 11..=14;

/// A release of major version 1, which both projects are at.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub minor: u32,
    patch: u32,
    pre_release: Option<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum VersionError {
    #[error("a version has three parts and starts with 1, like v1.12.6")]
    Malformed,
    #[error("Postern supports Talos 1.{} to 1.{}", TALOS_MINORS.start(), TALOS_MINORS.end())]
    Talos,
    #[error("Talos 1.{talos} runs Kubernetes 1.{} to 1.{}", kubernetes.start(), kubernetes.end())]
    Kubernetes {
        talos: u32,
        kubernetes: RangeInclusive<u32>,
    },
}

impl Version {
    pub fn check_talos(&self) -> Result<(), VersionError> {
        TALOS_MINORS
            .contains(&self.minor)
            .then_some(())
            .ok_or(VersionError::Talos)
    }

    pub fn check_kubernetes_on(&self, talos: &Self) -> Result<(), VersionError> {
        // Talos 1.11 takes 1.29 to 1.34, and each later one is one higher.
        let kubernetes = talos.minor + 18..=talos.minor + 23;
        match kubernetes.contains(&self.minor) {
            true => Ok(()),
            false => Err(VersionError::Kubernetes {
                talos: talos.minor,
                kubernetes,
            }),
        }
    }
}

impl FromStr for Version {
    type Err = VersionError;

    fn from_str(text: &str) -> Result<Self, VersionError> {
        let parse = || {
            let text = text
                .strip_prefix(['v', 'V'])
                .unwrap_or(text)
                .strip_prefix("1.")?;
            let (numbers, pre_release) = text
                .split_once('-')
                .map_or((text, None), |(n, pre)| (n, Some(pre)));
            let (minor, patch) = numbers.split_once('.')?;
            let is_tag = |pre: &str| {
                !pre.is_empty() && pre.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
            };
            pre_release.is_none_or(is_tag).then_some(Self {
                minor: minor.parse().ok()?,
                patch: patch.parse().ok()?,
                pre_release: pre_release.map(str::to_owned),
            })
        };
        parse().ok_or(VersionError::Malformed)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v1.{}.{}", self.minor, self.patch)?;
        self.pre_release
            .iter()
            .try_for_each(|pre| write!(f, "-{pre}"))
    }
}

impl TryFrom<String> for Version {
    type Error = VersionError;

    fn try_from(text: String) -> Result<Self, VersionError> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}
