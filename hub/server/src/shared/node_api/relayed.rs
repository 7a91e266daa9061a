//! The [`NodeApi`] of real nodes, through their agents' relays.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use postern_cluster::{Role, SecretValues};
use postern_model::{ClusterRecord, Diagnostic, NodeRecord, Timestamp};
use postern_os::hash::sha256_hex;
use postern_os::text::sanitize;
use postern_planner::{Answer, KubeNode, Member, NodeError, Observation};
use postern_talos::yaml;
use postern_talos_api::client::{Client as Talos, Error as TalosError};
use postern_talos_api::messages::{Data, EtcdMember, EtcdMemberStatus};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use super::client::{NodeClient, failed, in_time};
use super::{ControlPlanePods, NodeApi, NodeCall, NodeRef, kubernetes, manifests, services};

/// The roles that users have in Kubernetes.
const ACCESS: &str = include_str!("access.yaml");
const SNAPSHOT_PIECE: u64 = 1 << 20;
/// Thousands of Nodes take longer to list than a question that is answered from memory.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

#[async_trait]
impl NodeApi for NodeClient {
    async fn observe(
        &self,
        node: NodeRef<'_>,
        asks_for_etcd_data: bool,
    ) -> Result<Observation, NodeError> {
        let (talos, version) = self.talos(node).await?;
        let all = in_time(talos.services()).await?;
        let now = Timestamp(postern_os::clock::now());
        let service = |id: &str| all.iter().find(|service| service.id == id);
        let is_control_plane = node.node.role == Role::ControlPlane;
        let own = if is_control_plane {
            &["etcd", "kubelet"][..]
        } else {
            &["kubelet"]
        };
        let troubles = own
            .iter()
            .filter_map(|id| services::trouble(id, service(id), now));
        let etcd_state = service("etcd")
            .filter(|_| is_control_plane)
            .map_or("", |etcd| &etcd.state);

        let mut seen = Observation {
            boot_id: String::new(),
            talos: sanitize(&version).unwrap_or_default(),
            trouble: troubles
                .min_by_key(|trouble| (!trouble.is_failure(), trouble.service == "etcd")),
            health_changes: own
                .iter()
                .filter_map(|id| service(id))
                .map(services::last_change)
                .collect::<Vec<_>>()
                .join(" "),
            // While Talos restarts etcd, the node is still a member that counts.
            etcd_runs: !["", "Waiting", "Preparing", "Failed", "Finished"].contains(&etcd_state),
            has_etcd_data: None,
            member_id: None,
            api_server: Err(failed("it runs no etcd")),
            failing_controller: None,
        };
        if let Some(trouble) = &mut seen.trouble {
            trouble.masked_event = Some(if node.cluster.may_hold_earlier_secret(node.node) {
                "Talos's words may quote a secret's earlier value; `talosctl services` has them"
                    .into()
            } else {
                node.cluster.secret_values.hide_in(&trouble.event)
            });
        }
        if asks_for_etcd_data && !etcd_state.is_empty() {
            let is_mounted = ["Preparing", "Failed"].contains(&etcd_state);
            seen.has_etcd_data = in_time(talos.has_etcd_data())
                .await
                .ok()
                .filter(|has| *has || is_mounted);
        }
        if etcd_state == "Running" {
            seen.member_id = in_time(talos.etcd_status(None))
                .await
                .ok()
                .filter(is_healthy)
                .map(|it| it.member_id);
            let ready = async { in_time(self.kubernetes(node).await?.check_ready()).await };
            seen.api_server = ready.await.map(|()| String::new());
        }
        Ok(seen)
    }

    async fn etcd_members(
        &self,
        via: NodeRef<'_>,
        healthy: &[u64],
    ) -> Result<Vec<Member>, NodeError> {
        let (talos, _) = &self.talos(via).await?;
        let check = |EtcdMember {
                         id,
                         hostname,
                         peer_urls,
                         is_learner,
                         ..
                     }: EtcdMember| async move {
            let url = peer_urls
                .first()
                .and_then(|url| url.parse::<hyper::Uri>().ok())
                .unwrap_or_default();
            let address = url.host().unwrap_or_default();
            let is_it = |status: EtcdMemberStatus| status.member_id == id && is_healthy(&status);
            Member {
                id,
                name: sanitize(&hostname)
                    .or_else(|| sanitize(address))
                    .unwrap_or_default(),
                address: address.into(),
                is_learner,
                is_healthy: healthy.contains(&id)
                    || in_time(talos.etcd_status(Some(address)))
                        .await
                        .is_ok_and(is_it),
            }
        };
        Ok(join_all(in_time(talos.etcd_members()).await?.into_iter().map(check)).await)
    }

