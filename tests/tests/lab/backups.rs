//! Losing every control plane, and losing the hub.

use std::fs;

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Output, lab_test, wait_until};

use crate::clusters::*;
use crate::groups::with_replacements;
use crate::{AWS, HOSTS, assert_downloads, assert_has, assert_slow_download_completes, worker};

#[test]
fn a_cluster_that_lost_every_control_plane_comes_back_from_its_backup() {
    lab_test(&[&KUBERNETES[..], &["etcdctl"]].concat(), |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&with_replacements());
        let (control, workers) = (lab.group("prod-control", 3, 3, true), lab.group("prod-workers", 1, 1, true));
        approve_first(lab, &control, 3);
        assert_settles(lab, &[&control, &workers], 4);

        lab.apply(&(with_replacements() + "backups: {every: 1s, keep: 2}\n")).ok();
        let ids = || lab.list("backups list prod").iter().map(|backup| backup["id"].clone()).collect::<Vec<_>>();
        wait_until("two are taken by the schedule", || ids().len() == 2);
        let oldest = ids().remove(1);
        wait_until("the oldest has made room", || !ids().contains(&oldest));
        lab.apply(&(with_replacements() + "backups: {every: never}\n")).ok();

        kubectl(lab, "create configmap before --from-literal word=heirloom").ok();
        let backup = lab.json("backups create prod");
        let (id, path) = (backup["id"].as_str().unwrap(), backup["location"].as_str().unwrap());
        kubectl(lab, "create configmap after").ok();
        let restore = || lab.cli(&format!("backups restore prod {id} --yes"));
        assert_has(&restore().stderr, "may still have its etcd");
        let snapshot = format!(
            "'{}' backups snapshot prod {id} --from data/backups --secrets-key-file data/secrets.key",
            postern_lab::sandbox::postern().display()
        );
        lab.hub_host.sh(&format!("{snapshot} > snapshot; grep -q heirloom snapshot; etcdctl snapshot status snapshot; ! zgrep -q heirloom {path}")).ok();

        control.nodes().iter().for_each(|node| control.kill(&node.id));
        wait_for_health(
            lab,
            "prod",
            &["3 to leave", "it gets its config once etcd can take it", "run `postern backups restore`"],
        );
        assert!(control.nodes().iter().all(|node| node.status().config.is_none()));
        let whole = fs::read(path).unwrap();
        fs::write(path, &whole[..whole.len() - 1]).unwrap();
        assert_has(&restore().stderr, "it is damaged");
        fs::write(path, whole).unwrap();
        restore().ok();

        assert_settles(lab, &[&control, &workers], 4);
        assert_eq!(kubectl(lab, "get configmap before -o jsonpath={.data.word}").ok(), "heirloom");
        assert_has(&kubectl(lab, "get configmap after").stderr, "NotFound");
        assert_eq!(control.nodes().iter().map(|node| node.status().bootstraps).sum::<usize>(), 1);
    });
}

#[test]
fn a_hub_that_lost_its_folder_gets_every_node_back_also_those_that_joined_after_its_backup() {
    lab_test(&[], |lab| {
        let key = format!("{DIR}/key");
        write("key", "12".repeat(32));
        let flags = ["--secrets-key-file", &key, "--backup-to", "/run/lab/safe"];
        lab.start_hub_with(|command| _ = command.args(flags));
        [AWS, HOSTS].into_iter().for_each(|file| drop(lab.apply(file).ok()));
        lab.start_gateway(&[]);
        let (early, forgotten) = (worker(lab), worker(lab));
        lab.cli(&format!("nodes forget {} --yes", forgotten.id)).ok();
        let unused = lab.token("--cluster site --pool hosts");
        lab.cli("backups create --hub").ok();
        let (late, (host, _agent)) = (worker(lab), lab.join_host("site", "hosts"));
        let nodes = |lab: &postern_lab::Lab| {
            let fields = ["id", "name", "pool", "state", "connected", "tunnel_address", "instance"];
            lab.list("nodes list").iter().map(|node| fields.map(|field| node[field].clone())).collect::<Vec<_>>()
        };
        let (before, admin) = (nodes(lab), fs::read(lab.hub_host.path("data/admin.yaml")).unwrap());
        let downloads = [&late.host, &host].map(|host| (host, host.start_slow_download(50, "")));

        lab.kill_hub();
        fs::remove_dir_all(lab.hub_host.path("data")).unwrap();
        assert_eq!(lab.list("backups list --hub --from safe").len(), 1);
        let restore = |key: &str| {
            lab.cli(&format!("backups restore --hub latest --from safe --secrets-key-file {key} --data-dir hub/data"))
        };
        write("wrong", "34".repeat(32));
        assert_has(&restore("wrong").stderr, "was made with another secrets key");
        restore("key").ok();
        assert_has(&restore("key").stderr, "has a store already");
        fs::write(lab.hub_host.path("data/admin.yaml"), admin).unwrap();
        lab.start_hub_with(|command| _ = command.args(flags));

        wait_until("every node is back as it was", || nodes(lab) == before);
        wait_until("so is the gateway", || lab.list("gateways list")[0]["connected"] == true);
        for (host, download) in downloads {
            assert_slow_download_completes(host, download, 50);
        }
        late.reboot();
        late.wait_until_healthy();
        assert_downloads(&early.host, 1000);
        lab.wait_for_refusal("the credential is no node's");
        assert_has(&lab.cli(&format!("user-data --cluster site --pool hosts --token {unused}")).stderr, "revoked");
        assert_has(&lab.cli("health prod").stdout, "stopped at the restore");

        write("safe/hub/20990101T000000Z-0123abcd.backup", "");
        assert_has(
            &lab.cli("backups restore --hub latest --from safe --secrets-key-file key --data-dir new").stderr,
            "holds backups of 2 owners",
        );
    });
}

#[test]
fn backups_go_to_s3_and_come_back_from_there() {
    lab_test(&["moto_server", "aws"], |lab| {
        let moto = Moto::start();
        moto.aws("s3 mb s3://safe");
        moto.aws("s3api put-bucket-versioning --bucket safe --versioning-configuration Status=Enabled");
        lab.start_hub_with(|command| {
            _ = moto.direct(command).args([
                "--backup-to",
                "s3://safe/site/",
                "--backup-every",
                "1s",
                "--backup-keep",
                "1",
            ])
        });
        lab.apply(HOSTS).ok();
        let first = lab.json("backups create --hub");
        assert_has(first["location"].as_str().unwrap(), "s3://safe/site/hub/");
        wait_until("a later one has taken its place", || !lab.list("backups list --hub").contains(&first));
        lab.kill_hub();
        assert!(
            !moto.aws("s3api list-object-versions --bucket safe").to_string().contains(first["id"].as_str().unwrap())
        );

        fs::rename(lab.hub_host.path("data"), lab.hub_host.path("lost")).unwrap();
        let restore = "backups restore --hub latest --from s3://safe/site --secrets-key-file hub/lost/secrets.key --data-dir hub/data";
        Output::of(moto.direct(&mut lab.cli_command(restore))).ok();
        lab.start_hub_with(|command| _ = command.args(["--secrets-key-file", "lost/secrets.key", "--new-admin"]));
        assert_has(&lab.cli("clusters list").ok(), "site");
    });
}
