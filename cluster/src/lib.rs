//! The cluster file: reading it, checking it, and what follows from it.
//!
//! The hub and the CLI share this crate, so `validate` and `render` with no hub agree with the hub.

mod changes;
mod file;
mod machine;
mod spec;

pub use file::{check_name, read};
pub use machine::{HubAddress, Identity};
pub use spec::{Approval, Aws, Cluster, EgressSection, Network, Pool, Role, Talos};
