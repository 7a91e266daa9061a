//! One run, from taking on the role to storing how it ended.

use postern_os::text::printable;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use postern_cloud::{Account, Bucket, heed};
use postern_cluster::{Infra, Role, WayOut};
use postern_infra::{Edge, Killed, Module, Plan, Tofu, Workspace, cluster_needs, network_in};
use postern_model::{
    Actor, AuditAction, ClusterName, ClusterRecord, Formation, InfraRecord, Recipe, RunEnd,
    RunRecord, SavedPlan, StoredModule, cloud_scope,
};
use postern_proto::Backoff;
use postern_store::WriteTx;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

use super::InfraRuns;
use crate::base::error::{Error, Result};

/// A run's credentials last no longer.
const LONGEST_RUN: Duration = Duration::from_secs(60 * 60);
/// A cancellation comes through the store, since it may be asked of another hub.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

pub struct Run {
    pub service: Arc<InfraRuns>,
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
    /// Applies the plan that is in the workspace.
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
        let (halt, halted) = watch::channel(false);
        let outcome = tokio::select! {
            outcome = self.attempt(halted) => outcome,
            never = self.halt_when_due(&halt) => match never {},
        };
        let error = outcome.as_ref().err().map(|cause| format!("{cause:#}"));
        let was_interrupted = outcome
            .as_ref()
            .is_err_and(|cause| *halt.borrow() || cause.is::<Killed>());
        let cluster = self.cluster.spec.name.clone();
        let run = self.record.number;
        match &error {
            Some(error) => {
                tracing::error!(cluster, run, "the {} failed: {error}", self.record.kind)
            }
            None => tracing::info!(cluster, run, "the {} succeeded", self.record.kind),
        }
        self.record.end = Some(RunEnd {
            at: self.service.clock.now(),
            was_interrupted,
            error,
        });
        // Whatever of OpenTofu's may linger, it is no longer at work.
        let _ = self.output.unlock();
        let outcome = outcome.ok();
        let mut backoff = Backoff::default();
        while let Err(cause) = self.store(outcome.clone()).await {
            tracing::error!(cluster, run, "cannot record the end of the run: {cause}");
            if *self.stop.borrow() || !matches!(cause, Error::TryAgain(_)) {
                break;
            }
            backoff.wait().await;
        }
    }

    async fn halt_when_due(&self, halt: &watch::Sender<bool>) -> Infallible {
        let cancelled = async {
            while !self.cancelled_by().await.is_ok_and(|user| user.is_some()) {
                sleep(BETWEEN_LOOKS).await;
            }
        };
        let mut stop = self.stop.clone();
        let why = tokio::select! {
            _ = stop.wait_for(|stop| *stop) => "the hub is stopping",
            () = cancelled => "the run was cancelled",
            () = sleep(LONGEST_RUN) => "the run has taken an hour",
        };
        self.say(&format!("Stopping, since {why}"));
        halt.send_replace(true);
        std::future::pending().await
    }

    async fn cancelled_by(&self) -> Result<Option<String>> {
        let stored = self
            .service
            .store
            .read()
            .await?
            .run(&self.cluster.name, self.record.number)
            .await?;
        Ok(stored.and_then(|run| run.cancelled_by))
    }

    async fn attempt(&self, halted: watch::Receiver<bool>) -> anyhow::Result<Outcome> {
        let InfraRuns {
            setup,
            clouds,
            keys,
            ..
        } = &*self.service;
        let ClusterRecord { name, spec, .. } = &*self.cluster;
        let (infra, scope) = spec
            .infra
            .as_ref()
            .zip(cloud_scope(spec))
            .context("its file has no `infra` section")?;
        let session = format!("postern-{name}-{}", self.record.number);
        // Another hub's cluster of the same name is another cluster.
        let key = format!("clusters/{}/{name}.tfstate", keys.short_pin(12));
        let prepare = async {
            let account = clouds
                .get(scope.provider)?
                .assume(&scope, &setup.settings.role, &session)
                .await?;
            let bucket = account.state_bucket().await?;
            self.free_lock(&*bucket, &key).await?;
            Ok((account, bucket))
        };
        let (account, bucket) = unless_halted(halted.clone(), prepare).await?;

        let tofu = &Tofu {
            program: &setup.settings.tofu,
            account: &*account,
            provider_cache: &setup.provider_cache(),
            output: &self.output,
            stop: halted,
        };
        let [planning, comparing] = ["plan", "drift"].map(|dir| Workspace {
            tofu,
            dir: setup.folder(name).join(dir),
        });
        match &self.job {
            Job::Plan {
                recipe: Recipe { module, variables },
                destroys,
            } => {
                let zones = if *destroys {
                    infra.zones.clone()
                } else {
                    account.zones().await?
                };
                if let Some(zone) = infra.zones.iter().find(|zone| !zones.contains(zone)) {
                    bail!(
                        "the account has no zone {zone}; it has {}",
                        zones.join(", ")
                    );
                }

                self.say(&format!(
                    "Module version {}, with its state at {}/{key}",
                    module.version,
                    bucket.url()
                ));
                planning
                    .init(&to_module(module), variables, &bucket.backend(&key))
                    .await?;
                let plan = planning.plan(*destroys).await?;
                if plan.launches() {
                    unless_halted(tofu.stop.clone(), self.check(&*account, &plan)).await?;
                }
                let replaces = if *destroys {
                    Vec::new()
                } else {
                    plan.uproots(&self.control_groups().await?)
                };
                let recipe = Recipe {
                    module: to_stored(planning.pin(to_module(module))),
                    variables: variables.clone(),
                };
                let saved = SavedPlan {
                    run: self.record.number,
                    recipe,
                    destroys: *destroys,
                    replaces,
                };
                Ok(Outcome::Planned(
                    saved,
                    plan.changes().map(ToString::to_string).collect(),
                ))
            }
            Job::Apply { destroys: true } => planning.apply().await.map(|()| Outcome::Destroyed),
            Job::Apply { destroys: false } => {
                planning.apply().await?;
                Ok(Outcome::Applied(planning.outputs().await?))
            }
            Job::Drift(Recipe { module, variables }) => {
                planning.send_unsent_state().await?;
                comparing
                    .init(&to_module(module), variables, &bucket.backend(&key))
                    .await?;
                let plan = comparing.plan(false).await?;
                let mut drift: Vec<String> = plan.changes().map(ToString::to_string).collect();
                let outputs = self.service.store.read().await?.infra(name).await?.outputs;
                if let Some(network) = network_in(|name| outputs.get(name))
                    && infra.egress == WayOut::Tunnel
                {
                    let exits = account.unmanaged_exits(network).await?;
                    drift.extend(exits.iter().map(|exit| format!("! {}", printable(exit))));
                }
                Ok(Outcome::Compared(drift))
            }
        }
    }

    /// Fails for what would keep the plan's groups from launching their instances.
    async fn check(&self, account: &dyn Account, plan: &Plan) -> anyhow::Result<()> {
        let Some(mut needs) = cluster_needs(&self.cluster.spec, |name| plan.adds_group(name))
        else {
            return Ok(());
        };
        let edge = self.service.setup.edge.as_ref();
        needs.edge_network = edge.and_then(Edge::network).map(Into::into);
        let uses_gateways = self
            .cluster
            .spec
            .infra
            .as_ref()
            .is_some_and(|it| it.egress == WayOut::Tunnel);
        if uses_gateways && needs.zones.len() > 1 && edge.is_some_and(Edge::has_one_gateway) {
            self.say("warning: the edge is in one zone, and all egress would be lost with it; `postern edge upgrade --zones` adds another");
        }
        Ok(heed(&account.check(&needs).await, |line| self.say(line))?)
    }

    /// Frees the state's lock if a run of this hub's took it and did not end well. A person may hold the lock too.
    async fn free_lock(&self, bucket: &dyn Bucket, key: &str) -> anyhow::Result<()> {
        const CLOCKS_DIFFER_BY: i64 = 5;
        let Some(locked_at) = bucket.locked_at(key).await? else {
            return Ok(());
        };
        let took_it = |run: &RunRecord| {
            let end = run
                .end
                .as_ref()
                .filter(|end| end.was_interrupted || end.error.is_some());
            end.is_some_and(|end| {
                (run.started_at - CLOCKS_DIFFER_BY..=end.at + CLOCKS_DIFFER_BY).contains(&locked_at)
            })
        };
        if let Some(run) = self
            .service
            .store
            .read()
            .await?
            .runs(&self.cluster.name, 50)
            .await?
            .into_iter()
            .find(took_it)
        {
            self.say(&format!(
                "Freeing the state's lock, which run {} left behind",
                run.number
            ));
            bucket.unlock(key).await?;
        }
        Ok(())
    }

    /// The control planes' groups, also as they were last applied, since the file may have renamed the pool.
    async fn control_groups(&self) -> Result<Vec<String>> {
        let name = &self.cluster.name;
        let applied = self.service.store.read().await?.infra(name).await?.applied;
        let earlier = applied.iter().filter_map(|applied| {
            Some(Infra::group_name(
                self.cluster.spec.provider(),
                name,
                applied.variables["control"]["name"].as_str()?,
            ))
        });
        let pools = self
            .cluster
            .spec
            .pools
            .iter()
            .filter(|pool| pool.role == Role::ControlPlane);
        Ok(pools
            .filter_map(|pool| pool.group.clone())
            .chain(earlier)
            .collect())
    }

    async fn store(&mut self, outcome: Option<Outcome>) -> Result<()> {
        let name = &self.cluster.name;
        let mut tx = self.service.store.write().await?;
        let mut infra = tx.infra(name).await?;
        self.record.cancelled_by = tx
            .run(name, self.record.number)
            .await?
            .and_then(|run| run.cancelled_by);
        match outcome {
            // The plan was made before the run heard of that, and must not be applied.
            Some(Outcome::Planned(..)) if self.record.cancelled_by.is_some() => {
                self.record.end = Some(RunEnd {
                    at: tx.now(),
                    was_interrupted: false,
                    error: Some("it was stopped".into()),
                });
            }
            Some(Outcome::Planned(plan, changes)) => {
                self.record.changes = changes;
                self.record.replaces.clone_from(&plan.replaces);
                infra.plan = Some(plan);
            }
            Some(Outcome::Applied(outputs)) => {
                infra = InfraRecord {
                    outputs,
                    is_unfinished: false,
                    drift: Vec::new(),
                    checked_at: tx.now(),
                    ..infra
                }
            }
            Some(Outcome::Compared(drift)) => {
                self.record.changes.clone_from(&drift);
                infra = InfraRecord {
                    drift,
                    checked_at: tx.now(),
                    ..infra
                };
            }
            Some(Outcome::Destroyed) => {
                infra = InfraRecord::default();
                forget_instances(&mut tx, name).await?;
            }
            None => {}
        }
        tx.save_infra(name, &infra).await?;
        tx.end_run(name, &self.record).await?;
        Ok(tx.commit().await?)
    }

    fn say(&self, line: &str) {
        let _ = writeln!(&self.output, "{line}");
    }
}

