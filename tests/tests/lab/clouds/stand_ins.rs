//! Holds the stand-ins to what others wrote: each cloud's own Python client, and openssl.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_lab::clouds::azure::attestation::{self, Signer};
use postern_lab::clouds::{self, Cloud, ScalingGroup, gcp};
use postern_lab::{Lab, Output, wait_until};
use serde_json::{Value, json};

use super::{start, workers};
use crate::assert_has;

/// Has a script read a group of two, delete one instance, and ask for two again. Returns what it read.
fn run_client(lab: &Lab, group: &dyn ScalingGroup, script: &str) -> Value {
    let first = group.nodes().remove(0);
    let read = Output::of(
        lab.hub_host
            .command("cloud-python")
            .arg(clouds::script(script)),
    )
    .ok();
    wait_until("the first has been deleted", || {
        group
            .nodes()
            .iter()
            .all(|it| it.host.address != first.host.address)
    });
    read.parse().unwrap()
}

on_clouds!(
    googles_client_works_and_verifies_tokens,
    ["cloud-python"],
    Gcp
);
fn googles_client_works_and_verifies_tokens(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    let group = workers(lab, &cloud, 2);
    let nodes = group.nodes();
    let expected = Vec::from_iter(nodes.iter().map(|node| json!([node.id, node.host.address])));
    let claims = Output::of(
        nodes[1]
            .host
            .command("cloud-python")
            .args([&clouds::script("gcp_token.py"), "--fetch"]),
    );
    fs::write(lab.hub_host.path("token"), claims.ok()).unwrap();
    let verify = || {
        lab.hub_host.sh(&format!(
            "cloud-python {} < token",
            clouds::script("gcp_token.py")
        ))
    };
    assert_eq!(verify().ok().trim(), nodes[1].id);
    let claims = gcp::identity::claims(&cloud.state().machines[0], "");
    fs::write(
        lab.hub_host.path("token"),
        gcp::identity::sign_with(&gcp::identity::new_rsa_key(), &claims),
    )
    .unwrap();
    assert_has(&verify().stderr, "signature");

    assert_eq!(run_client(lab, &*group, "gcp_group.py"), json!(expected));
    workers_settle(lab, &*group);
    // So that the hub's own changes to a group are among the calls.
    lab.cli(&format!("nodes replace {} --yes", nodes[1].id))
        .ok();
    wait_until("the hub has had it made anew", || {
        cloud
            .state()
            .calls
            .iter()
            .any(|it| it.ends_with("/recreateInstances"))
    });
    gcp::assert_calls_fit_the_discovery_documents();
}

on_clouds!(
    microsofts_client_works_and_openssl_verifies_documents,
    ["cloud-python", "openssl"],
    Azure
);
fn microsofts_client_works_and_openssl_verifies_documents(lab: &mut Lab, cloud: Cloud) {
    start(lab, &cloud);
    let group = workers(lab, &cloud, 2);
    let machines = cloud.state().machines.clone();
    let desk = &lab.hub_host;
    desk.curl(&format!(
        "--fail {} | openssl x509 -inform DER | cat - {} > authorities.pem",
        attestation::ISSUER_URL,
        attestation::ROOT_FILE
    ))
    .ok();
    let verify = |signer: Signer| {
        let document = attestation::document(&machines[0], &"0".repeat(64), signer);
        fs::write(
            desk.path("document"),
            BASE64_STANDARD.decode(document).unwrap(),
        )
        .unwrap();
        desk.sh("openssl smime -verify -inform DER -in document -purpose any -CAfile authorities.pem -no-CApath")
    };
    assert_has(&verify(Signer::Azure).ok(), &machines[0].id);
    for signer in [Signer::AnotherChain, Signer::BehindAzures, Signer::Expired] {
        assert_has(&verify(signer).stderr, "certificate verify error");
    }

    let expected = Vec::from_iter(
        machines
            .iter()
            .map(|it| json!([it.name, it.id, "PowerState/running"])),
    );
    assert_eq!(run_client(lab, &*group, "azure_set.py"), json!(expected));
    workers_settle(lab, &*group);
}

fn workers_settle(lab: &Lab, group: &dyn ScalingGroup) {
    wait_until("there are two again", || group.nodes().len() == 2);
    group.nodes()[1].wait_until_healthy();
    wait_until("the hub has just those", || {
        lab.list("nodes list").len() == 2
    });
}
