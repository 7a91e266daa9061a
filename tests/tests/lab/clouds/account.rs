//! What Postern keeps in a GCP project or an Azure subscription, and what it checks there.

use std::fs;

use postern_cloud::Provider;
use postern_lab::clouds::{Cloud, azure, gcp};
use postern_lab::{DIR, Lab, Output, sandbox, wait_until};

use super::{cli, infra_file};
use crate::clusters::write;
use crate::{HOSTS, assert_has};

on_clouds!(
    backups_and_the_archive_go_to_the_clouds_storage,
    ["azurite", "cloud-python"],
    Gcp,
    Azure
);
fn backups_and_the_archive_go_to_the_clouds_storage(lab: &mut Lab, cloud: Cloud) {
    let (cloud, place) = cloud.with_storage();
    lab.start_hub_with(|hub| {
        _ = hub.args([
            "--backup-to",
            &place,
            "--archive-to",
            &place,
            "--backup-keep",
            "2",
        ])
    });
    lab.apply(HOSTS).ok();
    let backups = [(); 3].map(|()| lab.json("backups create --hub"));
    assert_has(
        backups[0]["location"].as_str().unwrap(),
        &format!("{place}/hub/"),
    );
    let listed = lab.list("backups list --hub");
    assert!(listed.contains(&backups[2]), "{listed:?}");

    lab.kill_hub();
    lab.start_hub_with(|hub| _ = hub.args(["--archive-to", &place]));
    let stored = || match cloud.provider {
        Provider::Gcp => format!("{:?}", cloud.state().objects.keys()),
        _ => azure::storage::call("GET", "acme", "backups?restype=container&comp=list"),
    };
    wait_until("the audit log is archived", || {
        stored().contains("hub one/audit/")
    });
    lab.kill_hub();

    fs::rename(lab.hub_host.path("data"), lab.hub_host.path("lost")).unwrap();
    let mut restore = lab.hub_host.command(sandbox::postern());
    restore.args(["backups", "restore", "--hub", "latest", "--from", &place]);
    Output::of(restore.args([
        "--secrets-key-file",
        "lost/secrets.key",
        "--data-dir",
        "data",
    ]))
    .ok();
    lab.start_hub_with(|hub| {
        _ = hub.args(["--secrets-key-file", "lost/secrets.key", "--new-admin"])
    });
    assert_has(&lab.cli("clusters list").ok(), "site");
    assert_calls_are_sound(&cloud);
}

on_clouds!(
    an_image_is_uploaded_once_and_the_doctor_checks_a_file_with_it,
    ["zstd", "cloud-python"],
    Gcp,
    Azure
);
fn an_image_is_uploaded_once_and_the_doctor_checks_a_file_with_it(lab: &mut Lab, cloud: Cloud) {
    let (name, pack, region, last_step, size, arm_size) = match cloud.provider {
        Provider::Gcp => (
            "gcp-amd64.raw.tar.gz",
            "gzip -1 < disk > packed; cp packed disk",
            gcp::REGION,
            "POST compute",
            "e2-standard-2",
            "t2a-standard-2",
        ),
        _ => (
            "azure-amd64.vhd.zst",
            "zstd -q disk -o packed",
            azure::REGION,
            "/galleries/postern/images/postern",
            "Standard_D2s_v5",
            "Standard_D2ps_v5",
        ),
    };
    let disk = "(head -c 512 /dev/zero; printf 'EFI PART'; head -c 17000000 /dev/urandom) > disk; truncate -s $((32 * 1048576 + 512)) disk";
    lab.hub_host
        .sh(&format!("cd {DIR}; {disk}; {pack}; mv packed {name}"))
        .ok();
    let upload = || {
        cli(
            lab,
            &cloud,
            &format!("image upload {name} --region {region}"),
        )
    };
    assert_has(
        &cli(lab, &cloud, &format!("image upload {name} --cloud aws")).stderr,
        "would not boot on AWS",
    );

    cloud.state().fails = Some(last_step);
    assert_has(&upload().stderr, "uploading");
    cloud.state().fails = None;
    let second = upload();
    assert!(!second.stderr.contains("uploading"), "{second:?}");
    let image = second.ok().trim().to_owned();
    assert_eq!(upload().ok().trim(), image);
    let stored = cloud.state().objects[&image.trim_start_matches('/').to_lowercase()].clone();
    assert!(stored == fs::read(format!("{DIR}/disk")).unwrap());

    let example = infra_file(&cloud)
        .split_whitespace()
        .find(|word| word.contains("/images/"))
        .unwrap();
    let file = infra_file(&cloud).replace(example, &image);
    let blockers = |file: &str| {
        write("cluster.yaml", file);
        let output = cli(lab, &cloud, "doctor -f cluster.yaml");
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
    let calls_so_far = cloud.state().calls.len();
    assert_eq!(blockers(&file), "");
    assert_has(&blockers(infra_file(&cloud)), "there is no image");
    let on_arm = blockers(&file.replace(size, arm_size));
    assert_has(&on_arm, &format!("has no {arm_size}"));
    assert_has(&on_arm, &format!("and {arm_size} is not"));
    cloud.state().vcpu_quota = Some(8);
    assert_has(&blockers(&file), "quota");
    assert!(
        cloud.state().calls[calls_so_far..]
            .iter()
            .all(|call| call.starts_with("GET "))
    );
    assert_calls_are_sound(&cloud);
}

pub fn assert_calls_are_sound(cloud: &Cloud) {
    if cloud.provider == Provider::Gcp {
        gcp::assert_calls_fit_the_discovery_documents();
    }
}
