//! How a node leaves: its pods, its etcd member, its machine, its Node, and last its peer and its credential.
//!
//! Only three things start that: AWS says that its instance is going or gone, its agent reports a Spot notice, or an
//! admin asks. Silence never does.

use postern_aws::Stage;
use postern_cluster::{Approval, Role};

use super::members;
use super::rollout::Plan;
use super::step::{Action, Step};
use super::world::{Node, World};
use crate::store::{Cause, Departure, Formation, State};

/// Long enough for a zone that has no capacity.
pub const SECONDS_A_VACANCY_LASTS: i64 = 24 * 60 * 60;
/// Until then a node may look unwell only because its agent has not found the new hub.
const SECONDS_TO_RECONNECT: i64 = 30;

pub fn plan(world: &World) -> Plan {
    let mut plan = Plan::default();
    for node in &world.nodes {
        let departure = node.record.progress.departure.as_ref();
        let outcome =
            match (news_of(world, node).filter(|(cause, _)| departure.is_none_or(|it| it.cause < *cause)), departure) {
                (Some((cause, why)), _) => Ok(depart(world, node, cause, why)),
                (None, Some(departure)) => {
                    follow(world, node, departure).map_err(|why| format!("it is leaving, and {why}"))
                }
                (None, None) => continue,
            };
        plan.add_step(node, outcome);
        plan.unfinished += 1;
    }

    // One that is not well goes first: the others cannot be spared until it has.
    let mut in_line: Vec<_> =
        world.nodes.iter().filter_map(|node| Some((node, node.record.progress.removal.as_ref()?))).collect();
    in_line.sort_by_key(|(node, _)| (is_well(node), node.is_control_plane()));
    if let Some((node, (cause, why))) = in_line.first().filter(|_| plan.unfinished == 0) {
        let outcome = check_turn(world, node, *cause).map(|()| depart(world, node, *cause, why));
        plan.add_step(node, outcome.map_err(|why| format!("it is next to leave, but {why}")));
    }
    plan.unfinished += in_line.len();
    plan.steps.extend(world.nodes.iter().filter_map(|node| fill_vacancy(world, node)).take(1));
    plan
}

/// The approval of a pending node that takes the place of one that has left.
pub fn fill_vacancy(world: &World, node: &Node) -> Option<Step> {
    let record = &node.record;
    let is_candidate =
        record.state == State::Pending && record.progress.may_replace && record.progress.departure.is_none();
    world.cluster.spec.pool(&record.pool).filter(|pool| is_candidate && pool.approval == Approval::Replacements)?;
    let mut vacancies =
        world.progress.vacancies.iter().filter(|vacancy| world.now - vacancy.since < SECONDS_A_VACANCY_LASTS);
    let vacancy = vacancies.find(|vacancy| vacancy.pool == record.pool)?;
    (!is_full(world, node) && news_of(world, node).is_none())
        .then(|| node.step(Action::Approve { in_place_of: vacancy.node.clone() }))
}

fn news_of(world: &World, node: &Node) -> Option<(Cause, &'static str)> {
    match world.cloud.stage(&node.record) {
        _ if world.is_terminated(node) => Some((Cause::Dead, "EC2 says that its instance is terminated")),
        Some(stage) if stage.is_on_its_way_out() => Some((Cause::Terminating, "its group is terminating it")),
        _ => None,
    }
}

fn depart(world: &World, node: &Node, cause: Cause, why: &str) -> Step {
    let departure = Departure::new(cause, why.into(), world.now, world.cluster.spec.rollout.drain);
    let leaves_vacancy = node.stays() && cause != Cause::Remove && !is_full(world, node);
    node.step(Action::Depart { departure, leaves_vacancy })
}

/// Whether its group has all the nodes that it wants without `node`, as after a scale-in.
fn is_full(world: &World, node: &Node) -> bool {
    let Some(group) = node.record.instance.as_ref().and_then(|instance| world.cloud.group(&instance.group)) else {
        return false;
    };
    let counts = |other: &&Node| {
        let is_in_it = other.record.instance.as_ref().is_some_and(|instance| instance.group == group.name);
        is_in_it && other.record.id != node.record.id && other.stays() && news_of(world, other).is_none()
    };
    world.nodes.iter().filter(counts).count() >= group.desired
}

