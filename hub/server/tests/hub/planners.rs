//! A planner can change nothing and learn no secret, whatever file they send.

use postern_proto::v1;
use tonic::Code;

use crate::harness::{CLUSTER, TestHub};

const PATCH: &str = "{machine: {sysctls: {stored: '${secret:password}', typed: swordfish}}}";

fn with_patch(patch: &str) -> String {
    format!("{CLUSTER}rollout: {{settle: 1s}}\npatches: [{patch}]\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn no_crafted_file_shows_a_planner_a_secret_or_sends_one_to_a_node() {
    let hub = TestHub::start().await;
    let secret = v1::SetSecretRequest {
        cluster: "prod".into(),
        name: "password".into(),
        value: "hunter2".into(),
    };
    hub.admin().set_secret(secret).await.unwrap();
    hub.apply(&with_patch(PATCH)).await;
    let _agents = hub.scale_up("control", 1).await;
    hub.wait_until_healthy().await;
    let exported = hub
        .admin()
        .export_secrets(v1::ClusterName {
            name: "prod".into(),
        })
        .await
        .unwrap();
    let exported = postern_talos::yaml::parse_one(&exported.into_inner().yaml).unwrap();
    let key = exported.text_at("trustdinfo.token").unwrap();

    let mut planner = hub.new_user("ci", "planner").await;
    let dry_run = |text: String| v1::ApplyClusterRequest {
        text,
        dry_run: true,
        ..Default::default()
    };
    let moved = |operation: &str, from: &str| {
        with_patch(&format!(
            "{PATCH}, [{{op: {operation}, from: {from}, path: /machine/sysctls/shown}}]"
        ))
    };
    let guess = |value: &str| {
        with_patch(&format!(
            "{PATCH}, [{{op: test, path: /machine/sysctls/stored, value: {value}}}]"
        ))
    };
    let mut answer_to = async |file: String| {
        format!(
            "{:?}",
            planner
                .apply_cluster(dry_run(file))
                .await
                .map(|it| it.into_inner())
                .map_err(|it| it.message().to_owned())
        )
    };
    for (file, shown) in [
        (
            with_patch(""),
            "- pool control: machine.sysctls.typed: (hidden)",
        ),
        (
            moved("copy", "/machine/sysctls/stored"),
            "machine.sysctls.shown: ${secret:password}",
        ),
        (
            moved("copy", "/machine/token"),
            "machine.sysctls.shown: xxxx",
        ),
        (
            with_patch("{machine: {sysctls: {other: '${secret:unset}'}}}"),
            "has no secret unset",
        ),
        (
            format!("{CLUSTER}egress: {{images: [{{repository: r.example/a, login: password}}]}}"),
            "Ok(",
        ),
    ] {
        let answer = answer_to(file).await;
        assert!(answer.contains(shown), "{answer}");
        assert!(
            ["hunter2", "swordfish", key]
                .iter()
                .all(|secret| !answer.contains(secret)),
            "{answer}"
        );
    }
    let right = answer_to(guess("hunter2")).await;
    assert!(right.starts_with("Err("), "{right}");
    assert_eq!(
        right.replace("hunter2", "hunter3"),
        answer_to(guess("hunter3")).await
    );
    assert_eq!(hub.nodes.state().configs_tried, 0);

    let real = v1::ApplyClusterRequest {
        dry_run: false,
        ..dry_run(with_patch(""))
    };
    assert_eq!(
        planner.apply_cluster(real).await.unwrap_err().code(),
        Code::PermissionDenied
    );
    for kind in ["apply", "upgrade", "destroy"] {
        let run = v1::StartInfraRunRequest {
            cluster: "prod".into(),
            kind: kind.into(),
            ..Default::default()
        };
        assert_eq!(
            planner.start_infra_run(run).await.unwrap_err().code(),
            Code::PermissionDenied
        );
    }

    let to_an_admin = hub
        .admin()
        .apply_cluster(dry_run(with_patch("")))
        .await
        .unwrap()
        .into_inner();
    assert!(
        to_an_admin
            .config_changes
            .contains(&"- pool control: machine.sysctls.typed: swordfish".into())
    );
    assert_eq!(hub.nodes.state().configs_tried, 1);
}
