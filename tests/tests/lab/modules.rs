//! The OpenTofu modules by themselves.

use std::process::Command;

use postern_lab::aws::moto::tofu_config;
use postern_lab::{DIR, Output, lab_test};

use crate::assert_has;

#[test]
#[ignore = "slow: ./dev test --all"]
fn each_module_is_formatted_and_valid_and_passes_its_own_tests() {
    let programs = [
        "tofu",
        "terraform-provider-aws",
        "terraform-provider-azurerm",
        "terraform-provider-google",
    ];
    lab_test(&programs, |_| {
        let sh = |script: &str| {
            let mut command = Command::new("sh");
            command
                .args(["-ec", script])
                .env("TF_CLI_CONFIG_FILE", tofu_config());
            Output::of(command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))).ok()
        };
        sh(
            "for folder in infra/modules examples tests/modules; do tofu fmt -check -diff -recursive $folder; done",
        );
        for (module, runs) in [
            ("cluster", 5),
            ("edge", 6),
            ("gcp/cluster", 8),
            ("gcp/edge", 6),
            ("azure/cluster", 9),
            ("azure/edge", 6),
        ] {
            // Some of a module's files are links into another's folder.
            let copy = format!("{DIR}/{}", module.replace('/', "-"));
            let report = sh(&format!(
                "cp -rL infra/modules/{module} {copy}; cd {copy}; tofu init; tofu validate; tofu test -no-color"
            ));
            assert_has(&report, &format!("Success! {runs} passed, 0 failed"));
        }
    });
}
