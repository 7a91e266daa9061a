//! Byte streams to a node, which its agent opens when the hub asks. Nothing here knows what the bytes mean.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use postern_proto::enrolment::random;
use postern_proto::v1::{OpenRelay, RelayFrame, RelayTarget};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};

use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::lock;

const PATIENCE: Duration = Duration::from_secs(5);
const BUFFER: usize = 64 << 10;

#[derive(Default)]
pub struct Relays {
    /// Each node's latest connection, and the boot that it is in.
    agents: Mutex<HashMap<String, (String, mpsc::Sender<OpenRelay>)>>,
    /// By ticket.
    awaited: Mutex<HashMap<Vec<u8>, Awaited>>,
}

struct Awaited {
    purpose: Purpose,
    opener: oneshot::Sender<Result<DuplexStream, String>>,
}

pub struct Purpose {
    pub node_id: String,
    pub target: RelayTarget,
}

impl Relays {
    /// The requests to pass on to an agent that has just connected. It is asked until they are dropped.
    pub fn arrive(&self, node_id: &str, boot_id: &str) -> mpsc::Receiver<OpenRelay> {
        let (sender, requests) = mpsc::channel(16);
        let mut agents = lock(&self.agents);
        if agents.len() == agents.capacity() {
            agents.retain(|_, (_, sender)| !sender.is_closed());
        }
        match claim(boot_id) {
            Some(boot_id) => agents.insert(node_id.into(), (boot_id, sender)),
            None => agents.remove(node_id),
        };
        requests
    }

    /// Set while the node's agent can be asked.
    pub fn boot_id(&self, node_id: &str) -> Option<String> {
        self.agent(node_id).map(|(boot_id, _)| boot_id)
    }

    /// The error says why not, of "it".
    pub async fn open(&self, node_id: &str, target: RelayTarget) -> Result<DuplexStream, String> {
        let (_, agent) = self.agent(node_id).ok_or("its agent is not connected, or is too old to relay")?;
        let ((opener, opened), ticket) = (oneshot::channel(), random().to_vec());
        {
            let mut awaited = lock(&self.awaited);
            awaited.retain(|_, awaited| !awaited.opener.is_closed());
            awaited.insert(ticket.clone(), Awaited { purpose: Purpose { node_id: node_id.into(), target }, opener });
        }
        let ask = async {
            agent.send(OpenRelay { ticket, target: target.into() }).await.ok()?;
            opened.await.ok()
        };
        let answer = tokio::time::timeout(PATIENCE, ask).await.ok().flatten();
        answer.unwrap_or_else(|| Err("its agent does not answer".into()))
    }

    /// Takes a relay's first frame, and gives the end that the rest are to be joined to. A ticket is good once.
    pub fn accept(&self, first: &RelayFrame) -> Result<(Purpose, DuplexStream)> {
        let awaited = lock(&self.awaited).remove(&first.data);
        let Awaited { purpose, opener } = awaited.ok_or_else(|| Error::NotFound("no such relay is awaited".into()))?;
        let (near, far) = tokio::io::duplex(BUFFER);
        let _ = opener.send(claim(&first.error).map_or(Ok(near), Err));
        Ok((purpose, far))
    }

    fn agent(&self, node_id: &str) -> Option<(String, mpsc::Sender<OpenRelay>)> {
        lock(&self.agents).get(node_id).filter(|(_, sender)| !sender.is_closed()).cloned()
    }
}
