//! Machines off AWS that the cluster file names.

use postern_lab::{lab_test, wait_until};

use crate::assert_has;
use crate::clusters::*;

#[test]
fn the_proxmox_example_forms_a_cluster_by_tokens_with_no_aws() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start(&example("proxmox"));
        wait_for_health(
            lab,
            "home",
            &["0 of 8", "worker05: it is in the file, and has not joined"],
        );
        let names = (1..=3)
            .map(|n| format!("control0{n}"))
            .chain((1..=5).map(|n| format!("worker0{n}")));
        let nodes: Vec<_> = names.map(|name| boot_named(lab, &name)).collect();

        assert_has(
            &lab.cli("health home --no-cni --wait 5m").ok(),
            "8 of 8 configured and healthy",
        );
        let report = wait_for_health(
            lab,
            "home",
            &[
                "API up on 3 of 3",
                "worker05: container runtime network not ready",
            ],
        );
        assert_has(&report, "ready       NO   0 of 8 nodes Ready");
        assert_eq!(lab.cli("health home").code, Some(1));
        assert_one_cluster(&nodes[..3]);
        assert!(
            nodes.iter().all(|node| node.status().boots == 2),
            "each installs, and boots from its disk"
        );
        assert_eq!(
            nodes
                .iter()
                .filter(|node| node.host.sh("ip address").ok().contains(" 10.20.8.10/"))
                .count(),
            1
        );
        let has_own_patch = |node: &&postern_lab::talos::TalosNode| {
            node.status()
                .config
                .as_ref()
                .unwrap()
                .text
                .contains("vm.nr_hugepages")
        };
        assert_eq!(
            nodes
                .iter()
                .filter(has_own_patch)
                .map(|node| &node.host.name)
                .collect::<Vec<_>>(),
            ["worker05"]
        );

        let kubectl = |arguments: &str| lab.cli(&format!("connect home -- kubectl {arguments}"));
        let in_zone = || kubectl("get nodes --selector topology.kubernetes.io/zone=pve3 -o name");
        wait_for_output("node/control03\nnode/worker03\n", in_zone);
        assert_has(
            &kubectl("get storageclasses").ok(),
            "kubernetes.io/no-provisioner",
        );
        assert_eq!(kubectl("get daemonsets --all-namespaces -o name").ok(), "");
        let cloud = lab.aws.cloud();
        assert_eq!((cloud.metadata_calls, cloud.lookups.len()), (0, 0));
    });
}

#[test]
fn a_machine_whose_install_failed_is_pending_again() {
    lab_test(&[], |lab| {
        lab.start(&example("proxmox").replace("approval: auto\n    interface", "interface"));
        let node = boot_named(lab, "worker01");
        node.status().fails_install = true;
        let first = lab.wait_for_node("worker01", "pending");
        lab.cli("nodes approve worker01").ok();
        wait_until("the install has failed", || node.status().boots == 2);
        node.status().fails_install = false;

        let second = lab.wait_for_node("worker01", "pending");
        assert_eq!(
            (lab.list("nodes list").len(), &second["id"]),
            (1, &first["id"])
        );
        assert_ne!(second["fingerprint"], first["fingerprint"]);
        assert_has(
            second["reason"].as_str().unwrap(),
            "it has come back with another key",
        );
        lab.cli("nodes approve worker01").ok();
        node.wait_until_healthy();
        lab.wait_for_node("worker01", "configured");
    });
}

#[test]
fn an_install_that_waits_for_a_denied_registry_says_so_and_goes_on_once_it_is_allowed() {
    lab_test(&[], |lab| {
        let file = example("proxmox");
        lab.start_hub();
        let warning = lab
            .apply(&file.replace("egress:", "egress:\n  talosPreset: false"))
            .stderr;
        assert_has(&warning, "no rule covers the image registry.example.com/");
        lab.start_gateway(&[]);
        let node = boot_named(lab, "control01");
        wait_for_health(
            lab,
            "home",
            &[
                "control01: installing for ",
                "the egress policy denies it registry.example.com",
            ],
        );
        wait_for_output("denies it registry.example.com", || lab.cli("nodes list"));
        assert_eq!(
            lab.json("nodes show control01")["stage"]["name"],
            "installing"
        );
        lab.apply(&file).ok();
        assert_one_cluster(&[node]);
    });
}

#[test]
fn a_name_stays_its_machines_while_that_is_away() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start(&example("proxmox"));
        let (_control, node) = (boot_named(lab, "control01"), boot_named(lab, "worker01"));
        wait_for_output("for the first time", || lab.cli("nodes show worker01"));
        let record = lab.wait_for_node("worker01", "configured");
        node.power_off();
        lab.kill_hub();
        lab.start_hub();

        let pool = "--cluster home --pool workers";
        assert_has(
            &lab.cli(&format!("tokens create {pool} --node worker1"))
                .stderr,
            "did you mean `worker01`?",
        );
        let token = lab.token(&format!("{pool} --node worker01"));
        let user_data = lab.cli(&format!("user-data {pool} --token {token}")).ok();
        let twin = postern_lab::talos::TalosNode::boot("", lab.machine(), &user_data);
        lab.wait_for_refusal("node worker01, which is in use");
        node.power_on();
        assert!(twin.status().config.is_none());
        assert_eq!(
            lab.wait_for_node("worker01", "configured")["fingerprint"],
            record["fingerprint"]
        );
    });
}

#[test]
fn the_metal_platform_gets_its_user_data_and_address_as_kernel_arguments() {
    lab_test(&["zstd"], |lab| {
        lab.start_hub();
        lab.apply(&example("proxmox")).ok();
        let pool = "--cluster home --pool workers";
        let flags = format!(
            "{pool} --token {}",
            lab.token(&format!("{pool} --node worker02"))
        );
        let arguments = lab.cli(&format!("user-data {flags} --metal")).ok();
        let (inline, address) = arguments.trim_end().split_once(' ').unwrap();
        assert_eq!(
            address,
            "ip=10.20.8.22::10.20.8.1:255.255.255.0:worker02:eth0:off"
        );
        let packed = inline.strip_prefix("talos.config.inline=").unwrap();
        let unpacked = lab
            .machine()
            .sh(&format!("echo {packed} | base64 -d | zstd -d"))
            .ok();
        assert_eq!(unpacked, lab.cli(&format!("user-data {flags}")).ok());
    });
}
