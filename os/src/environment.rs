//! Values of an agent's environment variables, which the hub writes and the agent reads.

/// The `POSTERN_STATE_DIR` that `postern user-data` gives a plain host.
pub const HOST_STATE_DIR: &str = "/var/lib/postern-agent";

/// The `POSTERN_DIRECT` of a cluster that bypasses the gateway.
pub const ALL_DIRECT: &str = "all";
