//! `GatewayService`, which gateways call.

use postern_model::NodeId;
use postern_proto::v1::gateway_service_server::GatewayService;
use postern_proto::v1::{self, gateway_report};
use tonic::{Request, Streaming};

use super::gate::found;
use super::{Api, Replies, Reply, inbox, invalid, replies, reply};
use crate::base::error::Result;
use crate::services::gateways::{
    ClusterPolicy, FromGateway, GatewayHello, GatewayUpdate, Peer, PodUpdate, SelfReport, Sibling,
};
use crate::shared::connection::ConnectionGuard;
use crate::shared::outbox;

#[tonic::async_trait]
impl GatewayService for Api {
    type SyncStream = Replies<v1::GatewayUpdate>;
    type WatchPodsStream = Replies<v1::PodUpdate>;

    async fn watch_pods(
        &self,
        request: Request<v1::WatchPodsRequest>,
    ) -> Reply<Self::WatchPodsStream> {
        let id = found(&request)?;
        let services = self.services.clone();
        replies(outbox::stream(|outbox| async move {
            services.gateways.send_pods(&id, outbox).await
        }))
    }

    async fn register(&self, request: Request<v1::RegisterRequest>) -> Reply<v1::RegisterReply> {
        let connection: ConnectionGuard = found(&request)?;
        let v1::RegisterRequest { token, credential } = request.get_ref();
        let register = self
            .services
            .gateways
            .register(connection.address, token, credential);
        reply(v1::RegisterReply {
            gateway_id: self.noting_refusal(&connection, register).await?.into(),
        })
    }

    async fn sync(
        &self,
        request: Request<Streaming<v1::GatewayReport>>,
    ) -> Reply<Self::SyncStream> {
        let id = found(&request)?;
        let connection: ConnectionGuard = found(&request)?;
        let mut reports = request.into_inner();
        let Some(gateway_report::Kind::Hello(hello)) =
            reports.message().await?.and_then(|report| report.kind)
        else {
            return Err(invalid("the first report must be a hello").into());
        };
        let run = self
            .services
            .gateways
            .greet(id, connection.address, read_hello(hello)?)
            .await?;
        let services = self.services.clone();
        replies(outbox::stream(|outbox| async move {
            services
                .gateways
                .serve(run, inbox(reports, from_gateway), outbox)
                .await
        }))
    }
}

fn read_hello(hello: v1::GatewayHello) -> Result<GatewayHello> {
    let v1::GatewayHello {
        wireguard_public_key,
        endpoint,
        zone,
        version,
        sibling_key,
        run_id,
        has_mirror,
    } = hello;
    let (Ok(wireguard_key), Ok(endpoint)) = (wireguard_public_key.try_into(), endpoint.parse())
    else {
        return Err(invalid("a gateway needs a WireGuard key and an endpoint"));
    };
    Ok(GatewayHello {
        wireguard_key,
        endpoint,
        zone,
        version,
        sibling_key,
        run_id,
        has_mirror,
    })
}

fn from_gateway(report: v1::GatewayReport) -> Option<FromGateway> {
    match report.kind? {
        gateway_report::Kind::Status(status) => Some(FromGateway::Status(SelfReport {
            is_ready: status.is_ready.unwrap_or(status.problem.is_empty()),
            problem: status.problem,
            live_nodes: status.live_nodes.into_iter().map(Into::into).collect(),
            withheld_nodes: status.withheld_nodes.into_iter().map(Into::into).collect(),
            open_flows: status.open_flows,
            addresses: status
                .addresses
                .iter()
                .filter_map(|address| address.parse().ok())
                .collect(),
        })),
        gateway_report::Kind::Flows(batch) => Some(FromGateway::Flows(batch.flows, batch.dropped)),
        gateway_report::Kind::Heartbeat(_) => Some(FromGateway::Heartbeat),
        gateway_report::Kind::Hello(_) => None,
    }
}

impl From<GatewayUpdate> for v1::GatewayUpdate {
    fn from(update: GatewayUpdate) -> Self {
        let peer = |(id, peer): (NodeId, Peer)| v1::TunnelPeer {
            node_id: id.into(),
            name: peer.name,
            cluster: peer.cluster.into(),
            public_key: peer.public_key.into(),
            address: peer.address.to_string(),
            unconfirmed: peer.is_unconfirmed,
            pool: peer.pool,
        };
        let sibling = |Sibling { endpoint, key }| v1::Sibling {
            endpoint: endpoint.to_string(),
            key,
        };
        Self {
            sent_at: update.at.0,
            restored_from: update.restored_from.unwrap_or_default().0,
            tunnel_range: update.tunnel_range.0.to_string(),
            clusters: update
                .policies
                .into_iter()
                .map(
                    |ClusterPolicy {
                         name,
                         egress,
                         logins,
                         is_unconfirmed,
                     }| v1::ClusterPolicy {
                        name: name.into(),
                        egress,
                        logins,
                        unconfirmed: is_unconfirmed,
                    },
                )
                .collect(),
            removed_clusters: update
                .removed_clusters
                .into_iter()
                .map(Into::into)
                .collect(),
            damaged_clusters: update
                .damaged_clusters
                .into_iter()
                .map(Into::into)
                .collect(),
            peers: update.peers.into_iter().map(peer).collect(),
            removed_peers: update.removed_peers.into_iter().map(Into::into).collect(),
            siblings: update.siblings.map(|all| v1::Siblings {
                gateways: all.into_iter().map(sibling).collect(),
            }),
        }
    }
}

impl From<PodUpdate> for v1::PodUpdate {
    fn from(update: PodUpdate) -> Self {
        let placed = update.placed.iter().map(|pod| v1::PlacedPod {
            uid: pod.uid.clone(),
            node: pod.node.clone(),
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            service_account: pod.service_account.clone(),
        });
        Self {
            cluster: update.cluster.into(),
            is_complete: update.is_complete,
            placed: placed.collect(),
            removed_uids: update.removed_uids,
        }
    }
}
