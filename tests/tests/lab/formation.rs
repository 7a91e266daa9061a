//! From an empty hub to a cluster, once and only once.

use std::fs;

use postern_lab::aws::Launch;
use postern_lab::talos::{Hold, TalosNode};
use postern_lab::{DIR, eventually, lab_test, wait_until};

use crate::clusters::*;
use crate::{assert_has, stand_in};

/// As much of a rendered chart as Postern and the stand-in read.
const CILIUM: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: cilium-config, namespace: kube-system}
data: {devices: eth+, enable-host-legacy-routing: 'true'}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cilium, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: cilium}}
  template:
    metadata: {labels: {k8s-app: cilium}}
    spec: {containers: [{name: agent, image: quay.io/cilium/cilium:v1.18.4}]}
";

#[test]
fn the_aws_example_forms_by_itself_is_reached_through_the_hub_and_starts_cold_without_it() {
    lab_test(&KUBERNETES, |lab| {
        let file = example("aws-cilium");
        write("manifests/cilium.yaml", CILIUM);
        lab.real_control_planes();
        lab.start_balancer();
        lab.start_hub();
        let applied = lab.apply(&file);
        assert_eq!((applied.code, &*applied.stderr), (Some(0), ""));
        lab.start_gateway(&[]);

        let mut nodes = control_planes(lab, 3);
        nodes.extend(lab.scale_up("prod", "general", &Launch::group("prod-general"), 1));
        nodes.extend(lab.scale_up("prod", "batch", &Launch::group("prod-batch"), 1));
        wait_for_health(
            lab,
            "prod",
            &[
                "3 pending",
                "not bootstrapped",
                "it waits for `postern nodes approve i-",
            ],
        );
        lab.cli(&format!(
            "nodes approve {} {} {}",
            nodes[0].id, nodes[1].id, nodes[2].id
        ))
        .ok();
        wait_until("all have their configs", || {
            lab.cli("nodes list").ok().matches("configured").count() == 5
        });
        let waited = lab.cli("health prod --wait 5m");
        assert_has(&waited.stderr, "s  etcd: ");
        assert_eq!(
            waited.ok().split_once("backups     ok").unwrap().0,
            "nodes       ok   5 of 5 configured and healthy\n\
             groups      ok   5 of 5 instances are nodes in service\n\
             etcd        ok   3 of 3 members healthy, with quorum\n\
             kubernetes  ok   API up on 3 of 3 control planes\n\
             ready       ok   5 of 5 nodes Ready\n\
             rollout     ok   nothing to change\n\
             egress      ok   1 of 1 gateways ready, 5 of 5 tunnels up\n"
        );
        assert_one_cluster(&nodes[..3]);
        assert!(
            lab.cli("flows").ok().contains("registry.k8s.io"),
            "the images came through the tunnel"
        );

        let watch = lab.start_cli(
            "watch",
            "connect prod -- kubectl get configmaps --namespace batch --watch",
        );
        kubectl(lab, "create configmap first --namespace batch").ok();
        watch.wait_for_log("first");
        kubectl(lab, "create configmap second --namespace batch").ok();
        watch.wait_for_log("second");
        assert_has(
            &kubectl(lab, "get nodes --selector tier=batch").ok(),
            &nodes[4].id,
        );
        assert_has(
            &lab.cli("connect prod -- talosctl version").ok(),
            "Tag:         v1.12.6",
        );
        assert_has(
            &lab.cli(&format!(
                "connect prod -- talosctl -n {} services",
                nodes[3].id
            ))
            .ok(),
            "kubelet",
        );
        let members = lab.cli("connect prod -- talosctl etcd members").ok();
        nodes[..3]
            .iter()
            .for_each(|node| assert_has(&members, &node.id));

        // Whichever the hub would try first, it is dead for one of these.
        for dead in &nodes[..2] {
            dead.power_off();
            wait_for_output("second", || {
                kubectl(lab, "get configmaps --namespace batch")
            });
            assert_has(&lab.cli("connect prod -- talosctl version").ok(), "Server:");
            wait_for_health(
                lab,
                "prod",
                &["2 of 3 members healthy, with quorum", "API up on 2 of 3"],
            );
            dead.power_on();
            wait_for_health(lab, "prod", &["3 of 3 members healthy", "API up on 3 of 3"]);
        }

        (lab.hub, lab.gateway) = (None, None);
        nodes.iter().for_each(TalosNode::power_off);
        nodes.iter().for_each(TalosNode::power_on);
        let desk = lab.machine();
        fs::write(
            desk.path("controlplane.yaml"),
            &nodes[0].status().config.as_ref().unwrap().text,
        )
        .unwrap();
        stand_in::log_in_to_kubernetes(&desk);
        nodes.iter().for_each(TalosNode::wait_until_healthy);
        wait_for_output("second", || {
            desk.sh("kubectl get configmaps --namespace batch")
        });
        desk.sh("kubectl create configmap third --namespace batch")
            .ok();
        assert_one_cluster(&nodes[..3]);
    });
}