async fn unless_halted<T>(
    mut halted: watch::Receiver<bool>,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    tokio::select! { done = work => done, _ = halted.wait_for(|halted| *halted) => bail!("it was stopped") }
}

/// Forgets the nodes whose groups were destroyed. If those held every control plane, the next apply makes a new cluster.
async fn forget_instances(tx: &mut WriteTx, cluster: &ClusterName) -> Result<()> {
    let spec = &tx.cluster(cluster).await?.spec;
    let prefix = Infra::group_name(spec.provider(), cluster, "");
    // A group that the user made may have such a name too.
    let is_users = |group: &str| {
        spec.pools.iter().any(|pool| {
            pool.group.as_deref() == Some(group)
                && spec
                    .infra
                    .iter()
                    .all(|infra| infra.groups.iter().all(|(name, _)| *name != pool.name))
        })
    };
    let nodes = tx.nodes(cluster).await?.into_iter();
    let (gone, kept): (Vec<_>, Vec<_>) = nodes.partition(|node| {
        node.instance
            .as_ref()
            .is_some_and(|it| it.group.starts_with(&prefix) && !is_users(&it.group))
    });
    for node in gone {
        tx.audit(
            &Actor::Hub,
            AuditAction::Forgotten,
            &node.id,
            "its group was destroyed",
        );
        tx.forget_node(&node).await?;
    }
    let has_formed_itself = tx.progress(cluster).await?.formation != Formation::Imported;
    if has_formed_itself && kept.iter().all(|node| node.role != Role::ControlPlane) {
        tx.save_progress(cluster, &Default::default()).await?;
    }
    Ok(())
}

pub fn to_module(StoredModule { version, files }: &StoredModule) -> Module {
    Module {
        version: *version,
        files: files.clone(),
    }
}

pub fn to_stored(Module { version, files }: Module) -> StoredModule {
    StoredModule { version, files }
}
