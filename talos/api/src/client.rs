//! Calls the Talos API of a configured node, over a connection that the caller has opened.

use std::collections::BTreeMap;
use std::error::Error as _;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, IntoStreamingRequest, Request, Status, Streaming};

use crate::messages::machine_service_client::MachineServiceClient;
use crate::messages::resource::{self, state_client::StateClient};
use crate::messages::{
    ApplyConfigurationRequest, ApplyMode, BootstrapRequest, Data, Empty, EtcdMember,
    EtcdMemberListRequest, EtcdMemberStatus, ListRequest, RemoveMemberRequest, Service,
    ServiceEvent, UpgradeRequest,
};

/// Room for a config at its limit, as Talos writes it out again.
const REPLY_LIMIT: usize = 32 << 20;
const ETCD_DATA: &str = "/var/lib/etcd";

#[derive(Clone)]
pub struct Client(Channel);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The call may or may not have been carried out.
    #[error("the Talos API does not answer: {0}")]
    NoAnswer(String),
    #[error("{message}")]
    Refused { code: Code, message: String },
}

type Result<T> = std::result::Result<T, Error>;

impl Client {
    /// `stream` has done its TLS handshake. The connection is not reopened.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self> {
        let mut stream = Some(TokioIo::new(stream));
        let once = tower::service_fn(move |_| {
            std::future::ready(stream.take().ok_or("the connection closed"))
        });
        let channel = Endpoint::from_static("https://talos")
            .connect_with_connector(once)
            .await;
        channel
            .map(Self)
            .map_err(|cause| Error::NoAnswer(cause.to_string()))
    }

    /// The node's Talos version, like `v1.12.6`.
    pub async fn version(&self) -> Result<String> {
        Ok(only(
            self.machine()
                .version(Empty {})
                .await?
                .into_inner()
                .messages,
        )?
        .release
        .unwrap_or_default()
        .tag)
    }

    pub async fn services(&self) -> Result<Vec<Service>> {
        Ok(only(
            self.machine()
                .service_list(Empty {})
                .await?
                .into_inner()
                .messages,
        )?
        .services)
    }

    /// Applies a config, or only tries it, and returns whether the node reboots for it.
    pub async fn apply(&self, config: &str, dry_run: bool) -> Result<bool> {
        let request = ApplyConfigurationRequest {
            data: config.into(),
            mode: ApplyMode::Auto.into(),
            dry_run,
        };
        Ok(only(
            self.machine()
                .apply_configuration(request)
                .await?
                .into_inner()
                .messages,
        )?
        .mode()
            == ApplyMode::Reboot)
    }

    /// Talos pulls the installer before it answers, and reboots afterwards.
    ///
    /// Unless the upgrade is `staged`, the node first drains itself. If it cannot, it reboots on its old version.
    pub async fn upgrade(&self, image: &str, staged: bool) -> Result<()> {
        // Talos refuses while any etcd member is down, even this very one, whose reboot costs the quorum nothing.
        let is_down = |service: &Service| service.id == "etcd" && !service.is_healthy();
        let force = self.services().await?.iter().any(is_down);
        Ok(self
            .machine()
            .upgrade(UpgradeRequest {
                image: image.into(),
                stage: staged,
                force,
            })
            .await
            .map(drop)?)
    }

    pub async fn reboot(&self) -> Result<()> {
        Ok(self.machine().reboot(Empty {}).await.map(drop)?)
    }

    /// Starts a new etcd. Talos looks only at this node's own disk, so on a second node it makes a second cluster.
    pub async fn bootstrap(&self, from_snapshot: bool) -> Result<()> {
        Ok(self
            .machine()
            .bootstrap(BootstrapRequest {
                recover_etcd: from_snapshot,
            })
            .await
            .map(drop)?)
    }

    /// Wipes the node's system disk, and powers it off.
    pub async fn reset(&self) -> Result<()> {
        Ok(self.machine().reset(Empty {}).await.map(drop)?)
    }

    /// Makes the node leave etcd. The node then stops its etcd and deletes the data, and would join again at its next
    /// boot.
    pub async fn leave_etcd(&self) -> Result<()> {
        // Giving up leadership only spares the other members an election, and fails on a learner.
        let _ = self.machine().etcd_forfeit_leadership(Empty {}).await;
        Ok(self
            .machine()
            .etcd_leave_cluster(Empty {})
            .await
            .map(drop)?)
    }

    pub async fn remove_etcd_member(&self, member_id: u64) -> Result<()> {
        match self
            .machine()
            .etcd_remove_member_by_id(RemoveMemberRequest { member_id })
            .await
        {
            Err(status) if status.code() != Code::NotFound => Err(status.into()),
            _ => Ok(()),
        }
    }

    pub async fn etcd_snapshot(&self) -> Result<Streaming<Data>> {
        Ok(self.machine().etcd_snapshot(Empty {}).await?.into_inner())
    }

    /// Uploads an etcd snapshot for the next bootstrap.
    pub async fn send_snapshot(
        &self,
        pieces: impl IntoStreamingRequest<Message = Data>,
    ) -> Result<()> {
        Ok(self.machine().etcd_recover(pieces).await.map(drop)?)
    }

    /// Whether etcd has ever run here. A "no" holds only once the etcd service has stopped waiting for its volume.
    pub async fn has_etcd_data(&self) -> Result<bool> {
        let mut files = self
            .machine()
            .list(ListRequest {
                root: ETCD_DATA.into(),
            })
            .await?
            .into_inner();
        while let Some(file) = files.message().await? {
            if !file.error.is_empty() {
                return Err(Error::Refused {
                    code: Code::Unknown,
                    message: file.error,
                });
            }
            if file.relative_name != "." {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The members, as this node's own etcd knows them. etcd answers only while it has a leader.
    pub async fn etcd_members(&self) -> Result<Vec<EtcdMember>> {
        let request = EtcdMemberListRequest { query_local: true };
        Ok(only(
            self.machine()
                .etcd_member_list(request)
                .await?
                .into_inner()
                .messages,
        )?
        .members)
    }

    /// The etcd status of this node, or of the node at `other`, which this node then asks.
    pub async fn etcd_status(&self, other: Option<&str>) -> Result<EtcdMemberStatus> {
        let mut request = Request::new(Empty {});
        if let Some(address) = other {
            let header = address
                .parse()
                .map_err(|_| Error::NoAnswer(format!("{address:?} is no address")))?;
            request.metadata_mut().insert("node", header);
        }
        Ok(only(
            self.machine()
                .etcd_status(request)
                .await?
                .into_inner()
                .messages,
        )?
        .member_status
        .unwrap_or_default())
    }

    /// The manifests that a control plane would create, Talos's own included. Each id maps to a YAML list of objects.
    pub async fn manifests(&self) -> Result<BTreeMap<String, String>> {
        let namespace = "controlplane".into();
        let r#type = "Manifests.kubernetes.talos.dev".into();
        let mut state = StateClient::new(self.0.clone()).max_decoding_message_size(REPLY_LIMIT);
        let mut replies = state
            .list(resource::ListRequest { namespace, r#type })
            .await?
            .into_inner();
        let mut manifests = BTreeMap::new();
        while let Some(reply) = replies.message().await? {
            let resource::Resource { metadata, spec } = reply.resource.unwrap_or_default();
            manifests.insert(
                metadata.unwrap_or_default().id,
                spec.unwrap_or_default().yaml,
            );
        }
        Ok(manifests)
    }

    fn machine(&self) -> MachineServiceClient<Channel> {
        MachineServiceClient::new(self.0.clone()).max_decoding_message_size(REPLY_LIMIT)
    }
}

impl Service {
    pub fn is_healthy(&self) -> bool {
        self.state == "Running" && self.health.is_some_and(|health| health.healthy)
    }

    /// What Talos has said of the service, oldest first.
    pub fn events(&self) -> &[ServiceEvent] {
        self.history.as_ref().map_or(&[], |history| &history.events)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let root = std::iter::successors(status.source(), |&cause| cause.source()).last();
        match (root, status.code()) {
            (Some(root), _) => Self::NoAnswer(root.to_string()),
            // apid says this while machined, behind it, is starting or stopping.
            (None, Code::Unavailable | Code::Cancelled) => Self::NoAnswer(status.message().into()),
            (None, code) => Self::Refused {
                code,
                message: status.message().into(),
            },
        }
    }
}

fn only<T>(replies: Vec<T>) -> Result<T> {
    replies
        .into_iter()
        .next()
        .ok_or_else(|| Error::NoAnswer("its reply is empty".into()))
}
