//! The few things that the hub asks of a Kubernetes API server.

use std::collections::{BTreeMap, HashMap};

use axum::http::{Request, StatusCode, Uri};
use futures_util::TryFutureExt;
use http_body_util::Limited;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions};
use kube::client::Body;
use kube::{Api, ResourceExt};
use postern_model::Timestamp;
use postern_planner::KubeNode;
use postern_talos::marks::{NodeMarks, taint_parts};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

/// Every API server's certificate has this name, and no kubelet's does.
pub const API_SERVER_NAME: &str = "kubernetes.default.svc";
/// Nodes are listed in pages of this many, since each lists every image that it holds.
const NODES_IN_A_PAGE: u32 = 500;
/// So that one cluster cannot use up the memory of a hub that serves others.
const REPLY_LIMIT: usize = 256 << 20;

#[derive(Clone)]
pub struct Kubernetes {
    pub client: kube::Client,
    connection: SendRequest<Body>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the Kubernetes API does not answer: {0}")]
    NoAnswer(String),
    #[error("{1}")]
    Refused(StatusCode, String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused(status.code.try_into().unwrap_or_default(), status.message)
            }
            kube::Error::BuildRequest(_) | kube::Error::Discovery(_) => {
                Self::Refused(StatusCode::BAD_REQUEST, error.to_string())
            }
            kube::Error::SerdeError(_) => {
                Self::NoAnswer("its reply is not the JSON that was asked for".into())
            }
            other => Self::NoAnswer(other.to_string()),
        }
    }
}

impl Error {
    /// Whether the object was deleted, or another has taken its name.
    fn means_gone(&self) -> bool {
        matches!(
            self,
            Self::Refused(StatusCode::NOT_FOUND | StatusCode::CONFLICT, _)
        )
    }
}

impl Kubernetes {
    /// `stream` has agreed on HTTP/2.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> hyper::Result<Self> {
        let (connection, task) =
            http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(task);
        let mut sender = connection.clone();
        let send = tower::service_fn(move |request: Request<Body>| {
            sender
                .send_request(request)
                .map_ok(|reply| reply.map(|body| Limited::new(body, REPLY_LIMIT)))
        });
        let base = kube::client::middleware::BaseUriLayer::new(Uri::from_static(
            "https://kubernetes.default.svc",
        ));
        Ok(Self {
            client: kube::Client::new(tower::Layer::layer(&base, send), "default"),
            connection,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.connection.is_closed()
    }

    pub async fn check_ready(&self) -> Result<(), Error> {
        let mut request = Request::default();
        *request.uri_mut() = Uri::from_static("/readyz");
        match self.client.request_text(request).await.map_err(Error::from) {
            Err(Error::Refused(code, report)) => {
                let failed: Vec<_> = report
                    .lines()
                    .filter_map(|line| line.strip_prefix("[-]")?.split(' ').next())
                    .collect();
                Err(Error::Refused(
                    code,
                    format!("its API server is not ready ({})", failed.join(", ")),
                ))
            }
            outcome => outcome.map(drop),
        }
    }

    /// Each Node, under its name, its instance's id and each of its addresses.
    pub async fn nodes(&self) -> Result<HashMap<String, KubeNode>, Error> {
        let mut nodes = HashMap::new();
        let mut params = ListParams::default().limit(NODES_IN_A_PAGE);
        loop {
            let page = Api::<Node>::all(self.client.clone()).list(&params).await?;
            page.items
                .into_iter()
                .for_each(|node| index(node, &mut nodes));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(nodes),
            }
        }
    }

    /// The image that the kubelet of `node` runs the API server from.
    pub async fn api_server_image(&self, node: &str) -> Result<String, Error> {
        let pod = self.system_pod("kube-apiserver", node).await?;
        Ok(pod
            .spec
            .and_then(|spec| spec.containers.into_iter().next()?.image)
            .unwrap_or_default())
    }

