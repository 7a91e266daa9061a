//! `users`.

use clap::{Args, Subcommand};
use postern_os::clock::now;
use postern_os::text::time;
use postern_proto::v1::{
    ListUsersRequest, NewUser, RenewUserRequest, RevokeUserRequest, Role, User,
};
use postern_talos::yaml;
use serde_json::json;

use super::seconds;
use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, age, lines, make_private, note, or_dash};

pub const ROLES: [&str; 4] = ["admin", "operator", "planner", "viewer"];

#[derive(Subcommand)]
pub enum Command {
    /// Create a user with a token, and print their CLI config. The config cannot be shown again
    Create {
        /// A name for the new user
        name: String,
        /// The user's role. A viewer can only read. A planner can also dry-run and plan. An operator can also approve
        /// and cut off hosts and a cloud's workers, allow a host for a day, and read clusters with kubectl and talosctl. An
        /// admin can do everything
        #[arg(long, value_parser = ROLES)]
        role: String,
        /// Give the role for this cluster alone [default: for the hub and every cluster]
        #[arg(long)]
        cluster: Option<String>,
        #[command(flatten)]
        life: Life,
    },
    /// Replace a user's token, and print their new CLI config. Their old config and kubeconfigs stop working
    Renew {
        /// The name of the user
        name: String,
        #[command(flatten)]
        life: Life,
    },
    /// List the users, with who made each and when it was last used
    List,
    /// Revoke a user. Their configs, sessions, join tokens and temporary rules all end
    Revoke {
        /// The name of the user
        name: String,
    },
}

#[derive(Args)]
pub struct Life {
    /// How long the token lasts, up to 10years [default: 90d]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    ttl: Option<u64>,
}

const USERS: &[Column<User>] = &[
    ("NAME", |user| user.name.clone()),
    ("ROLE", |user| describe_roles(&user.roles)),
    ("MADE BY", |user| {
        or_dash(&user.issuer.as_ref().or(user.created_by.as_ref()))
    }),
    ("LAST USED", |user| match user.last_used_at {
        0 => "-".into(),
        at => format!("{} ago", age(at)),
    }),
    ("EXPIRES", |user| match user.expires_at {
        0 => "-".into(),
        at if at <= now() => "expired".into(),
        at => time(at),
    }),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::Create {
                name,
                role,
                cluster,
                life,
            } => {
                make_private()?;
                let request = User {
                    name,
                    role,
                    cluster,
                    ttl_seconds: life.ttl,
                    ..User::default()
                };
                show_config(global, hub.create_user(request).await?.into_inner())
            }
            Self::Renew { name, life } => {
                make_private()?;
                let request = RenewUserRequest {
                    name,
                    ttl_seconds: life.ttl,
                };
                show_config(global, hub.renew_user(request).await?.into_inner())
            }
            Self::List => {
                let reply = hub.list_users(ListUsersRequest {}).await?.into_inner();
                global.list(&reply.users, USERS, "")
            }
            Self::Revoke { name } => {
                global.confirm(&format!("end all access of user {name}"))?;
                let user = hub
                    .revoke_user(RevokeUserRequest { name })
                    .await?
                    .into_inner();
                if user.issuer.is_some() && !user.roles.is_empty() {
                    let roles = describe_roles(&user.roles);
                    note(&format!(
                        "warning: their groups still let them sign in again, as {roles}; remove them at the provider too"
                    ));
                }
                global.show(&user, || describe_revocation(&user))
            }
        }
    }
}

pub fn describe_roles(roles: &[Role]) -> String {
    let each = roles.iter().map(|Role { role, cluster }| match cluster {
        Some(cluster) => format!("{role} of {cluster}"),
        None => role.clone(),
    });
    or_dash(&each.reduce(|all, next| format!("{all}, {next}")))
}

fn show_config(global: &Global, new: NewUser) -> Outcome {
    note(&format!("The token expires at {}.", time(new.expires_at)));
    global.show(&new, || {
        yaml::emit(&[json!({"hub": new.hub, "pin": new.pin, "token": new.token}).into()])
    })
}

fn describe_revocation(user: &User) -> String {
    let mut text = vec![format!("user {} is revoked", user.name)];
    if let Some(left) = &user.left {
        text.extend(
            left.join_tokens
                .iter()
                .map(|id| format!("their join token {id} is revoked")),
        );
        text.extend(
            left.temporary_rules
                .iter()
                .map(|rule| format!("their temporary rule {rule} has ended")),
        );
        text.extend(
            left.users
                .iter()
                .map(|name| format!("they made the user {name}, who stays")),
        );
    }
    lines(text)
}
