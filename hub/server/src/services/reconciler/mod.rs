//! Forms each cluster, and keeps it in line with its file and its groups. It runs on the hub that leads.
//!
//! Each cluster has a loop: the observer makes a `World`, the planner turns that into steps, and `steps` takes them.

mod alerts;
mod hooks;
mod refills;
mod steps;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use postern_model::{ClusterName, NodeId, TunnelRange};
use postern_planner::{Basis, World, has_work, next_steps};
use postern_store::{Store, Topic};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use crate::base::coordination::Coordination;
use crate::base::error::{Error, Result};
use crate::base::lease::Lease;
use crate::shared::backups::Archive;
use crate::shared::cloud_cache::CloudCache;
use crate::shared::config_renderer::ConfigRenderer;
use crate::shared::fleet::Fleet;
use crate::shared::node_api::NodeApi;
use crate::shared::observer::{Observer, Purpose, Remembered};

/// The pause between two passes over a cluster grows from the first to the second while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// With nothing to do, the control planes are still asked this often, in case etcd is unwell.
const BETWEEN_CHECKS: Duration = Duration::from_secs(60);

pub struct Reconciler {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub coordination: Arc<Coordination>,
    pub observer: Arc<Observer>,
    pub cloud: Arc<CloudCache>,
    pub node_api: Arc<dyn NodeApi>,
    pub renderer: Arc<ConfigRenderer>,
    pub archive: Arc<Archive>,
    pub tunnel_range: TunnelRange,
}

/// One cluster's loop. What it remembers is lost with a restart, at the cost of a call or an alert that is made again.
struct ClusterReconciler {
    shared: Arc<Reconciler>,
    cluster: ClusterName,
    lease: Arc<Lease>,
    calls: JoinSet<Option<()>>,
    /// The call that is under way for each node that has one.
    busy: HashMap<NodeId, AbortHandle>,
    /// The nodes that the last plan had a step for, on the strength of an old answer. They are asked afresh next.
    wanted: HashSet<NodeId>,
    asked_at: Instant,
    hooks: hooks::AnsweredHooks,
    refills: refills::Refills,
    alerts: alerts::RaisedAlerts,
}

impl Reconciler {
    /// Keeps one loop running for each cluster. No task of theirs takes a step after the hub's lease has ended.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        let mut changes = self.store.changes().subscribe(Topic::AnyCluster);
        let lease = self.coordination.lease();
        let mut tasks = JoinSet::new();
        let mut running: HashMap<ClusterName, AbortHandle> = HashMap::new();
        loop {
            running.retain(|_, task| !task.is_finished());
            match self.fleet.read().await {
                Ok(fleet) => {
                    for name in fleet.clusters().map(|cluster| &cluster.record.name) {
                        let start = || {
                            tasks.spawn(
                                lease
                                    .clone()
                                    .run(ClusterReconciler::new(self, name, &lease).run()),
                            )
                        };
                        running.entry(name.clone()).or_insert_with(start);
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
}

impl ClusterReconciler {
    fn new(shared: &Arc<Reconciler>, cluster: &ClusterName, lease: &Arc<Lease>) -> Self {
        Self {
            shared: shared.clone(),
            cluster: cluster.clone(),
            lease: lease.clone(),
            calls: JoinSet::new(),
            busy: HashMap::new(),
            wanted: HashSet::new(),
            asked_at: Instant::now(),
            hooks: Default::default(),
            refills: Default::default(),
            alerts: Default::default(),
        }
    }

    /// Ends when the cluster is deleted.
    async fn run(mut self) {
        let mut news = self
            .shared
            .store
            .changes()
            .subscribe(Topic::Activity(self.cluster.clone()));
        let mut last_news = Instant::now();
        loop {
            let has_work = match self.pass().await {
                Ok(has_work) => has_work,
                Err(Error::NotFound(_)) => return,
                Err(cause) => {
                    tracing::error!(cluster = %self.cluster, "{cause}");
                    true
                }
            };
            sleep(SHORTEST_PAUSE).await;
            let pause = if has_work {
                LONGEST_PAUSE.min(last_news.elapsed() / 10)
            } else {
                LONGEST_PAUSE
            };
            tokio::select! {
                _ = news.changed() => last_news = Instant::now(),
                Some(_) = self.calls.join_next() => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Returns whether the cluster must soon be looked at again.
    async fn pass(&mut self) -> Result<bool> {
        while self.calls.try_join_next().is_some() {}
        // This comes before the records are read, so that a node which is not busy has its last answer in its record.
        self.busy.retain(|_, call| !call.is_finished());
        let purpose = Purpose::Deciding {
            wanted: &self.wanted,
        };
        let mut world = self
            .shared
            .observer
            .load_world(&self.cluster, purpose)
            .await?;
        for node in &mut world.nodes {
            node.is_busy = self.busy.contains_key(&node.record.id);
        }
        let has_work = has_work(&world);
        let mut remembered = None;
        if has_work || self.asked_at.elapsed() > BETWEEN_CHECKS {
            remembered = Some(self.shared.observer.observe(&mut world, purpose).await?);
            self.asked_at = Instant::now();
        }
        self.alerts
            .raise(&self.shared.coordination, &world, remembered.is_some())
            .await?;
        if let Some(remembered) = remembered {
            self.take_steps(&world, &remembered).await?;
        }
        self.hooks
            .answer(&self.shared.coordination, &self.shared.cloud, &world)
            .await?;
        self.refills
            .carry_out(&self.shared.coordination, &self.shared.cloud, &world)
            .await?;
        Ok(has_work)
    }

    async fn take_steps(&mut self, world: &World, remembered: &Remembered) -> Result<()> {
        let basis = Arc::new(Basis::of(world));
        self.wanted.clear();
        for step in next_steps(world) {
            if remembered.contains_key(&step.node.id) {
                self.wanted.insert(step.node.id.clone());
                continue;
            }
            let Some(node) = self
                .shared
                .prepare(&basis, &step)
                .await?
                .filter(|_| step.has_call())
            else {
                continue;
            };
            let id = node.id.clone();
            let reconciler = self.shared.clone();
            let basis = basis.clone();
            let call = async move {
                if let Err(cause) = reconciler.carry_out(&basis, &step, &node).await {
                    tracing::error!(node = node.name, "{cause}");
                }
            };
            self.busy
                .insert(id, self.calls.spawn(self.lease.clone().run(call)));
        }
        Ok(())
    }
}
