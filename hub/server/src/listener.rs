//! The hub's two ports: TLS, HTTP, and which site a caller gets.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ServerConfig;
use rustls::server::{Acceptor, ClientHello};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tower::ServiceExt;

use crate::base::coordination::Coordination;
use crate::proxy::ProxyConnection;
use crate::shared::auth::Auth;
use crate::shared::connection::ConnectionGuard;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);

/// What one port serves.
pub struct Port {
    pub grpc: Site,
    pub calls_on_a_connection: u32,
    /// Sites of HTTP/1.1, for callers that ask for them by name.
    pub named: Vec<(&'static str, Site)>,
    /// For any other caller that offers HTTP/1.1, which no gRPC client does.
    pub for_browsers: Option<Site>,
    pub auth: Arc<Auth>,
}

/// Each request to it has its connection's [`ConnectionGuard`] and [`ProxyConnection`] as extensions.
pub struct Site {
    pub tls: Arc<ServerConfig>,
    pub routes: Router,
}

impl Port {
    /// A connection ends with the hub's lease. Between two leases each is closed at once, so its caller tries another hub.
    pub async fn serve(self, listener: TcpListener, coordination: &Coordination) {
        let port = Arc::new(self);
        loop {
            match listener.accept().await {
                Ok((tcp, from)) => {
                    let connection = ConnectionGuard::new(from.ip().to_canonical());
                    tokio::spawn(
                        coordination
                            .lease()
                            .run(port.clone().serve_connection(tcp, connection)),
                    );
                }
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// `None` for gRPC.
    fn site_for(&self, hello: &ClientHello<'_>) -> Option<&Site> {
        let named = self
            .named
            .iter()
            .find(|(name, _)| hello.server_name() == Some(name))
            .map(|(_, site)| site);
        let is_a_browser = hello
            .alpn()
            .is_some_and(|mut offered| offered.any(|protocol| protocol == b"http/1.1"));
        named.or(self.for_browsers.as_ref().filter(|_| is_a_browser))
    }

    /// The larger parts are boxed, so that each of ten thousand agents' connections holds only what it is using.
    async fn serve_connection(self: Arc<Self>, tcp: TcpStream, connection: ConnectionGuard) {
        let _ = tcp.set_nodelay(true);
        let handshake = Box::pin(async {
            let start = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
            let site = self.site_for(&start.client_hello());
            let stream = start
                .into_stream(site.unwrap_or(&self.grpc).tls.clone())
                .await?;
            std::io::Result::Ok((TokioIo::new(Box::new(stream)), site))
        });
        let Ok(Ok((stream, site))) = timeout(HANDSHAKE_TIMEOUT, handshake).await else {
            return;
        };
        let routes = site.unwrap_or(&self.grpc).routes.clone();
        let extensions = (connection.clone(), ProxyConnection::default());
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(extensions.0.clone());
            request.extensions_mut().insert(extensions.1.clone());
            routes.clone().oneshot(request)
        });
        let serve = async {
            if site.is_some() {
                return Box::pin(
                    http1::Builder::new()
                        .serve_connection(stream, service)
                        .with_upgrades(),
                )
                .await;
            }
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL);
            Box::pin(
                http.max_concurrent_streams(self.calls_on_a_connection)
                    .serve_connection(stream, service),
            )
            .await
        };
        tokio::select! { _ = serve => {}, () = connection.must_close(&self.auth) => {} }
    }
}
