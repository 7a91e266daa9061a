//! Patches and manifests, with real talosctl as the reference.

use crate::clusters::write;
use std::fs;
use std::path::{Path, PathBuf};

use postern_lab::aws::Launch;
use postern_lab::{DIR, Host, Output, lab_test, sandbox};
use postern_talos::patch::Patch;
use postern_talos::yaml;

use crate::{AWS, assert_has, worker};

const PATCHES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/patches");

/// The valid patches. Those numbered from 90 on are invalid.
fn valid_patches() -> Vec<PathBuf> {
    let mut all: Vec<PathBuf> = fs::read_dir(PATCHES)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    all.sort();
    all.retain(|path| !path.file_name().unwrap().to_str().unwrap().starts_with('9'));
    all
}

/// What talosctl and we each make of `base`, both as talosctl writes it; `None` for a refusal.
fn both(desk: &Host, base: &str, patches: &[&Path]) -> [Option<String>; 2] {
    let talosctl = |file: &str, patches: &str| {
        Some(desk.sh(&format!("talosctl machineconfig patch {file} {patches}")))
            .filter(Output::succeeded)
    };
    let normal = |config: String| {
        fs::write(desk.path("patched.yaml"), config).unwrap();
        talosctl("patched.yaml", "--patch 'debug: false'").map(Output::ok)
    };
    let theirs = talosctl(
        base,
        &patches
            .iter()
            .map(|path| format!("--patch @{} ", path.display()))
            .collect::<String>(),
    );

    let read = |path: &Path| yaml::parse(&fs::read_to_string(path).unwrap()).unwrap();
    let mut config = read(&desk.path(base));
    let ours = patches
        .iter()
        .try_for_each(|path| Patch(&read(path)).apply(&mut config));
    [
        theirs.map(Output::ok).and_then(normal),
        ours.ok().and_then(|()| normal(yaml::emit(&config))),
    ]
}

#[test]
fn each_patch_and_random_runs_of_them_give_what_talosctl_gives() {
    lab_test(&["talosctl"], |lab| {
        let (desk, patches, mut random) =
            (lab.machine(), valid_patches(), fastrand::Rng::with_seed(1));
        let is_json = |path: &Path| path.ends_with("20-json6902.yaml");
        let mut agreed_results = 0;
        for version in ["v1.11", "v1.12"] {
            desk.sh(&format!("talosctl gen config demo https://cp.example.test:6443 --talos-version {version} --output {version} --with-docs=false --with-examples=false")).ok();
            let singles = patches.iter().map(|path| vec![path.as_path()]);
            let runs = (0..20).map(|_| {
                (0..random.usize(2..7))
                    .map(|_| random.choice(&patches).unwrap().as_path())
                    .collect()
            });
            for (number, mut run) in singles
                .chain(runs)
                .collect::<Vec<Vec<&Path>>>()
                .into_iter()
                .enumerate()
            {
                // talosctl takes a JSON patch only while there is one document.
                let has_one_document = version == "v1.11" && run.len() == 1;
                run.retain(|path| has_one_document || !is_json(path));
                let role = if number >= patches.len() && number % 4 == 0 {
                    "worker"
                } else {
                    "controlplane"
                };
                let [theirs, ours] = both(&desk, &format!("{version}/{role}.yaml"), &run);
                assert!(theirs.is_some() || run.len() > 1, "{run:?}");
                assert_eq!(ours, theirs, "{version} {role} {run:?}");
                agreed_results += usize::from(ours.is_some());
            }
        }
        assert!(agreed_results > 60, "{agreed_results}");
    });
}

