//! One run, from taking on the role to storing how it ended.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, bail};
use postern_aws::{Account, Bucket};
use postern_cluster::{Infra, Role};
use postern_infra::{Killed, Tofu, Workspace};
use postern_os::clock::now;
use postern_proto::Backoff;
use serde_json::Value;
use tokio::sync::watch;

use crate::Core;
use crate::error::{Error, Result};
use crate::store::{Actor, ClusterRecord, Formation, InfraRecord, Recipe, RunEnd, RunKind, RunRecord, SavedPlan, Tx};

pub struct Run {
    pub core: Arc<Core>,
    pub cluster: Arc<ClusterRecord>,
    pub record: RunRecord,
    pub job: Job,
    pub output: File,
    pub stop: watch::Receiver<bool>,
}

pub enum Job {
    Plan {
        recipe: Recipe,
        destroys: bool,
    },
    /// Of the plan that is in the workspace.
    Apply {
        destroys: bool,
    },
    Drift(Recipe),
}

#[derive(Clone)]
enum Outcome {
    Planned(SavedPlan, Vec<String>),
    Applied(BTreeMap<String, Value>),
    Destroyed,
    Compared(Vec<String>),
}

impl Run {
    pub async fn carry_out(mut self) {
        let outcome = self.attempt().await;
        let error = outcome.as_ref().err().map(|cause| format!("{cause:#}"));
        let was_interrupted = outcome.as_ref().is_err_and(|cause| *self.stop.borrow() || cause.is::<Killed>());
        let (cluster, run) = (self.cluster.spec.name.clone(), self.record.number);
        match &error {
            Some(error) => tracing::error!(cluster, run, "the {} failed: {error}", self.record.kind.name()),
            None => tracing::info!(cluster, run, "the {} succeeded", self.record.kind.name()),
        }
        self.record.end = Some(RunEnd { at: now(), was_interrupted, error });
        // Whatever of OpenTofu's may linger, it is no longer at work.
        let _ = self.output.unlock();
        let (outcome, mut backoff) = (outcome.ok(), Backoff::default());
        while let Err(cause) = self.store(outcome.clone()).await {
            tracing::error!(cluster, run, "cannot record the end of the run: {cause}");
            if *self.stop.borrow() || !matches!(cause, Error::TryAgain(_)) {
                break;
            }
            backoff.wait().await;
        }
    }

    async fn attempt(&self) -> anyhow::Result<Outcome> {
        let (runner, spec) = (&self.core.infra, &self.cluster.spec);
        let (infra, aws) = spec.infra.as_ref().zip(spec.aws.as_ref()).context("its file has no `infra` section")?;
        let session = format!("postern-{}-{}", spec.name, self.record.number);
        let token = self.core.web_identity_token().await?;
        let account = Account::assume(&aws.account, &aws.region, &runner.settings.role, &session, token).await?;
        let bucket = account.bucket().await?;
        // Another hub's cluster of the same name is another cluster.
        let key = format!("clusters/{}/{}.tfstate", &self.core.pin.to_string()["sha256:".len()..][..12], spec.name);
        self.free_lock(&bucket, &key).await?;

        let (program, provider_cache) = (&runner.settings.tofu, &runner.dir.join("providers"));
        let tofu = &Tofu { program, account: &account, provider_cache, output: &self.output, stop: self.stop.clone() };
        let [planning, comparing] =
            ["plan", "drift"].map(|name| Workspace { tofu, dir: runner.folder(&spec.name).join(name) });
        match &self.job {
            Job::Plan { recipe: Recipe { module, variables }, destroys } => {
                let zones = if *destroys { infra.zones.clone() } else { account.zones().await? };
                if let Some(zone) = infra.zones.iter().find(|zone| !zones.contains(zone)) {
                    bail!("the account has no zone {zone}; it has {}", zones.join(", "));
                }

                self.say(&format!("Module version {}, with its state at s3://{}/{key}", module.version, bucket.name));
                planning.init(module, variables, &bucket.name, &key).await?;
                let plan = planning.plan(*destroys).await?;
                let replaces = if *destroys { Vec::new() } else { plan.uproots(&self.control_groups().await?) };
                let recipe = Recipe { module: planning.pin(module.clone()), variables: variables.clone() };
                let saved = SavedPlan { run: self.record.number, recipe, destroys: *destroys, replaces };
                Ok(Outcome::Planned(saved, plan.changes().map(ToString::to_string).collect()))
            }
            Job::Apply { destroys: true } => planning.apply().await.map(|()| Outcome::Destroyed),
            Job::Apply { destroys: false } => {
                planning.apply().await?;
                Ok(Outcome::Applied(planning.outputs().await?))
            }
            Job::Drift(Recipe { module, variables }) => {
                planning.send_unsent_state().await?;
                comparing.init(module, variables, &bucket.name, &key).await?;
                Ok(Outcome::Compared(comparing.plan(false).await?.changes().map(ToString::to_string).collect()))
            }
        }
    }

