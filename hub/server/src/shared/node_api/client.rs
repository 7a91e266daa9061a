//! TLS to a node's two APIs across its relay, with a certificate that is made for the one connection.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use postern_cluster::Role;
use postern_model::{ClusterRecord, NodeId, NodeRecord, NodeState};
use postern_planner::NodeError;
use postern_talos_api::client::Client as Talos;
use tokio::io::DuplexStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::NodeRef;
use super::kubernetes::{API_SERVER_NAME, Kubernetes};
use crate::base::presence::Presence;
use crate::shared::cluster_secrets::ClusterSecrets;
use crate::shared::peer_hubs::RelayTarget;
use crate::shared::relays::Relays;

/// Kubernetes checks the certificate at each request, so no connection takes new ones for more than half of this.
pub const CERTIFICATE_LIFE: Duration = Duration::from_secs(60 * 60);
/// For a handshake, or for a question that a node answers from memory.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one node has to answer before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);
const KEPT_FOR: Duration = Duration::from_secs(60);
/// Each kept connection holds buffers at both of its ends, so a crowd of workers does not get one each.
const WORKERS_KEPT: usize = 128;
const HUB: &str = "postern:hub";

pub struct NodeClient {
    relays: Arc<Relays>,
    presence: Arc<Presence>,
    secrets: Arc<ClusterSecrets>,
    /// The hub's own connections. They are kept for a little while, since it asks the same nodes again and again.
    talos: Kept<Talos>,
    kubernetes: Kept<Kubernetes>,
}

/// By the node's id and its boot's.
type Kept<T> = Mutex<HashMap<(NodeId, Option<String>), (Instant, T)>>;

/// Who a client certificate is for.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub name: &'a str,
    /// A role in Talos, or a group in Kubernetes.
    pub group: &'a str,
}

impl NodeClient {
    /// What the stored hash of a manifest's object is salted with, so that a copy of the store does not confirm a guess
    /// of a secret in it.
    pub(super) fn salt_for(&self, cluster: &ClusterRecord) -> crate::base::error::Result<String> {
        if cluster.secret_values.is_empty() {
            return Ok(String::new());
        }
        Ok(self.secrets.of(cluster)?.secrets.cluster_id().into())
    }

    pub fn new(relays: Arc<Relays>, presence: Arc<Presence>, secrets: Arc<ClusterSecrets>) -> Self {
        Self {
            relays,
            presence,
            secrets,
            talos: Kept::default(),
            kubernetes: Kept::default(),
        }
    }

    /// A client that has just answered, and the version that it gave.
    pub async fn talos(&self, node: NodeRef<'_>) -> Result<(Talos, String), NodeError> {
        let key = self.key(node);
        let kept = self
            .talos
            .lock()
            .get(&key)
            .map(|(_, client)| client.clone());
        if let Some(client) = kept
            && let Ok(version) = in_time(client.version()).await
        {
            return Ok((client, version));
        }
        let stream = self
            .talos_as(
                node,
                Identity {
                    name: HUB,
                    group: "os:admin",
                },
            )
            .await?;
        let client = in_time(Talos::over(stream)).await?;
        {
            let mut kept = self.talos.lock();
            kept.remove(&key);
            if node.node.role == Role::ControlPlane || kept.len() < WORKERS_KEPT {
                kept.insert(key, (Instant::now(), client.clone()));
            }
        }
        let version = in_time(client.version()).await?;
        Ok((client, version))
    }

    pub(super) async fn kubernetes(&self, node: NodeRef<'_>) -> Result<Kubernetes, NodeError> {
        let key = self.key(node);
        if let Some((_, kept)) = self
            .kubernetes
            .lock()
            .get(&key)
            .filter(|(_, kept)| kept.is_open())
        {
            return Ok(kept.clone());
        }
        // The hub must be able to act before any binding exists, since it makes them.
        let stream = self
            .kubernetes_as(
                node,
                Identity {
                    name: HUB,
                    group: "system:masters",
                },
                b"h2",
            )
            .await?;
        let client = in_time(Kubernetes::over(stream)).await?;
        self.kubernetes
            .lock()
            .insert(key, (Instant::now(), client.clone()));
        Ok(client)
    }

