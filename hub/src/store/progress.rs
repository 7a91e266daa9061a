//! How far the hub has got with a cluster and with each node. It is stored as JSON, so a new field needs a default.

use std::collections::{BTreeMap, BTreeSet};

use postern_talos::Version;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};

use super::{NodeRecord, Topic, Tx, place, to_json};
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterProgress {
    pub formation: Formation,
    /// Holds the rollout until the next `apply`.
    pub stop: Option<Stop>,
    /// When an `apply` last lifted one.
    pub resumed_at: i64,
    /// These two are cleared by each `apply`.
    pub access_is_granted: bool,
    pub manifests_are_current: bool,
    /// The hash of each object of the manifests as it was last applied.
    pub manifests: Option<BTreeMap<String, String>>,
    /// Since when Kubernetes has refused one.
    pub refused_since: Option<i64>,
    /// Why the latest call failed, if it is one that the hub makes again.
    pub trouble: Option<String>,
    /// The backup that etcd is to start from.
    pub restore: Option<String>,
    /// A restored etcd may hold the Nodes of machines that are gone.
    pub must_sweep: bool,
    pub vacancies: Vec<Vacancy>,
    /// By pool, the instances whose launch was abandoned since a node of it last turned healthy.
    pub abandoned: BTreeMap<String, BTreeSet<String>>,
}

/// The place of an approved node that has left, which a new one may take unasked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vacancy {
    pub pool: String,
    pub node: String,
    pub since: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Formation {
    #[default]
    Unformed,
    Chosen(Choice),
    Formed,
    /// It ran before the hub knew of it.
    Imported,
}

/// The one control plane that may be bootstrapped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub node_id: String,
    /// A call may have reached it. This is stored before the call is made.
    pub was_asked: bool,
    /// The boot in which it said yes.
    pub agreed_in: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub node: String,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeProgress {
    /// Set once a config has been released to it. In a change, it is what the change leads to.
    pub setup: Option<Setup>,
    pub change: Option<Change>,
    /// At any time.
    pub was_healthy: bool,
    /// When the hub rebooted it because its services had given up.
    pub retried_at: Vec<i64>,
    /// It is pending only for want of a vacancy.
    pub may_replace: bool,
    /// A control plane gets its config only once etcd can take it.
    pub may_join: bool,
    /// It is in line to leave, for this cause and in these words.
    pub removal: Option<(Cause, String)>,
    pub departure: Option<Departure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub cause: Cause,
    pub why: String,
    pub since: i64,
    /// Its pods have until then.
    pub deadline: i64,
    pub is_drained: bool,
    /// It has been asked to leave etcd.
    pub has_left: bool,
    /// Its history says that it has.
    #[serde(default)]
    pub is_out: bool,
    /// Why the latest call for it failed.
    pub trouble: Option<String>,
}

/// A departure's cause only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Remove,
    Replace,
    Spot,
    Terminating,
    Dead,
}

impl Departure {
    pub fn new(cause: Cause, why: String, since: i64, seconds_to_drain: i64) -> Self {
        Self {
            cause,
            why,
            since,
            deadline: since + seconds_to_drain,
            is_drained: false,
            has_left: false,
            is_out: false,
            trouble: None,
        }
    }
}

impl Cause {
    /// Nothing happens to the machine unless the hub does it.
    pub fn is_voluntary(self) -> bool {
        self <= Self::Replace
    }
}

/// All that tells two configs, or two installs, of one node apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// See [`postern_cluster::Inputs`]. Empty if it is not known which config the node took.
    pub inputs: String,
    pub kubernetes: Version,
    pub kubelet: Version,
    pub talos: Version,
    pub installer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub kind: ChangeKind,
    pub from: Setup,
    pub began_at: i64,
    /// The node's boot at that time.
    pub boot_id: String,
    /// It must get back to at least this.
    pub before: Condition,
    /// Whether the node reboots for it, once it has said so.
    pub reboots: Option<bool>,
    pub well_since: Option<i64>,
}

/// In the order that they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Upgrade,
    Config,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub healthy: bool,
    pub serves_api: bool,
    /// Its controller manager and its scheduler run too.
    pub controls: bool,
    pub ready: bool,
}

impl Formation {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Formed | Self::Imported)
    }
}

impl NodeProgress {
    /// What it runs, or may still run.
    pub fn setups(&self) -> impl Iterator<Item = &Setup> {
        self.change.iter().map(|change| &change.from).chain(&self.setup)
    }
}

impl Tx {
    pub async fn progress(&mut self, cluster: &str) -> Result<ClusterProgress> {
        let sealed = query_scalar("SELECT progress FROM clusters WHERE name = $1").bind(cluster);
        let Some::<String>(sealed) = sealed.fetch_optional(&mut *self.db).await?.flatten() else {
            return Ok(ClusterProgress::default());
        };
        let json = self.shared.sealer.open(&place(cluster, "progress"), &sealed)?;
        let damaged = |_| anyhow::anyhow!("the store holds a damaged `progress` of cluster {cluster}");
        Ok(serde_json::from_slice(json.expose_secret()).map_err(damaged)?)
    }

    pub async fn save_progress(&mut self, cluster: &str, progress: &ClusterProgress) -> Result<()> {
        let sealed = self.shared.sealer.seal(&place(cluster, "progress"), to_json(progress)?.as_bytes())?;
        let sql = "UPDATE clusters SET progress = $2 WHERE name = $1";
        query(sql).bind(cluster).bind(sealed).execute(&mut *self.db).await?;
        self.touched.push(Topic::Cluster(cluster.into()));
        Ok(())
    }

    /// Unlike `save_node`, it wakes no gateway.
    pub async fn save_node_progress(&mut self, node: &NodeRecord) -> Result<()> {
        let sql = "UPDATE nodes SET progress = $2 WHERE id = $1";
        query(sql).bind(&node.id).bind(to_json(&node.progress)?).execute(&mut *self.db).await?;
        self.touched.extend([Topic::Node(node.id.clone()), Topic::Cluster(node.cluster.clone())]);
        Ok(())
    }
}
