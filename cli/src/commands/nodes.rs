//! `nodes` and `peers`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Args, Subcommand};
use postern_os::text::time;
use postern_proto::v1::{
    AddPeerRequest, DecideNodesRequest, Decision, Event, GetNodeRequest, ListNodesRequest,
    ListRefusalsRequest, Node, Refusal,
};
use serde::Serialize;
use serde_json::json;

use super::InPool;
use crate::Global;
use crate::failure::Outcome;
use crate::output::{Column, age, fields, lines, note, or_dash, table, yes_no};

#[derive(Subcommand)]
pub enum Command {
    /// List the nodes
    List {
        /// Show only this cluster's nodes
        #[arg(long)]
        cluster: Option<String>,
        /// Show only the nodes that are waiting for approval, with their fingerprints and the reason
        #[arg(long)]
        pending: bool,
        /// Show the nodes that have left in the last week instead
        #[arg(long, conflicts_with = "pending")]
        gone: bool,
        /// Show the requests that the hub has refused instead, with their addresses and the reason
        #[arg(long, conflicts_with_all = ["cluster", "pending", "gone"])]
        refused: bool,
    },
    /// Show a node's details and history: what the hub has verified, and what the node reports about itself
    Show {
        /// The node's name, id or instance id, or a unique prefix of one
        node: String,
    },
    /// Print the recent log of a node's agent
    Logs {
        /// The node's name, id or instance id, or a unique prefix of one
        node: String,
    },
    /// Approve pending nodes. A Talos node then gets its machine config, which contains the cluster's secrets
    Approve(NodeList),
    /// Reject pending nodes, so that they get no config and no tunnel
    Reject(NodeList),
    /// Revoke approved nodes, which ends their tunnels and their open connections
    Revoke(NodeList),
    /// Delete the hub's records of nodes. Their machines can then join again, and wait for approval
    Forget(NodeList),
    /// Remove nodes from Kubernetes and etcd, one at a time. A cloud instance is terminated, and any other
    /// machine is wiped
    Remove(NodesOrPool),
    /// Remove nodes one at a time, and have their scaling group launch replacements
    Replace(NodesOrPool),
    /// Cancel the removal or replacement of nodes, if it has not started yet
    Keep(NodesOrPool),
}

