//! One service for each thing that a user, an agent or a gateway can ask of the hub, and the reconciler.
//!
//! A method that takes an [`postern_model::Actor`] checks that actor's permission itself, whichever front end calls it.
//! `require` takes a role for all clusters, so a method must ask with `require_in` before one cluster's users can call it.

pub mod agents;
pub mod archive;
pub mod audit;
pub mod backups;
pub mod clusters;
pub mod egress;
pub mod enrolment;
pub mod gateways;
pub mod health;
pub mod hubs;
pub mod infra;
pub mod logins;
pub mod nodes;
pub mod reconciler;
pub mod roles;
pub mod sign_ins;
pub mod tokens;
pub mod users;

use std::sync::Arc;

/// The services that the front ends offer.
pub struct Services {
    pub agents: agents::Agents,
    pub archive: Arc<archive::RecordArchive>,
    pub audit: audit::Audit,
    pub backups: Arc<backups::Backups>,
    pub clusters: clusters::Clusters,
    pub egress: egress::Egress,
    pub enrolment: enrolment::Enrolment,
    pub gateways: gateways::Gateways,
    pub health: health::HealthChecks,
    pub hubs: hubs::Hubs,
    pub infra: Arc<infra::InfraRuns>,
    pub logins: logins::Logins,
    pub nodes: nodes::Nodes,
    pub roles: roles::RoleBindings,
    pub sign_ins: sign_ins::SignIns,
    pub tokens: tokens::Tokens,
    pub users: users::Users,
}
