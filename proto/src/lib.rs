//! Postern's gRPC services, their pinned TLS, and what the three programs that speak them must agree on.

mod backoff;
mod client;
pub mod enrolment;
mod pin;
pub mod relay;
mod snapshot;
pub mod token;
pub mod v1;

pub use backoff::Backoff;
pub use client::{
    Bearer, ConnectError, connect, connect_any, connect_one_of, connect_over, describe, secure,
};
pub use pin::{HUB_NAME, InvalidPin, Pin};
pub use snapshot::Snapshot;
/// A line of the flow log. Gateways send it, and the hub stores and shows it, all in this one form.
pub use v1::Flow;

/// The server name by which kubectl asks a hub for a cluster's Kubernetes API.
pub const KUBERNETES_NAME: &str = "kubernetes.postern.internal";

/// The server name by which `postern console` asks for the console.
pub const CONSOLE_NAME: &str = "console.postern.internal";

/// Where a provider sends the browser back to in `postern login`. It is fixed, since providers want it registered.
pub const LOGIN_PORT: u16 = 8444;
/// The same path serves the console.
pub const LOGIN_CALLBACK: &str = "/sso/callback";

/// The node name that in a talosconfig stands for whichever control plane answers. Calls to it can only read.
pub const ANY_CONTROL_PLANE: &str = "any-control-plane";

/// The largest message that a caller may send before it has shown who it is.
pub const ENROLMENT_MESSAGE_LIMIT: usize = 64 << 10;
/// The largest message that anyone may send: room for a cluster file at its own limit, and for every cluster's policy.
pub const MESSAGE_LIMIT: usize = 128 << 20;

/// The ciphers of every TLS connection to a hub.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but aws-lc would not fit in the agent"
)]
pub fn crypto() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
