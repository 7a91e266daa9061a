//! Several hubs on one PostgreSQL database: that any serves anyone, and how a store gets there.

mod failures;
mod team;

use std::fs;

use postern_lab::aws::moto::Moto;
use postern_lab::console::Console;
use postern_lab::denial::{Denial, Evidence, assert_denied, wait_until_denied, with_name_at};
use postern_lab::internet::FILES;
use postern_lab::talos::NodeEvent;
use postern_lab::{DIR, Host, Lab, Output, Process, lab_test, on_router, sandbox, wait_until};
use serde_json::json;
use team::{BOTH, Team, URL, start_gateway};

use crate::clusters::{control_planes, unattended, wait_for_health, write};
use crate::{HOSTS, assert_downloads, assert_has, infra_runs, stored};

const FIRST: &str = "10.10.0.10:7443";
const SECOND: &str = "10.10.0.13:7443";

fn join_at(lab: &mut Lab, hubs: &str) -> (Host, Process) {
    let host = lab.machine();
    let agent = host.start(
        "agent",
        lab.agent_command(&host, "site", "hosts", &[])
            .env("POSTERN_HUB", hubs),
    );
    agent.wait_for_log(" is up at ");
    (host, agent)
}

#[test]
fn what_is_done_at_one_hub_reaches_the_agents_gateways_and_users_of_the_other() {
    lab_test(&["postgres"], |lab| {
        let mut team = Team::new(lab);
        team.start_both(lab);
        lab.apply(HOSTS).ok();
        assert_eq!(
            lab.json("--config 1.yaml tokens create --gateway")["hub"],
            BOTH
        );
        start_gateway(lab, SECOND);
        let flows = lab.start_cli("flows", "--config 0.yaml flows --follow");
        let (host, _agent) = join_at(lab, SECOND);
        assert_downloads(&host, 1000);
        flows.wait_for_log("files.example.com");

        let node = || lab.list("--config 0.yaml nodes list").remove(0);
        wait_until("the first hub knows how it is", || {
            node()["connected"] == true && node()["tunnel_up"] == true
        });
        let id = node()["id"].as_str().unwrap().to_owned();
        assert_has(
            &lab.cli(&format!("--config 0.yaml nodes logs {id}")).ok(),
            " is up at ",
        );
        let counts = |hub: &serde_json::Value| json!([hub["agents"], hub["gateways"]]);
        assert_eq!(
            Vec::from_iter(lab.list("--config 0.yaml hubs list").iter().map(counts)),
            [json!([0, 0]), json!([1, 1])]
        );

        let user = lab.json("--config 0.yaml users create visitor --role viewer");
        assert_eq!(user["hub"], "10.10.0.10:8443,10.10.0.13:8443");
        write(
            "visitor.yaml",
            json!({"hub": "10.10.0.13:8443", "pin": user["pin"], "token": user["token"]})
                .to_string(),
        );
        let mut visit = lab.start_cli("visit", "--config visitor.yaml flows --follow");
        visit.wait_for_log("files.example.com");
        lab.cli("--config 0.yaml users revoke visitor --yes").ok();
        assert_eq!(visit.finish(), Some(1));

        let [here, there] =
            ["0", "1"].map(|hub| Console::start(lab, hub, &format!("--config {hub}.yaml")));
        let link = &here.link[here.url.len()..];
        assert_eq!(
            (there.get(link).status, here.get(link).status == 303),
            (303, false)
        );
        assert_has(&there.get("/egress?cluster=site").body, "files.example.com");

        lab.cli(&format!("--config 0.yaml nodes revoke {id} --yes"))
            .ok();
        wait_until("the node is cut off", || {
            lab.list("--config 0.yaml gateways list")[0]["nodes"] == 0
        });
        let (bystander, _other) = join_at(lab, SECOND);
        let request = with_name_at("files.example.com", FILES);
        assert_denied(
            &host,
            &request,
            Denial::Dropped,
            Evidence::Control(&bystander, "https://files.example.com/"),
        );
        assert!(!team.hub(0).log().contains("hunter2"));
    });
}

#[test]
fn a_hub_that_loses_the_database_sends_its_gateway_to_the_other_so_that_no_revocation_is_missed() {
    lab_test(&["postgres", "nft"], |lab| {
        let team = Team::start(lab, HOSTS);
        let (host, _agent) = join_at(lab, BOTH);
        let with_gateway = || {
            lab.list("hubs list")
                .iter()
                .position(|hub| hub["gateways"] == 1)
        };
        let hub = postern_lab::eventually("the gateway is at a hub", with_gateway);
        assert_downloads(&host, 1000);

        team.cut(hub, "10.10.0.20");
        write(
            "closed.yaml",
            HOSTS.replace("files.example.com", "other.example.net"),
        );
        lab.cli(&format!("--config {}.yaml apply -f closed.yaml", 1 - hub))
            .ok();
        let control = Evidence::Control(&host, "https://other.example.net/");
        wait_until_denied(&host, "https://files.example.com/", Denial::Lookup, control);
        assert_has(
            &team.hosts[hub]
                .sh("curl -si http://127.0.0.1:9464/readyz")
                .ok(),
            "503",
        );
        team.mend(hub);
        team.wait_until_whole(lab);
    });
}

