//! What a cluster's loop does beside its steps: it answers lifecycle hooks, and raises alerts.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use postern_aws::{Stage, Verdict};

use super::hooks::{self, Reply};
use super::members;
use super::world::World;
use crate::error::Result;
use crate::store::{Actor, Alert, Cause, State};
use crate::{Core, cloud};

/// Auto Scaling throttles early, and the next pass is soon.
const ANSWERS_IN_A_PASS: usize = 40;
/// For the listing to show that a hook was completed.
const SECONDS_TO_SHOW: i64 = 10;
/// Most replacements are approved sooner.
const SECONDS_PENDING: i64 = 10;
/// Longer than a reboot takes.
const SECONDS_AT_RISK: i64 = 5 * 60;

/// What is lost with a restart, at the cost of a call or an alert that is made again.
#[derive(Default)]
pub struct Memory {
    /// By instance: the last answer, and when.
    answered: HashMap<String, (Stage, Verdict, i64)>,
    raised: HashSet<Alert>,
    at_risk_since: Option<i64>,
    /// Until then an alert from before a restart may be open.
    is_known_safe: bool,
}

impl Core {
    pub(super) async fn answer_hooks(&self, world: &World, memory: &mut Memory) -> Result<()> {
        let (mut replies, name) = (hooks::plan(world), &world.cluster.spec.name);
        memory.answered.retain(|id, _| world.cloud.stages.contains_key(id));
        let hook = |reply: &Reply| world.cloud.hooks.get(&reply.group)?.1.iter().find(|hook| hook.stage == reply.stage);
        let last = |reply: &Reply| {
            memory
                .answered
                .get(&reply.instance)
                .filter(|last| (last.0, last.1) == (reply.stage, reply.verdict))
                .map(|last| last.2)
        };
        replies.retain(|reply| {
            let pause =
                hook(reply).map(|hook| if reply.verdict == Verdict::Hold { hook.seconds / 5 } else { SECONDS_TO_SHOW });
            pause.is_some_and(|pause| last(reply).is_none_or(|at| world.now - at >= pause))
        });
        replies.sort_by_key(|reply| (reply.verdict == Verdict::Hold, last(reply)));
        replies.truncate(ANSWERS_IN_A_PASS);
        let Some(access) = cloud::access(&world.cluster.spec).filter(|_| !replies.is_empty()) else { return Ok(()) };

        let mut tx = self.write_as_leader().await?;
        let mut progress = tx.progress(name).await?;
        for reply @ Reply { instance, why, .. } in
            replies.iter().filter(|reply| reply.verdict != Verdict::Hold && last(reply).is_none())
        {
            let action = match (reply.verdict, reply.stage) {
                (Verdict::Abandon, _) => "launch abandoned",
                (_, Stage::AtLaunchHook) => "launch hook completed",
                _ => "terminate hook completed",
            };
            tx.audit(&Actor::new("hub", None), action, reply.node_id.as_ref().unwrap_or(instance), why).await?;
            tracing::info!(instance, cluster = name, "{action}: {why}");
            let has_launched = (reply.stage, reply.verdict) == (Stage::AtLaunchHook, Verdict::Continue);
            let pool = world.cluster.spec.pools.iter().find(|pool| pool.asg.as_ref() == Some(&reply.group));
            if has_launched && pool.is_some_and(|pool| progress.abandoned.remove(&pool.name).is_some()) {
                tx.save_progress(name, &progress).await?;
            }
            if let Some(pool) = &reply.counts_against {
                progress.abandoned.entry(pool.clone()).or_default().insert(instance.clone());
                tx.save_progress(name, &progress).await?;
                tx.raise(
                    &Alert::new("launch_failed", name, instance),
                    &format!("instance {instance} is abandoned: {why}"),
                )
                .await?;
            }
        }
        tx.commit().await?;

        let groups = &self.aws.groups(&access).await?;
        let mut calls = Vec::new();
        for (reply, hook) in replies.iter().filter_map(|reply| Some((reply, hook(reply)?))) {
            calls.push(async move {
                (reply, groups.answer(&reply.group, &hook.name, &reply.instance, reply.verdict).await)
            });
        }
        for (reply, outcome) in join_all(calls).await {
            // One that failed waits its turn too, or it would crowd out the heartbeats.
            memory.answered.insert(reply.instance.clone(), (reply.stage, reply.verdict, world.now));
            if let Err(cause) = outcome {
                tracing::warn!(instance = reply.instance, cluster = name, "{cause}");
            }
        }
        Ok(())
    }

    /// `has_asked` is whether the nodes were asked in this pass.
    pub(super) async fn raise_alerts(&self, world: &World, has_asked: bool, memory: &mut Memory) -> Result<()> {
        let name = &world.cluster.spec.name;
        let mut alerts = Vec::new();
        for node in &world.nodes {
            let record = &node.record;
            if record.state == State::Pending && world.now - record.created_at >= SECONDS_PENDING {
                let message = format!("node {} waits for approval: {}", record.name, record.reason);
                alerts
                    .push((Alert::new("node_pending", name, &format!("{}/{}", record.id, record.generation)), message));
            }
            let event =
                node.seen.as_ref().ok().and_then(|seen| seen.trouble.as_ref()).map_or("", |trouble| &trouble.event);
            let pulls = node.denied.iter().filter(|host| event.contains(*host));
            alerts.extend(pulls.map(|host| crate::alerts::denied_registry(name, host, &record.name)));
        }

        let (quorum, risk) = (Alert::new("quorum_at_risk", name, ""), members::risk(world));
        let is_over = has_asked && !std::mem::replace(&mut memory.is_known_safe, risk.is_none()) && risk.is_none();
        if has_asked {
            memory.at_risk_since = risk.as_ref().and(memory.at_risk_since.or(Some(world.now)));
        }
        let has_died = world
            .with_keys()
            .any(|node| node.record.progress.departure.as_ref().is_some_and(|it| it.cause == Cause::Dead));
        let is_lasting = memory.at_risk_since.is_some_and(|since| has_died || world.now - since >= SECONDS_AT_RISK);
        alerts.extend(risk.filter(|_| has_asked && is_lasting).map(|why| (quorum.clone(), why)));

        let all = alerts.iter().map(|(alert, _)| alert.clone()).collect();
        alerts.retain(|(alert, _)| !memory.raised.contains(alert));
        if is_over || !alerts.is_empty() {
            let mut tx = self.write_as_leader().await?;
            for (alert, message) in &alerts {
                tx.raise(alert, message).await?;
            }
            if is_over {
                tx.resolve(&quorum).await?;
            }
            tx.commit().await?;
        }
        memory.raised = all;
        Ok(())
    }
}
