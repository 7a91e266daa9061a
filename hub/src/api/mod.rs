//! The hub's two ports: TLS, HTTP/2, and the services behind each.

mod gate;
mod gateway;
mod node;
mod operator;

use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use postern_proto::v1::gateway_service_server::GatewayServiceServer;
use postern_proto::v1::node_service_server::NodeServiceServer;
use postern_proto::v1::operator_service_server::OperatorServiceServer;
use postern_proto::{ENROLMENT_MESSAGE_LIMIT, MESSAGE_LIMIT};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Response, Status};

use self::gate::Peer;
use crate::Core;

/// For a caller that has not shown who it is: to finish the TLS handshake, and to finish a call.
const PATIENCE: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);
const CALLS_ON_A_CONNECTION: u32 = 32;
const GATEWAY_REPORT_LIMIT: usize = 8 << 20;

/// Implements each service, by handing its calls to the core.
struct Api(Arc<Core>);

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

pub fn node_routes(core: &Arc<Core>) -> Router {
    let gateways = |limit: usize| GatewayServiceServer::new(Api(core.clone())).max_decoding_message_size(limit);
    let nodes = NodeServiceServer::new(Api(core.clone())).max_decoding_message_size(ENROLMENT_MESSAGE_LIMIT);
    let routes = Routes::new(nodes).add_service(gateways(GATEWAY_REPORT_LIMIT)).into_axum_router();
    gate::guard(routes.route_service(gate::REGISTER, gateways(ENROLMENT_MESSAGE_LIMIT)), core, gate::Port::Node)
}

pub fn operator_routes(core: &Arc<Core>) -> Router {
    let operators = OperatorServiceServer::new(Api(core.clone())).max_decoding_message_size(MESSAGE_LIMIT);
    gate::guard(Routes::new(operators).into_axum_router(), core, gate::Port::Operator)
}

pub async fn serve(listener: TcpListener, tls: TlsAcceptor, routes: Router) {
    loop {
        let (tcp, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(cause) => {
                tracing::warn!("cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let peer = Peer::new(from.ip().to_canonical());
        let (tls, routes) = (tls.clone(), tower::Layer::layer(&Extension(peer.clone()), routes.clone()));
        tokio::spawn(async move {
            let _ = tcp.set_nodelay(true);
            let Ok(Ok(stream)) = timeout(PATIENCE, tls.accept(tcp)).await else { return };
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.timer(TokioTimer::new())
                .keep_alive_interval(PING_INTERVAL)
                .max_concurrent_streams(CALLS_ON_A_CONNECTION);
            tokio::select! {
                _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)) => {}
                () = peer.overstays() => {}
            }
        });
    }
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
