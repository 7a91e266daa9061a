//! `roles`.

use clap::{ArgGroup, Subcommand};
use postern_proto::v1::{ListRolesRequest, RevokeRoleRequest, RoleBinding};

use super::users::ROLES;
use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, lines, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Give a role to a group or a person of single sign-on, or to a CI job
    #[command(group(ArgGroup::new("holder").required(true)))]
    Grant {
        /// The role to give
        #[arg(value_parser = ROLES)]
        role: String,
        /// A group, as the provider names it in its tokens
        #[arg(long, group = "holder")]
        group: Option<String>,
        /// A person's email address, or the exact `sub` of a CI job's ID token
        #[arg(long, group = "holder")]
        subject: Option<String>,
        /// Give the role for this cluster alone [default: for the hub and every cluster]
        #[arg(long)]
        cluster: Option<String>,
        /// Whose subject it is. This is needed only if the hub has several --ci-issuer
        #[arg(long, value_name = "URL")]
        issuer: Option<String>,
    },
    /// List the roles that have been granted
    List,
    /// Take a role back. Those who had it lose it at once
    Revoke {
        /// The id that `roles list` shows
        id: String,
    },
}

const BINDINGS: &[Column<RoleBinding>] = &[
    ("ID", |binding| binding.id.clone()),
    ("ROLE", |binding| binding.role.clone()),
    ("CLUSTER", |binding| {
        binding.cluster.clone().unwrap_or("all".into())
    }),
    ("TO", holder),
    ("ISSUER", |binding| or_dash(&binding.issuer)),
    ("GRANTED BY", |binding| binding.created_by.clone()),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        let (binding, verb) = match self {
            Self::Grant {
                role,
                group,
                subject,
                cluster,
                issuer,
            } => {
                let request = RoleBinding {
                    role,
                    group,
                    subject,
                    cluster,
                    issuer,
                    ..Default::default()
                };
                (hub.grant_role(request).await?.into_inner(), "is")
            }
            Self::Revoke { id } => (
                hub.revoke_role(RevokeRoleRequest { id })
                    .await?
                    .into_inner(),
                "is no longer",
            ),
            Self::List => {
                let reply = hub.list_roles(ListRolesRequest {}).await?.into_inner();
                return global.list(&reply.bindings, BINDINGS, "No role has been granted.");
            }
        };
        let clusters = binding.cluster.as_deref().unwrap_or("all clusters");
        global.show(&binding, || {
            lines([format!(
                "{} {verb} {} of {clusters} ({})",
                holder(&binding),
                binding.role,
                binding.id
            )])
        })
    }
}

fn holder(binding: &RoleBinding) -> String {
    match &binding.group {
        Some(group) => format!("group {group}"),
        None => format!("subject {}", binding.subject()),
    }
}
