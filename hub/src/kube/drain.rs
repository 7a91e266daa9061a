//! Taking a node out of Kubernetes.

use axum::http::{Method, StatusCode};
use serde_json::{Value, json};

use super::apply::segment;
use super::{Error, Kube, text};

const JSON: &str = "application/json";

impl Kube {
    /// Cordons the Node, and asks once for each pod's eviction. Returns what still holds it up, if anything does.
    pub async fn drain(&self, node: &str) -> Result<Option<String>, Error> {
        let cordon = ("application/merge-patch+json", json!({"spec": {"unschedulable": true}}).to_string());
        self.send(Method::PATCH, &format!("/api/v1/nodes/{}", segment(node)), Some(cordon)).await?;
        let pods: Value = self.get(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", segment(node))).await?;

        let (mut refused, mut ending) = (None, None);
        for Pod { namespace, name, uid, is_ending } in
            pods["items"].as_array().into_iter().flatten().filter_map(evictable)
        {
            let eviction = json!({
                "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": {"preconditions": {"uid": uid}},
            });
            let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", segment(&namespace), segment(&name));
            match if is_ending {
                Ok(())
            } else {
                self.send(Method::POST, &path, Some((JSON, eviction.to_string()))).await.map(drop)
            } {
                Ok(()) => ending = Some(format!("pod {namespace}/{name} is ending")),
                Err(Error::Refused(StatusCode::NOT_FOUND | StatusCode::CONFLICT, _)) => {}
                Err(Error::Refused(_, why)) => refused = Some(format!("pod {namespace}/{name} stays: {why}")),
                Err(other) => return Err(other),
            }
        }
        Ok(refused.or(ending))
    }

    /// Only the object with this `uid`: a new machine may have registered under the name since.
    pub async fn delete_node(&self, name: &str, uid: &str) -> Result<(), Error> {
        let options = (JSON, json!({"preconditions": {"uid": uid}}).to_string());
        match self.send(Method::DELETE, &format!("/api/v1/nodes/{}", segment(name)), Some(options)).await {
            Ok(_) | Err(Error::Refused(StatusCode::NOT_FOUND | StatusCode::CONFLICT, _)) => Ok(()),
            Err(other) => Err(other),
        }
    }
}

struct Pod {
    namespace: String,
    name: String,
    uid: String,
    is_ending: bool,
}

/// Unless it has finished, or belongs to its node: a static pod, or a DaemonSet's.
fn evictable(pod: &Value) -> Option<Pod> {
    let metadata = &pod["metadata"];
    let owners = metadata["ownerReferences"].as_array().into_iter().flatten();
    let is_the_nodes = metadata["annotations"].get("kubernetes.io/config.mirror").is_some()
        || owners.into_iter().any(|owner| owner["kind"] == "DaemonSet");
    let has_finished = ["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase);
    let [namespace, name, uid] = ["namespace", "name", "uid"].map(|field| text(&metadata[field]));
    (!is_the_nodes && !has_finished).then(|| Pod {
        namespace,
        name,
        uid,
        is_ending: metadata["deletionTimestamp"].is_string(),
    })
}
