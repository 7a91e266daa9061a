//! Runs OpenTofu for the clusters whose files have an `infra` section. This file decides which run may start.

mod issuer;
mod output;
mod run;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use issuer::PublishedIssuer;
use postern_cloud::Clouds;

use postern_infra::Module;
use postern_model::{
    Actor, AuditAction, AuditOutcome, ClusterName, ClusterRecord, InfraRecord, Permission, Recipe,
    RunKind, RunRecord, StoredModule,
};
use postern_os::clock::Clock;
use postern_store::{ReadTx, Store};
use tokio::sync::watch;

use self::run::{Job, Run, to_module, to_stored};
use crate::base::error::{Error, Result};
use crate::base::hub_directory::HubDirectory;
use crate::base::keys::Keys;
use crate::shared::attempt::Attempt;
use crate::shared::hub_issuer::HubIssuer;
use crate::shared::infra_setup::{InfraSetup, OUTPUTS_KEPT};
use crate::shared::peer_hubs::{PeerHubs, RunRequest};

/// OpenTofu finishes what it has begun before it saves its state.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(150);
/// After a run, whoever started it may want the next, so no check for drift starts for this long.
const SECONDS_FOR_A_PERSON: i64 = 10 * 60;

pub struct InfraRuns {
    pub store: Store,
    pub setup: Arc<InfraSetup>,
    pub hubs: Arc<HubDirectory>,
    pub peers: Arc<dyn PeerHubs>,
    pub keys: Arc<Keys>,
    pub clouds: Clouds,
    pub own_issuer: Option<Arc<HubIssuer>>,
    pub clock: Arc<dyn Clock>,
    /// Each run holds a receiver.
    pub stop: watch::Sender<bool>,
}

pub struct RunList {
    /// Newest first.
    pub runs: Vec<RunRecord>,
    /// The number of the run whose plan can still be applied.
    pub plan: Option<u32>,
}

impl InfraRuns {
    pub async fn list(&self, actor: &Actor, cluster: &ClusterName) -> Result<RunList> {
        actor.require_in(Permission::Read, cluster)?;
        let mut tx = self.store.read().await?;
        tx.cluster(cluster).await?;
        Ok(RunList {
            runs: tx.runs(cluster, OUTPUTS_KEPT).await?,
            plan: tx.infra(cluster).await?.plan.map(|plan| plan.run),
        })
    }

    /// Starts a run at the hub that made the cluster's last run and so has its workspace, if that hub is running.
    pub async fn start(self: &Arc<Self>, actor: &Actor, request: RunRequest) -> Result<RunRecord> {
        let plan = (request.kind == RunKind::Apply).then(|| format!("plan {}", request.plan));
        let attempt = Attempt::new(
            &self.store,
            actor,
            AuditAction::of_run(request.kind),
            &request.cluster,
        );
        attempt
            .asking_for(plan)
            .run(self.start_anywhere(actor, request))
            .await
    }

    /// Asks the run that is under way to stop, at whichever hub has it. OpenTofu first saves what it has done.
    /// With a `number`, no other run is stopped.
    pub async fn cancel(
        &self,
        actor: &Actor,
        cluster: &ClusterName,
        number: Option<u32>,
    ) -> Result<RunRecord> {
        let cancel = async {
            actor.require_in(Permission::RunInfra, cluster)?;
            let mut tx = self.store.write().await?;
            tx.cluster(cluster).await?;
            let idle = || Error::Conflict(format!("no run of cluster {cluster} is under way"));
            let mut run = tx
                .last_run(cluster)
                .await?
                .filter(|run| run.end.is_none())
                .ok_or_else(idle)?;
            if let Some(number) = number.filter(|number| *number != run.number) {
                return Err(Error::Conflict(format!(
                    "run {number} has ended, and run {} is under way",
                    run.number
                )));
            }
            run.cancelled_by = Some(actor.name().into());
            tx.save_run(cluster, &run).await?;
            tx.audit(
                actor,
                AuditAction::RunCancelled,
                cluster,
                &format!("run {}", run.number),
            );
            tx.commit().await?;
            Ok(run)
        };
        Attempt::new(&self.store, actor, AuditAction::RunCancelled, cluster)
            .run(cancel)
            .await
    }

