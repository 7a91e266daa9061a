//! What the stand-ins' servers share: a runtime, and HTTP over TCP or TLS.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::{Extension, Router};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A handler finds it as an `Extension`, if the caller showed one.
#[derive(Clone)]
pub struct ClientCertificate(pub CertificateDer<'static>);

pub fn tls_builder() -> rustls::ConfigBuilder<ServerConfig, rustls::server::WantsServerCert> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
}

/// Serves the callers that `admits` lets in. A handler finds the caller's address as an `Extension<SocketAddr>`.
pub fn http(
    listener: std::net::TcpListener,
    tls: Option<ServerConfig>,
    routes: Router,
    admits: impl Fn(SocketAddr) -> bool + Send + 'static,
) -> JoinHandle<()> {
    let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
    listener.set_nonblocking(true).unwrap();
    RUNTIME.spawn(async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        loop {
            let Some((tcp, from)) = listener
                .accept()
                .await
                .ok()
                .filter(|(_, from)| admits(*from))
            else {
                continue;
            };
            let (tls, mut routes) = (tls.clone(), routes.clone().layer(Extension(from)));
            tokio::spawn(async move {
                let _ = tcp.set_nodelay(true);
                let Some(tls) = tls else {
                    let service = TowerToHyperService::new(routes);
                    return http1::Builder::new()
                        .serve_connection(TokioIo::new(tcp), service)
                        .await;
                };
                let Ok(stream) = tls.accept(tcp).await else {
                    return Ok(());
                };
                if let Some([leaf, ..]) = stream.get_ref().1.peer_certificates() {
                    routes = routes.layer(Extension(ClientCertificate(leaf.clone().into_owned())));
                }
                let service = TowerToHyperService::new(routes);
                match stream.get_ref().1.alpn_protocol() {
                    Some(b"h2") => {
                        http2::Builder::new(TokioExecutor::new())
                            .serve_connection(TokioIo::new(stream), service)
                            .await
                    }
                    _ => {
                        http1::Builder::new()
                            .serve_connection(TokioIo::new(stream), service)
                            .with_upgrades()
                            .await
                    }
                }
            });
        }
    })
}
