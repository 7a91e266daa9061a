//! The few things that the hub asks of a Kubernetes API server.

mod apply;
mod drain;

pub use apply::objects;
use std::collections::HashMap;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Method, Request, StatusCode, header};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::reach::API_SERVER_NAME;

/// Room for the Nodes of the largest cluster that Kubernetes supports.
const REPLY_LIMIT: usize = 256 << 20;

#[derive(Clone)]
pub struct Kube(SendRequest<Body>);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the Kubernetes API does not answer: {0}")]
    NoAnswer(String),
    #[error("{1}")]
    Refused(StatusCode, String),
}

/// What a Node object says.
#[derive(Clone, Debug)]
pub struct KubeNode {
    pub name: String,
    pub uid: String,
    pub ready: bool,
    /// Why it is not, in the kubelet's words.
    pub message: String,
    pub kubelet: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    items: Vec<Object>,
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "providerID")]
    provider_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    addresses: Vec<Value>,
    conditions: Vec<Value>,
    node_info: Value,
}

impl Kube {
    /// `stream` has agreed on HTTP/2.
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> hyper::Result<Self> {
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub fn is_open(&self) -> bool {
        !self.0.is_closed()
    }

    pub async fn check_ready(&self) -> Result<(), Error> {
        self.send(Method::GET, "/readyz", None).await.map(drop).map_err(|error| match error {
            Error::Refused(code, report) => {
                let failed = report.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
                Error::Refused(code, format!("its API server is not ready ({})", failed.collect::<Vec<_>>().join(", ")))
            }
            other => other,
        })
    }

    /// Each under its name, its instance id and each of its addresses.
    pub async fn nodes(&self) -> Result<HashMap<String, KubeNode>, Error> {
        let mut nodes = HashMap::new();
        for Object { metadata, spec, status, .. } in self.get::<Object>("/api/v1/nodes").await?.items {
            let ready = status.conditions.iter().find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
            let node = KubeNode {
                name: metadata.name,
                uid: metadata.uid,
                ready: ready["status"] == "True",
                message: text(&ready["message"]),
                kubelet: text(&status.node_info["kubeletVersion"]),
            };
            for address in &status.addresses {
                nodes.entry(text(&address["address"])).or_insert_with(|| node.clone());
            }
            nodes.extend(spec.provider_id.rsplit_once('/').map(|(_, id)| (id.to_owned(), node.clone())));
            nodes.insert(node.name.clone(), node);
        }
        Ok(nodes)
    }

    /// The image that the kubelet of `node` runs the API server from.
    pub async fn api_server_image(&self, node: &str) -> Result<String, Error> {
        let pod: Value = self.get(&format!("/api/v1/namespaces/kube-system/pods/kube-apiserver-{node}")).await?;
        Ok(text(&pod["spec"]["containers"][0]["image"]))
    }

    /// One that has no pod is turned off, or has not been shown yet.
    pub async fn failing_controller(&self, node: &str) -> Option<&'static str> {
        for name in ["kube-controller-manager", "kube-scheduler"] {
            let pod = self.get::<Object>(&format!("/api/v1/namespaces/kube-system/pods/{name}-{node}")).await;
            let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
            if pod.is_ok_and(|pod| !pod.status.conditions.iter().any(is_ready)) {
                return Some(name);
            }
        }
        None
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        parse(&self.send(Method::GET, path, None).await?)
    }

    /// `body` comes with its type.
    async fn send(&self, method: Method, path: &str, body: Option<(&str, String)>) -> Result<Bytes, Error> {
        let no_answer = |cause: &dyn ToString| Error::NoAnswer(cause.to_string());
        let request = Request::builder().method(method).uri(format!("https://{API_SERVER_NAME}{path}"));
        let request = match body {
            Some((kind, text)) => request.header(header::CONTENT_TYPE, kind).body(text.into()),
            None => request.body(Body::empty()),
        };
        let request = request.map_err(|cause| Error::Refused(StatusCode::BAD_REQUEST, cause.to_string()))?;
        let response = self.0.clone().send_request(request).await.map_err(|cause| no_answer(&cause))?;
        let code = response.status();
        let body = to_bytes(Body::new(response.into_body()), REPLY_LIMIT).await.map_err(|cause| no_answer(&cause))?;
        if code.is_success() {
            return Ok(body);
        }
        let message = parse::<Value>(&body).map(|status| text(&status["message"]));
        Err(Error::Refused(code, message.unwrap_or_else(|_| String::from_utf8_lossy(&body).trim().into())))
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|_| Error::NoAnswer("its reply is not the JSON that was asked for".into()))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
