//! The clusters, nodes and gateways in memory, kept current by the store's changes.
//!
//! Lists, assignments, gateways' updates and the reconciler read from here. Writes and authentication ask the database.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use postern_model::{
    ClusterName, ClusterProgress, ClusterRecord, GatewayRecord, NodeId, NodeRecord, NodeState,
    Timestamp,
};
use postern_policy::Rule;
use postern_store::{Change, Journal, ReadTx, Store};
use secrecy::SecretString;

use crate::base::error::Result;

pub struct Fleet {
    store: Store,
    journal: Journal,
    /// The changes that were taken from the journal and are not applied yet. It is locked while they are loaded.
    unapplied: tokio::sync::Mutex<HashSet<Change>>,
    /// The position in the journal that `state` has reached.
    position: AtomicU64,
    state: RwLock<FleetState>,
}

#[derive(Default)]
pub struct FleetState {
    clusters: BTreeMap<ClusterName, ClusterState>,
    /// The clusters whose records cannot be read, each with the cause. They are not in `clusters`.
    damaged: BTreeMap<ClusterName, String>,
    nodes: HashMap<NodeId, Arc<NodeRecord>>,
    in_order: BTreeMap<ClusterName, BTreeMap<SortKey, Arc<NodeRecord>>>,
    gateways: Vec<GatewayRecord>,
}

pub struct ClusterState {
    pub record: Arc<ClusterRecord>,
    pub progress: ClusterProgress,
    temporary_rules: Vec<Rule>,
    /// The secrets that the policy names, by name.
    pub logins: BTreeMap<String, SecretString>,
}

/// A node's pool, its time of enrolment, its name and its id.
type SortKey = (String, Timestamp, String, NodeId);

/// What was read of the records that changed. `None` stands for a record that was deleted.
#[derive(Default)]
struct Update {
    replaces_everything: bool,
    clusters: Vec<(ClusterName, Option<ClusterState>)>,
    damaged: Vec<(ClusterName, String)>,
    nodes: HashMap<NodeId, Option<NodeRecord>>,
    gateways: Option<Vec<GatewayRecord>>,
}

impl Fleet {
    pub fn new(store: Store) -> Self {
        let journal = store.changes().journal();
        Self {
            store,
            journal,
            unapplied: Default::default(),
            position: 0.into(),
            state: RwLock::default(),
        }
    }

    /// The state, with every change that this hub had announced when this was called.
    pub async fn read(&self) -> Result<RwLockReadGuard<'_, FleetState>> {
        let wanted = self.journal.position();
        if self.position.load(Ordering::Acquire) < wanted {
            // Boxed, since each agent's stream would otherwise hold room for it.
            Box::pin(self.advance_to(wanted)).await?;
        }
        Ok(self.state.read())
    }

    /// For a record that was just read from the database. Another hub may have written it a moment ago.
    pub async fn catch_up_with(&self, node: &NodeRecord) -> Result<()> {
        if self
            .read()
            .await?
            .node(&node.id)
            .is_none_or(|known| **known != *node)
        {
            self.store.catch_up().await?;
        }
        Ok(())
    }

    /// Callers that wait here together share one load. If a caller is cancelled, the next one does its work.
    async fn advance_to(&self, wanted: u64) -> Result<()> {
        let mut unapplied = self.unapplied.lock().await;
        if self.position.load(Ordering::Acquire) >= wanted {
            return Ok(());
        }
        let (changes, position) = self.journal.take();
        unapplied.extend(changes);
        unapplied.retain(|change| {
            !matches!(
                change,
                Change::Users | Change::Hubs | Change::Alerts | Change::Other
            )
        });
        if !unapplied.is_empty() {
            let update = Update::load(&mut self.store.read().await?, &unapplied).await?;
            self.state.write().apply(update);
            *unapplied = HashSet::new();
        }
        self.position.store(position, Ordering::Release);
        Ok(())
    }
}

