//! Draining a node before a change reboots it, and letting pods back on it afterwards.
//!
//! Unlike a node that leaves, a node that is only to change can wait. So no disruption budget is ever overruled: a
//! drain that does not end in time stops the rollout.

use postern_model::{Drain, NodeChange};

use crate::step::{Action, Step};
use crate::world::{Node, World};

const NOT_EVICTED: &str = "its pods have not been evicted";

/// Whether `node` may run pods that the hub cannot see just now. A change that began now would skip its drain.
pub fn cannot_be_planned(world: &World, node: &Node) -> bool {
    let is_unseen = world.kubernetes.is_none()
        && world.cluster.spec.rollout.drain > 0
        && node.condition().healthy;
    if node.is_control_plane() {
        // With every API server down, the change may be their cure.
        is_unseen && world.control_planes().any(|it| it.condition().serves_api)
    } else {
        let has_ever_answered =
            world.progress.manifests.is_some() && world.control_planes().next().is_some();
        is_unseen && has_ever_answered
    }
}

/// The next action for a change that waits for its drain, or what it waits for. `None` for any other change.
///
/// `can_be_spared` says whether the cluster can do without the node just now.
pub fn follow(
    world: &World,
    node: &Node,
    change: &NodeChange,
    can_be_spared: Result<(), String>,
) -> Option<Result<Action, String>> {
    let settings = world.cluster.spec.rollout;
    let waited = world.now - change.began_at.max(world.watched_since);
    let give_up = |why: String| {
        Ok(Action::Stop {
            why,
            is_undone: true,
        })
    };
    Some(match change.drain.as_ref()? {
        Drain::Over => return None,
        _ if world.progress.stop.is_some() => give_up("the rollout has stopped".into()),
        Drain::Due { obstacle } if settings.drain > 0 => {
            if waited > settings.drain {
                let obstacle = obstacle.as_deref().unwrap_or(NOT_EVICTED);
                give_up(format!(
                    "it was not drained for its reboot in {} s: {obstacle}",
                    settings.drain
                ))
            } else if node.is_busy {
                Err(describe(obstacle.as_deref()))
            } else {
                evict(world, node)
            }
        }
        Drain::Due { .. } | Drain::Done => {
            match node.seen.as_ref().map_err(String::from).and(can_be_spared) {
                Ok(()) => Ok(Action::Proceed { at: world.now }),
                Err(why) if waited > settings.drain + settings.timeout => give_up(why),
                Err(why) => Err(why),
            }
        }
    })
}

/// A drain that is under way.
pub fn describe(obstacle: Option<&str>) -> String {
    format!(
        "it is drained for its reboot: {}",
        obstacle.unwrap_or(NOT_EVICTED)
    )
}

/// For a node that the hub has cordoned for a change that is over.
pub fn uncordon(world: &World, node: &Node) -> Result<Step, String> {
    let via = world
        .kubernetes
        .clone()
        .ok_or("it is cordoned, and the Kubernetes API does not answer")?;
    let name = node
        .in_kubernetes
        .as_ref()
        .map_or(&node.record.name, |found| &found.name)
        .clone();
    Ok(node.step(Action::Uncordon { via, name }))
}

fn evict(world: &World, node: &Node) -> Result<Action, String> {
    let via = world
        .kubernetes
        .clone()
        .ok_or("the Kubernetes API does not answer")?;
    let found = node.in_kubernetes.as_ref().ok_or("it has no Node object")?;
    Ok(Action::DrainForChange {
        via,
        name: found.name.clone(),
        cordons: !found.is_cordoned,
    })
}
