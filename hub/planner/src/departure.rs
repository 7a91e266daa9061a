//! How a node leaves: its pods, its etcd member, its machine, its Node, and last its peer and its credential.
//!
//! Only four things start that: the cloud says that its instance is going or gone, its group is too large and leaves the
//! choice to the hub, its agent relays the cloud's notice, or an admin asks.
//! The hub never removes a node only because its agent is offline.

use std::cmp::Reverse;
use std::collections::HashMap;

use postern_cloud::{GroupName, Stage};
use postern_cluster::{Approval, Role};
use postern_model::{Departure, DepartureCause, Formation, NodeState, cloud_scope};

use crate::rollout::Plan;
use crate::step::{Action, Step};
use crate::world::{Node, World};
use crate::{etcd, refill};

/// Long enough for a zone that has no capacity.
pub const SECONDS_A_VACANCY_LASTS: i64 = 24 * 60 * 60;
/// For this long after the hub starts, a node may look unwell only because its agent has not found the hub yet.
const SECONDS_TO_RECONNECT: i64 = 30;

pub fn plan(world: &World) -> Plan {
    let mut plan = Plan::default();
    let census = Census::of(world);
    for node in &world.nodes {
        let departure = node.record.progress.departure.as_ref();
        let graver_cause = cause_in_the_cloud(world, node)
            .filter(|cause| departure.is_none_or(|it| it.cause < *cause));
        let outcome = match (graver_cause, departure) {
            (Some(cause), _) => Ok(depart(
                world,
                &census,
                node,
                cause,
                &in_the_clouds_words(world, cause),
            )),
            (None, Some(_)) if let Some(step) = refill::note(world, node) => Ok(step),
            (None, Some(departure)) => follow(world, &census, node, departure)
                .map_err(|why| format!("it is leaving, and {why}")),
            (None, None) => continue,
        };
        plan.add_step(node, outcome);
        plan.unfinished += 1;
    }

    let mut in_line: Vec<_> = world
        .nodes
        .iter()
        .filter_map(|node| Some((node, node.record.progress.removal.as_ref()?)))
        .collect();
    let scale_in = (
        DepartureCause::Remove,
        "its group wants fewer instances".to_owned(),
    );
    if in_line.is_empty() {
        in_line.extend(surplus(world, &census).map(|node| (node, &scale_in)));
    }
    // A node that is not well goes first: the others cannot be spared until it has.
    let next = in_line
        .iter()
        .min_by_key(|(node, _)| (is_well(node), node.is_control_plane()));
    if let Some((node, (cause, why))) = next.filter(|_| plan.unfinished == 0) {
        let outcome =
            check_turn(world, node, *cause).map(|()| depart(world, &census, node, *cause, why));
        plan.add_step(
            node,
            outcome.map_err(|why| format!("it is next to leave, but {why}")),
        );
    }
    plan.unfinished += in_line.len();
    plan.steps.extend(
        world
            .nodes
            .iter()
            .find_map(|node| fill_vacancy(world, &census, node)),
    );
    plan
}

/// How many nodes each group will keep.
struct Census<'a>(HashMap<&'a GroupName, usize>);

impl<'a> Census<'a> {
    fn of(world: &'a World) -> Self {
        let mut counts = HashMap::new();
        for node in world.nodes.iter().filter(|node| Self::counts(world, node)) {
            if let Some(instance) = &node.record.instance {
                *counts.entry(&instance.group).or_default() += 1;
            }
        }
        Self(counts)
    }

    fn counts(world: &World, node: &Node) -> bool {
        node.stays() && cause_in_the_cloud(world, node).is_none()
    }

    /// Whether the node's group has all the nodes that it wants without that node, as after a scale-in.
    fn is_full_without(&self, world: &World, node: &Node) -> bool {
        let Some(group) = node
            .record
            .instance
            .as_ref()
            .and_then(|instance| world.cloud.group(&instance.group))
        else {
            return false;
        };
        let others = self.0.get(&group.name).unwrap_or(&0) - usize::from(Self::counts(world, node));
        others >= world.size_of(group)
    }
}

pub fn has_surplus(world: &World) -> bool {
    surplus(world, &Census::of(world)).is_some()
}

