//! `/metrics`, `/healthz` and `/readyz`, for whichever servers this process runs.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus::{TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;

const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);

pub struct Probes(anyhow::Result<TcpListener>);

#[derive(Clone)]
struct Servers {
    hub: Option<postern_hub::Monitor>,
    gateway: Option<postern_gateway::Monitor>,
}

impl Probes {
    /// Fails only if the user chose the address. The default one may be taken, since a hub and a gateway can
    /// share a machine.
    pub async fn bind(wanted: Option<SocketAddr>) -> anyhow::Result<Self> {
        let address = wanted.unwrap_or(DEFAULT_ADDRESS);
        let bound = TcpListener::bind(address).await;
        match bound.with_context(|| format!("cannot listen on TCP {address} (--metrics-listen)")) {
            Err(cause) if wanted.is_some() => Err(cause),
            bound => Ok(Self(bound)),
        }
    }

    /// Serves the endpoints in the background, for as long as the process runs.
    pub fn serve(
        self,
        hub: Option<postern_hub::Monitor>,
        gateway: Option<postern_gateway::Monitor>,
    ) {
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/readyz", get(readiness));
        let routes = routes
            .route("/healthz", get(async || "ok\n"))
            .with_state(Servers { hub, gateway });
        match self.0 {
            Ok(listener) => drop(tokio::spawn(axum::serve(listener, routes).into_future())),
            Err(cause) => tracing::warn!("{cause:#}; going on with no metrics"),
        }
    }
}

async fn metrics(State(Servers { hub, gateway }): State<Servers>) -> Response {
    let text = async {
        let mut families = gateway.map(|gateway| gateway.metrics()).unwrap_or_default();
        if let Some(hub) = hub {
            families.extend(hub.metrics().await?);
        }
        anyhow::Ok(TextEncoder::new().encode_to_string(&families)?)
    };
    match text.await {
        Ok(text) => ([(header::CONTENT_TYPE, TEXT_FORMAT)], text).into_response(),
        Err(cause) => {
            tracing::error!("cannot gather the metrics: {cause:#}");
            StatusCode::INTERNAL_SERVER_ERROR.into_response()
        }
    }
}

async fn readiness(State(Servers { hub, gateway }): State<Servers>) -> (StatusCode, String) {
    match (hub, gateway.and_then(|gateway| gateway.why_unready())) {
        (Some(hub), _) if !hub.is_ready().await => (
            StatusCode::SERVICE_UNAVAILABLE,
            "the store does not answer\n".into(),
        ),
        (_, Some(why)) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("the gateway does not forward: {why}\n"),
        ),
        _ => (StatusCode::OK, "ok\n".into()),
    }
}
