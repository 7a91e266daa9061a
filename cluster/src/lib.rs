//! The cluster file: reading it, checking it, and what follows from it.
//!
//! The hub and the CLI share this crate, so `validate` and `render` with no hub agree with the hub.

mod changes;
mod file;
mod machine;
mod spec;

pub use file::{Loader, check_name, read, read_with};
pub use machine::{HubAddress, Particulars};
pub use spec::{Approval, Aws, Cluster, EgressSection, Included, Network, Pool, Role, Talos};