    /// Only one that was taken during a run of this hub's that did not end well. A person may hold it too.
    async fn free_lock(&self, bucket: &Bucket, key: &str) -> anyhow::Result<()> {
        const CLOCKS_DIFFER_BY: i64 = 5;
        let key = format!("{key}.tflock");
        let Some(lock) = bucket.find(&key).await? else { return Ok(()) };
        let took_it = |run: &RunRecord| {
            let end = run.end.as_ref().filter(|end| end.was_interrupted || end.error.is_some());
            end.is_some_and(|end| {
                (run.started_at - CLOCKS_DIFFER_BY..=end.at + CLOCKS_DIFFER_BY).contains(&lock.written_at)
            })
        };
        if let Some(run) =
            self.core.store.read().await?.runs(&self.cluster.spec.name, 50).await?.into_iter().find(took_it)
        {
            self.say(&format!("Freeing the state's lock, which run {} left behind", run.number));
            bucket.delete(&key, None).await?;
        }
        Ok(())
    }

    /// As they were last applied, since the file may have renamed the pool.
    async fn control_groups(&self) -> Result<Vec<String>> {
        let name = &self.cluster.spec.name;
        let applied = self.core.store.read().await?.infra(name).await?.applied;
        let earlier = applied
            .iter()
            .filter_map(|applied| Some(Infra::group_name(name, applied.variables["control"]["name"].as_str()?)));
        let pools = self.cluster.spec.pools.iter().filter(|pool| pool.role == Role::ControlPlane);
        Ok(pools.filter_map(|pool| pool.asg.clone()).chain(earlier).collect())
    }

    async fn store(&mut self, outcome: Option<Outcome>) -> Result<()> {
        let (mut tx, name) = (self.core.store.write().await?, &self.cluster.spec.name);
        let mut infra = tx.infra(name).await?;
        match outcome {
            Some(Outcome::Planned(plan, changes)) => {
                (self.record.changes, self.record.replaces) = (changes, plan.replaces.clone());
                infra.plan = Some(plan);
            }
            Some(Outcome::Applied(outputs)) => {
                infra = InfraRecord { outputs, drift: Vec::new(), checked_at: now(), ..infra }
            }
            Some(Outcome::Compared(drift)) => {
                self.record.changes.clone_from(&drift);
                infra = InfraRecord { drift, checked_at: now(), ..infra };
            }
            Some(Outcome::Destroyed) => {
                infra = InfraRecord::default();
                forget_instances(&mut tx, name).await?;
            }
            None => {}
        }
        tx.save_infra(name, &infra).await?;
        tx.save_run(name, &self.record).await?;
        if self.record.kind == RunKind::Apply {
            let detail = format!("run {} {}", self.record.number, super::view::run(&self.record).state);
            tx.audit(&Actor::new("hub", None), "apply ended", name, &detail).await?;
        }
        tx.commit().await
    }

    fn say(&self, line: &str) {
        let _ = writeln!(&self.output, "{line}");
    }
}

/// Their groups are gone. If those held every control plane, the next apply makes a new cluster.
async fn forget_instances(tx: &mut Tx, cluster: &str) -> Result<()> {
    let groups = Infra::group_name(cluster, "");
    let nodes = tx.nodes(Some(cluster)).await?.into_iter();
    let (gone, kept): (Vec<_>, Vec<_>) =
        nodes.partition(|node| node.instance.as_ref().is_some_and(|it| it.group.starts_with(&groups)));
    for node in gone {
        tx.audit(&Actor::new("hub", None), "forgotten", &node.id, "its group was destroyed").await?;
        tx.forget_node(&node).await?;
    }
    let has_formed_itself = tx.progress(cluster).await?.formation != Formation::Imported;
    if has_formed_itself && kept.iter().all(|node| node.role != Role::ControlPlane) {
        tx.save_progress(cluster, &Default::default()).await?;
    }
    Ok(())
}
