//! How fast a large hub answers people. The nodes really enrol, and the flow records come by a gateway's own call.

use std::time::Instant;

use postern_os::clock::now;
use postern_os::random::random;
use postern_proto::token::{self, Kind};
use postern_proto::v1::gateway_service_client::GatewayServiceClient;
use postern_proto::v1::{Flow, FlowBatch, GatewayHello, GatewayReport, RegisterRequest, gateway_report};
use postern_proto::{Bearer, MESSAGE_LIMIT, connect};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio_stream::StreamExt;

use super::joins;
use super::report::{Report, Target::AtMost};
use crate::console::Console;
use crate::{HUB, Lab};

const NODES: u32 = 10_000;
const FLOWS: usize = 1_000_000;
const BATCH: usize = 2000;

pub fn measure(lab: &mut Lab, report: &mut Report) {
    joins::crowd(lab, NODES);
    let nodes = lab.list("nodes list");
    send_flows(lab, &nodes);
    let console = Console::start(lab, "console", "");
    console.sign_in();

    let mut time = |what: &str, run: &dyn Fn()| {
        let times = report.in_turns(&[run], |run| {
            let began = Instant::now();
            run();
            began.elapsed().as_secs_f64() * 1e3
        });
        report.figure(&format!("10,000 nodes and a million flows: `{what}`"), "ms", &times[0], AtMost(200.0));
    };
    let node = format!("/nodes/show?id={}", nodes[0]["id"].as_str().unwrap());
    let pages = "/ /nodes /nodes?skip=9950 /nodes?search=10.20.130. /egress /infra /tokens /backups \
                 /users /audit /audit?actor=admin /health?cluster=prod";
    for path in pages.split(' ').chain([&*node]) {
        time(path, &|| assert_eq!(console.get(path).status, 200));
    }
    time("postern nodes list", &|| assert!(lab.cli("nodes list").ok().lines().count() > NODES as usize));
}

/// Sends flow records for 500 host names. One record in fifty is a denial.
fn send_flows(lab: &Lab, nodes: &[Value]) {
    let owners: Vec<[String; 2]> =
        nodes.iter().map(|it| ["id", "name"].map(|key| it[key].as_str().unwrap().into())).collect();
    let flow = move |number: usize| {
        let [node_id, node] = owners[number % owners.len()].clone();
        Flow {
            id: format!("{number:016x}"),
            cluster: "prod".into(),
            node,
            node_id,
            host: Some(format!("host{}.example.com", number % 500)),
            address: Some("198.51.100.10".into()),
            port: Some(443),
            protocol: "tls".into(),
            verdict: if number % 50 == 7 { "denied" } else { "allowed" }.into(),
            count: 1,
            bytes_received: 50_000,
            started_at: now(),
            last_at: now(),
            ..Flow::default()
        }
    };
    let batch = move |start: usize| {
        gateway_report::Kind::Flows(FlowBatch { flows: (start..start + BATCH).map(&flow).collect(), dropped: 0 })
    };
    let hello = GatewayHello {
        wireguard_public_key: random().into(),
        endpoint: "10.10.0.12:51820".into(),
        ..Default::default()
    };
    let reports = tokio_stream::iter(
        [gateway_report::Kind::Hello(hello)].into_iter().chain((0..FLOWS).step_by(BATCH).map(batch)),
    );

    let (token, pin, credential) = (lab.token("--gateway"), lab.pin().parse().unwrap(), token::generate(Kind::Gateway));
    lab.hub_host.block_on(async {
        let channel = connect(&format!("{HUB}:7443"), pin).await.unwrap();
        let request = RegisterRequest { token, credential: credential.expose_secret().into() };
        GatewayServiceClient::new(channel.clone()).register(request).await.unwrap();
        let mut hub = GatewayServiceClient::with_interceptor(channel, Bearer(credential))
            .max_decoding_message_size(MESSAGE_LIMIT);
        let mut updates = hub.sync(reports.map(|kind| GatewayReport { kind: Some(kind) })).await.unwrap().into_inner();
        // The hub ends the stream once it has stored the last report.
        while updates.message().await.unwrap().is_some() {}
    });
    assert_eq!(lab.list("flows --limit 1")[0]["id"], format!("{:016x}", FLOWS - 1));
}
