//! `postern health`: each part of a cluster by itself, and what is in the way.

use std::collections::HashSet;

use postern_aws::Stage;
use postern_cluster::Role;
use postern_proto::v1::{Check, Health};

use super::world::{Node, World};
use super::{bootstrap, departure, hooks, members, rollout};
use crate::Core;
use crate::error::Result;
use crate::store::{Actor, Formation, State, Stop};

const PROBLEMS_SHOWN: usize = 20;

impl Core {
    pub async fn health(&self, actor: &Actor, cluster: &str) -> Result<Health> {
        let mut world = self.recall(cluster, &HashSet::new()).await?;
        self.observe(&mut world, true).await?;

        let mut checks = vec![self.check_nodes(&world)];
        checks.extend(world.cluster.spec.pools.iter().any(|pool| pool.asg.is_some()).then(|| check_groups(&world)));
        if world.cluster.spec.talos.is_some() {
            // An imported cluster to which the hub has added only workers gives it nobody to ask.
            if world.progress.formation != Formation::Imported || world.control_planes().next().is_some() {
                checks.extend([check_etcd(&world), check_kubernetes(&world), check_ready(&world)]);
            }
            checks.push(check_rollout(&world));
        }
        checks.iter_mut().flat_map(|check| &mut check.problems).for_each(|line| actor.redact(line));
        let (healthy, stopped) = (checks.iter().all(|check| check.ok), world.progress.stop.is_some());
        Ok(Health { cluster: cluster.into(), healthy, checks, stopped })
    }

    fn check_nodes(&self, world: &World) -> Check {
        let spec = &world.cluster.spec;
        let has_none = !world.nodes.iter().any(|node| node.is_control_plane() && node.record.state.is_admitted());
        // Anyone with a token can be pending, so that is a fault only of a node that the cluster cannot do without.
        let is_expected = |Node { record, .. }: &&Node| match record.state {
            State::Pending => {
                spec.named_node(&record.name).is_some() || (record.role == Role::ControlPlane && has_none)
            }
            _ if record.progress.departure.is_some() => false,
            state => state.is_admitted() && (record.role != Role::Host || spec.talos.is_none()),
        };
        let problem = |node: &Node| {
            let (record, agent) = (&node.record, self.presence.agents.get(&node.record.id));
            let why = match record.state {
                State::Pending => format!("it waits for `postern nodes approve {}`: {}", record.name, record.reason),
                _ if record.role == Role::Host => (!node.has_way_out).then(|| "it has no tunnel".to_owned())?,
                State::Approved if node.is_control_plane() && !record.progress.may_join => {
                    format!(
                        "it gets its config once etcd can take it{}",
                        members::admit(world)?.err().map(|why| format!(": {why}")).unwrap_or_default()
                    )
                }
                State::Approved => agent
                    .and_then(|agent| agent.status.clone())
                    .unwrap_or("it has no config yet, and is not connected".into()),
                _ => node.ailment()?,
            };
            Some(format!("{}: {why}", record.name))
        };
        let expected: Vec<&Node> = world.nodes.iter().filter(is_expected).collect();
        let named = spec.pools.iter().flat_map(|pool| &pool.nodes).map(|named| &named.name);
        let absent: Vec<_> = named.filter(|name| expected.iter().all(|node| node.record.name != **name)).collect();

        let mut problems: Vec<String> = expected.iter().filter_map(|node| problem(node)).collect();
        problems.extend(absent.iter().map(|name| format!("{name}: it is in the file, and has not joined")));
        let (all, what) =
            (expected.len() + absent.len(), if spec.talos.is_some() { "configured and healthy" } else { "up" });
        let mut summary = format!("{} of {all} {what}", all - problems.len());
        if let count @ 1.. = world.nodes.iter().filter(|node| node.record.state == State::Pending).count() {
            summary += &format!(", {count} pending");
        }
        let departures = departure::plan(world);
        if departures.unfinished > 0 {
            summary += &format!(", {} to leave", departures.unfinished);
            problems.extend(departures.waits);
            let going = world
                .nodes
                .iter()
                .filter_map(|node| Some((&node.record.name, node.record.progress.departure.as_ref()?)));
            problems.extend(
                going.map(|(name, it)| format!("{name}: it is leaving: {}", it.trouble.as_ref().unwrap_or(&it.why))),
            );
        }
        problems.extend((all == 0).then(|| "no node has joined; `postern nodes list --refused` may say why".into()));
        Check { ok: problems.is_empty() && departures.unfinished == 0, ..check("nodes", summary, problems) }
    }
}

fn check_groups(world: &World) -> Check {
    let groups = match &world.cloud.groups {
        Ok(groups) => groups,
        Err(why) => return check("groups", "not listed".into(), vec![why.clone()]),
    };
    let named = world.cluster.spec.pools.iter().flat_map(|pool| &pool.asg);
    let mut problems: Vec<String> = named
        .filter(|name| world.cloud.group(name).is_none())
        .map(|name| format!("{name}: there is no such group"))
        .collect();
    problems.extend(
        groups
            .iter()
            .filter(|group| group.has_warm_pool)
            .map(|group| format!("{}: it has a warm pool, so its instances are refused", group.name)),
    );
    problems
        .extend(hooks::plan(world).iter().map(|reply| format!("{}: its hook is open: {}", reply.instance, reply.why)));

    let known: HashSet<&str> =
        world.nodes.iter().filter(|node| node.stays()).filter_map(|node| node.record.instance_id()).collect();
    let in_service = groups.iter().flat_map(|group| &group.instances).filter(|(_, stage)| *stage == Stage::InService);
    let (nodes, strangers): (Vec<_>, Vec<_>) = in_service.partition(|(id, _)| known.contains(id.as_str()));
    let wanted: usize = groups.iter().map(|group| group.desired).sum();
    let is_short = nodes.len() < wanted;
    problems.extend(
        strangers
            .iter()
            .filter(|_| is_short)
            .map(|(id, _)| format!("{id}: it is in service, and has not been admitted")),
    );
    let summary = format!("{} of {wanted} instances are nodes in service", nodes.len());
    Check { ok: problems.is_empty() && !is_short, ..check("groups", summary, problems) }
}

