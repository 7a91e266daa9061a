//! Running OpenTofu for the clusters whose files have an `infra` section: which run may start, and its record.
//!
//! Each cluster has a folder, with the workspace of its latest plan, one for drift, and each run's output.

mod issuer;
mod run;
mod view;

use std::fs::{self, File, OpenOptions};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use postern_cluster::Cluster;
use postern_infra::{Edge, Module};
use postern_os::clock::now;
use postern_proto::v1::{ForwardedRun, InfraRun, StartInfraRunRequest};
use serde_json::Value;
use tokio::sync::watch;

use self::run::{Job, Run};
use crate::error::{Error, Result};
use crate::store::{Actor, InfraRecord, Recipe, RunEnd, RunKind, RunRecord, Tx};
use crate::{Core, InfraSettings};

/// OpenTofu finishes what it has begun before it saves its state.
const PATIENCE_AT_STOP: Duration = Duration::from_secs(150);
/// After a run, whoever started it may want the next.
const SECONDS_FOR_A_PERSON: i64 = 10 * 60;
const OUTPUTS_KEPT: u32 = 200;

pub struct Runner {
    settings: InfraSettings,
    edge: Option<Edge>,
    dir: PathBuf,
    /// Each run holds a receiver.
    stop: watch::Sender<bool>,
}

impl Runner {
    pub fn new(settings: &InfraSettings, dir: PathBuf) -> anyhow::Result<Self> {
        let read = |path: &PathBuf| {
            let edge = fs::read(path).map_err(anyhow::Error::from).and_then(|text| Ok(serde_json::from_slice(&text)?));
            edge.with_context(|| format!("cannot read the edge module's output `edge` from {}", path.display()))
        };
        let edge = settings.edge_file.as_ref().map(read).transpose()?;
        let mut settings = settings.clone();
        // Each run is in a folder of its own.
        if settings.tofu.components().count() > 1 {
            settings.tofu = std::path::absolute(&settings.tofu)?;
        }
        Ok(Self { settings, edge, dir: std::path::absolute(dir)?, stop: watch::Sender::default() })
    }

    /// Asks every run to end, and waits for that.
    pub async fn stop(&self) {
        self.stop.send_replace(true);
        let _ = tokio::time::timeout(PATIENCE_AT_STOP, self.stop.closed()).await;
    }

    /// A later cluster of this name must not inherit them.
    pub fn remove_files(&self, cluster: &str) {
        let _ = fs::remove_dir_all(self.folder(cluster));
    }

    fn folder(&self, cluster: &str) -> PathBuf {
        self.dir.join("clusters").join(cluster)
    }

    fn output_path(&self, cluster: &str, run: u32) -> PathBuf {
        self.folder(cluster).join(format!("{run}.log"))
    }

    /// OpenTofu inherits the file and with it the lock, so the lock outlives a hub that dies for as long as OpenTofu does.
    fn start_output(&self, cluster: &str, run: u32) -> Result<File> {
        if File::open(self.output_path(cluster, run - 1)).is_ok_and(|earlier| earlier.try_lock().is_err()) {
            return Err(Error::TryAgain(format!(
                "OpenTofu has outlived the hub that started run {}, and is still at it; try again once it has ended",
                run - 1
            )));
        }
        let (path, too_old) =
            (self.output_path(cluster, run), self.output_path(cluster, run.saturating_sub(OUTPUTS_KEPT)));
        let _ = fs::remove_file(too_old);
        let open = || {
            fs::create_dir_all(self.folder(cluster))?;
            let file = OpenOptions::new().append(true).create(true).open(&path)?;
            file.set_len(0).and_then(|()| file.lock()).map(|()| file)
        };
        Ok(open().with_context(|| format!("cannot write {}", path.display()))?)
    }
}

/// Ends the runs of hubs that are known to have stopped. One that is only overdue may still be at work.
pub async fn note_interrupted(tx: &mut Tx, has_stopped: impl Fn(Option<SocketAddr>) -> bool) -> Result<()> {
    for cluster in tx.clusters().await? {
        let name = &cluster.spec.name;
        if let Some(mut run) = tx.runs(name, 1).await?.pop().filter(|run| run.end.is_none() && has_stopped(run.hub)) {
            run.end = Some(RunEnd { at: now(), error: None, was_interrupted: true });
            tx.save_run(name, &run).await?;
        }
    }
    Ok(())
}