#[derive(Args)]
pub struct NodeList {
    /// One or more nodes, each given by its name, id or instance id, or by a unique prefix of one
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<String>,
    /// A note to record in each node's history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Args)]
pub struct NodesOrPool {
    /// One or more nodes, each given by its name, id or instance id, or by a unique prefix of one
    #[arg(required_unless_present = "pool", value_name = "NODE")]
    nodes: Vec<String>,
    /// The name of the cluster that --pool belongs to
    #[arg(long, requires = "pool")]
    cluster: Option<String>,
    /// Select every node that is in this pool now, instead of naming nodes
    #[arg(long, requires = "cluster", conflicts_with = "nodes")]
    pool: Option<String>,
    /// A note to record in each node's history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Subcommand)]
pub enum Peers {
    /// Add a WireGuard client by its public key, and print a wg-quick config file for it
    Add {
        /// A name for the client, under which it is listed as a node
        name: String,
        #[command(flatten)]
        pool: InPool,
        /// The client's WireGuard public key, as `wg pubkey` prints it
        #[arg(long, value_name = "KEY", value_parser = wireguard_key)]
        public_key: [u8; 32],
    },
}

const NODES: &[Column<Node>] = &[
    ("NAME", |node| node.name.clone()),
    ("CLUSTER", |node| node.cluster.clone()),
    ("POOL", |node| node.pool.clone()),
    ("STATE", |node| {
        format!(
            "{}{}",
            node.state,
            if node.alert.is_some() { " (ALERT)" } else { "" }
        )
    }),
    ("CONNECTED", |node| yes_no(node.connected)),
    ("ADDRESS", |node| or_dash(&node.address)),
    ("TUNNEL", |node| or_dash(&node.tunnel_address)),
    ("AGE", |node| age(node.created_at)),
    ("SEEN", last_seen),
    ("TALOS", |node| or_dash(&node.talos)),
    ("KUBERNETES", |node| or_dash(&node.kubernetes)),
    ("AGENT", |node| {
        or_dash(
            &node
                .claims
                .as_ref()
                .and_then(|claims| claims.agent_version.as_ref()),
        )
    }),
    ("HOST NAME", |node| {
        or_dash(
            &node
                .claims
                .as_ref()
                .and_then(|claims| claims.hostname.as_ref()),
        )
    }),
    ("STAGE", |node| or_dash(&stage(node))),
];

const PENDING: &[Column<Node>] = &[
    NODES[0],
    NODES[1],
    NODES[2],
    ("ROLE", |node| node.role.clone()),
    NODES[5],
    ("FINGERPRINT", |node| or_dash(&node.fingerprint)),
    ("WAITS BECAUSE", |node| {
        node.alert.iter().fold(node.reason.clone(), |why, alert| {
            format!("{why}; ALERT: {alert}")
        })
    }),
];

const REFUSALS: &[Column<Refusal>] = &[
    ("LAST", |refusal| time(refusal.last_at)),
    ("ADDRESS", |refusal| refusal.address.clone()),
    ("TIMES", |refusal| refusal.count.to_string()),
    ("REASON", |refusal| refusal.reason.clone()),
];

/// A node's history. Each event is paired with the time of the node's first event.
const EVENTS: &[Column<(i64, Event)>] = &[
    ("TIME", |(_, event)| time(event.at)),
    ("AFTER", |(first, event)| {
        humantime::format_duration(Duration::from_secs((event.at - first).max(0) as u64))
            .to_string()
    }),
    ("EVENT", |(_, event)| match event.outcome.as_deref() {
        Some(outcome @ ("refused" | "failed")) => format!("{} ({outcome})", event.action),
        _ => event.action.clone(),
    }),
    ("DETAIL", |(_, event)| event.detail.clone()),
];

#[derive(Serialize)]
struct NodeDetails {
    #[serde(flatten)]
    node: Node,
    events: Vec<Event>,
}

impl Command {
    pub async fn run(self, global: &Global) -> Outcome {
        match self {
            Self::List { refused: true, .. } => {
                let refusals = global
                    .hub()
                    .await?
                    .list_refusals(ListRefusalsRequest {})
                    .await?
                    .into_inner()
                    .refusals;
                global.list(&refusals, REFUSALS, "The hub has turned nobody away.")
            }
            Self::List {
                cluster,
                pending,
                gone,
                ..
            } => {
                let nodes = global
                    .hub()
                    .await?
                    .list_nodes(ListNodesRequest {
                        cluster,
                        pending,
                        gone,
                    })
                    .await?
                    .into_inner()
                    .nodes;
                let if_empty = "No such node. If a machine should be here, `postern nodes list --refused` may say why it is not.";
                global.list(&nodes, if pending { PENDING } else { NODES }, if_empty)
            }
            Self::Show { node } => {
                let reply = global
                    .hub()
                    .await?
                    .get_node(GetNodeRequest { node })
                    .await?
                    .into_inner();
                let details = NodeDetails {
                    node: reply.node.unwrap_or_default(),
                    events: reply.events,
                };
                let timeline: Vec<_> = details
                    .events
                    .iter()
                    .map(|event| (details.events[0].at, event.clone()))
                    .collect();
                global.show(&details, || {
                    format!("{}\n{}", describe(&details.node), table(&timeline, EVENTS))
                })
            }
            Self::Logs { node } => {
                let log = global
                    .hub()
                    .await?
                    .get_node_log(GetNodeRequest { node })
                    .await?
                    .into_inner()
                    .lines;
                global.show(&log, || lines(&log))
            }
            Self::Approve(list) => list.decide(global, Decision::Approve).await,
            Self::Reject(list) => list.decide(global, Decision::Reject).await,
            Self::Revoke(list) => list.decide(global, Decision::Revoke).await,
            Self::Forget(list) => list.decide(global, Decision::Forget).await,
            Self::Remove(selection) => selection.decide(global, Decision::Remove).await,
            Self::Replace(selection) => selection.decide(global, Decision::Replace).await,
            Self::Keep(selection) => selection.decide(global, Decision::Keep).await,
        }
    }
}

impl NodeList {
    async fn decide(self, global: &Global, decision: Decision) -> Outcome {
        let named = self.nodes.join(", ");
        match decision {
            Decision::Revoke => {
                global.confirm(&format!("cut off {named}, open connections included"))?
            }
            Decision::Forget => {
                global.confirm(&format!("cut off {named} and delete the record"))?
            }
            _ => {}
        }
        let request = DecideNodesRequest {
            nodes: self.nodes,
            decision: decision.into(),
            reason: self.reason.unwrap_or_default(),
            ..DecideNodesRequest::default()
        };
        let nodes = global
            .hub()
            .await?
            .decide_nodes(request)
            .await?
            .into_inner()
            .nodes;

        let may_hold_secrets = |node: &Node| node.role != "host" && node.tunnel_address.is_some();
        if matches!(decision, Decision::Revoke | Decision::Forget)
            && nodes.iter().any(may_hold_secrets)
        {
            note(
                "warning: the cluster's tokens and keys in a node's config stay good; rotate any that leaked",
            );
        }
        let outcome = |node: &Node| {
            format!(
                "{} is {}",
                node.name,
                if decision == Decision::Forget {
                    "forgotten"
                } else {
                    &node.state
                }
            )
        };
        global.show(&nodes, || lines(nodes.iter().map(outcome)))
    }
}

impl NodesOrPool {
    async fn decide(self, global: &Global, decision: Decision) -> Outcome {
        let named = self.pool.as_ref().map_or(self.nodes.join(", "), |pool| {
            format!("every node of pool {pool}")
        });
        match decision {
            Decision::Remove => global.confirm(&format!(
                "drain {named}, and terminate the instance or wipe the machine"
            ))?,
            Decision::Replace => {
                global.confirm(&format!("drain {named}, and terminate the instance"))?
            }
            _ => {}
        }
        let [cluster, pool, reason] =
            [self.cluster, self.pool, self.reason].map(Option::unwrap_or_default);
        let request = DecideNodesRequest {
            nodes: self.nodes,
            decision: decision.into(),
            reason,
            cluster,
            pool,
        };
        let nodes = global
            .hub()
            .await?
            .decide_nodes(request)
            .await?
            .into_inner()
            .nodes;
        if let Some(node) = nodes.first().filter(|_| decision != Decision::Keep) {
            note(&format!(
                "`postern health {} --wait 1h` follows that.",
                node.cluster
            ));
        }
        let outcome = if decision == Decision::Keep {
            "stays"
        } else {
            "is in line to leave"
        };
        global.show(&nodes, || {
            lines(nodes.iter().map(|node| format!("{} {outcome}", node.name)))
        })
    }
}

impl Peers {
    pub async fn run(self, global: &Global) -> Outcome {
        let Self::Add {
            name,
            pool: InPool { cluster, pool },
            public_key,
        } = self;
        let request = AddPeerRequest {
            name,
            cluster,
            pool,
            public_key: public_key.into(),
        };
        let reply = global.hub().await?.add_peer(request).await?.into_inner();
        global.show(
            &json!({"node": reply.node, "wg_quick": reply.wg_quick}),
            || reply.wg_quick.clone(),
        )
    }
}

fn describe(node: &Node) -> String {
    let (instance, claims) = (
        node.instance.as_ref(),
        node.claims.clone().unwrap_or_default(),
    );
    let tunnel =
        |address: &String| format!("{address}, {}", if node.tunnel_up { "up" } else { "down" });
    fields([
        ("name", Some(node.name.clone())),
        ("id", Some(node.id.clone())),
        (
            "pool",
            Some(format!(
                "{} ({}) of cluster {}",
                node.pool, node.role, node.cluster
            )),
        ),
        ("state", Some(format!("{}: {}", node.state, node.reason))),
        ("stage", stage(node)),
        ("ALERT", node.alert.clone()),
        ("ROLLOUT STOPPED", node.stop.clone()),
        ("connected", Some(yes_no(node.connected))),
        ("last seen", Some(last_seen(node))),
        ("talos", node.talos.clone()),
        ("kubernetes", node.kubernetes.clone()),
        ("tunnel", node.tunnel_address.as_ref().map(tunnel)),
        ("fingerprint", node.fingerprint.clone()),
        ("enrolled from", node.address.clone()),
        (
            "AWS account",
            instance.map(|instance| instance.account.clone()),
        ),
        ("AWS group", instance.map(|instance| instance.group.clone())),
        ("AWS image", instance.map(|instance| instance.image.clone())),
        (
            "AWS address",
            instance.map(|instance| format!("{} in {}", instance.private_address, instance.zone)),
        ),
        (
            "AWS launch",
            instance.map(|instance| time(instance.launched_at)),
        ),
        ("claims host name", claims.hostname),
        ("claims version", claims.agent_version),
        ("claims status", claims.status),
    ])
}

fn stage(node: &Node) -> Option<String> {
    let stage = node.stage.as_ref()?;
    let cause = stage
        .cause
        .as_ref()
        .map(|cause| format!(": {cause}"))
        .unwrap_or_default();
    Some(format!("{} for {}{cause}", stage.name, age(stage.began_at)))
}

fn last_seen(node: &Node) -> String {
    match node.last_seen_at {
        _ if node.connected => "now".into(),
        0 => "-".into(),
        at => format!("{} ago", age(at)),
    }
}

fn wireguard_key(text: &str) -> Result<[u8; 32], &'static str> {
    let key = BASE64_STANDARD
        .decode(text.trim())
        .ok()
        .and_then(|bytes| bytes.try_into().ok());
    key.filter(|key| *key != [0; 32])
        .ok_or("a WireGuard key is 44 characters of base64, as `wg pubkey` prints it")
}
