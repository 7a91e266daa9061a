//! Follows a new node until it is healthy: its services have stayed up for a while, and Kubernetes knows it.
//!
//! That mark lets a launch hook go on, ends the reboots that mend a new node, and ends its token's second chance. So
//! it never rests on one answer, which a service that keeps crashing may give between two crashes.

use postern_cluster::Role;
use postern_model::{FirstStart, Formation, NodeState, StartStage};
use postern_os::text::{size, span};

use crate::step::{Action, Step};
use crate::world::{Node, Observation, World};

/// How long a new node's services must stay up, unless the file's `settle` is shorter.
const SECONDS_STEADY: i64 = 30;
/// After this long in one stage, whatever the node last said is given as the cause.
const SECONDS_UNTIL_STUCK: i64 = 5 * 60;
/// A cause that keeps changing is stored at most this often.
const SECONDS_BETWEEN_NOTES: i64 = 15;
/// A crowd of new nodes must not keep the store's writer from those that are still enrolling.
const NOTES_IN_A_PASS: usize = 20;
const REBOOTS: usize = 5;
const SECONDS_BETWEEN_REBOOTS: i64 = 10 * 60;
const NO_CERTIFICATE: &str =
    "a worker's API starts once a control plane answers on TCP 50001 of the endpoint";

pub fn plan(world: &World) -> Vec<Step> {
    let control_planes: Vec<&Node> = world.control_planes().collect();
    let mut notes = 0..NOTES_IN_A_PASS;
    let next = |node: &Node| {
        let start = of(world, node)?;
        let action = if start.stage == StartStage::Settling && lacks(world, node, &start).is_none()
        {
            Action::NoteHealthy
        } else if needs_reboot(world, &control_planes, node) {
            Action::Reboot { at: world.now }
        } else if is_news(node, &start) && (start.run.is_some() || notes.next().is_some()) {
            Action::NoteStart(start)
        } else {
            return None;
        };
        Some(node.step(action))
    };
    world.nodes.iter().filter_map(next).collect()
}

/// The stage, how long it has lasted, and what it waits for. `None` for a node that has been healthy.
pub fn describe(world: &World, node: &Node) -> Option<String> {
    let start = of(world, node)?;
    let detail = match start.stage {
        StartStage::Settling => lacks(world, node, &start),
        _ => start.cause.or_else(|| detail(node, start.stage)),
    };
    let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
    Some(format!(
        "{} for {}{detail}",
        start.stage,
        span(world.now - start.since)
    ))
}

/// Where the node is now.
fn of(world: &World, node: &Node) -> Option<FirstStart> {
    let progress = &node.record.progress;
    let is_talos = node.record.role != Role::Host;
    if progress.was_healthy
        || !is_talos
        || !node.stays()
        || node.record.state != NodeState::Configured
    {
        return None;
    }
    let stage = stage(world, node)?;
    let run = node
        .seen
        .as_ref()
        .ok()
        .filter(|_| stage == StartStage::Settling)
        .map(Observation::run);
    let same = progress
        .first_start
        .as_ref()
        .filter(|last| last.stage == stage && last.run == run);
    let mut start = FirstStart {
        stage,
        since: same.map_or(world.now, |last| last.since),
        cause: None,
        noted_at: world.now,
        run,
    };
    let has_failed = node.trouble().is_some_and(|it| it.is_failure());
    let is_cut_off = node.is_connected && (!node.denied.is_empty() || !node.has_way_out);
    if has_failed || is_cut_off || world.now - start.since > SECONDS_UNTIL_STUCK {
        start.cause = match stage {
            StartStage::Settling => lacks(world, node, &start),
            StartStage::Installing => {
                let obstacle = node
                    .obstacle()
                    .unwrap_or_else(|| "its console shows the installer's log".into());
                Some(format!("{}; {obstacle}", fetched(node)))
            }
            StartStage::Rebooting => node.problem(),
            _ => detail(node, stage),
        };
    }
    Some(start)
}