impl Core {
    /// At the hub that made the cluster's last run and so has its workspace, if that hub is running.
    pub async fn start_infra_run(self: &Arc<Self>, actor: Actor, request: StartInfraRunRequest) -> Result<InfraRun> {
        let last = self.store.read().await?.runs(&request.cluster, 1).await?.pop();
        let Some(hub) = self.other_hub(last.and_then(|run| run.hub)).filter(|hub| self.hubs.is_running(*hub)) else {
            return self.start_infra_run_here(actor, request).await;
        };
        let (user, address) = (actor.name, actor.address.map(|address| address.to_string()));
        let run = ForwardedRun { user, address, request: Some(request) };
        Ok(self.call_hub(hub).await?.start_infra_run(run).await.map_err(Error::of_other_hub)?.into_inner())
    }

    pub async fn start_infra_run_here(
        self: &Arc<Self>,
        actor: Actor,
        request: StartInfraRunRequest,
    ) -> Result<InfraRun> {
        // On a task of its own, so that a caller who hangs up cannot leave a run recorded and not started.
        let core = self.clone();
        tokio::spawn(async move { core.start(actor, request).await }).await.map_err(anyhow::Error::from)?
    }

    /// Starts a check of each cluster that has not been checked for the interval.
    pub async fn check_drift_when_due(self: &Arc<Self>) -> Result<()> {
        let interval = self.infra.settings.drift_interval.as_secs() as i64;
        let clusters = self.store.read().await?.clusters().await?;
        for cluster in clusters.iter().filter(|it| it.spec.infra.is_some() && interval > 0).map(|it| &it.spec.name) {
            let mut tx = self.store.read().await?;
            let (infra, runs) = (tx.infra(cluster).await?, tx.runs(cluster, 1).await?);
            drop(tx);
            let is_due = |run: &RunRecord| {
                let since = if run.kind == RunKind::Drift { run.started_at } else { infra.checked_at };
                let is_quiet = run.end.as_ref().is_some_and(|end| now() - end.at >= interval.min(SECONDS_FOR_A_PERSON));
                is_quiet && now() - since >= interval
            };
            if infra.applied.is_some() && runs.iter().any(is_due) {
                let request =
                    StartInfraRunRequest { cluster: cluster.clone(), kind: "drift".into(), ..Default::default() };
                match self.start_infra_run(Actor::new("hub", None), request).await {
                    Ok(_) | Err(Error::TryAgain(_)) => {}
                    Err(cause) => tracing::error!(cluster, "cannot check for drift: {cause}"),
                }
            }
        }
        Ok(())
    }

    /// What the cluster module is given for a file. The error says why the file does not fit this hub.
    pub fn infra_variables(&self, spec: &Cluster) -> Result<Value> {
        let user_data = spec.machines().next().map(|(pool, _)| spec.user_data(pool, &self.hub_address(), None));
        let (edge, role) = (self.infra.edge.as_ref(), &self.infra.settings.role);
        let variables = postern_infra::cluster_variables(spec, edge, &user_data.unwrap_or_default(), role);
        variables.map_err(|why| Error::Conflict(format!("cluster {}: {why}", spec.name)))
    }

