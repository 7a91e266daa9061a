//! What several services need.

pub mod admission;
pub mod approval;
pub mod attempt;
pub mod auth;
pub mod backups;
pub mod challenges;
pub mod cloud_cache;
pub mod cluster_secrets;
pub mod config_renderer;
pub mod connection;
pub mod fleet;
pub mod infra_setup;
pub mod join_tokens;
pub mod node_api;
pub mod node_auth;
pub mod observer;
pub mod outbox;
pub mod peer_hubs;
pub mod pick;
pub mod policies;
pub mod rate_limit;
pub mod refusals;
pub mod relays;
pub mod signed_claims;
pub mod tasks;
pub mod webhook;
