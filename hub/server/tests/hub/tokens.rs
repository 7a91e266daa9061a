//! Which join tokens admit a machine.

use std::net::Ipv4Addr;

use postern_proto::v1;

use crate::harness::{CLUSTER, Caller, TestHub};

#[tokio::test(flavor = "multi_thread")]
async fn a_used_expired_revoked_or_unknown_token_is_refused() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let expired = hub.token(Some("workers")).await;
    hub.clock.advance(3601);
    let used = hub.token(Some("workers")).await;
    Caller::at(&hub, Ipv4Addr::LOCALHOST)
        .await
        .enrol_by_token(&used.token)
        .await
        .unwrap();
    let revoked = hub.token(Some("workers")).await;
    hub.admin()
        .revoke_token(v1::RevokeTokenRequest { id: revoked.id })
        .await
        .unwrap();

    for (token, reason) in [
        (used.token, "is used"),
        (expired.token, "is expired"),
        (revoked.token, "is revoked"),
        (hub.token(None).await.token, "is for a gateway, not a node"),
        (
            "postern_join_made-up".into(),
            "is not one that this hub made",
        ),
    ] {
        // From the first machine's own address, the used token would mean that its install had failed.
        let outcome = Caller::at(&hub, Ipv4Addr::new(127, 0, 0, 2))
            .await
            .enrol_by_token(&token)
            .await;
        hub.assert_refused(outcome, reason).await;
    }
    assert_eq!(hub.list_nodes().await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_does_not_outlive_its_pools_role() {
    let hub = TestHub::with_cluster(CLUSTER).await;
    let token = hub.token(Some("workers")).await.token;
    hub.apply(&CLUSTER.replace("role: worker", "role: controlplane"))
        .await;
    let outcome = Caller::at(&hub, Ipv4Addr::LOCALHOST)
        .await
        .enrol_by_token(&token)
        .await;
    hub.assert_refused(outcome, "is revoked").await;
}