    async fn start(self: Arc<Self>, actor: Actor, request: StartInfraRunRequest) -> Result<InfraRun> {
        let kind = RunKind::NAMES.into_iter().find(|(name, _)| *name == request.kind);
        let (_, kind) =
            kind.ok_or_else(|| Error::Invalid(format!("there is no run of the kind {:?}", request.kind)))?;
        let (mut tx, name) = (self.store.write().await?, &request.cluster);
        let (cluster, mut infra, earlier) =
            (tx.cluster(name).await?, tx.infra(name).await?, tx.runs(name, 1).await?.pop());
        if let Some(RunRecord { number, kind, user, end: None, hub, .. }) = &earlier {
            let advice = match self.other_hub(*hub) {
                None => format!("; `postern infra logs {name}` follows it"),
                Some(hub) => format!(" at the hub {hub}; start that, or if it is gone `postern hubs remove {hub}`"),
            };
            return Err(Error::TryAgain(format!("run {number} ({}, by {user}) is under way{advice}", kind.name())));
        }
        if let Some(plan) = infra.plan.as_ref().filter(|_| kind == RunKind::Apply)
            && let Some(hub) = self.other_hub(tx.run(name, plan.run).await?.and_then(|run| run.hub))
        {
            return Err(Error::Conflict(format!(
                "plan {} was left at the hub {hub}; `postern infra plan {name}` makes a new one",
                plan.run
            )));
        }
        let job = self.job(&cluster.spec, &mut infra, kind, &request)?;
        let number = earlier.map_or(1, |run| run.number + 1);
        if number == 1 {
            // Another hub may have deleted an earlier cluster of this name.
            self.infra.remove_files(name);
        }
        let output = self.infra.start_output(name, number)?;
        let (user, started_at) = (actor.name.clone(), now());
        let hub = self.store.database().map(|_| self.hubs.own().address);
        let record =
            RunRecord { number, kind, user, started_at, end: None, changes: Vec::new(), replaces: Vec::new(), hub };
        tx.save_infra(name, &infra).await?;
        tx.save_run(name, &record).await?;
        tx.audit(&actor, &format!("infra {}", kind.name()), name, &format!("run {number}")).await?;
        tx.commit().await?;

        let (view, stop) = (view::run(&record), self.infra.stop.subscribe());
        tokio::spawn(Run { core: self, cluster, record, job, output, stop }.carry_out());
        Ok(view)
    }

    /// `hub`, unless it is this one. A store that is not shared has no other, whatever a backup says.
    fn other_hub(&self, hub: Option<SocketAddr>) -> Option<SocketAddr> {
        hub.filter(|hub| *hub != self.hubs.own().address && self.store.database().is_some())
    }

    /// What a run is to do, and what must be stored before it does.
    fn job(
        &self,
        spec: &Cluster,
        infra: &mut InfraRecord,
        kind: RunKind,
        request: &StartInfraRunRequest,
    ) -> Result<Job> {
        let name = &spec.name;
        let applied = infra.applied.clone();
        let unmade =
            || Error::Conflict(format!("cluster {name} has no infrastructure; `postern infra apply {name}` makes it"));
        // A new plan takes the place of the last, and none is applied twice.
        let saved = if kind == RunKind::Drift { None } else { infra.plan.take() };
        match kind {
            RunKind::Drift => Ok(Job::Drift(applied.ok_or_else(unmade)?)),
            RunKind::Destroy => Ok(Job::Plan { recipe: applied.ok_or_else(unmade)?, destroys: true }),
            RunKind::Plan | RunKind::Upgrade => {
                let variables = self.infra_variables(spec)?;
                let module = match applied.map(|applied| applied.module) {
                    Some(module) if kind == RunKind::Plan => module,
                    Some(Module { version, .. }) if version > Module::CLUSTER_VERSION => {
                        return Err(Error::Conflict(format!(
                            "cluster {name} has module version {version}, which is newer than this hub's"
                        )));
                    }
                    _ => Module::cluster(),
                };
                match module.lacks(&variables) {
                    Some(variable) => Err(Error::Conflict(format!(
                        "module version {} has no `{variable}`; `postern infra upgrade {name}` brings it",
                        module.version
                    ))),
                    None => Ok(Job::Plan { recipe: Recipe { module, variables }, destroys: false }),
                }
            }
            RunKind::Apply => {
                let (number, again) = (request.plan, format!("`postern infra plan {name}` makes a new one"));
                let gone = || {
                    Error::Conflict(format!("run {number} left no plan, or that was applied or superseded; {again}"))
                };
                let plan = saved.filter(|plan| plan.run == number).ok_or_else(gone)?;
                if !plan.destroys && plan.recipe.variables != self.infra_variables(spec)? {
                    return Err(Error::Conflict(format!("the cluster file has changed since plan {number}; {again}")));
                }
                if !plan.replaces.is_empty() && !request.allow_replace {
                    return Err(Error::Conflict(format!(
                        "plan {number} would delete {}, and with that the running cluster; \
                         `postern infra apply {name} --plan {number} --allow-replace` does so",
                        plan.replaces.join(", ")
                    )));
                }
                infra.applied = Some(plan.recipe.clone());
                Ok(Job::Apply { destroys: plan.destroys })
            }
        }
    }
}
