//! Gathers all that is known of a cluster into a [`World`], from the fleet, the cloud and the nodes themselves.
//!
//! Control planes, and nodes that are changing or leaving, are always asked afresh. So are all the workers of a small
//! cluster. In a large one, a worker's last answer stands for a while, and a sweep in the background renews it. No
//! step is taken for a worker on such an answer: the reconciler has that worker asked afresh first.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use postern_cluster::Role;
use postern_model::{
    ClusterName, Diagnostic, GatewayRecord, NodeId, NodeRecord, NodeState, Timestamp,
};
use postern_os::clock::Clock;
use postern_os::text::sanitize;
use postern_planner::{
    KubeNode, Node, NodeError, Observation, World, needs_every_node, needs_kubernetes, witnesses,
};
use postern_policy::Mode;

use crate::base::error::Result;
use crate::base::hub_directory::HubDirectory;
use crate::base::presence::Presence;
use crate::shared::cloud_cache::{CloudCache, SECONDS_FRESH};
use crate::shared::fleet::Fleet;
use crate::shared::node_api::{NodeApi, NodeRef};
use crate::shared::policies::Policies;

/// A cluster with more nodes is large. It is also how many more of its workers one pass of the reconciler asks.
const SMALL_CLUSTER: usize = 100;
const NODES_AT_ONCE: usize = 64;
/// One sweep renews at least this part of a large cluster's answers.
const SWEEPS_FOR_ALL: usize = 50;
/// In a large cluster, for how many seconds each kind of answer stands.
const ANSWER_FOR: i64 = 10 * 60;
const KUBERNETES_NODES_FOR: i64 = 30;
const CLOUD_FOR_A_READER: i64 = 10;
/// After any longer wait for Kubernetes, the control planes are asked again, since a step may take one down.
const ETCD_STANDS_FOR: Duration = Duration::from_secs(5);

pub struct Observer {
    pub fleet: Arc<Fleet>,
    pub presence: Arc<Presence>,
    pub hubs: Arc<HubDirectory>,
    pub cloud: Arc<CloudCache>,
    pub policies: Arc<Policies>,
    pub node_api: Arc<dyn NodeApi>,
    pub clock: Arc<dyn Clock>,
    pub memory: Mutex<Memory>,
}

#[derive(Default)]
pub struct Memory {
    /// From the last report on each cluster.
    versions: HashMap<ClusterName, HashMap<NodeId, Versions>>,
    /// This field and the next are only for large clusters.
    answers: HashMap<NodeId, LastAnswer>,
    kubernetes_nodes: HashMap<ClusterName, (Timestamp, Arc<KubeNodes>)>,
}

/// What a node runs.
#[derive(Clone, Default)]
pub struct Versions {
    pub talos: Option<String>,
    pub kubernetes: Option<String>,
}

type KubeNodes = HashMap<String, KubeNode>;

#[derive(Clone)]
struct LastAnswer {
    at: Timestamp,
    boot_id: Option<String>,
    seen: Result<Observation, NodeError>,
}

impl LastAnswer {
    fn is_healthy(&self) -> bool {
        self.seen.as_ref().is_ok_and(|seen| seen.trouble.is_none())
    }
}

/// What a world is loaded for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// The `wanted` workers are asked afresh, since there is a step for each of them.
    Deciding {
        wanted: &'a HashSet<NodeId>,
    },
    Reporting,
}

/// The nodes that were not asked afresh, each with the time of the answer that stands for it, if one does.
pub type Remembered = HashMap<NodeId, Option<Timestamp>>;

impl Observer {
    /// The cluster's records and its cloud, with no node asked yet.
    pub async fn load_world(&self, name: &ClusterName, purpose: Purpose<'_>) -> Result<World> {
        let (cluster, progress, records, gone) = {
            let fleet = self.fleet.read().await?;
            let cluster = fleet.cluster(name)?;
            let records: Vec<_> = fleet.nodes(Some(name)).cloned().collect();
            (
                cluster.record.clone(),
                cluster.progress.clone(),
                records,
                fleet.gone_nodes(Some(name)).cloned().collect(),
            )
        };
        let may_be_older = matches!(purpose, Purpose::Reporting) && records.len() > SMALL_CLUSTER;
        let cloud = self
            .cloud
            .look(
                &cluster,
                &records,
                if may_be_older {
                    CLOUD_FOR_A_READER
                } else {
                    SECONDS_FRESH
                },
            )
            .await;
        let node = |record: Arc<NodeRecord>| {
            let agent = self.presence.agents.get(&record.id);
            let activity = agent
                .as_ref()
                .filter(|_| record.state == NodeState::Approved)
                .map(|agent| &agent.activity);
            Node {
                is_busy: false,
                is_remembered: false,
                is_connected: agent.is_some(),
                boot_id: (!record.progress.was_healthy)
                    .then(|| self.presence.boot_id(&record.id))
                    .flatten(),
                agent_status: activity.and_then(Option::as_deref).map(Diagnostic::parse),
                seen: Err(NodeError::NotAsked),
                in_kubernetes: None,
                has_way_out: cluster.spec.egress.mode == Mode::Bypass
                    || self.presence.has_tunnel(&record.id),
                denied: Vec::new(),
                fetched: None,
                record,
            }
        };
        let lacks_mirror =
            |gateway: &&GatewayRecord| gateway.endpoint.is_some() && !gateway.has_mirror;
        let old_gateway = self
            .fleet
            .read()
            .await?
            .gateways()
            .iter()
            .find(lacks_mirror)
            .map(|it| it.id.clone());
        Ok(World {
            gateway_without_mirror: old_gateway
                .filter(|_| cluster.spec.egress.mode != Mode::Bypass),
            now: self.clock.now(),
            watched_since: self.hubs.watched_since(),
            nodes: records.into_iter().map(node).collect(),
            cluster,
            progress,
            etcd: Err(NodeError::NotAsked),
            cloud,
            gone,
            kubernetes: None,
        })
    }

