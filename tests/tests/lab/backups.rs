//! Losing every control plane, and losing the hub.

use postern_lab::denial::{Denial, Evidence, assert_denied};
use std::fs;

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Output, lab_test, wait_until};

use crate::clusters::*;
use crate::groups::with_replacements;
use crate::{
    AWS, HOSTS, assert_downloads, assert_has, assert_slow_download_completes, hosts_with, one_host,
    worker,
};

#[test]
fn a_cluster_that_lost_every_control_plane_comes_back_from_its_backup() {
    lab_test(&[&KUBERNETES[..], &["etcdctl"]].concat(), |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&with_replacements());
        let (control, workers) = (
            lab.group("prod-control", 3, 3, true),
            lab.group("prod-workers", 1, 1, true),
        );
        approve_first(lab, &control, 3);
        assert_settles(lab, &[&control, &workers], 4);

        lab.apply(&(with_replacements() + "backups: {every: 1s, keep: 2}\n"))
            .ok();
        let ids = || {
            lab.list("backups list prod")
                .iter()
                .map(|backup| backup["id"].clone())
                .collect::<Vec<_>>()
        };
        wait_until("two are taken by the schedule", || ids().len() == 2);
        let oldest = ids().remove(1);
        wait_until("the oldest has made room", || !ids().contains(&oldest));
        lab.apply(&(with_replacements() + "backups: {every: never}\n"))
            .ok();

        kubectl(lab, "create configmap before --from-literal word=heirloom").ok();
        let backup = lab.json("backups create prod");
        let (id, path) = (
            backup["id"].as_str().unwrap(),
            backup["location"].as_str().unwrap(),
        );
        kubectl(lab, "create configmap after").ok();
        let restore = || lab.cli(&format!("backups restore prod {id} --yes"));
        assert_has(&restore().stderr, "may still have its etcd");
        let snapshot = format!(
            "'{}' backups snapshot prod {id} --from data/backups --secrets-key-file data/secrets.key",
            postern_lab::sandbox::postern().display()
        );
        lab.hub_host.sh(&format!("{snapshot} > snapshot; grep -q heirloom snapshot; etcdctl snapshot status snapshot; ! zgrep -q heirloom {path}")).ok();

        control
            .nodes()
            .iter()
            .for_each(|node| control.kill(&node.id));
        wait_for_health(
            lab,
            "prod",
            &[
                "3 to leave",
                "it gets its config once etcd can take it",
                "run `postern backups restore`",
            ],
        );
        assert!(
            control
                .nodes()
                .iter()
                .all(|node| node.status().config.is_none())
        );
        let whole = fs::read(path).unwrap();
        fs::write(path, &whole[..whole.len() - 1]).unwrap();
        assert_has(&restore().stderr, "it is damaged");
        fs::write(path, whole).unwrap();
        restore().ok();

        assert_settles(lab, &[&control, &workers], 4);
        assert_eq!(
            kubectl(lab, "get configmap before -o jsonpath={.data.word}").ok(),
            "heirloom"
        );
        assert_has(&kubectl(lab, "get configmap after").stderr, "NotFound");
        assert_eq!(
            control
                .nodes()
                .iter()
                .map(|node| node.status().bootstraps)
                .sum::<usize>(),
            1
        );
    });
}

