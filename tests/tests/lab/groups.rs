//! Clusters that follow their Auto Scaling groups.

use postern_cloud::{Cloud as _, InstanceRecord, Power, Provider, Scope, Stage};
use postern_lab::aws::Lifecycle;
use postern_lab::aws::moto::Moto;
use postern_lab::talos::TalosNode;
use postern_lab::{Lab, eventually, lab_test, wait_until};
use serde_json::json;

use crate::clusters::*;
use crate::{AWS, assert_has};

const NO_CNI: &str = "patches: [{cluster: {network: {cni: {name: none}}}}]\n";

pub fn with_replacements() -> String {
    AWS.replace(
        "asg: prod-control",
        "asg: prod-control\n    approval: replacements",
    )
}

pub fn start_real(lab: &mut Lab, file: &str) {
    lab.real_control_planes();
    lab.start_balancer();
    lab.start(file);
}

/// Creates a pod on `node` and marks it ready, since the lab has no scheduler and no real kubelet.
pub fn run_pod(lab: &Lab, name: &str, node: &TalosNode) {
    let spec = json!({"nodeName": node.id, "terminationGracePeriodSeconds": 0});
    kubectl(
        lab,
        &format!(
            "run {name} --image web --labels app=web --overrides {}",
            json!({"spec": spec})
        ),
    )
    .ok();
    let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    kubectl(
        lab,
        &format!("patch pod {name} --subresource status --patch {status}"),
    )
    .ok();
}

