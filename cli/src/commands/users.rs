//! `users`.

use clap::Subcommand;
use postern_proto::v1::{ListUsersRequest, RevokeUserRequest, User};
use postern_talos::yaml;
use serde_json::json;

use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, lines, make_private};

#[derive(Subcommand)]
pub enum Command {
    /// Create a user and print their CLI config. The config cannot be shown again
    Create {
        /// A name for the new user
        name: String,
        /// The user's role. A viewer can only read. An operator can also approve and cut off AWS workers and hosts,
        /// allow a host temporarily, and read clusters with kubectl and talosctl. An admin can do everything
        #[arg(long, value_parser = ["admin", "operator", "viewer"])]
        role: String,
    },
    /// List the users
    List,
    /// Revoke a user. Their CLI config, kubeconfigs and talosconfigs stop working, and their open sessions end
    Revoke {
        /// The name of the user
        name: String,
    },
}

const USERS: &[Column<User>] = &[
    ("NAME", |user| user.name.clone()),
    ("ROLE", |user| user.role.clone()),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::Create { name, role } => {
                make_private()?;
                let new = hub.create_user(User { name, role }).await?.into_inner();
                global.show(&new, || {
                    yaml::emit(
                        &[json!({"hub": new.hub, "pin": new.pin, "token": new.token}).into()],
                    )
                })
            }
            Self::List => global.list(
                &hub.list_users(ListUsersRequest {})
                    .await?
                    .into_inner()
                    .users,
                USERS,
                "",
            ),
            Self::Revoke { name } => {
                global.confirm(&format!("end all access of user {name}"))?;
                let user = hub
                    .revoke_user(RevokeUserRequest { name })
                    .await?
                    .into_inner();
                global.show(&user, || lines([format!("user {} is revoked", user.name)]))
            }
        }
    }
}
