//! The hub: it decides which machines are nodes, gives them their configs, and tells gateways who may go where.
//!
//! The modules are in rows, and each uses only its own row and those below it. `wiring` puts them together.
//!
//! | Row | Modules |
//! |---|---|
//! | Front ends | `listener`, `grpc`, `console`, `proxy`, `monitor`, `offline` |
//! | Services | `services`: one for each thing that a user, an agent or a gateway can ask. Each checks permissions |
//! | Shared | `shared`: what several services need, such as the fleet in memory and the way to a node's APIs |
//! | Base | `base`: keys, the data folder, who is connected, and the lease that lets hubs share a database |

mod base;
mod console;
mod grpc;
mod hub;
mod listener;
mod monitor;
pub mod offline;
mod proxy;
mod services;
mod settings;
mod shared;
mod start;
mod wiring;

pub use hub::{Hub, Listeners};
pub use monitor::Monitor;
pub use postern_store::Database;
pub use settings::{Dependencies, Settings};
pub use shared::backups::{Backup, BackupTarget};
pub use shared::infra_setup::InfraSettings;
pub use shared::node_api::{ControlPlanePods, NodeApi, NodeCall, NodeRef, PlacedPod, PodEvent};
pub use shared::oidc::{LoginSettings, SsoSettings, secure_url};
