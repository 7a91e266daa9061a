//! The hub's two ports: TLS, HTTP, and the services behind each.

mod gate;
mod gateway;
mod hub;
mod kubectl;
mod node;
mod operator;
mod peer;
mod talosctl;

use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use postern_proto::v1::gateway_service_server::GatewayServiceServer;
use postern_proto::v1::hub_service_server::HubServiceServer;
use postern_proto::v1::node_service_server::NodeServiceServer;
use postern_proto::v1::operator_service_server::OperatorServiceServer;
use postern_proto::{CONSOLE_NAME, ENROLMENT_MESSAGE_LIMIT, HUB_NAME, KUBERNETES_NAME, MESSAGE_LIMIT};
use rustls::ServerConfig;
use rustls::server::{Acceptor, ClientHello};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Response, Status};

pub use self::peer::Peer;
use crate::{Core, certificates, console};

/// For a caller that has not shown who it is: to finish the TLS handshake, and to finish a call.
const PATIENCE: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);
const CALLS_OF_A_NODE: u32 = 32;
/// `talosctl dashboard` alone holds 18 for each node, on one connection.
const CALLS_OF_AN_OPERATOR: u32 = 1024;
const GATEWAY_REPORT_LIMIT: usize = 8 << 20;

/// Implements each service, by handing its calls to the core.
struct Api(Arc<Core>);

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

/// What one port serves.
pub struct Port {
    core: Arc<Core>,
    grpc: Site,
    calls_on_a_connection: u32,
    /// For callers that ask for them by name.
    named: Vec<(&'static str, Site)>,
    /// For any other that speaks HTTP/1.1, which no gRPC client does.
    for_browsers: Option<Site>,
}

struct Site {
    tls: Arc<ServerConfig>,
    routes: Router,
}

pub fn for_nodes(core: &Arc<Core>) -> anyhow::Result<Port> {
    let gateways = |limit: usize| GatewayServiceServer::new(Api(core.clone())).max_decoding_message_size(limit);
    let nodes = NodeServiceServer::new(Api(core.clone())).max_decoding_message_size(ENROLMENT_MESSAGE_LIMIT);
    let hubs = HubServiceServer::new(Api(core.clone()));
    let routes = Routes::new(nodes).add_service(gateways(GATEWAY_REPORT_LIMIT)).add_service(hubs).into_axum_router();
    let routes = routes.route_service(gate::REGISTER, gateways(ENROLMENT_MESSAGE_LIMIT));
    let grpc = Site {
        tls: certificates::own(core, vec![HUB_NAME.into()], b"h2")?,
        routes: gate::guard(routes, core, gate::Side::Node),
    };
    Ok(Port { core: core.clone(), grpc, calls_on_a_connection: CALLS_OF_A_NODE, named: Vec::new(), for_browsers: None })
}

pub fn for_operators(core: &Arc<Core>) -> anyhow::Result<Port> {
    let operators = OperatorServiceServer::new(Api(core.clone())).max_decoding_message_size(MESSAGE_LIMIT);
    let routes = gate::guard(Routes::new(operators).into_axum_router(), core, gate::Side::Operator);
    let grpc = Site { tls: certificates::own(core, core.operator_names(), b"h2")?, routes };
    // HTTP/1.1, since `exec` and `port-forward` take over a connection.
    let kubernetes = Site {
        tls: certificates::own(core, vec![KUBERNETES_NAME.into()], b"http/1.1")?,
        routes: kubectl::routes(core),
    };
    let routes = console::routes(core);
    let for_browsers = core.team_tls.clone().map(|tls| Site { tls, routes: routes.clone() });
    let tls = certificates::own(core, vec![CONSOLE_NAME.into()], b"http/1.1")?;
    let console = Site { tls, routes: routes.layer(Extension(console::Forwarded)) };
    let named = vec![(KUBERNETES_NAME, kubernetes), (CONSOLE_NAME, console)];
    Ok(Port { core: core.clone(), grpc, calls_on_a_connection: CALLS_OF_AN_OPERATOR, named, for_browsers })
}

/// A connection ends with the hub's term. Between two terms each is closed at once, so that its caller tries another hub.
pub async fn serve(listener: TcpListener, port: Port) {
    let port = Arc::new(port);
    loop {
        match listener.accept().await {
            Ok((tcp, from)) => {
                let peer = Peer::new(from.ip().to_canonical());
                tokio::spawn(port.core.hubs.term().run(attend(port.clone(), tcp, peer)));
            }
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

impl Port {
    /// None for gRPC.
    fn site_for(&self, hello: &ClientHello<'_>) -> Option<&Site> {
        let named = self.named.iter().find(|(name, _)| hello.server_name() == Some(name)).map(|(_, site)| site);
        let is_a_browser = hello.alpn().is_some_and(|mut offered| offered.any(|protocol| protocol == b"http/1.1"));
        named.or(self.for_browsers.as_ref().filter(|_| is_a_browser))
    }
}

async fn attend(port: Arc<Port>, tcp: TcpStream, peer: Peer) {
    let _ = tcp.set_nodelay(true);
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), tcp).await?;
        let named = port.site_for(&start.client_hello());
        start.into_stream(named.unwrap_or(&port.grpc).tls.clone()).await.map(|stream| (TokioIo::new(stream), named))
    };
    let Ok(Ok((stream, named))) = timeout(PATIENCE, handshake).await else { return };
    let routes = named.unwrap_or(&port.grpc).routes.clone();
    let service = TowerToHyperService::new(tower::Layer::layer(&Extension(peer.clone()), routes));
    let serve = async {
        if named.is_some() {
            return http1::Builder::new().serve_connection(stream, service).with_upgrades().await;
        }
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .max_concurrent_streams(port.calls_on_a_connection);
        http.serve_connection(stream, service).await
    };
    tokio::select! { _ = serve => {}, () = peer.must_go(&port.core) => {} }
}

/// Runs `feed` on a task of its own, until it ends or the caller leaves. Its error is the stream's last item.
fn stream<T, F>(feed: impl FnOnce(mpsc::Sender<Result<T, Status>>) -> F) -> Reply<Stream<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, items) = mpsc::channel(1);
    let feed = feed(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            ended = feed => if let Err(status) = ended {
                let _ = sender.send(Err(status)).await;
            },
            () = sender.closed() => {}
        }
    });
    Ok(Response::new(ReceiverStream::new(items)))
}

fn reply<T>(result: crate::error::Result<T>) -> Reply<T> {
    Ok(Response::new(result?))
}
