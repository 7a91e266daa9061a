//! Who is acting.

use std::net::IpAddr;

use crate::{Forbidden, Permission, UserRole};

#[derive(Clone, Debug)]
pub enum Actor {
    /// The hub itself, by a rule or on a schedule.
    Hub,
    /// A node's agent, from this address.
    Node(Option<IpAddr>),
    Gateway(IpAddr),
    User(Principal),
}

/// A user who has signed in.
#[derive(Clone, Debug)]
pub struct Principal {
    pub name: String,
    pub role: UserRole,
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct UserRecord {
    pub name: String,
    pub role: UserRole,
    pub token_hash: String,
}

impl Actor {
    /// The audit trail and nodes' histories have these for actors that are not people, so no user may take one.
    pub const RESERVED_NAMES: [&str; 4] = ["aws", "gateway", "hub", "node"];

    pub fn user(user: &UserRecord, address: impl Into<Option<IpAddr>>) -> Self {
        Self::User(Principal {
            name: user.name.clone(),
            role: user.role,
            address: address.into(),
        })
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

    pub fn may(&self, permission: Permission) -> bool {
        match self {
            Self::Hub => true,
            Self::Node(_) | Self::Gateway(_) => false,
            Self::User(user) => user.role >= permission.least_role(),
        }
    }

    pub fn require(&self, permission: Permission) -> Result<(), Forbidden> {
        if self.may(permission) {
            Ok(())
        } else {
            Err(Forbidden {
                user: self.name().into(),
                permission,
            })
        }
    }
}
