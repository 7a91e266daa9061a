//! What `apply` says before a change, what it keeps of it, and what it does first.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use postern_lab::{DIR, lab_test, sandbox};
use serde_json::json;

use crate::clusters::*;
use crate::groups::{run_pod, start_real};
use crate::{HOSTS, assert_has, hosts_with, worker};

#[test]
fn an_upgrade_asks_and_backs_up_first_and_a_reboot_waits_for_its_drain() {
    lab_test(&KUBERNETES, |lab| {
        let file = unattended().replace("v1.34.3", "v1.33.5")
            + "rollout: {settle: 1s}\nbackups: {every: never}\n";
        start_real(lab, &file);
        let (control, workers) = (control_planes(lab, 1).remove(0), [worker(lab), worker(lab)]);
        lab.cli("health prod --wait 5m").ok();

        let moved = lab.apply(&file.replace("nodes: [10.20.0.0/16]", "nodes: [10.20.0.0/24]"));
        assert_has(&moved.stderr, "and 2 more, and that would cut them off");

        let file = file.replace("v1.33.5", "v1.34.3");
        let asked = lab.apply(&file);
        assert_has(&asked.stderr, "3 nodes would change");
        assert_has(
            &asked.stderr,
            "this would move 3 nodes to Kubernetes v1.34.3; pass --yes",
        );
        assert_eq!(lab.json("clusters show prod")["kubernetes"], "v1.33.5");
        lab.cli("apply -f cluster.yaml --yes --wait 5m").ok();
        let actions: Vec<_> = lab
            .list("audit")
            .iter()
            .map(|record| record["action"].clone())
            .collect();
        let first = |action: &str| actions.iter().position(|it| it == action).unwrap();
        assert!(first("backup taken") < first("change begun"), "{actions:?}");

        control.start_controller_manager();
        run_pod(lab, "only", &workers[0]);
        kubectl(
            lab,
            "create poddisruptionbudget web --selector app=web --min-available 1",
        )
        .ok();
        wait_for_output("1", || {
            kubectl(
                lab,
                "get poddisruptionbudget web -o jsonpath={.status.currentHealthy}",
            )
        });
        write(
            "cluster.yaml",
            file.replace(
                "labels: {tier: general}",
                "patches: [{machine: {env: {A: b}}}]",
            ),
        );
        let dry_run = lab.cli("apply -f cluster.yaml --dry-run").ok();
        assert_has(&dry_run, "2 nodes would reboot: i-");
        let boots = workers[0].status().boots;
        lab.cli("apply -f cluster.yaml").ok();
        wait_for_health(
            lab,
            "prod",
            &["it is drained for its reboot", "disruption budget"],
        );
        assert_eq!(workers[0].status().boots, boots);

        kubectl(lab, "delete poddisruptionbudget web").ok();
        lab.cli("health prod --wait 5m").ok();
        assert_eq!(workers[0].status().boots, boots + 1);
        assert_eq!(kubectl(lab, "get pods -o name").ok(), "");
        assert!(
            !kubectl(lab, "get nodes")
                .ok()
                .contains("SchedulingDisabled")
        );

        write(
            "reader.yaml",
            lab.cli("users create reader --role operator").ok(),
        );
        assert_has(
            &lab.cli("--config reader.yaml connect prod -- kubectl delete namespace default")
                .stderr,
            "Forbidden",
        );
        let record = lab.list("audit --actor reader").pop().unwrap();
        assert_eq!(record["outcome"], "refused");
        assert_eq!(
            record["detail"],
            "DELETE /api/v1/namespaces/default: 403 Forbidden"
        );
    });
}

#[test]
fn every_revision_comes_back_with_its_files_and_can_be_applied() {
    lab_test(&["talosctl"], |lab| {
        lab.start_hub();
        let file = example("proxmox");
        lab.apply(&file).ok();
        let manifest = fs::read_to_string(format!("{DIR}/manifests/storage.yaml")).unwrap();
        write(
            "manifests/storage.yaml",
            "{apiVersion: v1, kind: Namespace, metadata: {name: other}}",
        );
        write("patches/no-cni.yaml", "machine: {env: {A: b}}");

        let dry_run = lab.cli("apply -f cluster.yaml --dry-run --exit-code");
        assert_eq!(dry_run.code, Some(1));
        assert_has(
            dry_run
                .stdout
                .split_once("would stay in Kubernetes")
                .unwrap()
                .1,
            "local",
        );
        lab.apply(&file).ok();
        lab.apply(&file).ok();
        lab.cli("apply -f cluster.yaml --dry-run --exit-code").ok();
        let history = lab.list("clusters history home");
        assert_eq!(
            Vec::from_iter(history.iter().map(|it| json!([it["number"], it["user"]]))),
            [json!([1, "admin"]), json!([2, "admin"])]
        );

        assert_eq!(
            lab.cli("clusters get home --revision 1 --output old").ok(),
            "old/cluster.yaml\n"
        );
        assert_eq!(
            fs::read_to_string(format!("{DIR}/old/manifests/storage.yaml")).unwrap(),
            manifest
        );
        assert_has(
            &lab.cli("apply -f old/cluster.yaml").ok(),
            "cluster home is changed",
        );
        assert_has(
            &lab.cli("clusters get home --output old").stderr,
            "is not empty",
        );
        assert_has(
            &lab.cli("clusters get home --revision 9").stderr,
            "there is no revision 9",
        );

        lab.apply(HOSTS).ok();
        write("cluster.yaml", hosts_with(&["host: quay.io"]));
        let difference = json!({"action": "add", "subject": "egress.allow", "field": null, "value": "{host: quay.io}"});
        assert_eq!(
            lab.json("apply -f cluster.yaml --dry-run")["differences"],
            json!([difference])
        );
    });
}

#[test]
fn a_file_that_a_secret_is_printed_into_is_for_its_owner_alone() {
    lab_test(&[], |lab| {
        lab.start_hub();
        lab.apply(crate::AWS).ok();
        let user_data = format!(
            "user-data --cluster prod --pool workers --token {}",
            lab.token("--cluster prod --pool workers")
        );
        let secrets = [
            "users create a --role viewer",
            "tokens create --gateway",
            "kubeconfig prod",
            "talosconfig prod",
            "clusters export-secrets prod",
            "clusters get prod",
            &user_data,
        ];
        for (command, mode) in secrets
            .map(|command| (command, 0o600))
            .into_iter()
            .chain([("users list", 0o644)])
        {
            lab.hub_host
                .sh(&format!(
                    "umask 022; rm -f out; '{}' {command} > out",
                    sandbox::postern().display()
                ))
                .ok();
            assert_eq!(
                fs::metadata(lab.hub_host.path("out"))
                    .unwrap()
                    .permissions()
                    .mode()
                    & 0o777,
                mode,
                "{command}"
            );
        }
    });
}
