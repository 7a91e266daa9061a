//! A role for one cluster reaches every method there, and learns nothing of another cluster from any.

use std::collections::BTreeSet;

use axum::body::Bytes;
use postern_proto::{connect, v1};
use prost::Message;
use prost::bytes::{Buf, BufMut};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};

use crate::gateways::connect_a_reporting_gateway;
use crate::harness::{CLUSTER, TestHub, wait_for};
use crate::roles::ROLES;

/// These are about the hub itself, and take a role for all clusters.
const OF_THE_HUB: &str = "CreateUser DrainGateway GrantRole ListGateways ListHubs ListRefusals ListRoles ListUsers RemoveGateway \
    RemoveHub RenewUser RevokeRole RevokeUser";
/// These name no cluster.
const ABOUT_ALL: &str =
    "CreateConsoleLink ListAudit ListClusters ListFlows ListNodes ListTokens Logout WhoAmI";

/// A cluster in which all that can be named has the cluster's name in it.
struct Tenant {
    name: &'static str,
    node_id: String,
    token_id: String,
}

impl Tenant {
    async fn new(hub: &TestHub, name: &'static str) -> Self {
        hub.apply(&file(name)).await;
        let mut tenant = Self {
            name,
            node_id: String::new(),
            token_id: String::new(),
        };
        let mut admin = hub.admin();
        let peer = admin
            .add_peer(tenant.peer("peer"))
            .await
            .unwrap()
            .into_inner();
        tenant.node_id = peer.node.unwrap().id;
        tenant.token_id = admin
            .create_token(tenant.token())
            .await
            .unwrap()
            .into_inner()
            .id;
        admin.add_peer(tenant.peer("former")).await.unwrap();
        admin
            .decide_nodes(decision(&format!("{name}-former"), v1::Decision::Forget))
            .await
            .unwrap();
        admin.set_secret(tenant.secret()).await.unwrap();
        admin.allow_for_a_while(tenant.rule()).await.unwrap();
        tenant
    }

    fn peer(&self, name: &str) -> v1::AddPeerRequest {
        let name = format!("{}-{name}", self.name);
        v1::AddPeerRequest {
            public_key: format!("{name:32}").into(),
            name,
            cluster: self.name.into(),
            pool: format!("{}-hosts", self.name),
        }
    }

    fn token(&self) -> v1::CreateTokenRequest {
        v1::CreateTokenRequest {
            cluster: self.name.into(),
            pool: format!("{}-hosts", self.name),
            uses: 1,
            ttl_seconds: 600,
            ..Default::default()
        }
    }

    fn secret(&self) -> v1::SetSecretRequest {
        v1::SetSecretRequest {
            cluster: self.name.into(),
            name: format!("{}-key", self.name),
            value: "x".into(),
        }
    }

    fn rule(&self) -> v1::AllowForAWhileRequest {
        let destination = format!("{}.example.com", self.name);
        v1::AllowForAWhileRequest {
            cluster: self.name.into(),
            reason: destination.clone(),
            destination,
            protocol: None,
            seconds: 600,
        }
    }

    fn flow(&self) -> v1::Flow {
        v1::Flow {
            id: self.name.into(),
            cluster: self.name.into(),
            node: format!("{}-peer", self.name),
            node_id: self.node_id.clone(),
            host: Some(format!("{}.example.net", self.name)),
            protocol: "dns".into(),
            verdict: "denied".into(),
            count: 1,
            started_at: postern_os::clock::now(),
            last_at: postern_os::clock::now(),
            ..Default::default()
        }
    }

