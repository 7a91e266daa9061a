//! `users`.

use clap::Subcommand;
use postern_proto::v1::{ListUsersRequest, RevokeUserRequest, User};
use postern_talos::yaml;
use serde_json::json;

use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, lines};

#[derive(Subcommand)]
pub enum Command {
    /// Make a user, and print their CLI config. It is shown only now
    Create {
        name: String,
        /// A viewer reads. An operator also approves AWS workers and hosts, allows a host for a while, and reads
        /// clusters with kubectl and talosctl. An admin does everything
        #[arg(long, value_parser = ["admin", "operator", "viewer"])]
        role: String,
    },
    /// List the users
    List,
    /// End a user's access: their config, kubeconfigs and talosconfigs, and all that they have open
    Revoke { name: String },
}

const USERS: &[Column<User>] = &[("NAME", |user| user.name.clone()), ("ROLE", |user| user.role.clone())];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::Create { name, role } => {
                let new = hub.create_user(User { name, role }).await?.into_inner();
                global.show(&new, || yaml::emit(&[json!({"hub": new.hub, "pin": new.pin, "token": new.token}).into()]))
            }
            Self::List => global.list(&hub.list_users(ListUsersRequest {}).await?.into_inner().users, USERS, ""),
            Self::Revoke { name } => {
                global.confirm(&format!("end all access of user {name}"))?;
                let user = hub.revoke_user(RevokeUserRequest { name }).await?.into_inner();
                global.show(&user, || lines([format!("user {} is revoked", user.name)]))
            }
        }
    }
}
