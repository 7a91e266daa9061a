//! `postern health`: each part of a cluster by itself, and what is in the way.

mod backups;
mod egress;

use std::collections::HashSet;

pub use backups::{BackupReport, check_backups};
pub use egress::{GatewayReport, check_egress};
use postern_cloud::{InstanceId, Stage};
use postern_cluster::Role;
use postern_model::{Diagnostic, Formation, NodeState, RolloutStop, group_of};
use postern_os::text::sanitize;

use crate::world::{Node, NodeError, World};
use crate::{bootstrap, departure, etcd, first_start, hook_replies, marks, rollout};

pub const PROBLEMS_SHOWN: usize = 20;

pub struct Health {
    pub checks: Vec<Check>,
    /// Whether a rollout has stopped, so that waiting will not help.
    pub is_stopped: bool,
}

pub struct Check {
    pub kind: CheckKind,
    pub ok: bool,
    pub summary: String,
    /// What is in the way, a line each.
    pub problems: Vec<Diagnostic>,
    /// What a person should know, although the check may pass.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum CheckKind {
    Nodes,
    Groups,
    Etcd,
    Kubernetes,
    Ready,
    Rollout,
    Egress,
    Backups,
}

impl Health {
    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.ok)
    }
}

impl Check {
    fn new(kind: CheckKind, summary: impl Into<String>, mut problems: Vec<Diagnostic>) -> Self {
        if let more @ 1.. = problems.len().saturating_sub(PROBLEMS_SHOWN) {
            problems.truncate(PROBLEMS_SHOWN);
            problems.push(format!("and {more} more").into());
        }
        Self {
            kind,
            ok: problems.is_empty(),
            summary: summary.into(),
            problems,
            warnings: Vec::new(),
        }
    }

    fn failing_if(mut self, fails: bool) -> Self {
        self.ok &= !fails;
        self
    }
}

pub fn health(world: &World) -> Health {
    let spec = &world.cluster.spec;
    let mut checks = vec![check_nodes(world)];
    if spec.pools.iter().any(|pool| group_of(pool).is_some()) {
        checks.push(check_groups(world));
    }
    if spec.talos.is_some() {
        // An imported cluster to which the hub has added only workers has no control plane that the hub can ask.
        if world.progress.formation != Formation::Imported
            || world.control_planes().next().is_some()
        {
            checks.extend([
                check_etcd(world),
                check_kubernetes(world),
                check_ready(world),
            ]);
        }
        checks.push(check_rollout(world));
    }
    Health {
        checks,
        is_stopped: world.progress.stop.is_some(),
    }
}

fn about(subject: &str, problem: impl std::fmt::Display) -> Diagnostic {
    format!("{subject}: {problem}").into()
}

fn check_nodes(world: &World) -> Check {
    let spec = &world.cluster.spec;
    let named: Vec<&str> = spec
        .pools
        .iter()
        .flat_map(|pool| &pool.nodes)
        .map(|named| named.name.as_str())
        .collect();
    let is_named: HashSet<&str> = named.iter().copied().collect();
    let has_control_plane = world
        .nodes
        .iter()
        .any(|node| node.is_control_plane() && node.record.state.is_admitted());
    // Anyone with a token can be pending, so that is a fault only of a node that the cluster cannot do without.
    let is_expected = |Node { record, .. }: &&Node| match record.state {
        NodeState::Pending => {
            is_named.contains(record.name.as_str())
                || (record.role == Role::ControlPlane && !has_control_plane)
        }
        _ if record.progress.departure.is_some() => false,
        state => state.is_admitted(),
    };
    let expected: Vec<&Node> = world.nodes.iter().filter(is_expected).collect();
    let joined: HashSet<&str> = expected
        .iter()
        .map(|node| node.record.name.as_str())
        .collect();
    let absent: Vec<&str> = named
        .into_iter()
        .filter(|name| !joined.contains(name))
        .collect();

    let mut problems: Vec<Diagnostic> = expected
        .iter()
        .filter_map(|node| Some(node_problem(world, node)?.about(&node.record.name)))
        .collect();
    problems.extend(
        absent
            .iter()
            .map(|name| about(name, "it is in the file, and has not joined")),
    );
    let all = expected.len() + absent.len();
    let well = if spec.talos.is_some() {
        "configured and healthy"
    } else {
        "up"
    };
    let mut summary = format!("{} of {all} {well}", all - problems.len());
    if let count @ 1.. = world
        .nodes
        .iter()
        .filter(|node| node.record.state == NodeState::Pending)
        .count()
    {
        summary += &format!(", {count} pending");
    }
    let departures = departure::plan(world);
    if departures.unfinished > 0 {
        summary += &format!(", {} to leave", departures.unfinished);
        problems.extend(departures.waits.into_iter().map(Into::into));
        for Node { record, .. } in &world.nodes {
            if let Some(departure) = &record.progress.departure {
                let why = departure.trouble.as_ref().unwrap_or(&departure.why);
                problems.push(about(&record.name, format_args!("it is leaving: {why}")));
            }
        }
    }
    if all == 0 {
        problems.push("no node has joined; `postern nodes list --refused` may say why".into());
    }
    Check::new(CheckKind::Nodes, summary, problems).failing_if(departures.unfinished > 0)
}

