//! One file for each page, with the forms that it sends.

pub mod audit;
pub mod backups;
pub mod egress;
pub mod infra;
pub mod node;
pub mod nodes;
pub mod overview;
pub mod tokens;
pub mod users;

const NO_CLUSTER: &str = "There is no cluster yet. `postern apply -f cluster.yaml` makes one.";