#[test]
fn a_hub_that_lost_its_folder_gets_every_node_back_also_those_that_joined_after_its_backup() {
    lab_test(&[], |lab| {
        let key = format!("{DIR}/key");
        write("key", "12".repeat(32));
        let flags = ["--secrets-key-file", &key, "--backup-to", "/run/lab/safe"];
        lab.start_hub_with(|command| _ = command.args(flags));
        [AWS, HOSTS]
            .into_iter()
            .for_each(|file| drop(lab.apply(file).ok()));
        lab.start_gateway(&[]);
        let (early, forgotten) = (worker(lab), worker(lab));
        lab.cli(&format!("nodes forget {} --yes", forgotten.id))
            .ok();
        let unused = lab.token("--cluster site --pool hosts");
        lab.cli("backups create --hub").ok();
        let (late, (host, _agent)) = (worker(lab), lab.join_host("site", "hosts"));
        let nodes = |lab: &postern_lab::Lab| {
            let fields = [
                "id",
                "name",
                "pool",
                "state",
                "connected",
                "tunnel_address",
                "instance",
            ];
            lab.list("nodes list")
                .iter()
                .map(|node| fields.map(|field| node[field].clone()))
                .collect::<Vec<_>>()
        };
        let (before, admin) = (
            nodes(lab),
            fs::read(lab.hub_host.path("data/admin.yaml")).unwrap(),
        );
        let downloads = [&late.host, &host].map(|host| (host, host.start_slow_download(50, "")));

        lab.kill_hub();
        fs::remove_dir_all(lab.hub_host.path("data")).unwrap();
        assert_eq!(lab.list("backups list --hub --from safe").len(), 1);
        let restore = |key: &str| {
            lab.cli(&format!("backups restore --hub latest --from safe --secrets-key-file {key} --data-dir hub/data"))
        };
        write("wrong", "34".repeat(32));
        assert_has(
            &restore("wrong").stderr,
            "was made with another secrets key",
        );
        restore("key").ok();
        assert_has(&restore("key").stderr, "has a store already");
        fs::write(lab.hub_host.path("data/admin.yaml"), admin).unwrap();
        lab.start_hub_with(|command| _ = command.args(flags));

        wait_until("every node is back as it was", || nodes(lab) == before);
        wait_until("so is the gateway", || {
            lab.list("gateways list")[0]["connected"] == true
        });
        for (host, download) in downloads {
            assert_slow_download_completes(host, download, 50);
        }
        late.reboot();
        late.wait_until_healthy();
        assert_downloads(&early.host, 1000);
        lab.wait_for_refusal("the credential is no node's");
        assert_has(
            &lab.cli(&format!(
                "user-data --cluster site --pool hosts --token {unused}"
            ))
            .stderr,
            "revoked",
        );
        assert_has(&lab.cli("health prod").stdout, "stopped at the restore");

        write("safe/hub/20990101T000000Z-0123abcd.backup", "");
        let again =
            "backups restore --hub latest --from safe --secrets-key-file key --data-dir new";
        assert_has(&lab.cli(again).stderr, "holds backups of 2 owners");
        lab.hub_host.sh("cd ../safe/hub && rm 2099* && for one in *; do cp $one 20990101T000000Z-${one#*-}; done").ok();
        assert_has(
            &lab.cli(again).stderr,
            "is dated ahead of this machine's clock",
        );
    });
}

#[test]
fn after_a_restore_the_gateway_keeps_the_newer_policy_and_revocations_until_an_admin_decides() {
    lab_test(&[], |lab| {
        let (kept, _agent) = one_host(lab, &["host: other.example.net"]);
        let (revoked, _other_agent) = lab.join_host("site", "hosts");
        let is_it = |node: &serde_json::Value| node["address"] == revoked.address.to_string();
        let name = lab.list("nodes list").into_iter().find(is_it).unwrap()["name"]
            .as_str()
            .unwrap()
            .to_owned();
        lab.cli("backups create --hub").ok();
        lab.apply(HOSTS).ok();
        lab.cli(&format!("nodes revoke {name} --yes")).ok();
        wait_until("the gateway has let it go", || {
            lab.list("gateways list")[0]["nodes"] == 1
        });

        lab.kill_hub();
        lab.hub_host.sh("rm data/hub.db*").ok();
        let from = "--from hub/data/backups --secrets-key-file hub/data/secrets.key";
        lab.cli(&format!(
            "backups restore --hub latest {from} --data-dir hub/data"
        ))
        .ok();
        lab.start_hub();

        wait_for_health(
            lab,
            "site",
            &[
                "the hub was restored",
                &format!("{name}: a gateway keeps it out"),
            ],
        );
        lab.gateway.take().unwrap().terminate();
        lab.start_gateway(&[]);
        wait_for_health(lab, "site", &[&format!("{name}: a gateway keeps it out")]);
        wait_until("its tunnel is back", || {
            kept.curl("https://files.example.com/").succeeded()
        });
        assert_denied(
            &kept,
            "https://other.example.net/",
            Denial::Lookup,
            Evidence::FlowRecord(lab, "no-rule"),
        );
        assert_downloads(&kept, 1000);
        wait_until("it has one tunnel", || {
            lab.list("gateways list")[0]["nodes"] == 1
        });
        assert_has(
            &lab.apply(HOSTS).stderr,
            &format!("also {name}, which gateways keep out; pass --yes"),
        );

        lab.cli(&format!("nodes revoke {name} --yes")).ok();
        write("cluster.yaml", hosts_with(&["host: other.example.net"]));
        lab.cli("apply -f cluster.yaml --yes").ok();
        wait_until("the admin's file is in force", || {
            kept.curl("https://other.example.net/").succeeded()
        });
        lab.cli("health site --wait 1m").ok();
    });
}