fn stage(world: &World, node: &Node) -> Option<StartStage> {
    let record = &node.record;
    let may_install = record.instance.is_none() && node.boot_id == record.progress.configured_in;
    Some(match &node.seen {
        Ok(seen) if may_install && seen.is_early() => StartStage::Installing,
        Ok(seen) => match &seen.trouble {
            None => StartStage::Settling,
            Some(trouble) if trouble.is_pulling() => StartStage::PullingImages,
            Some(trouble) if trouble.service == "etcd" => StartStage::StartingEtcd,
            Some(_) => StartStage::StartingKubelet,
        },
        Err(crate::NodeError::NotAsked) => return None,
        Err(_) if world.is_terminated(node) => return None,
        Err(_) if node.boot_id.is_none() => StartStage::Rebooting,
        // Up to 1.12, Talos has no API from the moment that it takes its config until it has booted from its disk.
        Err(_) if may_install => StartStage::Installing,
        Err(_) => StartStage::StartingApi,
    })
}

/// What a node in this stage has to say, whether or not that is a fault.
fn detail(node: &Node, stage: StartStage) -> Option<String> {
    match stage {
        StartStage::Installing => Some(fetched(node)),
        StartStage::Rebooting | StartStage::Settling => None,
        StartStage::StartingApi if node.record.role == Role::Worker => {
            Some(format!("{} ({NO_CERTIFICATE})", node.problem()?))
        }
        _ => node.problem(),
    }
}

fn fetched(node: &Node) -> String {
    match &node.fetched {
        Some((host, bytes)) => format!("it has fetched {} from {host}", size(*bytes)),
        None => "no download of its has ended yet".into(),
    }
}

/// What a node whose services are up still lacks to be called healthy.
fn lacks(world: &World, node: &Node, start: &FirstStart) -> Option<String> {
    let steady = world.cluster.spec.rollout.settle.min(SECONDS_STEADY);
    // The hub reaches Kubernetes only through a control plane of its own.
    let cannot_ask =
        world.progress.formation == Formation::Imported && world.control_planes().next().is_none();
    // A control plane's kubelet may need the load balancer to register, which it joins only once it is healthy.
    let is_known = node.in_kubernetes.is_some() || node.condition().serves_api || cannot_ask;
    if world.now - start.since < steady {
        Some(format!("its services must stay up for {steady} s"))
    } else {
        (!is_known).then(|| "Kubernetes does not know it yet".into())
    }
}

fn is_news(node: &Node, start: &FirstStart) -> bool {
    node.record
        .progress
        .first_start
        .as_ref()
        .is_none_or(|last| {
            (last.stage, &last.run) != (start.stage, &start.run)
                || (last.cause != start.cause
                    && (last.cause.is_none()
                        || start.noted_at - last.noted_at >= SECONDS_BETWEEN_NOTES))
        })
}

/// Whether the node's services have given up, and nothing is known to be in their way any more.
fn needs_reboot(world: &World, control_planes: &[&Node], node: &Node) -> bool {
    let (Ok(seen), Some(trouble)) = (&node.seen, node.given_up()) else {
        return false;
    };
    let progress = &node.record.progress;
    let has_etcd_to_join =
        !world.progress.formation.is_done() || world.etcd.is_ok() || control_planes.len() == 1;
    let cause_is_gone = node.has_way_out
        && !node.denied.iter().any(|host| trouble.event.contains(host))
        && (trouble.service != "etcd" || has_etcd_to_join);
    let is_time = progress.rebooted_at.len() < REBOOTS
        && progress
            .rebooted_at
            .last()
            .is_none_or(|last| world.now - *last >= SECONDS_BETWEEN_REBOOTS);
    let is_still = |other: &Node| {
        other.stays() && other.record.progress.change.is_none() && !world.is_rebooting(other)
    };
    let no_change_is_near = progress.change.is_none()
        && (!seen.etcd_runs || control_planes.iter().copied().all(is_still));
    cause_is_gone && is_time && no_change_is_near && world.why_etcd_needs(node).is_none()
}
