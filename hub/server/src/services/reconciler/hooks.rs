//! Answers the cloud's lifecycle hooks.

use std::collections::HashMap;

use futures_util::future::join_all;
use postern_cloud::{Hook, HookVerdict, InstanceId, Stage};
use postern_model::{Actor, Alert, AlertKind, AuditAction, Timestamp, cloud_scope, pool_of_group};
use postern_planner::{HookReply, World, hook_replies};
use postern_store::LeaderTx;

use crate::base::coordination::Coordination;
use crate::base::error::Result;
use crate::shared::cloud_cache::CloudCache;

/// Auto Scaling throttles early, and the next pass is soon.
const ANSWERS_IN_A_PASS: usize = 40;
/// How long a listing may take to show that a hook was completed.
const SECONDS_TO_SHOW: i64 = 10;

/// The last answer for each instance.
#[derive(Default)]
pub struct AnsweredHooks(HashMap<InstanceId, LastAnswer>);

struct LastAnswer {
    stage: Stage,
    verdict: HookVerdict,
    at: Timestamp,
}

impl AnsweredHooks {
    pub async fn answer(
        &mut self,
        coordination: &Coordination,
        cloud: &CloudCache,
        world: &World,
    ) -> Result<()> {
        let due = self.due(cloud, world);
        let Some(scope) = cloud_scope(&world.cluster.spec).filter(|_| !due.is_empty()) else {
            return Ok(());
        };
        let Some(hooks) = cloud.clouds.get(scope.provider)?.hooks() else {
            return Ok(());
        };

        let mut tx = coordination.write_as_leader().await?;
        for (reply, _) in &due {
            if reply.verdict != HookVerdict::Hold && self.last_given(reply).is_none() {
                record(&mut tx, world, reply).await?;
            }
        }
        tx.commit().await?;

        let calls = due.iter().map(|(reply, hook)| {
            hooks.answer(&scope, &reply.group, hook, &reply.instance, reply.verdict)
        });
        let outcomes = join_all(calls).await;
        for (
            (
                HookReply {
                    instance,
                    stage,
                    verdict,
                    ..
                },
                _,
            ),
            outcome,
        ) in due.into_iter().zip(outcomes)
        {
            if let Err(cause) = outcome {
                tracing::warn!(%instance, cluster = %world.cluster.name, "{cause}");
            }
            // An answer that failed waits its turn too, or it would crowd out the heartbeats.
            self.0.insert(
                instance,
                LastAnswer {
                    stage,
                    verdict,
                    at: world.now,
                },
            );
        }
        Ok(())
    }

    /// The replies to send in this pass. Verdicts come before heartbeats, and the longest waiting first.
    fn due(&mut self, cloud: &CloudCache, world: &World) -> Vec<(HookReply, Hook)> {
        self.0.retain(|id, _| world.cloud.stages.contains_key(id));
        let with_hook = |reply: HookReply| {
            cloud
                .hook(&world.cluster.name, &reply.group, reply.stage)
                .map(|hook| (reply, hook))
        };
        let mut due: Vec<_> = hook_replies(world)
            .into_iter()
            .filter_map(with_hook)
            .collect();
        due.retain(|(reply, hook)| {
            let pause = if reply.verdict == HookVerdict::Hold {
                hook.seconds / 5
            } else {
                SECONDS_TO_SHOW
            };
            self.last_given(reply)
                .is_none_or(|at| world.now - at >= pause)
        });
        due.sort_by_key(|(reply, _)| (reply.verdict == HookVerdict::Hold, self.last_given(reply)));
        due.truncate(ANSWERS_IN_A_PASS);
        due
    }

    /// When this very answer was last given.
    fn last_given(&self, reply: &HookReply) -> Option<Timestamp> {
        let last = self.0.get(&reply.instance)?;
        (last.stage == reply.stage && last.verdict == reply.verdict).then_some(last.at)
    }
}

/// Stores a verdict before it is sent.
async fn record(tx: &mut LeaderTx, world: &World, reply: &HookReply) -> Result<()> {
    let HookReply { instance, why, .. } = reply;
    let name = &world.cluster.name;
    let action = match (reply.verdict, reply.stage) {
        (HookVerdict::Abandon, _) => AuditAction::LaunchAbandoned,
        (_, Stage::AtLaunchHook) => AuditAction::LaunchHookCompleted,
        _ => AuditAction::TerminateHookCompleted,
    };
    tx.audit(
        &Actor::Hub,
        action,
        reply.node_id.as_deref().unwrap_or(instance),
        why,
    );
    tracing::info!(%instance, cluster = %name, "{action}: {why}");
    let mut progress = tx.progress(name).await?;
    let pool = pool_of_group(&world.cluster.spec, &reply.group);
    if action == AuditAction::LaunchHookCompleted
        && pool.is_some_and(|pool| progress.abandoned.remove(&pool.name).is_some())
    {
        tx.save_progress(name, &progress).await?;
    }
    if let Some(pool) = &reply.counts_against {
        progress
            .abandoned
            .entry(pool.clone())
            .or_default()
            .insert(instance.clone());
        tx.save_progress(name, &progress).await?;
        let alert = Alert::new(AlertKind::LaunchFailed, name, instance);
        tx.raise(&alert, &format!("instance {instance} is abandoned: {why}"))
            .await?;
    }
    Ok(())
}
