//! What the hub knows: ids, records, states with their legal transitions, and who may do what. Nothing here does I/O.
//!
//! The types that derive `Serialize` are stored as JSON. A new field needs a default, and a migration of the store,
//! which keeps an older hub from dropping that field.

mod actor;
mod alert;
mod audit;
mod cluster;
mod cluster_progress;
mod diagnostic;
mod first_start;
mod gateway;
mod hub;
mod infra;
mod node;
mod node_progress;
mod permission;
mod revision;
mod token;
mod user;

pub use actor::{Actor, Principal};
pub use alert::{Alert, AlertKind, RaisedAlert};
pub use audit::{AuditAction, AuditFilter, AuditOutcome, AuditRecord, Refusal};
pub use cluster::{
    ClusterName, ClusterRecord, TemporaryRule, cloud_scope, group_of, pool_of_group,
};
pub use cluster_progress::{
    BootstrapChoice, ClusterProgress, Formation, Refill, RolloutStop, Vacancy,
};
pub use diagnostic::Diagnostic;
pub use first_start::{FirstStart, StartStage};
pub use gateway::{GatewayId, GatewayRecord, TunnelEndpoint, gateways_for_node};
pub use hub::{HubRecord, TunnelRange};
pub use infra::{
    InfraRecord, Recipe, RunEnd, RunKind, RunRecord, RunState, SavedPlan, StoredModule,
};
pub use node::{IllegalTransition, NodeEvent, NodeId, NodeRecord, NodeState};
pub use node_progress::{
    AppliedConfig, ChangeKind, Condition, Departure, DepartureCause, Drain, NodeChange,
    NodeProgress,
};
pub use permission::{Forbidden, NodeKind, Permission, Roles, UserRole};
pub use postern_cloud::InstanceRecord;
pub use postern_os::clock::Timestamp;
pub use revision::{Bundle, IncludedFile, Revision};
pub use token::{TokenPurpose, TokenRecord, TokenState};
pub use user::{Identity, RoleBinding, RoleHolder, SessionRecord, UserKind, UserRecord};
