//! TLS to a node's two APIs across its relay, with a certificate that is made for the one connection.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use postern_proto::v1::RelayTarget;
use postern_talos::Signer;
use postern_talos_api::client;
use tokio::io::DuplexStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::kube::Kube;
use crate::store::{ClusterRecord, NodeRecord, State};
use crate::{Core, lock};

/// Kubernetes checks the certificate at each request, so no connection takes new ones for more than half of this.
pub const CERTIFICATE_LIFE: Duration = Duration::from_secs(60 * 60);
/// For a handshake, or for a question that a node answers from memory.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// How long one node has to answer before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(500);
const KEPT_FOR: Duration = Duration::from_secs(60);
/// Every API server's certificate has it, and no kubelet's does.
pub const API_SERVER_NAME: &str = "kubernetes.default.svc";
const HUB: &str = "postern:hub";

/// Why a node cannot be reached, said of "it".
pub type Reached<T> = Result<T, String>;

/// The hub's own connections, kept for a little while since it asks the same nodes again and again.
#[derive(Default)]
pub struct Connections {
    talos: Kept<client::Client>,
    kubernetes: Kept<Kube>,
}

/// By the node's id and its boot.
type Kept<T> = Mutex<HashMap<(String, Option<String>), (Instant, T)>>;

/// One node of one cluster.
#[derive(Clone, Copy)]
pub struct Reach<'a> {
    core: &'a Core,
    cluster: &'a ClusterRecord,
    node: &'a NodeRecord,
}

impl Core {
    pub fn reach<'a>(&'a self, cluster: &'a ClusterRecord, node: &'a NodeRecord) -> Reach<'a> {
        Reach { core: self, cluster, node }
    }
}

impl Connections {
    pub async fn keep_closing_old(&self) {
        loop {
            tokio::time::sleep(KEPT_FOR).await;
            lock(&self.talos).retain(|_, (opened, _)| opened.elapsed() < KEPT_FOR);
            lock(&self.kubernetes).retain(|_, (opened, _)| opened.elapsed() < KEPT_FOR);
        }
    }
}

impl<'a> Reach<'a> {
    /// A client that has just answered, and the version that it gave.
    pub async fn talos(self) -> Reached<(client::Client, String)> {
        let check = async |client: client::Client| {
            let version = in_time(client.version()).await?;
            Ok((client, version))
        };
        if let Some(kept) = self.take(&self.core.connections.talos)
            && let Ok(answer) = check(kept).await
        {
            return Ok(answer);
        }
        let client = in_time(client::Client::over(self.talos_as((HUB, "os:admin")).await?)).await?;
        self.keep(&self.core.connections.talos, client.clone());
        check(client).await
    }

    pub async fn kubernetes(self) -> Reached<Kube> {
        if let Some(kept) = self.take(&self.core.connections.kubernetes).filter(Kube::is_open) {
            return Ok(kept);
        }
        // It must be able to act before any binding exists, since it makes them.
        let kube = in_time(Kube::over(self.kubernetes_as((HUB, "system:masters"), b"h2").await?)).await?;
        self.keep(&self.core.connections.kubernetes, kube.clone());
        Ok(kube)
    }

    /// `who` is a name and a role.
    pub async fn talos_as(self, who: (&str, &str)) -> Reached<TlsStream<DuplexStream>> {
        let names: Vec<String> = self.addresses().chain([self.node.name.clone()]).collect();
        self.connect(RelayTarget::Talos, &self.signers()?.0, who, &names, b"h2").await
    }

    /// `who` is a name and a group.
    pub async fn kubernetes_as(self, who: (&str, &str), protocol: &[u8]) -> Reached<TlsStream<DuplexStream>> {
        self.connect(RelayTarget::Kubernetes, &self.signers()?.1, who, &[API_SERVER_NAME.into()], protocol).await
    }

    /// What the other nodes may know it by, likeliest first.
    pub fn addresses(self) -> impl Iterator<Item = String> {
        self.fixed_address().map(Into::into).into_iter().chain(self.node.address).map(|address| address.to_string())
    }

    /// The file's, or EC2's.
    pub fn fixed_address(self) -> Option<Ipv4Addr> {
        let named = self.cluster.spec.named_node(&self.node.name).and_then(|(_, named)| Some(named.address?.addr()));
        named.or(self.node.instance.as_ref().map(|instance| instance.private_address))
    }

    async fn connect(
        self,
        target: RelayTarget,
        signer: &Signer,
        who: (&str, &str),
        server_names: &[String],
        protocol: &[u8],
    ) -> Reached<TlsStream<DuplexStream>> {
        if self.node.state != State::Configured {
            return Err(format!("it is {}", self.node.state));
        }
        let relay = self.core.open_relay(&self.node.id, target).await?;
        let mut config = signer.client(who, CERTIFICATE_LIFE, server_names).map_err(|cause| cause.to_string())?;
        config.alpn_protocols = vec![protocol.into()];
        let name = server_names[0].clone().try_into().map_err(|_| "it has no name that TLS can check")?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, relay);
        in_time(handshake).await.map_err(|why| format!("TLS with it failed: {why}"))
    }

    fn signers(self) -> Reached<&'a (Signer, Signer)> {
        let signers = &self.cluster.derived.signers;
        if let Some(known) = signers.get() {
            return Ok(known);
        }
        let secrets = self.core.secrets_of(self.cluster).map_err(|cause| cause.to_string())?;
        let both = secrets.talos_signer().and_then(|talos| Ok((talos, secrets.kubernetes_signer()?)));
        both.map(|both| signers.get_or_init(|| both)).map_err(|cause| cause.to_string())
    }

    fn take<T: Clone>(self, kept: &Kept<T>) -> Option<T> {
        lock(kept).get(&self.key()).map(|(_, client)| client.clone())
    }

    fn keep<T>(self, kept: &Kept<T>, client: T) {
        lock(kept).insert(self.key(), (Instant::now(), client));
    }

    fn key(self) -> (String, Option<String>) {
        (self.node.id.clone(), self.core.presence.boot_id(&self.node.id))
    }
}

pub async fn in_time<T, E: ToString>(call: impl Future<Output = Result<T, E>>) -> Reached<T> {
    let answer = tokio::time::timeout(PATIENCE, call).await;
    answer.map_err(|_| format!("no answer in {} s", PATIENCE.as_secs()))?.map_err(|cause| cause.to_string())
}

/// The first of `attempts` to succeed. Each has a head start on the next, so a dead node costs little.
pub async fn first_to_answer<T, F>(attempts: Vec<(&NodeRecord, F)>) -> Reached<T>
where
    F: Future<Output = Reached<T>>,
{
    let (mut waiting, mut running, mut failures) = (attempts.into_iter(), FuturesUnordered::new(), Vec::new());
    loop {
        if let Some((node, attempt)) = waiting.next() {
            running.push(async move { attempt.await.map_err(|why| format!("{}: {why}", node.name)) });
        }
        match tokio::time::timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            Ok(Some(Err(why))) => failures.push(why),
            Ok(None) if failures.is_empty() => return Err("the cluster has no configured control plane".into()),
            Ok(None) => return Err(format!("no control plane answers ({})", failures.join("; "))),
            Err(_) => {}
        }
    }
}
