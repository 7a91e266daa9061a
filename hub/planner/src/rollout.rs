//! Bringing running nodes in line with the file: control planes one at a time, and then workers a few at a time.

use std::collections::HashSet;

use postern_model::{AppliedConfig, ChangeKind, Drain, NodeChange, NodeId};

use crate::drain;
use crate::step::{Action, Step, describe};
use crate::world::{Node, NodeError, Observation, World};

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// What the plan waits for, a line each.
    pub waits: Vec<String>,
    /// How many nodes the plan has not finished with.
    pub unfinished: usize,
}

/// A node with a change coming.
struct Due<'a> {
    node: &'a Node,
    kind: ChangeKind,
    config: AppliedConfig,
}

pub fn plan(world: &World) -> Plan {
    let Some(goal) = world.goal() else {
        return Plan::default();
    };
    let mut plan = Plan::default();
    let mut due = Vec::new();
    let mut changing = 0;
    let mut is_uncordoning = false;
    for node in world.nodes.iter().filter(|node| node.stays()) {
        let next = goal
            .next_change(&node.record)
            .map(|(kind, config)| Due { node, kind, config });
        let Some((change, config)) = node
            .record
            .progress
            .change
            .as_ref()
            .zip(node.record.progress.config.as_ref())
        else {
            if node.record.progress.is_cordoned {
                plan.add_step(node, drain::uncordon(world, node));
                plan.unfinished += usize::from(next.is_none());
                // Without the API nothing can be uncordoned, and a change may be its cure.
                is_uncordoning |= world.kubernetes.is_some();
            }
            due.extend(next);
            continue;
        };
        changing += 1;
        // The file has moved on, perhaps to undo what broke this very node.
        let is_upgraded = node.seen.as_ref().is_ok_and(|seen| {
            seen.boot_id != change.boot_id && seen.talos == config.talos.to_string()
        });
        let may_need_config = is_upgraded && world.progress.resumed_at >= change.began_at;
        let correction = next.filter(|next| {
            (next.kind <= change.kind || may_need_config) && world.progress.stop.is_none()
        });
        let outcome = match correction.map(|next| begin(world, &next)) {
            Some(Ok(action)) => Ok(action),
            // The failure that the correction is for must not stop the rollout a second time.
            Some(Err(why)) if waits_for_a_backup(world, node) && node.given_up().is_some() => {
                Err(why)
            }
            _ => follow(world, node, change, config),
        };
        let tell = |why: String| format!("{}, and {why}", describe(change, config));
        // Each attempt at a drain is a step, and yet the rollout waits.
        if let (Ok(Action::DrainForChange { .. }), Some(Drain::Due { obstacle })) =
            (&outcome, &change.drain)
        {
            plan.add(node, Err(tell(drain::describe(obstacle.as_deref()))));
        }
        plan.add(node, outcome.map_err(tell));
    }
    plan.unfinished += due.len() + changing;
    // A batch ends before the next begins, so that one node which is failing holds back all the rest.
    if world.progress.stop.is_none() && changing == 0 && !is_uncordoning {
        begin_batch(world, due, &mut plan);
    }
    plan
}

fn begin_batch(world: &World, mut due: Vec<Due<'_>>, plan: &mut Plan) {
    // A worker that is away gets its change when it is back. A control plane is waited for.
    let is_away = |node: &Node| {
        node.seen
            .as_ref()
            .is_err_and(|why| *why != NodeError::NotAsked)
    };
    for away in due.extract_if(.., |due| !due.node.is_control_plane() && is_away(due.node)) {
        plan.add(away.node, begin(world, &away));
    }
    let Some(stage) = due.iter().map(Due::stage).min() else {
        return;
    };
    let mut now: Vec<&Due<'_>> = due.iter().filter(|due| due.stage() == stage).collect();
    if now[0].node.is_control_plane() {
        // A control plane that is down goes first: the change may be its cure, and until then no other can be spared.
        now.sort_by_key(|due| {
            (
                due.node.condition().healthy,
                due.node.condition().serves_api,
            )
        });
        let mut outcomes: Vec<_> = now
            .iter()
            .map(|due| (due.node, begin(world, due)))
            .collect();
        let (node, outcome) =
            outcomes.swap_remove(outcomes.iter().position(|(_, it)| it.is_ok()).unwrap_or(0));
        return plan.add(node, outcome);
    }
    // Each pool tries the change on one healthy node before it takes more.
    let still_due: HashSet<&NodeId> = now.iter().map(|due| &due.node.record.id).collect();
    let is_proof = |node: &&Node| {
        let progress = &node.record.progress;
        node.condition().healthy
            && progress.was_healthy
            && !progress.took_change_unwell
            && !node.is_remembered
            && !still_due.contains(&node.record.id)
    };
    let proofs = world.nodes.iter().filter(is_proof);
    let proven_pools: HashSet<&str> = proofs.map(|node| node.record.pool.as_str()).collect();
    let mut pools_begun = HashSet::new();
    now.sort_by_key(|due| !due.node.condition().healthy);
    now.retain(|due| {
        let pool = due.node.record.pool.as_str();
        pools_begun.insert(pool) || proven_pools.contains(pool)
    });
    for due in now.into_iter().take(world.cluster.spec.rollout.workers) {
        plan.add(due.node, begin(world, due));
    }
}