#[test]
fn an_invalid_patch_is_refused_before_anything_changes() {
    lab_test(&["talosctl"], |lab| {
        lab.start_hub();
        let with = |name: &str| format!("{AWS}patches: [{PATCHES}/{name}.yaml]\n");
        for (name, message) in [
            (
                "90-invalid-unknown-field",
                "90-invalid-unknown-field.yaml:2: unknown key \"nodeLables\"; did you mean `nodeLabels`?",
            ),
            (
                "91-invalid-wrong-type",
                "91-invalid-wrong-type.yaml:2: `certSANs` takes a list",
            ),
            (
                "92-invalid-delete-missing-key",
                "92-invalid-delete-missing-key.yaml:3: there is no \"example.test/absent\"",
            ),
            ("93-invalid-cni-name", "93-invalid-cni-name.yaml:4: "),
        ] {
            let output = lab.apply(&with(name));
            assert_eq!((output.code, output.stderr.lines().count()), (Some(2), 1));
            assert_has(&output.stderr, message);
        }
        for off in ["false", "{$patch: delete}"] {
            let file = format!("{AWS}patches: [{{machine: {{features: {{rbac: {off}}}}}}}]\n")
                .replace("v1.12.6", "v1.11.6");
            assert_has(
                &lab.apply(&file).stderr,
                "every user would be an admin of Talos",
            );
        }
        let output = lab.apply(&format!(
            "{AWS}patches: [{{machine: {{kubelet: {{extraArg: {{a: b}}}}}}}}]\n"
        ));
        assert_has(
            &output.stderr,
            "talosctl refuses the patched config of pool control",
        );
        assert_has(&output.stderr, "extraArg");
        assert!(lab.list("clusters list").is_empty());
        let mut without_talosctl = std::process::Command::new(sandbox::postern());
        let output = Output::of(
            without_talosctl
                .args(["validate", "-f", "cluster.yaml"])
                .current_dir(DIR)
                .env("PATH", ""),
        );
        assert!(
            !output.succeeded() && output.stderr.contains("talosctl is not on PATH"),
            "{output:?}"
        );
    });
}

#[test]
fn nodes_get_patches_and_control_planes_manifests_and_routes_follow_the_patched_ranges() {
    lab_test(&["talosctl"], |lab| {
        let manifest = format!(
            "# caf\u{e9}\r\napiVersion: v1\r\nkind: ConfigMap\r\ndata:\r\n  a: \"{}\"\r\n---\r\n",
            "x".repeat(1_500_000)
        );
        fs::create_dir(format!("{DIR}/manifests")).unwrap();
        fs::write(format!("{DIR}/manifests/big.yaml"), &manifest).unwrap();
        fs::write(format!("{DIR}/manifests/README.md"), "Not a manifest.").unwrap();
        let file = AWS
            .replace(
                "labels: {tier: general}",
                "patches: {machine: {nodeLabels: {from: pool}}}",
            )
            .replace("asg: prod-control", "asg: prod-control\n    approval: auto");
        let patch = "{machine: {nodeLabels: {from: cluster}}, cluster: {network: {serviceSubnets: [172.30.0.0/16]}}}";
        lab.start(&format!(
            "{file}manifests: manifests\npatches:\n  - {PATCHES}/13-scalar-spelling.yaml\n  - {patch}\n"
        ));
        let (worker, control) = (
            worker(lab),
            lab.scale_up("prod", "control", &Launch::group("prod-control"), 1)
                .remove(0),
        );
        control.wait_until_healthy();

        for (node, label, manifests) in [(&worker, "from: pool", 0), (&control, "from: cluster", 1)]
        {
            let config = node.status().config.clone().unwrap().text;
            assert_has(&config, label);
            fs::write(node.host.path("config.yaml"), &config).unwrap();
            let as_read = node.host.sh("talosctl validate -m cloud -c config.yaml; talosctl machineconfig patch config.yaml -p 'debug: false'").ok();
            assert_eq!(as_read.matches("# caf\u{e9}\n").count(), manifests);
            assert_eq!(config.len() > 1_500_000, manifests == 1);
            assert!(
                !node
                    .host
                    .sh("ip route get 172.30.0.1")
                    .ok()
                    .contains("postern0")
            );
            assert_has(&node.host.sh("ip route get 10.96.0.1").ok(), "postern0");
        }
    });
}

#[test]
fn talosctl_accepts_what_postern_makes_of_ordinary_patches() {
    lab_test(&["talosctl"], |lab| {
        let validate = |file: &str, patches: &str| {
            let patches = patches
                .split(' ')
                .map(|name| format!("{PATCHES}/../ordinary-patches/{name}.yaml"));
            write(
                "cluster.yaml",
                format!("{file}patches: {:?}\n", Vec::from_iter(patches)),
            );
            lab.cli("validate -f cluster.yaml").ok();
        };
        let off_aws = AWS.replace("    asg: prod-workers\n", "    taints: {gpu: NoSchedule}\n");
        validate(
            &off_aws,
            "time-sync-document resolver-search-domains comments-only",
        );
        validate(
            &off_aws,
            "flow-list-at-key-indent delete-unset-fields zero-duration",
        );
        validate(
            &off_aws.replace("v1.12.6", "v1.11.6"),
            "json-add-whole-network json-replace-unset-field",
        );
    });
}
