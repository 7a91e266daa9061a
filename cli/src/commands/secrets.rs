//! `secrets`.

use std::io::{IsTerminal, Read};

use anyhow::Context;
use clap::Subcommand;
use postern_os::decode_text;
use postern_os::text::time;
use postern_proto::v1::{ClusterName, DeleteSecretRequest, Secret, SetSecretRequest};

use crate::Global;
use crate::failure::{Failure, Outcome};
use crate::output::{Column, lines};

/// More than the hub takes, so that the hub is the one to say so.
const MOST_READ: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum Command {
    /// Store a secret, or give it a new value. The value is read from standard input, and is never shown
    Set {
        /// The name of the cluster, which need not exist yet
        cluster: String,
        /// The name by which the cluster file refers to the secret
        name: String,
    },
    /// List the names of a cluster's secrets
    List {
        /// The name of the cluster
        cluster: String,
    },
    /// Delete a secret that the cluster file no longer names
    Delete {
        /// The name of the cluster
        cluster: String,
        /// The name of the secret
        name: String,
    },
}

const SECRETS: &[Column<Secret>] = &[
    ("NAME", |secret| secret.name.clone()),
    ("SET", |secret| time(secret.updated_at)),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::Set { cluster, name } => {
                let request = SetSecretRequest {
                    cluster,
                    name,
                    value: read_value()?,
                };
                let secret = global.hub().await?.set_secret(request).await?.into_inner();
                global.show(&secret, || {
                    lines([format!("secret {} is set", secret.name)])
                })
            }
            Self::List { cluster } => {
                let reply = global
                    .hub()
                    .await?
                    .list_secrets(ClusterName { name: cluster })
                    .await?;
                global.list(
                    &reply.into_inner().secrets,
                    SECRETS,
                    "The cluster has no secret.",
                )
            }
            Self::Delete { cluster, name } => {
                global.confirm(&format!("delete the secret {name} of cluster {cluster}"))?;
                let request = DeleteSecretRequest { cluster, name };
                let secret = global
                    .hub()
                    .await?
                    .delete_secret(request)
                    .await?
                    .into_inner();
                global.show(&secret, || {
                    lines([format!("secret {} is deleted", secret.name)])
                })
            }
        }
    }
}

/// Without the line end that `echo` and editors add.
fn read_value() -> Outcome<String> {
    if std::io::stdin().is_terminal() {
        return Err(Failure::Invalid(
            "a terminal would show the value; pipe it in, or redirect a file with <".into(),
        ));
    }
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(MOST_READ)
        .read_to_end(&mut bytes)
        .context("cannot read standard input")?;
    let text = decode_text(&bytes)
        .map_err(|cause| Failure::Invalid(format!("standard input: {cause}")))?;
    Ok(text.trim_end_matches('\n').into())
}
