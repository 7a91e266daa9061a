//! `hubs`.

use clap::Subcommand;
use postern_proto::v1::{Hub, ListHubsRequest, RemoveHubRequest};

use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, lines, or_dash, yes_no};

#[derive(Subcommand)]
pub enum Command {
    /// List the hubs, and show which one is the leader
    List,
    /// Remove a hub that is permanently stopped, so that nodes no longer try to connect to it
    Remove {
        /// The hub's address, from `postern hubs list`
        address: String,
    },
}

const HUBS: &[Column<Hub>] = &[
    ("ADDRESS", |hub| hub.address.clone()),
    ("VERSION", |hub| hub.version.clone()),
    ("RUNNING", |hub| yes_no(hub.running)),
    ("LEADER", |hub| yes_no(hub.leader)),
    ("AGENTS", |hub| hub.agents.to_string()),
    ("GATEWAYS", |hub| hub.gateways.to_string()),
    ("PROBLEM", |hub| or_dash(&hub.problem)),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::List => {
                let hubs = global
                    .hub()
                    .await?
                    .list_hubs(ListHubsRequest {})
                    .await?
                    .into_inner()
                    .hubs;
                global.list(&hubs, HUBS, "There is no hub.")
            }
            Self::Remove { address } => {
                global.confirm(&format!(
                    "remove the hub {address}, and give each Talos node a config without it"
                ))?;
                let hub = global
                    .hub()
                    .await?
                    .remove_hub(RemoveHubRequest { address })
                    .await?
                    .into_inner();
                global.show(&hub, || {
                    lines([format!("the hub {} is removed", hub.address)])
                })
            }
        }
    }
}
