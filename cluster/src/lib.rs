//! The cluster file: reading it, checking it, and what follows from it.
//!
//! The hub and the CLI share this crate, so `validate` and `render` with no hub agree with the hub.

mod changes;
mod config_changes;
mod file;
mod infra;
mod inputs;
mod left_behind;
mod machine;
mod policy;
mod secret_values;
mod spec;
mod warnings;
mod workload_identity;

pub use file::{Loader, check_name, read, read_with};
pub use infra::{Group, Infra, WayOut};
pub use inputs::Inputs;
pub use machine::{HubAddress, NodeConfigInputs};
pub use secret_values::{SecretValue, SecretValues};
pub use spec::{
    Approval, Backups, CloudSection, Cluster, EgressSection, Included, NamedNode, Network, Pool,
    Role, RolloutSettings, Talos, overlap,
};