#[test]
fn three_control_planes_make_one_cluster_though_the_hub_is_killed_at_each_step() {
    lab_test(&["etcd", "kube-apiserver"], |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        lab.start(&unattended());
        let nodes = held_control_planes(lab, 3);
        let hold = |at| {
            nodes
                .iter()
                .for_each(|node| node.status().holds_bootstrap = at)
        };
        let calls = || {
            nodes
                .iter()
                .map(|node| node.status().bootstrap_calls)
                .collect::<Vec<_>>()
        };

        lab.hub
            .as_ref()
            .unwrap()
            .wait_for_log("chosen: to start etcd");
        lab.kill_hub();
        let before = calls().iter().sum::<usize>();
        lab.start_hub();

        wait_until("a call is on its way", || {
            calls().iter().sum::<usize>() > before
        });
        lab.kill_hub();
        let chosen = &nodes[calls().iter().position(|count| *count > 0).unwrap()];
        lab.start_hub();

        // The hub stays down after the next kill, and a node that lacks its config then cannot join.
        wait_until("each has its config", || {
            nodes.iter().all(|node| node.status().config.is_some())
        });
        hold(Some(Hold::After));
        wait_until("it is carried out, and not answered", || {
            chosen.status().bootstraps == 1
        });
        lab.kill_hub();
        hold(None);
        // The others join an etcd that the hub has never heard of, and are the first that it hears from.
        nodes.iter().for_each(TalosNode::wait_until_healthy);
        chosen.power_off();
        lab.start_hub();

        lab.hub.as_ref().unwrap().wait_for_log("cluster formed");
        lab.kill_hub();
        chosen.power_on();
        lab.start_hub();
        wait_for_health(lab, "prod", &["3 of 3 members healthy", "API up on 3 of 3"]);
        assert_one_cluster(&nodes);
        assert_eq!(
            calls().iter().filter(|count| **count > 0).count(),
            1,
            "only one was ever asked"
        );
    });
}

#[test]
fn another_node_is_chosen_only_once_the_first_is_known_to_be_gone() {
    lab_test(&["talosctl"], |lab| {
        lab.start(&unattended());
        let first = held_control_planes(lab, 1).remove(0);
        wait_until("it is asked", || first.status().bootstrap_calls > 0);
        first.power_off();
        lab.kill_hub();
        lab.start_hub();

        let others = control_planes(lab, 2);
        others.iter().for_each(TalosNode::wait_until_healthy);
        wait_for_health(
            lab,
            "prod",
            &[&format!("{} is chosen to start etcd, but", first.id)],
        );
        let by_hand = lab.cli(&format!(
            "connect prod -- talosctl -n {} bootstrap",
            others[0].id
        ));
        assert_has(&by_hand.stderr, "a second call would make a second one");
        assert!(others.iter().all(|node| node.status().bootstrap_calls == 0));

        lab.aws.terminate(&first.id);
        assert_one_cluster(&others);
    });
}

