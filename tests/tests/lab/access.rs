//! Users and their roles, and kubectl and talosctl through the hub.

use std::fs;

use postern_lab::aws::Launch;
use postern_lab::talos::TalosNode;
use postern_lab::{Host, Lab, lab_test, wait_until};

use crate::clusters::*;
use crate::{AWS, HOSTS, assert_has};

/// Makes a user, and returns the flag that runs the CLI as them.
fn user(lab: &Lab, name: &str, role: &str) -> String {
    write(
        &format!("{name}.yaml"),
        lab.cli(&format!("users create {name} --role {role}")).ok(),
    );
    format!("--config {name}.yaml")
}

/// A machine outside the cluster's network, with a user's two files and no Postern.
fn laptop(lab: &Lab, name: &str, number: u8) -> Host {
    let host = Host::new(name, [10, 99, 0, number].into()).plug_in();
    for file in ["kubeconfig", "talosconfig"] {
        fs::write(
            host.path(file),
            lab.cli(&format!("--config {name}.yaml {file} prod")).ok(),
        )
        .unwrap();
    }
    host
}

#[test]
fn stock_clients_act_under_their_users_name_and_role_until_that_user_is_revoked() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&unattended());
        let node = control_planes(lab, 1).remove(0);
        wait_for_health(lab, "prod", &["kubernetes  ok", "1 of 1 nodes Ready"]);
        node.start_controller_manager();
        let [_, _, viewer] = [
            ("owner", "admin"),
            ("on-call", "operator"),
            ("auditor", "viewer"),
        ]
        .map(|(name, role)| user(lab, name, role));
        let (admin, operator) = (laptop(lab, "owner", 2), laptop(lab, "on-call", 3));
        let kubectl = |host: &Host, arguments: &str| {
            host.sh(&format!("kubectl --kubeconfig kubeconfig {arguments}"))
        };
        let talosctl = |host: &Host, arguments: &str| {
            host.sh(&format!("talosctl --talosconfig talosconfig {arguments}"))
        };
        let pod = format!("--namespace kube-system kube-apiserver-{}", node.id);

        let who = |host| {
            kubectl(
                host,
                "auth whoami -o jsonpath='{.status.userInfo.username} {.status.userInfo.groups}'",
            )
        };
        assert_eq!(
            who(&admin).ok(),
            r#"postern:owner ["postern:admins","system:authenticated"]"#
        );
        assert_eq!(
            who(&operator).ok(),
            r#"postern:on-call ["postern:readers","system:authenticated"]"#
        );
        kubectl(&admin, "create secret generic password --from-literal a=b").ok();
        let echo =
            format!("seq 50000 | kubectl --kubeconfig kubeconfig exec -i {pod} -- cat | tail -n 1");
        assert_eq!(admin.sh(&echo).ok(), "50000\n");
        assert_has(
            &talosctl(&admin, "kubeconfig -").stderr,
            "a key which outlives its user",
        );
        assert_has(
            &talosctl(&admin, "reboot --wait=false").stderr,
            "PermissionDenied",
        );

        wait_for_output("kube-apiserver", || {
            kubectl(&operator, "get nodes,pods --all-namespaces")
        });
        talosctl(&operator, &format!("-n {} services", node.id)).ok();
        for forbidden in [
            "get secrets",
            "create namespace mine",
            &format!("exec {pod} -- cat"),
            "get secrets --as postern:owner",
        ] {
            assert_has(
                &kubectl(&operator, forbidden).stderr.to_lowercase(),
                "forbidden",
            );
        }
        assert_has(
            &talosctl(&operator, &format!("-n {} reboot --wait=false", node.id)).stderr,
            "PermissionDenied",
        );
        assert_has(
            &talosctl(&operator, "get manifests -o yaml").stderr,
            "takes the role admin",
        );
        assert_has(
            &lab.cli(&format!("{viewer} kubeconfig prod")).stderr,
            "that takes the role operator",
        );

        // With no fixed address, a name leads to the node's own agent.
        let pool = "--cluster prod --pool workers";
        let user_data = lab
            .cli(&format!("user-data {pool} --token {}", lab.token(pool)))
            .ok();
        let leased = TalosNode::boot("", lab.machine(), &user_data);
        wait_for_health(lab, "prod", &["2 of 2 configured and healthy"]);
        let name = leased.status().config.clone().unwrap().hostname.unwrap();
        assert_has(
            &talosctl(&admin, &format!("-n {name},{} version", node.id)).stderr,
            "so name it alone",
        );
        talosctl(&admin, &format!("-n {name} reboot --wait=false")).ok();
        wait_until("it has rebooted", || leased.status().boots == 2);

        let stream = |log: &str, script: String| {
            let process = admin.start(log, admin.command("sh").args(["-c", &script]));
            process.wait_for_log("line 2");
            process
        };
        let mut logs = stream(
            "logs",
            format!("kubectl --kubeconfig kubeconfig logs -f {pod}"),
        );
        let typing = "(while echo line 2; do sleep 0.2; done)";
        let mut shell = stream(
            "exec",
            format!("{typing} | kubectl --kubeconfig kubeconfig exec -i {pod} -- cat"),
        );
        lab.cli("users revoke owner --yes").ok();
        wait_until("both streams have ended", || {
            !logs.is_running() && !shell.is_running()
        });

        // A new user of the same name does not bring the old files back.
        user(lab, "owner", "admin");
        assert_has(
            &kubectl(&admin, "get nodes").stderr,
            "You must be logged in",
        );
        assert_has(
            &talosctl(&admin, "version").stderr,
            "the hub knows no user by this token",
        );
        kubectl(&operator, "get nodes").ok();
        assert_eq!(node.status().boots, 1);

        // Nor does a namesake get what Kubernetes has bound to the name.
        let bind = "connect prod -- kubectl create clusterrolebinding extra --clusterrole cluster-admin --user postern:on-call";
        lab.cli(bind).ok();
        wait_for_output("password", || kubectl(&operator, "get secrets"));
        lab.cli("users revoke on-call --yes").ok();
        let namesake = user(lab, "on-call", "operator");
        let attempt = lab.cli(&format!("{namesake} connect prod -- kubectl get secrets"));
        assert_has(&attempt.stderr, "User \"postern:on-call#");
    });
}

