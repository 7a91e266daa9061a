//! Groups that do not replace a lost instance by themselves.
//!
//! A scale set wants one instance fewer for each that is deleted or evicted. So before a node that is to be replaced
//! goes, the hub stores how large its group was. It raises the group to that size once the instance is gone.

use std::collections::HashSet;

use postern_cloud::{Group, GroupName, InstanceId};
use postern_model::Refill;

use crate::departure::SECONDS_A_VACANCY_LASTS;
use crate::step::{Action, Step};
use crate::world::{Node, World};

/// The step that stores what a leaving node's group is owed, if that is due.
pub fn note(world: &World, node: &Node) -> Option<Step> {
    let wants_refill = |node: &Node| {
        node.record
            .progress
            .departure
            .as_ref()
            .is_some_and(|it| it.wants_refill)
    };
    let instance = node
        .record
        .instance
        .as_ref()
        .filter(|_| wants_refill(node))?;
    let group = world
        .cloud
        .group(&instance.group)
        .filter(|group| group.shrinks_on_loss)?;
    // The group's own size may be stale, or already lowered. So its instances are counted.
    let is_live = |other: &Node| {
        other.stays()
            && !world.is_terminated(other)
            && world
                .cloud
                .stage(&other.record)
                .is_none_or(|it| !it.is_terminating())
    };
    let counted = world
        .nodes
        .iter()
        .filter(|other| wants_refill(other) || is_live(other));
    let known = counted
        .flat_map(|other| &other.record.instance)
        .filter(|it| it.group == group.name)
        .map(|it| &it.id);
    // An instance whose node has left is on its way out, whatever an old listing says.
    let left: HashSet<&InstanceId> = world
        .gone
        .iter()
        .filter_map(|gone| gone.instance_id())
        .collect();
    let size = known
        .chain(group.staying().filter(|id| !left.contains(id)))
        .collect::<HashSet<_>>()
        .len();
    let size = if group.is_oversized {
        size.min(group.desired)
    } else {
        size
    };
    Some(node.step(Action::NoteRefill {
        size,
        at: world.now,
    }))
}

/// The groups to refill now, each with the size that it is to have.
pub fn due_refills(world: &World) -> Vec<(&GroupName, usize)> {
    let size_for = |group: &Group| {
        let owed = world
            .progress
            .refills
            .get(&group.name)
            .filter(|refill| have_gone(world, group, refill));
        let owed = owed
            .and(world.owed_to(group))
            .filter(|size| group.staying().count() < *size);
        owed.max(group.is_stalled.then_some(group.desired))
    };
    world
        .cloud
        .groups
        .iter()
        .flatten()
        .filter_map(|group| Some((&group.name, size_for(group)?)))
        .collect()
}

/// The groups that are owed nothing any more.
pub fn finished_refills(world: &World) -> Vec<&GroupName> {
    let is_finished = |name: &GroupName, refill: &Refill| {
        let is_full = |group: &Group| {
            have_gone(world, group, refill) && Some(group.staying().count()) >= world.owed_to(group)
        };
        world.cloud.group(name).is_some_and(is_full)
            || world.now - refill.since > SECONDS_A_VACANCY_LASTS
    };
    world
        .progress
        .refills
        .iter()
        .filter(|(name, refill)| is_finished(name, refill))
        .map(|(name, _)| name)
        .collect()
}

/// A listing alone may miss an instance, and a node may have left while its instance is still there.
fn have_gone(world: &World, group: &Group, refill: &Refill) -> bool {
    let listed = group.instances.iter().map(|(id, _)| id);
    let known = world
        .nodes
        .iter()
        .filter_map(|node| node.record.instance_id());
    listed.chain(known).all(|id| !refill.after.contains(id))
}