/// A node that its group no longer wants, and does not terminate. On AWS that is a control plane, since all are
/// protected from scale-in.
fn surplus<'a>(world: &'a World, census: &Census<'_>) -> Option<&'a Node> {
    let is_surplus = |node: &&Node| {
        let group = node
            .record
            .instance
            .as_ref()
            .and_then(|it| world.cloud.group(&it.group));
        group.is_some_and(|group| match node.is_control_plane() {
            true => (group.is_protected || group.is_oversized) && group.desired > 0,
            false => group.is_oversized,
        }) && node.record.state == NodeState::Configured
            && world.cloud.stage(&node.record) == Some(Stage::InService)
            && Census::counts(world, node)
            && census.is_full_without(world, node)
    };
    let candidates: Vec<&Node> = world.nodes.iter().filter(is_surplus).collect();
    let place = |node: &'a Node| {
        node.record
            .instance
            .as_ref()
            .map(|it| (&it.group, &it.zone))
    };
    let mut crowds = HashMap::<_, usize>::new();
    for node in &candidates {
        *crowds.entry(place(node)).or_default() += 1;
    }
    candidates.into_iter().min_by_key(|node| {
        (
            is_well(node),
            Reverse(crowds[&place(node)]),
            node.record.created_at,
        )
    })
}

/// The approval of a pending node that takes the place of one that has left.
fn fill_vacancy(world: &World, census: &Census<'_>, node: &Node) -> Option<Step> {
    let record = &node.record;
    if record.state != NodeState::Pending
        || !record.progress.may_replace
        || record.progress.departure.is_some()
    {
        return None;
    }
    world
        .cluster
        .spec
        .pool(&record.pool)
        .filter(|pool| pool.approval == Approval::Replacements)?;
    if census.is_full_without(world, node) || cause_in_the_cloud(world, node).is_some() {
        return None;
    }
    let mut vacancies = world.progress.vacancies.iter();
    let vacancy = vacancies
        .find(|it| it.pool == record.pool && world.now - it.since < SECONDS_A_VACANCY_LASTS)?;
    Some(node.step(Action::Approve(vacancy.clone())))
}

fn cause_in_the_cloud(world: &World, node: &Node) -> Option<DepartureCause> {
    if world.is_terminated(node) {
        return Some(DepartureCause::Dead);
    }
    world
        .cloud
        .stage(&node.record)
        .filter(|stage| stage.is_terminating())
        .map(|_| DepartureCause::Terminating)
}

fn in_the_clouds_words(world: &World, cause: DepartureCause) -> String {
    if cause != DepartureCause::Dead {
        return "its group is terminating it".into();
    }
    let cloud = cloud_scope(&world.cluster.spec)
        .map_or("the cloud", |scope| scope.provider.facts().compute_service);
    format!("{cloud} says that its instance is terminated")
}

fn depart(
    world: &World,
    census: &Census<'_>,
    node: &Node,
    cause: DepartureCause,
    why: &str,
) -> Step {
    let departure = Departure::new(
        cause,
        why.into(),
        world.now,
        world.cluster.spec.rollout.drain,
    );
    let leaves_vacancy =
        node.stays() && cause != DepartureCause::Remove && !census.is_full_without(world, node);
    node.step(Action::Depart {
        departure,
        leaves_vacancy,
    })
}

