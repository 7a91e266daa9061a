//! What to say to each instance that waits at a lifecycle hook.

use std::collections::HashMap;

use postern_aws::{Stage, Verdict};
use postern_cluster::Role;

use super::world::{Node, World};
use crate::store::{Cause, Departure, Formation, State};

/// After this many launches in a row have come to nothing, the next would too.
const ABANDONS_IN_A_ROW: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub instance: String,
    pub group: String,
    pub stage: Stage,
    pub verdict: Verdict,
    pub why: String,
    /// Set if this is a failed launch of that pool's. It is stored before the call.
    pub counts_against: Option<String>,
    /// What the history of its node is kept under.
    pub node_id: Option<String>,
}

pub fn plan(world: &World) -> Vec<Reply> {
    let nodes: HashMap<&str, &Node> =
        world.nodes.iter().filter_map(|node| Some((node.record.instance_id()?, node))).collect();
    let gone: HashMap<&str, _> = world.gone.iter().rev().filter_map(|gone| Some((gone.instance_id()?, gone))).collect();
    let mut replies = Vec::new();
    for group in world.cloud.groups.iter().flatten() {
        let pool =
            world.cluster.spec.pools.iter().find(|pool| pool.asg.as_ref() == Some(&group.name)).map(|pool| &pool.name);
        let mut abandoned = pool.and_then(|pool| world.progress.abandoned.get(pool)).cloned().unwrap_or_default();
        for (id, stage) in &group.instances {
            let node = nodes.get(id.as_str()).copied();
            let gone = gone.get(id.as_str()).copied();
            let has_ended = node.map_or(gone.is_some(), |node| world.is_terminated(node));
            let (mut verdict, mut why) = match stage {
                // Its group would wait for it until the hook ends.
                Stage::AtLaunchHook if has_ended => (Verdict::Abandon, "it is gone".into()),
                Stage::AtLaunchHook if pool.is_some() => at_launch(world, id, node),
                Stage::AtTerminateHook => at_termination(world, node),
                _ => continue,
            };
            // What a person decided is no failure of the pool's.
            let has_failed = verdict == Verdict::Abandon
                && !has_ended
                && node.is_none_or(|node| node.record.state != State::Rejected && node.record.state != State::Revoked);
            if has_failed && !abandoned.contains(id) && abandoned.len() >= ABANDONS_IN_A_ROW {
                verdict = Verdict::Hold;
                why += &format!(
                    ", like the {ABANDONS_IN_A_ROW} before it, so it is kept; mend that, and have its group terminate it"
                );
            }
            let counts_against = pool.filter(|_| has_failed && verdict == Verdict::Abandon).cloned();
            abandoned.extend(counts_against.iter().map(|_| id.clone()));
            let node_id = node.map(|node| &node.record).or(gone).map(|record| record.id.clone());
            replies.push(Reply {
                instance: id.clone(),
                group: group.name.clone(),
                stage: *stage,
                verdict,
                why,
                counts_against,
                node_id,
            });
        }
    }
    replies
}

/// Never by Ready, which takes a CNI, nor through the load balancer, which an instance joins only after this.
fn at_launch(world: &World, id: &str, node: Option<&Node>) -> (Verdict, String) {
    let timeout = world.cluster.spec.rollout.timeout;
    let Some(Node { record, is_connected, has_way_out, .. }) = node else {
        return match world.cloud.stages.get(id).is_some_and(|(_, since)| world.now - since > timeout) {
            true => (
                Verdict::Abandon,
                format!("it has not enrolled in {timeout} s (`postern nodes list --refused` may say why)"),
            ),
            false => (Verdict::Hold, "it has not enrolled yet".into()),
        };
    };
    let (verdict, why) = match record.state {
        State::Rejected | State::Revoked => return (Verdict::Abandon, format!("it is {}", record.state)),
        State::Pending | State::Approved if record.alert.is_some() && !is_connected => {
            (Verdict::Abandon, "it has lost its key")
        }
        State::Pending => (Verdict::Hold, "it waits for approval"),
        _ if record.progress.was_healthy || (record.role == Role::Host && *has_way_out) => {
            (Verdict::Continue, "it is healthy")
        }
        // Whatever is in its way, such as a refused config or a denied registry, would be in the next one's too.
        _ => (Verdict::Hold, "it is not healthy yet"),
    };
    (verdict, why.into())
}

fn at_termination(world: &World, node: Option<&Node>) -> (Verdict, String) {
    let Some(node) = node else { return (Verdict::Continue, "it has left".into()) };
    // It may have the last copy of etcd.
    let has_etcd = node.is_control_plane() && node.record.progress.setup.is_some();
    let has_not_formed = |departure: &Departure| match world.progress.formation {
        Formation::Unformed => true,
        Formation::Chosen(_) => world.now > departure.deadline,
        Formation::Formed | Formation::Imported => false,
    };
    match &node.record.progress.departure {
        Some(departure) if departure.cause == Cause::Dead => (Verdict::Continue, "it is terminated".into()),
        Some(departure) if has_etcd && has_not_formed(departure) => {
            (Verdict::Continue, "the cluster has not formed".into())
        }
        Some(departure) if !has_etcd && world.now > departure.deadline + 30 => {
            (Verdict::Continue, "its time is up".into())
        }
        _ => (Verdict::Hold, "it is leaving".into()),
    }
}