fn check_etcd(world: &World) -> Check {
    if let Some(next) = bootstrap::plan(world) {
        let wait = next.map_or_else(|why| why, |step| format!("etcd is starting on {}", step.node.name));
        return check(
            "etcd",
            "not bootstrapped".into(),
            [wait].into_iter().chain(world.progress.trouble.clone()).collect(),
        );
    }
    let members = match &world.etcd {
        Ok(members) => members,
        Err(why) => {
            return check("etcd", "no quorum, or no answer".into(), vec![why.clone(), members::QUORUM_ADVICE.into()]);
        }
    };
    let voters = members.iter().filter(|member| !member.is_learner);
    let (all, healthy) = (voters.clone().count(), voters.filter(|member| member.is_healthy).count());
    let ailing = members.iter().filter(|member| member.is_learner || !member.is_healthy);
    let mut problems: Vec<String> = ailing
        .map(|it| format!("{}: {}", it.name, if it.is_learner { "it is still joining" } else { "it is not healthy" }))
        .collect();
    for node in world.control_planes().filter(|node| node.stays()) {
        let id = node.seen.as_ref().ok().and_then(|seen| seen.member_id);
        if !members.iter().any(|member| id.map_or(member.name == node.record.name, |id| id == member.id)) {
            problems.push(format!("{}: it is not a member", node.record.name));
        }
    }
    let quorum = if healthy > all / 2 { "with" } else { "without" };
    check("etcd", format!("{healthy} of {all} members healthy, {quorum} quorum"), problems)
}

fn check_kubernetes(world: &World) -> Check {
    let problem = |node: &Node| {
        let why = node.seen.as_ref().and_then(|seen| seen.api_server.as_ref()).err()?;
        Some(format!("{}: {why}", node.record.name))
    };
    let (all, mut problems) =
        (world.control_planes().count(), world.control_planes().filter_map(problem).collect::<Vec<_>>());
    let summary = format!("API up on {} of {all} control planes", all - problems.len());
    problems.extend(world.control_planes().filter_map(|node| {
        Some(format!("{}: its {} is not ready", node.record.name, node.seen.as_ref().ok()?.failing_controller?))
    }));
    if problems.is_empty() && !world.progress.access_is_granted {
        problems.push(if all == 0 { "there is no control plane" } else { "users' roles are not bound yet" }.into());
    }
    Check { ok: all > 0 && problems.is_empty(), ..check("kubernetes", summary, problems) }
}

fn check_ready(world: &World) -> Check {
    let nodes: Vec<&Node> = world.nodes.iter().filter(|node| node.record.state == State::Configured).collect();
    let problem = |node: &&Node| match &node.in_kubernetes {
        Some(found) if found.ready => None,
        Some(found) => Some(format!(
            "{}: {}",
            node.record.name,
            crate::enrol::claim(&found.message).unwrap_or("it is not Ready".into())
        )),
        None => Some(format!("{}: it has no Node object", node.record.name)),
    };
    let mut problems: Vec<String> = nodes.iter().filter_map(problem).collect();
    let summary = format!("{} of {} nodes Ready", nodes.len() - problems.len(), nodes.len());
    if !world.control_planes().any(|node| node.condition().serves_api) {
        problems = vec!["there is no API to ask".into()];
    }
    check("ready", summary, problems)
}

fn check_rollout(world: &World) -> Check {
    let (plan, progress) = (rollout::plan(world), &world.progress);
    if let Some(Stop { node, why }) = &progress.stop {
        let advice = "mend the file or the node, or remove the node; the next `postern apply` goes on from here";
        return check("rollout", format!("stopped at {node}"), vec![format!("{node}: {why}"), advice.into()]);
    }
    let has_manifests_due = !progress.manifests_are_current && world.control_planes().next().is_some();
    let summary = match plan.unfinished {
        0 if has_manifests_due => "manifests to apply".into(),
        0 => return check("rollout", "nothing to change".into(), Vec::new()),
        1 => "1 node to change".into(),
        count => format!("{count} nodes to change"),
    };
    let trouble = progress.trouble.clone().filter(|_| progress.formation.is_done());
    Check { ok: false, ..check("rollout", summary, plan.waits.into_iter().chain(trouble).collect()) }
}

fn check(name: &str, summary: String, mut problems: Vec<String>) -> Check {
    if let more @ 1.. = problems.len().saturating_sub(PROBLEMS_SHOWN) {
        problems.truncate(PROBLEMS_SHOWN);
        problems.push(format!("and {more} more"));
    }
    Check { name: name.into(), ok: problems.is_empty(), summary, problems }
}
