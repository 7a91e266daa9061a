//! `gateways`.

use clap::Subcommand;
use postern_proto::v1::{DrainGatewayRequest, Gateway, ListGatewaysRequest, RemoveGatewayRequest};

use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, lines, or_dash, yes_no};

#[derive(Subcommand)]
pub enum Command {
    /// List the gateways, with their state and any problems
    List,
    /// Send new connections to the other gateways, and let this gateway's open connections finish
    Drain {
        /// The gateway's id, from `postern gateways list`
        id: String,
        /// Stop draining, so that the gateway takes new connections again
        #[arg(long)]
        undo: bool,
    },
    /// Remove a gateway and end the connections through it. Its nodes move to another gateway
    Remove {
        /// The gateway's id, from `postern gateways list`
        id: String,
    },
}

const GATEWAYS: &[Column<Gateway>] = &[
    ("ID", |gateway| gateway.id.clone()),
    ("ENDPOINT", |gateway| or_dash(&gateway.endpoint)),
    ("ZONE", |gateway| or_dash(&gateway.zone)),
    ("CONNECTED", |gateway| yes_no(gateway.connected)),
    ("READY", |gateway| yes_no(gateway.ready)),
    ("NODES", |gateway| gateway.nodes.to_string()),
    ("FLOWS", |gateway| gateway.open_flows.to_string()),
    ("DRAINING", |gateway| yes_no(gateway.draining)),
    ("DROPPED RECORDS", |gateway| {
        gateway.dropped_records.to_string()
    }),
    ("PROBLEM", |gateway| or_dash(&gateway.problem)),
];

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::List => {
                let gateways = global
                    .hub()
                    .await?
                    .list_gateways(ListGatewaysRequest {})
                    .await?
                    .into_inner()
                    .gateways;
                global.list(
                    &gateways,
                    GATEWAYS,
                    "There is no gateway; `postern tokens create --gateway` admits one.",
                )
            }
            Self::Drain { id, undo } => {
                let gateway = global
                    .hub()
                    .await?
                    .drain_gateway(DrainGatewayRequest { id, undo })
                    .await?
                    .into_inner();
                let state = if undo {
                    "back in use"
                } else {
                    "draining; `postern gateways list` shows its open flows"
                };
                global.show(&gateway, || {
                    lines([format!("gateway {} is {state}", gateway.id)])
                })
            }
            Self::Remove { id } => {
                global.confirm(&format!(
                    "remove gateway {id} and end the connections through it"
                ))?;
                let gateway = global
                    .hub()
                    .await?
                    .remove_gateway(RemoveGatewayRequest { id })
                    .await?
                    .into_inner();
                global.show(&gateway, || {
                    lines([format!("gateway {} is removed", gateway.id)])
                })
            }
        }
    }
}