impl Update {
    async fn load(tx: &mut ReadTx, changes: &HashSet<Change>) -> Result<Self> {
        let mut update = Self {
            replaces_everything: changes.contains(&Change::Everything),
            ..Self::default()
        };
        let mut clusters = HashSet::new();
        let mut ids = Vec::new();
        for change in changes {
            match change {
                Change::Node { id, .. } => ids.push(id.clone()),
                Change::Cluster(name) | Change::Progress(name) => {
                    clusters.insert(name.clone());
                }
                _ => {}
            }
        }
        let nodes = if update.replaces_everything {
            clusters.extend(tx.cluster_names().await?);
            tx.all_nodes().await?
        } else {
            tx.nodes_with_ids(&ids).await?
        };
        update.nodes.extend(ids.into_iter().map(|id| (id, None)));
        update
            .nodes
            .extend(nodes.into_iter().map(|node| (node.id.clone(), Some(node))));
        for name in clusters {
            let state = match ClusterState::load(tx, &name).await {
                Err(postern_store::Error::DamagedCluster(name, cause)) => {
                    update.damaged.push((name, cause));
                    None
                }
                state => state?,
            };
            update.clusters.push((name, state));
        }
        if update.replaces_everything || changes.contains(&Change::Gateways) {
            update.gateways = Some(tx.gateways().await?);
        }
        Ok(update)
    }
}

impl ClusterState {
    async fn load(tx: &mut ReadTx, name: &ClusterName) -> postern_store::Result<Option<Self>> {
        let Some(record) = tx.find_cluster(name).await? else {
            return Ok(None);
        };
        let mut logins = BTreeMap::new();
        for login in record.spec.logins() {
            logins.extend(
                tx.secret(name, login)
                    .await?
                    .map(|value| (login.to_owned(), value)),
            );
        }
        Ok(Some(Self {
            logins,
            record,
            progress: tx.progress(name).await?,
            temporary_rules: tx
                .temporary_rules(name)
                .await?
                .into_iter()
                .map(|it| it.rule)
                .collect(),
        }))
    }

    /// The rules that have not ended, each with its `until`.
    pub fn temporary_rules(&self, now: Timestamp) -> Vec<Rule> {
        self.temporary_rules
            .iter()
            .filter(|rule| rule.until > Some(now.0))
            .cloned()
            .collect()
    }
}

impl FleetState {
    /// In the order of their names.
    pub fn clusters(&self) -> impl Iterator<Item = &ClusterState> {
        self.clusters.values()
    }

    pub fn cluster(&self, name: &ClusterName) -> Result<&ClusterState> {
        if let Some(cause) = self.damaged.get(name) {
            return Err(postern_store::Error::DamagedCluster(name.clone(), cause.clone()).into());
        }
        self.clusters
            .get(name)
            .ok_or_else(|| postern_store::Error::NoSuchCluster(name.clone()).into())
    }

    /// All that gateways allow beside the file: temporary rules, and Talos's registries while a node has no mirror.
    pub fn added_rules(&self, cluster: &ClusterState, now: Timestamp) -> Vec<Rule> {
        let lacks_mirror =
            |node: &Arc<NodeRecord>| node.state.is_admitted() && node.progress.lacks_mirror();
        let mut rules = cluster.temporary_rules(now);
        if self.nodes(Some(&cluster.record.name)).any(lacks_mirror) {
            rules.extend(cluster.record.spec.rules_without_the_mirror());
        }
        rules
    }

