//! What to say to each instance that waits at a lifecycle hook.

use std::collections::HashMap;

use postern_cloud::{GroupName, HookVerdict, InstanceId, Stage};
use postern_cluster::Role;
use postern_model::{
    Departure, DepartureCause, Formation, NodeId, NodeRecord, NodeState, pool_of_group,
};

use crate::world::{Node, World};

/// After this many launches in a row have come to nothing, the next would too.
const ABANDONS_IN_A_ROW: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct HookReply {
    pub instance: InstanceId,
    pub group: GroupName,
    pub stage: Stage,
    pub verdict: HookVerdict,
    pub why: String,
    /// The pool that this counts against as a failed launch, if it is one. That is stored before the call.
    pub counts_against: Option<String>,
    /// The instance's node, if it has enrolled.
    pub node_id: Option<NodeId>,
}

pub fn hook_replies(world: &World) -> Vec<HookReply> {
    let nodes: HashMap<&InstanceId, &Node> = world
        .nodes
        .iter()
        .filter_map(|node| Some((node.record.instance_id()?, node)))
        .collect();
    let gone: HashMap<&InstanceId, &NodeRecord> = world
        .gone
        .iter()
        .rev()
        .filter_map(|gone| Some((gone.instance_id()?, &**gone)))
        .collect();
    let mut replies = Vec::new();
    for group in world.cloud.groups.iter().flatten() {
        let pool = pool_of_group(&world.cluster.spec, &group.name).map(|pool| &pool.name);
        let mut abandoned = pool
            .and_then(|pool| world.progress.abandoned.get(pool))
            .cloned()
            .unwrap_or_default();
        for (id, stage) in group
            .instances
            .iter()
            .filter(|(_, stage)| stage.is_at_a_hook())
        {
            let node = nodes.get(id).copied();
            let gone = gone.get(id).copied();
            let has_ended = node.map_or(gone.is_some(), |node| world.is_terminated(node));
            let (mut verdict, mut why) = match stage {
                // The group would wait for the instance until the hook ends.
                Stage::AtLaunchHook if has_ended => (HookVerdict::Abandon, "it is gone".into()),
                Stage::AtLaunchHook if pool.is_some() => at_launch(world, id, node),
                Stage::AtTerminateHook => at_termination(world, node),
                _ => continue,
            };
            // What a person decided is no failure of the pool's.
            let was_refused = node.is_some_and(|node| node.record.state.is_final());
            let has_failed = verdict == HookVerdict::Abandon && !has_ended && !was_refused;
            if has_failed && !abandoned.contains(id) && abandoned.len() >= ABANDONS_IN_A_ROW {
                verdict = HookVerdict::Hold;
                why += &format!(
                    ", like the {ABANDONS_IN_A_ROW} before it, so it is kept; mend that, and have its group terminate it"
                );
            }
            let counts_against = pool
                .filter(|_| has_failed && verdict == HookVerdict::Abandon)
                .cloned();
            if counts_against.is_some() {
                abandoned.insert(id.clone());
            }
            replies.push(HookReply {
                instance: id.clone(),
                group: group.name.clone(),
                stage: *stage,
                verdict,
                why,
                counts_against,
                node_id: node
                    .map(|node| &*node.record)
                    .or(gone)
                    .map(|record| record.id.clone()),
            });
        }
    }
    replies
}

/// A launch does not wait for the Node to be Ready, which takes a CNI. Nor does it wait for the load balancer, which an
/// instance joins only after this hook.
fn at_launch(world: &World, id: &InstanceId, node: Option<&Node>) -> (HookVerdict, String) {
    let timeout = world.cluster.spec.rollout.timeout;
    let Some(Node {
        record,
        is_connected,
        has_way_out,
        ..
    }) = node
    else {
        return match world
            .cloud
            .stages
            .get(id)
            .is_some_and(|(_, since)| world.now - *since > timeout)
        {
            true => (
                HookVerdict::Abandon,
                format!(
                    "it has not enrolled in {timeout} s (`postern nodes list --refused` may say why)"
                ),
            ),
            false => (HookVerdict::Hold, "it has not enrolled yet".into()),
        };
    };
    let (verdict, why) = match record.state {
        NodeState::Rejected | NodeState::Revoked => {
            return (HookVerdict::Abandon, format!("it is {}", record.state));
        }
        NodeState::Pending | NodeState::Approved if record.alert.is_some() && !is_connected => {
            (HookVerdict::Abandon, "it has lost its key")
        }
        NodeState::Pending => (HookVerdict::Hold, "it waits for approval"),
        _ if record.progress.was_healthy || (record.role == Role::Host && *has_way_out) => {
            (HookVerdict::Continue, "it is healthy")
        }
        // Whatever is in the node's way, such as a refused config or a denied registry, would be in the next one's too.
        _ => (HookVerdict::Hold, "it is not healthy yet"),
    };
    (verdict, why.into())
}

fn at_termination(world: &World, node: Option<&Node>) -> (HookVerdict, String) {
    let Some(node) = node else {
        return (HookVerdict::Continue, "it has left".into());
    };
    // The node may have the last copy of etcd.
    let has_etcd = node.is_control_plane() && node.record.progress.config.is_some();
    let has_not_formed = |departure: &Departure| match world.progress.formation {
        Formation::Unformed => true,
        Formation::Chosen(_) => world.now > departure.deadline,
        Formation::Formed | Formation::Imported => false,
    };
    match &node.record.progress.departure {
        Some(departure) if departure.cause == DepartureCause::Dead => {
            (HookVerdict::Continue, "it is terminated".into())
        }
        Some(departure) if has_etcd && has_not_formed(departure) => {
            (HookVerdict::Continue, "the cluster has not formed".into())
        }
        Some(departure) if !has_etcd && world.now > departure.deadline + 30 => {
            (HookVerdict::Continue, "its time is up".into())
        }
        _ => (HookVerdict::Hold, "it is leaving".into()),
    }
}