    async fn kubernetes_nodes(
        &self,
        via: NodeRef<'_>,
    ) -> Result<HashMap<String, KubeNode>, NodeError> {
        let listed = tokio::time::timeout(LIST_TIMEOUT, self.kubernetes(via).await?.nodes()).await;
        Ok(listed.map_err(|_| NodeError::Timeout {
            seconds: LIST_TIMEOUT.as_secs(),
        })??)
    }

    async fn control_plane_pods(&self, via: NodeRef<'_>, name: &str) -> ControlPlanePods {
        let Ok(kubernetes) = self.kubernetes(via).await else {
            return ControlPlanePods::default();
        };
        let controller = async { Ok::<_, NodeError>(kubernetes.failing_controller(name).await) };
        ControlPlanePods {
            api_server_image: in_time(kubernetes.api_server_image(name))
                .await
                .unwrap_or_default(),
            failing_controller: in_time(controller).await.unwrap_or_default(),
        }
    }

    async fn follow_pods(
        &self,
        via: NodeRef<'_>,
        version: &mut Option<String>,
        each: &mut (dyn FnMut(super::PodEvent) + Send),
    ) -> Result<(), NodeError> {
        self.kubernetes(via)
            .await?
            .follow_pods(version, each)
            .await
            .map_err(failed)
    }

    async fn etcd_snapshot(
        &self,
        cluster: &ClusterRecord,
        control_planes: &[NodeRecord],
        into: &mut (dyn Write + Send),
    ) -> anyhow::Result<()> {
        self.fetch_snapshot(cluster, control_planes, into).await
    }

    async fn call(&self, node: NodeRef<'_>, call: NodeCall) -> Result<Answer, NodeError> {
        let talos = async || self.talos(node).await.map(|(talos, _)| talos);
        let secrets = &node.cluster.secret_values;
        match call {
            NodeCall::Bootstrap(snapshot) => bootstrap(&talos().await?, snapshot).await,
            NodeCall::ApplyConfig(config) => {
                apply_config(&talos().await?, &config, secrets, false).await
            }
            NodeCall::TryConfig(config) => {
                apply_config(&talos().await?, &config, secrets, true).await
            }
            NodeCall::Upgrade { installer } => {
                let seen = self.observe(node, false).await?;
                let lacks_api = node.node.role == Role::ControlPlane && seen.api_server.is_err();
                let cannot_drain = seen.trouble.is_some() || lacks_api;
                let outcome = talos().await?.upgrade(&installer, cannot_drain).await;
                Ok(match answer(outcome, Answer::Reboots)? {
                    Answer::Refused { why, is_invalid } => Answer::Refused {
                        why: why.about("Talos refused the upgrade"),
                        is_invalid,
                    },
                    other => other,
                })
            }
            NodeCall::Reboot => answer(talos().await?.reboot().await, Answer::Reboots),
            NodeCall::Reset => answer(talos().await?.reset().await, Answer::Done),
            NodeCall::LeaveEtcd => answer(talos().await?.leave_etcd().await, Answer::Done),
            NodeCall::RemoveMember(id) => {
                answer(talos().await?.remove_etcd_member(id).await, Answer::Done)
            }
            NodeCall::GrantAccess => {
                let kubernetes = self.kubernetes(node).await?;
                for (_, object) in manifests::objects(ACCESS).map_err(failed)? {
                    let applied = manifests::apply(&kubernetes, &object).await;
                    applied
                        .map_err(|cause| failed(format!("cannot bind users' roles: {cause}")))?;
                }
                Ok(Answer::Done)
            }
            NodeCall::ApplyManifests { applied } => {
                apply_manifests(
                    &talos().await?,
                    &self.kubernetes(node).await?,
                    applied.as_ref(),
                    secrets,
                    &self.salt_for(node.cluster).map_err(failed)?,
                )
                .await
            }
            NodeCall::Drain { name, since } => Ok(
                match self.kubernetes(node).await?.drain(&name, since).await? {
                    Some(why) => refused(&why, false),
                    None => Answer::Done,
                },
            ),
            NodeCall::Uncordon { name } => {
                self.kubernetes(node).await?.uncordon(&name).await?;
                Ok(Answer::Done)
            }
            NodeCall::Mark { name, old, new } => {
                self.kubernetes(node).await?.mark(&name, &old, &new).await?;
                Ok(Answer::Done)
            }
            NodeCall::DeleteNode { name, uid } => {
                self.kubernetes(node)
                    .await?
                    .delete_node(&name, &uid)
                    .await?;
                Ok(Answer::Done)
            }
        }
    }
}

impl From<kubernetes::Error> for NodeError {
    fn from(error: kubernetes::Error) -> Self {
        Self::Failed(sanitize(&error.to_string()).unwrap_or_default())
    }
}

