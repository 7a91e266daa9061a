//! Shows nodes, and takes operators' decisions on them.

mod decide;
mod last_seen;
mod peers;
mod removal;

use std::ops::Range;
use std::sync::Arc;

pub use decide::{DecideRequest, Decision};
pub use peers::NewPeer;
use postern_model::{
    Actor, AuditRecord, ClusterName, Diagnostic, NodeRecord, NodeState, Permission, Timestamp,
    TunnelRange,
};
use postern_os::clock::Clock;
use postern_os::hash::fingerprint;
use postern_os::text::printable;
use postern_store::Store;
use tokio::io::AsyncReadExt;

use crate::base::coordination::Coordination;
use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::shared::cloud_cache::CloudCache;
use crate::shared::fleet::Fleet;
use crate::shared::node_api::in_time;
use crate::shared::observer::{Observer, Versions};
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
    pub observer: Arc<Observer>,
    pub clock: Arc<dyn Clock>,
    pub tunnel_range: TunnelRange,
    pub attendance: tokio::sync::Mutex<last_seen::Attendance>,
}

/// A node as one user may see it.
pub struct NodeView {
    pub record: Arc<NodeRecord>,
    /// Whether its agent is talking to a hub. For a stock WireGuard peer, whether it has a session with a gateway.
    pub is_connected: bool,
    pub has_tunnel: bool,
    /// What its agent says that it is doing.
    pub activity: Option<String>,
    pub versions: Versions,
    /// When it was last connected, if that is known.
    pub last_seen_at: Option<Timestamp>,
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
        NodeFilter {
            cluster,
            only_pending,
            gone,
        }: NodeFilter,
    ) -> Result<Vec<NodeView>> {
        actor.require_somewhere(Permission::Read)?;
        if let Some(cluster) = &cluster {
            actor.require_in(Permission::Read, cluster)?;
        }
        let mut records: Vec<Arc<NodeRecord>> = {
            let fleet = self.fleet.read().await?;
            let cluster = cluster.as_ref();
            cluster.map(|name| fleet.cluster(name)).transpose()?;
            if gone {
                fleet.gone_nodes(cluster).cloned().collect()
            } else {
                fleet.nodes(cluster).cloned().collect()
            }
        };
        records.retain(|node| actor.sees(&node.cluster));
        records.retain(|node| !only_pending || node.state == NodeState::Pending);
        self.views(actor, records).await
    }

    /// A page of the nodes in which `text` is found. Pending ones come first, and the longest waiting at the top.
    pub async fn search(
        &self,
        actor: &Actor,
        cluster: Option<&ClusterName>,
        text: &str,
        page: Range<usize>,
    ) -> Result<Vec<NodeView>> {
        actor.require_somewhere(Permission::Read)?;
        let mut records: Vec<Arc<NodeRecord>> =
            self.fleet.read().await?.nodes(cluster).cloned().collect();
        records.retain(|node| actor.sees(&node.cluster));
        let text = text.to_lowercase();
        records.retain(|node| text.is_empty() || self.searchable(node).contains(&text));
        let place = |node: &NodeRecord| (node.state != NodeState::Pending, node.created_at);
        records.sort_by(|one, other| {
            place(one)
                .cmp(&place(other))
                .then_with(|| one.name.cmp(&other.name))
        });
        self.views(
            actor,
            records
                .into_iter()
                .take(page.end)
                .skip(page.start)
                .collect(),
        )
        .await
    }

    pub async fn get(&self, actor: &Actor, wanted: &str) -> Result<NodeDetails> {
        actor.require_somewhere(Permission::Read)?;
        let found = self.find(actor, wanted, true).await;
        let mut tx = self.store.read().await?;
        if matches!(found, Err(Error::NotFound(_)))
            && tx.forgotten_node(wanted, actor).await?.is_some()
        {
            return Err(Error::NotFound(format!(
                "node {wanted} was forgotten; `postern audit --subject {wanted}` has its history"
            )));
        }
        let node = found?;
        let stop = tx
            .progress(&node.cluster)
            .await?
            .stop
            .filter(|stop| stop.node == node.name);
        let launch = node.instance.as_ref().map(|instance| AuditRecord {
            number: 0,
            at: instance.launched_at,
            actor: instance.provider.facts().key.into(),
            address: None,
            action: "launched".into(),
            outcome: None,
            subject: node.id.to_string(),
            detail: format!("from {} in {}", instance.image, instance.zone),
            cluster: Some(node.cluster.clone()),
        });
        let history = launch
            .into_iter()
            .chain(tx.history(&node.id).await?)
            .collect();
        let last_seen_at = tx.last_seen(&[&node.id]).await?.remove(&node.id);
        Ok(NodeDetails {
            stop: stop.map(|stop| stop.why.shown_to(actor, &node.cluster)),
            node: self.view(actor, node, last_seen_at),
            history,
        })
    }

    /// The agent's log, which the agent keeps itself.
    pub async fn log(&self, actor: &Actor, wanted: &str) -> Result<Vec<String>> {
        actor.require_somewhere(Permission::Read)?;
        let node = self.find(actor, wanted, false).await?;
        let cluster = self.store.read().await?.cluster(&node.cluster).await?;
        let mut log = Vec::new();
        let read = async {
            let relay = self.relays.open(&node.id, RelayTarget::Log).await?;
            in_time(relay.take(LOG_LIMIT).read_to_end(&mut log)).await
        };
        read.await.map_err(|why| {
            Error::TryAgain(format!("cannot read the log of {}: {why}", node.name))
        })?;
        Ok(String::from_utf8_lossy(&log)
            .lines()
            .map(|line| Diagnostic::without_stored_secrets(&printable(line), &cluster))
            .map(|line| Diagnostic::redact(&line, actor, Some(&node.cluster)))
            .collect())
    }

    /// With `or_gone`, a node that has left is found if no other fits. A node that `actor` may not see is never found.
    async fn find(&self, actor: &Actor, wanted: &str, or_gone: bool) -> Result<Arc<NodeRecord>> {
        let fleet = self.fleet.read().await?;
        let is_seen = |node: &&Arc<NodeRecord>| actor.sees(&node.cluster);
        if let Some(node) = fleet
            .node(&wanted.into())
            .filter(is_seen)
            .filter(|node| or_gone || node.state != NodeState::Gone)
        {
            return Ok(node.clone());
        }
        match pick_node(fleet.nodes(None).filter(is_seen), wanted) {
            Err(Error::NotFound(_)) if or_gone => {
                pick_node(fleet.gone_nodes(None).filter(is_seen), wanted)
            }
            found => found,
        }
    }

    async fn views(&self, actor: &Actor, records: Vec<Arc<NodeRecord>>) -> Result<Vec<NodeView>> {
        let away: Vec<_> = records
            .iter()
            .filter(|node| !self.is_connected(node))
            .map(|node| &node.id)
            .collect();
        let last_seen = self.store.read().await?.last_seen(&away).await?;
        Ok(records
            .iter()
            .map(|node| self.view(actor, node.clone(), last_seen.get(&node.id).copied()))
            .collect())
    }

    fn view(
        &self,
        actor: &Actor,
        record: Arc<NodeRecord>,
        last_seen_at: Option<Timestamp>,
    ) -> NodeView {
        let agent = self.presence.agents.get(&record.id);
        let link = self.link_of(&record);
        NodeView {
            is_connected: link != Link::Offline,
            has_tunnel: link == Link::TunnelUp,
            activity: agent.and_then(|agent| {
                Some(Diagnostic::redact(
                    agent.activity.as_ref()?,
                    actor,
                    Some(&record.cluster),
                ))
            }),
            versions: self.observer.versions_of(&record),
            last_seen_at: if link == Link::Offline {
                last_seen_at
            } else {
                Some(self.clock.now())
            },
            record,
        }
    }

    fn is_connected(&self, node: &NodeRecord) -> bool {
        if node.enrolment_key.is_some() {
            self.presence.is_connected(&node.id)
        } else {
            self.presence.has_tunnel(&node.id)
        }
    }

    /// A gateway takes half a minute to miss an agent that has stopped, and the hub knows at once.
    fn link_of(&self, node: &NodeRecord) -> Link {
        Link::of(
            self.is_connected(node),
            node.state.is_admitted() && self.presence.has_tunnel(&node.id),
        )
    }

    fn searchable(&self, node: &NodeRecord) -> String {
        let NodeRecord {
            id,
            name,
            cluster,
            pool,
            ..
        } = node;
        let others = [
            node.hostname.clone(),
            node.enrolment_key.map(|key| fingerprint(&key)),
            node.instance_id().map(ToString::to_string),
            node.address.map(|address| address.to_string()),
            node.tunnel_address.map(|address| address.to_string()),
        ];
        let others = others.map(Option::unwrap_or_default).join(" ");
        format!(
            "{id} {name} {cluster}/{pool} {} {} {others}",
            node.shown_state(),
            self.link_of(node)
        )
        .to_lowercase()
    }
}

/// How a node is in touch, in the words that the console shows and searches.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Link {
    #[strum(to_string = "tunnel up")]
    TunnelUp,
    #[strum(to_string = "no tunnel")]
    NoTunnel,
    #[strum(to_string = "offline")]
    Offline,
}

impl Link {
    pub fn of(is_connected: bool, has_tunnel: bool) -> Self {
        match (is_connected, has_tunnel) {
            (false, _) => Self::Offline,
            (true, false) => Self::NoTunnel,
            (true, true) => Self::TunnelUp,
        }
    }
}
