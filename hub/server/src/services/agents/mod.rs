//! Agents' sessions. A node gets its assignment at any time, and its config until it has used its credential.

mod assignment;
mod identify;
mod machine_config;
mod notice;

use std::net::IpAddr;
use std::sync::Arc;

pub use assignment::{Assignment, TunnelSettings};
use futures_util::{Stream, StreamExt};
pub use identify::NodeIdentity;
use identify::{AuthMethod, Authenticated};
pub use notice::Notice;
use postern_model::{
    Actor, AuditAction, Diagnostic, NodeEvent, NodeId, NodeRecord, NodeState, TunnelRange,
};
use postern_os::text::sanitize;
use postern_store::{Store, Topic};

use crate::base::error::{Error, Result};
use crate::base::keys::Keys;
use crate::base::presence::{AgentStatus, Presence, PresenceGuard, unix_millis};
use crate::shared::admission::AdmissionQueue;
use crate::shared::config_renderer::ConfigRenderer;
use crate::shared::fleet::Fleet;
use crate::shared::node_auth::NodeAuth;
use crate::shared::outbox::Outbox;
use crate::shared::peer_hubs::RelayTarget;
use crate::shared::relays::{RelayRequest, Relays};

/// Enough to keep the store's writer busy.
pub const AGENT_CALLS_AT_ONCE: usize = 64;

pub struct Agents {
    pub store: Store,
    pub fleet: Arc<Fleet>,
    pub keys: Arc<Keys>,
    pub auth: Arc<NodeAuth>,
    pub presence: Arc<Presence>,
    pub relays: Arc<Relays>,
    pub renderer: Arc<ConfigRenderer>,
    pub tunnel_range: TunnelRange,
    pub queue: AdmissionQueue,
}

/// An agent's first message.
pub struct Hello {
    pub identity: Option<NodeIdentity>,
    pub voucher: String,
    pub wireguard_key: Vec<u8>,
    pub agent_version: String,
    pub boot_id: String,
}

/// An agent whose hello was taken.
pub struct Session {
    node: Authenticated,
    boot_id: String,
}

pub enum FromAgent {
    /// One line on what the agent is doing.
    Activity(String),
    GatewayIsSilent(bool),
    Notice(Notice),
}

pub enum ToAgent {
    Assignment(Box<Assignment>),
    OpenRelay(RelayRequest),
}

impl Agents {
    /// Takes an agent's hello. The first use of a credential makes the node configured.
    pub async fn greet(&self, address: IpAddr, hello: Hello) -> Result<Session> {
        let Hello {
            identity,
            voucher,
            wireguard_key,
            agent_version,
            boot_id,
        } = hello;
        let checked = self.check_identity(identity, &voucher, address)?;
        let greet = || async {
            let (node, mut record) = self.find_node(checked, address).await?;
            let key = wireguard_key
                .try_into()
                .map_err(|_| Error::Invalid("a WireGuard key has 32 bytes".into()))?;
            let version = sanitize(&agent_version);
            // After a restart of the hub every agent says what it said before, and none needs the writer.
            if node.configures(&record)
                || record.wireguard_key != Some(key)
                || record.agent_version != version
            {
                record = self.store_hello(&node, key, version, address).await?;
            }
            self.fleet.catch_up_with(&record).await?;
            Ok(Session {
                node,
                boot_id: sanitize(&boot_id).unwrap_or_default(),
            })
        };
        self.queue.run(greet).await
    }

