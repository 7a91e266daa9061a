//! All that is to be done next. Nothing here, or in what it calls, does I/O or reads a clock.

use std::collections::HashSet;

use postern_cluster::Role;

use super::step::{Action, Step};
use super::world::{Node, World};
use super::{bootstrap, departure, members, rollout};
use crate::store::{ClusterProgress, State};

const RETRIES: usize = 5;
const SECONDS_BETWEEN_RETRIES: i64 = 10 * 60;

/// At most one for each node.
pub fn next_steps(world: &World) -> Vec<Step> {
    let mut steps: Vec<Step> = bootstrap::plan(world).and_then(Result::ok).into_iter().collect();
    steps.extend(departure::plan(world).steps);
    steps.extend(members::remove_stray(world));
    steps.extend(members::admit(world).and_then(Result::ok));
    steps.extend(rollout::plan(world).steps);
    steps.extend(world.nodes.iter().filter_map(|node| tend_new(world, node)));
    steps.extend(furnish(world));

    let mut taken: HashSet<String> = world.nodes.iter().filter(|n| n.is_busy).map(|n| n.record.id.clone()).collect();
    steps.retain(|step| taken.insert(step.node.id.clone()));
    // Each of these was planned with the other control planes as they are now.
    let may_take_down = |step: &Step| {
        use Action::*;
        step.node.role == Role::ControlPlane
            && matches!(step.action, Reboot { .. } | Begin(_) | Repeat | LeaveEtcd | RemoveMember { .. } | Admit)
    };
    let mut is_first = true;
    steps.retain(|step| !may_take_down(step) || std::mem::take(&mut is_first));
    steps
}

/// Whether there can be any step. If not, no node need be asked anything.
pub fn has_work(world: &World) -> bool {
    let (progress, goal) = (&world.progress, world.goal());
    let is_settled = progress.formation.is_done()
        && progress.access_is_granted
        && progress.manifests_are_current
        && !progress.must_sweep;
    let has_work = |node @ Node { record, .. }: &Node| {
        let is_due = goal.as_ref().is_some_and(|goal| goal.next_change(record).is_some());
        let is_unsettled = is_due || record.progress.change.is_some() || !record.progress.was_healthy;
        match record.state {
            State::Configured => is_unsettled || (node.is_control_plane() && !node.is_connected),
            state => state == State::Approved && node.is_control_plane(),
        }
    };
    let departures = departure::plan(world);
    (!is_settled && world.control_planes().next().is_some())
        || world.nodes.iter().any(has_work)
        || departures.unfinished + departures.steps.len() > 0
}

/// Looks after a node that has never been healthy. Once it has been, it may hold work, and is not rebooted unasked.
fn tend_new(world: &World, node: &Node) -> Option<Step> {
    let (seen, progress) = (node.seen.as_ref().ok()?, &node.record.progress);
    if progress.was_healthy || progress.departure.is_some() {
        return None;
    }
    let Some(trouble) = &seen.trouble else { return Some(node.step(Action::NoteHealthy)) };
    let has_etcd_to_join =
        !world.progress.formation.is_done() || world.etcd.is_ok() || world.control_planes().count() == 1;
    let cause_is_gone = node.has_way_out
        && !node.denied.iter().any(|host| trouble.event.contains(host))
        && (trouble.service != "etcd" || has_etcd_to_join);
    let is_time = progress.retried_at.len() < RETRIES
        && progress.retried_at.last().is_none_or(|last| world.now - last >= SECONDS_BETWEEN_RETRIES);
    let is_still = |other: &Node| other.stays() && other.record.progress.change.is_none() && !world.is_rebooting(other);
    let no_change_is_near = progress.change.is_none() && (!seen.etcd_runs || world.control_planes().all(is_still));
    (trouble.has_given_up() && cause_is_gone && is_time && no_change_is_near && world.why_etcd_needs(node).is_none())
        .then(|| node.step(Action::Reboot { at: world.now }))
}

/// What the hub puts into Kubernetes. Manifests are read from a control plane, so all must have the new config first.
fn furnish(world: &World) -> Option<Step> {
    let (goal, mut control_planes) = (world.goal()?, world.control_planes());
    let is_done = |node: &Node| node.record.progress.change.is_none() && goal.next_change(&node.record).is_none();
    let action = match &world.progress {
        _ if control_planes.clone().any(|node| node.is_busy) => return None,
        progress if !progress.access_is_granted => Action::GrantAccess,
        progress if progress.must_sweep => Action::Sweep,
        progress if progress.manifests_are_current || progress.stop.is_some() => return None,
        _ if !control_planes.clone().all(is_done) => return None,
        // A kind or a webhook that an object needs may only be on its way.
        ClusterProgress { refused_since: Some(since), trouble: Some(why), .. }
            if world.now - since > world.cluster.spec.rollout.timeout =>
        {
            Action::GiveUpManifests { why: why.clone() }
        }
        _ => Action::ApplyManifests { at: world.now },
    };
    Some(control_planes.find(|node| node.condition().serves_api && node.stays())?.step(action))
}
