//! What each role of a user may do, in the CLI and in the console alike.

use std::collections::BTreeMap;
use std::fmt;

use postern_cluster::Role;

use crate::{ClusterName, NodeRecord, RunKind};

/// Each role may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum UserRole {
    Viewer,
    Planner,
    Operator,
    Admin,
}

/// A user's highest role in each cluster. The key `None` stands for the hub and every cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Roles(BTreeMap<Option<ClusterName>, UserRole>);

/// Each is shown as the words that follow "may not".
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Permission {
    /// Every list, record and log, without their secrets.
    #[strum(to_string = "read what the hub knows")]
    Read,
    /// A dry run, and a plan or a check for drift of the infrastructure.
    #[strum(to_string = "plan a change")]
    Plan,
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
    #[strum(
        to_string = "add a rule that lacks a --reason, lasts over a day, or is not for one port"
    )]
    AllowFreely,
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
#[error(
    "user {user} may not {permission}; that takes the role {} for {}",
    permission.least_role(),
    cluster.as_ref().map_or("all clusters".into(), |name| format!("cluster {name}"))
)]
pub struct Forbidden {
    pub user: String,
    pub permission: Permission,
    pub cluster: Option<ClusterName>,
}

impl Roles {
    pub fn role_in(&self, cluster: Option<&ClusterName>) -> Option<UserRole> {
        self.0
            .get(&None)
            .max(self.0.get(&cluster.cloned()))
            .copied()
    }

    /// The clusters that have a role of their own.
    pub fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.0.keys().flatten()
    }

    /// Each role with its cluster. One for all clusters comes first.
    pub fn iter(&self) -> impl Iterator<Item = (UserRole, Option<&ClusterName>)> {
        self.0
            .iter()
            .map(|(cluster, role)| (*role, cluster.as_ref()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether these allow all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other
            .iter()
            .all(|(role, cluster)| self.role_in(cluster) >= Some(role))
    }
}

impl FromIterator<(UserRole, Option<ClusterName>)> for Roles {
    fn from_iter<T: IntoIterator<Item = (UserRole, Option<ClusterName>)>>(all: T) -> Self {
        let mut highest = BTreeMap::new();
        for (role, cluster) in all {
            let known = highest.entry(cluster).or_insert(role);
            *known = role.max(*known);
        }
        Self(highest)
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each = self.iter().map(|(role, cluster)| match cluster {
            Some(cluster) => format!("{role} of {cluster}"),
            None => role.to_string(),
        });
        f.write_str(&each.collect::<Vec<_>>().join(", "))
    }
}

impl Permission {
    pub fn for_run(kind: RunKind) -> Self {
        match kind {
            RunKind::Plan | RunKind::Drift => Self::Plan,
            RunKind::Apply | RunKind::Upgrade | RunKind::Destroy => Self::RunInfra,
        }
    }

    pub fn least_role(self) -> UserRole {
        match self {
            Self::Read => UserRole::Viewer,
            Self::Plan => UserRole::Planner,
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
            | Self::AllowFreely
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
