//! Talos's secrets, machine configs and API.

#[cfg(feature = "config")]
pub mod config;
pub mod maintenance;
#[cfg(feature = "config")]
pub mod patch;
#[cfg(feature = "config")]
mod secrets;
#[cfg(feature = "config")]
mod version;
#[cfg(feature = "config")]
pub mod yaml;

#[cfg(feature = "config")]
pub use secrets::{GenerateError, Secrets};
#[cfg(feature = "config")]
pub use version::{Version, VersionError};

/// The port of the Talos API, in maintenance mode and after.
pub const API_PORT: u16 = 50_000;

/// The messages and service of `proto/machine.proto`.
pub mod api {
    include!(concat!(env!("OUT_DIR"), "/machine.rs"));

    /// A config holds the cluster's keys.
    impl std::fmt::Debug for ApplyConfigurationRequest {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("ApplyConfigurationRequest").field("mode", &self.mode).finish_non_exhaustive()
        }
    }
}
