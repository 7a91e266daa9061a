//! Who is acting.

use std::net::IpAddr;

use crate::{ClusterName, Forbidden, Permission, Roles, Timestamp, UserRecord};

#[derive(Clone, Debug)]
pub enum Actor {
    /// The hub itself, by a rule or on a schedule.
    Hub,
    /// A node's agent, from this address.
    Node(Option<IpAddr>),
    Gateway(IpAddr),
    User(Principal),
}

/// A user who has shown who they are.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    pub name: String,
    /// The name that Kubernetes and Talos know the user by.
    pub name_in_clusters: String,
    pub roles: Roles,
    /// The hash of the user's token, or of their session's. Kubeconfigs and console cookies end with it.
    pub credential: String,
    pub is_session: bool,
    /// When the credential ends at the latest.
    pub expires_at: Option<Timestamp>,
    pub address: Option<IpAddr>,
}

impl Actor {
    /// The audit trail and nodes' histories have these for actors that are not people, so no user may take one.
    pub const RESERVED_NAMES: [&str; 6] = ["aws", "azure", "gateway", "gcp", "hub", "node"];

    pub fn user(principal: Principal, address: impl Into<Option<IpAddr>>) -> Self {
        Self::User(Principal {
            address: address.into(),
            ..principal
        })
    }

    pub fn principal(&self) -> Option<&Principal> {
        match self {
            Self::User(user) => Some(user),
            _ => None,
        }
    }

    /// The actor's name in the audit trail.
    pub fn name(&self) -> &str {
        match self {
            Self::Hub => "hub",
            Self::Node(_) => "node",
            Self::Gateway(_) => "gateway",
            Self::User(user) => &user.name,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Hub => None,
            Self::Node(address) => *address,
            Self::Gateway(address) => Some(*address),
            Self::User(user) => user.address,
        }
    }

    /// Whether the actor has `permission` for `cluster`, or with `None`, for the hub and every cluster.
    pub fn may_in<'a>(
        &self,
        permission: Permission,
        cluster: impl Into<Option<&'a ClusterName>>,
    ) -> bool {
        match self {
            Self::Hub => true,
            Self::Node(_) | Self::Gateway(_) => false,
            Self::User(user) => user.roles.role_in(cluster.into()) >= Some(permission.least_role()),
        }
    }

    /// A role for one cluster is never enough for this.
    pub fn may(&self, permission: Permission) -> bool {
        self.may_in(permission, None)
    }

    pub fn may_somewhere(&self, permission: Permission) -> bool {
        self.may(permission)
            || self.principal().is_some_and(|user| {
                user.roles
                    .clusters()
                    .any(|cluster| self.may_in(permission, cluster))
            })
    }

    pub fn sees(&self, cluster: &ClusterName) -> bool {
        self.may_in(Permission::Read, cluster)
    }

    /// The only clusters that the actor may know of, or `None` if it may know of all.
    pub fn only_clusters(&self) -> Option<Vec<ClusterName>> {
        let named = self
            .principal()
            .into_iter()
            .flat_map(|user| user.roles.clusters());
        (!self.may(Permission::Read)).then(|| named.cloned().collect())
    }

    pub fn require_in<'a>(
        &self,
        permission: Permission,
        cluster: impl Into<Option<&'a ClusterName>>,
    ) -> Result<(), Forbidden> {
        let cluster = cluster.into();
        if self.may_in(permission, cluster) {
            return Ok(());
        }
        Err(Forbidden {
            user: self.name().into(),
            permission,
            cluster: cluster.cloned(),
        })
    }

    pub fn require(&self, permission: Permission) -> Result<(), Forbidden> {
        self.require_in(permission, None)
    }

    /// For an operation that leaves other clusters out of its answer, or that checks again once it knows the cluster.
    pub fn require_somewhere(&self, permission: Permission) -> Result<(), Forbidden> {
        if self.may_somewhere(permission) {
            Ok(())
        } else {
            self.require(permission)
        }
    }
}

impl Principal {
    /// `user`, with their own token.
    pub fn of(user: UserRecord, roles: Roles) -> Self {
        Self {
            name_in_clusters: user.name_in_clusters(),
            name: user.name,
            roles,
            credential: user.token_hash,
            is_session: false,
            expires_at: user.expires_at,
            address: None,
        }
    }
}
