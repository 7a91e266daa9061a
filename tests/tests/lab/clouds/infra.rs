//! OpenTofu's runs for GCP and Azure, whose providers have no emulator to run against.

use std::fs;

use postern_cloud::Provider;
use postern_lab::clouds::{Cloud, azure, gcp};
use postern_lab::{DIR, Lab, Output, jwt, sandbox};
use serde_json::json;

use super::account::assert_calls_are_sound;
use super::{cli, infra_file};
use crate::assert_has;
use crate::clusters::write;
use crate::infra_runs::pin_module;

on_clouds!(
    #[ignore = "slow: ./dev test --all"]
    a_hub_with_no_key_plans_applies_and_destroys_with_its_state_in_the_cloud,
    ["tofu", "python3", "azurite", "cloud-python", "moto_server"],
    Gcp,
    Azure
);
/// Real OpenTofu and its real backend, with a module that needs no provider.
fn a_hub_with_no_key_plans_applies_and_destroys_with_its_state_in_the_cloud(
    lab: &mut Lab,
    cloud: Cloud,
) {
    let (cloud, _) = cloud.with_storage();
    lab.start_hub_with(|hub| {
        _ = cloud
            .direct(hub)
            .args(["--oidc-issuer", "https://files.example.com/hub"])
    });
    let identity = if cloud.provider == Provider::Gcp {
        gcp::IDENTITY_PROVIDER
    } else {
        azure::IDENTITY
    };
    let file = infra_file(&cloud)
        .replace(", region:", &format!(", identity: {identity}, region:"))
        .replace("  zones:", "  egress: nat\n  zones:");
    cloud.state().resources.insert(
        format!("subscriptions/{}/resourcegroups/prod", azure::SUBSCRIPTION),
        json!({}),
    );
    // This has the hub make its key now. Later, that long transaction would meet the write from outside below.
    lab.cli("infra issuer --output site").ok();
    lab.apply(&file).ok();
    pin_module(&format!("{DIR}/hub/data/hub.db"), "slow");
    let state = || match cloud.provider {
        Provider::Gcp => {
            let state = cloud.state();
            let found = state
                .objects
                .iter()
                .find(|(path, _)| path.ends_with(".tfstate"));
            String::from_utf8_lossy(found.unwrap().1).into_owned()
        }
        _ => {
            let account = azure::storage::account_in("prod");
            let list = azure::storage::call("GET", &account, "postern?restype=container&comp=list");
            let name = list
                .split(['<', '>'])
                .find(|word| word.ends_with(".tfstate"))
                .unwrap();
            azure::storage::call("GET", &account, &format!("postern/{name}"))
        }
    };

    assert_has(&lab.cli("infra plan prod").ok(), "Plan: 2 to add");
    write("go", "");
    assert_has(
        &lab.cli("infra apply prod --yes").ok(),
        "Resources: 2 added",
    );
    assert_has(&state(), "postern-amd64-0123456789abcdef");
    lab.cli("infra drift prod").ok();

    let token = cloud.state().secrets["the hub's own token"].clone();
    assert_eq!(
        jwt::verify_for(cloud.provider.facts().token_audience, &token, "site").ok(),
        "postern:hub\n"
    );
    assert!(
        !fs::read_to_string(lab.hub_host.path("hub.log"))
            .unwrap()
            .contains(&token)
    );
    let place = match cloud.provider {
        Provider::Gcp => format!("gcp --account {} --region {}", gcp::PROJECT, gcp::REGION),
        _ => format!(
            "azure --account {} --region {} --resource-group prod",
            azure::SUBSCRIPTION,
            azure::REGION
        ),
    };
    assert_has(
        &lab.cli(&format!("infra role --cloud {place}")).ok(),
        "postern:hub",
    );

    assert_has(&lab.cli("infra destroy prod --yes").ok(), "2 destroyed");
    assert_calls_are_sound(&cloud);
}

