//! Asks a node's container runtime which pod has which address.
//!
//! Kubernetes cannot say that in time: a kubelet reports a pod's address after the pod has started, and its end after
//! the address is free again.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use self::messages::runtime_service_client::RuntimeServiceClient;
use self::messages::{ListRequest, StatusRequest};

pub mod messages {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

/// Each sandbox comes with all of its pod's labels and annotations.
const REPLY_LIMIT: usize = 16 << 20;

pub struct Runtime {
    client: RuntimeServiceClient<Channel>,
    /// By the id of each running sandbox, its address. That never changes.
    addresses: HashMap<String, Option<Ipv4Addr>>,
}

impl Runtime {
    /// Connects at the first call, and again whenever it must.
    pub fn at(socket: &Path) -> Self {
        let socket = socket.to_owned();
        let connect = tower::service_fn(move |_| {
            let connecting = UnixStream::connect(socket.clone());
            async { connecting.await.map(TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://runtime").connect_with_connector_lazy(connect);
        Self {
            client: RuntimeServiceClient::new(channel).max_decoding_message_size(REPLY_LIMIT),
            addresses: HashMap::new(),
        }
    }

    /// The UID of the pod at each address. A sandbox stops before it gives its address back.
    pub async fn pods(&mut self) -> Result<Vec<(Ipv4Addr, String)>, Status> {
        let mut sandboxes = self
            .client
            .list_pod_sandbox(ListRequest {})
            .await?
            .into_inner()
            .sandboxes;
        sandboxes.retain(|sandbox| !sandbox.has_stopped);
        sandboxes.sort_by_key(|sandbox| sandbox.created_at);
        self.addresses
            .retain(|id, _| sandboxes.iter().any(|sandbox| sandbox.id == *id));
        let mut pods = Vec::new();
        for sandbox in sandboxes {
            let address = match self.addresses.get(&sandbox.id) {
                Some(known) => *known,
                None => self.address_of(&sandbox.id).await?,
            };
            self.addresses.insert(sandbox.id, address);
            pods.extend(address.zip(sandbox.pod.map(|pod| pod.uid)));
        }
        Ok(pods)
    }

    async fn address_of(&mut self, id: &str) -> Result<Option<Ipv4Addr>, Status> {
        let status = match self
            .client
            .pod_sandbox_status(StatusRequest { id: id.into() })
            .await
        {
            Err(gone) if gone.code() == Code::NotFound => None,
            reply => reply?.into_inner().status,
        };
        let network = status.and_then(|status| status.network).unwrap_or_default();
        let more = network
            .more_addresses
            .into_iter()
            .map(|address| address.text);
        Ok([network.address]
            .into_iter()
            .chain(more)
            .find_map(|text| text.parse().ok()))
    }
}
