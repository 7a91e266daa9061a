//! Who enters and leaves etcd. There is one change at a time, and no change that the hub could avoid costs the quorum.

use postern_cloud::Stage;
use postern_model::{DepartureCause, Formation, NodeRecord, NodeState};

use crate::step::{Action, Step};
use crate::world::{Member, Node, World};

pub const QUORUM_ADVICE: &str = "the hub changes nothing without a quorum; bring the control planes back, \
                                 or terminate the rest and run `postern backups restore`";
const SECONDS_TO_JOIN: i64 = 5 * 60;

/// The control plane that may have its config next, or why none may. Neither, if none waits.
pub fn admit(world: &World) -> Option<Result<Step, String>> {
    let waits = |node: &&Node| {
        node.is_control_plane()
            && node.stays()
            && node.record.state == NodeState::Approved
            && !node.record.progress.may_join
    };
    // A control plane whose agent is away would hold up the others.
    let next = world
        .nodes
        .iter()
        .filter(waits)
        .max_by_key(|node| node.is_connected)?;
    Some(check_room(world).map(|()| next.step(Action::Admit)))
}

/// Takes out a member that a node which is gone has left behind, such as one that had only just joined.
pub fn remove_stray(world: &World) -> Option<Step> {
    let is_stray = |member: &&Member| {
        let was_a_control_plane = |gone: &&NodeRecord| {
            gone.role == postern_cluster::Role::ControlPlane && gone.progress.config.is_some()
        };
        // A learner has no name yet, and keeps out the next machine that gets its address.
        let is_kept_out = |node: &Node| {
            let has_waited = world.now - node.record.created_at > SECONDS_TO_JOIN;
            member.is_learner && has_waited && node.seen.as_ref().is_ok_and(|seen| !seen.etcd_runs)
        };
        // The record of a node that has left goes when a namesake enrols, and the namesake then stands for it.
        let is_heir = |node: &&NodeRecord| {
            node.role == postern_cluster::Role::ControlPlane
                && node.instance.is_some()
                && node.progress.config.is_none()
        };
        let heirs = world.nodes.iter().map(|node| &*node.record).filter(is_heir);
        !member.is_healthy
            && world
                .gone
                .iter()
                .map(|gone| &**gone)
                .filter(was_a_control_plane)
                .chain(heirs)
                .any(|gone| may_be(member, gone))
            && !world
                .etcd_candidates()
                .any(|node| may_be(member, &node.record) && !is_kept_out(node))
    };
    remove(world, world.etcd.as_ref().ok()?.iter().find(is_stray)?).ok()
}

/// The member that is `node`, if any. Addresses are used again, so one counts only where no name does.
pub fn member_of<'a>(world: &'a World, node: &Node) -> Result<Option<&'a Member>, String> {
    let members = world
        .etcd
        .as_ref()
        .map_err(|why| format!("etcd does not answer ({why}); {QUORUM_ADVICE}"))?;
    let own_id = node.seen.as_ref().ok().and_then(|seen| seen.member_id);
    let is_anothers = |member: &Member| {
        let mut others = world
            .etcd_candidates()
            .filter(|other| other.record.id != node.record.id);
        others.any(|other| may_be(member, &other.record))
    };
    let by_address = || {
        members.iter().find(|member| {
            !member.is_healthy && may_be(member, &node.record) && !is_anothers(member)
        })
    };
    Ok(members
        .iter()
        .find(|member| own_id == Some(member.id) || member.name == node.record.name)
        .or_else(by_address))
}

/// Whether etcd can do without `node` for good.
pub fn check_can_leave(world: &World, node: &Node, cause: DepartureCause) -> Result<(), String> {
    let own = member_of(world, node)?.map(|member| member.id);
    let others: Vec<&Member> = world
        .etcd
        .iter()
        .flatten()
        .filter(|member| Some(member.id) != own)
        .collect();
    let voters = || others.iter().filter(|member| !member.is_learner);
    let steady = voters().filter(|member| is_steady(world, member)).count();
    let departure = node.record.progress.departure.as_ref();
    let will_not_join = node.record.progress.was_healthy
        || node.given_up().is_some()
        || departure.is_some_and(|it| it.was_asked_to_leave_etcd || world.now > it.deadline);
    match others
        .iter()
        .find(|member| member.is_learner || !is_steady(world, member))
    {
        _ if voters().count() == 0 => {
            Err("it is etcd's only member; add a control plane first".into())
        }
        // A machine that is gone cannot be asked to leave etcd, so one that may yet join is given time to.
        _ if own.is_none() && (will_not_join || (departure.is_none() && steady >= 2)) => Ok(()),
        _ if own.is_none() => Err("it may be joining etcd".into()),
        Some(other) if cause.is_voluntary() => {
            Err(format!("etcd member {} is not well", other.name))
        }
        _ if cause.is_voluntary() && others.iter().any(|member| is_doomed(world, member)) => {
            Err("another control plane is going, and leaves etcd first".into())
        }
        _ if steady * 2 <= voters().count() => Err("without it etcd would have no quorum".into()),
        _ => Ok(()),
    }
}