#[test]
fn each_releases_store_moves_whole_and_a_backup_of_it_comes_back_as_a_file() {
    lab_test(&["postgres"], |lab| {
        let mut team = Team::new(lab);
        team.change = Box::new(stored::stop_time);
        for release in stored::releases() {
            stored::unpack(&release);
            team.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
            on_router(&format!(
                "cd {DIR}; cp hub/data/secrets.key .; rm -rf backups old; cp -a hub/data old"
            ));
            assert_has(
                &Output::of(&mut team.command(0)).stderr,
                "`postern move-store` moves it there",
            );

            let move_from = |lab: &Lab, dir: &str| {
                lab.cli(&format!("move-store --data-dir {dir} --database-url {URL}"))
            };
            assert_has(&move_from(lab, "hub/data").stderr, "The store is moved.");
            // As after a crash between the commit and the mark on the file.
            on_router(&format!("cd {DIR}; cp -a old unmarked"));
            assert_has(&move_from(lab, "unmarked").stderr, "The store is moved.");
            assert_has(
                &stored::hub_error(lab),
                "was moved to PostgreSQL; pass --database-url",
            );
            team.start_hub(0);
            stored::assert_same_answers(lab, &["audit"]);
            let audit = lab.cli("audit").ok();
            assert_eq!(
                ["store moved", "hunter2"].map(|text| audit.matches(text).count()),
                [1, 0]
            );
            assert_has(&move_from(lab, "old").stderr, "holds a hub's store already");

            lab.cli("backups create --hub").ok();
            team.hubs[0].take().unwrap().terminate();
            assert_has(&move_from(lab, "hub/data").stderr, "had been moved already");
            on_router(&format!(
                "cd {DIR}; rm -r unmarked hub/data/hub.db* hub/data/flows.db*"
            ));
            lab.cli("backups restore --hub latest --from backups --secrets-key-file secrets.key --data-dir hub/data")
                .ok();
            lab.start_hub_with(stored::stop_time);
            stored::assert_same_answers(lab, &["flows", "audit"]);
            lab.kill_hub();
        }
    });
}

#[test]
fn a_cluster_of_one_hub_is_given_the_second_and_outlives_the_first() {
    lab_test(&["postgres", "talosctl", "etcd", "kube-apiserver"], |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&format!("{}rollout: {{settle: 1s}}\n", unattended()));
        let node = control_planes(lab, 1).remove(0);
        wait_for_health(lab, "prod", &["etcd        ok", "rollout     ok"]);
        let has = |hubs: &str| {
            let text = node.status().config.as_ref().unwrap().text.replace('"', "");
            text.contains(&format!("POSTERN_HUB={hubs}\n"))
        };
        assert!(has(FIRST));

        let mut team = Team::new(lab);
        lab.hub.take().unwrap().terminate();
        fs::copy(
            lab.hub_host.path("data/secrets.key"),
            format!("{DIR}/secrets.key"),
        )
        .unwrap();
        lab.cli(&format!(
            "move-store --data-dir hub/data --database-url {URL}"
        ))
        .ok();
        team.start_both(lab);
        lab.gateway.take().unwrap().terminate();
        start_gateway(lab, BOTH);
        wait_until("its config names both", || has(BOTH));
        wait_for_health(lab, "prod", &["rollout     ok"]);
        for hub in 0..2 {
            assert_has(
                &lab.cli(&format!(
                    "--config {hub}.yaml connect prod -- talosctl version"
                ))
                .ok(),
                "Server:",
            );
        }
        assert!(
            !lab.journal()
                .iter()
                .any(|(_, happening)| *happening == NodeEvent::Rebooted)
        );

        assert_has(
            &lab.cli("hubs remove 10.10.0.10 --yes").stderr,
            "is running; stop it first",
        );
        team.hubs[0].take().unwrap().terminate();
        node.reboot();
        wait_for_health(lab, "prod", &["1 of 1 configured and healthy"]);
        lab.cli("hubs remove 10.10.0.10 --yes").ok();
        wait_until("its config names the one that is left", || has(SECOND));
    });
}