    /// Each way in which a request can be aimed at this cluster.
    fn requests(&self) -> Vec<(&'static str, Vec<u8>)> {
        let cluster = || self.name.to_owned();
        let pool = format!("{}-hosts", self.name);
        let mut all = Vec::new();
        let mut add = |methods: &'static str, request: Vec<u8>| {
            all.extend(methods.split(' ').map(|method| (method, request.clone())))
        };
        for node in [
            self.node_id.clone(),
            format!("{}-pe", self.name),
            format!("{}-former", self.name),
        ] {
            add(
                "GetNode GetNodeLog",
                v1::GetNodeRequest { node: node.clone() }.encode_to_vec(),
            );
            add(
                "DecideNodes",
                decision(&node, v1::Decision::Approve).encode_to_vec(),
            );
            add(
                "ListFlows",
                v1::ListFlowsRequest {
                    node: Some(node),
                    since_seconds: 600,
                    ..Default::default()
                }
                .encode_to_vec(),
            );
        }
        add(
            "CancelInfraRun CreateBackup DeleteCluster ExportSecrets GetCluster GetHealth GetPolicy ListBackups ListInfraRuns ListRevisions ListSecrets",
            v1::ClusterName { name: cluster() }.encode_to_vec(),
        );
        add("AddPeer", self.peer("peer").encode_to_vec());
        add("AllowForAWhile", self.rule().encode_to_vec());
        add(
            "ApplyCluster",
            v1::ApplyClusterRequest {
                text: file(self.name),
                dry_run: true,
                ..Default::default()
            }
            .encode_to_vec(),
        );
        add("CreateToken", self.token().encode_to_vec());
        add(
            "DecideNodes",
            v1::DecideNodesRequest {
                cluster: cluster(),
                pool: pool.clone(),
                decision: v1::Decision::Approve.into(),
                ..Default::default()
            }
            .encode_to_vec(),
        );
        add("SetSecret", self.secret().encode_to_vec());
        add(
            "DeleteSecret",
            v1::DeleteSecretRequest {
                cluster: cluster(),
                name: "none".into(),
            }
            .encode_to_vec(),
        );
        add(
            "FollowInfraRun",
            v1::InfraRunId {
                cluster: cluster(),
                number: 1,
            }
            .encode_to_vec(),
        );
        add(
            "GetAccess",
            v1::GetAccessRequest {
                cluster: cluster(),
                api: v1::Api::Talos.into(),
            }
            .encode_to_vec(),
        );
        add(
            "GetIssuer",
            v1::GetIssuerRequest {
                cluster: Some(cluster()),
            }
            .encode_to_vec(),
        );
        add(
            "GetRevision",
            v1::GetRevisionRequest {
                cluster: cluster(),
                number: None,
            }
            .encode_to_vec(),
        );
        add(
            "GetUserData",
            v1::GetUserDataRequest {
                cluster: cluster(),
                pool,
                token: None,
            }
            .encode_to_vec(),
        );
        add(
            "ListFlows",
            v1::ListFlowsRequest {
                cluster: Some(cluster()),
                since_seconds: 600,
                ..Default::default()
            }
            .encode_to_vec(),
        );
        add(
            "ListNodes",
            v1::ListNodesRequest {
                cluster: Some(cluster()),
                ..Default::default()
            }
            .encode_to_vec(),
        );
        add(
            "RestoreCluster",
            v1::RestoreClusterRequest {
                cluster: cluster(),
                id: "latest".into(),
            }
            .encode_to_vec(),
        );
        add(
            "RevokeToken",
            v1::RevokeTokenRequest {
                id: self.token_id.clone(),
            }
            .encode_to_vec(),
        );
        add(
            "StartInfraRun",
            v1::StartInfraRunRequest {
                cluster: cluster(),
                kind: "drift".into(),
                ..Default::default()
            }
            .encode_to_vec(),
        );
        add(
            "SuggestRules",
            v1::SuggestRulesRequest {
                cluster: cluster(),
                since_seconds: 600,
            }
            .encode_to_vec(),
        );
        all
    }

    fn is_in(&self, answer: &str) -> bool {
        [self.name, &self.node_id, &self.token_id]
            .iter()
            .any(|mark| answer.contains(mark))
    }

    /// So that the answers about two clusters can be compared.
    fn anonymise(&self, answer: &str) -> String {
        answer
            .replace(self.name, "NAME")
            .replace(&self.node_id, "NODE")
            .replace(&self.token_id, "TOKEN")
    }
}

fn file(name: &str) -> String {
    format!("{{name: {name}, pools: [{{name: {name}-hosts, role: host}}]}}")
}

fn decision(node: &str, decision: v1::Decision) -> v1::DecideNodesRequest {
    v1::DecideNodesRequest {
        nodes: vec![node.into()],
        decision: decision.into(),
        ..Default::default()
    }
}

/// Passes messages on as their bytes.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// The status of a call, and all that came back as text.
async fn call(hub: &TestHub, token: &str, method: &str, message: Vec<u8>) -> (Code, String) {
    let mut client =
        tonic::client::Grpc::new(connect(&hub.operator_address, hub.pin).await.unwrap());
    let mut request = tonic::Request::new(message);
    request
        .metadata_mut()
        .insert("authorization", format!("Bearer {token}").parse().unwrap());
    client.ready().await.unwrap();
    let mut text = String::new();
    let read = async {
        let path = format!("/postern.v1.OperatorService/{method}")
            .parse()
            .unwrap();
        let mut replies = client
            .server_streaming(request, path, Raw)
            .await?
            .into_inner();
        while let Some(reply) = replies.message().await? {
            text += &String::from_utf8_lossy(&reply);
        }
        Ok(())
    };
    let status = read.await.err().unwrap_or(Status::ok(""));
    (status.code(), text + status.message())
}