    /// Fills in how the nodes are. Workers that have settled are left out, unless the purpose rests on them.
    pub async fn observe(&self, world: &mut World, purpose: Purpose<'_>) -> Result<Remembered> {
        let (everyone, wanted, more_to_ask) = match purpose {
            Purpose::Deciding { wanted } if needs_every_node(world) => {
                (true, wanted | &witnesses(world), SMALL_CLUSTER)
            }
            Purpose::Deciding { wanted } => (false, wanted.clone(), SMALL_CLUSTER),
            Purpose::Reporting => (true, HashSet::new(), 0),
        };
        let mut to_ask = Vec::new();
        let mut others = Vec::new();
        for index in 0..world.nodes.len() {
            let record = &world.nodes[index].record;
            let must_be_fresh = !is_idle_worker(record) || wanted.contains(&record.id);
            if record.role == Role::Host
                || !(must_be_fresh || everyone || !record.progress.was_healthy)
            {
                continue;
            }
            match check_can_answer(world, &world.nodes[index]) {
                Err(why) => world.nodes[index].seen = Err(why),
                Ok(()) if must_be_fresh || !is_large(world) => to_ask.push(index),
                Ok(()) => others.push((index, self.last_answer(record))),
            }
        }

        // What holds a plan up is a worker that is not known to be healthy, so a few of those are asked in each pass.
        let is_healthy =
            |last: &Option<LastAnswer>| last.as_ref().is_some_and(LastAnswer::is_healthy);
        others.sort_by_key(|(_, last)| (is_healthy(last), last.as_ref().map(|last| last.at)));
        let in_doubt = others
            .iter()
            .take(more_to_ask)
            .take_while(|(_, last)| !is_healthy(last))
            .count();
        to_ask.extend(others.drain(..in_doubt).map(|(index, _)| index));
        let mut remembered = Remembered::with_capacity(others.len());
        for (index, last) in others {
            let node = &mut world.nodes[index];
            remembered.insert(node.record.id.clone(), last.as_ref().map(|last| last.at));
            node.is_remembered = true;
            node.seen = last.map_or(Err(NodeError::NotAsked), |last| last.seen);
        }

        self.ask_all(world, to_ask).await;
        self.add_etcd(world).await;
        if everyone
            || world
                .nodes
                .iter()
                .any(|node| node.record.progress.departure.is_some())
        {
            self.add_kubernetes(world, purpose).await;
        } else if needs_kubernetes(world) {
            // No node is taken down on this, so in a large cluster a reader's recent list will do.
            self.add_kubernetes(world, Purpose::Reporting).await;
        }
        self.add_denials(world).await?;
        if matches!(purpose, Purpose::Reporting) {
            let versions = world
                .nodes
                .iter()
                .map(|node| (node.record.id.clone(), versions_seen(node)))
                .collect();
            self.memory
                .lock()
                .versions
                .insert(world.cluster.name.clone(), versions);
        }
        world.now = self.clock.now();
        world.watched_since = self.hubs.watched_since();
        Ok(remembered)
    }

    /// What the node last reported, or else what its config has. An instance's image may hold another Talos than that.
    pub fn versions_of(&self, node: &NodeRecord) -> Versions {
        let seen = self
            .memory
            .lock()
            .versions
            .get(&node.cluster)
            .and_then(|all| all.get(&node.id).cloned());
        let Versions { talos, kubernetes } = seen.unwrap_or_default();
        let config = node.progress.configs().next();
        Versions {
            talos: talos.or_else(|| Some(config?.talos.to_string())),
            kubernetes: kubernetes.or_else(|| Some(config?.kubelet.to_string())),
        }
    }

