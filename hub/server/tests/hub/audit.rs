//! Each operation leaves a record with its whole change and its true outcome.

use std::collections::BTreeSet;

use postern_proto::v1::{self, AuditRecord};
use tonic::Status;

use crate::gateways::connect_a_gateway;
use crate::harness::{CLUSTER, Operator, TestHub, wait_for};
use crate::roles::ROLES;

const SITE: &str = "{name: site, pools: [{name: hosts, role: host}]}";

struct Walk {
    hub: TestHub,
    viewer: Operator,
    methods: BTreeSet<&'static str>,
}

/// The records that `call` leaves in its user's name, oldest first.
async fn records_of<T>(
    hub: &TestHub,
    user: &str,
    call: impl Future<Output = T>,
) -> (T, Vec<AuditRecord>) {
    let before = records(hub, user).await.len();
    let outcome = call.await;
    (outcome, records(hub, user).await.split_off(before))
}

async fn records(hub: &TestHub, user: &str) -> Vec<AuditRecord> {
    let request = v1::ListAuditRequest {
        actor: Some(user.into()),
        ..Default::default()
    };
    hub.admin()
        .list_audit(request)
        .await
        .unwrap()
        .into_inner()
        .records
        .into_iter()
        .rev()
        .collect()
}

/// Each record as `action | outcome | detail`, a line each.
fn in_words(records: &[AuditRecord]) -> String {
    records
        .iter()
        .map(|it| format!("{} | {} | {}\n", it.action, it.outcome(), it.detail))
        .collect()
}

impl Walk {
    /// A viewer is refused, and then an admin's call leaves a record that starts with `expected`.
    async fn step<T>(
        &mut self,
        method: &'static str,
        expected: &str,
        call: impl AsyncFn(Operator) -> Result<T, Status>,
    ) {
        self.methods.insert(method);
        let action = expected.split(" | ").next().unwrap();
        let (outcome, left) = records_of(&self.hub, "viewer", call(self.viewer.clone())).await;
        let left = in_words(&left);
        assert!(
            outcome.is_err()
                && left.starts_with(&format!("{action} | refused | user viewer may not")),
            "{method}: {left}"
        );

        let (outcome, left) = records_of(&self.hub, "admin", call(self.hub.admin())).await;
        let is_done = matches!(
            left.first().map(AuditRecord::outcome),
            Some("succeeded" | "started")
        );
        let (left, error) = (in_words(&left), outcome.err());
        assert!(
            left.starts_with(expected) && is_done == error.is_none(),
            "{method}: {error:?} {left}"
        );
    }
}

fn named(name: &str) -> v1::ClusterName {
    v1::ClusterName { name: name.into() }
}

