//! OpenTofu's runs on the hub: real OpenTofu with its state in moto, and a module that needs no provider.

use std::fs;
use std::process::Command;

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Lab, Output, lab_test, wait_until};
use serde_json::json;

use crate::assert_has;
use crate::clusters::{wait_for_output, write};

pub const FILE: &str = include_str!("../../../examples/aws-infra.yaml");
pub const PROGRAMS: [&str; 4] = ["tofu", "moto_server", "aws", "python3"];
const ISSUER: &str = "https://files.example.com/hub";

/// Leaves a store as a release that held the module in `tests/modules/NAME` would have.
pub fn pin_module(store: &str, name: &str) {
    let text = fs::read_to_string(format!(
        "{}/modules/{name}/main.tf",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap();
    let record =
        json!({"applied": {"module": {"version": 0, "files": {"main.tf": text}}, "variables": {}}});
    let script = "import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as store: store.execute(\"INSERT INTO infra VALUES ('prod', ?)\", sys.argv[2:])";
    Output::of(Command::new("python3").args(["-c", script, store, &record.to_string()])).ok();
}

pub fn with_nat() -> String {
    FILE.replace("  zones:", "  egress: nat\n  zones:")
}

fn start(lab: &mut Lab, moto: &Moto, flags: &[&str]) {
    lab.start_hub_with(|command| _ = moto.direct(command).args(flags));
}

pub fn start_slow(lab: &mut Lab, flags: &[&str]) -> Moto {
    let moto = Moto::start();
    start(lab, &moto, flags);
    lab.apply(&with_nat()).ok();
    pin_module(&format!("{DIR}/hub/data/hub.db"), "slow");
    moto
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn only_the_plan_that_was_shown_is_applied_and_a_run_goes_on_by_itself() {
    lab_test(&PROGRAMS, |lab| {
        let moto = start_slow(lab, &["--infra-role", "${file(\"a\")}$(b)"]);
        write(
            "other.yaml",
            lab.cli("users create other --role admin").ok(),
        );
        let refusal = |arguments: &str| {
            Some(lab.cli(arguments))
                .filter(|it| !it.succeeded())
                .unwrap()
                .stderr
        };

        assert_has(&lab.cli("infra plan prod").ok(), "Plan: 2 to add");
        assert_has(&refusal("infra apply prod"), "pass --yes");
        lab.apply(&with_nat().replace("ami-0", "ami-1")).ok();
        assert_has(
            &refusal("infra apply prod --yes"),
            "the cluster file has changed since plan 1",
        );
        lab.cli("infra plan prod").ok();
        lab.cli("--config other.yaml infra plan prod").ok();
        assert_has(
            &refusal("infra apply prod --yes"),
            "run 2 left no plan, or that was applied or superseded",
        );

        lab.start_cli("apply", "infra apply prod --yes --plan 3")
            .wait_for_log("waiting");
        assert_has(
            &refusal("infra plan prod"),
            "run 4 (apply, by admin) is under way",
        );
        assert_has(&refusal("clusters delete prod --yes"), "has infrastructure");
        let mut follower = lab.start_cli("logs", "infra logs prod");
        follower.wait_for_log("waiting");
        write("go", "");
        assert_eq!(follower.finish(), Some(0));
        assert_has(&follower.log(), "Apply complete! Resources: 2 added");
        assert!(!follower.log().contains('\x1b'));
        assert_has(&refusal("infra apply prod --yes --plan 3"), "was applied");

        let infra = lab.json("clusters show prod")["infra"].take();
        assert_eq!(
            infra["outputs"]["boundary"],
            "arn:aws:iam::111122223333:policy/${file(\"a\")}$(b)-nodes"
        );
        assert_eq!(
            lab.list("infra runs prod")
                .iter()
                .map(|run| run["user"].clone())
                .collect::<Vec<_>>(),
            ["admin", "other", "admin", "admin"]
        );
        assert_has(
            &lab.apply(&with_nat().replace("eu-west-1", "eu-west-2"))
                .stderr,
            "the account and the region cannot change",
        );

        let bucket = |call: &str| {
            moto.aws(&format!(
                "s3api {call} --bucket postern-111122223333-eu-west-1"
            ))
            .to_string()
        };
        assert_has(&bucket("get-bucket-versioning"), "Enabled");
        assert_has(&bucket("get-bucket-encryption"), "AES256");
        assert_eq!(bucket("get-public-access-block").matches("true").count(), 4);
        assert_has(&bucket("list-objects"), "/prod.tfstate");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_hub_that_stops_or_dies_in_a_run_says_so_and_the_next_run_goes_on() {
    lab_test(&PROGRAMS, |lab| {
        let moto = start_slow(lab, &[]);
        let begin = |lab: &Lab| {
            let apply = lab.start_cli("apply", "infra apply prod --yes");
            apply.wait_for_log("waiting");
            apply
        };
        let assert_interrupted = |lab: &Lab| {
            assert_has(&lab.cli("clusters list").ok(), "apply interrupted");
            assert_has(
                &lab.cli("infra logs prod").stderr,
                "was interrupted; run its command again",
            );
        };
        let is_locked = || {
            moto.aws("s3api list-objects --bucket postern-111122223333-eu-west-1")
                .to_string()
                .contains(".tflock")
        };

        let mut apply = begin(lab);
        assert!(is_locked());
        assert_eq!(lab.hub.as_mut().unwrap().terminate(), Some(0));
        assert_eq!((apply.finish(), is_locked()), (Some(1), false));
        assert_has(&apply.log(), "lost the hub; `postern infra logs prod 2`");
        start(lab, &moto, &[]);
        assert_interrupted(lab);

        assert_has(&begin(lab).log(), "Plan: 1 to add");
        lab.kill_hub();
        start(lab, &moto, &[]);
        assert_interrupted(lab);
        assert_has(
            &lab.cli("infra plan prod").stderr,
            "OpenTofu has outlived the hub",
        );
        // As if the machine had lost power. No process but the lab's is in its /proc.
        let tofu = fs::read_dir("/proc").unwrap().flatten().find(|entry| {
            fs::read_to_string(entry.path().join("comm")).is_ok_and(|name| name == "tofu\n")
        });
        Output::of(
            Command::new("sh")
                .args(["-c", "kill -9 -$0"])
                .arg(tofu.unwrap().file_name()),
        )
        .ok();
        assert!(is_locked());

        wait_for_output("Freeing the state's lock, which run 4 left behind", || {
            lab.cli("infra plan prod")
        });
        write("go", "");
        lab.cli("infra apply prod --yes").ok();

        lab.kill_hub();
        start(lab, &moto, &["--drift-interval", "1s"]);
        let is_a_check = |run: &serde_json::Value| {
            run["kind"] == "drift" && run["user"] == "hub" && run["state"] == "succeeded"
        };
        wait_until("the hub checks for drift by itself", || {
            lab.list("infra runs prod").iter().any(is_a_check)
        });
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_cancelled_apply_and_a_declined_destroy_are_not_shown_as_done() {
    lab_test(&PROGRAMS, |lab| {
        let _moto = start_slow(lab, &[]);
        let mut apply = lab.start_cli("apply", "infra apply prod --yes");
        apply.wait_for_log("waiting");

        assert_has(
            &lab.cli("infra cancel prod").ok(),
            "run 2 has ended: cancelled",
        );

        assert_eq!(apply.finish(), Some(1));
        assert_has(
            &lab.cli("clusters list").ok(),
            "file changed; only partly applied; apply cancelled",
        );
        assert_has(
            &lab.cli("infra drift prod").stderr,
            "the last apply did not finish",
        );
        let ended = lab.list("audit --action ended").remove(0);
        assert_eq!(
            (&ended["outcome"], &ended["detail"]),
            (&json!("failed"), &json!("run 2 cancelled"))
        );
        write("go", "");
        lab.cli("infra apply prod --yes").ok();
        assert_eq!(
            lab.json("clusters show prod")["infra"]["file_changed"],
            false
        );

        assert_has(&lab.cli("infra destroy prod").stderr, "pass --yes");
        assert_has(&lab.cli("clusters list").ok(), "destroy planned");
        assert!(
            lab.list("audit --action destroy")
                .iter()
                .all(|it| it["action"] == "infra destroy planned")
        );
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_file_that_cannot_work_is_refused_before_any_plan() {
    lab_test(&PROGRAMS, |lab| {
        let moto = start_slow(lab, &[]);
        assert_has(
            &lab.apply(FILE).stderr,
            "need an edge in account 111122223333 and eu-west-1",
        );
        assert_has(
            &lab.apply(&with_nat().replace("name: prod", "name: other"))
                .stderr,
            "10.20.0.0/16 overlaps the nodes' range of another cluster",
        );
        lab.apply(&with_nat().replace("[a, b, c]", "[a, g]")).ok();
        let plan = lab.cli("infra plan prod");
        assert_has(
            &plan.stderr,
            "the account has no zone eu-west-1g; it has eu-west-1a",
        );
        assert_eq!(plan.stdout, "");

        lab.kill_hub();
        write(
            "edge.json",
            json!({"account": "111122223333", "region": "eu-west-1", "range": "10.20.8.0/24"})
                .to_string(),
        );
        start(lab, &moto, &["--edge-file", &format!("{DIR}/edge.json")]);
        assert_has(
            &lab.apply(FILE).stderr,
            "`infra.range` 10.20.0.0/16 overlaps the edge's 10.20.8.0/24",
        );
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn a_hub_with_no_aws_key_assumes_the_role_by_a_token_that_another_library_verifies() {
    lab_test(&PROGRAMS, |lab| {
        let moto = Moto::start();
        lab.start_hub_with(|command| {
            moto.direct(command)
                .args(["--oidc-issuer", ISSUER])
                .env_remove("AWS_ACCESS_KEY_ID")
                .env_remove("AWS_SECRET_ACCESS_KEY");
        });
        lab.apply(&with_nat()).ok();
        pin_module(&format!("{DIR}/hub/data/hub.db"), "slow");
        lab.cli("infra issuer --output site").ok();
        lab.cli("infra plan prod").ok();

        let call = moto.front().calls_of("AssumeRoleWithWebIdentity").remove(0);
        assert_eq!(
            (&*call["RoleArn"], &*call["KeyId"]),
            ("arn:aws:iam::111122223333:role/postern-infra", "")
        );
        let verify = |token: &str| postern_lab::jwt::verify(token, "site");
        let token = &call["WebIdentityToken"];
        assert_eq!(verify(token).ok(), "postern:hub\n");
        let (signed, signature) = token.rsplit_once('.').unwrap();
        assert_has(
            &verify(&format!("{signed}.AAAAAAAA{}", &signature[8..])).stderr,
            "InvalidSignatureError",
        );

        let role = lab.json("infra role --account 1111-2222-3333 --region eu-west-1");
        assert_eq!(
            role["trust_policy"]["Statement"][0]["Condition"]["StringEquals"]["files.example.com/hub:sub"],
            "postern:hub"
        );
        for name in ["permissions", "node_boundary"] {
            write("policy.json", role[name].to_string());
            moto.aws(&format!(
                "iam create-policy --policy-name {name} --policy-document file://{DIR}/policy.json"
            ));
        }
    });
}
