//! What one hub asks of another that shares its database.

use std::net::SocketAddr;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use postern_model::{Actor, ClusterName, NodeId, RunKind, RunRecord};
use tokio::io::DuplexStream;

use crate::base::error::Result;

#[async_trait]
pub trait PeerHubs: Send + Sync {
    /// Opens a relay to a node whose agent is connected to `hub`.
    async fn open_relay(
        &self,
        hub: SocketAddr,
        node: &NodeId,
        target: RelayTarget,
    ) -> Result<DuplexStream>;

    /// A run's workspace and output are on the disk of the hub that made it.
    async fn start_run(
        &self,
        hub: SocketAddr,
        actor: &Actor,
        request: RunRequest,
    ) -> Result<RunRecord>;

    async fn follow_run(
        &self,
        hub: SocketAddr,
        run: &RunId,
    ) -> Result<BoxStream<'static, Result<RunOutput>>>;
}

/// All that a hub can reach on a node.
#[derive(Clone, Copy, PartialEq)]
pub enum RelayTarget {
    Talos,
    Kubernetes,
    /// The agent's recent log.
    Log,
}

#[derive(Clone)]
pub struct RunRequest {
    pub cluster: ClusterName,
    pub kind: RunKind,
    /// For an apply: the number of the run that made the plan.
    pub plan: u32,
    /// Whether the plan may replace the VPC or the control planes.
    pub allow_replace: bool,
}

#[derive(Clone)]
pub struct RunId {
    pub cluster: ClusterName,
    pub number: u32,
}

/// Some of what OpenTofu has printed.
pub struct RunOutput {
    pub lines: Vec<String>,
    /// Set on the last page.
    pub ended: Option<RunRecord>,
}

impl RunRequest {
    pub fn new(cluster: &ClusterName, kind: RunKind) -> Self {
        Self {
            cluster: cluster.clone(),
            kind,
            plan: 0,
            allow_replace: false,
        }
    }
}