    async fn start_anywhere(
        self: &Arc<Self>,
        actor: &Actor,
        request: RunRequest,
    ) -> Result<RunRecord> {
        actor.require_in(Permission::for_run(request.kind), &request.cluster)?;
        let last = self.store.read().await?.last_run(&request.cluster).await?;
        match self
            .other_hub(last.and_then(|run| run.hub))
            .filter(|hub| self.hubs.is_running(*hub))
        {
            Some(hub) => self.peers.start_run(hub, actor, request).await,
            None => self.start_here(actor.clone(), request).await,
        }
    }

    /// Returns once the run is recorded. It goes on whether or not anyone follows it.
    pub async fn start_here(
        self: &Arc<Self>,
        actor: Actor,
        request: RunRequest,
    ) -> Result<RunRecord> {
        actor.require_in(Permission::for_run(request.kind), &request.cluster)?;
        // On a task of its own, so that a caller who hangs up cannot leave a run recorded and not started.
        tokio::spawn(self.clone().record_and_start(actor, request)).await?
    }

    /// Starts a check of each cluster that has not been checked for the interval.
    pub async fn check_drift_when_due(self: &Arc<Self>) -> Result<()> {
        let interval = self.setup.settings.drift_interval.as_secs() as i64;
        let clusters = self.store.read().await?.clusters().await?;
        for cluster in clusters
            .iter()
            .filter(|it| it.spec.infra.is_some() && interval > 0)
            .map(|it| &it.name)
        {
            let is_due = is_due_for_drift(&mut self.store.read().await?, cluster, interval).await?;
            if is_due {
                match self
                    .start(&Actor::Hub, RunRequest::new(cluster, RunKind::Drift))
                    .await
                {
                    Ok(_) | Err(Error::TryAgain(_)) => {}
                    Err(cause) => tracing::error!(%cluster, "cannot check for drift: {cause}"),
                }
            }
        }
        Ok(())
    }

