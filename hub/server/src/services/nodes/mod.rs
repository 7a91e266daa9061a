//! Shows nodes, and takes operators' decisions on them.

mod decide;
mod peers;
mod removal;

use std::sync::Arc;

pub use decide::{DecideRequest, Decision};
pub use peers::NewPeer;
use postern_model::{Actor, AuditRecord, ClusterName, Diagnostic, NodeRecord, NodeState, Permission, TunnelRange};
use postern_os::text::printable;
use postern_store::Store;
use tokio::io::AsyncReadExt;

use crate::base::coordination::Coordination;
use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::shared::cloud_cache::CloudCache;
use crate::shared::fleet::Fleet;
use crate::shared::node_api::in_time;
use crate::shared::peer_hubs::RelayTarget;
use crate::shared::pick::pick_node;
use crate::shared::relays::Relays;

const LOG_LIMIT: u64 = 256 << 10;

pub struct Nodes {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub presence: Arc<Presence>,
    pub relays: Arc<Relays>,
    pub cloud: Arc<CloudCache>,
    pub coordination: Arc<Coordination>,
    pub tunnel_range: TunnelRange,
}

/// A node as one user may see it.
pub struct NodeView {
    pub record: Arc<NodeRecord>,
    /// Whether its agent is talking to a hub. For a stock WireGuard peer, whether it has a session with a gateway.
    pub is_connected: bool,
    pub has_tunnel: bool,
    /// What its agent says that it is doing.
    pub activity: Option<String>,
}

pub struct NodeDetails {
    pub node: NodeView,
    /// Why a rollout stopped at this node.
    pub stop: Option<String>,
    /// Oldest first.
    pub history: Vec<AuditRecord>,
}

pub struct NodeFilter {
    pub cluster: Option<ClusterName>,
    pub only_pending: bool,
    /// Whether to list the nodes that have left in the last week, in place of the others.
    pub gone: bool,
}

impl Nodes {
    pub async fn list(
        &self,
        actor: &Actor,
        NodeFilter { cluster, only_pending, gone }: NodeFilter,
    ) -> Result<Vec<NodeView>> {
        actor.require(Permission::Read)?;
        let mut records: Vec<Arc<NodeRecord>> = {
            let fleet = self.fleet.read().await?;
            let cluster = cluster.as_ref();
            cluster.map(|name| fleet.cluster(name)).transpose()?;
            if gone { fleet.gone_nodes(cluster).cloned().collect() } else { fleet.nodes(cluster).cloned().collect() }
        };
        records.retain(|node| !only_pending || node.state == NodeState::Pending);
        Ok(records.into_iter().map(|node| self.view(actor, node)).collect())
    }

    /// A page of the nodes in which `text` is found. Pending ones come first, and the longest waiting at the top.
    pub async fn search(&self, actor: &Actor, text: &str, skip: usize, limit: usize) -> Result<Vec<NodeView>> {
        actor.require(Permission::Read)?;
        let mut records: Vec<Arc<NodeRecord>> = self.fleet.read().await?.nodes(None).cloned().collect();
        let text = text.to_lowercase();
        records.retain(|node| text.is_empty() || searchable(node).contains(&text));
        let place = |node: &NodeRecord| (node.state != NodeState::Pending, node.created_at);
        records.sort_by(|one, other| place(one).cmp(&place(other)).then_with(|| one.name.cmp(&other.name)));
        Ok(records.into_iter().skip(skip).take(limit).map(|node| self.view(actor, node)).collect())
    }

    pub async fn get(&self, actor: &Actor, wanted: &str) -> Result<NodeDetails> {
        actor.require(Permission::Read)?;
        let node = self.find(wanted, true).await?;
        let mut tx = self.store.read().await?;
        let stop = tx.progress(&node.cluster).await?.stop.filter(|stop| stop.node == node.name);
        let launch = node.instance.as_ref().map(|instance| AuditRecord {
            number: 0,
            at: instance.launched_at,
            actor: "aws".into(),
            address: None,
            action: "launched".into(),
            subject: node.id.to_string(),
            detail: format!("from {} in {}", instance.image, instance.zone),
        });
        let history = launch.into_iter().chain(tx.history(&node.id).await?).collect();
        Ok(NodeDetails { node: self.view(actor, node), stop: stop.map(|stop| stop.why.shown_to(actor)), history })
    }

    /// The agent's log, which the agent keeps itself.
    pub async fn log(&self, actor: &Actor, wanted: &str) -> Result<Vec<String>> {
        actor.require(Permission::Read)?;
        let node = self.find(wanted, false).await?;
        let mut log = Vec::new();
        let read = async {
            let relay = self.relays.open(&node.id, RelayTarget::Log).await?;
            in_time(relay.take(LOG_LIMIT).read_to_end(&mut log)).await
        };
        read.await.map_err(|why| Error::TryAgain(format!("cannot read the log of {}: {why}", node.name)))?;
        Ok(String::from_utf8_lossy(&log).lines().map(|line| Diagnostic::redact(&printable(line), actor)).collect())
    }

    /// With `or_gone`, a node that has left is found if no other fits.
    async fn find(&self, wanted: &str, or_gone: bool) -> Result<Arc<NodeRecord>> {
        let fleet = self.fleet.read().await?;
        if let Some(node) = fleet.node(&wanted.into()).filter(|node| or_gone || node.state != NodeState::Gone) {
            return Ok(node.clone());
        }
        match pick_node(fleet.nodes(None), wanted) {
            Err(Error::NotFound(_)) if or_gone => pick_node(fleet.gone_nodes(None), wanted),
            found => found,
        }
    }

    fn view(&self, actor: &Actor, record: Arc<NodeRecord>) -> NodeView {
        let agent = self.presence.agents.get(&record.id);
        let has_session = self.presence.has_tunnel(&record.id);
        NodeView {
            is_connected: if record.enrolment_key.is_some() { agent.is_some() } else { has_session },
            has_tunnel: has_session && record.state.is_admitted(),
            activity: agent.and_then(|agent| Some(Diagnostic::redact(agent.activity.as_ref()?, actor))),
            record,
        }
    }
}

fn searchable(NodeRecord { id, name, cluster, pool, state, address, tunnel_address, .. }: &NodeRecord) -> String {
    let [address, tunnel_address] =
        [*address, tunnel_address.map(Into::into)].map(|it| it.map(|it| it.to_string()).unwrap_or_default());
    format!("{id} {name} {cluster}/{pool} {state} {address} {tunnel_address}").to_lowercase()
}