    pub async fn talos_as(
        &self,
        node: NodeRef<'_>,
        who: Identity<'_>,
    ) -> Result<TlsStream<DuplexStream>, NodeError> {
        let addresses = node
            .node
            .addresses(&node.cluster.spec)
            .map(|address| address.to_string());
        let names: Vec<String> = addresses.chain([node.node.name.clone()]).collect();
        self.connect(node, RelayTarget::Talos, who, &names, b"h2")
            .await
    }

    pub async fn kubernetes_as(
        &self,
        node: NodeRef<'_>,
        who: Identity<'_>,
        protocol: &[u8],
    ) -> Result<TlsStream<DuplexStream>, NodeError> {
        self.connect(
            node,
            RelayTarget::Kubernetes,
            who,
            &[API_SERVER_NAME.into()],
            protocol,
        )
        .await
    }

    pub fn close_old_connections(&self) {
        self.talos
            .lock()
            .retain(|_, (opened, _)| opened.elapsed() < KEPT_FOR);
        self.kubernetes
            .lock()
            .retain(|_, (opened, _)| opened.elapsed() < KEPT_FOR);
    }

    async fn connect(
        &self,
        NodeRef { cluster, node }: NodeRef<'_>,
        target: RelayTarget,
        who: Identity<'_>,
        server_names: &[String],
        protocol: &[u8],
    ) -> Result<TlsStream<DuplexStream>, NodeError> {
        if node.state != NodeState::Configured {
            return Err(NodeError::NotConfigured(node.state));
        }
        let secrets = self.secrets.of(cluster).map_err(failed)?;
        let signer = if target == RelayTarget::Talos {
            &secrets.talos_signer
        } else {
            &secrets.kubernetes_signer
        };
        let relay = self.relays.open(&node.id, target).await?;
        let mut config = signer
            .client((who.name, who.group), CERTIFICATE_LIFE, server_names)
            .map_err(failed)?;
        config.alpn_protocols = vec![protocol.into()];
        let name = server_names[0]
            .clone()
            .try_into()
            .map_err(|_| failed("it has no name that TLS can check"))?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, relay);
        in_time(handshake)
            .await
            .map_err(|why| failed(format_args!("TLS with it failed: {why}")))
    }

    fn key(&self, NodeRef { node, .. }: NodeRef<'_>) -> (NodeId, Option<String>) {
        (node.id.clone(), self.presence.boot_id(&node.id))
    }
}

pub(super) fn failed(cause: impl ToString) -> NodeError {
    NodeError::Failed(cause.to_string())
}

pub async fn in_time<T, E: ToString>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, NodeError> {
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, call).await;
    answer
        .map_err(|_| NodeError::Timeout {
            seconds: ANSWER_TIMEOUT.as_secs(),
        })?
        .map_err(failed)
}

/// The first of `attempts` to succeed. Each has a head start on the next, so a dead node costs little.
pub async fn first_to_answer<T, F>(attempts: Vec<(&NodeRecord, F)>) -> Result<T, NodeError>
where
    F: Future<Output = Result<T, NodeError>>,
{
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        if let Some((node, attempt)) = waiting.next() {
            running
                .push(async move { attempt.await.map_err(|why| format!("{}: {why}", node.name)) });
        }
        match tokio::time::timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            Ok(Some(Err(why))) => failures.push(why),
            Ok(None) if failures.is_empty() => {
                return Err(failed("the cluster has no configured control plane"));
            }
            Ok(None) => {
                return Err(failed(format!(
                    "no control plane answers ({})",
                    failures.join("; ")
                )));
            }
            Err(_) => {}
        }
    }
}