    /// A controller that has no pod is turned off, or has not been shown yet.
    pub async fn failing_controller(&self, node: &str) -> Option<&'static str> {
        for name in ["kube-controller-manager", "kube-scheduler"] {
            let Ok(pod) = self.system_pod(name, node).await else {
                continue;
            };
            let conditions = pod
                .status
                .and_then(|status| status.conditions)
                .unwrap_or_default();
            if !conditions
                .iter()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True")
            {
                return Some(name);
            }
        }
        None
    }

    /// Cordons the Node, and asks once for each pod's eviction. Returns what still holds the drain up, if anything does.
    pub async fn drain(&self, node: &str, since: Timestamp) -> Result<Option<String>, Error> {
        Api::<Node>::all(self.client.clone()).cordon(node).await?;
        let on_the_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let mut refused = None;
        let mut ending = None;
        let pods = Api::<Pod>::all(self.client.clone())
            .list(&on_the_node)
            .await?;
        for pod in pods
            .into_iter()
            .filter(|pod| is_evictable(pod) && !came_past_the_cordon(pod, since))
        {
            let title = format!(
                "pod {}/{}",
                pod.namespace().unwrap_or_default(),
                pod.name_any()
            );
            match self.evict(&pod).await {
                Ok(()) => ending = Some(format!("{title} is ending")),
                Err(error) if error.means_gone() => {}
                Err(Error::Refused(_, why)) => refused = Some(format!("{title} stays: {why}")),
                Err(other) => return Err(other),
            }
        }
        Ok(refused.or(ending))
    }

    pub async fn uncordon(&self, node: &str) -> Result<(), Error> {
        match Api::<Node>::all(self.client.clone())
            .uncordon(node)
            .await
            .map_err(Error::from)
        {
            Err(Error::Refused(StatusCode::NOT_FOUND, _)) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Others' labels and taints stay. The taints are one list, so the call fails if the Node changes meanwhile.
    pub async fn mark(&self, name: &str, old: &NodeMarks, new: &NodeMarks) -> Result<(), Error> {
        let nodes = Api::<Node>::all(self.client.clone());
        let found = nodes.get(name).await?;
        let mut labels: Map<_, _> = old
            .labels
            .keys()
            .map(|key| (key.clone(), Value::Null))
            .collect();
        labels.extend(
            new.labels
                .iter()
                .map(|(key, value)| (key.clone(), json!(value))),
        );
        let annotations = disowned(found.annotations(), new);
        let mut taints = found.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|it| !old.taints.contains_key(&it.key) && !new.taints.contains_key(&it.key));
        for (key, taint) in &new.taints {
            let (value, effect) = taint_parts(taint);
            taints.push(Taint {
                key: key.clone(),
                value: Some(value.into()),
                effect: effect.into(),
                time_added: None,
            });
        }
        let patch = json!({
            "metadata": {"resourceVersion": found.metadata.resource_version, "labels": labels, "annotations": annotations},
            "spec": {"taints": taints},
        });
        nodes
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    pub async fn delete_node(&self, name: &str, uid: &str) -> Result<(), Error> {
        let deleted = Api::<Node>::all(self.client.clone())
            .delete(name, &only_with_uid(uid.into()))
            .await;
        match deleted.map_err(Error::from) {
            Err(error) if !error.means_gone() => Err(error),
            _ => Ok(()),
        }
    }

    async fn evict(&self, pod: &Pod) -> Result<(), Error> {
        if pod.metadata.deletion_timestamp.is_none() {
            let params = EvictParams {
                delete_options: pod.uid().map(only_with_uid),
                ..EvictParams::default()
            };
            let pods =
                Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            pods.evict(&pod.name_any(), &params).await?;
        }
        Ok(())
    }

    async fn system_pod(&self, name: &str, node: &str) -> kube::Result<Pod> {
        Api::namespaced(self.client.clone(), "kube-system")
            .get(&format!("{name}-{node}"))
            .await
    }
}

/// Talos's own lists of the labels and taints that it has set, less `marks`. It would otherwise try to remove those,
/// and Kubernetes would refuse every one of its updates.
fn disowned(annotations: &BTreeMap<String, String>, marks: &NodeMarks) -> Map<String, Value> {
    let lists = [
        ("talos.dev/owned-labels", &marks.labels),
        ("talos.dev/owned-taints", &marks.taints),
    ];
    let without = |(name, ours): (&str, &BTreeMap<String, String>)| {
        let mut keys: Vec<String> = serde_json::from_str(annotations.get(name)?).ok()?;
        keys.retain(|key| !ours.contains_key(key));
        Some((name.into(), json!(json!(keys).to_string())))
    };
    lists.into_iter().filter_map(without).collect()
}

fn index(node: Node, nodes: &mut HashMap<String, KubeNode>) {
    let status = node.status.unwrap_or_default();
    let ready = status
        .conditions
        .into_iter()
        .flatten()
        .find(|it| it.type_ == "Ready")
        .unwrap_or_default();
    let found = KubeNode {
        name: node.metadata.name.unwrap_or_default(),
        uid: node.metadata.uid.unwrap_or_default(),
        ready: ready.status == "True",
        message: ready.message.unwrap_or_default(),
        kubelet: status.node_info.unwrap_or_default().kubelet_version,
        is_cordoned: node
            .spec
            .as_ref()
            .is_some_and(|spec| spec.unschedulable == Some(true)),
    };
    for address in status.addresses.into_iter().flatten() {
        nodes
            .entry(address.address)
            .or_insert_with(|| found.clone());
    }
    if let Some((_, instance)) = node
        .spec
        .and_then(|spec| spec.provider_id)
        .unwrap_or_default()
        .rsplit_once('/')
    {
        nodes.insert(instance.into(), found.clone());
    }
    nodes.insert(found.name.clone(), found);
}

/// A pod stays if it has finished, or if it belongs to its node: a static pod, or a DaemonSet's.
fn is_evictable(pod: &Pod) -> bool {
    let is_the_nodes = pod
        .annotations()
        .contains_key("kubernetes.io/config.mirror")
        || pod
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "DaemonSet");
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    !is_the_nodes && !matches!(phase, Some("Succeeded" | "Failed"))
}