/// The step that takes `node`, which is `member`, out of etcd.
pub fn take_out(world: &World, node: &Node, member: &Member) -> Result<Step, String> {
    match node
        .seen
        .as_ref()
        .is_ok_and(|seen| seen.member_id.is_some())
    {
        true => check_no_call_is_under_way(world).map(|()| node.step(Action::LeaveEtcd)),
        false => remove(world, member),
    }
}

/// Why one more failure could end the quorum, or has.
pub fn quorum_risk(world: &World) -> Option<String> {
    let is_expected =
        world.progress.formation.is_done() && world.etcd_candidates().next().is_some();
    match &world.etcd {
        Ok(members) => members
            .iter()
            .find(|it| !it.is_healthy && !it.is_learner)
            .map(|it| format!("etcd member {} is not healthy", it.name)),
        Err(why) => is_expected.then(|| format!("etcd does not answer ({why}); {QUORUM_ADVICE}")),
    }
}

fn check_room(world: &World) -> Result<(), String> {
    let mut admitted = world.nodes.iter().filter(|node| {
        node.is_control_plane()
            && (node.record.progress.may_join || node.record.progress.config.is_some())
    });
    match world.progress.formation {
        Formation::Unformed | Formation::Chosen(_) => return Ok(()),
        // The hub has no control plane of its own through which to ask etcd.
        Formation::Imported if admitted.clone().next().is_none() => return Ok(()),
        _ => {}
    }
    let members = world
        .etcd
        .as_ref()
        .map_err(|why| format!("etcd does not answer ({why}); {QUORUM_ADVICE}"))?;
    if let Some(member) = members
        .iter()
        .find(|member| member.is_learner || !member.is_healthy)
    {
        let advice = match world
            .etcd_candidates()
            .any(|node| may_be(member, &node.record))
        {
            true => String::new(),
            false => format!(
                "; it is no node's, so `talosctl etcd remove-member {:016x}` if it is dead",
                member.id
            ),
        };
        return Err(format!(
            "etcd member {} must first be healthy, or gone{advice}",
            member.name
        ));
    }
    let is_unsettled = |node: &&Node| match member_of(world, node) {
        Ok(Some(_)) => node.record.progress.departure.is_some() && members.len() > 1,
        _ => node.stays(),
    };
    match admitted.find(is_unsettled) {
        Some(node) if node.stays() => Err(format!("{} joins etcd first", node.record.name)),
        Some(node) => Err(format!("{} leaves etcd first", node.record.name)),
        None => check_no_call_is_under_way(world),
    }
}

fn remove(world: &World, member: &Member) -> Result<Step, String> {
    check_no_call_is_under_way(world)?;
    let can_do_it = |node: &&Node| {
        node.seen
            .as_ref()
            .is_ok_and(|seen| seen.member_id.is_some_and(|id| id != member.id))
    };
    let helper = world
        .control_planes()
        .find(can_do_it)
        .ok_or("no other control plane answers")?;
    Ok(helper.step(Action::RemoveMember {
        id: member.id,
        name: member.name.clone(),
    }))
}

/// A call that is under way may have changed the members since they were listed.
fn check_no_call_is_under_way(world: &World) -> Result<(), String> {
    match world.etcd_candidates().find(|node| node.is_busy) {
        Some(node) => Err(format!("a call to {} is under way", node.record.name)),
        None => Ok(()),
    }
}

/// Whether the member is healthy, and nothing that the hub knows of is about to change that.
fn is_steady(world: &World, member: &Member) -> bool {
    let is_it = |node: &&Node| {
        node.record.name == member.name
            || node
                .seen
                .as_ref()
                .is_ok_and(|seen| seen.member_id == Some(member.id))
    };
    let is_shaky = |node: &Node| {
        node.record.progress.change.is_some()
            || world.is_rebooting(node)
            || world.is_terminated(node)
    };
    member.is_healthy && !world.etcd_candidates().filter(is_it).any(is_shaky)
}

/// Whether the member's machine will stop, whatever the hub does.
fn is_doomed(world: &World, member: &Member) -> bool {
    world
        .etcd_candidates()
        .filter(|node| node.record.name == member.name)
        .any(|Node { record, .. }| {
            record
                .progress
                .departure
                .as_ref()
                .is_some_and(|departure| !departure.cause.is_voluntary())
                || world.cloud.stage(record).is_some_and(Stage::is_terminating)
        })
}

fn may_be(member: &Member, node: &NodeRecord) -> bool {
    let own = node
        .instance
        .as_ref()
        .map(|instance| instance.private_address.into())
        .or(node.address);
    member.name == node.name || own.is_some_and(|address| member.address.parse() == Ok(address))
}
