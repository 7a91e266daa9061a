//! What is on disk: across releases, a new key, kills, a full disk and a torn file.

use std::fs;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use postern_lab::denial::{Denial, Evidence, assert_denied, wait_until_denied, with_name_at};
use postern_lab::disk::Disk;
use postern_lab::internet::FILES;
use postern_lab::{DIR, Lab, Output, lab_test, on_router, sandbox, wait_until};
use serde_json::Value;

use crate::{AWS, HOSTS, assert_downloads, assert_has, one_host, worker};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
/// These fields describe the moment of the request, and not what is stored.
const VOLATILE_FIELDS: [&str; 7] = [
    "connected",
    "tunnel_up",
    "status",
    "nodes",
    "open_flows",
    "problem",
    "dropped_records",
];

pub fn unpack(release: &str) {
    on_router(&format!(
        "cd {DIR}; rm -rf hub/data gateway/data agent answers; tar -xzf '{FIXTURES}/{release}'"
    ));
}

pub fn releases() -> Vec<String> {
    let found: Vec<_> = fs::read_dir(FIXTURES)
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
        .collect();
    assert!(!found.is_empty());
    found
}

/// The first part of `then` that `now` lacks. Later releases may add fields and items.
fn lost<'a>(now: &Value, then: &'a Value) -> Option<&'a Value> {
    match (now, then) {
        (Value::Array(now), Value::Array(then)) => then
            .iter()
            .find(|then| now.iter().all(|now| lost(now, then).is_some())),
        (_, Value::Object(then)) => then
            .iter()
            .filter(|(key, _)| !VOLATILE_FIELDS.contains(&&***key))
            .find_map(|(key, then)| lost(&now[key], then)),
        _ => (now != then).then_some(then),
    }
}

/// Every answer that the release gave, but those that `differ`.
pub fn assert_same_answers(lab: &Lab, differ: &[&str]) {
    for file in fs::read_dir(format!("{DIR}/answers")).unwrap().flatten() {
        let (question, then) = (
            file.file_name().into_string().unwrap(),
            fs::read_to_string(file.path()).unwrap(),
        );
        let now = lab.cli(&question).ok();
        if differ.iter().any(|it| question.starts_with(it)) {
            continue;
        }
        match (
            serde_json::from_str::<Value>(&now),
            serde_json::from_str::<Value>(&then),
        ) {
            (Ok(now), Ok(then)) => {
                assert_ne!(then, Value::Array(vec![]), "{question}");
                if let Some(lost) = lost(&now, &then) {
                    panic!("{question} has lost\n{lost}\nand is\n{now}");
                }
            }
            _ => assert_eq!(now, then, "{question}"),
        }
    }
}

/// So that the hub keeps a fixture's old flows, leaves its backup the latest, and does not hear from AWS that its
/// instances are long gone.
pub fn stop_time(hub: &mut Command) {
    hub.args(["--flow-retention", "100years", "--backup-every", "0s"])
        .env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
}

pub fn hub_error(lab: &Lab) -> String {
    let mut command = lab.hub_host.command(sandbox::postern());
    Output::of(command.args(["hub", "--data-dir", "data", "--advertise", "10.10.0.10"])).stderr
}

#[test]
fn a_cluster_of_0_2_0_keeps_its_registries_until_it_is_applied_and_each_node_has_the_mirror() {
    lab_test(&[], |lab| {
        unpack("0.2.0.tar.gz");
        lab.start_hub_with(stop_time);
        let allowed = || {
            ["ghcr.io", "image://ghcr.io/any/thing"].map(|what| {
                lab.cli(&format!("egress explain --cluster prod {what}"))
                    .succeeded()
            })
        };
        assert_eq!(allowed(), [true, true]);

        let file = lab.cli("clusters get prod").ok();
        assert_has(&lab.apply(&file).ok(), "- egress.presets: ghcr.io");
        assert_eq!(allowed(), [true, false]);

        for node in lab.list("nodes list --cluster prod") {
            lab.cli(&format!(
                "nodes forget {} --yes",
                node["id"].as_str().unwrap()
            ))
            .ok();
        }
        assert_eq!(allowed(), [false, false]);
    });
}