/// Whether the cluster has got over the last removal, and can do without `node`.
fn check_turn(world: &World, node: &Node, cause: DepartureCause) -> Result<(), String> {
    if node.is_control_plane() && node.record.progress.config.is_some() {
        world
            .progress
            .formation
            .is_done()
            .then_some(())
            .ok_or("the cluster has not formed")?;
        etcd::check_can_leave(world, node, cause)?;
    }
    // One call that goes unanswered says little of a node that is connected and Ready.
    let missed_a_call = node.seen.is_err() && node.is_connected && node.condition().ready;
    if !is_well(node) && !missed_a_call {
        let has_had_time = world.now - world.watched_since >= SECONDS_TO_RECONNECT;
        return has_had_time
            .then_some(())
            .ok_or("its agent may only be looking for a hub".into());
    }
    let is_amiss = |other: &&Node| {
        let is_unready =
            node.condition().ready && other.record.role != Role::Host && !other.condition().ready;
        other.record.progress.change.is_some()
            || (other.record.pool == node.record.pool && (!is_well(other) || is_unready))
    };
    if let Some(other) = world
        .nodes
        .iter()
        .filter(|other| other.stays() && other.record.id != node.record.id)
        .find(is_amiss)
    {
        return Err(format!("{} is not well yet", other.record.name));
    }
    let Some(instance) = &node.record.instance else {
        return Ok(());
    };
    world.cloud.check_listed()?;
    let Some(group) = world.cloud.group(&instance.group) else {
        return Ok(());
    };
    let is_in_it = |other: &&Node| {
        other
            .record
            .instance
            .as_ref()
            .is_some_and(|it| it.group == group.name)
    };
    let serving = world.nodes.iter().filter(is_in_it).filter(|other| {
        other.stays() && world.cloud.stage(&other.record) == Some(Stage::InService)
    });
    match serving.count() {
        count if count < world.size_of(group) => Err(format!(
            "its group has {count} of {} nodes in service",
            world.size_of(group)
        )),
        _ => Ok(()),
    }
}

fn is_well(node: &Node) -> bool {
    if node.record.role == Role::Host {
        node.record.state.is_admitted() && node.has_way_out
    } else {
        node.condition().healthy && node.record.progress.was_healthy
    }
}

/// The next step of a node that is leaving, or what that node waits for.
fn follow(
    world: &World,
    census: &Census<'_>,
    node: &Node,
    departure: &Departure,
) -> Result<Step, String> {
    let Departure {
        cause,
        is_drained,
        deadline,
        ..
    } = departure;
    let formation = &world.progress.formation;
    let has_config = node.record.progress.config.is_some();
    let has_etcd = has_config && node.is_control_plane();
    if has_etcd && !formation.is_done() && *cause != DepartureCause::Dead {
        return Err("it may be starting etcd until its machine is gone".into());
    }
    let has_api = *formation == Formation::Formed
        || (*formation == Formation::Imported && world.etcd_candidates().next().is_some());
    let is_in_cluster = has_config && has_api;
    let has_etcd = has_etcd && formation.is_done();
    let via = || {
        world
            .kubernetes
            .clone()
            .ok_or("the Kubernetes API does not answer")
    };
    let trouble = |step: Step| match &departure.trouble {
        Some(why) if node.is_busy => Err(why.clone()),
        _ => Ok(step),
    };

    if has_etcd && *cause != DepartureCause::Dead {
        etcd::check_can_leave(world, node, *cause)?;
    }
    if is_in_cluster && *cause != DepartureCause::Dead && !is_drained && world.now < *deadline {
        let via = via()?;
        // The pods of a machine that is down would never finish.
        if let Some(found) = node
            .in_kubernetes
            .as_ref()
            .filter(|found| found.ready || node.is_connected)
        {
            return trouble(node.step(Action::Drain {
                via,
                name: found.name.clone(),
            }));
        }
    }
    if has_etcd && let Some(member) = etcd::member_of(world, node)? {
        return etcd::take_out(world, node, member).and_then(trouble);
    }
    match &node.record.instance {
        _ if *cause >= DepartureCause::Terminating => {}
        Some(instance) => {
            world.cloud.check_listed()?;
            let shrinks = *cause == DepartureCause::Remove
                && !census.is_full_without(world, node)
                && world
                    .cloud
                    .group(&instance.group)
                    .is_some_and(|group| group.desired > group.min);
            // This includes an instance that is not listed: only the answer tells a late listing from a detached instance.
            return trouble(node.step(Action::Terminate { shrinks }));
        }
        None if node.seen.is_ok() => return trouble(node.step(Action::Reset)),
        None => {}
    }
    if is_in_cluster {
        let via = via()?;
        if let Some(found) = &node.in_kubernetes {
            return trouble(node.step(Action::DeleteNode {
                via,
                name: found.name.clone(),
                uid: found.uid.clone(),
            }));
        }
    }
    Ok(node.step(Action::NoteGone))
}
