//! Talos's secrets, machine configs and API.

#[cfg(feature = "config")]
pub mod boot;
#[cfg(feature = "config")]
pub mod client;
#[cfg(feature = "config")]
pub mod config;
pub mod maintenance;
#[cfg(feature = "config")]
pub mod patch;
#[cfg(feature = "config")]
mod secrets;
#[cfg(feature = "config")]
mod signer;
#[cfg(feature = "config")]
mod version;
#[cfg(feature = "config")]
pub mod yaml;

#[cfg(feature = "config")]
pub use secrets::{GenerateError, Secrets};
#[cfg(feature = "config")]
pub use signer::{KeyError, Signer};
#[cfg(feature = "config")]
pub use version::{Version, VersionError};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc would not fit in the agent")]
fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The port of the Talos API, in maintenance mode and after.
pub const API_PORT: u16 = 50_000;
/// The port of the Kubernetes API on a control plane itself.
pub const KUBERNETES_PORT: u16 = 6443;

/// The messages and services of `proto/`.
pub mod api {
    include!(concat!(env!("OUT_DIR"), "/machine.rs"));

    pub mod resource {
        include!(concat!(env!("OUT_DIR"), "/cosi.resource.rs"));
    }

    /// These can hold the cluster's keys.
    macro_rules! debug_without_fields {
        ($($message:ty),*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )*};
    }

    debug_without_fields!(ApplyConfigurationRequest, ApplyConfigurationReply, resource::Spec);
}
