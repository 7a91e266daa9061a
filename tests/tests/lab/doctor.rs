//! `postern doctor`, against moto.

use postern_lab::aws::moto::Moto;
use postern_lab::{DIR, Output, lab_test, sandbox};

use crate::assert_has;
use crate::aws_account::Account;
use crate::clusters::write;
use crate::infra_runs::FILE;

#[test]
fn each_thing_that_would_stop_a_cluster_is_named_and_nothing_is_made() {
    lab_test(&["moto_server", "aws"], |lab| {
        let account = Account {
            lab,
            moto: Moto::start(),
        };
        let (moto, image) = (&account.moto, account.moto.talos_image());
        let file = FILE.replace("ami-0123456789abcdef0", &image);
        let blockers = |file: &str| {
            write("cluster.yaml", file);
            let output = account.cli("doctor -f cluster.yaml");
            let blockers: String = output
                .stdout
                .lines()
                .filter(|line| line.contains(" blocker "))
                .collect();
            assert_eq!(
                output.code,
                Some(i32::from(!blockers.is_empty())),
                "{output:?}"
            );
            assert!(!output.stdout.contains("not checked"), "{output:?}");
            blockers
        };
        let calls_so_far = moto.front().calls.len();

        assert_eq!(blockers(&file), "");
        moto.front().vcpu_quota = Some(5);
        assert_has(
            &blockers(&file),
            "this needs 16 vCPUs, other instances use 0, and the account may have 5",
        );
        let spot = file.replace("{size: {min: 2", "{spot: true, size: {min: 3");
        assert_has(&blockers(&spot), "this needs 6 Spot vCPUs");
        moto.front().vcpu_quota = None;
        for (from, to, expected) in [
            (
                "111122223333",
                "444455556666",
                "the file is for 444455556666",
            ),
            (
                "m6i.large",
                "m6g.large",
                "is for x86_64, and m6g.large is not",
            ),
            ("m6i.large", "m99.large", "eu-west-1a has no m99.large"),
            (
                &image,
                "ami-0123456789abcdef0",
                "there is no image ami-0123456789abcdef0",
            ),
        ] {
            assert_has(&blockers(&file.replace(from, to)), expected);
        }
        for call in &moto.front().calls[calls_so_far..] {
            assert!(
                ["Describe", "Get"]
                    .iter()
                    .any(|verb| call["Action"].starts_with(verb)),
                "{call:?}"
            );
        }

        moto.aws("ec2 create-vpc --cidr-block 10.20.4.0/24 --tag-specifications ResourceType=vpc,Tags=[{Key=postern:edge,Value=postern}]");
        moto.aws(&format!(
            "ec2 delete-tags --resources {image} --tags Key=postern:image"
        ));
        let found = blockers(&file);
        assert_has(&found, "10.20.0.0/16 overlaps 10.20.4.0/24 of the edge");
        assert_has(&found, "lacks the tag postern:image");
    });
}

#[test]
fn credentials_that_only_the_aws_cli_can_give_are_taken_from_it() {
    lab_test(&["moto_server", "aws"], |lab| {
        let moto = Moto::start();
        let doctor = || {
            let mut command = lab.cli_command("doctor");
            moto.direct(&mut command)
                .env_remove("AWS_ACCESS_KEY_ID")
                .env_remove("AWS_SECRET_ACCESS_KEY");
            Output::of(command.env("PATH", format!("{DIR}/bin:/usr/bin:/bin")))
        };
        let aws = |script: &str| {
            sandbox::write_script(
                format!("{DIR}/bin/aws").as_ref(),
                &format!("#!/bin/sh\n{script}\n"),
            )
        };

        aws("exit 253");
        assert_eq!(doctor().code, Some(1));
        // The lab's own CLI is of version 1, which has no `aws login`.
        aws(
            r#"[ "$*" = 'configure export-credentials --format process' ] && echo '{"Version": 1, "AccessKeyId": "FAKELOGIN", "SecretAccessKey": "fake"}'"#,
        );
        assert_has(&doctor().ok(), "they are for account 111122223333");
        assert_eq!(moto.front().calls.last().unwrap()["KeyId"], "FAKELOGIN");
    });
}
