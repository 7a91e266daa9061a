//! Egress rules and their verdicts. Nothing here does I/O or reads a clock.
//!
//! An [`Egress`] is what a cluster allows, as data. A [`Policy`] is the same, indexed. It judges a look-up by its
//! name, and a flow by its [`Destination`], the [`Grants`] that look-ups left, and for TLS by its [`Hello`].
//! A rule may hold only for some [`Sources`]. The mirror asks it about a pull, by the image's [`Repository`].

mod address;
mod attempt;
mod destination;
mod explain;
mod grants;
mod hello;
mod images;
mod index;
mod name;
mod policy;
pub mod presets;
mod repository;
mod rule;
mod source;
mod suggest;

pub use address::{OffLimits, Scope, USUAL_TUNNEL_RANGE, scope};
pub use attempt::Attempt;
pub use destination::InvalidDestination;
pub use explain::{Explanation, IMAGE_SCHEME, explain, explain_pull, explain_typed};
pub use grants::{Grants, Sweep};
pub use hello::{Hello, HelloReader};
pub use images::{ImageRule, MAX_IMAGE_RULES, MIRROR_PORT, PullVerdict};
pub use name::{HostName, HostPattern, NameError};
pub use policy::{Destination, Egress, Endpoint, Mode, Policy, Reason, Transport, Verdict};
pub use repository::{Registry, Repository, RepositoryError, RepositoryPattern};
pub use rule::{PortRange, Protocol, Rule, RuleError, Target};
pub use source::{Fact, Sender, Source, Sources};
pub use suggest::{Suggestion, is_search_noise, suggest, suggest_images};

/// Unix seconds.
pub type Timestamp = i64;

/// The most rules that a cluster may have.
pub const MAX_RULES: usize = 50_000;