on_clouds!(
    #[ignore = "slow: ./dev test --all"]
    the_modules_take_what_edge_up_and_the_hub_give_them,
    [
        "tofu",
        "terraform-provider-google",
        "terraform-provider-azurerm",
        "azurite",
        "cloud-python",
        "zstd"
    ],
    Gcp,
    Azure
);
/// Each command runs as far as OpenTofu. The folder that it leaves is then applied with a mocked provider.
fn the_modules_take_what_edge_up_and_the_hub_give_them(lab: &mut Lab, cloud: Cloud) {
    let (cloud, _) = cloud.with_storage();
    let key = cloud.provider.facts().key;
    let copier = format!("{DIR}/copier");
    sandbox::write_script(
        copier.as_ref(),
        &format!("#!/bin/sh\nrm -rf {DIR}/copy; cp -r . {DIR}/copy; exit 1\n"),
    );
    let assert_applies = |module: &str| {
        let tests = format!(
            "{}/../infra/modules/{key}/{module}/tests/{module}.tftest.hcl",
            env!("CARGO_MANIFEST_DIR")
        );
        let tests = fs::read_to_string(tests).unwrap();
        let (mocks, _) = tests.split_once("\nvariables {").unwrap();
        write(
            "copy/given.tftest.hcl",
            format!("{mocks}\nrun \"given\" {{}}\n"),
        );
        let mut sh = std::process::Command::new("sh");
        sh.args([
            "-ec",
            "rm backend.tf.json; tofu init; tofu test -no-color 2>&1",
        ])
        .current_dir(format!("{DIR}/copy"));
        let report = Output::of(cloud.direct(&mut sh)).ok();
        assert!(
            report.contains("1 passed") && !report.contains("undeclared"),
            "{report}"
        );
    };
    let (account, region, flags, network) = match cloud.provider {
        Provider::Gcp => (
            gcp::PROJECT,
            gcp::REGION,
            "",
            "projects/acme-prod/global/networks/edge".into(),
        ),
        _ => (
            azure::SUBSCRIPTION,
            azure::REGION,
            "--resource-group prod",
            format!(
                "/subscriptions/{}/resourceGroups/postern-westeurope/providers/Microsoft.Network/virtualNetworks/edge",
                azure::SUBSCRIPTION
            ),
        ),
    };

    let tofu = sandbox::find_program("tofu").unwrap();
    let up = format!(
        "edge up --cloud {key} --region {region} --operators 203.0.113.7 {flags} --tofu {copier} --hub-tofu {} --yes",
        tofu.display()
    );
    assert_has(&cli(lab, &cloud, &up).stderr, "`tofu init` failed");
    assert_applies("edge");

    let edge = json!({
        "account": account, "region": region, "network_id": network, "range": "10.10.0.0/24",
        "hub_addresses": ["10.10.0.10"], "gateway_addresses": ["10.10.0.11", "10.10.0.17"],
    });
    write("edge.json", edge.to_string());
    lab.start_hub_with(|hub| {
        _ = cloud.direct(hub).args([
            "--tofu",
            &copier,
            "--edge-file",
            &format!("{DIR}/edge.json"),
        ])
    });
    let file = infra_file(&cloud).replace("  zones:", "  ingress: {443: 30443}\n  zones:");
    lab.apply(&format!("{file}workloadIdentity: true\n")).ok();
    let image = file
        .split_whitespace()
        .find(|word| word.contains("/images/"))
        .unwrap();
    for path in [image, image.split("/versions/").next().unwrap()] {
        cloud
            .state()
            .resources
            .insert(path.trim_start_matches('/').to_lowercase(), json!({}));
    }
    assert_has(&lab.cli("infra plan prod").stderr, "`tofu init` failed");
    assert_applies("cluster");
    assert_calls_are_sound(&cloud);
}

on_clouds!(
    an_edges_scripts_keep_secrets_and_fetch_programs_as_the_instance,
    ["azurite", "python3"],
    Gcp,
    Azure
);
fn an_edges_scripts_keep_secrets_and_fetch_programs_as_the_instance(lab: &mut Lab, cloud: Cloud) {
    let (cloud, place) = cloud.with_storage();
    let place = place.trim_end_matches("/hub one");
    let secret = match cloud.provider {
        Provider::Gcp => "projects/acme-prod/secrets/postern-key",
        _ => {
            azure::add_vault("hub-1");
            "https://hub-1.vault.azure.net/secrets/key"
        }
    };
    let script = format!(
        "{}/../infra/modules/{}/edge/cloud.sh",
        env!("CARGO_MANIFEST_DIR"),
        cloud.provider.facts().key
    );
    let bash = |host: &postern_lab::Host, line: &str| {
        let line = format!("fail() {{ echo \"$1\" >&2; exit 9; }}; . {script}; {line}");
        Output::of(
            host.command("bash")
                .args(["-euo", "pipefail", "-c", &line])
                .env("AZURE_CLIENT_ID", "hub"),
        )
    };
    let value = "a \"key\"\nof two lines";
    fs::write(lab.hub_host.path("value"), value).unwrap();

    bash(
        &lab.hub_host,
        &format!("is_empty {secret}; put {secret} value"),
    )
    .ok();
    assert_eq!(
        bash(&lab.hub_host, &format!("is_empty {secret}")).code,
        Some(1)
    );
    assert_eq!(
        bash(&lab.hub_host, &format!("get {secret}"))
            .ok()
            .trim_end(),
        value
    );
    assert_has(
        &bash(&lab.gateway_host, &format!("is_empty {secret}")).stderr,
        "cannot read",
    );

    lab.start_hub_with(|hub| _ = hub.args(["--backup-to", place]));
    let backup = lab.json("backups create --hub");
    let location = backup["location"].as_str().unwrap();
    let fetched = bash(
        &lab.hub_host,
        &format!("download {location} fetched; stat --format %s fetched"),
    )
    .ok();
    assert_eq!(fetched.trim(), backup["bytes"].to_string());
}