fn file(text: &str) -> v1::ApplyClusterRequest {
    v1::ApplyClusterRequest {
        text: text.into(),
        ..Default::default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_operation_is_recorded_when_it_is_done_is_refused_or_fails() {
    let hub =
        TestHub::start_with(|it| it.logins.ci_issuers = vec!["https://ci.example".into()]).await;
    hub.apply(CLUSTER).await;
    let _updates = connect_a_gateway(&hub).await;
    let gateway = hub
        .admin()
        .list_gateways(v1::ListGatewaysRequest {})
        .await
        .unwrap()
        .into_inner()
        .gateways
        .remove(0)
        .id;
    let token = hub.token(Some("workers")).await;
    let mut walk = Walk {
        viewer: hub.new_user("viewer", "viewer").await,
        hub,
        methods: BTreeSet::new(),
    };
    macro_rules! step {
        ($method:literal, $call:ident($request:expr), $expected:expr) => {
            walk.step($method, $expected, async |mut client| {
                client.$call($request).await
            })
            .await
        };
    }

    step!(
        "ApplyCluster",
        apply_cluster(file(SITE)),
        "cluster applied | succeeded | revision 1"
    );
    step!(
        "ApplyCluster",
        apply_cluster(file("name: [hunter2")),
        "cluster applied | refused | the file is not valid\n"
    );
    step!(
        "GetRevision",
        get_revision(v1::GetRevisionRequest {
            cluster: "site".into(),
            number: None
        }),
        "files exported | succeeded | revision 1"
    );
    step!(
        "ExportSecrets",
        export_secrets(named("prod")),
        "secrets exported | succeeded"
    );
    step!(
        "GetAccess",
        get_access(v1::GetAccessRequest {
            cluster: "prod".into(),
            api: v1::Api::Talos.into()
        }),
        "access given | succeeded | a talosconfig"
    );
    let rule = v1::AllowForAWhileRequest {
        cluster: "site".into(),
        destination: "quay.io".into(),
        protocol: None,
        seconds: 60,
        reason: String::new(),
    };
    step!(
        "AllowForAWhile",
        allow_for_a_while(rule.clone()),
        "allowed for a while | succeeded | {host: quay.io} for 60 s"
    );
    for destination in [
        "https://me:hunter2@quay.io:x",
        "https://me:hunter2/@quay.io",
        "https://me:hunter2@*.com",
    ] {
        let rule = v1::AllowForAWhileRequest {
            destination: destination.into(),
            ..rule.clone()
        };
        step!(
            "AllowForAWhile",
            allow_for_a_while(rule.clone()),
            "allowed for a while | refused"
        );
    }
    let (cluster, name) = (String::from("site"), String::from("robot"));
    let secret = v1::SetSecretRequest {
        cluster: cluster.clone(),
        name: name.clone(),
        value: "me:hunter2".into(),
    };
    step!(
        "SetSecret",
        set_secret(secret.clone()),
        "secret set | succeeded | robot"
    );
    let secret = v1::DeleteSecretRequest { cluster, name };
    step!(
        "DeleteSecret",
        delete_secret(secret.clone()),
        "secret deleted | succeeded | robot"
    );
    step!(
        "DeleteCluster",
        delete_cluster(named("site")),
        "cluster deleted | succeeded"
    );
    step!(
        "DeleteCluster",
        delete_cluster(named("site")),
        "cluster deleted | refused | there is no cluster"
    );

    walk.hub.apply(SITE).await;
    let peer = v1::AddPeerRequest {
        name: "laptop".into(),
        cluster: "site".into(),
        pool: "hosts".into(),
        public_key: vec![7; 32],
    };
    step!("AddPeer", add_peer(peer.clone()), "approved | succeeded");
    let decide = |decision: v1::Decision| v1::DecideNodesRequest {
        nodes: vec!["laptop".into()],
        decision: decision.into(),
        reason: "lost".into(),
        ..Default::default()
    };
    step!(
        "DecideNodes",
        decide_nodes(decide(v1::Decision::Revoke)),
        "revoked | succeeded | revoked by admin: lost"
    );
    step!(
        "DecideNodes",
        decide_nodes(decide(v1::Decision::Approve)),
        "approved | refused | node laptop is revoked"
    );
    step!(
        "DecideNodes",
        decide_nodes(decide(v1::Decision::Forget)),
        "forgotten | succeeded"
    );
    let by_name = v1::ListAuditRequest {
        subject: Some("laptop".into()),
        ..Default::default()
    };
    let history = in_words(
        &walk
            .hub
            .admin()
            .list_audit(by_name)
            .await
            .unwrap()
            .into_inner()
            .records,
    );
    assert!(
        history.contains("forgotten | succeeded") && history.contains("revoked | succeeded"),
        "{history}"
    );

    step!(
        "DrainGateway",
        drain_gateway(v1::DrainGatewayRequest {
            id: gateway.clone(),
            undo: false
        }),
        "gateway drained | "
    );
    step!(
        "RemoveGateway",
        remove_gateway(v1::RemoveGatewayRequest {
            id: gateway.clone()
        }),
        "gateway removed | succeeded"
    );
    step!(
        "RemoveHub",
        remove_hub(v1::RemoveHubRequest {
            address: "10.0.0.9".into()
        }),
        "hub removed | refused"
    );
    let new_token = v1::CreateTokenRequest {
        gateway: true,
        uses: 2,
        ttl_seconds: 60,
        ..Default::default()
    };
    step!(
        "CreateToken",
        create_token(new_token.clone()),
        "token created | succeeded | for a gateway, 2 uses, 60 s"
    );
    step!(
        "RevokeToken",
        revoke_token(v1::RevokeTokenRequest {
            id: token.token.clone()
        }),
        "token revoked | succeeded"
    );
    let mistyped = v1::RevokeTokenRequest {
        id: format!("x{}", token.token),
    };
    step!(
        "RevokeToken",
        revoke_token(mistyped.clone()),
        "token revoked | refused | the request is not valid"
    );
    step!(
        "CreateUser",
        create_user(v1::User {
            name: "temp".into(),
            role: "admin".into(),
            ..Default::default()
        }),
        "user created | succeeded | admin"
    );
    let renewal = v1::RenewUserRequest {
        name: "temp".into(),
        ttl_seconds: None,
    };
    step!(
        "RenewUser",
        renew_user(renewal.clone()),
        "user renewed | succeeded"
    );
    let binding = v1::RoleBinding {
        role: "admin".into(),
        subject: Some("job".into()),
        ..Default::default()
    };
    step!(
        "GrantRole",
        grant_role(binding.clone()),
        "role granted | succeeded | admin to subject job of https://ci.example"
    );
    let id = walk
        .hub
        .admin()
        .grant_role(binding)
        .await
        .unwrap()
        .into_inner()
        .id;
    step!(
        "RevokeRole",
        revoke_role(v1::RevokeRoleRequest { id: id.clone() }),
        "role revoked | succeeded | admin to subject job"
    );
    step!(
        "RevokeUser",
        revoke_user(v1::RevokeUserRequest {
            name: "temp".into()
        }),
        "user revoked | succeeded"
    );
    step!(
        "CreateBackup",
        create_backup(named("")),
        "backup taken | succeeded"
    );
    step!(
        "CreateBackup",
        create_backup(named("prod")),
        "backup taken | failed | cannot back up cluster prod"
    );
    step!(
        "RestoreCluster",
        restore_cluster(v1::RestoreClusterRequest {
            cluster: "prod".into(),
            id: "latest".into()
        }),
        "restore begun | refused"
    );
    step!(
        "CancelInfraRun",
        cancel_infra_run(named("prod")),
        "infra run cancelled | refused | no run"
    );

    let with_infra = include_str!("../../../../examples/aws-infra.yaml")
        .replace("name: prod", "name: made")
        .replace("10.20.", "10.30.");
    walk.hub
        .apply(&with_infra.replace("  zones:", "  egress: nat\n  zones:"))
        .await;
    let plan = v1::StartInfraRunRequest {
        cluster: "made".into(),
        kind: "plan".into(),
        ..Default::default()
    };
    step!(
        "StartInfraRun",
        start_infra_run(plan.clone()),
        "infra plan | started | run 1"
    );
    wait_for(async || {
        let trail = in_words(&records(&walk.hub, "hub").await);
        if trail.contains("infra plan | failed | run 1 failed") {
            Ok(())
        } else {
            Err(trail)
        }
    })
    .await;

    // User-data is no secret and no change, so only its refusal is recorded.
    let user_data = v1::GetUserDataRequest {
        cluster: "prod".into(),
        pool: "workers".into(),
        token: None,
    };
    let (_, left) = records_of(
        &walk.hub,
        "viewer",
        walk.viewer.clone().get_user_data(user_data),
    )
    .await;
    assert!(in_words(&left).starts_with("user-data given | refused"));
    walk.methods.insert("GetUserData");

    assert_eq!(
        walk.methods,
        ROLES[1..]
            .iter()
            .flat_map(|(_, methods)| methods.split(' '))
            .collect()
    );
    let all = walk
        .hub
        .admin()
        .list_audit(v1::ListAuditRequest::default())
        .await
        .unwrap()
        .into_inner();
    assert!(
        ["hunter2", &token.token]
            .iter()
            .all(|secret| !format!("{all:?}").contains(secret))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_apply_records_each_of_its_rules_however_many_there_are() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let mut rules: Vec<String> = (0..300)
        .map(|number| format!("{{host: host{number}.example.com}}"))
        .collect();
    rules.push("{cidr: 0.0.0.0/0, ports: [22]}".into());
    let opened = format!("{CLUSTER}egress: {{allow: [{}]}}", rules.join(", "));

    for (sign, file) in [('+', &*opened), ('-', CLUSTER)] {
        let ((), left) = records_of(&hub, "admin", hub.apply(file)).await;
        let trail = in_words(&left);
        assert!(
            rules
                .iter()
                .all(|rule| trail.contains(&format!("{sign} egress.allow: {rule}"))),
            "{trail}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denied_call_names_its_subject_and_leaves_one_record_however_long_it_is() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let mut viewer = hub.new_user("viewer", "viewer").await;

    let (_, left) = records_of(&hub, "viewer", viewer.apply_cluster(file(SITE))).await;
    assert_eq!(left[0].subject, "site");

    let nodes = (0..1000).map(|number| format!("node{number}")).collect();
    let request = v1::DecideNodesRequest {
        nodes,
        decision: v1::Decision::Revoke.into(),
        ..Default::default()
    };
    let (_, left) = records_of(&hub, "viewer", viewer.decide_nodes(request)).await;
    assert!(
        matches!(&left[..], [only] if only.detail.ends_with("and 980 more")),
        "{left:?}"
    );
}
