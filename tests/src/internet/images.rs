//! A registry that has every image. Each has one layer, of a million bytes or of as many as its tag `bytes-N` says.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::json;

use super::web::{digest, pieces};

/// By its digest, each layer's length and how often it was fetched.
static LAYERS: Mutex<BTreeMap<String, (u64, usize)>> = Mutex::new(BTreeMap::new());

/// How often the layer with this digest was fetched.
pub fn layer_fetches(digest: &str) -> usize {
    LAYERS.lock().unwrap()[digest].1
}

pub(super) fn routes() -> Router {
    Router::new().route("/v2/{*path}", get(answer))
}

async fn answer(Path(path): Path<String>) -> Response {
    let mut layers = LAYERS.lock().unwrap();
    match path.rsplitn(3, '/').collect::<Vec<_>>()[..] {
        [tag, "manifests", _] => {
            let len = tag
                .strip_prefix("bytes-")
                .map_or(1_000_000, |len| len.parse().unwrap());
            let known = layers
                .iter()
                .find(|(_, layer)| layer.0 == len)
                .map(|(name, _)| name.clone());
            let name = known.unwrap_or_else(|| format!("sha256:{}", digest(len)));
            layers.entry(name.clone()).or_insert((len, 0));
            let manifest = json!({"schemaVersion": 2, "layers": [{"digest": name, "size": len}]});
            (
                [(CONTENT_TYPE, "application/vnd.oci.image.manifest.v1+json")],
                manifest.to_string(),
            )
                .into_response()
        }
        [name, "blobs", _] if let Some((len, fetches)) = layers.get_mut(name) => {
            *fetches += 1;
            let body = Body::from_stream(stream::iter(pieces(*len)).map(Ok::<_, Infallible>));
            ([(CONTENT_LENGTH, *len)], body).into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}