fn begin(world: &World, Due { node, kind, config }: &Due<'_>) -> Result<Action, String> {
    let seen = node
        .seen
        .as_ref()
        .map_err(|why| format!("a change is due, but {why}"))?;
    check_can_be_spared(world, node).map_err(|why| format!("a change is due, but {why}"))?;
    if waits_for_a_backup(world, node) {
        return Err("a change is due, but etcd must be backed up first".into());
    }
    let gets_mirror = config.has_mirror && node.record.progress.lacks_mirror();
    if let Some(gateway) = world
        .gateway_without_mirror
        .as_ref()
        .filter(|_| gets_mirror)
    {
        return Err(format!(
            "a change is due, but gateway {gateway} has no mirror yet; upgrade it, or remove it"
        ));
    }
    if drain::cannot_be_planned(world, node) {
        return Err(
            "a change is due, but the Kubernetes API does not answer, so it could not be drained"
                .into(),
        );
    }
    let earlier = node.record.progress.change.as_ref();
    let unmade = earlier.filter(|earlier| earlier.kind >= *kind);
    let mut from = unmade
        .map(|earlier| &earlier.from)
        .or(node.record.progress.config.as_ref())
        .unwrap_or(config)
        .clone();
    if earlier.is_some_and(|earlier| earlier.kind == ChangeKind::Config) {
        // Should this be refused too, the node is left with neither its first config nor this one.
        from.inputs.clear();
    }
    let change = NodeChange {
        kind: *kind,
        from,
        began_at: world.now,
        boot_id: seen.boot_id.clone(),
        before: earlier.map_or(node.condition(), |earlier| earlier.before),
        reboots: None,
        well_since: None,
        well_in: None,
        // No pod leaves a node that the earlier change has broken.
        drain: (earlier.is_some() && !node.condition().ready).then_some(Drain::Over),
    };
    Ok(Action::Begin(Box::new((change, config.clone()))))
}

/// While etcd does not answer it cannot be backed up, and a change to a control plane that is down may be its cure.
fn waits_for_a_backup(world: &World, node: &Node) -> bool {
    let may_be_the_cure =
        world.etcd.is_err() && node.is_control_plane() && !node.condition().healthy;
    world.progress.backup_due.is_some()
        && world.control_planes().next().is_some()
        && !may_be_the_cure
}

/// Whether the cluster can do without `node` for a while.
fn check_can_be_spared(world: &World, node: &Node) -> Result<(), String> {
    if !node.is_control_plane() {
        return Ok(());
    }
    if let Some(other) = world
        .etcd_candidates()
        .find(|other| other.record.progress.departure.is_some())
    {
        return Err(format!("{} is leaving", other.record.name));
    }
    world.why_etcd_needs(node).map_or(Ok(()), Err)?;
    let is_lacking =
        |other: &&Node| other.record.id != node.record.id && !other.condition().serves_api;
    if let Some(other) = world
        .control_planes()
        .find(|other| other.record.id != node.record.id && world.is_rebooting(other))
    {
        return Err(format!("{} has just been rebooted", other.record.name));
    }
    match world
        .control_planes()
        .find(is_lacking)
        .filter(|_| node.condition().serves_api)
    {
        Some(other) => Err(format!("the API server of {} is not up", other.record.name)),
        None => Ok(()),
    }
}

/// The next action for a node that is in a change, or what it waits for.
fn follow(
    world: &World,
    node: &Node,
    change: &NodeChange,
    config: &AppliedConfig,
) -> Result<Action, String> {
    if let Some(outcome) = drain::follow(world, node, change, check_can_be_spared(world, node)) {
        return outcome;
    }
    let settings = world.cluster.spec.rollout;
    let is_stopped = world.progress.stop.is_some();
    let after_reboot = node
        .seen
        .as_ref()
        .ok()
        .filter(|seen| seen.boot_id != change.boot_id);
    // A staged upgrade boots the old version once more, to install the new one.
    match after_reboot
        .filter(|seen| change.kind == ChangeKind::Upgrade && !seen.is_early())
        .map(|seen| &seen.talos)
    {
        Some(version) if *version == config.talos.to_string() && change.reboots.is_none() => {
            return Ok(Action::NoteRebooted);
        }
        Some(version) if *version != config.talos.to_string() && change.reboots.is_some() => {
            let why = format!("it came back with Talos {version}, not {}", config.talos);
            return Ok(Action::Stop {
                why,
                is_undone: true,
            });
        }
        _ => {}
    }
    let waited = world.now
        - change
            .began_at
            .max(world.watched_since)
            .max(world.progress.resumed_at);
    let Err(why) = check_well(node, change, config) else {
        return settle(world, node, change, waited)
            .ok_or_else(|| format!("it must stay healthy for {} s", settings.settle));
    };
    // What failed before a reboot may be the very thing that the change cures.
    let has_failed = change
        .reboots
        .is_some_and(|reboots| !reboots || after_reboot.is_some())
        && node.given_up().is_some();
    if change.well_since.is_some() {
        Ok(Action::NoteWell(None))
    } else if is_stopped {
        Err(why)
    } else if waited > settings.timeout || (waited > settings.settle && has_failed) {
        Ok(Action::Stop {
            why: format!("{waited} s after {}, {why}", describe(change, config)),
            is_undone: false,
        })
    } else if change.reboots.is_none() && node.seen.is_ok() {
        check_can_be_spared(world, node).map(|()| Action::Repeat)
    } else {
        Err(why)
    }
}