    /// In each large cluster, asks every worker for which no answer stands, and those whose answers are the oldest.
    pub async fn sweep(&self) -> Result<()> {
        let now = self.clock.now();
        self.memory
            .lock()
            .answers
            .retain(|_, last| now - last.at < ANSWER_FOR);
        let large: Vec<ClusterName> = {
            let fleet = self.fleet.read().await?;
            let names = fleet.clusters().map(|cluster| &cluster.record.name);
            names
                .filter(|name| fleet.nodes(Some(name)).count() > SMALL_CLUSTER)
                .cloned()
                .collect()
        };
        for name in large {
            let mut world = self.load_world(&name, Purpose::Reporting).await?;
            let can_ask = |(_, node): &(_, &Node)| {
                is_idle_worker(&node.record) && check_can_answer(&world, node).is_ok()
            };
            let with_age = |(index, node): (_, &Node)| {
                (self.last_answer(&node.record).map(|last| last.at), index)
            };
            let mut due: Vec<_> = world
                .nodes
                .iter()
                .enumerate()
                .filter(can_ask)
                .map(with_age)
                .collect();
            due.sort_unstable();
            due.truncate(
                due.partition_point(|(at, _)| at.is_none()) + due.len().div_ceil(SWEEPS_FOR_ALL),
            );
            self.ask_all(
                &mut world,
                due.into_iter().map(|(_, index)| index).collect(),
            )
            .await;
        }
        Ok(())
    }

    /// The node's last answer, if that is from this boot and still stands.
    fn last_answer(&self, node: &NodeRecord) -> Option<LastAnswer> {
        let boot_id = self.presence.boot_id(&node.id);
        let stands =
            |last: &&LastAnswer| last.boot_id == boot_id && self.clock.now() - last.at < ANSWER_FOR;
        self.memory
            .lock()
            .answers
            .get(&node.id)
            .filter(stands)
            .cloned()
    }

    async fn ask_all(&self, world: &mut World, indices: Vec<usize>) {
        let view: &World = world;
        let ask = |index: usize| async move {
            let record = &view.nodes[index].record;
            let answer = self.ask(view, record).await;
            if is_large(view) {
                self.memory
                    .lock()
                    .answers
                    .insert(record.id.clone(), answer.clone());
            }
            (index, answer.seen)
        };
        let answers: Vec<_> = stream::iter(indices)
            .map(ask)
            .buffer_unordered(NODES_AT_ONCE)
            .collect()
            .await;
        for (index, seen) in answers {
            world.nodes[index].seen = seen;
        }
    }

    async fn ask(&self, world: &World, node: &NodeRecord) -> LastAnswer {
        let at = self.clock.now();
        let boot_id = self.presence.boot_id(&node.id);
        let asks_for_etcd_data = !world.progress.formation.is_done();
        let seen = match (
            self.node_api
                .observe(NodeRef::new(&world.cluster, node), asks_for_etcd_data)
                .await,
            &boot_id,
        ) {
            (Err(why), _) => Err(why),
            // Answers from two boots must not pass for one.
            (Ok(seen), Some(id)) if self.presence.boot_id(&node.id) == boot_id => Ok(Observation {
                boot_id: id.clone(),
                ..seen
            }),
            (Ok(_), _) => Err(NodeError::Restarted),
        };
        LastAnswer { at, boot_id, seen }
    }

    async fn add_etcd(&self, world: &mut World) {
        world.etcd = Err(NodeError::Failed("no control plane runs it".into()));
        let heard: Vec<u64> = world
            .nodes
            .iter()
            .filter_map(|node| node.seen.as_ref().ok()?.member_id)
            .collect();
        for via in running_etcd(&world.nodes) {
            world.etcd = self
                .node_api
                .etcd_members(NodeRef::new(&world.cluster, &via.record), &heard)
                .await;
            if world.etcd.is_ok() {
                break;
            }
        }
    }

