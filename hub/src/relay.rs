//! Byte streams to a node, which its agent opens when the hub asks. Nothing here knows what the bytes mean.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use postern_os::random::random;
use postern_proto::describe;
use postern_proto::relay::{next_frame, write_frames};
use postern_proto::v1::{OpenRelay, RelayFrame, RelayRequest, RelayTarget};
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::enrol::claim;
use crate::error::{Error, Result};
use crate::{Core, lock};

const PATIENCE: Duration = Duration::from_secs(5);
const NOT_CONNECTED: &str = "its agent is not connected, or is too old to relay";
const BUFFER: usize = 64 << 10;

#[derive(Default)]
pub struct Relays {
    /// Each node's latest connection to this hub.
    agents: Mutex<HashMap<String, mpsc::Sender<OpenRelay>>>,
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

impl Core {
    /// Through whichever hub has the node's agent. The error says why not, of "it".
    pub async fn open_relay(&self, node_id: &str, target: RelayTarget) -> Result<DuplexStream, String> {
        let found = self.presence.agents.find(node_id).filter(|(_, agent)| agent.boot_id.is_some());
        match found.ok_or(NOT_CONNECTED)?.0 {
            None => self.relays.open(node_id, target).await,
            Some(hub) => {
                let opened = tokio::time::timeout(PATIENCE * 2, self.open_relay_at(hub, node_id, target)).await;
                opened.unwrap_or_else(|_| Err(format!("its agent is at the hub {hub}, which does not answer")))
            }
        }
    }

    async fn open_relay_at(&self, hub: SocketAddr, node_id: &str, target: RelayTarget) -> Result<DuplexStream, String> {
        let (term, (outbox, frames)) = (self.hubs.term(), mpsc::channel(1));
        let data = RelayRequest { node_id: node_id.into(), target: target.into() }.encode_to_vec();
        let _ = outbox.send(RelayFrame { data, error: String::new() }).await;
        let mut client = self.call_hub(hub).await.map_err(|cause| format!("its agent is at another hub: {cause}"))?;
        let inbox = client.relay(ReceiverStream::new(frames)).await.map_err(|it| describe(&it))?.into_inner();
        let (near, far) = tokio::io::duplex(BUFFER);
        tokio::spawn(term.run(carry(far, inbox, outbox, |frame| frame)));
        Ok(near)
    }
}

impl Relays {
    /// The requests to pass on to an agent that has just connected. It is asked until they are dropped.
    pub fn arrive(&self, node_id: &str) -> mpsc::Receiver<OpenRelay> {
        let (sender, requests) = mpsc::channel(16);
        let mut agents = lock(&self.agents);
        if agents.len() == agents.capacity() {
            agents.retain(|_, sender| !sender.is_closed());
        }
        agents.insert(node_id.into(), sender);
        requests
    }

    /// To an agent of this hub.
    pub async fn open(&self, node_id: &str, target: RelayTarget) -> Result<DuplexStream, String> {
        let agent = lock(&self.agents).get(node_id).filter(|it| !it.is_closed()).cloned().ok_or(NOT_CONNECTED)?;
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
}

/// Joins a stream of bytes to the frames of a call, until either side ends.
pub async fn carry<T>(
    bytes: DuplexStream,
    mut inbox: Streaming<RelayFrame>,
    outbox: mpsc::Sender<T>,
    wrap: fn(RelayFrame) -> T,
) {
    let (mut reader, mut writer) = tokio::io::split(bytes);
    let send = async {
        while let Some(frame) = next_frame(&mut reader).await {
            let _ = outbox.send(wrap(frame)).await;
        }
    };
    tokio::select! { () = send => {}, () = write_frames(&mut inbox, &mut writer) => {} }
}
