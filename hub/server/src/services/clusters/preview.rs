//! What a file will do to the nodes that run, and what of that cannot be undone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use postern_cluster::Cluster;
use postern_model::{AppliedConfig, ChangeKind, ClusterRecord, GatewayRecord, NodeRecord};
use postern_planner::{Answer, Goal};
use postern_policy::Mode;
use postern_talos::Version;

use super::Clusters;
use crate::shared::node_api::{NodeCall, NodeRef};

const NODES_AT_ONCE: usize = 32;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct NodePreview {
    pub record: NodeRecord,
    /// The versions that the node moves to, if they change.
    pub talos: Option<Version>,
    pub kubernetes: Option<Version>,
    pub reboots: Option<bool>,
    /// What the node has once the whole rollout is over.
    config: AppliedConfig,
}

impl NodePreview {
    pub fn is_upgraded(&self) -> bool {
        self.talos.is_some() || self.kubernetes.is_some()
    }

    /// Nodes with the same key go from one config to another alike.
    fn key(&self) -> [String; 3] {
        let has = self.record.progress.config.as_ref().unwrap_or(&self.config);
        [
            has.inputs.clone(),
            has.talos.to_string(),
            self.config.inputs.clone(),
        ]
    }
}

/// Each node that the rollout of `new` will change, now or in a later stage.
pub fn nodes_to_change(new: &ClusterRecord, nodes: Vec<NodeRecord>) -> Vec<NodePreview> {
    let Some(goal) = Goal::new(new, []) else {
        return Vec::new();
    };
    let preview = |record: NodeRecord| {
        let (kind, _) = goal
            .next_change(&record)
            .filter(|_| record.progress.departure.is_none())?;
        let has = record.progress.config.as_ref()?;
        let config = goal.config_for(&record);
        let is_upgrade = kind == ChangeKind::Upgrade;
        let moves = (&has.kubernetes, &has.kubelet) != (&config.kubernetes, &config.kubelet);
        Some(NodePreview {
            talos: is_upgrade.then(|| config.talos.clone()),
            kubernetes: moves.then(|| config.kubelet.clone()),
            reboots: is_upgrade.then_some(true),
            config,
            record,
        })
    };
    nodes.into_iter().filter_map(preview).collect()
}

/// The upgrades that `new` begins, each in the words that follow "this would".
pub fn upgrades(old: &Cluster, new: &Cluster, nodes: &[NodePreview]) -> Vec<String> {
    let Some((was, talos)) = old.talos.as_ref().zip(new.talos.as_ref()) else {
        return Vec::new();
    };
    let moving = |is_new: bool, what: String, moves: fn(&NodePreview) -> bool| {
        let count = nodes.iter().filter(|node| moves(node)).count();
        let nodes = if count == 1 {
            "1 node".into()
        } else {
            format!("{count} nodes")
        };
        (is_new && count > 0).then(|| format!("move {nodes} to {what}"))
    };
    let is_new_talos = (&was.version, &was.install_image) != (&talos.version, &talos.install_image);
    let is_new_kubernetes = was.kubernetes != talos.kubernetes;
    let upgrades = [
        moving(is_new_talos, format!("Talos {}", talos.version), |node| {
            node.talos.is_some()
        }),
        moving(
            is_new_kubernetes,
            format!("Kubernetes {}", talos.kubernetes),
            |node| node.kubernetes.is_some(),
        ),
    ];
    upgrades.into_iter().flatten().collect()
}

impl Clusters {
    /// What the first apply after the hub's restore does, in the words that follow "this would".
    pub(super) fn readmission(
        &self,
        new: &Cluster,
        nodes: &[NodeRecord],
        gateways: &[GatewayRecord],
    ) -> Option<String> {
        let from_backup = nodes
            .iter()
            .filter(|node| node.state.is_admitted() && node.progress.is_from_backup);
        from_backup
            .clone()
            .next()
            .filter(|_| new.egress.mode != Mode::Bypass)?;
        let statuses: Vec<_> = gateways
            .iter()
            .filter_map(|gateway| self.presence.gateways.get(&gateway.id))
            .collect();
        let is_withheld = |node: &&NodeRecord| {
            statuses
                .iter()
                .any(|it| it.withheld_nodes.binary_search(&node.id).is_ok())
        };
        let withheld: Vec<&str> = from_backup
            .filter(is_withheld)
            .map(|node| node.name.as_str())
            .collect();
        let all = "admit every node in the hub's backup";
        Some(match &withheld[..] {
            [] => format!("{all}, also any that was cut off since"),
            names => format!("{all}, also {}, which gateways keep out", names.join(", ")),
        })
    }

    /// Has one node of each kind try its new config, which changes nothing. Returns a warning for each that refuses it.
    pub(super) async fn ask_about_reboots(
        &self,
        new: &Arc<ClusterRecord>,
        nodes: &mut [NodePreview],
    ) -> Vec<String> {
        let can_ask = |node: &&NodePreview| {
            node.reboots.is_none() && self.presence.is_connected(&node.record.id)
        };
        let samples: HashMap<_, &NodePreview> = nodes
            .iter()
            .filter(can_ask)
            .map(|node| (node.key(), node))
            .collect();
        let asked = samples
            .into_iter()
            .map(|(key, node)| self.try_config(new, node, key))
            .collect::<Vec<_>>();
        let answers: Vec<_> = stream::iter(asked)
            .buffer_unordered(NODES_AT_ONCE)
            .collect()
            .await;

        let mut warnings = Vec::new();
        let mut reboots = HashMap::new();
        for (key, name, answer) in answers.into_iter().flatten() {
            match answer {
                Answer::Refused { why, .. } => warnings.push(why.about(&name).in_full()),
                answer => drop(reboots.insert(key, answer == Answer::Reboots)),
            }
        }
        for node in nodes {
            node.reboots = node.reboots.or(reboots.get(&node.key()).copied());
        }
        warnings.sort();
        warnings
    }

    async fn try_config<K>(
        &self,
        new: &Arc<ClusterRecord>,
        node: &NodePreview,
        key: K,
    ) -> Option<(K, String, Answer)> {
        let mut record = node.record.clone();
        record.progress.config = Some(node.config.clone());
        let config = self
            .renderer
            .render(new.clone(), record, Vec::new())
            .await
            .ok()?
            .ok()?;
        let call = self
            .node_api
            .call(NodeRef::new(new, &node.record), NodeCall::TryConfig(config));
        Some((
            key,
            node.record.name.clone(),
            tokio::time::timeout(ANSWER_TIMEOUT, call)
                .await
                .ok()?
                .ok()?,
        ))
    }
}
