//! `tokens` and `user-data`.

use clap::{Args, Subcommand};
use postern_proto::text::time;
use postern_proto::v1::{CreateTokenRequest, GetUserDataRequest, ListTokensRequest, RevokeTokenRequest, Token};
use serde_json::json;

use super::{InPool, seconds};
use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, fields, lines, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Make a join token. It is shown only now
    Create {
        /// The cluster's name
        #[arg(long, required_unless_present = "gateway")]
        cluster: Option<String>,
        /// The pool that its machines join
        #[arg(long, required_unless_present = "gateway")]
        pool: Option<String>,
        /// For a gateway, not a node
        #[arg(long, conflicts_with_all = ["cluster", "pool"])]
        gateway: bool,
        /// How many machines it admits
        #[arg(long, value_name = "N", default_value_t = 1)]
        uses: u32,
        /// How long it is good for
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = seconds)]
        ttl: u64,
    },
    /// List the tokens, by id
    List,
    /// Make a token useless. Nodes that it has admitted stay
    Revoke {
        /// Its id, or the token itself
        id: String,
    },
}

#[derive(Args)]
pub struct UserData {
    #[command(flatten)]
    pool: InPool,
    /// A join token, for machines that are not in the pool's Auto Scaling group
    #[arg(long)]
    token: Option<String>,
}

const TOKENS: &[Column<Token>] = &[
    ("ID", |token| token.id.clone()),
    ("KIND", |token| token.kind.clone()),
    ("CLUSTER", |token| or_dash(&token.cluster)),
    ("POOL", |token| or_dash(&token.pool)),
    ("STATE", |token| token.state.clone()),
    ("USED", |token| format!("{} of {}", token.used, token.uses)),
    ("EXPIRES", |token| time(token.expires_at)),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        let mut hub = global.hub().await?;
        match self {
            Self::Create { cluster, pool, gateway, uses, ttl } => {
                let (cluster, pool) = (cluster.unwrap_or_default(), pool.unwrap_or_default());
                let new = hub
                    .create_token(CreateTokenRequest { cluster, pool, gateway, uses, ttl_seconds: ttl })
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
                let tokens = hub.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
                global.list(&tokens, TOKENS, "There is no token; `postern tokens create` makes one.")
            }
            Self::Revoke { id } => {
                let token = hub.revoke_token(RevokeTokenRequest { id }).await?.into_inner();
                global.show(&token, || lines([format!("token {} is revoked", token.id)]))
            }
        }
    }
}

impl UserData {
    pub async fn run(self, global: &Global) -> Outcome {
        let request = GetUserDataRequest { cluster: self.pool.cluster, pool: self.pool.pool, token: self.token };
        let text = global.hub().await?.get_user_data(request).await?.into_inner().text;
        global.show(&json!({"user_data": text}), || text.clone())
    }
}
