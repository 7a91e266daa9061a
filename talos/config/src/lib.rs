//! Talos's secrets, machine configs and patches. Nothing here calls a machine.

pub mod additions;
pub mod boot;
pub mod config;
pub mod marks;
mod mirror;
pub mod patch;
mod secrets;
mod signer;
mod version;
pub mod yaml;

pub use secrets::{GenerateError, Secrets};
pub use signer::{KeyError, Signer};
pub use version::{Version, VersionError};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but aws-lc would not fit in the agent"
)]
fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
