//! The Talos system extension that holds the agent, and the images that Talos's imager makes with it.

mod binary;
mod extension;
mod go_build_info;
mod imager;
mod registry;

pub use binary::{Arch, Binary};
pub use extension::Extension;
pub use imager::{Build, Kind};
pub use registry::{Catalogue, name_of, push};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or an input file cannot be used.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

/// The SHA-256 digest of `bytes`, in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}
