//! Server-side apply, as `kubectl apply --server-side --force-conflicts` does it. Nothing is ever deleted.

use axum::http::Method;
use postern_talos::yaml::{self, Node};
use serde_json::{Value, json};

use super::{Error, Kube, parse};

const MANAGER: &str = "postern";
/// Who made the object, if the hub did not.
const FIRST_MANAGER: &str = "talos";

/// Those of a manifest in its order, each after a title that tells it from the others.
pub fn objects(manifest: &str) -> Result<Vec<(String, Node)>, String> {
    let documents = yaml::parse(manifest).map_err(|fault| format!("a manifest is not YAML at line {}", fault.line))?;
    let title = |object: &Node| {
        ["kind", "metadata.namespace", "metadata.name"]
            .iter()
            .filter_map(|path| object.text_at(path))
            .collect::<Vec<_>>()
            .join("/")
    };
    let objects = documents.iter().flat_map(Node::items).filter(|object| !object.is_null());
    Ok(objects.map(|object| (title(object), object.clone())).collect())
}

impl Kube {
    pub async fn apply(&self, object: &Node) -> Result<(), Error> {
        let [kind, name] = ["kind", "metadata.name"].map(|path| object.text_at(path).unwrap_or_default());
        let (path, text) = (self.path_of(object, kind, name).await?, yaml::emit(std::slice::from_ref(object)));
        let apply = async || {
            let body = Some(("application/apply-patch+yaml", text.clone()));
            parse::<Value>(&self.send(Method::PATCH, &format!("{path}?fieldManager={MANAGER}&force=true"), body).await?)
        };
        if let Some(patch) = take_over(&apply().await?["metadata"]) {
            self.send(Method::PATCH, &path, Some(("application/merge-patch+json", patch.to_string()))).await?;
            apply().await?;
        }
        Ok(())
    }

    async fn path_of(&self, object: &Node, kind: &str, name: &str) -> Result<String, Error> {
        let version = object.text_at("apiVersion").unwrap_or_default();
        let group = match version.split_once('/') {
            Some((group, version)) => format!("/apis/{}/{}", segment(group), segment(version)),
            None => format!("/api/{}", segment(version)),
        };
        let known: Value = self.get(&group).await?;
        let is_it = |found: &&Value| found["kind"] == kind && found["name"].as_str().is_some_and(|n| !n.contains('/'));
        let unknown = || Error::Refused(Default::default(), format!("{version} has no such kind"));
        let resource = known["resources"].as_array().into_iter().flatten().find(is_it).ok_or_else(unknown)?;
        let namespace = match resource["namespaced"] == true {
            true => format!("/namespaces/{}", segment(object.text_at("metadata.namespace").unwrap_or("default"))),
            false => String::new(),
        };
        Ok(format!("{group}{namespace}/{}/{}", super::text(&resource["name"]), segment(name)))
    }
}

/// A field that is left out of a manifest goes only if it has no other manager, so what Talos owns must become ours.
fn take_over(metadata: &Value) -> Option<Value> {
    let mut entries = metadata["managedFields"].as_array()?.clone();
    entries.retain(|entry| entry["manager"] != MANAGER);
    let first = entries.iter_mut().find(|entry| entry["manager"] == FIRST_MANAGER && entry["subresource"].is_null())?;
    (first["manager"], first["operation"]) = (json!(MANAGER), json!("Apply"));
    Some(json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": entries}}))
}

/// `text` as one part of a path.
pub(super) fn segment(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    text.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}
