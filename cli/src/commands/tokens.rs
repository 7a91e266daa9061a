//! `tokens` and `user-data`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Args, Subcommand};
use postern_os::text::time;
use postern_proto::v1::{
    CreateTokenRequest, GetUserDataRequest, ListTokensRequest, RevokeTokenRequest, Token,
};
use serde_json::json;

use super::{InPool, seconds};
use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, fields, lines, make_private, note, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Create a join token and print it. The token cannot be shown again
    Create {
        /// The name of the cluster that the machines join
        #[arg(long, required_unless_present = "gateway")]
        cluster: Option<String>,
        /// The name of the pool that the machines join
        #[arg(long, required_unless_present = "gateway")]
        pool: Option<String>,
        /// Restrict the token to this node, which the cluster file lists under the pool
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        /// Create a token for a gateway instead of a node
        #[arg(long, conflicts_with_all = ["cluster", "pool", "node"])]
        gateway: bool,
        /// How many machines can join with the token
        #[arg(long, value_name = "N", default_value_t = 1)]
        uses: u32,
        /// How long the token is valid, such as 30m or 7d
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = seconds)]
        ttl: u64,
    },
    /// List the tokens, without their secret values
    List,
    /// Revoke a token. Nodes that have already joined with it are not affected
    Revoke {
        /// The token's id, or the token itself
        id: String,
    },
}

#[derive(Args)]
pub struct UserData {
    #[command(flatten)]
    pool: InPool,
    /// A join token, for machines that are not in the pool's scaling group
    #[arg(long)]
    token: Option<String>,
    /// Write the files for a nocloud volume to this folder, including the node's static address if it has one
    #[arg(long, value_name = "DIR", requires = "token")]
    nocloud: Option<PathBuf>,
    /// Print kernel arguments instead, for Talos's metal platform, which has no user-data
    #[arg(long, requires = "token", conflicts_with = "nocloud")]
    metal: bool,
}

const TOKENS: &[Column<Token>] = &[
    ("ID", |token| token.id.clone()),
    ("KIND", |token| token.kind.clone()),
    ("CLUSTER", |token| or_dash(&token.cluster)),
    ("POOL", |token| or_dash(&token.pool)),
    ("NODE", |token| or_dash(&token.node)),
    ("STATE", |token| token.state.clone()),
    ("USED", |token| format!("{} of {}", token.used, token.uses)),
    ("EXPIRES", |token| time(token.expires_at)),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::Create {
                cluster,
                pool,
                node,
                gateway,
                uses,
                ttl,
            } => {
                make_private()?;
                let (cluster, pool) = (cluster.unwrap_or_default(), pool.unwrap_or_default());
                let new = hub
                    .create_token(CreateTokenRequest {
                        cluster,
                        pool,
                        node,
                        gateway,
                        uses,
                        ttl_seconds: ttl,
                    })
                    .await?
                    .into_inner();
                global.show(&new, || {
                    fields([
                        ("token", Some(new.token.clone())),
                        ("hub", Some(new.hub.clone())),
                        ("hub pin", Some(new.hub_pin.clone())),
                        ("id", Some(new.id.clone())),
                        ("uses", Some(new.uses.to_string())),
                        ("expires", Some(time(new.expires_at))),
                    ])
                })
            }
            Self::List => {
                let tokens = hub
                    .list_tokens(ListTokensRequest {})
                    .await?
                    .into_inner()
                    .tokens;
                global.list(
                    &tokens,
                    TOKENS,
                    "There is no token; `postern tokens create` makes one.",
                )
            }
            Self::Revoke { id } => {
                let token = hub
                    .revoke_token(RevokeTokenRequest { id })
                    .await?
                    .into_inner();
                global.show(&token, || lines([format!("token {} is revoked", token.id)]))
            }
        }
    }
}

impl UserData {
    pub async fn run(self, global: &Global) -> Outcome {
        if self.token.is_some() {
            make_private()?;
        }
        let request = GetUserDataRequest {
            cluster: self.pool.cluster,
            pool: self.pool.pool,
            token: self.token,
        };
        let reply = global
            .hub()
            .await?
            .get_user_data(request)
            .await?
            .into_inner();
        if reply.meta_data.is_none() && (self.metal || self.nocloud.is_some()) {
            return Err(Failure::Invalid(
                "--nocloud and --metal are for Talos, and this is a host pool".into(),
            ));
        }
        let all = json!({
            "user_data": reply.text, "meta_data": reply.meta_data,
            "network_config": reply.network_config, "kernel_arguments": reply.kernel_arguments,
        });
        let Some(folder) = self.nocloud else {
            if reply.network_config.is_some() && !self.metal {
                note(
                    "This node has a static address, which only --nocloud DIR and --metal give it before it has joined.",
                );
            }
            return global.show(&all, || {
                if self.metal {
                    lines(reply.kernel_arguments)
                } else {
                    reply.text
                }
            });
        };
        let files = [
            ("user-data", Some(reply.text)),
            ("meta-data", reply.meta_data),
            ("network-config", reply.network_config),
        ];
        let mut written = Vec::new();
        for (name, text) in files {
            let path = folder.join(name);
            let outcome = replace(&path, text.as_deref());
            outcome.map_err(|cause| {
                Failure::Failed(format!("cannot write {}: {cause}", path.display()))
            })?;
            written.extend(text.map(|_| path.display().to_string()));
        }
        global.show(&all, || lines(written))
    }
}

/// Writes a private file, since user-data contains the token. With no text, deletes any file left from another node.
fn replace(path: &Path, text: Option<&str>) -> io::Result<()> {
    match text {
        Some(text) => crate::files::write_private(path, text),
        None if path.exists() => fs::remove_file(path),
        None => Ok(()),
    }
}
