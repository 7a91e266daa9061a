//! Carries bytes between the hub and this node's own two APIs. TLS runs across it, so the agent cannot read the bytes.

use std::io::Cursor;
use std::net::{Ipv4Addr, SocketAddr};

use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::{OpenRelay, RelayFrame, RelayTarget};
use postern_proto::{Pin, connect, relay};
use postern_talos_api::{API_PORT, KUBERNETES_PORT};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// What a session needs to open relays.
#[derive(Clone)]
pub struct Relays {
    pub hub: SocketAddr,
    pub pin: Pin,
    /// Only a Talos node relays to its API ports. On any other machine the hub must not reach them.
    pub is_talos_node: bool,
    pub log: crate::log::Log,
}

type Ends = (
    Box<dyn AsyncRead + Send + Unpin>,
    Box<dyn AsyncWrite + Send + Unpin>,
);

impl Relays {
    pub async fn open(self, request: OpenRelay) -> anyhow::Result<()> {
        let ends = self.connect_to(request.target()).await;
        let (outbox, frames) = mpsc::channel(1);
        outbox
            .send(RelayFrame {
                data: request.ticket,
                error: ends.as_ref().err().cloned().unwrap_or_default(),
            })
            .await?;
        let mut client = NodeServiceClient::new(connect(&self.hub.to_string(), self.pin).await?);
        let mut inbox = client
            .relay(ReceiverStream::new(frames))
            .await?
            .into_inner();
        let Ok((mut reader, mut writer)) = ends else {
            return Ok(());
        };

        let send = async move {
            while let Some(frame) = relay::next_frame(&mut reader).await {
                let _ = outbox.send(frame).await;
            }
            // The hub hangs up once it has read the rest.
            drop(outbox);
            std::future::pending().await
        };
        tokio::select! { () = send => {}, () = relay::write_frames(&mut inbox, &mut writer) => {} }
        Ok(())
    }

    async fn connect_to(&self, target: RelayTarget) -> Result<Ends, String> {
        let port = match target {
            RelayTarget::Log => {
                return Ok((
                    Box::new(Cursor::new(self.log.recent())),
                    Box::new(io::sink()),
                ));
            }
            RelayTarget::Talos if self.is_talos_node => API_PORT,
            RelayTarget::Kubernetes if self.is_talos_node => KUBERNETES_PORT,
            _ => return Err("this agent does not relay to that".into()),
        };
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
        let stream = stream
            .map_err(|cause| format!("nothing answers on its port {port}: {}", cause.kind()))?;
        let _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        Ok((Box::new(reader), Box::new(writer)))
    }
}
