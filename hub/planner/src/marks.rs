//! Puts on a worker's Node the labels and taints that Kubernetes does not let the worker put there itself.

use postern_model::NodeState;
use postern_talos::marks::NodeMarks;

use crate::step::{Action, Step};
use crate::world::{Node, World};

pub fn plan(world: &World) -> impl Iterator<Item = Step> {
    world.nodes.iter().filter_map(|node| {
        let found = node.in_kubernetes.as_ref()?;
        // A Node that has registered again, as after a restore, has lost them.
        let is_anew = node
            .record
            .progress
            .marked
            .as_ref()
            .is_some_and(|(uid, _)| *uid != found.uid);
        if !(is_anew || are_due(world, node)) || !has_current_config(world, node) {
            return None;
        }
        Some(node.step(Action::Mark {
            via: world.kubernetes.clone()?,
            name: found.name.clone(),
            uid: found.uid.clone(),
            marks: wanted(world, node)?.clone(),
        }))
    })
}

/// Whether the file has other marks for the node than the hub last gave it.
pub fn are_due(world: &World, node: &Node) -> bool {
    wanted(world, node).is_some_and(|wanted| match &node.record.progress.marked {
        Some((_, given)) => given != wanted,
        None => !wanted.is_empty(),
    })
}

/// Under an older config that names a mark, Talos would take it for its own, and later try in vain to remove it.
fn has_current_config(world: &World, node: &Node) -> bool {
    let (record, progress) = (&node.record, &node.record.progress);
    let current = world.cluster.inputs_of(&record.pool, &record.name);
    progress
        .config
        .as_ref()
        .is_some_and(|config| config.inputs == current)
        && progress
            .change
            .as_ref()
            .is_none_or(|change| change.reboots.is_some())
}

fn wanted<'a>(world: &'a World, node: &Node) -> Option<&'a NodeMarks> {
    let record = &node.record;
    let is_in_the_cluster = record.state == NodeState::Configured && node.stays();
    world
        .cluster
        .marks_of(&record.pool, &record.name)
        .filter(|_| is_in_the_cluster)
}