    pub fn damaged_clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.damaged.keys()
    }

    /// Also one that is gone.
    pub fn node(&self, id: &NodeId) -> Option<&Arc<NodeRecord>> {
        self.nodes.get(id)
    }

    /// The nodes of one cluster or of all, without those that are gone. They are sorted by cluster, pool and age.
    pub fn nodes<'a>(
        &'a self,
        cluster: Option<&'a ClusterName>,
    ) -> impl Iterator<Item = &'a Arc<NodeRecord>> + Clone {
        self.records(cluster)
            .filter(|node| node.state != NodeState::Gone)
    }

    pub fn gone_nodes<'a>(
        &'a self,
        cluster: Option<&'a ClusterName>,
    ) -> impl Iterator<Item = &'a Arc<NodeRecord>> + Clone {
        self.records(cluster)
            .filter(|node| node.state == NodeState::Gone)
    }

    /// Oldest first.
    pub fn gateways(&self) -> &[GatewayRecord] {
        &self.gateways
    }

    fn records<'a>(
        &'a self,
        cluster: Option<&'a ClusterName>,
    ) -> impl Iterator<Item = &'a Arc<NodeRecord>> + Clone {
        let clusters = self
            .in_order
            .iter()
            .filter(move |(name, _)| cluster.is_none_or(|wanted| wanted == *name));
        clusters.flat_map(|(_, nodes)| nodes.values())
    }

    fn apply(&mut self, update: Update) {
        if update.replaces_everything {
            *self = Self::default();
        }
        for (name, state) in update.clusters {
            self.damaged.remove(&name);
            match state {
                Some(state) => self.clusters.insert(name, state),
                None => self.clusters.remove(&name),
            };
        }
        self.damaged.extend(update.damaged);
        for (id, node) in update.nodes {
            if let Some(old) = self.nodes.remove(&id) {
                self.in_order
                    .entry(old.cluster.clone())
                    .or_default()
                    .remove(&sort_key(&old));
            }
            if let Some(node) = node.map(Arc::new) {
                self.in_order
                    .entry(node.cluster.clone())
                    .or_default()
                    .insert(sort_key(&node), node.clone());
                self.nodes.insert(id, node);
            }
        }
        self.in_order.retain(|_, nodes| !nodes.is_empty());
        if let Some(gateways) = update.gateways {
            self.gateways = gateways;
        }
    }
}

fn sort_key(node: &NodeRecord) -> SortKey {
    (
        node.pool.clone(),
        node.created_at,
        node.name.clone(),
        node.id.clone(),
    )
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use postern_os::clock::SystemClock;
    use postern_store::{Location, Sealer};

    use super::*;

    #[tokio::test]
    async fn the_fleet_equals_the_store_after_any_writes_even_if_readers_are_cancelled() {
        let dir = tempfile::tempdir().unwrap();
        let location = Location::File(dir.path().join("db"));
        let store = Store::open(location, Sealer::new(&[1; 32]), Arc::new(SystemClock))
            .await
            .unwrap();
        let fleet = Fleet::new(store.clone());
        let spec = postern_cluster::read(
            "{name: c, pools: [{name: a, role: host}, {name: b, role: host}]}",
        )
        .unwrap();
        let cluster = ClusterRecord::new(spec, String::new(), Timestamp(0));
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let mut tx = store.write().await.unwrap();
            if round == 0 {
                tx.save_cluster(&cluster).await.unwrap();
            }
            let pool = &cluster.spec.pools[random.usize(..2)];
            let new = NodeRecord::new(&cluster.name, pool, Timestamp(random.i64(..9)));
            match (random.u8(..4), random.choice(tx.all_nodes().await.unwrap())) {
                (0, Some(node)) => tx.forget_node(&node).await.unwrap(),
                (1, Some(node)) => tx
                    .save_node(&NodeRecord {
                        state: NodeState::Gone,
                        ..node
                    })
                    .await
                    .unwrap(),
                _ => tx.save_node(&new).await.unwrap(),
            }
            let expected = tx.nodes(&cluster.name).await.unwrap();
            tx.commit().await.unwrap();
            if random.bool() {
                drop(fleet.read().now_or_never());
            } else {
                let state = fleet.read().await.unwrap();
                assert_eq!(
                    Vec::from_iter(state.nodes(None).map(|node| NodeRecord::clone(node))),
                    expected
                );
            }
        }
    }
}
