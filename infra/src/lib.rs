//! Postern's OpenTofu modules, and running them.
//!
//! A module runs as the root, just as it is in `modules/`. Values reach it only as a JSON file of variables.

mod module;
mod needs;
mod plan;
mod role;
mod variables;
mod workspace;

pub use module::Module;
pub use needs::{cluster_needs, edge_needs};
pub use plan::{Change, Plan};
pub use role::{Trusted, role_documents};
pub use variables::{Edge, cluster_variables};
pub use workspace::{Killed, Tofu, Workspace};
