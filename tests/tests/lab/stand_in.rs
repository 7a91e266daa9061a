//! The Talos stand-in by itself, with real talosctl and kubectl as its judges and no hub.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_lab::talos::NodeEvent::{Applied, Healthy, Rebooted, Upgraded};
use postern_lab::talos::{Hold, TalosNode};
use postern_lab::{BALANCER, Host, Lab, Output, lab_test, wait_until};
use postern_talos::{Signer, yaml};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose};

use crate::assert_has;
use crate::clusters::{KUBERNETES, wait_for_output};

const VIP: &str = "10.20.8.10";

/// A machine with `controlplane.yaml`, `worker.yaml` and an admin's `talosconfig`.
pub fn desk(lab: &mut Lab, endpoint: &str, options: &str) -> Host {
    let desk = lab.machine();
    desk.sh(&format!(
        "talosctl gen config lab https://{endpoint}:6443 --additional-sans {endpoint} --kubernetes-version 1.34.1 --with-docs=false \
         --with-examples=false --install-image registry.example.com/installer:v1.12.3 {options}"
    ))
    .ok();
    desk
}

pub fn configure(desk: &Host, node: TalosNode, file: &str) -> TalosNode {
    node.status().has_images = true;
    desk.sh(&format!(
        "talosctl apply-config --insecure --nodes {} --file {file}",
        node.host.address
    ))
    .ok();
    node
}

fn talosctl(desk: &Host, through: &TalosNode, to: &TalosNode, arguments: &str) -> Output {
    desk.sh(&format!(
        "talosctl --talosconfig talosconfig -e {} -n {} {arguments}",
        through.host.address, to.host.address
    ))
}

fn wait_for_voters(desk: &Host, node: &TalosNode, count: usize) {
    let voters = || {
        talosctl(desk, node, node, "etcd members")
            .stdout
            .matches("false")
            .count()
    };
    wait_until(&format!("etcd has {count} voters"), || voters() == count);
}

pub fn bootstrap(desk: &Host, node: &TalosNode) {
    wait_until("it takes a bootstrap", || {
        talosctl(desk, node, node, "bootstrap").succeeded()
    });
}

/// A CA of the config, and a client's certificate and key from it, each as base64 of PEM.
fn issue(desk: &Host, ca: &str, group: &str) -> [String; 3] {
    let config =
        &yaml::parse(&fs::read_to_string(desk.path("controlplane.yaml")).unwrap()).unwrap()[0];
    let [ca, ca_key] = ["crt", "key"].map(|part| config.text_at(&format!("{ca}.{part}")).unwrap());
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::OrganizationName, group);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let (certificate, key) = Signer::new(ca, ca_key).unwrap().sign(&params).unwrap();
    [
        ca.into(),
        BASE64_STANDARD.encode(certificate.pem()),
        BASE64_STANDARD.encode(key.serialize_pem()),
    ]
}

pub fn log_in_to_kubernetes(desk: &Host) {
    let [ca, certificate, key] = issue(desk, "cluster.ca", "system:masters");
    desk.sh(&format!(
        "kubectl config set-cluster lab --server https://{BALANCER}:6443 --tls-server-name kubernetes.default.svc
         kubectl config set clusters.lab.certificate-authority-data {ca}
         kubectl config set users.admin.client-certificate-data {certificate}
         kubectl config set users.admin.client-key-data {key}
         kubectl config set-context lab --cluster lab --user admin --namespace kube-system
         kubectl config use-context lab"
    ))
    .ok();
}