fn node_problem(world: &World, node: &Node) -> Option<Diagnostic> {
    let record = &node.record;
    Some(match record.state {
        NodeState::Pending => format!(
            "it waits for `postern nodes approve {}`: {}",
            record.name, record.reason
        )
        .into(),
        // A stock WireGuard peer has no agent.
        _ if record.role == Role::Host && record.enrolment_key.is_some() && !node.is_connected => {
            NodeError::NotConnected.to_string().into()
        }
        _ if record.role == Role::Host && node.has_way_out => return None,
        _ if record.role == Role::Host => "it has no tunnel".into(),
        NodeState::Approved if node.is_control_plane() && !record.progress.may_join => {
            let obstacle = etcd::admit(world)?
                .err()
                .map(|why| format!(": {why}"))
                .unwrap_or_default();
            format!("it gets its config once etcd can take it{obstacle}").into()
        }
        NodeState::Approved => node
            .agent_status
            .clone()
            .unwrap_or_else(|| "it has no config yet, and is not connected".into()),
        _ => first_start::describe(world, node)
            .or_else(|| node.problem())?
            .into(),
    })
}

fn check_groups(world: &World) -> Check {
    let groups = match &world.cloud.groups {
        Ok(groups) => groups,
        Err(why) => {
            return Check::new(
                CheckKind::Groups,
                "not listed",
                vec![why.to_string().into()],
            );
        }
    };
    let mut problems = Vec::new();
    for name in world.cluster.spec.pools.iter().filter_map(group_of) {
        if world.cloud.group(&name).is_none() {
            problems.push(about(&name, "there is no such group"));
        }
    }
    for group in groups {
        if let Some(flaw) = group.flaw {
            problems.push(about(
                &group.name,
                format_args!("it {flaw}, so its instances are refused"),
            ));
        }
        if let Some(why) = group.launch_failure.as_deref().and_then(sanitize) {
            problems.push(about(
                &group.name,
                format_args!("it cannot launch an instance: {why}"),
            ));
        }
    }
    for reply in hook_replies(world) {
        problems.push(about(
            &reply.instance,
            format_args!("its hook is open: {}", reply.why),
        ));
    }

    let known: HashSet<&InstanceId> = world
        .nodes
        .iter()
        .filter(|node| node.stays())
        .filter_map(|node| node.record.instance_id())
        .collect();
    let in_service = groups
        .iter()
        .flat_map(|group| &group.instances)
        .filter(|(_, stage)| *stage == Stage::InService);
    let (nodes, strangers): (Vec<_>, Vec<_>) = in_service.partition(|(id, _)| known.contains(id));
    let wanted: usize = groups.iter().map(|group| world.size_of(group)).sum();
    let is_short = nodes.len() < wanted;
    if is_short {
        problems.extend(
            strangers
                .iter()
                .map(|(id, _)| about(id, "it is in service, and has not been admitted")),
        );
    }
    let summary = format!("{} of {wanted} instances are nodes in service", nodes.len());
    Check::new(CheckKind::Groups, summary, problems).failing_if(is_short)
}

