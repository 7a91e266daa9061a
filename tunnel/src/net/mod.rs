//! The links, routes and nftables tables around the tunnel, set up over netlink with no other program.
//!
//! Every set-up is safe to repeat, and leaves open connections alone.

pub mod conntrack;
mod fence;
pub mod gateway;
pub mod links;
pub mod metadata;
mod netlink;
mod nft;
pub mod node;
mod obstacle;
mod route;
mod rule;

/// The largest TCP segment that fits the tunnel.
const MSS: u16 = crate::MTU - 40;
