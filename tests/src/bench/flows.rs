//! A million flow records, sent by a gateway's own call.

use postern_os::clock::now;
use postern_os::random::random;
use postern_proto::token::{self, Kind};
use postern_proto::v1::gateway_service_client::GatewayServiceClient;
use postern_proto::v1::{
    Flow, FlowBatch, GatewayHello, GatewayReport, RegisterRequest, gateway_report,
};
use postern_proto::{Bearer, MESSAGE_LIMIT, connect};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio_stream::StreamExt;

use crate::{HUB, Lab};

pub const RECORDS: usize = 1_000_000;
const BATCH: usize = 2000;

/// Sends flow records for 500 host names. One record in fifty is a denial.
pub fn send(lab: &Lab, nodes: &[Value]) {
    let owners: Vec<[String; 2]> = nodes
        .iter()
        .map(|it| ["id", "name"].map(|key| it[key].as_str().unwrap().into()))
        .collect();
    let flow = move |number: usize| {
        let [node_id, node] = owners[number % owners.len()].clone();
        let is_denied = number % 50 == 7;
        Flow {
            id: format!("{number:016x}"),
            cluster: "prod".into(),
            node,
            node_id,
            host: Some(format!("host{}.example.com", number % 500)),
            address: Some("198.51.100.10".into()),
            port: Some(443),
            protocol: "tls".into(),
            resolved: true,
            verdict: if is_denied { "denied" } else { "allowed" }.into(),
            code: is_denied.then(|| "no-rule".into()),
            rule: (!is_denied).then(|| "{host: \"*.example.com\"}".into()),
            count: 1,
            bytes_received: 50_000,
            started_at: now(),
            last_at: now(),
            ..Flow::default()
        }
    };
    let batch = move |start: usize| {
        gateway_report::Kind::Flows(FlowBatch {
            flows: (start..start + BATCH).map(&flow).collect(),
            dropped: 0,
        })
    };
    let hello = GatewayHello {
        wireguard_public_key: random().into(),
        endpoint: "10.10.0.12:51820".into(),
        ..Default::default()
    };
    let reports = tokio_stream::iter(
        [gateway_report::Kind::Hello(hello)]
            .into_iter()
            .chain((0..RECORDS).step_by(BATCH).map(batch)),
    );

    let (token, pin, credential) = (
        lab.token("--gateway"),
        lab.pin().parse().unwrap(),
        token::generate(Kind::Gateway),
    );
    lab.hub_host.block_on(async {
        let channel = connect(&format!("{HUB}:7443"), pin).await.unwrap();
        let request = RegisterRequest {
            token,
            credential: credential.expose_secret().into(),
        };
        GatewayServiceClient::new(channel.clone())
            .register(request)
            .await
            .unwrap();
        let mut hub = GatewayServiceClient::with_interceptor(channel, Bearer(credential))
            .max_decoding_message_size(MESSAGE_LIMIT);
        let mut updates = hub
            .sync(reports.map(|kind| GatewayReport { kind: Some(kind) }))
            .await
            .unwrap()
            .into_inner();
        // The hub ends the stream once it has stored the last report.
        while updates.message().await.unwrap().is_some() {}
    });
    assert_eq!(
        lab.list("flows --limit 1")[0]["id"],
        format!("{:016x}", RECORDS - 1)
    );
}
