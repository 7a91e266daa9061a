//! A whole hub in the test's process, called over loopback. Its cloud, its nodes and its clock are the test's own.
//!
//! What needs a packet, a real agent or a real etcd is tested in the lab.
#![cfg(test)]

mod audit;
mod clock;
mod cluster_roles;
mod gateways;
mod harness;
mod large_clusters;
mod layers;
mod logins;
mod planners;
mod replacement;
mod roles;
mod strangers;
mod tokens;
mod users;