#[tokio::test(flavor = "multi_thread")]
async fn each_role_reaches_its_own_cluster_by_every_method_and_finds_nothing_of_another() {
    let hub = TestHub::start().await;
    let (_updates, reports) = connect_a_reporting_gateway(&hub).await;
    let (own, other) = (
        Tenant::new(&hub, "okapi").await,
        Tenant::new(&hub, "zebra").await,
    );
    let unmade = Tenant {
        name: "dodos",
        node_id: "0123456789ab".into(),
        token_id: "ba9876543210".into(),
    };
    let batch = v1::FlowBatch {
        flows: vec![own.flow(), other.flow()],
        dropped: 0,
    };
    reports
        .send(v1::gateway_report::Kind::Flows(batch))
        .unwrap();
    let about_all = |method: &str| match method {
        "ListFlows" => v1::ListFlowsRequest {
            since_seconds: 600,
            ..Default::default()
        }
        .encode_to_vec(),
        _ => Vec::new(),
    };
    let is_a_list = |method: &str| method.starts_with("List");
    let auditor = hub.new_token("auditor", "viewer", None).await;
    for method in ABOUT_ALL.split(' ').filter(|method| is_a_list(method)) {
        wait_for(async || {
            let (_, answer) = call(&hub, &auditor, method, about_all(method)).await;
            other.is_in(&answer).then_some(()).ok_or((method, answer))
        })
        .await;
    }

    let least = |method: &str| {
        ROLES
            .iter()
            .position(|(_, methods)| methods.split(' ').any(|it| it == method))
            .unwrap()
    };
    let walked = own.requests().into_iter().map(|(method, _)| method);
    assert_eq!(
        BTreeSet::from_iter(
            walked
                .chain(OF_THE_HUB.split(' '))
                .chain(ABOUT_ALL.split(' '))
        ),
        ROLES
            .iter()
            .flat_map(|(_, methods)| methods.split(' '))
            .collect()
    );
    for (rank, (role, _)) in ROLES.into_iter().enumerate() {
        let token = &hub
            .new_token(&format!("the-{role}"), role, Some(own.name))
            .await;
        for (method, request) in own.requests() {
            let (code, answer) = call(&hub, token, method, request).await;
            assert_eq!(
                code == Code::PermissionDenied,
                rank < least(method),
                "{role} {method}: {answer}"
            );
            assert!(!other.is_in(&answer), "{role} {method}: {answer}");
        }
        for ((method, real), (_, unreal)) in other.requests().into_iter().zip(unmade.requests()) {
            let (code, answer) = call(&hub, token, method, real).await;
            assert!(
                [Code::PermissionDenied, Code::NotFound].contains(&code),
                "{role} {method}: {answer}"
            );
            let (_, if_unmade) = call(&hub, token, method, unreal).await;
            assert_eq!(
                other.anonymise(&answer),
                unmade.anonymise(&if_unmade),
                "{role} {method}"
            );
        }
        for method in OF_THE_HUB
            .split(' ')
            .chain(["CreateBackup", "GetIssuer", "ListBackups"])
        {
            let request = match method {
                "GrantRole" => v1::RoleBinding {
                    group: Some("mine".into()),
                    ..Default::default()
                }
                .encode_to_vec(),
                _ => Vec::new(),
            };
            assert_eq!(
                call(&hub, token, method, request).await.0,
                Code::PermissionDenied,
                "{role} {method}"
            );
        }
        let for_a_gateway = v1::CreateTokenRequest {
            gateway: true,
            ..own.token()
        }
        .encode_to_vec();
        assert_eq!(
            call(&hub, token, "CreateToken", for_a_gateway).await.0,
            Code::PermissionDenied
        );
        for method in ABOUT_ALL.split(' ') {
            let (_, answer) = call(&hub, token, method, about_all(method)).await;
            assert!(!other.is_in(&answer), "{role} {method}: {answer}");
            assert!(
                own.is_in(&answer) || !is_a_list(method),
                "{role} {method}: {answer}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_clashes_with_another_cluster_is_not_told_which() {
    let hub = TestHub::with_cluster(&CLUSTER.replace("name: prod", "name: zebra")).await;
    let mut owner = hub
        .client(&hub.new_token("owner", "admin", Some("prod")).await)
        .await;
    let request = v1::ApplyClusterRequest {
        text: CLUSTER.into(),
        ..Default::default()
    };
    let refusal = owner.apply_cluster(request).await.unwrap_err();
    assert_eq!(
        refusal.message(),
        "the group \"control\" already belongs to another cluster"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn one_clusters_admin_neither_sees_nor_closes_the_ranges_of_another() {
    let file = |name: &str, rest: &str| {
        format!("{{name: {name}, pools: {{name: p, role: host}}, {rest}}}")
    };
    let theirs =
        "network: {nodes: 10.77.0.0/16}, egress: {allow: {cidr: 10.50.0.0/24, ports: 5432}}";
    let hub = TestHub::with_cluster(&file("zebra", theirs)).await;
    let mut owner = hub
        .client(&hub.new_token("owner", "admin", Some("dev")).await)
        .await;
    let mut apply = async |range: &str| {
        let text = file("dev", &format!("network: {{nodes: {range}}}"));
        owner
            .apply_cluster(v1::ApplyClusterRequest {
                text,
                ..Default::default()
            })
            .await
    };
    for range in ["52.0.0.0/8", "10.50.0.0/16"] {
        let refusal = apply(range).await.unwrap_err();
        assert!(
            refusal.message().contains("takes a role for all clusters"),
            "{refusal}"
        );
    }
    apply("10.60.0.0/16").await.unwrap();
    let dev = || v1::ClusterName { name: "dev".into() };
    assert!(
        !owner
            .get_policy(dev())
            .await
            .unwrap()
            .into_inner()
            .egress
            .contains("10.77.")
    );
    assert!(
        hub.admin()
            .get_policy(dev())
            .await
            .unwrap()
            .into_inner()
            .egress
            .contains("10.77.")
    );
}
