//! Egress rules and their verdicts. Nothing here does I/O or reads a clock.
//!
//! An [`Egress`] is what a cluster allows, as data. A [`Policy`] is the same, indexed. It judges a look-up by its
//! name, and a flow by its [`Destination`], the [`Grants`] that look-ups left, and for TLS by its [`Hello`].

mod address;
mod attempt;
mod destination;
mod explain;
mod grants;
mod hello;
mod index;
mod name;
mod policy;
pub mod presets;
mod rule;
mod suggest;

pub use address::{OffLimits, Scope, USUAL_TUNNEL_RANGE, scope};
pub use attempt::Attempt;
pub use destination::InvalidDestination;
pub use explain::{Explanation, explain};
pub use grants::Grants;
pub use hello::{Hello, HelloReader};
pub use name::{HostName, HostPattern, NameError};
pub use policy::{Destination, Egress, Endpoint, Mode, Policy, Reason, Transport, Verdict};
pub use rule::{PortRange, Protocol, Rule, RuleError, Target};
pub use suggest::{Suggestion, is_search_noise, suggest};

/// Unix seconds.
pub type Timestamp = i64;

/// The most rules that a cluster may have.
pub const MAX_RULES: usize = 50_000;