#[test]
fn each_releases_store_backup_and_gateway_and_agent_folders_open_whole() {
    lab_test(&[], |lab| {
        for release in releases() {
            unpack(&release);
            lab.start_hub_with(stop_time);
            assert_same_answers(lab, &[]);

            // With no hub, so that each end has only its own folder.
            let host = lab.machine();
            let mut agent = lab.agent_command(&host, "site", "hosts", &[]);
            lab.kill_hub();
            lab.start_gateway(&[]);
            let running = host.start(
                "agent",
                agent.env("POSTERN_STATE_DIR", format!("{DIR}/agent")),
            );
            wait_until("the node is through", || {
                host.curl("https://files.example.com/").succeeded()
            });
            // The agent would tell the restored hub its own version, in place of the one that was stored.
            drop(running);
            lab.gateway = None;

            on_router(&format!("cd {DIR}/hub/data; rm hub.db* flows.db*"));
            let from = "--from hub/data/backups --secrets-key-file hub/data/secrets.key";
            lab.cli(&format!(
                "backups restore --hub latest {from} --data-dir hub/data"
            ))
            .ok();
            lab.start_hub_with(stop_time);
            // A backup holds neither flows nor the record of its own making.
            assert_same_answers(lab, &["flows", "audit"]);

            let _agent = host.start("agent", &mut agent);
            wait_until("the restored hub has taken the node back", || {
                let nodes = lab.list("nodes list --cluster site");
                nodes[0]["connected"] == true
                    && nodes[0]["claims"]["agent_version"] == env!("CARGO_PKG_VERSION")
            });
            lab.kill_hub();
        }
    });
}

#[test]
fn the_users_and_kubeconfigs_of_0_2_0_go_on_and_its_records_get_their_clusters() {
    /// In the kubeconfig of the fixture's admin for the cluster `prod`.
    const TOKEN: &str = "postern_access_54NdTeRD0-VYcq0qube4LcMV2bWhqa3yom4SK_fdh7pwcm9kL2FkbWlu";
    lab_test(&["kubectl"], |lab| {
        unpack("0.2.0.tar.gz");
        lab.start_hub_with(stop_time);
        assert_has(&lab.cli("kubeconfig prod").ok(), TOKEN);
        let answer = lab.cli(&format!(
            "connect prod -- kubectl --token {TOKEN} get --raw /version"
        ));
        assert_has(
            &answer.stderr,
            "the cluster has no configured control plane",
        );
        let deploy = lab.list("users list").remove(1);
        assert_eq!(
            ["role", "kubernetes_name", "created_by"].map(|field| &deploy[field]),
            ["operator", "postern:deploy", "admin"]
        );
        assert!(deploy["expires_at"].is_null() && deploy["cluster"].is_null());
        assert!(
            lab.list("tokens list")
                .iter()
                .all(|token| token["created_by"] == "admin")
        );

        let config = lab
            .cli("users create guest --role viewer --cluster site")
            .ok();
        crate::clusters::write("guest.yaml", config);
        let trail = lab.list("--config guest.yaml audit");
        assert_eq!(
            Vec::from_iter(trail.iter().map(|record| &record["action"])),
            ["cluster applied", "token created", "enrolled", "approved"]
        );
    });
}

#[test]
fn a_store_from_a_newer_release_is_refused_untouched() {
    lab_test(&["python3"], |lab| {
        lab.start_hub();
        lab.hub.take().unwrap().terminate();
        let sql = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, 0, 1, zeroblob(48), 0)";
        lab.hub_host.sh(&format!("python3 -c \"import sqlite3; db = sqlite3.connect('data/hub.db'); db.execute('{sql}'); db.commit(); db.close()\"")).ok();
        let before = fs::read(lab.hub_host.path("data/hub.db")).unwrap();
        assert_has(&hub_error(lab), "a newer Postern wrote it");
        assert!(fs::read(lab.hub_host.path("data/hub.db")).unwrap() == before);
        lab.hub_host.sh("! test -s data/hub.db-wal").ok();
    });
}

