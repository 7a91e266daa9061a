//! Which pod each cluster's Kubernetes has placed on which node. Every hub follows that itself, for its own gateways.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use postern_cluster::Role;
use postern_model::{ClusterName, NodeRecord, NodeState};
use postern_policy::Mode;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::base::error::Result;
use crate::base::presence::Presence;
use crate::shared::fleet::Fleet;
use crate::shared::node_api::{NodeApi, NodeRef, PlacedPod, PodEvent};

/// A gateway that is further behind than this many events is sent everything again.
const BACKLOG: usize = 4096;
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
const AFTER_A_FAILURE: Duration = Duration::from_secs(2);

pub type News = (ClusterName, PodEvent);

pub struct Placements {
    fleet: Arc<Fleet>,
    presence: Arc<Presence>,
    node_api: Arc<dyn NodeApi>,
    /// By cluster and UID. A cluster is here once it has been listed.
    pods: Mutex<HashMap<ClusterName, HashMap<String, Arc<PlacedPod>>>>,
    news: broadcast::Sender<News>,
}

impl Placements {
    pub fn new(fleet: Arc<Fleet>, presence: Arc<Presence>, node_api: Arc<dyn NodeApi>) -> Self {
        Self {
            fleet,
            presence,
            node_api,
            pods: Mutex::default(),
            news: broadcast::Sender::new(BACKLOG),
        }
    }

    /// All that is known now, and what changes after that.
    pub fn subscribe(&self) -> (Vec<News>, broadcast::Receiver<News>) {
        let pods = self.pods.lock();
        let all = pods.iter().map(|(name, pods)| {
            (
                name.clone(),
                PodEvent::All(pods.values().cloned().collect()),
            )
        });
        (all.collect(), self.news.subscribe())
    }

    /// Follows each cluster that has formed, and has gateways to tell.
    pub async fn keep_up(self: &Arc<Self>) -> Infallible {
        let mut followers: HashMap<ClusterName, JoinSet<()>> = HashMap::new();
        loop {
            if let Ok(fleet) = self.fleet.read().await {
                let wanted = fleet.clusters().filter(|it| {
                    it.progress.formation.is_done() && it.record.spec.egress.mode != Mode::Bypass
                });
                let wanted: Vec<&ClusterName> =
                    wanted.map(|cluster| &cluster.record.name).collect();
                followers.retain(|name, _| wanted.contains(&name));
                self.pods.lock().retain(|name, _| wanted.contains(&name));
                for name in wanted {
                    let follower = followers.entry(name.clone()).or_default();
                    if follower.is_empty() {
                        follower.spawn(self.clone().follow(name.clone()));
                    }
                }
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }

    async fn follow(self: Arc<Self>, name: ClusterName) {
        let (mut version, mut failures) = (None, 0);
        loop {
            if !matches!(
                self.follow_for_a_while(&name, &mut version, failures).await,
                Ok(true)
            ) {
                // After a restore of etcd the version is one of the future, and a watch from there would stay silent.
                version = None;
                failures += 1;
                sleep(AFTER_A_FAILURE).await;
            }
        }
    }

    /// Returns whether a control plane answered. After each failure, the next one is asked.
    async fn follow_for_a_while(
        &self,
        name: &ClusterName,
        version: &mut Option<String>,
        failures: usize,
    ) -> Result<bool> {
        let (cluster, control_planes) = {
            let fleet = self.fleet.read().await?;
            let can_be_asked = |node: &&Arc<NodeRecord>| {
                node.role == Role::ControlPlane
                    && node.state == NodeState::Configured
                    && self.presence.boot_id(&node.id).is_some()
            };
            let control_planes: Vec<_> = fleet
                .nodes(Some(name))
                .filter(can_be_asked)
                .cloned()
                .collect();
            (fleet.cluster(name)?.record.clone(), control_planes)
        };
        let Some(via) = control_planes.get(failures % control_planes.len().max(1)) else {
            return Ok(false);
        };
        let note = &mut |event| self.note(name, event);
        let outcome = self
            .node_api
            .follow_pods(NodeRef::new(&cluster, via), version, note)
            .await;
        Ok(outcome
            .inspect_err(|why| tracing::debug!(cluster = %name, "cannot follow its pods: {why}"))
            .is_ok())
    }

    /// Most of a pod's events change nothing that is kept here.
    fn note(&self, cluster: &ClusterName, event: PodEvent) {
        let mut all = self.pods.lock();
        let pods = all.entry(cluster.clone()).or_default();
        let is_news = match &event {
            PodEvent::All(listed) => {
                *pods = listed
                    .iter()
                    .map(|pod| (pod.uid.clone(), pod.clone()))
                    .collect();
                true
            }
            PodEvent::Placed(pod) => pods.insert(pod.uid.clone(), pod.clone()).is_none(),
            PodEvent::Deleted(uid) => pods.remove(uid).is_some(),
        };
        if is_news {
            let _ = self.news.send((cluster.clone(), event));
        }
    }
}
