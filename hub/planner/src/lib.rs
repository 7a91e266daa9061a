//! Decides what to do next for a cluster. Nothing here does I/O or reads a clock.
//!
//! The hub gathers all that it knows into a [`World`]. From that, [`next_steps`] gives the [`Step`]s to take,
//! [`hook_replies`] what to tell the cloud's lifecycle hooks, and [`health`] what to tell a person. The simulations run
//! these against model machines, under a hub that may die at any point.

mod bootstrap;
mod cloud;
mod departure;
mod drain;
mod etcd;
mod first_start;
mod goal;
mod health;
mod hooks;
mod marks;
mod plan;
mod refill;
mod rollout;
#[cfg(test)]
mod simulation;
mod step;
mod world;

pub use cloud::CloudState;
pub use etcd::quorum_risk;
pub use goal::{Goal, oldest_api_server};
pub use health::{
    BackupReport, Check, CheckKind, GatewayReport, Health, PROBLEMS_SHOWN, check_backups,
    check_egress, health,
};
pub use hooks::{HookReply, hook_replies};
pub use plan::{has_work, needs_every_node, needs_kubernetes, next_steps, witnesses};
pub use refill::{due_refills, finished_refills};
pub use step::{Action, Answer, Basis, Event, Step, begin_departure};
pub use world::{KubeNode, Member, Node, NodeError, Observation, ServiceTrouble, World};
