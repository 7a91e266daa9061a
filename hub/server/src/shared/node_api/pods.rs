//! Lists and watches a cluster's pods, for where each is placed.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{ApiResource, ListParams, NotUsed, Object, WatchEvent, WatchParams};
use serde::Deserialize;
use tokio::time::timeout;

use super::kubernetes::{Error, Kubernetes};

const PLACED: &str = "spec.nodeName!=";
const PODS_IN_A_PAGE: u32 = 500;
/// A watch is short, so that a control plane which has frozen is soon left.
const WATCH_SECONDS: u32 = 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const GONE: u16 = 410;

#[derive(Debug)]
pub struct PlacedPod {
    pub uid: String,
    /// The name of its Node.
    pub node: String,
    pub namespace: String,
    pub name: String,
    pub service_account: String,
}

#[derive(Clone, Debug)]
pub enum PodEvent {
    All(Vec<Arc<PlacedPod>>),
    Placed(Arc<PlacedPod>),
    /// With its UID.
    Deleted(String),
}

/// The little of a pod's spec that is read.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Placement {
    node_name: String,
    service_account_name: String,
}

type PartialPod = Object<Placement, NotUsed>;

impl Kubernetes {
    /// Tells `each` what has changed since `version`, for some seconds. With no `version`, it lists all first.
    pub async fn follow_pods(
        &self,
        version: &mut Option<String>,
        each: &mut (dyn FnMut(PodEvent) + Send),
    ) -> Result<(), Error> {
        let api: Api<PartialPod> =
            Api::all_with(self.client.clone(), &ApiResource::erase::<Pod>(&()));
        let from = match version.clone() {
            Some(known) => known,
            None => version.insert(list(&api, each).await?).clone(),
        };
        let watch = async {
            let params = WatchParams::default().fields(PLACED).timeout(WATCH_SECONDS);
            let mut events = pin!(api.watch(&params, &from).await?);
            while let Some(event) = events.try_next().await? {
                match event {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => {
                        version.clone_from(&pod.metadata.resource_version);
                        placed(pod)
                            .map(PodEvent::Placed)
                            .into_iter()
                            .for_each(&mut *each);
                    }
                    WatchEvent::Deleted(pod) => {
                        *version = pod.metadata.resource_version;
                        each(PodEvent::Deleted(pod.metadata.uid.unwrap_or_default()));
                    }
                    WatchEvent::Bookmark(mark) => *version = Some(mark.metadata.resource_version),
                    WatchEvent::Error(status) => {
                        *version = None;
                        return if status.code == GONE {
                            Ok(())
                        } else {
                            Err(Error::NoAnswer(status.message))
                        };
                    }
                }
            }
            Ok(())
        };
        in_time(watch).await
    }
}

/// Returns the list's version.
async fn list(
    api: &Api<PartialPod>,
    each: &mut (dyn FnMut(PodEvent) + Send),
) -> Result<String, Error> {
    let mut pods = Vec::new();
    let mut params = ListParams::default().fields(PLACED).limit(PODS_IN_A_PAGE);
    loop {
        let page = in_time(async { Ok(api.list(&params).await?) }).await?;
        pods.extend(page.items.into_iter().filter_map(placed));
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => {
                each(PodEvent::All(pods));
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
    }
}

/// A kubelet may create the mirror of a static pod in any namespace, so such a pod proves nothing.
fn placed(pod: PartialPod) -> Option<Arc<PlacedPod>> {
    let metadata = pod.metadata;
    if metadata
        .annotations
        .is_some_and(|all| all.contains_key("kubernetes.io/config.mirror"))
    {
        return None;
    }
    Some(Arc::new(PlacedPod {
        uid: metadata.uid?,
        node: pod.spec.node_name,
        namespace: metadata.namespace?,
        name: metadata.name?,
        service_account: pod.spec.service_account_name,
    }))
}

async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(ANSWER_TIMEOUT, call)
        .await
        .unwrap_or(Err(Error::NoAnswer("it has fallen silent".into())))
}