fn answer(outcome: Result<(), TalosError>, success: Answer) -> Result<Answer, NodeError> {
    match outcome {
        Ok(()) => Ok(success),
        Err(TalosError::Refused { code, message }) => {
            Ok(refused(&message, code == Code::InvalidArgument))
        }
        Err(no_answer) => Err(failed(no_answer)),
    }
}

/// Another program's words about a config or a manifest.
fn quote(words: &str, secrets: &SecretValues) -> String {
    sanitize(&secrets.hide_in(words)).unwrap_or_default()
}

fn refused(why: &str, is_invalid: bool) -> Answer {
    Answer::Refused {
        why: sanitize(why).unwrap_or_default().into(),
        is_invalid,
    }
}

async fn apply_config(
    talos: &Talos,
    config: &SecretString,
    secrets: &SecretValues,
    dry_run: bool,
) -> Result<Answer, NodeError> {
    match talos.apply(config.expose_secret(), dry_run).await {
        // Another config is being applied, or the node is rebooting for one. That may be this very config.
        Err(TalosError::Refused {
            code: Code::FailedPrecondition,
            message,
        }) => Err(failed(format_args!(
            "Talos is busy: {}",
            quote(&message, secrets)
        ))),
        // A config is checked whole before any of it is taken, so to ask again cannot help.
        Err(TalosError::Refused { message, .. }) => Ok(Answer::Refused {
            why: Diagnostic::quoting("Talos refused the config", quote(&message, secrets)),
            is_invalid: true,
        }),
        outcome => Ok(if outcome.map_err(failed)? {
            Answer::Reboots
        } else {
            Answer::Done
        }),
    }
}

async fn bootstrap(
    talos: &Talos,
    snapshot: Option<Box<dyn Read + Send>>,
) -> Result<Answer, NodeError> {
    let is_from_snapshot = snapshot.is_some();
    if let Some(snapshot) = snapshot
        && let Err(cause) = send_snapshot(talos, snapshot).await
    {
        return Ok(refused(
            &format!("cannot send it the backup: {cause:#}"),
            false,
        ));
    }
    match talos.bootstrap(is_from_snapshot).await {
        Err(TalosError::Refused {
            code: Code::AlreadyExists,
            ..
        }) => Ok(Answer::Done),
        outcome => answer(outcome, Answer::Done),
    }
}

async fn send_snapshot(talos: &Talos, mut snapshot: Box<dyn Read + Send>) -> anyhow::Result<()> {
    let (sender, pieces) = mpsc::channel(1);
    let reader = spawn_blocking(move || {
        loop {
            let mut bytes = Vec::new();
            let is_at_the_end = snapshot
                .by_ref()
                .take(SNAPSHOT_PIECE)
                .read_to_end(&mut bytes)?
                == 0;
            if is_at_the_end || sender.blocking_send(Data { bytes }).is_err() {
                return std::io::Result::Ok(());
            }
        }
    });
    talos.send_snapshot(ReceiverStream::new(pieces)).await?;
    Ok(reader.await??)
}

/// Talos creates the objects of its manifests and never updates them, so the hub applies each that has changed.
async fn apply_manifests(
    talos: &Talos,
    kubernetes: &kubernetes::Kubernetes,
    before: Option<&BTreeMap<String, String>>,
    secrets: &SecretValues,
    salt: &str,
) -> Result<Answer, NodeError> {
    let all = talos
        .manifests()
        .await
        .map_err(|cause| failed(format!("cannot list its manifests: {cause}")))?;
    let mut applied = BTreeMap::new();
    let mut trouble = None;
    for (id, manifest) in all {
        // An object that is refused holds up no other, since a later one may be what it needs.
        for (title, object) in manifests::objects(&manifest).map_err(failed)? {
            let key = format!("{id}: {title}");
            let hash = sha256_hex(&(yaml::emit(std::slice::from_ref(&object)) + salt));
            let is_current = before.is_none_or(|before| before.get(&key) == Some(&hash));
            match if is_current {
                Ok(())
            } else {
                manifests::apply(kubernetes, &object).await
            } {
                Ok(()) => drop(applied.insert(key, hash)),
                Err(kubernetes::Error::Refused(_, why)) => {
                    let [key, why] = [key, why].map(|text| quote(&text, secrets));
                    trouble.get_or_insert(Diagnostic::quoting(
                        format!("{key}: Kubernetes refused the object"),
                        why,
                    ));
                }
                Err(no_answer) => return Err(no_answer.into()),
            }
        }
    }
    Ok(Answer::Manifests(applied, trouble))
}

fn is_healthy(status: &EtcdMemberStatus) -> bool {
    status.leader != 0 && status.errors.is_empty()
}