/// A pod that tolerates the cordon may be put back on the node after each eviction, so it is evicted only once.
fn came_past_the_cordon(pod: &Pod, since: Timestamp) -> bool {
    let mut keys = pod
        .spec
        .iter()
        .flat_map(|spec| spec.tolerations.iter().flatten())
        .map(|it| it.key.as_deref());
    pod.creation_timestamp()
        .is_some_and(|created| created.0.as_second() > since.0)
        && keys.any(|key| matches!(key, None | Some("" | "node.kubernetes.io/unschedulable")))
}

fn only_with_uid(uid: String) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions {
        uid: Some(uid),
        resource_version: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn talos_no_longer_owns_what_the_hub_sets() {
        let marks = NodeMarks {
            labels: [("a".into(), String::new())].into(),
            ..NodeMarks::default()
        };
        let found = [("talos.dev/owned-labels".into(), r#"["a","b"]"#.into())].into();
        assert_eq!(
            json!(disowned(&found, &marks)),
            json!({"talos.dev/owned-labels": r#"["b"]"#})
        );
    }

    #[test]
    fn only_a_new_pod_that_tolerates_the_cordon_is_left_on_a_node() {
        let is_left = |toleration, since| {
            let metadata = json!({"creationTimestamp": "1970-01-01T00:01:40Z"});
            let pod = json!({"metadata": metadata, "spec": {"containers": [], "tolerations": [toleration]}});
            came_past_the_cordon(&serde_json::from_value(pod).unwrap(), Timestamp(since))
        };
        assert!(is_left(json!({"operator": "Exists"}), 99));
        assert!(is_left(
            json!({"key": "node.kubernetes.io/unschedulable"}),
            99
        ));
        assert!(!is_left(json!({"operator": "Exists"}), 100));
        assert!(!is_left(json!({"key": "node.kubernetes.io/not-ready"}), 99));
    }
}