    /// Asks every run to end, and waits for that.
    pub async fn stop(&self) {
        self.stop.send_replace(true);
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, self.stop.closed()).await;
    }

    async fn record_and_start(
        self: Arc<Self>,
        actor: Actor,
        request: RunRequest,
    ) -> Result<RunRecord> {
        let RunRequest {
            cluster: name,
            kind,
            ..
        } = &request;
        let mut tx = self.store.write().await?;
        let cluster = tx.cluster(name).await?;
        let mut infra = tx.infra(name).await?;
        let earlier = tx.last_run(name).await?;
        if let Some(RunRecord {
            number,
            kind,
            user,
            end: None,
            hub,
            ..
        }) = &earlier
        {
            let advice = match self.other_hub(*hub) {
                None => format!("; `postern infra logs {name}` follows it"),
                Some(hub) => format!(
                    " at the hub {hub}; start that, or if it is gone `postern hubs remove {hub}`"
                ),
            };
            return Err(Error::TryAgain(format!(
                "run {number} ({kind}, by {user}) is under way{advice}"
            )));
        }
        if let Some(plan) = infra.plan.as_ref().filter(|_| *kind == RunKind::Apply)
            && let Some(hub) = self.other_hub(tx.run(name, plan.run).await?.and_then(|run| run.hub))
        {
            let advice = format!("`postern infra plan {name}` makes a new one");
            return Err(Error::Conflict(format!(
                "plan {} was left at the hub {hub}; {advice}",
                plan.run
            )));
        }
        let job = self.job(&cluster, &mut infra, &request)?;
        let number = earlier.map_or(1, |run| run.number + 1);
        if number == 1 {
            // Another hub may have deleted an earlier cluster of this name.
            self.setup.remove_files(name);
        }
        let output = self.setup.start_output(name, number)?;
        let record = RunRecord {
            number,
            kind: *kind,
            user: actor.name().into(),
            started_at: tx.now(),
            end: None,
            changes: Vec::new(),
            replaces: Vec::new(),
            hub: self.store.database().map(|_| self.hubs.own.address),
            cancelled_by: None,
        };
        tx.save_infra(name, &infra).await?;
        tx.save_run(name, &record).await?;
        let planned = tx
            .run(name, request.plan)
            .await?
            .filter(|_| *kind == RunKind::Apply);
        let changes = planned.map(|plan| plan.changes).unwrap_or_default();
        tx.audit_lines(
            AuditOutcome::Started,
            &actor,
            AuditAction::of_run(*kind),
            name,
            &format!("run {number}"),
            &changes,
        );
        tx.commit().await?;

        let stop = self.stop.subscribe();
        tokio::spawn(
            Run {
                service: self,
                cluster,
                record: record.clone(),
                job,
                output,
                stop,
            }
            .carry_out(),
        );
        Ok(record)
    }

    /// `hub`, unless it is this one. A store that is not shared has no other hub, whatever a backup says.
    fn other_hub(&self, hub: Option<SocketAddr>) -> Option<SocketAddr> {
        hub.filter(|hub| *hub != self.hubs.own.address && self.store.database().is_some())
    }

    /// What a run is to do. `infra` is changed to what must be stored before it does.
    fn job(
        &self,
        cluster: &ClusterRecord,
        infra: &mut InfraRecord,
        request: &RunRequest,
    ) -> Result<Job> {
        let name = &cluster.name;
        let applied = infra.applied.clone();
        let unmade = || {
            Error::Conflict(format!(
                "cluster {name} has no infrastructure; `postern infra apply {name}` makes it"
            ))
        };
        // A new plan takes the place of the last, and no plan is applied twice.
        let saved = if request.kind == RunKind::Drift {
            None
        } else {
            infra.plan.take()
        };
        match request.kind {
            RunKind::Drift if infra.is_unfinished => Err(Error::Conflict(format!(
                "the last apply did not finish, so drift cannot be told from what it left undone; \
                 `postern infra plan {name}` shows both"
            ))),
            RunKind::Drift => Ok(Job::Drift(applied.ok_or_else(unmade)?)),
            RunKind::Destroy => Ok(Job::Plan {
                recipe: applied.ok_or_else(unmade)?,
                destroys: true,
            }),
            RunKind::Plan | RunKind::Upgrade => {
                let variables = self.setup.variables(cluster)?;
                let provider = cluster.spec.provider();
                let module = match applied.map(|applied| applied.module) {
                    Some(module) if request.kind == RunKind::Plan => module,
                    Some(StoredModule { version, .. })
                        if version > Module::cluster(provider).version =>
                    {
                        return Err(Error::Conflict(format!(
                            "cluster {name} has module version {version}, which is newer than this hub's"
                        )));
                    }
                    _ => to_stored(Module::cluster(provider)),
                };
                match to_module(&module).lacks(&variables) {
                    Some(variable) => Err(Error::Conflict(format!(
                        "module version {} has no `{variable}`; `postern infra upgrade {name}` brings it",
                        module.version
                    ))),
                    None => Ok(Job::Plan {
                        recipe: Recipe { module, variables },
                        destroys: false,
                    }),
                }
            }
            RunKind::Apply => {
                let number = request.plan;
                let again = format!("`postern infra plan {name}` makes a new one");
                let gone = || {
                    Error::Conflict(format!(
                        "run {number} left no plan, or that was applied or superseded; {again}"
                    ))
                };
                let plan = saved.filter(|plan| plan.run == number).ok_or_else(gone)?;
                if !plan.destroys && plan.recipe.variables != self.setup.variables(cluster)? {
                    return Err(Error::Conflict(format!(
                        "the cluster file has changed since plan {number}; {again}"
                    )));
                }
                if !plan.replaces.is_empty() && !request.allow_replace {
                    return Err(Error::Conflict(format!(
                        "plan {number} would delete {}, and with that the running cluster; \
                         `postern infra apply {name} --plan {number} --allow-replace` does so",
                        plan.replaces.join(", ")
                    )));
                }
                infra.applied = Some(plan.recipe);
                infra.is_unfinished = true;
                Ok(Job::Apply {
                    destroys: plan.destroys,
                })
            }
        }
    }
}

async fn is_due_for_drift(tx: &mut ReadTx, cluster: &ClusterName, interval: i64) -> Result<bool> {
    let infra = tx.infra(cluster).await?;
    let Some(run) = tx
        .last_run(cluster)
        .await?
        .filter(|_| infra.applied.is_some() && !infra.is_unfinished)
    else {
        return Ok(false);
    };
    let now = tx.now();
    let checked_at = if run.kind == RunKind::Drift {
        run.started_at
    } else {
        infra.checked_at
    };
    let is_quiet = run
        .end
        .is_some_and(|end| now - end.at >= interval.min(SECONDS_FOR_A_PERSON));
    Ok(is_quiet && now - checked_at >= interval)
}
