//! Postern's OpenTofu modules, and running them.
//!
//! A module runs as the root, just as it is in `modules/`. Values reach it only as a JSON file of variables.

mod module;
mod needs;
mod plan;
mod resources;
mod role;
mod variables;
mod workspace;

pub use module::Module;
pub use needs::{cluster_needs, edge_needs};
pub use plan::{Change, Plan};
pub use resources::Resources;
pub use role::{Trusted, WebIdentity, azure_roles, gcp_roles, role_documents};
pub use variables::{Edge, cluster_variables, network_in};
pub use workspace::{Killed, Tofu, Workspace};
