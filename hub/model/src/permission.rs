//! What each role of a user may do, in the CLI and in the console alike.

use postern_cluster::Role;

use crate::NodeRecord;

/// Each role may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum UserRole {
    Viewer,
    Operator,
    Admin,
}

/// Each is shown as the words that follow "may not".
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Permission {
    /// Every list, record and log, without their secrets.
    #[strum(to_string = "read what the hub knows")]
    Read,
    #[strum(to_string = "decide on nodes")]
    DecideOnNodes,
    #[strum(to_string = "approve {0}")]
    Approve(NodeKind),
    #[strum(to_string = "reject or revoke {0}")]
    CutOff(NodeKind),
    #[strum(to_string = "remove, replace, keep or forget a node")]
    RemoveNodes,
    #[strum(to_string = "add a temporary rule")]
    AllowOneHost,
    #[strum(to_string = "allow more than one host by its name")]
    AllowManyHosts,
    #[strum(to_string = "reach a cluster's APIs")]
    ReachClusters,
    #[strum(to_string = "read secrets")]
    ReadSecrets,
    #[strum(to_string = "change a cluster")]
    ManageClusters,
    #[strum(to_string = "let machines join")]
    ManageTokens,
    #[strum(to_string = "change users")]
    ManageUsers,
    #[strum(to_string = "change gateways")]
    ManageGateways,
    #[strum(to_string = "remove a hub")]
    ManageHubs,
    #[strum(to_string = "take or restore a backup")]
    ManageBackups,
    #[strum(to_string = "run OpenTofu")]
    RunInfra,
}

/// Nodes, by how much it gives away to approve one.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum NodeKind {
    #[strum(to_string = "a plain host")]
    Host,
    /// Its cloud has vouched for it.
    #[strum(to_string = "a worker of a scaling group")]
    CloudWorker,
    #[strum(to_string = "a worker that joined by a token")]
    TokenWorker,
    #[strum(to_string = "a control plane")]
    ControlPlane,
}

#[derive(Debug, thiserror::Error)]
#[error("user {user} may not {permission}; that takes the role {}", permission.least_role())]
pub struct Forbidden {
    pub user: String,
    pub permission: Permission,
}

impl Permission {
    pub fn least_role(self) -> UserRole {
        match self {
            Self::Read => UserRole::Viewer,
            Self::DecideOnNodes
            | Self::Approve(NodeKind::Host | NodeKind::CloudWorker)
            | Self::CutOff(NodeKind::Host | NodeKind::CloudWorker)
            | Self::AllowOneHost
            | Self::ReachClusters => UserRole::Operator,
            // Whoever can admit a Talos node of their own making can take the cluster: even a worker's config holds
            // its tokens.
            Self::Approve(NodeKind::TokenWorker | NodeKind::ControlPlane)
            | Self::CutOff(NodeKind::TokenWorker | NodeKind::ControlPlane)
            | Self::RemoveNodes
            | Self::AllowManyHosts
            | Self::ReadSecrets
            | Self::ManageClusters
            | Self::ManageTokens
            | Self::ManageUsers
            | Self::ManageGateways
            | Self::ManageHubs
            | Self::ManageBackups
            | Self::RunInfra => UserRole::Admin,
        }
    }
}

impl NodeKind {
    pub fn of(node: &NodeRecord) -> Self {
        match node.role {
            Role::Host => Self::Host,
            Role::Worker if node.instance.is_some() => Self::CloudWorker,
            Role::Worker => Self::TokenWorker,
            Role::ControlPlane => Self::ControlPlane,
        }
    }
}
