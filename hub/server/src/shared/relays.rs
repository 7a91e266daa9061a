//! Byte streams to a node, which its agent opens when the hub asks. Nothing here knows what the bytes mean.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use postern_model::NodeId;
use postern_os::random::random;
use postern_planner::NodeError;
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::base::error::{Error, Result};
use crate::base::presence::Presence;
use crate::shared::peer_hubs::{PeerHubs, RelayTarget};

const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
pub const RELAY_BUFFER: usize = 64 << 10;

pub struct Relays {
    presence: Arc<Presence>,
    peers: Arc<dyn PeerHubs>,
    /// Each node's latest connection to this hub.
    agents: Mutex<HashMap<NodeId, mpsc::Sender<RelayRequest>>>,
    /// By ticket.
    awaited: Mutex<HashMap<Vec<u8>, Awaited>>,
}

/// Asks an agent to open a relay, and to show this ticket on it.
pub struct RelayRequest {
    pub ticket: Vec<u8>,
    pub target: RelayTarget,
}

/// A relay that an agent has opened.
pub struct OpenedRelay {
    pub node: NodeId,
    pub target: RelayTarget,
    /// The end that the agent's frames are to be joined to.
    pub stream: DuplexStream,
}

struct Awaited {
    node: NodeId,
    target: RelayTarget,
    opener: oneshot::Sender<Result<DuplexStream, NodeError>>,
}

impl Relays {
    pub fn new(presence: Arc<Presence>, peers: Arc<dyn PeerHubs>) -> Self {
        Self {
            presence,
            peers,
            agents: Mutex::default(),
            awaited: Mutex::default(),
        }
    }

    /// Goes through whichever hub has the node's agent.
    pub async fn open(
        &self,
        node: &NodeId,
        target: RelayTarget,
    ) -> Result<DuplexStream, NodeError> {
        let Some(hub) = self
            .presence
            .agents
            .find(node)
            .ok_or(NodeError::NotConnected)?
            .0
        else {
            return self.open_here(node, target).await;
        };
        match timeout(OPEN_TIMEOUT * 2, self.peers.open_relay(hub, node, target)).await {
            Ok(opened) => opened.map_err(|cause| NodeError::Failed(cause.to_string())),
            Err(_) => Err(NodeError::Failed(format!(
                "its agent is at the hub {hub}, which does not answer"
            ))),
        }
    }

    /// For a node whose agent is connected to this hub.
    pub async fn open_here(
        &self,
        node: &NodeId,
        target: RelayTarget,
    ) -> Result<DuplexStream, NodeError> {
        let agent = self
            .agents
            .lock()
            .get(node)
            .filter(|it| !it.is_closed())
            .cloned()
            .ok_or(NodeError::NotConnected)?;
        let (opener, opened) = oneshot::channel();
        let ticket = random().to_vec();
        {
            let mut awaited = self.awaited.lock();
            awaited.retain(|_, awaited| !awaited.opener.is_closed());
            awaited.insert(
                ticket.clone(),
                Awaited {
                    node: node.clone(),
                    target,
                    opener,
                },
            );
        }
        let ask = async {
            agent.send(RelayRequest { ticket, target }).await.ok()?;
            opened.await.ok()
        };
        let answer = timeout(OPEN_TIMEOUT, ask).await.ok().flatten();
        answer.unwrap_or_else(|| Err(NodeError::Failed("its agent does not answer".into())))
    }

    /// The requests to pass on to an agent that has just connected. They end when a later connection takes over.
    pub fn requests_for(&self, node: &NodeId) -> mpsc::Receiver<RelayRequest> {
        let (sender, requests) = mpsc::channel(16);
        let mut agents = self.agents.lock();
        if agents.len() == agents.capacity() {
            agents.retain(|_, sender| !sender.is_closed());
        }
        agents.insert(node.clone(), sender);
        requests
    }

    /// Takes an agent's answer. `failure` is why it cannot reach the target, if it cannot. A ticket is good once.
    pub fn accept(&self, ticket: &[u8], failure: Option<String>) -> Result<OpenedRelay> {
        let awaited = self.awaited.lock().remove(ticket);
        let Awaited {
            node,
            target,
            opener,
        } = awaited.ok_or_else(|| Error::NotFound("no such relay is awaited".into()))?;
        let (near, stream) = tokio::io::duplex(RELAY_BUFFER);
        let _ = opener.send(failure.map_or(Ok(near), |why| Err(NodeError::Failed(why))));
        Ok(OpenedRelay {
            node,
            target,
            stream,
        })
    }
}
