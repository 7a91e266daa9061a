//! `${secret:NAME}`: a value reaches the nodes, and shows nowhere else.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_lab::console::Console;
use postern_lab::{DIR, Lab, Output, lab_test, wait_until};

use crate::clusters::*;
use crate::{AWS, assert_has};

/// Each value has this in it.
const PLANTED: &str = "Zq7xVk";
const MANIFEST: &str = r#"
apiVersion: v1
kind: Secret
metadata: {name: planted, namespace: default}
stringData: {password: "${secret:password}"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: planted, namespace: default, labels: {tier: "${secret:label}"}}
"#;
const PATCH: &str = r#"
manifests: [planted.yaml]
patches: [{machine: {registries: {config: {r.example.com: {auth: {username: ci, password: "${secret:password}"}}}}}}]
"#;

fn set(lab: &Lab, name: &str, value: &str) {
    write("value", value);
    let value = std::fs::File::open(format!("{DIR}/value")).unwrap();
    let mut command = lab.cli_command(&format!("secrets set prod {name}"));
    assert!(command.stdin(value).output().unwrap().status.success());
    std::fs::remove_file(format!("{DIR}/value")).unwrap();
}

/// Asks as an admin, who is shown the most.
fn assert_shows_nowhere(lab: &Lab, console: &Console, node: &str) {
    let commands = [
        "apply -f cluster.yaml --dry-run",
        "audit --limit 0",
        "clusters get prod",
        "clusters show prod",
        "health prod",
        "nodes list",
        &format!("nodes logs {node}"),
        &format!("nodes show {node}"),
        "secrets list prod",
    ];
    for command in commands {
        let output = format!("{:?}", lab.cli(&format!("{command} -o json")));
        assert!(!output.contains(PLANTED), "{command}: {output}");
    }
    for path in [
        "/",
        "/audit",
        "/health?cluster=prod",
        "/nodes",
        &format!("/nodes/show?id={node}"),
    ] {
        let page = console.get(path);
        assert!(
            page.status == 200 && !page.body.contains(PLANTED),
            "{path}: {}",
            page.body
        );
    }
    let files = Output::of(Command::new("grep").args([
        "-rl",
        PLANTED,
        &format!("{DIR}/hub"),
        &format!("{DIR}/gateway"),
    ]));
    assert_eq!((files.code, &*files.stdout), (Some(1), ""));
}

#[test]
fn a_secret_reaches_the_node_as_a_value_rolls_out_and_is_in_no_output_log_record_or_page() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(AWS);
        let console = Console::start(lab, "console", "");
        console.sign_in();
        let file = format!("{AWS}{PATCH}");
        write("planted.yaml", MANIFEST);
        set(lab, "label", "web");
        assert_has(
            &lab.apply(&file).stderr,
            "cluster prod has no secret password",
        );
        set(lab, "password", "refused-Zq7xVk");
        lab.apply(&file).ok();
        assert_has(
            &lab.cli("secrets delete prod password --yes").stderr,
            "apply it without that first",
        );

        // Talos refuses the first config, and quotes the secret to the agent.
        let node = control_planes(lab, 1).remove(0);
        lab.wait_for_node(&node.id, "pending");
        node.status().refuses = Some("refused-Zq7xVk");
        lab.cli(&format!("nodes approve {}", node.id)).ok();
        wait_for_output("its words may quote a secret", || {
            lab.cli(&format!("nodes show {}", node.id))
        });
        assert_shows_nowhere(lab, &console, &node.id);

        let assert_arrives = |value: &str| {
            set(lab, "password", value);
            let in_kubernetes =
                || kubectl(lab, "get secret planted -o jsonpath={.data.password}").stdout;
            wait_for_health(lab, "prod", &["kubernetes  ok", "rollout     ok"]);
            wait_until("Kubernetes has it", || {
                in_kubernetes() == BASE64_STANDARD.encode(value)
            });
            let config = node.status().config.clone().unwrap();
            let registry = config
                .at("machine.registries.config")
                .unwrap()
                .get("r.example.com")
                .unwrap();
            assert_eq!(registry.text_at("auth.password"), Some(value));
        };
        assert_arrives("Zq7xVk: \"first\"\n---\nkind: Other #é");
        assert_arrives("Zq7xVk-second");

        write(
            "operator.yaml",
            lab.cli("users create oncall --role operator").ok(),
        );
        let as_operator = |command: &str| {
            lab.cli(&format!(
                "--config operator.yaml connect prod -- talosctl {command}"
            ))
        };
        as_operator("version").ok();
        assert_has(
            &as_operator("services").stderr,
            "may quote one of the cluster's secrets",
        );

        // Kubernetes quotes one to the hub, and then Talos does.
        set(lab, "label", "Zq7xVk Zq7xVk");
        wait_for_health(lab, "prod", &["Kubernetes refused the object", "(hidden)"]);
        assert_shows_nowhere(lab, &console, &node.id);
        set(lab, "label", "web");
        lab.apply(&file).ok();
        wait_for_health(lab, "prod", &["rollout     ok"]);
        set(lab, "password", "refused-Zq7xVk");
        wait_for_health(lab, "prod", &["Talos refused the config", "(hidden)"]);
        assert_shows_nowhere(lab, &console, &node.id);
        assert_eq!(node.status().boots, 1);
    });
}
