//! Which pod Kubernetes has placed on which node, as the hub last said. A node's word about a pod counts only with this.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use ahash::AHashMap;
use postern_os::uid_as_number;
use postern_policy::{Fact, Source};
use postern_proto::v1::{PlacedPod, PodUpdate, SavedPods};

type ByCluster = AHashMap<String, AHashMap<u128, Arc<Pod>>>;

#[derive(Default)]
pub struct Placements(RwLock<ByCluster>);

#[derive(Debug)]
pub struct Pod {
    pub placed: PlacedPod,
    /// As rules name it, with its namespace.
    service_account: String,
    is_deleted: AtomicBool,
}

impl Placements {
    pub fn find(&self, cluster: &str, uid: u128) -> Option<Arc<Pod>> {
        self.0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(cluster)?
            .get(&uid)
            .cloned()
    }

    pub fn apply(&self, update: PodUpdate) {
        // This is made before the lock is taken, which packet threads wait for.
        let numbered = |placed: PlacedPod| Some((uid_as_number(&placed.uid)?, Pod::new(placed)));
        let placed: AHashMap<u128, Arc<Pod>> =
            update.placed.into_iter().filter_map(numbered).collect();
        let mut removed: Vec<u128> = update
            .removed_uids
            .iter()
            .filter_map(|uid| uid_as_number(uid))
            .collect();

        let mut all = self.write();
        let pods = all.entry(update.cluster).or_default();
        if update.is_complete {
            removed.extend(pods.keys().filter(|uid| !placed.contains_key(uid)));
        }
        // A pod's node and its service account never change.
        for (uid, pod) in placed {
            pods.entry(uid).or_insert(pod);
        }
        for pod in removed.iter().filter_map(|uid| pods.remove(uid)) {
            pod.is_deleted.store(true, Ordering::Relaxed);
        }
    }

    pub fn forget(&self, cluster: &str) {
        self.write().remove(cluster);
    }

    pub fn to_saved(&self) -> SavedPods {
        let all = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let clusters = all.iter().map(|(cluster, pods)| PodUpdate {
            cluster: cluster.clone(),
            is_complete: true,
            placed: pods.values().map(|pod| pod.placed.clone()).collect(),
            removed_uids: Vec::new(),
        });
        SavedPods {
            clusters: clusters.collect(),
        }
    }

    fn write(&self) -> RwLockWriteGuard<'_, ByCluster> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pod {
    fn new(placed: PlacedPod) -> Arc<Self> {
        let service_account = format!("{}/{}", placed.namespace, placed.service_account);
        Arc::new(Self {
            placed,
            service_account,
            is_deleted: false.into(),
        })
    }

    pub fn is_deleted(&self) -> bool {
        self.is_deleted.load(Ordering::Relaxed)
    }

    /// `node` with what this pod adds to it.
    pub fn on<'a>(&'a self, node: Source<'a>) -> Source<'a> {
        Source {
            namespace: Fact::Is(&self.placed.namespace),
            service_account: Fact::Is(&self.service_account),
            ..node
        }
    }
}