#[test]
fn no_token_crosses_the_network_in_the_clear_and_each_opens_one_api() {
    lab_test(&["kubectl", "talosctl", "tcpdump"], |lab| {
        lab.start(AWS);
        user(lab, "owner", "admin");
        let host = laptop(lab, "owner", 2);
        let mut capture = host.command("tcpdump");
        capture.args([
            "-i",
            "eth0",
            "-Z",
            "root",
            "-A",
            "-l",
            "-n",
            "--immediate-mode",
        ]);
        let capture = host.start("capture", &mut capture);
        capture.wait_for_log("listening on");

        let answer = "the cluster has no configured control plane";
        assert_has(
            &host
                .sh("kubectl --kubeconfig kubeconfig get --raw /version")
                .stderr,
            answer,
        );
        assert_has(
            &host.sh("talosctl --talosconfig talosconfig version").stderr,
            answer,
        );
        capture.wait_for_log(postern_proto::KUBERNETES_NAME);
        let text_at = |file: &str, find: fn(&postern_talos::yaml::Node) -> Option<&str>| {
            find(
                &postern_talos::yaml::parse_one(&fs::read_to_string(host.path(file)).unwrap())
                    .unwrap(),
            )
            .unwrap()
            .to_owned()
        };
        let for_kubernetes = text_at("kubeconfig", |file| {
            file.get("users")?.items()[0].text_at("user.token")
        });
        let for_talos = text_at("talosconfig", |file| {
            file.text_at("contexts.prod.auth.basic.password")
        });
        assert!(
            [&*for_kubernetes, &for_talos, "uthorization"]
                .iter()
                .all(|text| !capture.log().contains(text))
        );

        let swapped = host.sh(&format!(
            "kubectl --kubeconfig kubeconfig --token {for_talos} get --raw /version"
        ));
        assert_has(&swapped.stderr, "You must be logged in");
        let config = lab.cli("users create other --role viewer -o json").ok();
        let mut config: serde_json::Value = serde_json::from_str(&config).unwrap();
        write(
            "other.yaml",
            serde_json::json!({"hub": config["hub"].take(), "pin": lab.pin(), "token": for_talos})
                .to_string(),
        );
        assert!(!lab.cli("--config other.yaml nodes list").succeeded());
    });
}

#[test]
fn each_role_may_do_its_own_and_no_more() {
    lab_test(&[], |lab| {
        lab.start(&AWS.replace("    approval: auto\n", ""));
        lab.apply(HOSTS).ok();
        let (viewer, operator) = (
            user(lab, "auditor", "viewer"),
            user(lab, "on-call", "operator"),
        );
        let control = control_planes(lab, 1).remove(0);
        let worker = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        let pool = "--cluster prod --pool workers";
        let user_data = lab
            .cli(&format!("user-data {pool} --token {}", lab.token(pool)))
            .ok();
        let _by_token = TalosNode::boot("", lab.machine(), &user_data);
        wait_until("all three wait", || {
            lab.list("nodes list --pending").len() == 3
        });

        let reads = [
            "nodes list",
            "clusters list",
            "flows",
            "gateways list",
            "tokens list",
            "users list",
        ];
        let operates = [
            format!("nodes approve {}", worker.id),
            "egress allow --cluster prod other.example.net --for 1h --reason debugging".into(),
            "kubeconfig prod".into(),
        ];
        let administers = [
            format!("nodes approve {}", control.id),
            "nodes approve workers-".into(),
            format!("nodes revoke {} --yes", control.id),
            "egress allow --cluster prod *.example.net --for 1h".into(),
            "clusters export-secrets prod".into(),
            "apply -f cluster.yaml".into(),
            format!("tokens create {pool}"),
            "users create deputy --role admin".into(),
            "users revoke auditor --yes".into(),
        ];
        let assert_refused = |user: &str, command: &str| {
            let output = lab.cli(&format!("{user} {command}"));
            assert!(
                output.code == Some(1) && output.stderr.contains("that takes the role"),
                "{command}: {output:?}"
            );
        };
        reads
            .iter()
            .for_each(|command| drop(lab.cli(&format!("{viewer} {command}")).ok()));
        for command in &operates {
            assert_refused(&viewer, command);
            lab.cli(&format!("{operator} {command}")).ok();
        }
        for command in &administers {
            [&viewer, &operator]
                .into_iter()
                .for_each(|user| assert_refused(user, command));
            lab.cli(command).ok();
        }
        assert_has(
            &lab.cli(&format!("{viewer} nodes list")).stderr,
            "does not know this user's token",
        );
        assert_has(
            &lab.cli(&format!("nodes show {}", worker.id)).ok(),
            "on-call",
        );
    });
}
