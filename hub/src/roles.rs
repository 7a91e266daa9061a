//! What each role of a user may do, in the CLI and in the console alike. What is not named here nobody may.

use std::fmt;
use std::net::IpAddr;

use postern_cluster::Role;
use postern_policy::{Rule, Target};
use postern_proto::v1::Decision;

use crate::error::{Error, Result};
use crate::store::{Actor, NodeRecord, UserRecord};

/// Each may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UserRole {
    Viewer,
    Operator,
    Admin,
}

/// What follows one of these in a line is another program's words, and may quote a config or a manifest.
const QUOTING: [&str; 2] = ["refused the config", "refused the object"];

impl UserRole {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Viewer, Self::Operator, Self::Admin].into_iter().find(|role| role.to_string() == name)
    }

    /// The least that may call a method of `OperatorService`, or do the same in the console.
    fn for_method(method: &str) -> Option<Self> {
        Some(match method {
            "CreateConsoleLink" | "FollowInfraRun" | "GetCluster" | "GetHealth" | "GetIssuer" | "GetNode"
            | "GetNodeLog" | "GetPolicy" | "ListAudit" | "ListBackups" | "ListClusters" | "ListFlows"
            | "ListGateways" | "ListHubs" | "ListInfraRuns" | "ListNodes" | "ListRefusals" | "ListTokens"
            | "ListUsers" | "SuggestRules" => Self::Viewer,
            "AllowForAWhile" | "DecideNodes" | "GetAccess" => Self::Operator,
            "AddPeer" | "ApplyCluster" | "CreateBackup" | "CreateToken" | "CreateUser" | "DeleteCluster"
            | "DrainGateway" | "ExportSecrets" | "GetUserData" | "RemoveGateway" | "RemoveHub" | "RestoreCluster"
            | "RevokeToken" | "RevokeUser" | "StartInfraRun" => Self::Admin,
            _ => return None,
        })
    }

    /// Whoever can admit a Talos node of their own making can take the cluster: even a worker's config holds its tokens.
    pub fn for_decision(decision: Decision, node: &NodeRecord) -> Self {
        let is_safe = node.role == Role::Host || (node.role == Role::Worker && node.instance.is_some());
        if decision == Decision::Approve && is_safe { Self::Operator } else { Self::Admin }
    }

    pub fn for_temporary_rule(rule: &Rule) -> Self {
        match &rule.target {
            Target::Host(pattern) if !pattern.as_str().contains('*') => Self::Operator,
            _ => Self::Admin,
        }
    }

    /// Its groups in Kubernetes and in Talos, if it may reach a cluster at all.
    pub fn groups(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Viewer => None,
            Self::Operator => Some(("postern:readers", "os:reader")),
            Self::Admin => Some(("postern:admins", "os:admin")),
        }
    }
}

impl Actor {
    pub fn of(user: &UserRecord, address: IpAddr) -> Self {
        Self { role: Some(user.role), ..Self::new(&user.name, address) }
    }

    pub fn may_call(&self, method: &str) -> Result<()> {
        let unknown = || Error::Denied(format!("the hub has no method {method:?}; it may be older than this CLI"));
        self.require(UserRole::for_method(method).ok_or_else(unknown)?, format_args!("call {method}"))
    }

    pub fn require(&self, least: UserRole, to: impl fmt::Display) -> Result<()> {
        match self.role >= Some(least) {
            true => Ok(()),
            false => Err(Error::Denied(format!("user {} may not {to}; that takes the role {least}", self.name))),
        }
    }

    pub fn sees_secrets(&self) -> bool {
        self.role == Some(UserRole::Admin)
    }

    /// Cuts from `line` what this user may not see.
    pub fn redact(&self, line: &mut String) {
        let start = QUOTING.iter().filter_map(|words| Some(line.find(words)? + words.len())).min();
        if let Some(start) = start.filter(|start| *start < line.len() && !self.sees_secrets()) {
            line.replace_range(start.., "; an admin can see why");
        }
    }
}

impl fmt::Display for UserRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["viewer", "operator", "admin"][*self as usize])
    }
}

#[cfg(test)]
mod tests {
    use postern_talos_api::maintenance::ApplyError;

    use super::*;

    #[test]
    fn only_an_admin_sees_what_talos_quotes_from_a_config() {
        let shown_to = |role| {
            let mut line = ApplyError::Refused("unknown key: password: hunter2".into()).to_string();
            Actor { role: Some(role), ..Actor::new("someone", None) }.redact(&mut line);
            line.contains("hunter2")
        };
        assert_eq!([UserRole::Viewer, UserRole::Operator, UserRole::Admin].map(shown_to), [false, false, true]);
    }
}