/// What happened to a node, in order.
fn timeline(lab: &Lab, node: &str) -> String {
    let events = lab.json(&format!("nodes show {node}"))["events"].take();
    events
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["action"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(", ")
}

#[test]
fn a_cluster_forms_through_hooks_scales_within_its_budgets_and_heals_a_dead_control_plane() {
    lab_test(&KUBERNETES, |lab| {
        start_real(lab, &(with_replacements() + NO_CNI));
        let (control, workers) = (
            lab.group("prod-control", 3, 3, true),
            lab.group("prod-workers", 0, 2, true),
        );
        wait_until("the hooks are kept alive", || {
            control
                .instances()
                .iter()
                .filter(|it| it.heartbeats > 0)
                .count()
                == 3
        });
        approve_first(lab, &control, 3);
        let groups = [&control, &workers];
        assert_settles(lab, &groups, 5);
        assert!(
            groups
                .iter()
                .flat_map(|group| group.instances())
                .all(|instance| instance.completions == ["CONTINUE"])
        );
        assert_has(&lab.cli("health prod").stdout, "0 of 5 nodes Ready");
        kubectl(lab, "create configmap early").ok();
        assert_eq!(
            lab.list("audit --action kubectl").pop().unwrap()["detail"],
            "POST /api/v1/namespaces/default/configmaps: 201 Created"
        );

        workers.set_desired(10);
        assert_settles(lab, &groups, 13);
        let all = workers.nodes();
        control.nodes()[2].start_controller_manager();
        (0..2).for_each(|number| run_pod(lab, &format!("old{number}"), &all[number]));
        kubectl(
            lab,
            "create poddisruptionbudget web --selector app=web --min-available 1",
        )
        .ok();
        wait_for_output("1", || {
            kubectl(
                lab,
                "get poddisruptionbudget web -o jsonpath={.status.disruptionsAllowed}",
            )
        });

        workers.set_desired(3);
        wait_for_health(
            lab,
            "prod",
            &["1 to leave", "would violate the pod's disruption budget"],
        );
        wait_until("six have gone", || workers.nodes().len() == 4);
        assert_eq!(kubectl(lab, "get pods -o name").ok().lines().count(), 1);
        assert_eq!(
            kubectl(lab, "get nodes")
                .ok()
                .matches("SchedulingDisabled")
                .count(),
            1
        );
        run_pod(lab, "new", &all[9]);
        assert_settles(lab, &groups, 6);
        assert_eq!(kubectl(lab, "get pods -o name").ok(), "pod/new\n");
        assert_eq!(
            timeline(lab, &all[0].id),
            "launched, enrolled, approved, config released, configured, healthy, launch hook completed, \
             leaving, drained, Node deleted, gone, terminate hook completed"
        );

        let victim = control.nodes()[0].clone();
        control.kill(&victim.id);
        let heir = eventually("it is replaced", || control.nodes().get(2).cloned());
        assert_eq!(heir.host.address, victim.host.address);
        assert_settles(lab, &groups, 6);
        assert_has(
            &lab.cli(&format!("nodes show {}", heir.id)).ok(),
            &format!("it takes the place of {}", victim.id),
        );
        let members = lab.cli("connect prod -- talosctl etcd members").ok();
        assert!(
            members.lines().count() == 4
                && members.contains(&heir.id)
                && !members.contains(&victim.id),
            "{members}"
        );
        assert_has(&lab.cli("health prod").stdout, "3 of 3 members healthy");
        assert_has(&kubectl(lab, "get configmaps").ok(), "early");
    });
}

#[test]
#[ignore = "slow: ./dev test --all"]
fn pools_are_replaced_one_node_at_a_time_and_a_spot_notice_is_heeded_with_no_hook() {
    lab_test(&KUBERNETES, |lab| {
        start_real(lab, &with_replacements());
        let (control, workers) = (
            lab.group("prod-control", 3, 3, false),
            lab.group("prod-workers", 1, 2, false),
        );
        approve_first(lab, &control, 3);
        let groups = [&control, &workers];
        assert_settles(lab, &groups, 5);

        let old = control.nodes();
        assert_has(
            &lab.cli(&format!("nodes remove {} --yes", old[0].id)).stderr,
            "would be below its minimum",
        );
        lab.cli("nodes replace --cluster prod --pool control --yes")
            .ok();
        postern_lab::within(
            std::time::Duration::from_secs(400),
            "all three are new",
            || {
                let nodes = control.nodes();
                assert!(
                    nodes.iter().filter(|node| node.status().healthy).count() >= 2,
                    "a second one went too soon"
                );
                nodes
                    .iter()
                    .all(|node| old.iter().all(|old| old.id != node.id))
                    .then_some(())
            },
        );
        assert_settles(lab, &groups, 5);
        assert_has(
            &timeline(lab, &old[1].id),
            "in line to leave, leaving, drained, left etcd, terminating",
        );

        let spot = workers.nodes()[0].clone();
        run_pod(lab, "job", &spot);
        lab.aws.cloud().instance(&spot.id).has_spot_notice = true;
        wait_until("it is terminated", || {
            lab.aws.cloud().instance(&spot.id).lifecycle == Lifecycle::Terminated
        });
        assert_eq!(kubectl(lab, "get pods -o name").ok(), "");
        assert_settles(lab, &groups, 5);

        // A pod that may never go holds it up only until the deadline.
        lab.apply(&(with_replacements() + "rollout: {drain: 5s}\n"))
            .ok();
        run_pod(lab, "stubborn", &workers.nodes()[0]);
        kubectl(
            lab,
            "create poddisruptionbudget web --selector app=web --min-available 1",
        )
        .ok();
        lab.cli(&format!("nodes remove {} --yes", workers.nodes()[0].id))
            .ok();
        assert_settles(lab, &groups, 4);
    });
}

#[test]
fn machines_that_joined_by_a_token_are_removed_dead_or_alive() {
    lab_test(&KUBERNETES, |lab| {
        lab.real_control_planes();
        lab.start(&example("proxmox"));
        let nodes =
            ["control01", "control02", "control03", "worker01"].map(|name| boot_named(lab, name));
        wait_for_health(
            lab,
            "home",
            &[
                "4 of 8 configured",
                "3 of 3 members healthy",
                "API up on 3 of 3",
            ],
        );
        let names = || lab.cli("connect home -- kubectl get nodes -o name");
        wait_for_output("worker01", names);

        nodes[2].power_off();
        wait_for_health(lab, "home", &["2 of 3 members healthy"]);
        lab.cli("nodes remove control02 --yes").ok();
        wait_for_health(
            lab,
            "home",
            &["control02: it is next to leave, but etcd member control03 is not well"],
        );
        lab.cli("nodes keep control02").ok();
        assert_has(
            &lab.cli("nodes replace control03 --yes").stderr,
            "is in no group",
        );

        lab.cli("nodes remove control03 worker01 --yes").ok();
        wait_for_health(
            lab,
            "home",
            &["2 of 8 configured and healthy\n", "2 of 2 members healthy"],
        );
        assert_eq!(names().ok(), "node/control01\nnode/control02\n");
        wait_until("the worker is wiped", || nodes[3].status().config.is_none());
        assert_has(
            &lab.cli("nodes remove --cluster home --pool control --yes")
                .stderr,
            "is the last control plane",
        );
    });
}

#[test]
fn a_launch_is_abandoned_for_cause_and_never_in_a_loop() {
    lab_test(&KUBERNETES, |lab| {
        start_real(
            lab,
            &(AWS.replace("egress:", "egress:\n  talosPreset: false")
                + "rollout: {settle: 1s, timeout: 8s}\n"),
        );
        let (control, workers) = (
            lab.group("prod-control", 0, 1, true),
            lab.group("prod-workers", 0, 0, true),
        );
        let launch = |count: usize| {
            let node = eventually("it is launched", || {
                control
                    .nodes()
                    .pop()
                    .filter(|_| control.instances().len() == count)
            });
            lab.wait_for_node(&node.id, "pending");
            node
        };
        // With no agent, each of these would be like the last.
        workers.set_user_data("");
        workers.set_desired(1);

        lab.cli(&format!("nodes reject {}", launch(1).id)).ok();
        launch(2).reboot();
        let third = launch(3);
        assert!(
            control.instances()[..2]
                .iter()
                .all(|instance| instance.completions == ["ABANDON"])
        );
        assert_has(
            &lab.cli(&format!("nodes show {}", control.instances()[1].id))
                .ok(),
            "it has lost its key",
        );

        lab.cli(&format!("nodes approve {}", third.id)).ok();
        wait_for_health(
            lab,
            "prod",
            &[
                "like the 2 before it, so it is kept",
                "denies it registry.k8s.io",
                "it is not healthy yet",
            ],
        );
        let heartbeats = || [&control, &workers].map(|group| group.instances()[2].heartbeats);
        let before = heartbeats();
        wait_until("both are held", || {
            heartbeats()
                .iter()
                .zip(before)
                .all(|(now, before)| *now > before)
        });
        assert_eq!(
            [&control, &workers].map(|group| group.instances().len()),
            [3, 3]
        );

        lab.apply(AWS).ok();
        wait_until("it goes on", || {
            control.instances()[2].completions == ["CONTINUE"]
        });
    });
}

#[test]
fn only_ec2s_word_removes_a_node_and_the_hub_asks_as_the_clusters_role() {
    lab_test(&[], |lab| {
        lab.aws.cloud().role = Some("arn:aws:iam::111122223333:role/watcher");
        lab.start(&AWS.replace("  region:", "  role: watcher\n  region:"));
        let workers = lab.group("prod-workers", 0, 2, false);
        wait_until("both are configured", || {
            lab.cli("nodes list").ok().matches("configured").count() == 2
        });
        let [silent, dead] = [0, 1].map(|number| workers.nodes()[number].clone());

        lab.aws.cloud().breaks_listings = true;
        lab.aws.cloud().throttle = usize::MAX;
        silent.power_off();
        workers.kill(&dead.id);
        lab.kill_hub();
        lab.start_hub();
        wait_for_health(lab, "prod", &["not listed", "Throttling"]);
        wait_until("EC2 has been asked in vain", || {
            lab.aws.cloud().throttle < usize::MAX - 10
        });
        assert_eq!(lab.cli("nodes list").ok().matches("configured").count(), 2);

        lab.aws.cloud().breaks_listings = false;
        lab.aws.cloud().throttle = 0;
        wait_for_output(&dead.id, || lab.cli("nodes list --gone"));
        assert_eq!(
            lab.json(&format!("nodes show {}", silent.id))["state"],
            "configured"
        );
    });
}

#[test]
fn the_listing_calls_work_against_moto() {
    lab_test(&["moto_server", "aws"], |lab| {
        let moto = Moto::start();
        lab.aws.hand_over_to(&moto);
        let image = moto.aws("ec2 describe-images --owners amazon --query Images[0].ImageId");
        moto.aws(&format!("ec2 create-launch-template --launch-template-name nodes --launch-template-data ImageId={},InstanceType=t3.small", image.as_str().unwrap()));
        let names: Vec<String> = (0..2).map(|number| format!("group{number}")).collect();
        for name in &names {
            moto.aws(&format!(
                "autoscaling create-auto-scaling-group --auto-scaling-group-name {name} --min-size 2 --max-size 3 \
                 --desired-capacity 3 --availability-zones eu-west-1a --launch-template LaunchTemplateName=nodes,Version=1"
            ));
        }
        moto.aws(
            "autoscaling put-lifecycle-hook --auto-scaling-group-name group0 --lifecycle-hook-name postern-launch \
             --lifecycle-transition autoscaling:EC2_INSTANCE_LAUNCHING --heartbeat-timeout 300",
        );

        lab.hub_host.block_on(async {
            let aws = postern_aws::Aws::default();
            let scope = Scope {
                provider: Provider::Aws,
                account: "111122223333".into(),
                region: "eu-west-1".into(),
                resource_group: None,
                role: Some("watcher".into()),
                groups: ["group0", "group1", "absent"].map(Into::into).into(),
            };
            let groups = aws.groups(&scope).await.unwrap();
            let summary: Vec<_> = groups
                .iter()
                .map(|group| {
                    (
                        &*group.name,
                        group.min,
                        group.desired,
                        group.instances.len(),
                    )
                })
                .collect();
            assert_eq!(summary, [("group0", 2, 3, 3), ("group1", 2, 3, 3)]);
            assert_eq!(
                aws.hooks()
                    .unwrap()
                    .list(&scope, &groups[0].name)
                    .await
                    .unwrap()[0]
                    .name,
                "postern-launch"
            );

            let (id, stage) = &groups[0].instances[0];
            let found = aws.instance(&scope, id).await.unwrap().unwrap();
            assert_eq!(
                (*stage, found.power, found.group.as_deref()),
                (Stage::InService, Power::Running, Some("group0"))
            );
            assert!(found.private_address.is_some() && found.first_launched_at.is_some());
            let record = InstanceRecord {
                provider: scope.provider,
                id: found.id,
                provider_id: Some(found.provider_id),
                account: found.account,
                region: scope.region.clone(),
                zone: found.zone,
                group: groups[0].name.clone(),
                image: found.image,
                machine_type: found.machine_type,
                private_address: found.private_address.unwrap(),
                launched_at: found.first_launched_at.unwrap(),
            };
            aws.remove(&scope, &record, true).await.unwrap();
            assert_eq!(
                aws.instance(&scope, id).await.unwrap().unwrap().power,
                Power::Terminated
            );
            assert_eq!(aws.groups(&scope).await.unwrap()[0].desired, 2);
            assert_eq!(
                aws.instance(&scope, &"i-00000000000000000".into()).await,
                Ok(None)
            );
        });
    });
}

#[test]
fn a_last_control_plane_that_its_group_terminates_hands_etcd_to_its_replacement() {
    lab_test(&KUBERNETES, |lab| {
        start_real(lab, &with_replacements());
        let control = lab.group("prod-control", 1, 1, true);
        approve_first(lab, &control, 1);
        assert_settles(lab, &[&control], 1);
        kubectl(lab, "create configmap kept").ok();
        let old = control.nodes().remove(0);

        lab.aws.condemn(&old.id);

        wait_for_output(&old.id, || lab.cli("nodes list --gone"));
        assert_settles(lab, &[&control], 1);
        assert_has(&kubectl(lab, "get configmaps").ok(), "kept");
        let config = control.nodes()[0].status().config.clone().unwrap().text;
        assert!(
            !config.contains(&old.host.address.to_string()),
            "the detour is still there"
        );
    });
}

#[test]
fn a_launch_that_fails_is_named_in_the_health() {
    lab_test(&[], |lab| {
        lab.start(AWS);
        lab.aws.cloud().launch_failure =
            Some("You have requested more vCPU capacity than your limit of 5 allows");
        let _workers = lab.group("prod-workers", 0, 1, false);
        wait_for_health(
            lab,
            "prod",
            &["prod-workers: it cannot launch an instance: You have requested more vCPU"],
        );
    });
}
