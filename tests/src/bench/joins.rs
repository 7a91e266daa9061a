//! How fast instances get their configs: crowds that speak the agent's protocol, and one real agent.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use postern_os::random::random;
use postern_proto::enrolment::{EnrolmentKey, binding};
use postern_proto::v1::node_service_client::NodeServiceClient;
use postern_proto::v1::*;
use postern_proto::{Backoff, Pin, connect_over};
use tokio::net::TcpSocket;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::report::{Report, Target::AtMost};
use super::start_afresh;
use crate::aws::{self, Launch};
use crate::host::sh;
use crate::serve::RUNTIME;
use crate::talos::TalosNode;
use crate::{HUB, Lab, demo, sandbox, wait_until};

const GROUP: &str = "prod-workers";
/// The crowd has only the hub's own cores. With more, its side of each handshake would outlast an agent's patience.
const JOINING_AT_ONCE: usize = 1000;
const CROWDS_FROM: Ipv4Addr = Ipv4Addr::new(10, 20, 128, 1);

pub fn measure(lab: &mut Lab, report: &mut Report) {
    start_afresh(lab, demo::CLUSTER);
    let times = report.in_turns(&[()], |()| one_agent(lab));
    report.figure("One instance, from its agent's start to its applied config", "s", &times[0], AtMost(1.0));

    // The machine's speed drifts, so each large crowd is compared with the small one before it.
    let pairs: Vec<_> = (0..report.rounds.min(3)).map(|_| [1000, 10_000].map(|count| crowd(lab, count))).collect();
    let [small, large] = [0, 1].map(|side| pairs.iter().map(|pair| pair[side].0).collect::<Vec<_>>());
    let calls: Vec<_> = pairs.iter().map(|[small, _]| small.1 as f64).collect();
    report.figure("1,000 instances at once, until the last has its config", "s", &small, AtMost(10.0));
    report.figure("DescribeInstances for those", "calls", &calls, AtMost(60.0));
    report.ratio("10,000 instances, a thousand at a time", "s", &large, ("1,000", &small), AtMost(12.0));
}

fn one_agent(lab: &mut Lab) -> f64 {
    let (user_data, host) = (lab.cli("user-data --cluster prod --pool workers").ok(), lab.machine());
    let node = TalosNode::boot(&lab.aws.launch(host.address, &Launch::group(GROUP)), host, &user_data);
    let began = Instant::now();
    wait_until("it has its config", || node.status().config.is_some());
    began.elapsed().as_secs_f64()
}

/// Addresses in the nodes' network, which this process may bind from now on.
pub fn crowd_addresses(count: u32) -> impl Iterator<Item = Ipv4Addr> {
    sh(&format!("ip route replace local {}/17 dev lo", Ipv4Addr::from(CROWDS_FROM.to_bits() - 1)));
    (0..count).map(|number| Ipv4Addr::from(CROWDS_FROM.to_bits() + number))
}

/// The seconds that it takes, and the calls of DescribeInstances.
pub fn crowd(lab: &mut Lab, count: u32) -> (f64, usize) {
    sandbox::allow_many_sockets();
    start_afresh(lab, demo::CLUSTER);
    let pin: Pin = lab.pin().parse().unwrap();
    let addresses = crowd_addresses(count);
    let instances: Vec<_> =
        addresses.map(|address| (lab.aws.launch(address, &Launch::group(GROUP)), address)).collect();
    let (began, turns) = (Instant::now(), Arc::new(Semaphore::new(JOINING_AT_ONCE)));
    // Each keeps its connection until all are done, as an agent would.
    let joined = RUNTIME.block_on(join_all(instances.into_iter().map(|(id, address)| {
        let turns = turns.clone();
        RUNTIME.spawn(async move {
            let _turn = turns.acquire().await;
            let (key, mut backoff) = (EnrolmentKey::from_seed(&random()), Backoff::default());
            loop {
                match join(&id, address, &key, pin).await {
                    Ok(stream) => return stream,
                    Err(cause) => assert!(began.elapsed() < Duration::from_secs(600), "{cause:#}"),
                }
                backoff.wait().await;
            }
        })
    })));
    let seconds = began.elapsed().as_secs_f64();
    assert!(joined.iter().all(Result::is_ok));
    let cloud = lab.aws.cloud();
    (seconds, cloud.lookups.len() + cloud.over_the_rate)
}

/// All that an agent does up to its config, but for the tunnel's handshake.
async fn join(
    id: &str,
    address: Ipv4Addr,
    key: &EnrolmentKey,
    pin: Pin,
) -> anyhow::Result<tonic::Streaming<HubMessage>> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((address, 0).into())?;
    let connect = async { connect_over(socket.connect((HUB, 7443).into()).await?, pin).await };
    let mut hub = NodeServiceClient::new(timeout(Duration::from_secs(5), connect).await??);
    let asker = hub.clone();
    let challenge = |region: &str| {
        let (mut hub, request) = (asker.clone(), ChallengeRequest { aws_region: region.into() });
        async move { hub.challenge(request).await.map(|reply| reply.into_inner().nonce) }
    };
    let identity = |nonce: Vec<u8>| Some(Identity { kind: Some(identity::Kind::Key(key.prove(&pin, &nonce))) });

    let (mut enrolled, wireguard_key) = (false, key.public().to_vec());
    let mut messages = loop {
        let hello = Hello {
            identity: identity(challenge("").await?),
            wireguard_public_key: wireguard_key.clone(),
            ..Hello::default()
        };
        let messages = tokio_stream::once(AgentMessage { kind: Some(agent_message::Kind::Hello(hello)) })
            .chain(tokio_stream::pending());
        match hub.attend(messages).await {
            Err(status) if status.code() == tonic::Code::NotFound && !std::mem::replace(&mut enrolled, true) => {}
            other => break other?.into_inner(),
        }
        let nonce = challenge(aws::REGION).await?;
        let proof = enrol_request::Proof::Aws(aws::proof(id, &binding(&pin, &nonce, key.public())));
        hub.enrol(EnrolRequest { key: Some(key.prove(&pin, &nonce)), proof: Some(proof), hostname: id.into() }).await?;
    };
    let has_config = |message: &HubMessage| matches!(&message.kind, Some(hub_message::Kind::Assignment(it)) if !it.config_revision.is_empty());
    anyhow::ensure!(messages.message().await?.as_ref().is_some_and(has_config), "{id} is not approved");
    let config = hub.get_config(GetConfigRequest { identity: identity(challenge("").await?) }).await?.into_inner();
    assert!(str::from_utf8(&config.yaml)?.contains(id));
    Ok(messages)
}
