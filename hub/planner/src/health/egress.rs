//! The check of a cluster's way out: its nodes' tunnels, the gateways, and their resolvers.

use postern_cluster::Role;
use postern_model::{Diagnostic, NodeId};
use postern_policy::Mode;

use super::{Check, CheckKind, about};
use crate::world::{Node, World};

/// A gateway that nodes are told of.
pub struct GatewayReport {
    pub name: String,
    pub is_draining: bool,
    /// What it has to be mended. Its own tests cover its forwarding, its uplink and its resolver.
    pub problem: Option<String>,
    pub is_ready: bool,
    /// The nodes that it keeps out, although a restored hub admits them.
    pub withheld_nodes: Vec<NodeId>,
}

/// `None` for a cluster that bypasses the gateways.
pub fn check_egress(world: &World, gateways: &[GatewayReport]) -> Option<Check> {
    let spec = &world.cluster.spec;
    if spec.egress.mode == Mode::Bypass {
        return None;
    }
    let ready = gateways.iter().filter(|gateway| gateway.is_ready).count();
    let mut problems = after_a_restore(world, gateways);
    let mut warnings = Vec::new();
    if gateways.is_empty() {
        problems
            .push("there is no gateway; `postern tokens create --gateway` starts one off".into());
    }
    for gateway in gateways {
        let Some(problem) = gateway
            .problem
            .as_deref()
            .or((!gateway.is_ready).then_some("it is starting"))
        else {
            continue;
        };
        let line = format!("gateway {}: {problem}", gateway.name);
        // A gateway is drained so that it can be stopped.
        if gateway.is_ready || (gateway.is_draining && ready > 0) {
            warnings.push(line);
        } else {
            problems.push(line.into());
        }
    }

    // A node whose agent is away is for the check of the nodes to report.
    let needs_a_tunnel =
        |node: &&Node| node.stays() && (node.is_connected || node.record.role == Role::Host);
    let nodes: Vec<&Node> = world.nodes.iter().filter(needs_a_tunnel).collect();
    let without: Vec<&&Node> = nodes.iter().filter(|node| !node.has_way_out).collect();
    if ready > 0 {
        let why = "it has no tunnel; its UDP may not reach the gateway";
        problems.extend(
            without
                .iter()
                .filter(|node| node.is_connected)
                .map(|node| about(&node.record.name, why)),
        );
    }
    let tunnels = nodes.len() - without.len();
    let summary = format!(
        "{ready} of {} gateways ready, {tunnels} of {} tunnels up",
        gateways.len(),
        nodes.len()
    );
    Some(Check {
        warnings,
        ..Check::new(CheckKind::Egress, summary, problems)
    })
}

fn after_a_restore(world: &World, gateways: &[GatewayReport]) -> Vec<Diagnostic> {
    let Some(backed_up_at) = world.progress.restored_from else {
        return Vec::new();
    };
    let notice = format!(
        "the hub was restored to {backed_up_at}, and gateways keep any newer policy until the next `postern apply`"
    );
    let is_withheld = |node: &&Node| {
        gateways
            .iter()
            .any(|it| it.withheld_nodes.binary_search(&node.record.id).is_ok())
    };
    let why =
        "a gateway keeps it out, since it was cut off after that; `postern nodes revoke` it again";
    let withheld = world
        .nodes
        .iter()
        .filter(|node| node.stays())
        .filter(is_withheld);
    [notice.into()]
        .into_iter()
        .chain(withheld.map(|node| about(&node.record.name, why)))
        .collect()
}
