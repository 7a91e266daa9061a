//! Forms each cluster and keeps it in line with its file and its groups: compare the record with the world, take a step, and again.
//!
//! `observe` makes a [`world::World`], `plan` turns that into steps with no I/O, and `act` takes them.

mod act;
mod attend;
mod bootstrap;
mod departure;
mod goal;
mod health;
mod hooks;
mod members;
mod observe;
mod plan;
mod rollout;
#[cfg(test)]
mod simulation;
mod step;
mod world;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use goal::{Goal, oldest_api_server};
pub use step::depart;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;

use self::act::Basis;
use crate::Core;
use crate::error::{Error, Result};
use crate::hubs::Term;
use crate::store::Topic;

/// The pause between two looks at a cluster grows from the first to the second while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// With nothing to do, the control planes are still asked this often, in case etcd is unwell.
const BETWEEN_CHECKS: Duration = Duration::from_secs(60);

/// One cluster's loop.
struct Keeper {
    core: Arc<Core>,
    cluster: String,
    term: Arc<Term>,
    calls: JoinSet<Option<()>>,
    /// The call under way for each node that has one.
    busy: HashMap<String, AbortHandle>,
    memory: attend::Memory,
    asked_at: Instant,
}

/// Keeps one loop running for each cluster. It is for the leader, and no task of it takes a step after the hub's term.
pub async fn run(core: &Arc<Core>) -> Infallible {
    let (mut changes, mut tasks) = (core.store.subscribe(Topic::Assignments), JoinSet::new());
    let term = core.hubs.term();
    let mut keepers: HashMap<String, AbortHandle> = HashMap::new();
    loop {
        match async { core.store.read().await?.clusters().await }.await {
            Ok(clusters) => {
                keepers.retain(|_, task| !task.is_finished());
                for name in clusters.iter().map(|it| &it.spec.name) {
                    let keeper = || Keeper {
                        core: core.clone(),
                        cluster: name.clone(),
                        term: term.clone(),
                        calls: JoinSet::new(),
                        busy: HashMap::new(),
                        memory: Default::default(),
                        asked_at: Instant::now(),
                    };
                    keepers.entry(name.clone()).or_insert_with(|| tasks.spawn(term.clone().run(keeper().run())));
                }
            }
            Err(cause) => tracing::error!("cannot list the clusters: {cause}"),
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(_) = tasks.join_next() => {}
            () = sleep(LONGEST_PAUSE) => {}
        }
    }
}

impl Keeper {
    /// Ends when the cluster is deleted.
    async fn run(mut self) {
        let (mut news, mut last_news) =
            (self.core.store.subscribe(Topic::Cluster(self.cluster.clone())), Instant::now());
        loop {
            let has_work = match self.pass().await {
                Ok(has_work) => has_work,
                Err(Error::NotFound(_)) => return,
                Err(cause) => {
                    tracing::error!(cluster = self.cluster, "{cause}");
                    true
                }
            };
            sleep(SHORTEST_PAUSE).await;
            tokio::select! {
                _ = news.changed() => last_news = Instant::now(),
                Some(_) = self.calls.join_next() => {}
                () = sleep(if has_work { LONGEST_PAUSE.min(last_news.elapsed() / 10) } else { LONGEST_PAUSE }) => {}
            }
        }
    }

    /// Returns whether the cluster must soon be looked at again.
    async fn pass(&mut self) -> Result<bool> {
        while self.calls.try_join_next().is_some() {}
        // Before the store is read, so that a node which is not busy has its last answer in its record.
        self.busy.retain(|_, call| !call.is_finished());
        let mut world = self.core.recall(&self.cluster, &self.busy.keys().cloned().collect::<HashSet<_>>()).await?;
        let has_work = plan::has_work(&world);
        let asks = has_work || self.asked_at.elapsed() > BETWEEN_CHECKS;
        if asks {
            let is_removing = world.nodes.iter().any(|node| node.record.progress.removal.is_some());
            let everyone = is_removing || rollout::plan(&world).unfinished > 0;
            self.core.observe(&mut world, everyone).await?;
            self.asked_at = Instant::now();
        }
        self.core.raise_alerts(&world, asks, &mut self.memory).await?;

        let basis = Arc::new(Basis { cluster: world.cluster.clone(), progress: world.progress.clone() });
        for step in if asks { plan::next_steps(&world) } else { Vec::new() } {
            let Some(node) = self.core.prepare(&basis, &step).await?.filter(|_| step.has_call()) else { continue };
            let (core, basis, id) = (self.core.clone(), basis.clone(), node.id.clone());
            let call = self.calls.spawn(self.term.clone().run(async move {
                if let Err(cause) = core.carry_out(&basis, &step, &node).await {
                    tracing::error!(node = node.name, "{cause}");
                }
            }));
            self.busy.insert(id, call);
        }
        self.core.answer_hooks(&world, &mut self.memory).await?;
        Ok(has_work)
    }
}