fn check_etcd(world: &World) -> Check {
    if let Some(next) = bootstrap::plan(world) {
        let wait = next.map_or_else(
            |why| why,
            |step| format!("etcd is starting on {}", step.node.name),
        );
        let problems = [wait.into()]
            .into_iter()
            .chain(world.progress.trouble.clone())
            .collect();
        return Check::new(CheckKind::Etcd, "not bootstrapped", problems);
    }
    let members = match &world.etcd {
        Ok(members) => members,
        Err(why) => {
            let problems = vec![why.to_string().into(), etcd::QUORUM_ADVICE.into()];
            return Check::new(CheckKind::Etcd, "no quorum, or no answer", problems);
        }
    };
    let mut problems = Vec::new();
    for member in members {
        if member.is_learner {
            problems.push(about(&member.name, "it is still joining"));
        } else if !member.is_healthy {
            problems.push(about(&member.name, "it is not healthy"));
        }
    }
    for node in world.control_planes().filter(|node| node.stays()) {
        let id = node.seen.as_ref().ok().and_then(|seen| seen.member_id);
        if !members
            .iter()
            .any(|member| id.map_or(member.name == node.record.name, |id| id == member.id))
        {
            problems.push(about(&node.record.name, "it is not a member"));
        }
    }
    let voters = members.iter().filter(|member| !member.is_learner);
    let all = voters.clone().count();
    let healthy = voters.filter(|member| member.is_healthy).count();
    let quorum = if healthy > all / 2 { "with" } else { "without" };
    Check::new(
        CheckKind::Etcd,
        format!("{healthy} of {all} members healthy, {quorum} quorum"),
        problems,
    )
}

fn check_kubernetes(world: &World) -> Check {
    let api_problem = |node: &Node| {
        let why = node
            .seen
            .as_ref()
            .and_then(|seen| seen.api_server.as_ref())
            .err()?;
        Some(about(&node.record.name, why))
    };
    let controller_problem = |node: &Node| {
        let controller = node.seen.as_ref().ok()?.failing_controller?;
        Some(about(
            &node.record.name,
            format_args!("its {controller} is not ready"),
        ))
    };
    let all = world.control_planes().count();
    let mut problems: Vec<Diagnostic> = world.control_planes().filter_map(api_problem).collect();
    let summary = format!("API up on {} of {all} control planes", all - problems.len());
    problems.extend(world.control_planes().filter_map(controller_problem));
    if problems.is_empty() && !world.progress.access_is_granted {
        problems.push(
            if all == 0 {
                "there is no control plane"
            } else {
                "users' roles are not bound yet"
            }
            .into(),
        );
    }
    Check::new(CheckKind::Kubernetes, summary, problems).failing_if(all == 0)
}

fn check_ready(world: &World) -> Check {
    let is_a_node =
        |node: &&Node| node.record.state == NodeState::Configured && node.record.role != Role::Host;
    let nodes: Vec<&Node> = world.nodes.iter().filter(is_a_node).collect();
    let problem = |node: &&Node| match &node.in_kubernetes {
        Some(found) if found.ready => None,
        Some(found) => Some(about(
            &node.record.name,
            sanitize(&found.message).unwrap_or("it is not Ready".into()),
        )),
        None => Some(about(&node.record.name, "it has no Node object")),
    };
    let mut problems: Vec<Diagnostic> = nodes.iter().filter_map(problem).collect();
    let summary = format!(
        "{} of {} nodes Ready",
        nodes.len() - problems.len(),
        nodes.len()
    );
    if !world
        .control_planes()
        .any(|node| node.condition().serves_api)
    {
        problems = vec!["there is no API to ask".into()];
    }
    Check::new(CheckKind::Ready, summary, problems)
}

fn check_rollout(world: &World) -> Check {
    let progress = &world.progress;
    if let Some(RolloutStop { node, why }) = &progress.stop {
        let advice = "mend the file or the node, or remove the node; the next `postern apply` goes on from here";
        return Check::new(
            CheckKind::Rollout,
            format!("stopped at {node}"),
            vec![why.about(node), advice.into()],
        );
    }
    let plan = rollout::plan(world);
    let has_manifests_due =
        !progress.manifests_are_current && world.control_planes().next().is_some();
    let has_marks_due = |node: &Node| node.in_kubernetes.is_some() && marks::are_due(world, node);
    let summary = match plan.unfinished {
        0 if world.nodes.iter().any(has_marks_due) => "labels and taints to set".into(),
        0 if has_manifests_due => "manifests to apply".into(),
        0 => return Check::new(CheckKind::Rollout, "nothing to change", Vec::new()),
        1 => "1 node to change".into(),
        count => format!("{count} nodes to change"),
    };
    let trouble = progress
        .trouble
        .clone()
        .filter(|_| progress.formation.is_done());
    let problems = plan
        .waits
        .into_iter()
        .map(Into::into)
        .chain(trouble)
        .collect();
    Check::new(CheckKind::Rollout, summary, problems).failing_if(true)
}
