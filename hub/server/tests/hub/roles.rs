//! Who may call each gRPC method.

use std::collections::BTreeSet;

use postern_proto::{Pin, connect};
use tonic::Code;

use crate::harness::TestHub;

/// Each role, with the methods that it adds to the role before it.
pub const ROLES: [(&str, &str); 4] = [
    (
        "viewer",
        "CreateConsoleLink FollowInfraRun GetCluster GetHealth GetIssuer GetNode GetNodeLog GetPolicy ListAudit \
         ListBackups ListClusters ListFlows ListGateways ListHubs ListInfraRuns ListNodes ListRefusals ListRevisions ListSecrets ListTokens \
         ListRoles ListUsers Logout SuggestRules WhoAmI",
    ),
    // These two only as a dry run, a plan or a check for drift.
    ("planner", "ApplyCluster StartInfraRun"),
    ("operator", "AllowForAWhile DecideNodes GetAccess"),
    (
        "admin",
        "AddPeer CancelInfraRun CreateBackup CreateToken CreateUser DeleteCluster DeleteSecret DrainGateway ExportSecrets \
         GetRevision GetUserData GrantRole RemoveGateway RemoveHub RenewUser RestoreCluster RevokeRole RevokeToken RevokeUser SetSecret",
    ),
];
const OPERATOR_SERVICE: &str = include_str!("../../../../proto/postern/v1/operator.proto");
const OTHER_SERVICES: [(&str, &str); 3] = [
    (
        "NodeService",
        include_str!("../../../../proto/postern/v1/node.proto"),
    ),
    (
        "GatewayService",
        include_str!("../../../../proto/postern/v1/gateway.proto"),
    ),
    (
        "HubService",
        include_str!("../../../../proto/postern/v1/hub.proto"),
    ),
];

fn methods_in(proto: &str) -> BTreeSet<&str> {
    proto
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix("rpc ")?.split_once('(')?.0))
        .collect()
}

/// A token for each role.
async fn make_users(hub: &TestHub) -> Vec<String> {
    let mut tokens = Vec::new();
    for (role, _) in ROLES {
        tokens.push(hub.new_token(&format!("the-{role}"), role, None).await);
    }
    tokens
}

/// Calls a method with an empty message.
async fn call(address: &str, pin: Pin, path: &str, token: Option<&String>) -> Code {
    let mut client = tonic::client::Grpc::new(connect(address, pin).await.unwrap());
    let mut request = tonic::Request::new(());
    if let Some(token) = token {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    let answer = client
        .server_streaming(
            request,
            format!("/postern.v1.{path}").parse().unwrap(),
            codec,
        )
        .await;
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operator_method_has_a_rule_and_holds_each_role_to_it() {
    let hub = TestHub::start().await;
    let tokens = make_users(&hub).await;
    let (operators, nodes) = (&hub.operator_address, &hub.node_address.to_string());
    assert_eq!(
        methods_in(OPERATOR_SERVICE),
        ROLES
            .iter()
            .flat_map(|(_, methods)| methods.split(' '))
            .collect()
    );

    for (least, (_, methods)) in ROLES.iter().enumerate() {
        for method in methods.split(' ') {
            // An empty message asks for the real thing.
            let least = if ROLES[least].0 == "planner" {
                ROLES.len() - 1
            } else {
                least
            };
            let path = format!("OperatorService/{method}");
            assert_eq!(
                call(operators, hub.pin, &path, None).await,
                Code::Unauthenticated,
                "{method}"
            );
            assert_eq!(
                call(nodes, hub.pin, &path, tokens.last()).await,
                Code::PermissionDenied,
                "{method}"
            );
            for (rank, token) in tokens.iter().enumerate() {
                let code = call(operators, hub.pin, &path, Some(token)).await;
                let is_refusal = matches!(code, Code::PermissionDenied | Code::Unauthenticated);
                assert_eq!(
                    is_refusal,
                    rank < least,
                    "{} got {code:?} for {method}",
                    ROLES[rank].0
                );
            }
        }
    }
    assert_eq!(
        call(operators, hub.pin, "OperatorService/Unheard", tokens.last()).await,
        Code::PermissionDenied
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn to_any_other_service_a_users_token_is_worth_no_more_than_none() {
    let hub = TestHub::start().await;
    let tokens = make_users(&hub).await;
    for (service, proto) in OTHER_SERVICES {
        for path in methods_in(proto)
            .into_iter()
            .map(|method| format!("{service}/{method}"))
        {
            for token in tokens.iter().map(Some).chain([None]) {
                assert_eq!(
                    call(&hub.operator_address, hub.pin, &path, token).await,
                    Code::PermissionDenied,
                    "{path}"
                );
                let code = call(&hub.node_address.to_string(), hub.pin, &path, token).await;
                assert_eq!(code == Code::Ok, path == "NodeService/Challenge", "{path}");
            }
        }
    }
}