#[test]
fn a_damaged_cluster_raises_an_alert_and_the_hub_is_still_backed_up() {
    lab_test(&["python3"], |lab| {
        lab.start_hub();
        [AWS, HOSTS]
            .into_iter()
            .for_each(|file| drop(lab.apply(file).ok()));
        lab.kill_hub();
        let damage = "import sqlite3\nwith sqlite3.connect('data/hub.db') as db: db.execute(\"UPDATE clusters SET spec = '{' WHERE name = 'prod'\")";
        Output::of(lab.hub_host.command("python3").args(["-c", damage])).ok();

        lab.start_hub_with(|command| {
            _ = command.args(["--backup-every", "1s", "--backup-keep", "1"])
        });

        // None is deleted, since only one from before the damage can cure it.
        wait_until("two are taken", || {
            lab.list("backups list --hub").len() >= 2
        });
        lab.hub
            .as_ref()
            .unwrap()
            .wait_for_log("the backup of cluster prod failed");
        lab.hub
            .as_ref()
            .unwrap()
            .wait_for_log("old backups of the hub are not deleted");
        lab.cli("backups create --hub").ok();
        let metrics = lab.hub_host.curl("http://127.0.0.1:9464/metrics").ok();
        assert_has(&metrics, r#"postern_hub_backup_age_seconds{cluster=""}"#);
        assert!(!metrics.contains(r#"postern_hub_backup_age_seconds{cluster="prod"}"#));

        // A gateway starts only once it has been sent the other clusters.
        lab.start_gateway(&[]);
    });
}

#[test]
fn a_bucket_that_never_answers_gives_an_error() {
    lab_test(&["moto_server"], |lab| {
        let moto = Moto::start();
        let _silent = std::net::TcpListener::bind("10.10.0.1:9000").unwrap();
        lab.start_hub_with(|command| {
            moto.direct(command)
                .args(["--backup-to", "s3://safe"])
                .env("AWS_ENDPOINT_URL_S3", "http://10.10.0.1:9000");
        });
        assert_has(
            &lab.cli("backups list --hub").stderr,
            "the backups were not listed in 15 s",
        );
    });
}

#[test]
fn backups_go_to_s3_and_come_back_from_there() {
    lab_test(&["moto_server", "aws"], |lab| {
        let moto = Moto::start();
        moto.aws("s3 mb s3://safe");
        moto.aws(
            "s3api put-bucket-versioning --bucket safe --versioning-configuration Status=Enabled",
        );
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
        wait_until("a later one has taken its place", || {
            !lab.list("backups list --hub").contains(&first)
        });
        lab.kill_hub();
        assert!(
            !moto
                .aws("s3api list-object-versions --bucket safe")
                .to_string()
                .contains(first["id"].as_str().unwrap())
        );

        fs::rename(lab.hub_host.path("data"), lab.hub_host.path("lost")).unwrap();
        let restore = "backups restore --hub latest --from s3://safe/site --secrets-key-file hub/lost/secrets.key --data-dir hub/data";
        Output::of(moto.direct(&mut lab.cli_command(restore))).ok();
        lab.start_hub_with(|command| {
            _ = command.args(["--secrets-key-file", "lost/secrets.key", "--new-admin"])
        });
        assert_has(&lab.cli("clusters list").ok(), "site");
    });
}
