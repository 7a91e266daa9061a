//! How long users' tokens last, what ends with a user, and what an operator's temporary rule needs.

use postern_proto::v1;
use tonic::Code;

use crate::harness::{CLUSTER, Operator, TestHub};

const DAY: u64 = 86_400;

fn rule(destination: &str, seconds: u64, reason: &str) -> v1::AllowForAWhileRequest {
    v1::AllowForAWhileRequest {
        cluster: "prod".into(),
        destination: destination.into(),
        protocol: None,
        seconds,
        reason: reason.into(),
    }
}

async fn user(hub: &TestHub, name: &str) -> v1::User {
    let users = hub
        .admin()
        .list_users(v1::ListUsersRequest {})
        .await
        .unwrap()
        .into_inner()
        .users;
    users.into_iter().find(|user| user.name == name).unwrap()
}

async fn temporary_rules(client: &mut Operator) -> Vec<v1::TemporaryRule> {
    let request = v1::ApplyClusterRequest {
        text: CLUSTER.into(),
        dry_run: true,
        ..Default::default()
    };
    client
        .apply_cluster(request)
        .await
        .unwrap()
        .into_inner()
        .temporary_rules
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_lasts_90_days_and_a_renewal_keeps_the_user() {
    let hub = TestHub::start().await;
    let token = hub.new_token("dev", "viewer", None).await;
    let made = user(&hub, "dev").await;
    assert_eq!((made.created_by(), made.last_used_at), ("admin", 0));
    assert!((made.expires_at - made.created_at).abs_diff(90 * DAY as i64) <= 1);

    hub.clock.advance(89 * DAY as i64);
    hub.whoami(&token).await.unwrap();
    assert!(user(&hub, "dev").await.last_used_at >= made.created_at + 89 * DAY as i64);
    hub.clock.advance(DAY as i64);
    hub.assert_refused(hub.whoami(&token).await, "the token of user dev expired")
        .await;

    let request = v1::RenewUserRequest {
        name: "dev".into(),
        ttl_seconds: Some(60),
    };
    let renewed = hub.admin().renew_user(request).await.unwrap().into_inner();
    assert_eq!(
        hub.whoami(&renewed.token).await.unwrap().kubernetes_name,
        "postern:dev"
    );
    hub.assert_refused(hub.whoami(&token).await, "does not know this user's token")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_user_takes_their_tokens_and_rules_along_and_a_namesake_is_someone_else() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let mut leaver = hub.new_user("leaver", "admin").await;
    let request = v1::CreateTokenRequest {
        gateway: true,
        uses: 1,
        ttl_seconds: DAY,
        ..Default::default()
    };
    let theirs = leaver.create_token(request).await.unwrap().into_inner().id;
    let others = hub.token(None).await.id;
    leaver
        .allow_for_a_while(rule("theirs.example.com", DAY, ""))
        .await
        .unwrap();
    hub.admin()
        .allow_for_a_while(rule("others.example.com", DAY, ""))
        .await
        .unwrap();
    let deputy = v1::User {
        name: "deputy".into(),
        role: "admin".into(),
        ..Default::default()
    };
    leaver.create_user(deputy).await.unwrap();

    let request = v1::RevokeUserRequest {
        name: "leaver".into(),
    };
    let left = hub
        .admin()
        .revoke_user(request)
        .await
        .unwrap()
        .into_inner()
        .left
        .unwrap();
    assert_eq!(left.join_tokens, std::slice::from_ref(&theirs));
    assert_eq!(
        left.temporary_rules,
        ["{host: theirs.example.com} of cluster prod"]
    );
    assert_eq!(left.users, ["deputy"]);
    let tokens = hub
        .admin()
        .list_tokens(v1::ListTokensRequest {})
        .await
        .unwrap()
        .into_inner()
        .tokens;
    let state = |id: &str| &*tokens.iter().find(|token| token.id == id).unwrap().state;
    assert_eq!([state(&theirs), state(&others)], ["revoked", "valid"]);
    let policy = hub
        .admin()
        .get_policy(v1::ClusterName {
            name: "prod".into(),
        })
        .await
        .unwrap()
        .into_inner()
        .egress;
    assert!(policy.contains("others.example.com") && !policy.contains("theirs.example.com"));

    let mut names = vec!["postern:leaver".to_owned()];
    for _ in 0..2 {
        hub.new_token("leaver", "viewer", None).await;
        let name = user(&hub, "leaver").await.kubernetes_name;
        assert!(!names.contains(&name), "{name}");
        names.push(name);
        hub.admin()
            .revoke_user(v1::RevokeUserRequest {
                name: "leaver".into(),
            })
            .await
            .unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operators_rule_has_a_reason_one_port_and_a_day_and_a_dry_run_shows_it() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let mut operator = hub.new_user("oncall", "operator").await;
    for too_much in [
        rule("db.example.com:5432", DAY, " "),
        rule("db.example.com:5432", DAY + 1, "an incident"),
        rule("db.example.com:1-65535", DAY, "an incident"),
    ] {
        let refusal = operator.allow_for_a_while(too_much).await.unwrap_err();
        assert!(
            refusal.code() == Code::PermissionDenied
                && refusal.message().contains("lacks a --reason"),
            "{refusal}"
        );
    }
    assert_eq!(temporary_rules(&mut operator).await, []);

    operator
        .allow_for_a_while(rule("db.example.com:5432", DAY, "an incident"))
        .await
        .unwrap();
    let shown = temporary_rules(&mut operator).await.remove(0);
    assert_eq!(
        [&*shown.rule, shown.created_by(), shown.reason()],
        [
            "{host: db.example.com, ports: [5432]}",
            "oncall",
            "an incident"
        ]
    );
    operator
        .allow_for_a_while(rule("db.example.com:5432", 0, ""))
        .await
        .unwrap();
    assert_eq!(temporary_rules(&mut operator).await, []);

    let longer = rule("db.example.com:5432", 20 * DAY, "a migration");
    hub.admin().allow_for_a_while(longer).await.unwrap();
    operator
        .allow_for_a_while(rule("db.example.com:5432", 60, "mine"))
        .await
        .unwrap();
    assert_eq!(
        temporary_rules(&mut operator).await[0].created_by(),
        "admin"
    );
}
