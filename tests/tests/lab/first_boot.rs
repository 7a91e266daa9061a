//! What a real Talos node does on its way to health, and what Kubernetes lets it do.

use postern_lab::aws::Launch;
use postern_lab::{lab_test, wait_until};

use crate::assert_has;
use crate::clusters::*;
use crate::groups::start_real;

#[test]
fn a_kubelet_that_keeps_crashing_is_never_healthy_and_its_error_is_shown_in_words() {
    lab_test(&KUBERNETES, |lab| {
        start_real(lab, &unattended());
        let _control = control_planes(lab, 1);
        let worker = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        worker.status().flaps = true;

        let cause = "kubelet is crashing (it exited: command failed: no \"cpuset\" cgroup)";
        wait_for_health(
            lab,
            "prod",
            &[
                "1 of 2 configured and healthy",
                "starting the kubelet for ",
                cause,
            ],
        );
        wait_for_output(cause, || lab.cli("nodes list"));
        let history = || lab.cli(&format!("nodes show {}", worker.id));
        assert!(!history().ok().contains("for the first time"));

        worker.status().flaps = false;
        worker.reboot();
        wait_for_output("for the first time", history);
    });
}

#[test]
fn a_worker_gets_the_labels_and_taints_that_its_kubelet_may_not_set_and_loses_them_again() {
    lab_test(&KUBERNETES, |lab| {
        let marks = "labels: {tier: general, node-role.kubernetes.io/worker: ''}\n    taints: {gpu: 'true:NoSchedule'}";
        start_real(lab, &unattended().replace("labels: {tier: general}", marks));
        let _control = control_planes(lab, 1);
        let worker = lab
            .scale_up("prod", "workers", &Launch::group("prod-workers"), 1)
            .remove(0);
        let node = || {
            kubectl(
                lab,
                &format!(
                    "get node {} -o jsonpath={{.metadata.labels}}{{.spec.taints}}",
                    worker.id
                ),
            )
        };

        for mark in [
            r#""node-role.kubernetes.io/worker":"""#,
            r#""tier":"general""#,
            r#""node.kubernetes.io/instance-type":"m6i.large""#,
            r#"{"effect":"NoSchedule","key":"gpu","value":"true"}"#,
        ] {
            wait_for_output(mark, node);
        }

        kubectl(lab, &format!("taint node {} own=a:NoExecute", worker.id)).ok();
        lab.apply(&unattended()).ok();
        wait_until("both are gone", || {
            !node().ok().contains("gpu") && !node().ok().contains("node-role")
        });
        assert_has(&node().ok(), r#""key":"own""#);
    });
}

#[test]
fn a_new_cluster_pulls_what_each_talos_needs_and_has_no_way_to_a_registry() {
    lab_test(&[], |lab| {
        lab.start(&unattended());
        let control = control_planes(lab, 1).remove(0);
        control.wait_until_healthy();

        wait_for_output("ghcr.io/siderolabs/kubelet:v1.34.3", || lab.cli("flows"));
        control
            .host
            .curl("http://198.18.0.1:5000/v2/gcr.io/etcd-development/etcd/manifests/v3.6.5")
            .ok();
        for registry in ["ghcr.io", "registry.k8s.io", "gcr.io"] {
            assert_has(
                &control.host.curl(&format!("https://{registry}/")).stderr,
                "Could not resolve",
            );
        }
    });
}
