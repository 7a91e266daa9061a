//! Calling a Talos machine's API: in maintenance mode, and once it has its config.

pub mod client;
pub mod maintenance;

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but aws-lc would not fit in the agent"
)]
fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// The port of the Talos API, in maintenance mode and after.
pub const API_PORT: u16 = 50_000;
/// The port of the Kubernetes API on a control plane itself.
pub const KUBERNETES_PORT: u16 = 6443;

/// The messages and services of `proto/`.
pub mod messages {
    include!(concat!(env!("OUT_DIR"), "/machine.rs"));

    pub mod resource {
        include!(concat!(env!("OUT_DIR"), "/cosi.resource.rs"));
    }

    /// Hides the fields of messages that can hold the cluster's keys.
    macro_rules! debug_without_fields {
        ($($message:ty),*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )*};
    }

    debug_without_fields!(
        ApplyConfigurationRequest,
        ApplyConfigurationReply,
        resource::Spec
    );
}