#[test]
fn real_control_planes_form_a_cluster_behind_the_balancer_and_start_cold() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start_balancer();
        let hosts = format!(
            "machine: {{network: {{extraHostEntries: [{{ip: {BALANCER}, aliases: [api.lab]}}]}}}}"
        );
        let notes = "{apiVersion: v1, kind: ConfigMap, metadata: {name: notes}, data: {a: b}}";
        let manifest = format!("{{name: notes, contents: {notes:?}}}");
        let cluster =
            format!("cluster: {{network: {{cni: {{name: none}}}}, inlineManifests: [{manifest}]}}");
        let desk = desk(
            lab,
            "api.lab",
            &format!(
                "--additional-sans {BALANCER} --config-patch '{hosts}' --config-patch-control-plane '{cluster}'"
            ),
        );
        let nodes = [
            "controlplane.yaml",
            "controlplane.yaml",
            "controlplane.yaml",
            "worker.yaml",
        ]
        .map(|file| configure(&desk, TalosNode::boot("", lab.machine(), ""), file));
        let [first, second, third, worker] = &nodes;

        wait_for_output("v1.12.3", || talosctl(&desk, first, worker, "version"));
        assert_has(&talosctl(&desk, first, first, "services").ok(), "Preparing");
        bootstrap(&desk, first);
        wait_for_voters(&desk, third, 3);
        nodes.iter().for_each(TalosNode::wait_until_healthy);
        let cluster_id = first.status().etcd_cluster_id;
        assert_eq!(third.status().etcd_cluster_id, cluster_id);
        assert_has(
            &talosctl(&desk, first, second, "bootstrap").stderr,
            "AlreadyExists",
        );
        assert_has(
            &talosctl(&desk, worker, first, "version").stderr,
            "no request forwarding",
        );

        log_in_to_kubernetes(&desk);
        let kubectl = |arguments: &str| desk.sh(&format!("kubectl {arguments}"));
        wait_until("all have registered", || {
            kubectl("get nodes").stdout.matches("v1.34.1").count() == 4
        });
        wait_until("the mirror pods are ready", || {
            kubectl("get pods").stdout.matches("1/1").count() == 6
        });
        wait_for_output("manager: talos", || {
            kubectl("get configmap notes -n default -o yaml --show-managed-fields")
        });
        wait_for_output("kube-proxy:v1.34.1", || kubectl("get daemonsets -o wide"));
        let pod = format!("kube-apiserver-{}", second.host.name);
        assert_eq!(
            kubectl(&format!("logs -f {pod} | head -n 3")).stdout,
            "line 1\nline 2\nline 3\n"
        );
        assert_eq!(
            desk.sh(&format!(
                "seq 50000 | kubectl exec -i {pod} -- cat | tail -n 1"
            ))
            .ok(),
            "50000\n"
        );
        first.start_controller_manager();
        wait_for_output("configmaps", || kubectl("get clusterrole view -o yaml"));

        assert_has(&kubectl("get nodes").ok(), "NotReady");
        kubectl(
            "get daemonset kube-proxy -o yaml | sed s/kube-proxy/cilium/ | kubectl create -f -",
        )
        .ok();
        wait_until("all are ready", || {
            kubectl("get nodes").stdout.matches(" Ready").count() == 4
        });

        let next = "machine: {kubelet: {image: k8s.io/k:v1.35.0}}\ncluster: {apiServer: {image: k8s.io/a:v1.35.0}}";
        desk.sh(&format!(
            "talosctl machineconfig patch controlplane.yaml -o next.yaml -p '{next}'"
        ))
        .ok();
        talosctl(&desk, first, second, "apply-config --file next.yaml").ok();
        wait_for_output("v1.35.0", || kubectl("get nodes"));
        wait_for_output("k8s.io/a:v1.35.0", || {
            kubectl(&format!("get pod {pod} -o yaml"))
        });
        talosctl(&desk, second, first, "reboot --wait=false").ok();
        wait_until("it has booted again", || first.status().boots == 2);
        first.wait_until_healthy();

        nodes.iter().for_each(TalosNode::power_off);
        nodes.iter().for_each(TalosNode::power_on);
        wait_for_output("cilium", || kubectl("get daemonsets"));
        wait_for_output("v1.12.3", || talosctl(&desk, third, worker, "version"));
        assert_eq!(first.status().etcd_cluster_id, cluster_id);
    });
}

