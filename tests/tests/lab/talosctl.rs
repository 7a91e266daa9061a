//! Real talosctl, as the judge of our configs and of our `.proto`.

use std::collections::BTreeSet;
use std::fs;

use postern_lab::aws::Launch;
use postern_lab::talos::TalosNode;
use postern_lab::{DIR, Host, lab_test, wait_until};
use postern_talos::yaml::{self, Node, Value};

use crate::{AWS, assert_has};

/// Where our config differs from talosctl's, as the manual says.
const ADDITIONS: &str =
    "ExtensionServiceConfig.apiVersion ExtensionServiceConfig.environment ExtensionServiceConfig.kind
    ExtensionServiceConfig.name HostnameConfig.auto HostnameConfig.hostname cluster.discovery.enabled
    cluster.etcd.advertisedSubnets machine.certSANs machine.kubelet.extraConfig.providerID machine.kubelet.nodeIP.validSubnets
    machine.network.extraHostEntries machine.network.hostname machine.network.nameservers machine.nodeLabels.tier
    machine.nodeLabels.topology.kubernetes.io/region machine.nodeLabels.topology.kubernetes.io/zone
    machine.registries.mirrors.*.endpoints machine.registries.mirrors.*.skipFallback machine.time.bootTimeout";

/// Each scalar and each list of a config, with its path.
fn values(config: &str) -> BTreeSet<(String, String)> {
    fn below(path: &str, node: &Node) -> Vec<(String, String)> {
        match &node.value {
            Value::Map(entries) => entries
                .iter()
                .flat_map(|it| below(&format!("{path}.{}", it.key), &it.node))
                .collect(),
            _ => vec![(
                path.trim_start_matches('.').into(),
                yaml::emit(std::slice::from_ref(node)),
            )],
        }
    }
    let documents = yaml::parse(config).unwrap();
    documents
        .iter()
        .flat_map(|document| below(document.text_at("kind").unwrap_or_default(), document))
        .collect()
}

#[track_caller]
pub fn assert_valid(host: &Host, config: &str) {
    fs::write(host.path("config.yaml"), config).unwrap();
    host.sh("for mode in cloud metal; do talosctl validate --strict --mode $mode --config config.yaml; done").ok();
}

#[test]
fn talosctl_accepts_the_user_data_and_the_configs_that_nodes_get_for_every_version() {
    lab_test(&["talosctl"], |lab| {
        lab.start_hub();
        let desk = lab.machine();
        for minor in 11..=14 {
            let (name, on_aws) = (format!("v{minor}"), ["prod-control", "prod-workers"]);
            let file = AWS
                .replace("v1.12.6", &format!("v1.{minor}.0"))
                .replace("name: prod", &format!("name: {name}"));
            lab.apply(&file.replace(
                "    asg: prod-control",
                "    asg: prod-control\n    approval: auto",
            ))
            .ok();
            if minor == 11 {
                lab.start_gateway(&[]);
            }
            for (pool, group) in ["control", "workers"].into_iter().zip(on_aws) {
                let pool_flags = format!("--cluster {name} --pool {pool}");
                let with_token = lab
                    .cli(&format!(
                        "user-data {pool_flags} --token {}",
                        lab.token(&pool_flags)
                    ))
                    .ok();
                assert_valid(&desk, &with_token);
                assert_valid(&desk, &lab.cli(&format!("user-data {pool_flags}")).ok());
                for node in [
                    lab.scale_up(&name, pool, &Launch::group(group), 1)
                        .remove(0),
                    TalosNode::boot("", lab.machine(), &with_token),
                ] {
                    wait_until("it has its config", || node.status().config.is_some());
                    let config = node.status().config.clone().unwrap().text;
                    assert_valid(&desk, &config);
                    assert_eq!(config.contains("kind: HostnameConfig"), minor > 11);
                    assert_eq!(
                        config.contains("key: LS0t"),
                        pool == "control",
                        "only a control plane holds private keys"
                    );
                }
            }
            // The next cluster takes the groups.
            lab.apply(
                &file
                    .replace("    asg: prod-control\n", "")
                    .replace("    asg: prod-workers\n", ""),
            )
            .ok();
        }
    });
}

