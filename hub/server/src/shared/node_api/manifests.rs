//! Server-side apply, as `kubectl apply --server-side --force-conflicts` does it. Nothing is ever deleted.

use axum::http::StatusCode;
use kube::api::{DynamicObject, ObjectMeta, Patch, PatchParams};
use kube::core::{GroupVersion, Request};
use kube::discovery::{Scope, pinned_kind};
use kube::{Api, Resource};
use postern_talos::yaml::{self, Node};
use serde_json::{Value, json};

use super::kubernetes::{Error, Kubernetes};

const MANAGER: &str = "postern";
/// Who made an object, if the hub did not.
const FIRST_MANAGER: &str = "talos";

/// The objects of a manifest in its order, each with a title that tells it from the others.
pub fn objects(manifest: &str) -> Result<Vec<(String, Node)>, String> {
    let documents = yaml::parse(manifest)
        .map_err(|fault| format!("a manifest is not YAML at line {}", fault.line))?;
    let title = |object: &Node| {
        let parts =
            ["kind", "metadata.namespace", "metadata.name"].map(|path| object.text_at(path));
        parts.into_iter().flatten().collect::<Vec<_>>().join("/")
    };
    let objects = documents
        .iter()
        .flat_map(Node::items)
        .filter(|object| !object.is_null());
    Ok(objects
        .map(|object| (title(object), object.clone()))
        .collect())
}

pub async fn apply(Kubernetes { client, .. }: &Kubernetes, object: &Node) -> Result<(), Error> {
    let [version, kind, name] = ["apiVersion", "kind", "metadata.name"]
        .map(|path| object.text_at(path).unwrap_or_default());
    let unknown = || {
        Error::Refused(
            StatusCode::BAD_REQUEST,
            format!("{version} has no such kind"),
        )
    };
    let group: GroupVersion = version.parse().map_err(|_| unknown())?;
    let (resource, capabilities) = match pinned_kind(client, &group.with_kind(kind)).await {
        Err(kube::Error::Discovery(_)) => return Err(unknown()),
        found => found?,
    };
    let namespace = object.text_at("metadata.namespace").unwrap_or("default");
    let api: Api<DynamicObject> = match capabilities.scope {
        Scope::Namespaced => Api::namespaced_with(client.clone(), namespace, &resource),
        Scope::Cluster => Api::all_with(client.clone(), &resource),
    };
    let apply = async || {
        let request = Request::new(api.resource_url()).patch(
            name,
            &PatchParams::apply(MANAGER).force(),
            &Patch::Apply(()),
        );
        // The object goes as YAML, so that its scalars mean what they mean to kubectl.
        let request = request
            .map_err(kube::Error::BuildRequest)?
            .map(|_| yaml::emit(std::slice::from_ref(object)).into());
        client.request::<DynamicObject>(request).await
    };
    if let Some(patch) = take_over(apply().await?.meta()) {
        api.patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        apply().await?;
    }
    Ok(())
}

/// A field that is left out of a manifest goes only if it has no other manager, so what Talos owns must become ours.
fn take_over(metadata: &ObjectMeta) -> Option<Value> {
    let mut entries = metadata.managed_fields.clone()?;
    entries.retain(|entry| entry.manager.as_deref() != Some(MANAGER));
    let first = entries
        .iter_mut()
        .find(|it| it.manager.as_deref() == Some(FIRST_MANAGER) && it.subresource.is_none())?;
    first.manager = Some(MANAGER.into());
    first.operation = Some("Apply".into());
    Some(
        json!({"metadata": {"resourceVersion": metadata.resource_version, "managedFields": entries}}),
    )
}