/// Whether the cluster has got over the last removal, and can do without `node`.
fn check_turn(world: &World, node: &Node, cause: Cause) -> Result<(), String> {
    if node.is_control_plane() && node.record.progress.setup.is_some() {
        world.progress.formation.is_done().then_some(()).ok_or("the cluster has not formed")?;
        members::check_can_leave(world, node, cause)?;
    }
    if !is_well(node) {
        let has_had_time = world.now - world.watched_since >= SECONDS_TO_RECONNECT;
        return has_had_time.then_some(()).ok_or("its agent may only be looking for a hub".into());
    }
    let is_amiss = |other: &&Node| {
        let is_unready = node.condition().ready && other.record.role != Role::Host && !other.condition().ready;
        other.record.progress.change.is_some()
            || (other.record.pool == node.record.pool && (!is_well(other) || is_unready))
    };
    if let Some(other) =
        world.nodes.iter().filter(|other| other.stays() && other.record.id != node.record.id).find(is_amiss)
    {
        return Err(format!("{} is not well yet", other.record.name));
    }
    let Some(instance) = &node.record.instance else { return Ok(()) };
    world.cloud.groups.as_ref()?;
    let Some(group) = world.cloud.group(&instance.group) else { return Ok(()) };
    let is_in_it = |other: &&Node| other.record.instance.as_ref().is_some_and(|it| it.group == group.name);
    let serving = world
        .nodes
        .iter()
        .filter(is_in_it)
        .filter(|other| other.stays() && world.cloud.stage(&other.record) == Some(Stage::InService));
    match serving.count() {
        count if count < group.desired => Err(format!("its group has {count} of {} nodes in service", group.desired)),
        _ => Ok(()),
    }
}

fn is_well(node: &Node) -> bool {
    if node.record.role == Role::Host {
        node.record.state.is_admitted() && node.has_way_out
    } else {
        node.condition().healthy
    }
}

/// The next step of a node that is leaving, or what it waits for.
fn follow(world: &World, node: &Node, departure: &Departure) -> Result<Step, String> {
    let (Departure { cause, is_drained, deadline, .. }, formation) = (departure, &world.progress.formation);
    let has_config = node.record.progress.setup.is_some();
    let has_etcd = has_config && node.is_control_plane();
    if has_etcd && !formation.is_done() && *cause != Cause::Dead {
        return Err("it may be starting etcd until its machine is gone".into());
    }
    let has_api =
        *formation == Formation::Formed || (*formation == Formation::Imported && world.with_keys().next().is_some());
    let (is_in_cluster, has_etcd) = (has_config && has_api, has_etcd && formation.is_done());
    let via = || world.kubernetes.clone().ok_or("the Kubernetes API does not answer");
    let trouble = |step: Step| match &departure.trouble {
        Some(why) if node.is_busy => Err(why.clone()),
        _ => Ok(step),
    };

    if has_etcd && *cause != Cause::Dead {
        members::check_can_leave(world, node, *cause)?;
    }
    if is_in_cluster && *cause != Cause::Dead && !is_drained && world.now < *deadline {
        let via = via()?;
        // The pods of a machine that is down would never finish.
        if let Some(found) = node.in_kubernetes.as_ref().filter(|found| found.ready || node.is_connected) {
            return trouble(node.step(Action::Drain { via, name: found.name.clone() }));
        }
    }
    if has_etcd && let Some(member) = members::member_of(world, node)? {
        return members::take_out(world, node, member).and_then(trouble);
    }
    match &node.record.instance {
        _ if *cause >= Cause::Terminating => {}
        Some(instance) => {
            world.cloud.groups.as_ref()?;
            let shrinks = *cause == Cause::Remove
                && world.cloud.group(&instance.group).is_some_and(|group| group.desired > group.min);
            // Also one that is not listed: only the answer tells a late listing from a detached instance.
            return trouble(node.step(Action::Terminate { shrinks }));
        }
        None if node.seen.is_ok() => return trouble(node.step(Action::Reset)),
        None => {}
    }
    if is_in_cluster {
        let via = via()?;
        if let Some(found) = &node.in_kubernetes {
            return trouble(node.step(Action::DeleteNode { via, name: found.name.clone(), uid: found.uid.clone() }));
        }
    }
    Ok(node.step(Action::NoteGone))
}