#[test]
fn after_a_rotation_only_the_new_key_opens_the_store_and_nodes_notice_nothing() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        let node = worker(lab);
        let stored = |lab: &Lab| {
            (
                lab.pin(),
                ["export-secrets", "get"].map(|it| lab.cli(&format!("clusters {it} prod")).ok()),
            )
        };
        let before = stored(lab);
        fs::write(
            format!("{DIR}/new.key"),
            format!("\u{feff}{}\r\n", "5a".repeat(32)),
        )
        .unwrap();
        let rotate = |lab: &Lab| lab.cli("rotate-key --data-dir hub/data --to new.key --yes");
        assert_has(
            &lab.cli("rotate-key --data-dir hub/data --to new.key")
                .stderr,
            "pass --yes",
        );
        assert_has(
            &rotate(lab).stderr,
            "another Postern process is using this folder",
        );

        lab.hub.take().unwrap().terminate();
        lab.hub_host
            .sh("cat data/hub.db* | grep -aoE 'v1:[0-9a-f]{24}' > sealed")
            .ok();
        rotate(lab).ok();
        let from = "--from hub/data/backups --secrets-key-file hub/data/secrets.key";
        lab.cli(&format!(
            "backups restore --hub latest {from} --data-dir before"
        ))
        .ok();
        lab.hub_host
            .sh("! cat data/hub.db* | grep -aqFf sealed")
            .ok();
        assert_has(
            &rotate(lab).stderr,
            "it is not the key that this store was made with",
        );
        assert_has(
            &hub_error(lab),
            "it is not the key that this store was made with",
        );

        lab.hub_host.sh("mv ../new.key data/secrets.key").ok();
        lab.start_hub();
        assert_eq!(stored(lab), before);
        node.reboot();
        node.wait_until_healthy();
        worker(lab);
        lab.cli("backups create --hub").ok();
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn two_hundred_kills_among_writes_lose_nothing_that_was_acknowledged() {
    lab_test(&[], |lab| {
        let (mut random, acknowledged) = (fastrand::Rng::with_seed(1), Mutex::new(Vec::new()));
        for _ in 0..200 {
            lab.start_hub();
            let (mut hub, so_far) = (lab.hub.take().unwrap(), acknowledged.lock().unwrap().len());
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        while let Ok(token) = serde_json::from_str::<Value>(
                            &lab.cli("tokens create --gateway -o json").stdout,
                        ) {
                            acknowledged.lock().unwrap().push(token["id"].clone());
                        }
                    });
                }
                wait_until("it is writing", || {
                    acknowledged.lock().unwrap().len() > so_far
                });
                std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
                hub.kill();
            });
        }
        lab.start_hub();
        let stored: Vec<_> = lab
            .list("tokens list")
            .iter()
            .map(|token| token["id"].clone())
            .collect();
        assert!(
            acknowledged
                .into_inner()
                .unwrap()
                .iter()
                .all(|id| stored.contains(id))
        );
        let audited = lab
            .list("audit --limit 0")
            .iter()
            .filter(|it| it["action"] == "token created")
            .count();
        assert_eq!(audited, stored.len());
    });
}

#[test]
fn a_full_disk_gives_a_clear_error_corrupts_nothing_and_leaves_egress_running() {
    lab_test(&[], |lab| {
        let disks = [&lab.hub_host, &lab.gateway_host].map(|host| Disk::mount(&host.path("data")));
        let (host, _agent) = one_host(lab, &["host: \"*.wild.example.com\""]);
        let file = lab.cli("clusters get site").ok();

        disks.iter().for_each(Disk::fill);
        let refused = (0..500)
            .map(|_| lab.cli("tokens create --gateway"))
            .find(|it| !it.succeeded())
            .unwrap();
        assert_has(&refused.stderr, "disk is full");
        assert!(!lab.apply(HOSTS).succeeded());
        host.curl("https://new.wild.example.com/").ok();
        assert_downloads(&host, 1 << 20);

        disks.iter().for_each(Disk::free);
        lab.cli("tokens create --gateway").ok();
        lab.kill_hub();
        lab.start_hub();
        assert_eq!(lab.cli("clusters get site").ok(), file);
        lab.apply(HOSTS).ok();
        wait_until_denied(
            &host,
            "https://new.wild.example.com/",
            Denial::Lookup,
            Evidence::FlowRecord(lab, "no-rule"),
        );
    });
}

#[test]
fn a_gateway_with_a_torn_snapshot_starts_closed_and_recovers_from_the_hub() {
    lab_test(&[], |lab| {
        let (host, _agent) = one_host(lab, &[]);
        assert_downloads(&host, 1000);
        lab.gateway.take().unwrap().terminate();
        lab.kill_hub();
        lab.gateway_host
            .sh("truncate -s 40 data/snapshot.pb; truncate -s -9 data/grants")
            .ok();

        let (gateway, is_closed) = (lab.launch_gateway(), "is damaged, so nothing passes");
        gateway.wait_for_log(is_closed);
        let request = with_name_at("files.example.com", FILES);
        assert_denied(
            &host,
            &request,
            Denial::Dropped,
            Evidence::Log(gateway, is_closed),
        );
        lab.start_hub();
        wait_until("egress is back", || {
            host.curl("https://files.example.com/").succeeded()
        });
    });
}