/// The next action for a node that has made its change and is no worse for it, unless it must only wait.
fn settle(world: &World, node: &Node, change: &NodeChange, waited: i64) -> Option<Action> {
    let settings = world.cluster.spec.rollout;
    let run = node.seen.as_ref().ok()?.run();
    let since = change
        .well_since
        .filter(|_| change.well_in.as_ref() == Some(&run));
    let has_restarted = change.well_since.is_some() && since.is_none();
    let problem = node
        .problem()
        .or_else(|| has_restarted.then(|| "its services keep restarting".into()));
    // The change may be its cure, so it gets time to turn well. A reboot alone can use up the time to settle.
    let is_starting =
        change.reboots == Some(true) && node.trouble().is_some_and(|it| !it.is_failure());
    let patience = if is_starting {
        settings.timeout
    } else {
        settings.settle
    };
    match (problem, since) {
        (Some(problem), _) if !change.before.healthy && waited >= patience => {
            Some(Action::Finish {
                problem: Some(problem),
            })
        }
        (Some(problem), _) if waited > settings.timeout && world.progress.stop.is_none() => {
            Some(Action::Stop {
                why: format!("{waited} s after its change, {problem}"),
                is_undone: false,
            })
        }
        _ if !node.condition().healthy => change.well_since.map(|_| Action::NoteWell(None)),
        (_, None) => Some(Action::NoteWell(Some((world.now, run)))),
        (_, Some(since)) => {
            let has_settled = world.now - since.max(world.watched_since) >= settings.settle;
            has_settled.then_some(Action::Finish { problem: None })
        }
    }
}

/// Whether the node has made the change, and is no worse for it.
fn check_well(node: &Node, change: &NodeChange, config: &AppliedConfig) -> Result<(), String> {
    let Observation {
        boot_id,
        api_server,
        failing_controller,
        ..
    } = node.seen.as_ref()?;
    let before = change.before;
    let kubelet = node.in_kubernetes.as_ref().map(|node| &node.kubelet);
    let moves_api_server = before.serves_api && change.from.kubernetes != config.kubernetes;
    let moves_kubelet = before.healthy && change.from.kubelet != config.kubelet;
    match (
        change.reboots,
        node.problem().filter(|_| before.healthy),
        api_server,
    ) {
        (None, ..) => Err("it has not taken the change".into()),
        (Some(true), ..) if *boot_id == change.boot_id => Err("it has not rebooted".into()),
        (_, Some(problem), _) => Err(problem),
        (.., Err(why)) if before.serves_api => Err(why.into()),
        (.., Ok(image)) if moves_api_server && !image.contains(&config.kubernetes.to_string()) => {
            Err(format!(
                "its API server is not yet at {}",
                config.kubernetes
            ))
        }
        _ if let Some(name) = failing_controller.filter(|_| before.controls) => {
            Err(format!("its {name} is not ready"))
        }
        _ if moves_kubelet
            && kubelet.is_some_and(|version| *version != config.kubelet.to_string()) =>
        {
            Err(format!("its kubelet is not yet at {}", config.kubelet))
        }
        _ if before.ready && !node.condition().ready => Err("it is not Ready".into()),
        _ => Ok(()),
    }
}

impl Due<'_> {
    /// Stages go in this order, and never overlap.
    fn stage(&self) -> (ChangeKind, bool) {
        (self.kind, !self.node.is_control_plane())
    }
}

impl Plan {
    fn add(&mut self, node: &Node, outcome: Result<Action, String>) {
        self.add_step(node, outcome.map(|action| node.step(action)));
    }

    pub fn add_step(&mut self, node: &Node, outcome: Result<Step, String>) {
        match outcome {
            Ok(step) => self.steps.push(step),
            Err(why) => self.waits.push(format!("{}: {why}", node.record.name)),
        }
    }
}