#[test]
fn talosctl_and_postern_each_take_the_others_secrets_and_write_the_same_base() {
    lab_test(&["talosctl"], |lab| {
        lab.start_hub();
        let desk = lab.machine();
        lab.apply(AWS).ok();
        fs::write(
            desk.path("ours.yaml"),
            lab.cli("clusters export-secrets prod").ok(),
        )
        .unwrap();
        desk.sh("talosctl gen secrets -o theirs.yaml").ok();

        for (secrets, minor) in [("ours.yaml", 11), ("theirs.yaml", 12), ("ours.yaml", 12)] {
            desk.sh(&format!(
                "talosctl gen config prod https://api.prod.internal:6443 --force --with-secrets {secrets} --talos-version v1.{minor} \
                 --kubernetes-version 1.34.3 --install-image ghcr.io/siderolabs/installer:v1.{minor}.6 --with-docs=false --with-examples=false"
            ))
            .ok();
            fs::write(
                format!("{DIR}/cluster.yaml"),
                AWS.replace("v1.12.6", &format!("v1.{minor}.6")),
            )
            .unwrap();
            for (pool, theirs) in [("control", "controlplane.yaml"), ("workers", "worker.yaml")] {
                let secrets = desk.path(secrets);
                assert_valid(
                    &desk,
                    &lab.cli(&format!(
                        "render -f cluster.yaml --pool {pool} --secrets {}",
                        secrets.display()
                    ))
                    .ok(),
                );
                let normal = |file: &str| {
                    desk.sh(&format!(
                        "talosctl machineconfig patch {file} --patch '{{\"debug\": false}}'"
                    ))
                    .ok()
                };
                let (ours, theirs) = (normal("config.yaml"), normal(theirs));
                let (ours, theirs) = (values(&ours), values(&theirs));
                let mut differences: Vec<&str> = ours
                    .symmetric_difference(&theirs)
                    .map(|(path, _)| &**path)
                    .collect();
                differences.dedup();
                let is_expected = |path: &&str| match *path {
                    "cluster.etcd.advertisedSubnets" | "machine.certSANs" => pool == "control",
                    "machine.nodeLabels.tier" => pool == "workers",
                    "machine.network.hostname" => minor == 11,
                    _ => minor > 11 || !path.starts_with("HostnameConfig"),
                };
                assert_eq!(
                    differences,
                    ADDITIONS
                        .split_whitespace()
                        .filter(is_expected)
                        .collect::<Vec<_>>()
                );
            }
        }
    });
}

#[test]
fn talosctl_applies_a_config_to_the_stand_in_and_the_user_data_closes_that_port_to_others() {
    lab_test(&["talosctl"], |lab| {
        lab.start(AWS);
        let (node, neighbour) = (
            lab.scale_up("prod", "control", &Launch::group("prod-control"), 1)
                .remove(0),
            lab.machine(),
        );
        node.host.sh("talosctl gen config other https://192.0.2.1:6443; sed 's/^machine:/machine:\\n    tipe: x/' worker.yaml > bad.yaml").ok();
        let apply = |from: &Host, to: &str, file: &str| {
            from.sh(&format!(
                "timeout 20 talosctl apply-config --insecure --nodes {to} --file {}",
                node.host.path(file).display()
            ))
        };

        assert!(!apply(&neighbour, &node.host.address.to_string(), "worker.yaml").succeeded());
        let open = TalosNode::boot("", lab.machine(), "");
        apply(
            &neighbour,
            &open.host.address.to_string(),
            "worker.yaml --dry-run",
        )
        .ok();
        assert_has(
            &apply(&node.host, "127.0.0.1", "bad.yaml").stderr,
            "did you mean `type`?",
        );
        assert_has(
            &apply(&node.host, "127.0.0.1", "worker.yaml --dry-run").stderr,
            "Dry run: the config is valid",
        );
        assert_has(
            &apply(&node.host, "127.0.0.1", "worker.yaml --mode staged").stderr,
            "not Staged",
        );
        assert!(node.status().config.is_none());

        apply(&node.host, "127.0.0.1", "worker.yaml").ok();
        wait_until("it has the config", || node.status().config.is_some());
        assert_has(
            &node.status().config.as_ref().unwrap().text,
            "clusterName: other",
        );
    });
}