#[test]
fn light_nodes_install_from_an_iso_share_a_virtual_ip_and_obey_roles_and_faults() {
    lab_test(&["talosctl"], |lab| {
        let vip = format!(
            "machine: {{network: {{interfaces: [{{interface: eth0, vip: {{ip: {VIP}}}}}]}}}}"
        );
        let desk = desk(lab, VIP, &format!("--config-patch-control-plane '{vip}'"));
        let nodes = [1, 2, 3].map(|number| {
            let link = format!("{{addresses: [10.20.8.2{number}/24], gateway4: 10.20.8.1}}");
            fs::write(
                desk.path("network-config"),
                format!("version: 2\nethernets: {{eth0: {link}}}"),
            )
            .unwrap();
            fs::write(
                desk.path("meta-data"),
                format!("local-hostname: cp{number}"),
            )
            .unwrap();
            fs::write(desk.path("user-data"), "").unwrap();
            lab.boot_nocloud(&format!("vm{number}"), &desk.path(""))
        });
        nodes[0].status().fails_install = true;
        let [first, second, third] = nodes.map(|node| configure(&desk, node, "controlplane.yaml"));
        wait_until("the install has failed", || first.status().boots == 2);
        assert!(first.status().config.is_none());
        first.status().fails_install = false;
        wait_until("it is in maintenance", || {
            first.host.sh("ss -Hltn | grep 50000").succeeded()
        });
        let first = configure(&desk, first, "controlplane.yaml");
        wait_for_output("v1.12.3", || talosctl(&desk, &first, &first, "version"));

        first.status().holds_bootstrap = Some(Hold::Before);
        let call = format!(
            "exec talosctl --talosconfig talosconfig -e {0} -n {0} bootstrap",
            first.host.address
        );
        let caller = desk.start("bootstrap", desk.command("sh").args(["-c", &call]));
        wait_until("the call has come", || first.status().bootstrap_calls == 1);
        drop(caller);
        bootstrap(&desk, &second);
        wait_for_voters(&desk, &third, 3);
        first.status().holds_bootstrap = None;
        assert_eq!(
            [&first, &second].map(|node| node.status().bootstraps),
            [0, 1]
        );

        let holds_vip = |node: &TalosNode| node.host.sh("ip address").ok().contains(VIP);
        assert_eq!(
            [&first, &second, &third].map(holds_vip),
            [false, true, false]
        );
        let worker = configure(&desk, TalosNode::boot("", lab.machine(), ""), "worker.yaml");
        wait_for_output("v1.12.3", || talosctl(&desk, &first, &worker, "version"));
        second.power_off();
        worker.reboot();
        wait_for_output("v1.12.3", || talosctl(&desk, &first, &worker, "version"));
        let upgrade = |to| {
            talosctl(
                &desk,
                &first,
                to,
                "upgrade --wait=false --image quay.io/installer:v1.13.0",
            )
        };
        assert_has(&upgrade(&third).stderr, "is not healthy");

        let seen = lab.journal().len();
        upgrade(&worker).ok();
        wait_for_output("v1.13.0", || talosctl(&desk, &first, &worker, "version"));
        worker.wait_until_healthy();
        desk.sh("talosctl machineconfig patch worker.yaml -o next.yaml -p 'machine: {env: {BAD: luck}}'").ok();
        worker.status().breaks_on = Some("BAD: luck");
        assert_has(
            &talosctl(&desk, &first, &worker, "apply-config --file next.yaml").stderr,
            "Mode Reboot",
        );
        wait_for_output("Failed", || talosctl(&desk, &first, &worker, "services"));
        let happened: Vec<_> = lab
            .journal()
            .drain(seen..)
            .map(|(_, happening)| happening)
            .collect();
        assert_eq!(happened, [Upgraded, Rebooted, Healthy, Applied, Rebooted]);

        third.power_off();
        third.status().has_images = false;
        third.status().gives_up = true;
        third.power_on();
        wait_for_output("Failed to run pre stage: failed to pull image", || {
            talosctl(&desk, &first, &third, "services")
        });

        let [ca, certificate, key] = issue(&desk, "machine.ca", "os:reader");
        let reader = format!(
            "context: lab\ncontexts: {{lab: {{ca: {ca}, crt: {certificate}, key: {key}}}}}"
        );
        fs::write(desk.path("talosconfig"), reader).unwrap();
        talosctl(&desk, &first, &third, "version").ok();
        assert_has(
            &talosctl(&desk, &first, &third, "reboot --wait=false").stderr,
            "PermissionDenied",
        );
    });
}