    /// Runs until the agent leaves, or until what it showed is no longer good.
    pub async fn serve(
        &self,
        Session { node, boot_id }: Session,
        inbox: impl Stream<Item = FromAgent> + Unpin,
        outbox: Outbox<ToAgent>,
    ) -> Result<()> {
        let mut relay_requests = self.relays.requests_for(&node.id);
        let status = AgentStatus {
            since: unix_millis(),
            cluster: node.cluster.clone(),
            boot_id,
            ..Default::default()
        };
        let presence = self.presence.agents.arrive(&node.id, status);
        self.store
            .changes()
            .wake(&Topic::Activity(node.cluster.clone()));
        let ask_for_relays = async {
            while let Some(request) = relay_requests.recv().await {
                outbox.send(ToAgent::OpenRelay(request)).await;
            }
            // A later connection of the same node has taken over.
            std::future::pending().await
        };
        tokio::select! {
            ended = self.send_assignments(&node, &outbox) => ended,
            ended = self.receive(&node, inbox, &presence) => ended,
            never = ask_for_relays => never,
        }
    }

    /// Ready when a relay to this node must end. Only the agent's log stays open to a node that is not configured.
    pub async fn until_cut_off(&self, id: &NodeId, target: RelayTarget) -> Result<()> {
        let mut changes = self.store.changes().subscribe(Topic::Node(id.clone()));
        loop {
            let node = self.store.read().await?.node(id).await?;
            if target != RelayTarget::Log
                && node.is_none_or(|node| node.state != NodeState::Configured)
            {
                return Ok(());
            }
            let _ = changes.changed().await;
        }
    }

    async fn store_hello(
        &self,
        seen: &Authenticated,
        wireguard_key: [u8; 32],
        agent_version: Option<String>,
        address: IpAddr,
    ) -> Result<NodeRecord> {
        let actor = Actor::Node(Some(address));
        let mut tx = self.store.write().await?;
        let mut node = seen.check(tx.node(&seen.id).await?)?;
        if tx
            .node_with_wireguard_key(&wireguard_key)
            .await?
            .is_some_and(|other| other.id != node.id)
        {
            return Err(Error::Denied(format!(
                "node {} offered another node's WireGuard key",
                node.name
            )));
        }
        if node.state.is_final() {
            return Ok(node);
        }
        if seen.configures(&node) {
            if node.progress.config.is_none() {
                // It got its config after the backup that this hub was restored from.
                identify::assume_configured(&*tx.cluster(&node.cluster).await?, &mut node);
            }
            let action =
                node.apply(NodeEvent::UseCredential, "it has applied its config".into())?;
            tx.audit(&actor, action, &node.id, "its credential was first used");
            tracing::info!(node = node.name, cluster = %node.cluster, "configured");
        }
        if node.wireguard_key.is_some_and(|old| old != wireguard_key) {
            tx.audit(
                &actor,
                AuditAction::TunnelKeyChanged,
                &node.id,
                "as at each boot of Talos",
            );
        }
        node.wireguard_key = Some(wireguard_key);
        node.agent_version = agent_version;
        tx.save_node(&node).await?;
        tx.commit().await?;
        Ok(node)
    }

    async fn receive(
        &self,
        node: &Authenticated,
        mut inbox: impl Stream<Item = FromAgent> + Unpin,
        presence: &PresenceGuard<AgentStatus>,
    ) -> Result<()> {
        while let Some(message) = inbox.next().await {
            match message {
                FromAgent::Activity(line) => {
                    let cluster = self
                        .fleet
                        .read()
                        .await?
                        .cluster(&node.cluster)
                        .map(|it| it.record.clone());
                    let line = match cluster {
                        Ok(cluster) => Diagnostic::without_stored_secrets(&line, &cluster),
                        Err(_) => Diagnostic::without_secrets(&line),
                    };
                    presence.update(|status| status.activity = sanitize(&line))
                }
                FromAgent::GatewayIsSilent(is_silent) => {
                    presence.update(|status| status.gateway_is_silent = is_silent)
                }
                FromAgent::Notice(notice) => Box::pin(self.heed(&node.id, notice)).await?,
            }
        }
        Ok(())
    }
}

impl Authenticated {
    /// Whether this is the first use of the node's credential.
    fn configures(&self, node: &NodeRecord) -> bool {
        self.method == AuthMethod::Credential && node.state == NodeState::Approved
    }
}
