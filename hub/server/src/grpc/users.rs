//! Users and their roles, as messages.

use postern_model::{Principal, RoleBinding, RoleHolder, Roles, Timestamp, UserKind};
use postern_proto::v1;
use secrecy::ExposeSecret;

use crate::services::roles::GrantRequest;
use crate::services::users::{NewUser, RevokedUser, UserView};

pub fn caller(user: &Principal) -> v1::Caller {
    v1::Caller {
        name: user.name.clone(),
        roles: roles(&user.roles),
        kubernetes_name: user.name_in_clusters.clone(),
        expires_at: or_zero(user.expires_at),
        is_session: user.is_session,
    }
}

/// `None` unless the message names either a group or a subject.
pub fn grant_request(message: v1::RoleBinding) -> Option<GrantRequest> {
    let holder = match (message.group, message.subject) {
        (Some(group), None) => RoleHolder::Group(group),
        (None, Some(subject)) => RoleHolder::Subject(subject),
        _ => return None,
    };
    Some(GrantRequest {
        role: message.role,
        cluster: message.cluster,
        holder,
        issuer: message.issuer,
    })
}

pub fn binding(binding: RoleBinding) -> v1::RoleBinding {
    let (group, subject) = match binding.holder {
        RoleHolder::Group(group) => (Some(group), None),
        RoleHolder::Subject(subject) => (None, Some(subject)),
    };
    v1::RoleBinding {
        id: binding.id,
        role: binding.role.to_string(),
        cluster: binding.cluster.map(Into::into),
        group,
        subject,
        issuer: Some(binding.issuer),
        created_by: binding.created_by,
        created_at: binding.created_at.0,
    }
}

fn roles(roles: &Roles) -> Vec<v1::Role> {
    roles
        .iter()
        .map(|(role, cluster)| v1::Role {
            role: role.to_string(),
            cluster: cluster.map(ToString::to_string),
        })
        .collect()
}

fn or_zero(time: Option<Timestamp>) -> i64 {
    time.unwrap_or_default().0
}

impl From<UserView> for v1::User {
    fn from(UserView { record, roles: all }: UserView) -> Self {
        let user = Self {
            kubernetes_name: record.name_in_clusters(),
            name: record.name,
            roles: roles(&all),
            created_by: record.created_by,
            created_at: or_zero(record.created_at),
            expires_at: or_zero(record.expires_at),
            last_used_at: or_zero(record.last_used_at),
            ..Self::default()
        };
        match record.kind {
            UserKind::Token { role, cluster } => Self {
                role: role.to_string(),
                cluster: cluster.map(Into::into),
                ..user
            },
            UserKind::External(identity) => Self {
                issuer: Some(identity.issuer),
                ..user
            },
        }
    }
}

impl From<RevokedUser> for v1::User {
    fn from(RevokedUser { user, legacy }: RevokedUser) -> Self {
        let left = v1::Legacy {
            join_tokens: legacy.tokens,
            temporary_rules: legacy.rules,
            users: legacy.users,
        };
        Self {
            left: Some(left),
            ..user.into()
        }
    }
}

impl From<NewUser> for v1::NewUser {
    fn from(
        NewUser {
            user,
            hubs,
            pin,
            token,
        }: NewUser,
    ) -> Self {
        let user = v1::User::from(user);
        Self {
            name: user.name,
            role: user.role,
            hub: hubs,
            pin: pin.to_string(),
            token: token.expose_secret().into(),
            expires_at: user.expires_at,
        }
    }
}