#[test]
fn a_shared_store_takes_one_key_one_hub_at_an_address_and_no_hub_that_is_older_than_it() {
    lab_test(&["postgres"], |lab| {
        let mut team = Team::new(lab);
        let mut unreachable = team.command(0);
        let refusal =
            Output::of(unreachable.env("POSTERN_DATABASE_URL", URL.replace(".20/", ".20:1/")))
                .stderr;
        assert_has(
            &refusal,
            "cannot open the store postgres://10.10.0.20/postgres: ",
        );
        let malformed =
            Output::of(unreachable.env("POSTERN_DATABASE_URL", URL.replace("postgres:", "mysql:")));
        assert!(malformed.code == Some(2) && !(malformed.stderr + &refusal).contains("hunter2"));

        team.start_both(lab);
        lab.apply(HOSTS).ok();
        let twin = Host::new("twin", [10, 10, 0, 14].into()).plug_in();
        let mut command = twin.command(sandbox::postern());
        command.args([
            "hub",
            "--data-dir",
            "data",
            "--advertise",
            "10.10.0.13",
            "--database-url",
            URL,
        ]);
        assert_has(&Output::of(&mut command).stderr, "--secrets-key-file");
        let refusal = Output::of(command.args(["--secrets-key-file", "../secrets.key"])).stderr;
        assert_has(&refusal, "another hub runs as 10.10.0.13:7443");

        write("new.key", "6b".repeat(32));
        let rotate = || {
            lab.cli(&format!(
                "rotate-key --database-url {URL} --secrets-key-file secrets.key --to new.key --backup-to backups --yes"
            ))
        };
        team.hubs[0].take().unwrap().terminate();
        assert_has(
            &stored::hub_error(lab),
            "this hub's store is in PostgreSQL; pass --database-url",
        );
        team.sql("CREATE DATABASE empty");
        let astray = Output::of(team.command(0).env(
            "POSTERN_DATABASE_URL",
            URL.replace("20/postgres", "20/empty"),
        ));
        assert_has(
            &astray.stderr,
            "the database is empty, and this hub has run on another",
        );
        assert_has(&rotate().stderr, "the hub at 10.10.0.13:7443 is running");
        // A hub that was only frozen must not go on with the old key.
        team.signal(1, "STOP");
        wait_until("the key is rotated", || rotate().succeeded());
        team.signal(1, "CONT");
        assert_eq!(team.hubs[1].as_mut().unwrap().finish(), Some(1));
        assert_has(
            &team.hub(1).log(),
            "it is not the key that this store was made with",
        );
        on_router(&format!("cd {DIR}; mv new.key secrets.key"));
        team.start_hub(0);
        assert_eq!(lab.cli("clusters get site").ok(), HOSTS);

        team.sql("INSERT INTO _sqlx_migrations VALUES (999, '', now(), true, '', 0)");
        assert_eq!(team.hubs[0].as_mut().unwrap().finish(), Some(1));
        assert_has(&team.hub(0).log(), "a newer Postern wrote it");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_plan_is_applied_and_followed_from_either_hub_and_a_lost_hubs_run_waits_for_a_person() {
    lab_test(
        &[&infra_runs::PROGRAMS[..], &["postgres"]].concat(),
        |lab| {
            let (mut team, moto) = (Team::new(lab), Moto::start());
            team.change = Box::new(move |command| _ = moto.direct(command));
            team.start_both(lab);
            lab.apply(&infra_runs::FILE.replace("  zones:", "  egress: nat\n  zones:"))
                .ok();
            let module = json!({"version": 0, "files": {"main.tf": include_str!("../../../modules/slow/main.tf")}});
            let record = json!({"applied": {"module": module, "variables": {}}});
            team.sql(&format!(
                "INSERT INTO infra VALUES ('prod', $json${record}$json$)"
            ));

            lab.cli("--config 0.yaml infra plan prod").ok();
            assert_has(
                &lab.cli("--config 1.yaml infra logs prod").ok(),
                "Plan: 2 to add",
            );
            lab.start_cli("apply", "--config 1.yaml infra apply prod --yes")
                .wait_for_log("waiting");
            team.hubs[0] = None;
            team.wait_until_out(lab, 0);
            assert_has(
                &lab.cli("infra plan prod").stderr,
                "if it is gone `postern hubs remove 10.10.0.10:7443`",
            );
            write("go", "");
            lab.cli("hubs remove 10.10.0.10:7443 --yes").ok();
            assert_eq!(
                lab.json("clusters show prod")["infra"]["last_run"]["state"],
                "interrupted"
            );
            wait_until("the other hub can plan", || {
                lab.cli("infra plan prod").succeeded()
            });
        },
    );
}
