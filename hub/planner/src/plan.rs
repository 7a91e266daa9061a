//! All that is to be done next for a cluster.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use postern_cluster::Role;
use postern_model::{ClusterProgress, NodeId, NodeRecord, NodeState};

use crate::step::{Action, Step};
use crate::world::{Node, World};
use crate::{bootstrap, departure, etcd, first_start, marks, rollout};

const WITNESSES_IN_A_POOL: usize = 10;

/// At most one step for each node.
pub fn next_steps(world: &World) -> Vec<Step> {
    let mut steps: Vec<Step> = bootstrap::plan(world)
        .and_then(Result::ok)
        .into_iter()
        .collect();
    steps.extend(departure::plan(world).steps);
    steps.extend(etcd::remove_stray(world));
    steps.extend(etcd::admit(world).and_then(Result::ok));
    steps.extend(rollout::plan(world).steps);
    steps.extend(marks::plan(world));
    steps.extend(first_start::plan(world));
    steps.extend(plan_addons(world));

    let mut taken: HashSet<NodeId> = world
        .nodes
        .iter()
        .filter(|n| n.is_busy)
        .map(|n| n.record.id.clone())
        .collect();
    steps.retain(|step| taken.insert(step.node.id.clone()));
    // Each step that may take a control plane down was planned with the others as they are now, so only one is taken.
    let may_take_down = |step: &Step| {
        use Action::*;
        step.node.role == Role::ControlPlane
            && matches!(
                step.action,
                Reboot { .. }
                    | Begin(_)
                    | Repeat
                    | Proceed { .. }
                    | LeaveEtcd
                    | RemoveMember { .. }
                    | Admit
            )
    };
    let mut is_first = true;
    steps.retain(|step| !may_take_down(step) || std::mem::take(&mut is_first));
    steps
}

/// Whether there can be any step. If not, no node need be asked anything.
pub fn has_work(world: &World) -> bool {
    let progress = &world.progress;
    let goal = world.goal();
    let is_settled = progress.formation.is_done()
        && progress.access_is_granted
        && progress.manifests_are_current
        && !progress.must_sweep;
    let has_work = |node @ Node { record, .. }: &Node| {
        let is_due = goal
            .as_ref()
            .is_some_and(|goal| goal.next_change(record).is_some());
        let is_unsettled = is_due
            || record.progress.is_changing()
            || !record.progress.was_healthy
            || marks::are_due(world, node);
        match record.state {
            NodeState::Configured => {
                is_unsettled || (node.is_control_plane() && !node.is_connected)
            }
            state => state == NodeState::Approved && node.is_control_plane(),
        }
    };
    if (!is_settled && world.control_planes().next().is_some()) || world.nodes.iter().any(has_work)
    {
        return true;
    }
    let departures = departure::plan(world);
    departures.unfinished + departures.steps.len() > 0
}

/// Whether the next steps rest on how the settled workers are: in a rollout, and while a node is in line to leave.
pub fn needs_every_node(world: &World) -> bool {
    let goal = world.goal();
    departure::has_surplus(world)
        || world.nodes.iter().any(|node @ Node { record, .. }| {
            let is_due = || {
                goal.as_ref()
                    .is_some_and(|goal| goal.next_change(record).is_some())
            };
            record.progress.removal.is_some()
                || (node.stays() && (record.progress.is_changing() || is_due()))
        })
}

/// Whether a step rests on which Nodes Kubernetes has, although on no worker's health.
pub fn needs_kubernetes(world: &World) -> bool {
    world.nodes.iter().any(|node| {
        let progress = &node.record.progress;
        (!progress.was_healthy && node.condition().healthy)
            || progress.marked.is_some()
            || marks::are_due(world, node)
    })
}

/// The workers whose health says most about whether the next step is safe, so that they must be asked afresh.
///
/// In each pool those are the newest that have the file's config: a rollout's proof, and the latest replacements.
pub fn witnesses(world: &World) -> HashSet<NodeId> {
    let Some(goal) = world.goal() else {
        return HashSet::new();
    };
    let mut by_pool: HashMap<&str, Vec<&NodeRecord>> = HashMap::new();
    for Node { record, .. } in world
        .nodes
        .iter()
        .filter(|node| node.is_connected && node.stays())
    {
        if record.state == NodeState::Configured && goal.next_change(record).is_none() {
            by_pool.entry(&record.pool).or_default().push(record);
        }
    }
    let newest = |mut nodes: Vec<&NodeRecord>| {
        nodes.sort_unstable_by_key(|node| Reverse(node.created_at));
        nodes
            .into_iter()
            .take(WITNESSES_IN_A_POOL)
            .map(|node| node.id.clone())
            .collect::<Vec<_>>()
    };
    by_pool.into_values().flat_map(newest).collect()
}

/// The next thing to put into Kubernetes. Manifests are read from a control plane, so all must have the new config first.
fn plan_addons(world: &World) -> Option<Step> {
    let goal = world.goal()?;
    let control_planes = world.control_planes();
    let is_done = |node: &Node| {
        node.record.progress.change.is_none() && goal.next_change(&node.record).is_none()
    };
    let action = match &world.progress {
        _ if control_planes.clone().any(|node| node.is_busy) => return None,
        progress if !progress.access_is_granted => Action::GrantAccess,
        progress if progress.must_sweep => Action::Sweep,
        progress if progress.manifests_are_current || progress.stop.is_some() => return None,
        _ if !control_planes.clone().all(is_done) => return None,
        // A kind or a webhook that an object needs may only be on its way.
        ClusterProgress {
            refused_since: Some(since),
            trouble: Some(why),
            ..
        } if world.now - *since > world.cluster.spec.rollout.timeout => {
            Action::GiveUpManifests { why: why.clone() }
        }
        _ => Action::ApplyManifests { at: world.now },
    };
    // Talos's own add-ons follow its version, and move only once the last older control plane has.
    let serving = control_planes.filter(|node| node.condition().serves_api && node.stays());
    Some(serving.min_by_key(|node| node.talos())?.step(action))
}