    async fn add_kubernetes(&self, world: &mut World, purpose: Purpose<'_>) {
        let serving = running_etcd(&world.nodes)
            .into_iter()
            .filter(|node| node.condition().serves_api);
        let Some(via) = serving.min_by_key(|node| node.record.progress.departure.is_some()) else {
            return;
        };
        let cluster = world.cluster.clone();
        let via = via.record.clone();
        let via = NodeRef::new(&cluster, &via);
        let began = Instant::now();
        let known = self.list_kubernetes_nodes(world, via, purpose).await;
        if began.elapsed() > ETCD_STANDS_FOR {
            let answered = |index: &usize| {
                world.nodes[*index].is_control_plane() && world.nodes[*index].seen.is_ok()
            };
            let control_planes = (0..world.nodes.len()).filter(answered).collect();
            self.ask_all(world, control_planes).await;
            self.add_etcd(world).await;
        }
        let Some(known) = known else { return };
        world.kubernetes = Some(via.node.id.clone());
        for node in &mut world.nodes {
            // A patch may have given it another host name. But an address may be another machine's by now, or have been.
            let record = &node.record;
            let is_still_its_own =
                || record.fixed_address(&cluster.spec).is_some() || node.is_connected;
            let other_name = || match record.instance_id() {
                Some(id) => Some(id.to_string()),
                None => record
                    .addresses(&cluster.spec)
                    .next()
                    .filter(|_| is_still_its_own())
                    .map(|it| it.to_string()),
            };
            node.in_kubernetes = known
                .get(&record.name)
                .or_else(|| known.get(&other_name()?))
                .cloned();
            if let (Some(found), Ok(seen)) = (&node.in_kubernetes, &mut node.seen)
                && seen.api_server.is_ok()
            {
                let pods = self.node_api.control_plane_pods(via, &found.name).await;
                seen.api_server = Ok(pods.api_server_image);
                seen.failing_controller = pods.failing_controller;
            }
        }
    }

    async fn list_kubernetes_nodes(
        &self,
        world: &World,
        via: NodeRef<'_>,
        purpose: Purpose<'_>,
    ) -> Option<Arc<KubeNodes>> {
        let now = self.clock.now();
        if is_large(world) && matches!(purpose, Purpose::Reporting) {
            let mut memory = self.memory.lock();
            memory
                .kubernetes_nodes
                .retain(|_, (at, _)| now - *at < KUBERNETES_NODES_FOR);
            if let Some((_, known)) = memory.kubernetes_nodes.get(&world.cluster.name) {
                return Some(known.clone());
            }
        }
        let known = Arc::new(self.node_api.kubernetes_nodes(via).await.ok()?);
        if is_large(world) {
            self.memory
                .lock()
                .kubernetes_nodes
                .insert(world.cluster.name.clone(), (now, known.clone()));
        }
        Some(known)
    }

    /// A node whose services have given up is always looked into, since a reboot rests on that. For other unhealthy
    /// nodes, denials only explain, and only the first are shown.
    async fn add_denials(&self, world: &mut World) -> Result<()> {
        let is_unhealthy = |Node {
                                seen,
                                record,
                                is_connected,
                                has_way_out,
                                ..
                            }: &Node| match seen {
            Ok(seen) => seen.trouble.is_some(),
            // A machine has no API while it pulls its installer.
            Err(_) => {
                !record.progress.was_healthy
                    && record.progress.config.is_some()
                    && (*is_connected || *has_way_out)
            }
        };
        let mut unhealthy: Vec<&mut Node> = world
            .nodes
            .iter_mut()
            .filter(|node| is_unhealthy(node))
            .collect();
        let mut places = 0..SMALL_CLUSTER;
        unhealthy.retain(|node| node.given_up().is_some() || places.next().is_some());
        let ids: Vec<NodeId> = unhealthy
            .iter()
            .map(|node| node.record.id.clone())
            .collect();
        for (node, hosts) in unhealthy.into_iter().zip(
            self.policies
                .still_denied(&world.cluster.name, &ids)
                .await?,
        ) {
            node.denied = hosts;
            if node.seen.as_ref().ok().is_none_or(|seen| seen.is_early())
                && node.record.instance.is_none()
            {
                node.fetched = self.policies.largest_download(&node.record.id).await?;
            }
        }
        Ok(())
    }
}

fn versions_seen(node: &Node) -> Versions {
    let kubernetes = node
        .in_kubernetes
        .as_ref()
        .and_then(|found| sanitize(&found.kubelet));
    Versions {
        talos: node.seen.as_ref().ok().map(|seen| seen.talos.clone()),
        kubernetes,
    }
}

fn is_large(world: &World) -> bool {
    world.nodes.len() > SMALL_CLUSTER
}

/// Whether the node is a worker that is neither changing nor leaving.
fn is_idle_worker(NodeRecord { role, progress, .. }: &NodeRecord) -> bool {
    *role == Role::Worker && progress.change.is_none() && progress.departure.is_none()
}

fn check_can_answer(world: &World, node: &Node) -> Result<(), NodeError> {
    if node.record.state != NodeState::Configured {
        Err(NodeError::NotConfigured(node.record.state))
    } else if world.is_terminated(node) {
        Err(NodeError::Terminated)
    } else if !node.is_connected {
        Err(NodeError::NotConnected)
    } else {
        Ok(())
    }
}

/// The control planes that run etcd, healthy ones first.
fn running_etcd(nodes: &[Node]) -> Vec<&Node> {
    let mut running: Vec<&Node> = nodes
        .iter()
        .filter(|node| node.seen.as_ref().is_ok_and(|seen| seen.etcd_runs))
        .collect();
    running.sort_by_key(|node| !node.condition().healthy);
    running
}
