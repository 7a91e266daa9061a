//! A gateway is sent everything once, and then only what changes.

use postern_os::random::random;
use postern_proto::token::{self, Kind};
use postern_proto::v1::gateway_service_client::GatewayServiceClient;
use postern_proto::v1::{self, gateway_report};
use postern_proto::{Bearer, connect};
use secrecy::ExposeSecret;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::harness::{CLUSTER, TestHub};

pub async fn connect_a_gateway(hub: &TestHub) -> Streaming<v1::GatewayUpdate> {
    connect_a_reporting_gateway(hub).await.0
}

pub async fn connect_a_reporting_gateway(
    hub: &TestHub,
) -> (
    Streaming<v1::GatewayUpdate>,
    UnboundedSender<gateway_report::Kind>,
) {
    let channel = connect(&hub.node_address.to_string(), hub.pin)
        .await
        .unwrap();
    let credential = token::generate(Kind::Gateway);
    let request = v1::RegisterRequest {
        token: hub.token(None).await.token,
        credential: credential.expose_secret().into(),
    };
    GatewayServiceClient::new(channel.clone())
        .register(request)
        .await
        .unwrap();
    let hello = v1::GatewayHello {
        wireguard_public_key: random().into(),
        endpoint: "10.10.0.12:51820".into(),
        ..Default::default()
    };
    let (sender, reports) = unbounded_channel();
    sender.send(gateway_report::Kind::Hello(hello)).unwrap();
    let reports =
        UnboundedReceiverStream::new(reports).map(|kind| v1::GatewayReport { kind: Some(kind) });
    let mut client = GatewayServiceClient::with_interceptor(channel, Bearer(credential));
    let updates = client.sync(reports.chain(tokio_stream::pending())).await;
    (updates.unwrap().into_inner(), sender)
}

/// The next update, as the clusters and the peers that it brings, and how many peers it removes.
async fn next_update(
    updates: &mut Streaming<v1::GatewayUpdate>,
) -> (Vec<String>, Vec<String>, usize) {
    let update = updates.message().await.unwrap().unwrap();
    let mut peers: Vec<String> = update.peers.into_iter().map(|peer| peer.name).collect();
    peers.sort();
    (
        update
            .clusters
            .into_iter()
            .map(|cluster| cluster.name)
            .collect(),
        peers,
        update.removed_peers.len(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn each_update_holds_only_what_has_changed() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let _first = hub.scale_up("workers", 2).await;
    let mut updates = connect_a_gateway(&hub).await;
    let prod = || vec!["prod".to_string()];
    assert_eq!(
        next_update(&mut updates).await,
        (prod(), vec!["workers-0".into(), "workers-1".into()], 0)
    );

    let _third = hub.scale_up("workers", 1).await;
    assert_eq!(
        next_update(&mut updates).await,
        (vec![], vec!["workers-2".into()], 0)
    );

    // A change that leaves the policy as it is sends nothing, so the next update is the revocation's.
    hub.apply(&format!("{CLUSTER}rollout: {{workers: 7}}"))
        .await;
    hub.decide("workers-1", v1::Decision::Revoke).await;
    assert_eq!(next_update(&mut updates).await, (vec![], vec![], 1));

    hub.apply(&format!(
        "{CLUSTER}egress: {{allow: [{{host: files.example.com}}]}}"
    ))
    .await;
    assert_eq!(next_update(&mut updates).await, (prod(), vec![], 0));
}