#[test]
fn an_imported_cluster_gains_a_control_plane_and_is_never_bootstrapped() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        let hosts = "machine: {network: {extraHostEntries: [{ip: 10.20.0.10, aliases: [api.prod.internal]}]}}";
        postern_lab::Output::of(
            std::process::Command::new("talosctl")
                .args(["gen", "secrets"])
                .current_dir(DIR),
        )
        .ok();
        let options = format!("--with-secrets {DIR}/secrets.yaml --config-patch '{hosts}'");
        let desk = stand_in::desk(lab, "api.prod.internal", &options);
        let old = stand_in::configure(
            &desk,
            TalosNode::boot("", lab.machine(), ""),
            "controlplane.yaml",
        );
        stand_in::bootstrap(&desk, &old);
        stand_in::log_in_to_kubernetes(&desk);
        wait_for_output(&old.host.name, || desk.sh("kubectl get nodes"));
        desk.sh("kubectl create configmap heirloom").ok();
        let old_config = old.status().config.clone().unwrap().text;

        lab.start_hub();
        write("cluster.yaml", unattended());
        assert_has(
            &lab.cli("apply -f cluster.yaml --secrets secrets.yaml").ok(),
            "is never bootstrapped",
        );
        assert_has(
            &lab.cli("apply -f cluster.yaml --secrets secrets.yaml --new")
                .stderr,
            "--new is too late",
        );
        lab.start_gateway(&[]);

        // With nobody to join, a new control plane looks just like the first of a new cluster.
        old.power_off();
        let new = control_planes(lab, 1).remove(0);
        wait_for_health(lab, "prod", &["etcd is preparing"]);
        old.power_on();
        wait_for_health(
            lab,
            "prod",
            &[
                "2 of 2 members healthy",
                "kubernetes  ok",
                "nothing to change",
            ],
        );

        assert_has(
            &kubectl(lab, "get configmaps --namespace kube-system").ok(),
            "heirloom",
        );
        assert_has(&kubectl(lab, "get nodes").ok(), &old.host.name);
        assert_has(
            &kubectl(lab, "get daemonsets --all-namespaces -o wide").ok(),
            "kube-proxy:v1.34.1",
        );
        assert_eq!(new.status().bootstrap_calls, 0);
        assert_eq!(old.status().config.clone().unwrap().text, old_config);
        assert_one_cluster(&[old, new]);
    });
}

#[test]
fn imported_secrets_start_a_cluster_when_they_are_said_to_be_new() {
    lab_test(&["talosctl"], |lab| {
        lab.start_hub();
        let desk = lab.machine();
        desk.sh("talosctl gen secrets").ok();
        write("cluster.yaml", unattended());
        lab.cli(&format!(
            "apply -f cluster.yaml --new --secrets {}",
            desk.path("secrets.yaml").display()
        ))
        .ok();
        lab.start_gateway(&[]);
        let nodes = control_planes(lab, 1);
        assert_one_cluster(&nodes);

        let address = nodes[0].host.address;
        desk.sh(&format!(
            "talosctl gen config prod https://api.prod.internal:6443 --with-secrets secrets.yaml
             talosctl --talosconfig talosconfig -e {address} -n {address} etcd members"
        ))
        .ok();
    });
}

#[test]
fn a_stuck_node_says_why_and_is_rebooted_once_the_cause_is_gone() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start(&unattended().replace("egress:", "egress:\n  talosPreset: false"));
        let node = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        node.status().gives_up = true;
        wait_for_health(lab, "prod", &["once a control plane answers on TCP 50001"]);
        lab.start_balancer();
        let _control = control_planes(lab, 1);
        wait_for_health(
            lab,
            "prod",
            &[
                &format!("{}: pulling images for ", node.id),
                "kubelet is failed",
                "denies it registry.k8s.io",
            ],
        );
        let waited = lab.cli("health prod --wait 3s");
        assert_eq!((waited.code, node.status().boots), (Some(1), 1));
        assert_has(
            &lab.cli(&format!("nodes logs {}", node.id)).ok(),
            " is up at ",
        );

        node.status().gives_up = false;
        lab.apply(&unattended()).ok();
        node.wait_until_healthy();
        assert_eq!(node.status().boots, 2);
        let history = eventually("the hub has seen it", || {
            Some(lab.cli(&format!("nodes show {}", node.id)).ok())
                .filter(|shown| shown.contains("for the first time"))
        });
        assert_has(&history, "its services had given up");
    });
}
