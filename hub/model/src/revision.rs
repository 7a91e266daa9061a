//! The files that were applied to a cluster.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// One apply that changed a cluster's files.
#[derive(Clone, Debug)]
pub struct Revision {
    /// From 1, in each cluster.
    pub number: u32,
    pub at: Timestamp,
    /// Unset for a file that was applied before the hub kept revisions.
    pub user: Option<String>,
    /// How many settings it added or removed.
    pub changes: u32,
}

/// A cluster file, with the patches and manifests that it names.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub text: String,
    /// Unset if only the file itself was kept.
    pub files: Option<Vec<IncludedFile>>,
}

/// A patch or a manifest.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct IncludedFile {
    /// As the cluster file has it: the path of this file, or of its folder.
    pub path: String,
    /// The path of this file.
    pub name: String,
    pub text: String,
}
